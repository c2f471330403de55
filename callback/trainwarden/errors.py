"""The only exception that a monitor raises into training, and only when asked to."""

from trainwarden_core.findings import Finding


class CriticalFindingError(Exception):
    """Raised under `on_critical="raise"`. `.finding` is None on a rank that stops for another rank's finding."""

    def __init__(self, finding: Finding | None) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return str(self.finding or "another rank has a critical finding")
