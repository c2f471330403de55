"""The SQL store. `Store` is the way in, and `ingest.py` the one path by which records are written."""

from trainwarden_server.store.errors import DatabaseUnavailable, NotFound, StoreError
from trainwarden_server.store.store import Store

__all__ = ["DatabaseUnavailable", "NotFound", "Store", "StoreError"]
