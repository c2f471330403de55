// Draws what pages/charts.py put in #chart-data. Chart.js gives the axes, lines and bands; plugins paint the cells.
(() => {
  "use strict";

  const WORDS = {
    zero: "exactly zero", missing: "no gradient", "non-finite": "NaN or infinite", skipped: "overflow, skipped",
    training: "active and trainable", idle: "trainable, not active", frozen: "active, frozen",
  };
  const THINNEST_MARK = 3; // Pixels, so that one bad column of hundreds is seen.
  const LETTER_WIDTH = 6.5; // Pixels, in a row's label.
  const cursors = new Map(); // By canvas id. They outlive a redraw.
  const charts = [];
  let data, zoomable, colours, fills;

  const figure = (value) => {
    const size = Math.abs(value);
    return size && (size < 1e-3 || size >= 1e5) ? Number(value.toPrecision(3)).toExponential() : `${Number(value.toPrecision(4))}`;
  };
  const thousands = (step) => step.toLocaleString("en");
  const stepsOf = ([first, last]) => (first === last ? `step ${thousands(first)}` : `steps ${thousands(first)}–${thousands(last)}`);
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

  function readTheme() {
    const style = getComputedStyle(document.documentElement);
    const names = ["card", "text", "muted", "rule", "accent", "critical", "warning", "ramp-low", "ramp-high", ...Object.keys(WORDS)];
    colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
    fills = { ...colours, missing: hatching(colours.missing) };
    Chart.defaults.color = colours.muted;
    Chart.defaults.borderColor = colours.rule;
    Chart.defaults.font.family = style.fontFamily;
  }

  function hatching(colour) {
    const tile = Object.assign(document.createElement("canvas"), { width: 8, height: 8 });
    const pen = tile.getContext("2d");
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 8, 8);
    pen.fillStyle = `${colours.card}90`;
    for (let x = 0; x < 8; x++) pen.fillRect(x, 7 - x, 1, 1);
    return pen.createPattern(tile, "repeat");
  }

  function ramp(steps) {
    const [low, high] = ["ramp-low", "ramp-high"].map((end) => [1, 3, 5].map((at) => parseInt(colours[end].slice(at, at + 2), 16)));
    return Array.from({ length: steps }, (_, i) => `rgb(${low.map((part, c) => Math.round(part + ((high[c] - part) * i) / (steps - 1)))})`);
  }

  /** A column's left edge and width in whole pixels. */
  function columnBox(chart, column, least = 0) {
    const [first, last] = data.columns[column];
    const [left, right] = [first - 0.5, last + 0.5].map((step) => Math.round(chart.scales.x.getPixelForValue(step)));
    const width = Math.max(right - left, least);
    return [Math.min(left, Math.round(chart.chartArea.right) - width), width];
  }

  /** A row's top edge and height in whole pixels. */
  function rowBox({ chartArea }, row, rows) {
    const [top, bottom] = [row, row + 1].map((edge) => Math.round(chartArea.top + (chartArea.height * edge) / rows));
    return [top, bottom - top - (rows > 1 && bottom - top > 6 ? 1 : 0)];
  }

  /** Stacks [state, share of the height] from the bottom of a cell up. */
  function paintStates(chart, column, [top, height], shares, least = THINNEST_MARK) {
    const [left, width] = columnBox(chart, column, least);
    const scale = height / Math.max(shares.reduce((sum, [, share]) => sum + share, 0), 1);
    let bottom = top + height;
    for (const [state, share] of shares) {
      const tall = Math.round(share * scale);
      chart.ctx.fillStyle = fills[state];
      chart.ctx.fillRect(left, (bottom -= tall), width, tall);
    }
  }

  function paintFindings({ ctx, chartArea, scales }, findings) {
    ctx.font = `600 11px ${Chart.defaults.font.family}`;
    ctx.textAlign = "left";
    ctx.textBaseline = "bottom";
    let freeFrom = -Infinity;
    for (const { step, check, severity } of [...findings].sort((a, b) => a.step - b.step)) {
      if (Math.max(step, 1) < scales.x.min || step > scales.x.max) continue;
      const x = Math.round(Math.max(scales.x.getPixelForValue(step), chartArea.left));
      ctx.fillStyle = colours[severity];
      // Dashed, so that it neither hides a thin column nor looks like one.
      for (let y = chartArea.top - 4; y < chartArea.bottom - 3; y += 8) ctx.fillRect(x - 1, y, 2, 4);
      const { width } = ctx.measureText(check);
      const left = Math.min(x - 1, chartArea.right - width);
      if (left < freeFrom) continue;
      ctx.fillText(check, left, chartArea.top - 4);
      freeFrom = left + width + 8;
    }
  }

  function paintCursor(chart, rows) {
    const cursor = cursors.get(chart.canvas.id);
    if (!cursor) return;
    const [left, width] = columnBox(chart, cursor.column, 2);
    const [top, height] = rowBox(chart, cursor.row, rows);
    Object.assign(chart.ctx, { strokeStyle: colours.text, lineWidth: 1 });
    chart.ctx.strokeRect(left - 0.5, top - 0.5, width + 1, height + 1);
  }

  function zoomTo(column) {
    const [first, last] = data.columns[column];
    const margin = 2 * (last - first + 1);
    if (zoomable && last > first) location.assign(`?first=${Math.max(first - margin, 1)}&last=${last + margin}#charts`);
  }

  /** The pointer or the arrow keys pick a cell, and its values are written out beside the title. */
  function addCursor(chart, rows, describe) {
    const { canvas } = chart;
    const output = canvas.closest("figure").querySelector("output");
    const point = (cell) => {
      const cursor = cell && { column: clamp(cell.column, 0, data.columns.length - 1), row: clamp(cell.row, 0, rows - 1) };
      cursors.set(canvas.id, cursor);
      output.value = cursor ? `${stepsOf(data.columns[cursor.column])}: ${describe(cursor)}` : "";
      chart.draw();
    };
    const under = ({ offsetX, offsetY }) => ({
      column: data.columns.findLastIndex(([first]) => first - 0.5 <= chart.scales.x.getValueForPixel(offsetX)),
      row: Math.floor((rows * (offsetY - chart.chartArea.top)) / chart.chartArea.height),
    });
    canvas.onpointermove = canvas.onpointerdown = (event) => point(under(event));
    canvas.onpointerleave = (event) => event.pointerType === "mouse" && point(null);
    canvas.onblur = () => canvas.isConnected && point(null);
    canvas.onclick = (event) => zoomTo(Math.max(under(event).column, 0));
    canvas.onkeydown = (event) => {
      const cursor = cursors.get(canvas.id);
      const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], Home: [-Infinity, 0], End: [Infinity, 0] };
      if (event.key === "Enter" && cursor) zoomTo(cursor.column);
      if (!moves[event.key] || event.altKey || event.metaKey) return;
      event.preventDefault();
      const [across, down] = moves[event.key];
      const from = cursor ?? { column: -1, row: -down };
      point({ column: from.column + across, row: from.row + down });
    };
    if (cursors.get(canvas.id)) point(cursors.get(canvas.id));
  }

  function addChart(canvas, { y, datasets = [], rows = 1, findings = data.findings, paint, describe }) {
    const x = {
      type: "linear",
      min: data.columns[0][0] - 0.5,
      max: data.columns.at(-1)[1] + 0.5,
      grid: { drawOnChartArea: false },
      ticks: { precision: 0, includeBounds: false, maxRotation: 0, maxTicksLimit: 12, autoSkipPadding: 16 },
      afterBuildTicks: (axis) => (axis.ticks = axis.ticks.filter(({ value }) => Number.isInteger(value))),
    };
    const cells = {
      beforeDatasetsDraw: paint,
      afterDraw(chart) {
        chart.ctx.save();
        paintFindings(chart, findings);
        paintCursor(chart, rows);
        chart.ctx.restore();
      },
    };
    const chart = new Chart(canvas, {
      type: "line",
      data: { datasets },
      plugins: [cells],
      options: {
        animation: false,
        events: [],
        locale: "en",
        maintainAspectRatio: false,
        layout: { padding: { top: 18, right: 4 } },
        plugins: { legend: { display: false }, tooltip: { enabled: false } },
        scales: { x, y },
      },
    });
    canvas.oncontextrestored = draw;
    addCursor(chart, rows, describe);
    charts.push(chart);
  }

  function addLineChart(canvas, series, logarithmic) {
    const drawable = (value) => (logarithmic && !(value > 0) ? null : value);
    const points = (values, otherwise = []) =>
      data.columns.map(([first, last], i) => ({ x: (first + last) / 2, y: drawable(values[i]) ?? drawable(otherwise[i] ?? null) }));
    const mean = points(series.mean);
    const alone = (i) => (mean[i - 1]?.y ?? null) === null && (mean[i + 1]?.y ?? null) === null;
    const colour = { borderColor: colours.accent, backgroundColor: colours.accent };
    const band = { borderColor: `${colours.accent}70`, backgroundColor: `${colours.accent}30`, borderWidth: 1, pointRadius: 0 };
    const datasets = [{ ...colour, data: mean, borderWidth: 2, pointRadius: mean.map((_, i) => (alone(i) ? 2.5 : 0)) }];
    if (data.columns.some(([first, last]) => last > first)) {
      datasets.push({ ...band, data: points(series.low, series.mean) }, { ...band, data: points(series.high), fill: "-1" });
    }
    const empty = mean.every(({ y }) => y === null);
    const values = datasets.flatMap((dataset) => dataset.data.map(({ y }) => y)).filter((y) => y !== null);
    const wide = logarithmic && Math.max(...values) > 30 * Math.min(...values);
    const states = series.states.map((each) => each.filter((state) => logarithmic || state === "non-finite"));
    addChart(canvas, {
      datasets,
      y: {
        type: wide ? "logarithmic" : "linear",
        display: !empty,
        beginAtZero: logarithmic && !wide,
        ticks: { callback: figure, maxTicksLimit: 7 },
        afterBuildTicks: (axis) => wide && (axis.ticks = powersOfTen(axis)),
      },
      findings: data.findings.filter(({ adapter }) => !series.adapter || !adapter || adapter === series.adapter),
      paint(chart) {
        states.forEach((each, column) => paintStates(chart, column, rowBox(chart, 0, 1), each.map((state) => [state, 1])));
        if (empty) paintNotice(chart, [...new Set(states.flat())].map((state) => WORDS[state]).join(", ") || (logarithmic ? "frozen" : "not recorded"));
      },
      describe({ column }) {
        const [low, middle, high] = [series.low, series.mean, series.high].map((each) => each[column]);
        const value = middle === null ? [] : [low === high ? figure(middle) : `${figure(low)} to ${figure(high)}`];
        return [...value, ...states[column].map((state) => WORDS[state])].join(", ") || "none";
      },
    });
  }

  function powersOfTen({ min, max }) {
    const [low, high] = [Math.ceil(Math.log10(min)), Math.floor(Math.log10(max))];
    return Array.from({ length: high - low + 1 }, (_, i) => ({ value: Number(`1e${low + i}`) }));
  }

  function paintNotice({ ctx, chartArea }, text) {
    const [x, y] = [chartArea.left + chartArea.width / 2, chartArea.top + chartArea.height / 2];
    ctx.save();
    Object.assign(ctx, { font: `600 15px ${Chart.defaults.font.family}`, textAlign: "center", textBaseline: "middle", fillStyle: colours.card });
    const width = ctx.measureText(text).width + 24;
    ctx.fillRect(x - width / 2, y - 15, width, 30);
    ctx.fillStyle = colours.text;
    ctx.fillText(text, x, y);
    ctx.restore();
  }

  /** A chart with one labelled row for each name. All of its kind have the same margin, so their steps line up. */
  function addRowChart(canvas, names, rowHeight, options) {
    canvas.parentElement.style.height = `${names.length * rowHeight + 48}px`;
    const longest = Math.max(...[...(data.heat?.rows ?? []), ...data.timeline.rows].map((name) => name.length));
    const room = (chart) => Math.min(longest, 40, Math.floor((chart.width * 0.4) / LETTER_WIDTH));
    const y = {
      type: "category",
      labels: names,
      offset: true,
      grid: { display: false },
      afterFit: (axis) => (axis.width = room(axis.chart) * LETTER_WIDTH + 16),
      ticks: {
        autoSkip: false,
        font: { size: clamp(rowHeight - 1, 10, 12) },
        callback(row) {
          // Where rows are too low for all labels, those of numbered layers give way.
          if (rowHeight < 11 && row % 2 && /\d$/.test(names[row])) return "";
          const most = room(this.chart);
          const head = Math.floor(most / 3);
          return names[row].length > most ? `${names[row].slice(0, head)}…${names[row].slice(head + 1 - most)}` : names[row];
        },
      },
    };
    addChart(canvas, { y, rows: names.length, ...options });
  }

  function addHeatMap(canvas, { rows, sizes, levels, counts }) {
    const sorted = Float64Array.from(levels.flat().filter((level) => level !== null)).sort();
    // The lowest values may be rounding noise, which would flatten the rest. The highest are spikes, and stay.
    // The ramp spans a factor of ten at least, so that steady norms look steady.
    const high = sorted.at(-1);
    const low = Math.min(sorted[Math.floor(sorted.length * 0.05)], high - 1);
    const shades = ramp(32);
    const legend = document.getElementById("ramp");
    if (sorted.length) legend.querySelectorAll("span").forEach((label, end) => (label.textContent = figure(Number((10 ** [low, high][end]).toPrecision(2)))));
    else legend?.remove();
    const statesAt = (row, column) => Object.entries(counts).map(([state, count]) => [state, count[row][column]]).filter(([, count]) => count);
    addRowChart(canvas, rows, clamp(Math.floor(420 / rows.length), 7, 22), {
      paint(chart) {
        const boxes = data.columns.map((_, column) => columnBox(chart, column));
        levels.forEach((cells, row) => {
          const [top, height] = rowBox(chart, row, rows.length);
          cells.forEach((level, column) => {
            if (level === null) return;
            chart.ctx.fillStyle = shades[Math.round(31 * clamp((level - low) / (high - low), 0, 1))];
            chart.ctx.fillRect(boxes[column][0], top, boxes[column][1], height);
          });
          cells.forEach((_, column) => {
            const shares = statesAt(row, column).map(([state, count]) => [state, Math.max(count / sizes[row], 0.3)]);
            if (shares.length) paintStates(chart, column, [top, height], shares);
          });
        });
      },
      describe({ row, column }) {
        const level = levels[row][column];
        const parts = statesAt(row, column).map(([state, count]) => `${WORDS[state]} in ${count} of ${sizes[row]}`);
        if (level !== null) parts.push(`largest norm ${figure(Number((10 ** level).toPrecision(2)))}`);
        return `${rows[row]}, ${parts.join(", ") || "frozen or not recorded"}`;
      },
    });
  }

  function addTimeline(canvas, { rows, states }) {
    addRowChart(canvas, rows, 24, {
      paint: (chart) =>
        states.forEach((cells, row) =>
          cells.forEach((each, column) => paintStates(chart, column, rowBox(chart, row, rows.length), each.map((state) => [state, 1]), 1))),
      describe: ({ row, column }) => `${rows[row]}, ${states[row][column].map((state) => WORDS[state]).join("; ") || "neither"}`,
    });
  }

  function draw() {
    for (const chart of charts.splice(0)) chart.destroy();
    const source = document.getElementById("chart-data");
    if (!source) return;
    data = JSON.parse(source.textContent);
    zoomable = "zoom" in source.dataset;
    readTheme();
    const canvas = (id) => document.getElementById(id);
    addLineChart(canvas("loss"), data.loss, false);
    data.norms.forEach((series, index) => addLineChart(canvas(`norm-${index}`), series, true));
    if (data.heat) addHeatMap(canvas("heat"), data.heat);
    if (data.timeline.rows.length) addTimeline(canvas("timeline"), data.timeline);
  }

  draw();
  document.getElementById("charts").addEventListener("refreshed", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
})();
