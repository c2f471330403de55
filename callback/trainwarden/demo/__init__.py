"""`trainwarden demo`: one real fine-tune, run broken and then sound."""
