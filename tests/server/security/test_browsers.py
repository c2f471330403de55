import pytest

from tests.support.journals import MadeUpRun
from tests.support.stored import batch_of


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("LOCALHOST:9000", 200),
        ("localhost.", 200),
        ("runs.localhost", 200),
        ("[::1]:8765", 200),
        ("Hub.Example.org:443", 200),
        ("rebound.example.org:8765", 403),
        ("localhost.example.org", 403),
        ("127.0.0.1.example.org", 403),
        ("[", 403),
    ],
)
def test_with_no_token_a_rebound_name_is_refused(tokenless, host, status):
    assert tokenless.client.get("/api/v1/runs", headers={"Host": host}).status_code == status


def test_with_a_token_any_name_will_do(guarded):
    headers = {"Host": "monitor.example.org", "Authorization": "Bearer read"}
    assert guarded.client.get("/api/v1/runs", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://hub.example.org"}, 200),
        ({"Origin": "http://localhost:8765"}, 200),
        ({"Origin": "http://hub.example.org", "X-Forwarded-Host": "hub.example.org"}, 200),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://localhost:8888"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_another_site_cannot_post(tokenless, data_dir, headers, status):
    headers = {"Host": "localhost:8765", **headers}
    answer = tokenless.client.post("/api/v1/ingest", content=batch_of(MadeUpRun(data_dir)), headers=headers)
    assert answer.status_code == status


@pytest.mark.parametrize("path", ["/", "/api/v1/runs", "/metrics", "/nothing"])
def test_every_answer_forbids_inline_scripts_framing_and_use_by_other_sites(tokenless, path):
    headers = tokenless.client.get(path, headers={"Origin": "http://example.org"}).headers
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "Access-Control-Allow-Origin" not in headers
