import os
import time

import pytest

from tests.support.journals import MadeUpRun
from tests.support.service import batch_body
from trainwarden_server.following import Follower
from trainwarden_server.store import Store


@pytest.fixture
def clock():
    return time.time


def catch_up(follower):
    while follower.poll():
        pass


def steps(store, run):
    return [step.step for step in store.steps(run.header.run, limit=10_000)]


def test_a_journal_is_read_as_it_grows_and_never_twice_even_after_a_restart(database_url, store, data_dir):
    follower = Follower(store, data_dir)
    catch_up(follower)
    run = MadeUpRun(data_dir)
    for _ in range(1_100):
        run.step()
    whole = run.path.read_bytes()
    run.path.write_bytes(whole[:-10])
    catch_up(follower)
    assert steps(store, run) == list(range(1, 1_100))

    run.path.write_bytes(whole)
    restarted = Store(database_url)
    catch_up(Follower(restarted, data_dir))

    assert steps(store, run) == list(range(1, 1_101))
    totals = restarted.counters.totals()
    assert (totals["records_stored"], totals["records_duplicate"]) == (1, 0)
    restarted.close()


def test_a_journal_that_is_followed_and_shipped_is_stored_once(store, data_dir):
    run, follower = MadeUpRun(data_dir), Follower(store, data_dir)
    routes = [
        lambda: catch_up(follower),
        lambda: store.ingest(batch_body(run.header.journal, run.path.read_bytes().splitlines())),
    ]
    for _ in range(4):
        run.step()
        routes.reverse()
        for route in routes:
            route()
    assert steps(store, run) == [1, 2, 3, 4]
    assert store.counters.totals()["records_stored"] == 6


def test_damaged_lines_and_foreign_files_cost_only_themselves_and_are_named_once(store, data_dir, caplog):
    run, newer, follower = MadeUpRun(data_dir), MadeUpRun(data_dir), Follower(store, data_dir)
    run.step()
    run.step(norms=b"1234")
    run.step()
    run.path.write_bytes(run.path.read_bytes().replace(b"\n", b"\n\0\xff torn\n", 1))
    future = newer.path.read_bytes().replace(b'"format":1', b'"format":2')
    newer.path.write_bytes(future)

    catch_up(follower)
    newer.step()
    catch_up(follower)

    assert steps(store, run) == [1, 3]
    assert store.count_runs() == 1
    assert caplog.text.count("Left out 2 malformed records") == caplog.text.count("has journal format 2") == 1


def test_a_followed_journal_does_not_bring_a_deleted_run_back(store, data_dir, caplog):
    run, follower = MadeUpRun(data_dir), Follower(store, data_dir)
    catch_up(follower)
    store.delete(run.header.run)
    run.step()

    catch_up(follower)
    catch_up(Follower(store, data_dir))

    assert (store.runs(), caplog.text) == ([], "")


def test_a_run_killed_long_before_the_service_started_is_lost_at_once_and_in_silence(store, data_dir, monkeypatch):
    long_ago = time.time() - 3_600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: long_ago)
        run = MadeUpRun(data_dir)
        run.step()
    os.utime(run.path, (long_ago, long_ago))

    store.follow_journal(run.path)

    assert [(found.status, found.severity) for found in store.runs()] == [("lost", None)]
