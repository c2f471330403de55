"""Programs that tests need beside Python."""

import os
import shutil
import socket
import time

import pytest


def require_program(name, package, extra_path=""):
    """The program's path. Without it the test is skipped with the install line; under CI it fails."""
    found = shutil.which(name, path=os.pathsep.join(filter(None, [os.environ["PATH"], extra_path])))
    if found is None:
        message = f"{name} is missing: sudo apt-get install --no-install-recommends {package}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    """The first truthy result of `condition()`. The limit only ends a hang: it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result
