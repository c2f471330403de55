"""Benchmarks of the service. Run each from the repository root: `python -m benchmarks.service.NAME`."""
