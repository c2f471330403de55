import logging

import pytest
from sqlalchemy import select

from tests.support.journals import MadeUpRun
from tests.support.programs import wait_for
from tests.support.service import live_service
from tests.support.webhook import Webhook
from trainwarden_server import notifications
from trainwarden_server.store import schema

OPENED, RESOLVED = "CRITICAL zero-gradient in run sft", "RESOLVED zero-gradient in run sft"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("POLL_SECONDS", "FIRST_RETRY_SECONDS", "LONGEST_RETRY_SECONDS"):
        monkeypatch.setattr(notifications, name, 0.02)


@pytest.fixture
def broken(data_dir):
    run = MadeUpRun(data_dir, "sft")
    run.step(0.0)
    run.finding()
    return run


def outbox(service):
    with service.store.database.reading() as connection:
        return connection.execute(select(schema.notifications)).all()


def drain(service):
    wait_for(lambda: not outbox(service))


def test_a_finding_sends_once_when_it_opens_and_once_when_it_resolves(database_url, broken):
    settings = {"public_url": "https://tw.example/prefix/"}
    with Webhook() as webhook, live_service(database_url, notify=(webhook.apprise_url,), **settings) as service:
        service.send(broken)
        service.send(broken)
        broken.finding("missing-gradient", severity="info")
        broken.finding(message="Now it is 8 tensors.")
        service.send(broken)
        broken.finding(resolved_step=2)
        service.send(broken)
        drain(service)
    assert webhook.titles == [OPENED, RESOLVED]
    assert [message["type"] for message in webhook.received] == ["failure", "success"]
    for part in ("exactly zero", "Fix: turn checkpointing off.", f"https://tw.example/prefix/runs/{broken.header.run}"):
        assert part in webhook.received[0]["message"]


def test_refused_messages_survive_a_restart_in_order_and_leak_no_secret(database_url, broken, caplog):
    caplog.set_level(logging.DEBUG, "trainwarden_server")
    with Webhook(failures=10**9) as webhook:
        with live_service(database_url, notify=(webhook.apprise_url,)) as service:
            service.send(broken)
            broken.finding(resolved_step=2)
            service.send(broken)
            wait_for(lambda: webhook.requests > 2)
            metrics = service.client.get("/metrics").text
            assert "trainwarden_notifications_pending 2.0\n" in metrics
            assert "trainwarden_notifications_failing 1.0\n" in metrics
            assert "s3cret" not in repr(outbox(service))
        webhook.failures = 0
        with live_service(database_url, notify=(webhook.apprise_url,)) as service:
            drain(service)
    assert webhook.titles == [OPENED, RESOLVED]
    assert "Could not send to notification URL 1 (json://...)" in caplog.text
    assert "s3cret" not in caplog.text


def test_replicas_send_each_message_once(postgres, data_dir):
    database = postgres.new_database()
    with (
        Webhook() as webhook,
        live_service(database, notify=(webhook.apprise_url,)) as first,
        live_service(database, notify=(webhook.apprise_url,)),
        live_service(database, notify=(webhook.apprise_url,)),
    ):
        webhook.open.clear()  # So that a backlog builds up for all three to race over.
        for number in range(20):
            run = MadeUpRun(data_dir, f"run-{number}")
            run.finding()
            first.send(run)
        webhook.open.set()
        drain(first)
    assert sorted(webhook.titles) == sorted(f"CRITICAL zero-gradient in run run-{number}" for number in range(20))


def test_a_message_sent_as_the_database_goes_down_is_not_sent_again(postgres, broken, monkeypatch):
    monkeypatch.setattr(notifications, "LEASE_SECONDS", 0)
    with Webhook() as webhook:
        webhook.open.clear()
        with live_service(postgres.new_database(), notify=(f"{webhook.apprise_url}?rto=600",)) as service:
            service.send(broken)
            wait_for(lambda: webhook.requests)
            postgres.stop()
            try:
                webhook.open.set()
                wait_for(lambda: webhook.received)
                assert service.client.get("/metrics").status_code == 503
            finally:
                postgres.start()
            wait_for(lambda: "trainwarden_notifications_pending 0.0" in service.client.get("/metrics").text)
    assert webhook.titles == [OPENED]


def test_a_failing_url_neither_delays_nor_repeats_another_and_is_given_up(broken, monkeypatch, caplog):
    with (
        Webhook(failures=10**9) as failing,
        Webhook() as sound,
        live_service(notify=(f"{failing.apprise_url}, {sound.apprise_url}",)) as service,
    ):
        service.send(broken)
        wait_for(lambda: sound.received and failing.requests > 2)
        monkeypatch.setattr(notifications, "GIVE_UP_SECONDS", 0)
        drain(service)
    assert sound.titles == [OPENED]
    assert "Gave up" in caplog.text


def test_an_expired_warning_is_not_called_resolved(data_dir):
    run = MadeUpRun(data_dir, "sft")
    with Webhook() as webhook, live_service(notify=(webhook.apprise_url,)) as service:
        run.finding("run-stalled", severity="warning")
        service.send(run)
        run.finding("run-stalled", severity="warning", resolved_step=0, evidence={"expired": True})
        service.send(run)
        drain(service)
    assert webhook.titles == ["WARNING run-stalled in run sft"]


def test_a_bad_url_stops_the_start_and_is_named_without_its_secret(caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ValueError, match=r"notification URL 2 \(slakc://\.\.\.\)") as refusal:
        notifications.Notifier(None, ["json://127.0.0.1", "slakc://secret/path"], "")
    assert "secret" not in str(refusal.value) + caplog.text
