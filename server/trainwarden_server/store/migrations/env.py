"""Alembic runs this file. The connection, with its transaction and lock, comes from `migrate`."""

from alembic import context

from trainwarden_server.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
