"""One run from the journals of its ranks and attempts. The service and the command line both go by these rules."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from trainwarden_core import norms
from trainwarden_core.findings import SEVERITY_ORDER, Finding, worst_first
from trainwarden_core.records import Header, Layout, Step, to_number


def merge_step(by_rank: Sequence[tuple[Header, Step]], layout: Layout) -> tuple[Step, str]:
    """One step from its ranks' records, lowest rank first, and the scope of its norms.

    `layout` is the first record's. The scope is "global"; "local" where a backend shows only the first rank's own
    gradients; or "partial" while shards are still missing. The loss is the mean over ranks.
    """
    header, step = by_rank[0]
    losses = [float(record.loss) for _, record in by_rank if record.loss is not None]
    if len(losses) > 1:
        step = replace(step, loss=to_number(sum(losses) / len(losses)))
    if header.norms != "shard":
        return step, header.norms
    shards = {h.shard: norms.unpack(record.norms) for h, record in by_rank if len(record.norms) == len(step.norms)}
    whole = norms.combine_shards(list(shards.values()))
    active = [name for name, group in step.groups.items() if group.active]
    groups = norms.summarise(whole, norms.group_positions(layout.parameters), active)
    return replace(step, norms=norms.pack(whole), groups=groups), "global" if len(
        shards
    ) >= header.shards else "partial"


def last_visible_step(later_attempts: Iterable[Header]) -> float:
    """An attempt's steps after this one were repeated by a later attempt, and are hidden."""
    return min((header.resumed_from for header in later_attempts), default=math.inf)


def merge_findings(by_rank: Iterable[Finding]) -> list[Finding]:
    """One attempt's findings, worst first, from each rank's latest record of each. One is open while any rank's is."""
    by_id: dict[str, list[Finding]] = {}
    for finding in by_rank:
        by_id.setdefault(finding.id, []).append(finding)
    return worst_first(_merge_finding(copies) for copies in by_id.values())


def _merge_finding(copies: list[Finding]) -> Finding:
    worst = min(copies, key=lambda f: (-SEVERITY_ORDER[f.severity], f.step, f.ranks))
    resolved = [f.resolved_step for f in copies if f.resolved_step is not None]
    return replace(
        worst,
        ranks=tuple(sorted({rank for f in copies for rank in f.ranks})),
        resolved_step=max(resolved) if len(resolved) == len(copies) else None,
    )


def superseded(finding: Finding, resumed_from: int) -> Finding:
    """An earlier attempt's finding counts as resolved by the resume: the new attempt raises it again if it holds."""
    if finding.resolved_step is not None:
        return finding
    return replace(finding, resolved_step=max(resumed_from, finding.step))
