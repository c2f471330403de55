"""How a command says that it could not do its job."""

import contextlib
from collections.abc import Iterator


class CommandError(Exception):
    """Printed without a traceback; the exit code is 2."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional part: turns a missing package into the way to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CommandError(
            f"this needs the `{extra}` extra ({error.name} is not installed). "
            f'In a clone of trainwarden, run: pip install ".[{extra}]"'
        ) from error
