"""Notifications straight from the training process, for a run that has no service."""

import logging
import queue
import shlex
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainwarden.console import say
from trainwarden.sinks import Sink
from trainwarden_core.environment import data_dir
from trainwarden_core.findings import Finding
from trainwarden_core.notices import Notice, notice_of, public_name, split_urls
from trainwarden_core.records import End, Header

if TYPE_CHECKING:
    from apprise import Apprise

FLUSH_SECONDS = 4.0
RETRY_SECONDS = (1.0, 5.0, 30.0, 120.0)
MAX_WAITING = 100


class NotifySink(Sink):
    """Each URL has a thread of its own, so that one which hangs delays no other."""

    def __init__(self, header: Header, urls: str) -> None:
        self._header = header
        self._view = f"TRAINWARDEN_DIR={shlex.quote(str(data_dir()))} trainwarden report {header.run}"
        self._couriers = [
            _Courier(url, public_name(url, position), speaks=header.rank == 0)
            for position, url in enumerate(split_urls(urls), 1)
        ]

    def on_finding(self, finding: Finding) -> None:
        header = self._header
        notice = notice_of(finding, run=header.name, project=header.project, user=header.user, view=self._view)
        for courier in self._couriers:
            courier.post(notice)

    def close(self, end: End, findings: Sequence[Finding]) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        for courier in self._couriers:
            courier.hurry()
        for courier in self._couriers:
            courier.finish(deadline)


class _Courier:
    """Sends one URL's notices in order. Apprise is imported on its thread too: that takes about a second."""

    _loading = threading.Lock()

    def __init__(self, url: str, name: str, speaks: bool) -> None:
        self._name, self._speaks = name, speaks
        self._waiting: queue.SimpleQueue[Notice | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._posted = self._sent = 0
        self._usable = True
        self._thread = threading.Thread(target=self._work, args=(url,), name="trainwarden-notify", daemon=True)
        self._thread.start()

    def post(self, notice: Notice) -> None:
        self._posted += 1
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(notice)

    def hurry(self) -> None:
        self._closing.set()
        self._waiting.put(None)

    def finish(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._usable and self._sent < self._posted:
            say(f"{self._posted - self._sent} of {self._posted} messages did not reach {self._name}.")

    def _work(self, url: str) -> None:
        try:
            target = self._load(url)
        except ValueError as error:
            self._usable = False
            if self._speaks:
                say(f"TRAINWARDEN_NOTIFY: {error}")
            return
        while notice := self._waiting.get():
            self._sent += self._send(target, notice)

    def _load(self, url: str) -> "Apprise":
        with self._loading:
            try:
                import apprise
            except ImportError as error:
                raise ValueError(
                    'this needs the `notify` extra. In a clone of trainwarden, run: pip install ".[notify]"'
                ) from error
            # With these, Apprise sends on this thread. Its own pool would hold up the exit, and refuses work by then.
            target = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
            log = logging.getLogger("apprise")
            was_disabled, log.disabled = log.disabled, True  # It logs a URL that it cannot parse.
            try:
                if not target.add(url):
                    raise ValueError(f"Apprise cannot use {self._name}. Try it with: apprise -vv -b test URL")
            finally:
                log.disabled = was_disabled
            return target

    def _send(self, target: "Apprise", notice: Notice) -> bool:
        for pause in (*RETRY_SECONDS, 0):
            last_try = self._closing.is_set()
            if target.notify(notice.body, notice.title, notice.kind, body_format="text"):
                return True
            if last_try:
                break
            self._closing.wait(pause)
        return False
