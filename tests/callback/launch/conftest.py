import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "trainwarden", "run"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Commands start in an empty folder, and find the tests' helpers and this environment's programs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def run(*words, **options):
    return subprocess.run([*RUN, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def run_python(code, *flags, **options):
    return run(*flags, "--", sys.executable, "-c", code, **options)
