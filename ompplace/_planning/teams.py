"""Picks the CPUs of each worker's threads from its share."""

from __future__ import annotations

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import ALL_SIBLINGS, Options
from ompplace._plan import MASKS_ARE_FORBIDDEN, Reason
from ompplace._planning.draft import Draft
from ompplace._text import brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._plan import Plan
    from ompplace._topology import Topology

    Why = tuple[str, str | float | None]  # a reason, and its detail


def choose_teams(draft: Draft, shares: list[CpuSet]) -> tuple[list[CpuSet], list[CpuSet]]:
    """The teams, and the masks of their workers. --threads narrows only the first."""
    options, pick = draft.options, draft.table.team
    smt = ALL_SIBLINGS if options.map is not None else options.smt or draft.topology.default_smt
    teams = [pick(share, smt, 65536) for share in shares]
    sizes = list(map(len, teams))
    if options.team_size is not None and options.team_size > min(sizes):
        _allow_siblings(draft, options.team_size, shares, sizes)
        smt = ALL_SIBLINGS
        teams = [pick(share, smt, max(options.team_size, sizes[at])) for at, share in enumerate(shares)]
    draft.keep(CpuSet().union(*teams), Reason.SIBLING)
    untrimmed = teams
    wanted, why = _final_sizes(draft, sizes)
    spreads = options.l3 == "spread"
    if wanted != sizes:
        regions = [_spread(draft, *each) for each in zip(shares, wanted, strict=True)] if spreads else shares
        teams = [pick(region, smt, wanted[rank]) for rank, region in enumerate(regions)]
        draft.keep(CpuSet().union(*teams), *why)
    _warn_of_imbalance(draft, teams)
    if options.team_size is None:
        return teams, teams
    return teams, [team | whole for team, whole in zip(teams, untrimmed, strict=True)]


def with_siblings(topology: Topology, plan: Plan, threads: int) -> Plan:
    """A lone worker whose own count is larger than its cores gets their other CPUs too."""
    placement = plan[0]
    siblings = CpuSet().union(*(each.cpus for each in plan.unused if each.reason == Reason.SIBLING))
    is_trimmed = any(each.reason in (Reason.QUOTA, Reason.GRANT) for each in plan.unused)
    if threads <= placement.threads or placement.share.isdisjoint(siblings) or is_trimmed:
        return plan
    team = Draft(topology, Options()).table.team(placement.share, ALL_SIBLINGS, threads)
    placement = placement._replace(cpus=placement.cpus | placement.share, team=team, threads=len(team))
    unused = [each._replace(cpus=each.cpus - team) for each in plan.unused]
    return plan._replace(placements=(placement,), unused=tuple(each for each in unused if each.cpus))


def as_alone(topology: Topology, options: Options, plan: Plan) -> Plan:
    """For a lone worker that keeps the mask and memory policy which it inherits, and so its usual count."""
    if not options.team_size and plan[0].threads == len(plan[0].team):
        threads = min(len(topology.allowed), max(1, int(topology.quota or len(topology.allowed))))
        plan = with_siblings(topology, plan, threads)
        plan = plan._replace(placements=(plan[0]._replace(threads=threads),))
    return plan._replace(
        placements=(plan[0]._replace(cpus=topology.allowed, memory="none", memory_nodes=()),),
        warnings=tuple(each for each in plan.warnings if each != MASKS_ARE_FORBIDDEN),
    )


def team_of(topology: Topology, share: CpuSet, threads: int) -> CpuSet:
    """A core for each thread if they fit, and otherwise a CPU."""
    fits = threads <= len(topology._cores_in(share))
    return Draft(topology, Options()).table.team(share, 1 if fits else ALL_SIBLINGS, threads)


def _spread(draft: Draft, share: CpuSet, threads: int) -> CpuSet:
    """The cores for a team that takes the share's L3 groups in turn."""
    table, fast = draft.table, share - draft.topology.efficiency
    region = fast if table.count(fast) >= threads else share
    groups = [group & region for group in draft.topology.l3 if not group.isdisjoint(region)]
    sizes = list(map(table.count, groups))
    if sum(sizes) <= threads:
        return share
    if threads < len(groups):  # evenly, and so over all nodes
        return CpuSet().union(*(table.take(groups[at * len(groups) // threads], 1) for at in range(threads)))
    return CpuSet().union(*map(table.take, groups, _level_down(sizes, threads)))


def _allow_siblings(draft: Draft, threads: int, shares: list[CpuSet], sizes: list[int]) -> None:
    fixed = draft.options.smt is not None
    room = sizes if fixed else [len(share) for share in shares]
    if threads > min(room):
        rank = room.index(min(room))
        hint = ", or raise --smt" if len(shares[rank]) > room[rank] else ""
        raise PlanError(
            f"--threads {threads}: {draft.options.noun} {rank} has room for only {room[rank]} on CPUs "
            f"{brief(shares[rank])}; use --threads {room[rank]} or fewer{hint}"
        )
    draft.warnings.append(f"--threads {threads} puts several threads on a core; --smt all confirms that")


def _final_sizes(draft: Draft, sizes: list[int]) -> tuple[list[int], Why]:
    """Each team's size, and the reason for any trimming."""
    options, budget = draft.options, draft.budget
    why: Why = (Reason.EQUAL, None)
    if options.team_size is not None:
        sizes, why = [options.team_size] * len(sizes), (Reason.THREADS, None)
    if budget and sum(sizes) > budget:
        quota = _name_of_quota(draft.topology)
        if options.team_size is not None or options.map is not None:
            flag = options.map_source if options.team_size is None else "--threads"
            fate = f"is more than {quota}" if draft.topology.quota_source else f"{quota} will throttle"
            draft.warnings.append(f"{flag} asks for {sum(sizes)} threads, which {fate}")
        else:
            sizes, why = _level_down(sizes, budget), beyond_quota(draft.topology)
            if len(sizes) > budget:
                draft.warnings.append(
                    f"{counted(len(sizes), options.noun)} are more than {quota} can run; "
                    f"lower {options.workers_source}"
                )
    return [min(sizes)] * len(sizes) if options.equal else sizes, why


def _name_of_quota(topology: Topology) -> str:
    if topology.quota_source:
        return f"the grant of {topology.quota:g} CPUs from {topology.quota_source}"
    return f"the cgroup quota of {topology.quota:g} CPUs"


def beyond_quota(topology: Topology) -> Why:
    return (
        (Reason.GRANT, _name_of_quota(topology)) if topology.quota_source else (Reason.QUOTA, topology.quota)
    )


def _level_down(sizes: list[int], budget: int) -> list[int]:
    """Share `budget` as evenly as the sizes allow. Everyone keeps at least one."""
    result, left = sizes[:], budget
    for done, rank in enumerate(sorted(range(len(sizes)), key=lambda rank: (sizes[rank], -rank))):
        result[rank] = max(1, min(sizes[rank], left // (len(sizes) - done)))
        left -= result[rank]
    return result


def _warn_of_imbalance(draft: Draft, teams: list[CpuSet]) -> None:
    sizes = list(map(len, teams))
    least, most = min(sizes), max(sizes)
    if most - least > 1 or 5 * most > 6 * least:
        draft.warnings.append(
            f"teams are lopsided, from {least} to {most} threads; "
            "for workers that run in lock step, --equal trims them to the smallest"
        )
    slow = draft.topology.efficiency
    if slow and any(not team.isdisjoint(slow) and not team <= slow for team in teams):
        draft.warnings.append(
            "a team mixes performance and efficiency cores, and so runs at the slower ones' pace; "
            "--kind performance leaves those out"
        )
