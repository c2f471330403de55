import asyncio

import pytest

from tests.support.service import batch_body
from trainwarden_server.api.writer import Writer
from trainwarden_server.store.errors import UnknownJournal


def write_at_once(store, bodies):
    async def write():
        writer = Writer(store)
        # The database is busy until all of them wait.
        with store.database.writing():
            waiting = [asyncio.ensure_future(writer.write(body)) for body in bodies]
            await asyncio.sleep(0)
        return await asyncio.gather(*waiting, return_exceptions=True)

    return asyncio.run(write())


@pytest.fixture
def bodies(start):
    processes = [start(run=f"run-{steps}").step(times=steps) for steps in range(1, 7)]
    return [batch_body(process.header.journal, process.lines) for process in processes]


def test_batches_that_wait_together_each_get_their_own_receipt(store, bodies):
    assert [receipt.stored for receipt in write_at_once(store, bodies)] == [3, 4, 5, 6, 7, 8]
    assert [receipt.duplicate for receipt in write_at_once(store, bodies)] == [3, 4, 5, 6, 7, 8]


def test_a_refused_batch_costs_those_beside_it_nothing(store, bodies):
    *before, refusal, after = write_at_once(store, [*bodies[:-1], batch_body("unknown", []), bodies[-1]])
    assert isinstance(refusal, UnknownJournal)
    assert [receipt.stored for receipt in (*before, after)] == [3, 4, 5, 6, 7, 8]
    assert store.counters.totals().items() >= {"batches_stored": 6, "batches_refused": 1}.items()
