"""How much one request, and one client, may ask of the service."""

import contextlib
import time
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable

import anyio
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MIB = 1 << 20
MAX_INGEST_BYTES = 64 * MIB
"""As sent and as decompressed. The layout of a model with `MAX_TENSORS` tensors fits."""
MAX_OTHER_BYTES = 16 << 10
MAX_BYTES_IN_FLIGHT = 4 * MAX_INGEST_BYTES
MAX_RECORDS = 10_000
MAX_VALUES = 4_000_000
"""Parsed, `[],` takes twenty times its size, so bytes alone do not bound memory. A tensor is about ten values."""
MAX_NESTING = 64
REQUESTS_PER_SECOND = 1_000
STALLED_UPLOAD_SECONDS = 60.0

_GZIP = 16 + zlib.MAX_WBITS
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


def too_deep(line: bytes) -> bool:
    """Whether JSON nests past `MAX_NESTING`. Linear, and safe to ask before a recursive parser sees the text."""
    if line.count(b"[") + line.count(b"{") <= MAX_NESTING:
        return False
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    changes = np.frombuffer(unescaped.translate(_DEPTH_CHANGE, _NOT_STRUCTURE), dtype=np.int8)
    in_string = np.logical_xor.accumulate(changes == 0)
    # The depth moves by one, so it passes the limit before an int8 can wrap.
    return bool(np.cumsum(changes[~in_string], dtype=np.int8).max(initial=0) > MAX_NESTING)


def _come_back(detail: str) -> HTTPException:
    return HTTPException(429, detail, headers={"Retry-After": "1"})


class RateLimit:
    """A token bucket for each client, one second deep."""

    def __init__(self, per_second: int) -> None:
        self._rate = per_second
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def admit(self, client: Hashable) -> None:
        now = time.monotonic()
        # A bucket left alone for a second is full, which is the same as having none.
        while self._buckets and now - next(iter(self._buckets.values()))[1] >= 1:
            self._buckets.popitem(last=False)
        left, then = self._buckets.pop(client, (self._rate, now))
        left = min(self._rate, left + (now - then) * self._rate)
        self._buckets[client] = (left - 1 if left >= 1 else left, now)
        if left < 1:
            raise _come_back(f"More than {self._rate} requests a second from this address (see --rate-limit).")


class Bodies:
    """Reads request bodies, and bounds the memory that they hold, alone and together."""

    def __init__(self) -> None:
        self._in_flight = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, limit: int) -> AsyncIterator[bytes]:
        """The decompressed body, which counts as in flight until the block ends."""
        held = values = 0
        try:
            pieces = []
            async for piece in _decompressed(request, limit):
                held += len(piece)
                self._in_flight += len(piece)
                if held > limit:
                    raise _too_large(limit)
                values += piece.count(b",") + piece.count(b"[") + piece.count(b"{")
                if values > MAX_VALUES:
                    raise HTTPException(413, f"The body is over the limit of {MAX_VALUES:,} JSON values.")
                if self._in_flight > MAX_BYTES_IN_FLIGHT:
                    raise _come_back("The service holds as many uploads as it can.")
                pieces.append(piece)
            body = b"".join(pieces)
            pieces.clear()
            yield body
        finally:
            self._in_flight -= held


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"The body is over the limit of {limit:,} bytes, as sent or decompressed.")


async def _as_sent(request: Request, limit: int) -> AsyncIterator[bytes]:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(limit)
    received, more = 0, True
    try:
        while more:
            with anyio.fail_after(STALLED_UPLOAD_SECONDS):
                message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            received += len(chunk)
            if received > limit:
                raise _too_large(limit)
            yield chunk
    except TimeoutError:
        raise HTTPException(408, f"The upload stood still for {STALLED_UPLOAD_SECONDS:.0f} s.") from None


async def _decompressed(request: Request, limit: int) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise HTTPException(415, "The only Content-Encoding that the service takes is gzip.")
    inflater = zlib.decompressobj(_GZIP) if encoding == "gzip" else None
    try:
        async for chunk in _as_sent(request, limit):
            if inflater is None:
                yield chunk
                continue
            # In small pieces, so that a bomb is refused long before it is unpacked.
            while piece := inflater.decompress(chunk, MIB):
                yield piece
                chunk = inflater.unconsumed_tail
            if inflater.unused_data:
                raise HTTPException(400, "The body goes on after its gzip stream ends.")
    except zlib.error as error:
        raise HTTPException(400, f"The body is not valid gzip: {error}") from None
    if inflater is not None and not inflater.eof:
        raise HTTPException(400, "The body's gzip stream is cut short.")
