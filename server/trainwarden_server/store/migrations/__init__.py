"""Brings a database up to this version's schema, with Alembic."""

import threading
import time
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, exc, func, select

from trainwarden_server.store.database import Database
from trainwarden_server.store.errors import DatabaseUnavailable, UnusableDatabase

VERSION_TABLE = "trainwarden_schema"
_ADVISORY_LOCK = int.from_bytes(b"trainwar", "big")
_ALEMBIC = threading.Lock()  # Its context is global to the process.


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def migrate(database: Database) -> None:
    """All or nothing, and one replica at a time. A schema from a newer version is refused and left as it is."""
    try:
        with _ALEMBIC, database.writing() as connection:
            if not database.is_sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
            _upgrade(database, connection)
        if database.is_sqlite:
            _use_write_ahead_log(database)
    except exc.DatabaseError as error:
        raise UnusableDatabase(f"The database {database.name} cannot be used: {error.orig}") from error


def _upgrade(database: Database, connection: Connection) -> None:
    config = alembic_config(connection)
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    found = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_revision()
    if found is not None and found not in known:
        raise UnusableDatabase(
            f"The database {database.name} has schema {found}, and this trainwarden knows up to {max(known)}. "
            "Upgrade trainwarden to use it. The database was not changed."
        )
    command.upgrade(config, "head")


def _use_write_ahead_log(database: Database) -> None:
    # SQLite does not wait for its lock here, as it does elsewhere, so a second process could make it fail.
    deadline = time.monotonic() + 5
    while True:
        try:
            with database.reading() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            return
        except DatabaseUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
