"""The threads that write shipped batches. A backlog never keeps a page or a scrape waiting for one of its own."""

import asyncio
import contextlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from trainwarden_server.store import Store
from trainwarden_server.store.ingest import Receipt

POSTGRES_THREADS = 4
GROUP_BYTES = 256 << 10
"""Bounds how long a transaction of several batches holds the database."""

Waiting = tuple[bytes, Future[Receipt]]


class Writer:
    """On SQLite, batches that wait together share a commit, so that each costs less as the load rises.

    Not on PostgreSQL, where two transactions that each lock several runs could deadlock.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[Waiting] = deque()
        self._threads = ThreadPoolExecutor(1 if store.database.is_sqlite else POSTGRES_THREADS, "ingest")

    async def write(self, body: bytes) -> Receipt:
        if not self._store.database.is_sqlite:
            return await asyncio.wrap_future(self._threads.submit(self._store.ingest, body))
        receipt: Future[Receipt] = Future()
        self._waiting.append((body, receipt))
        self._threads.submit(self._write_waiting)
        return await asyncio.wrap_future(receipt)

    def _write_waiting(self) -> None:
        group = self._take_group()
        if len(group) > 1:
            # One refused batch undoes them all. Each then gets an answer of its own below.
            with contextlib.suppress(Exception):
                receipts = self._store.ingest_together([body for body, _ in group])
                for (_, receipt), result in zip(group, receipts, strict=True):
                    receipt.set_result(result)
                return
        for body, receipt in group:
            try:
                receipt.set_result(self._store.ingest(body))
            except Exception as error:
                receipt.set_exception(error)

    def _take_group(self) -> list[Waiting]:
        group: list[Waiting] = []
        size = 0
        while self._waiting and (not group or size + len(self._waiting[0][0]) <= GROUP_BYTES):
            body, receipt = self._waiting.popleft()
            if receipt.set_running_or_notify_cancel():
                group.append((body, receipt))
                size += len(body)
        return group
