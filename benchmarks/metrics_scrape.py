"""How long /metrics takes for many live runs, with no ingest beside it: python -m benchmarks.metrics_scrape"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.journals import MadeUpRun, lora_parameters
from tests.support.service import ServiceProcess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--tensors", type=int, default=450)
    parser.add_argument("--scrapes", type=int, default=20)
    options = parser.parse_args()
    parameters = lora_parameters(options.tensors)
    with tempfile.TemporaryDirectory() as folder, ServiceProcess("--dir", Path(folder, "service")) as service:
        for number in range(options.runs):
            run = MadeUpRun(Path(folder, "runs"), f"run-{number}", parameters, project="chat", total_steps=100)
            run.step()
            if number % 10 == 0:
                run.finding()
            run.writer.close()
            service.send(run)
        seconds = []
        for _ in range(options.scrapes):
            start = time.perf_counter()
            text = service.client.get("/metrics").raise_for_status().text
            seconds.append(time.perf_counter() - start)
    series = sum(not line.startswith("#") for line in text.splitlines())
    print(f"{options.runs} runs, {series} series: median {statistics.median(seconds):.2f} s, max {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
