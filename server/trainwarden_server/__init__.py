"""The service: ingest, SQL store, API, metrics, pages and notifications. Internal; use `trainwarden serve`."""
