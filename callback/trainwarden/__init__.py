"""Names silently broken fine-tuning runs, with the cause and the fix."""
