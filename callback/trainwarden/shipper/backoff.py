"""How long to leave a failing service alone."""

import random

from trainwarden.shipper.connection import Undelivered

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
OUTAGE_SECONDS = 60.0
"""A service that has answered before may be away for this long, as for a restart, before that is news."""

# Never the shared generator: a draw from it would change the user's run, and seeded ranks would all retry at once.
_jitter = random.SystemRandom()


def pause_after(failure: Undelivered, failures_in_a_row: int) -> float:
    """Doubles with each failure, and is never less than the service asked for."""
    pause = min(FIRST_PAUSE * 2.0 ** min(failures_in_a_row - 1, 16), LONGEST_PAUSE)
    return failure.retry_after + pause * _jitter.uniform(0.5, 1.0)
