"""Divides each command's share among the workers that it starts by itself."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import ALL_SIBLINGS, Options
from ompplace._plan import LeftOut, Reason, unpinned
from ompplace._planning.planner import make_plan
from ompplace._planning.teams import beyond_quota
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._plan import Placement, Plan
    from ompplace._topology import Topology

# These are about one team, so they are decided again for the workers' teams.
_LIMITS = (Reason.QUOTA, Reason.GRANT)
_TEAM_REASONS = (Reason.SIBLING, Reason.EQUAL, Reason.THREADS, *_LIMITS)
_NOT_STRICT = "children cannot be bound as strict, so they are bound as threads"


def with_children(topology: Topology, options: Options, plan: Plan, count: int) -> Plan:
    """Each placement becomes a parent's, with `count` children."""
    shares = CpuSet().union(*(placement.share for placement in plan))
    reasons: dict[tuple[str, str | float | None], CpuSet] = {}
    for each in plan.unused:
        reasons[each.reason, each.detail] = each.cpus - shares if each.reason in _TEAM_REASONS else each.cpus
    parents, warnings = [], list(plan.warnings)
    if options.bind == "strict":
        warnings.append(_NOT_STRICT)
    for placement in plan:
        own = _divide(topology, options, placement, plan.workers, count)
        parents.append(as_parent(placement, min(child.threads for child in own), own.placements))
        warnings += own.warnings
        for each in own.unused:
            if each.reason in _TEAM_REASONS:
                key = beyond_quota(topology) if each.reason in _LIMITS else (each.reason, None)
                reasons[key] = reasons.get(key, CpuSet()) | each.cpus
    unused = [
        LeftOut(cpus=cpus, reason=why, detail=detail) for (why, detail), cpus in reasons.items() if cpus
    ]
    return plan._replace(
        placements=tuple(parents), warnings=tuple(dict.fromkeys(warnings)), unused=tuple(unused)
    )


def grouped_as_parents(topology: Topology, options: Options, count: int, claimed: CpuSet | None) -> Plan:
    """Plans the children first, each by its own device. A parent has what its `count` have together."""
    commands, is_strict = options.workers or 1, options.bind == "strict"
    options = options._replace(workers=commands * count, rank=None, workers_source="--children")
    plan = make_plan(topology, options._replace(bind="threads") if is_strict else options, claimed=claimed)
    parents = []
    for rank in range(commands):
        own = tuple(each._replace(rank=at) for at, each in enumerate(plan[rank * count :][:count]))
        nodes = tuple(sorted({node for each in own for node in each.memory_nodes}))
        parent = own[0]._replace(
            rank=rank,
            share=CpuSet().union(*(each.share for each in own)),
            memory="none" if len(nodes) > 1 and options.memory == "auto" else own[0].memory,
            memory_nodes=nodes,
        )
        parents.append(as_parent(parent, min(each.threads for each in own), own))
    warnings = (*plan.warnings, _NOT_STRICT) if is_strict else plan.warnings
    return plan._replace(placements=tuple(parents), workers=commands, warnings=warnings)


def as_parent(placement: Placement, threads: int, children: tuple[Placement, ...] = ()) -> Placement:
    """A parent has the whole share, and one worker's count."""
    team = CpuSet().union(*(child.team for child in children)) or placement.share
    return unpinned(placement)._replace(threads=threads, team=team, children=children)


def _divide(topology: Topology, options: Options, placement: Placement, commands: int, count: int) -> Plan:
    share = placement.share
    if count > len(share):
        raise PlanError(
            f"--children {count}: each child needs a CPU, but the command has only "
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
        l3=options.l3,
        bind="threads" if placement.bind == "strict" else placement.bind,
        memory=options.memory,
    )
    return make_plan(part, own)
