import pytest

from trainwarden_server.store import NotFound


def test_an_acknowledgement_clears_the_alert_until_it_is_withdrawn(store, start, clock):
    process = start().step().finding()
    process.send()
    key = store.findings("run")[0].key

    store.acknowledge("run", key, "on purpose")
    process.finding(message="Still all zero.").send()
    acknowledged = store.findings("run")[0].acknowledged
    assert (store.run("run").severity, acknowledged.reason, acknowledged.at) == (None, "on purpose", clock.now)

    store.acknowledge("run", key, None)
    assert (store.run("run").severity, store.findings("run")[0].acknowledged) == ("critical", None)


def test_a_finding_that_gets_worse_or_comes_back_alerts_again(store, start, news):
    process = start().step().finding(severity="warning")
    process.send()
    key = store.findings("run")[0].key

    store.acknowledge("run", key, "only a warning")
    process.finding().send()
    assert store.run("run").severity == "critical"

    store.acknowledge("run", key, "being mended")
    process.finding(resolved_step=2).send()
    process.finding().send()
    assert store.run("run").severity == "critical"
    assert [severity for _, severity, resolved in news if not resolved] == ["warning", "critical", "critical"]
    assert len(news) == 3


def test_another_runs_finding_cannot_be_acknowledged(store, start):
    start().finding().send()
    start(run="other").send()
    for key in (store.findings("run")[0].key, 10**30):
        with pytest.raises(NotFound):
            store.acknowledge("other", key, "mine")


def test_findings_of_long_ago_are_stored_and_not_announced(store, start, clock, news):
    process = start().step().finding().end()
    clock.now += 2 * 86_400
    process.send(live=False)
    assert (store.run("run").severity, news) == ("critical", [])


def test_the_list_puts_the_worst_first_with_their_open_findings(store, start, clock):
    for run, fields in {"critical": {}, "warning": {"severity": "warning"}, "mended": {"resolved_step": 1}}.items():
        clock.now += 1
        start(run=run).finding(**fields).send()

    assert [run.id for run in store.runs()] == ["critical", "warning", "mended"]
    found = store.open_findings(["warning", "mended"])
    assert {run: [f.severity for f in findings] for run, findings in found.items()} == {
        "warning": ["warning"],
        "mended": [],
    }
