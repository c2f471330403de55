import re

import pytest

from tests.support.journals import MadeUpRun
from tests.support.stored import batch_of
from trainwarden.cli import main
from trainwarden_server.security import Access


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_every_route_but_healthz_wants_a_token(guarded):
    paths = guarded.client.get("/openapi.json", headers=bearer("read")).json()["paths"]
    routes = {(method, re.sub(r"{\w+}", "x", path)) for path, methods in paths.items() for method in methods}
    routes |= {("get", path) for path in ("/", "/runs/x", "/metrics", "/openapi.json", "/healthz", "/healthz/..%2f")}
    assert ("post", "/api/v1/ingest") in routes
    answers = {route: guarded.client.request(*route) for route in routes}
    assert answers.pop(("get", "/healthz")).status_code == 200
    assert {answer.status_code for answer in answers.values()} == {401}
    assert all(answer.headers["WWW-Authenticate"].startswith("Bearer") for answer in answers.values())


@pytest.mark.parametrize(
    ("token", "may"),
    [
        ("full-new", {"ingest", "read", "metrics", "delete"}),
        ("full-old", {"ingest", "read", "metrics", "delete"}),
        ("ingest", {"ingest"}),
        ("read", {"read", "metrics"}),
    ],
)
def test_a_token_may_do_what_its_kind_allows(guarded, data_dir, token, may):
    run, client, headers = MadeUpRun(data_dir), guarded.client, bearer(token)
    answers = {
        "ingest": client.post("/api/v1/ingest", content=batch_of(run), headers=headers),
        "read": client.get("/api/v1/runs", headers=headers),
        "metrics": client.get("/metrics", headers=headers),
        "delete": client.delete(f"/api/v1/runs/{run.header.run}", headers=headers),
    }
    assert {name for name, answer in answers.items() if answer.is_success} == may
    assert all(answer.status_code == 403 for name, answer in answers.items() if name not in may)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"bearer  read", 200),
        (b"Bearer", 401),
        (b"Bearer rea", 401),
        (b"Bearer READ", 401),
        (b"Bearer read,ingest", 401),
        (b"Bearer \xff\xfe", 401),
        (b"Basic read", 401),
    ],
)
def test_only_the_token_itself_will_do(guarded, header, status):
    assert guarded.client.get("/api/v1/runs", headers={"Authorization": header}).status_code == status


def test_lists_are_read_as_people_write_them_and_never_shown(monkeypatch):
    monkeypatch.setenv("TRAINWARDEN_TOKEN", " s3cret one , s3cret-two,\r\ns3cret-three\n")
    monkeypatch.setenv("TRAINWARDEN_READ_TOKEN", "s3cret-four")
    monkeypatch.setenv("TRAINWARDEN_INGEST_TOKEN", " , ")
    access = Access.from_environment("0.0.0.0")
    assert access.tokens == {
        "s3cret one": "full",
        "s3cret-two": "full",
        "s3cret-three": "full",
        "s3cret-four": "read-only",
    }
    assert "s3cret" not in repr(access)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "[::1]", " LocalHost "])
def test_loopback_needs_no_token(host):
    assert Access.from_environment(host) == Access()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example.org"])
def test_any_other_host_needs_a_token_or_the_flag(host):
    with pytest.raises(ValueError, match=r"Set TRAINWARDEN_TOKEN.*--no-auth"):
        Access.from_environment(host)
    assert Access.from_environment(host, no_auth=True).no_auth


def test_an_ambiguous_setting_stops_the_start(monkeypatch, capsys):
    monkeypatch.setenv("TRAINWARDEN_TOKEN", "s3cret")
    assert main(["serve", "--port", "0", "--no-auth"]) == 2
    monkeypatch.setenv("TRAINWARDEN_READ_TOKEN", "s3cret")
    assert main(["serve", "--port", "0"]) == 2
    printed = capsys.readouterr().err
    assert "Drop one of the two" in printed
    assert "TRAINWARDEN_TOKEN and TRAINWARDEN_READ_TOKEN hold the same token" in printed
    assert "s3cret" not in printed
