"""The health of ingest, summed over replicas."""

import threading
from collections import Counter

from sqlalchemy import select

from trainwarden_server.store.database import Database, upsert
from trainwarden_server.store.errors import DatabaseUnavailable
from trainwarden_server.store.schema import counters


class Counters:
    """Counts wait in memory for the next flush: one row that every batch wrote to would make all writers queue."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pending: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, count: int = 1) -> None:
        if count:
            with self._lock:
                self._pending[name] += count

    def flush(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, Counter()
        if not pending:
            return
        try:
            with self._database.writing() as connection:
                write = upsert(connection, counters)
                total = {"value": counters.c.value + write.excluded.value}
                rows = [{"name": name, "value": count} for name, count in sorted(pending.items())]
                connection.execute(write.on_conflict_do_update(index_elements=["name"], set_=total), rows)
        except DatabaseUnavailable:
            with self._lock:
                self._pending += pending
            raise

    def totals(self) -> Counter[str]:
        self.flush()
        with self._database.reading() as connection:
            return Counter({row.name: row.value for row in connection.execute(select(counters))})
