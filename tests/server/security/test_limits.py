import gzip
import http.client
import json
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from tests.support.journals import MadeUpRun, lora_parameters
from tests.support.programs import wait_for
from tests.support.record_strategies import seeded
from tests.support.service import live_service
from tests.support.stored import batch_of, run_with_steps, step_numbers
from trainwarden.cli import main
from trainwarden_server.security import Access, limits

INGEST = "/api/v1/ingest"
GZIP = {"Content-Encoding": "gzip"}


def begin_upload(service, length, sent=b"", path=INGEST):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"), timeout=60)
    connection.request("POST", path, sent, {"Content-Length": str(length)})
    return connection


def test_a_model_of_100_000_tensors_is_within_the_limits(tokenless, data_dir, capsys):
    run = run_with_steps(MadeUpRun(data_dir, parameters=lora_parameters(100_000)), 2)
    assert main(["sync", "--url", tokenless.url]) == 0
    assert capsys.readouterr().err == ""
    assert step_numbers(tokenless, run) == [1, 2]


def test_a_body_is_judged_before_it_is_sent(tokenless, guarded):
    assert begin_upload(tokenless, limits.MAX_INGEST_BYTES + 1).getresponse().status == 413
    assert begin_upload(guarded, limits.MAX_OTHER_BYTES + 1, path="/login").getresponse().status == 413
    assert begin_upload(guarded, 1000).getresponse().status == 401


def test_a_small_body_that_unpacks_past_the_limit_is_refused(tokenless):
    bomb = gzip.compress(b" " * (limits.MAX_INGEST_BYTES + 1), 1)
    answer = tokenless.client.post(INGEST, content=bomb, headers=GZIP)
    assert (answer.status_code, answer.json()["error"]) == (413, "too_large")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
def test_the_limit_is_exact_for_a_body_of_unstated_length(tokenless, data_dir, monkeypatch, pack, extra, status):
    monkeypatch.setattr(limits, "MAX_INGEST_BYTES", 3 * limits.MIB)
    body = pack(batch_of(MadeUpRun(data_dir)).rjust(3 * limits.MIB + extra))
    headers = GZIP if pack is gzip.compress else {}
    assert tokenless.client.post(INGEST, content=iter([body[:5], body[5:]]), headers=headers).status_code == status


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (b"{}", "gzip", 400),
        (gzip.compress(b"{}")[:-3], "gzip", 400),
        (gzip.compress(b"{}") + b"more", "GZip", 400),
        (b"{}", "br", 415),
    ],
    ids=["not gzip", "cut short", "runs on", "brotli"],
)
def test_a_bad_encoding_is_named(tokenless, body, encoding, status):
    answer = tokenless.client.post(INGEST, content=body, headers={"Content-Encoding": encoding})
    assert (answer.status_code, answer.json()["error"]) == (status, "bad_encoding")


def test_uploads_share_a_budget_and_a_broken_one_gives_its_part_back(tokenless, data_dir, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", 10_000)
    body = batch_of(MadeUpRun(data_dir))
    stalled = begin_upload(tokenless, 10_000, sent=b" " * 9_999)
    tokenless.client.get("/api/v1/runs")
    answer = tokenless.client.post(INGEST, content=body)
    assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
    stalled.close()
    wait_for(lambda: tokenless.client.post(INGEST, content=body).status_code == 200)


def test_a_stalled_upload_is_dropped(tokenless, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_UPLOAD_SECONDS", 0.01)
    assert begin_upload(tokenless, 10, sent=b"{").getresponse().status == 408


@pytest.mark.parametrize(("depth", "status"), [(limits.MAX_NESTING, 200), (limits.MAX_NESTING + 1, 422), (10**6, 422)])
def test_nesting_has_a_limit(tokenless, data_dir, depth, status):
    run = MadeUpRun(data_dir)
    header, layout = run.path.read_bytes().splitlines()
    nested = layout[:-1] + b',"x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
    assert tokenless.client.post(INGEST, content=batch_of(run, [header, nested])).status_code == status


@seeded(150)
@given(st.lists(st.tuples(st.booleans(), st.text('[]{}"\\a', max_size=6)), min_size=58, max_size=70))
def test_brackets_in_strings_are_not_nesting(levels):
    value = None
    for is_object, text in levels:
        value = {text: value} if is_object else [text, value, text]
    assert limits.too_deep(json.dumps(value).encode()) == (len(levels) > limits.MAX_NESTING)


def test_a_flood_of_tiny_values_is_refused_unparsed(tokenless, data_dir):
    run = MadeUpRun(data_dir)
    header = run.path.read_bytes().splitlines()[0]
    flood = header[:-1] + b',"x":[' + b"[]," * (limits.MAX_VALUES // 2) + b"[]]}"
    answer = tokenless.client.post(INGEST, content=batch_of(run, [flood]))
    assert (answer.status_code, answer.json()["detail"]) == (
        413,
        "The body is over the limit of 4,000,000 JSON values.",
    )


def test_too_many_records_and_too_long_a_name_are_refused(tokenless, data_dir):
    run = MadeUpRun(data_dir, name="n" * 1001)
    assert tokenless.client.post(INGEST, content=batch_of(run)).status_code == 422
    assert tokenless.client.post(INGEST, content=batch_of(run, [b"{}"] * (limits.MAX_RECORDS + 1))).status_code == 413


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(limits, "time", clock)
    return clock


def test_a_client_gets_its_rate_and_no_more(clock):
    rate, admitted = limits.RateLimit(8), 0
    for tick in range(10 * 64 + 1):
        clock.now = tick / 64
        rate.admit(f"visitor {tick}")
        try:
            rate.admit("eager")
            admitted += 1
        except HTTPException:
            pass
    assert admitted == 8 + 10 * 8
    assert len(rate._buckets) <= 65


def test_strangers_use_up_neither_the_trainers_rate_nor_the_health_checks(clock, data_dir):
    with live_service(access=Access({"ingest": "ingest-only"}, rate=2)) as service:
        strangers = [service.client.post(INGEST) for _ in range(3)]
        assert [answer.status_code for answer in strangers] == [401, 401, 429]
        assert strangers[-1].headers["Retry-After"] == "1"
        assert service.client.get("/healthz").status_code == 200
        body = batch_of(MadeUpRun(data_dir))
        assert service.client.post(INGEST, content=body, headers={"Authorization": "Bearer ingest"}).is_success
