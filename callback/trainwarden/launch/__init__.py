"""`trainwarden run`: starts a command so that every Trainer in it, in any of its processes, gets a monitor."""
