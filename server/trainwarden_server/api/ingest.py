"""`POST /api/v1/ingest`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import msgspec
from fastapi import APIRouter, Request, Response

from trainwarden_core.records import Record
from trainwarden_server.api import openapi
from trainwarden_server.api.answers import answer
from trainwarden_server.security.limits import MAX_RECORDS
from trainwarden_server.store import Store
from trainwarden_server.store.batches import Envelope
from trainwarden_server.store.ingest import Receipt


def router(store: Store) -> APIRouter:
    routes = APIRouter()
    # Threads of its own, so that a backlog of batches never keeps a page or a scrape waiting for one.
    writers = ThreadPoolExecutor(1 if store.database.is_sqlite else 4, thread_name_prefix="ingest")

    batch = msgspec.json.schema(Envelope)["$defs"]["Envelope"]
    batch["properties"]["records"] |= {"items": openapi.schema_of(Record), "maxItems": MAX_RECORDS}

    @routes.post(
        "/api/v1/ingest",
        responses=openapi.responses(Receipt, 409, 410, 413, *openapi.COMMON_ERRORS),
        openapi_extra=openapi.request_body(batch),
    )
    async def ingest(request: Request) -> Response:
        """Store a batch of one journal's records, all of it or none. Sending a record again does no harm."""
        body = await request.body()
        return answer(await asyncio.get_running_loop().run_in_executor(writers, store.ingest, body))

    return routes
