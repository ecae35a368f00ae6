"""The plans that are worth trying on a machine, within the options that the user has fixed."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise, product

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._plan import Placement, Plan
from ompplace._topology import Topology
from ompplace._tune.values import Candidate

Choices = dict[str, str]
Planner = Callable[[Choices], Plan]  # adds the user's options, and raises PlanError

_SETS_WORKERS = {"--workers", "--map", "--strategy", "--near"}


def candidates(
    topology: Topology,
    given: Collection[str],
    plan: Planner,
    extras: Mapping[str, Sequence[str]],
    pool: int = 0,
) -> list[Candidate]:
    """The command alone comes first, and then the default plan.

    `extras` has the values for some flags, and `pool` is the number of the command's own workers.
    """
    default = plan({})
    cores = len(topology._cores_in(_cpus(default)))
    alone = Candidate(choices=(), workers=default.workers, threads=len(topology.allowed), is_alone=True)
    layouts: dict[object, Candidate] = {}
    for choices in sorted(_layouts(topology, given, plan, pool), key=len):
        try:
            made = plan(choices)
        except PlanError:
            continue
        teams = _teams(made)
        used = len(topology._cores_in(CpuSet().union(*(each.team for each in teams))))
        # A lone thread with one CPU is the same under any binding.
        effect = made.workers, *((each.cpus, each.team, len(each.cpus) > 1 and each.bind) for each in teams)
        candidate = Candidate(
            choices=tuple(choices.items()),
            workers=made.workers,
            threads=min(each.threads for each in teams),
            filled=used / cores,
        )
        layouts.setdefault(effect, candidate)
    additions = [[(), *(((flag, value),) for value in values)] for flag, values in extras.items()]
    return [
        alone,
        *(
            layout._replace(choices=sum(extra, layout.choices))
            for layout in layouts.values()
            for extra in product(*additions)
            if layout.threads > 1 or "--spin" not in dict(sum(extra, ()))  # A team of one never waits.
        ),
    ]


def _teams(plan: Plan) -> list[Placement]:
    return [worker for placement in plan for worker in placement.children or [placement]]


def _cpus(plan: Plan) -> CpuSet:
    return CpuSet().union(*(placement.share for placement in plan))


def _layouts(topology: Topology, given: Collection[str], plan: Planner, pool: int) -> Iterator[Choices]:
    def either(flag: str, *values: str) -> list[Choices]:
        return [{}, *({flag: value} for value in values if flag not in given)]

    has_kinds = not _cpus(plan({})).isdisjoint(topology.efficiency)
    for kind in either("--kind", "performance") if has_kinds else [{}]:
        counts = [{}] if _SETS_WORKERS & {*given} else _worker_counts(topology, kind, plan)
        for workers, children in product(counts, either("--children", str(pool)) if pool else [{}]):
            base = workers | children | kind
            try:
                full = min(each.threads for each in _teams(plan(base)))
            except PlanError:
                continue
            sizes = [] if "--threads" in given else _smaller_teams(topology, full, goes_far=not workers)
            teams = either("--smt", "all", "1")
            teams += [{"--threads": str(size)} for size in sizes]
            for team in teams:
                yield from (
                    base | team | way for way in (*either("--bind", "worker"), *either("--l3", "spread")[1:])
                )


def _worker_counts(topology: Topology, kind: Choices, plan: Planner) -> list[Choices]:
    """One for each socket, node, L3 group or core, and the even splits between those."""
    try:
        whole = plan(kind)
    except PlanError:
        return []
    cpus = _cpus(whole)
    levels = (
        topology.packages,
        [node.cpus for node in topology.nodes],
        topology.books,
        topology.l3,
        topology.cores,
    )
    marks = sorted({1, *(sum(not domain.isdisjoint(cpus) for domain in level) or 1 for level in levels)})
    counts = {*marks}
    for low, high in pairwise(marks):
        factors = [factor for factor in range(2, high // low) if (high // low) % factor == 0]
        counts.update(low * factor for factor in factors or (2, 4, 8, 16, 32) if low * factor < high)
    if topology.quota is not None and topology.quota < len(topology.allowed):
        counts = {min(count, max(1, int(topology.quota))) for count in counts}
    return [{"--workers": str(count)} if count > 1 else {} for count in sorted(counts)]


def _smaller_teams(topology: Topology, full: int, goes_far: bool) -> list[int]:
    """Half the team. Where no more workers can take the rest, also each further half, and one L3 group."""
    sizes = {full >> shift for shift in range(1, full.bit_length() if goes_far else 2)}
    if goes_far and topology.l3:
        sizes.add(len(topology._cores_in(topology.l3[0])))
    return sorted((size for size in sizes if 0 < size < full), reverse=True)
