"""Records, journals, findings and checks: what both sides share. Internal; the public API is `trainwarden`."""
