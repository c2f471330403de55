"""Where our own bugs end: one warning, and the training goes on."""

import contextlib
import logging
from collections.abc import Iterator

from trainwarden.console import say

log = logging.getLogger("trainwarden")


def report_failure(what: str, error: Exception) -> None:
    first_line = str(error).strip().partition("\n")[0][:200]
    say(f"{what} raised {type(error).__name__} ({first_line}) and is switched off. Training goes on.")
    log.debug("%s failed", what, exc_info=error)


@contextlib.contextmanager
def contained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_failure(what, error)
