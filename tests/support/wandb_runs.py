"""The real wandb, offline, and a reader of the run file that `wandb sync` would upload."""

import json
import struct
from dataclasses import dataclass

BLOCK, HEADER = 32_768, 7


@dataclass
class OfflineRun:
    history: list
    alerts: list
    summary: dict
    axes: dict
    tables: list


def offline_environment(folder):
    places = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}
    return places | quiet


def read_run(folder):
    """The one finished run in the folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(payload) for payload in _payloads(path.read_bytes())]
    return OfflineRun(
        history=[_values(r.history.item) for r in records if r.HasField("history")],
        alerts=[r.alert for r in records if r.HasField("alert")],
        summary=_values(item for r in records for item in r.summary.update),
        axes={r.metric.glob_name: r.metric.step_metric for r in records if r.metric.glob_name},
        tables=[json.loads(table.read_text()) for table in path.parent.glob("files/media/table/**/*.json")],
    )


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _payloads(data):
    """LevelDB's log format, after a header of W&B's own. A record may be cut in pieces where a block ends."""
    position, payload = HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield payload
            payload = b""
