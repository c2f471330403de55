"""A fresh database for each test, on SQLite and on a real PostgreSQL."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.support.programs import free_port, require_program, wait_for


class Postgres:
    """A server of its own on loopback. As root it runs as `nobody`, because PostgreSQL refuses root."""

    def __init__(self, *options):
        debian = os.pathsep.join(map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)))
        self._programs = Path(require_program("initdb", "postgresql", debian)).resolve().parent
        # Not under pytest's folder, which only its owner may enter.
        self._folder = Path(tempfile.mkdtemp(prefix="trainwarden-postgres-"))
        self._options = options
        self._as_owner = {"cwd": self._folder}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._as_owner["user"] = "nobody"
        self._numbers = itertools.count()
        self.port = free_port()
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        initdb = [self._programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale"]
        subprocess.run([*initdb, "--no-sync"], check=True, capture_output=True, **self._as_owner)
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen([*command, *self._options], stdout=log, stderr=log, **self._as_owner)
        wait_for(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
        return False

    def stop(self):
        """Cuts every connection, and rolls back what is not committed."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def new_database(self):
        """The URL of an empty schema, which is as good as a database and takes a sixth of the files."""
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again."""
    with Postgres("-c", "fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").new_database()
