"""One file a check. A check is a function of plain snapshots: no I/O, and no torch."""
