import pytest
from sqlalchemy import func, select

from trainwarden_server.store import NotFound, schema
from trainwarden_server.store.errors import RunDeleted, UnknownJournal

DAY = 86_400


def filled_tables(store):
    with store.database.reading() as connection:
        tables = schema.metadata.tables.values()
        return {table.name for table in tables if connection.scalar(select(func.count()).select_from(table))}


def test_a_deleted_run_leaves_no_row_and_its_journals_are_refused(store, start, clock):
    process = start().step(times=2_500).finding()
    unheard_rank = start(rank=1)
    process.send()
    clock.now += 1

    store.delete("run")

    with pytest.raises(NotFound):
        store.run("run")
    with pytest.raises(UnknownJournal):
        process.step().send()
    for journal in (process, unheard_rank):
        with pytest.raises(RunDeleted):
            journal.send(journal.lines[:5])
    while store.purge_some():
        pass
    assert filled_tables(store) == {"deleted_runs"}


def test_a_resume_that_starts_after_the_deletion_is_watched_without_the_old_steps(store, start, clock):
    old = start().step(times=3)
    old.send()
    store.delete("run")
    clock.now += 60

    start(attempt=2, resumed_from=3).step().send()

    assert [step.step for step in store.steps("run")] == [4]
    with pytest.raises(RunDeleted):
        old.send(old.lines)


def test_retention_is_off_by_default_and_spares_live_and_recent_runs(store, start, clock):
    start(run="old").step().end().send()
    start(run="lost").step().send(live=False)
    live = start(run="live").step()
    live.send()
    synced_late = start(run="synced-late").step().end()
    clock.now += 31 * DAY
    live.step().send()
    synced_late.send(live=False)

    store.sweep()
    assert store.count_runs() == 4
    store.sweep(keep=30 * DAY)
    assert {run.id for run in store.runs()} == {"live", "synced-late"}
