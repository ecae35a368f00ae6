"""Divides each command's share among the workers that it starts by itself."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import ALL_SIBLINGS, Options
from ompplace._plan import LeftOut, Reason, unpinned
from ompplace._planning.planner import make_plan
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._plan import Placement, Plan
    from ompplace._topology import Topology

# These are about one team, so they are decided again for the workers' teams.
_TEAM_REASONS = (Reason.SIBLING, Reason.EQUAL, Reason.THREADS, Reason.QUOTA)


def with_children(topology: Topology, options: Options, plan: Plan, count: int) -> Plan:
    """Each placement becomes a parent's, with `count` children."""
    shares = CpuSet().union(*(placement.share for placement in plan))
    reasons: dict[tuple[str, str | float | None], CpuSet] = {}
    for each in plan.unused:
        reasons[each.reason, each.detail] = each.cpus - shares if each.reason in _TEAM_REASONS else each.cpus
    parents, warnings = [], list(plan.warnings)
    if options.bind == "strict":
        warnings.append("a program's own workers cannot be bound as strict, so they are bound as threads")
    for placement in plan:
        own = _divide(topology, options, placement, plan.workers, count)
        parents.append(as_parent(placement, min(child.threads for child in own), own.placements))
        warnings += own.warnings
        for each in own.unused:
            if each.reason in _TEAM_REASONS:
                key = each.reason, topology.quota if each.reason == Reason.QUOTA else None
                reasons[key] = reasons.get(key, CpuSet()) | each.cpus
    unused = [
        LeftOut(cpus=cpus, reason=why, detail=detail) for (why, detail), cpus in reasons.items() if cpus
    ]
    return plan._replace(
        placements=tuple(parents), warnings=tuple(dict.fromkeys(warnings)), unused=tuple(unused)
    )


def as_parent(placement: Placement, threads: int, children: tuple[Placement, ...] = ()) -> Placement:
    """A parent has the whole share, and one worker's count."""
    team = CpuSet().union(*(child.team for child in children)) or placement.share
    return unpinned(placement)._replace(threads=threads, team=team, children=children)


def _divide(topology: Topology, options: Options, placement: Placement, commands: int, count: int) -> Plan:
    share = placement.share
    if count > len(share):
        raise PlanError(
            f"--children {count}: each worker needs a CPU, but the command has only "
            f"{counted(len(share), 'CPU')} ({brief(share)}); use --children {len(share)} or fewer"
        )
    quota = topology.quota
    is_limited = quota is not None and quota < len(topology.allowed) and options.map is None
    part = topology._replace(
        allowed=topology.allowed | share, quota=quota / commands if quota and is_limited else None
    )
    own = Options(
        workers=count,
        workers_source="--children",
        cpus=share,
        smt=ALL_SIBLINGS if options.map is not None else options.smt,
        threads=options.threads,
        equal=options.equal,
        bind="threads" if placement.bind == "strict" else placement.bind,
        memory=options.memory,
    )
    return make_plan(part, own)
