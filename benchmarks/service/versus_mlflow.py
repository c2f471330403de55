"""Values stored for each CPU second of the server: this service against MLflow's `log-batch`, turn and turn about.

Both get one step of 450 values a request over loopback, and both have one worker and SQLite in WAL mode.
Install MLflow in a virtual environment of its own.
"""

import argparse
import contextlib
import os
import signal
import sqlite3
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks.service.workload import TENSORS, Sender, cpu_seconds, load, running_service
from tests.support.journals import lora_parameters
from tests.support.programs import free_port, wait_for

ROUNDS = 5
TURN_SECONDS = 5


@contextlib.contextmanager
def running_mlflow(program):
    with tempfile.TemporaryDirectory() as folder:
        database, port = Path(folder) / "mlflow.db", free_port()
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
        command = [program, "server", "--backend-store-uri", f"sqlite:///{database}", "--workers", "1"]
        # Its job runners would be charged for work that has nothing to do with logging.
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=os.environ | quiet,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                wait_for(lambda: answers(client), seconds=300)
                yield process, client
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def answers(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def mlflow_logger(client):
    created = client.post("/api/2.0/mlflow/runs/create", json={"experiment_id": "0"}).raise_for_status()
    run = created.json()["run"]["info"]["run_id"]
    names = [parameter.name for parameter in lora_parameters(TENSORS) if parameter.tracked]
    random, steps = np.random.default_rng(0), iter(range(1, 10**9))

    def log_step():
        common = {"step": next(steps), "timestamp": int(time.time() * 1000)}
        values = zip(names, random.lognormal(-4, 1, TENSORS).tolist(), strict=True)
        metrics = [{"key": name, "value": value, **common} for name, value in values]
        client.post("/api/2.0/mlflow/runs/log-batch", json={"run_id": run, "metrics": metrics}).raise_for_status()

    return log_step


def turn(log_step, process):
    """Values for each CPU second, and for each second."""
    steps, cpu, start = 0, cpu_seconds(process), time.monotonic()
    while time.monotonic() - start < TURN_SECONDS:
        log_step()
        steps += 1
    return steps * TENSORS / (cpu_seconds(process) - cpu), steps * TENSORS / (time.monotonic() - start)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("mlflow", type=Path, help="the `mlflow` program")
    program = flags.parse_args().mlflow.absolute()
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout.strip()
    with running_service() as service, running_mlflow(program) as (mlflow, client):
        sender = Sender("versus")
        sender.post(service, sender.opening())
        sides = {
            "trainwarden": (lambda: sender.post(service, [sender.step()]), service.process),
            version: (mlflow_logger(client), mlflow),
        }
        _warm_up, *rounds = ([turn(*side) for side in sides.values()] for _ in range(ROUNDS + 1))
    for name, turns in zip(sides, zip(*rounds, strict=True), strict=True):
        per_cpu, per_second = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}: {per_cpu:,.0f} values a CPU second, {per_second:,.0f} a second")
    ratios = sorted(ours[0] / theirs[0] for ours, theirs in rounds)
    print(f"ratio by CPU: median {statistics.median(ratios):.0f}, from {ratios[0]:.0f} to {ratios[-1]:.0f}; {load()}")


if __name__ == "__main__":
    main()
