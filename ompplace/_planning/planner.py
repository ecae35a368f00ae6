"""Makes a plan in steps: the pool, the shares, the teams, and then each worker's memory."""

from __future__ import annotations

from ompplace._options import parse_options
from ompplace._plan import MASKS_ARE_FORBIDDEN, Placement, Plan, narrow_to_rank
from ompplace._planning.draft import Draft
from ompplace._planning.memory import choose_memory
from ompplace._planning.shares import choose_shares
from ompplace._planning.teams import choose_teams
from ompplace._text import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ompplace._cpuset import CpuSet
    from ompplace._options import Options
    from ompplace._topology import Topology


def create_omp_places(resources: Topology, strategy: str = "auto", smt: int | str | None = None) -> Plan:
    """Plan one worker for each socket, node or other part of a machine. It starts nothing.

    Args:
        resources: The machine, from `Topology.read`.
        strategy: "sockets", "nodes", "books", "l3" or "cores"; "auto" and "all" give one worker.
        smt: Threads for each core, or "all". By default 1, and up to 4 on POWER.

    Returns:
        A Plan, which is a sequence of placements. Each one's `places` is a value for OMP_PLACES.

    Raises:
        PlanError: `strategy` or `smt` is none of these.

    >>> {placement.threads for placement in create_omp_places(Topology.read(), "cores", 1)}
    {1}
    """
    return make_plan(resources, parse_options({"strategy": strategy, "smt": smt}))


def make_plan(
    topology: Topology, options: Options, zones: Sequence[CpuSet] = (), claimed: CpuSet | None = None
) -> Plan:
    """`zones` has the CPUs that each rank must stay within, if any; `claimed`, those of this job's claim."""
    draft = Draft(topology, options, claimed)
    shares, reserved = choose_shares(draft, zones)
    placements = _place(draft, shares, *choose_teams(draft, shares))
    plan = Plan(
        placements=placements,
        workers=len(placements),
        reserved=reserved,
        warnings=tuple(dict.fromkeys(draft.warnings)),
        unused=tuple(draft.left_out),
    )
    return plan if options.rank is None else narrow_to_rank(plan, options.rank)


def usable_cpus(topology: Topology, options: Options) -> CpuSet:
    """The pool that these options plan from."""
    return Draft(topology, options).pool


def _binding(draft: Draft) -> str:
    options = draft.options
    if not draft.topology.can_pin:
        return "none"
    if "sched_setaffinity" in draft.topology.forbidden_calls and options.bind != "none":
        draft.warnings.append(MASKS_ARE_FORBIDDEN)
        return "none"
    if options.bind != "auto":
        return options.bind
    if options.keeps_counts:  # A team of unknown size fits no list of places.
        return "worker"
    # Under a quota the CPUs are shared with strangers, who would all pin to the same first few.
    return "worker" if draft.budget and options.map is None and not options.claim else "threads"


def stacking_warnings(topology: Topology, masks: Sequence[CpuSet]) -> list[str]:
    """For threads that float in these masks."""
    stuck = [mask & topology.isolated for mask in masks if len(mask) > 1] if topology.isolated else []
    if not any(stuck):
        return []
    return [
        f"the kernel does not spread threads over the isolated CPUs {brief(stuck[0].union(*stuck))}, so "
        "unpinned threads stack up or leave them idle; `ompplace run --bind threads` pins each"
    ]


def _place(
    draft: Draft, shares: list[CpuSet], teams: list[CpuSet], masks: list[CpuSet]
) -> tuple[Placement, ...]:
    bind = _binding(draft)
    if bind == "worker":
        masks = shares
    nodes = list(map(draft.table.nodes_of, masks))
    policies = {each: choose_memory(draft, each, bind) for each in dict.fromkeys(nodes)}
    if draft.options.l3 == "spread" and (bind in ("worker", "none") or not draft.topology.l3):
        why = "threads that are not pinned" if draft.topology.l3 else "a machine that shows no L3 groups"
        draft.warnings.append(f"--l3 spread has no effect on {why}")
    if bind == "none":
        masks = [draft.topology.allowed] * len(teams)
    if bind in ("worker", "none"):
        draft.warnings += stacking_warnings(draft.topology, masks if bind == "worker" else [draft.pool])
    placements = []
    for rank, team in enumerate(teams):
        memory, memory_nodes = policies[nodes[rank]]
        fields = {
            "rank": rank,
            "cpus": masks[rank],
            "threads": len(team),
            "bind": bind,
            "team": team,
            "share": shares[rank],
            "memory": memory,
            "memory_nodes": memory_nodes,
        }
        placements.append(Placement._unchecked(fields))
    return tuple(placements)
