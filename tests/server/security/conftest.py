import pytest

from tests.support.service import live_service
from trainwarden_server.security import Access

TOKENS = {"full-new": "full", "full-old": "full", "ingest": "ingest-only", "read": "read-only"}


@pytest.fixture(scope="module")
def tokenless():
    with live_service(access=Access(allowed_hosts=frozenset({"hub.example.org"}))) as service:
        yield service


@pytest.fixture(scope="module")
def guarded():
    with live_service(access=Access(TOKENS)) as service:
        del service.client.headers["Authorization"]
        yield service
