import time

import httpx
import pytest

from tests.server.security.conftest import TOKENS
from tests.support.browser import chromium
from tests.support.journals import MadeUpRun
from tests.support.proxy import Proxy, certificate
from tests.support.service import live_service
from tests.support.stored import batch_of
from trainwarden_server.security import Access, login

PAGE = {"Accept": "text/html"}


def sign_in(service, token, **fields):
    return httpx.post(f"{service.url}/login", data={"token": token, **fields})


def test_a_browser_signs_in_and_out_through_tls_a_prefix_and_two_replicas(tmp_path, data_dir):
    run = MadeUpRun(data_dir, name="behind the proxy")
    with (
        live_service(access=Access(TOKENS)) as one,
        live_service(access=Access(TOKENS)) as two,
        Proxy(one.url, two.url, prefix="/team/runs", tls=certificate(tmp_path)) as proxy,
        chromium() as browser,
    ):
        for replica in (one, two):
            replica.client.post("/api/v1/ingest", content=batch_of(run), headers={"Authorization": "Bearer ingest"})
        page, complaints = browser.new_page(ignore_https_errors=True), []
        page.on("console", lambda message: complaints.append(message.text))
        wanted = f"{proxy.url}/runs/{run.header.run}?from=mail"
        page.goto(wanted)
        for token, problem in [("typo", "not one of this service's"), ("ingest", "only sends runs")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button").click()
            page.get_by_text(problem).wait_for()
        page.get_by_label("Token").fill(" read ")
        page.get_by_role("button").click()
        page.wait_for_url(wanted)
        assert "behind the proxy" in page.content()

        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Lax")
        page.locator("form[action$=logout] button").click()
        page.get_by_label("Token").wait_for()
        assert (page.url, page.context.cookies()) == (f"{proxy.url}/", [])
        assert [text for text in complaints if "Content Security Policy" in text] == []


@pytest.mark.parametrize(("token", "deleting"), [("read", 403), ("full-old", 404)])
def test_a_session_has_its_tokens_rights_and_does_not_hold_the_token(guarded, token, deleting):
    cookies = sign_in(guarded, token).cookies
    assert token not in cookies[login.COOKIE]
    assert httpx.get(f"{guarded.url}/api/v1/runs", cookies=cookies).status_code == 200
    assert httpx.delete(f"{guarded.url}/api/v1/runs/none", cookies=cookies).status_code == deleting
    elsewhere = {"Sec-Fetch-Site": "same-site"}
    assert httpx.delete(f"{guarded.url}/api/v1/runs/none", cookies=cookies, headers=elsewhere).status_code == 403


def test_withdrawing_a_token_ends_its_sessions_and_no_others(guarded):
    with live_service(access=Access({"full-new": "full"})) as rotated:
        for token, status in [("full-new", 200), ("full-old", 401)]:
            assert httpx.get(rotated.url, cookies=sign_in(guarded, token).cookies).status_code == status


def test_a_root_path_keeps_the_cookie_from_the_hosts_other_applications():
    with live_service(access=Access(TOKENS), root_path="/runs") as service:
        assert "; Path=/runs;" in sign_in(service, "read").headers["Set-Cookie"]


def test_a_session_expires(guarded, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr(login.TimestampSigner, "get_timestamp", lambda self: int(time.time()) - 15 * 86_400)
        cookies = sign_in(guarded, "read").cookies
    assert login.COOKIE in cookies
    assert httpx.get(guarded.url, cookies=cookies).status_code == 401


@pytest.mark.parametrize("value", [b"session", b"session.AAAA.AAAA", b"..", b"\xff.\xfe.\xfd", b'"\\000"'])
def test_a_made_up_cookie_gets_the_form(guarded, value):
    answer = guarded.client.get("/", headers={"Cookie": login.COOKIE.encode() + b"=" + value, **PAGE})
    assert answer.status_code == 401
    assert 'type="password"' in answer.text


@pytest.mark.parametrize("wanted", ["//example.org", "https://example.org", "/\\example.org", "/\r\nX: y", "\ufffd"])
def test_signing_in_never_leads_to_another_site(guarded, wanted):
    answer = sign_in(guarded, "read", next=wanted)
    assert answer.status_code == 303
    assert answer.next_request.url.host == "127.0.0.1"
    assert answer.next_request.url.raw_path[:2] not in (b"//", b"/\\")


def test_the_form_keeps_what_it_was_sent_as_text(guarded):
    assert "<img" not in sign_in(guarded, "<img>", next='"><img src=x>').text
