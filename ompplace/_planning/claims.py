"""Which of the free cores a claim takes."""

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._planning.divider import Divider
from ompplace._text import brief, counted
from ompplace._topology import Topology


def check_size(topology: Topology, pool: CpuSet, count: int) -> None:
    cores = len(topology._cores_in(pool))
    if count > cores:
        raise PlanError(
            f"--claim {count}: this process may use only {counted(cores, 'core')} "
            f"(CPUs {brief(pool)}); claim {cores} or fewer"
        )


def choose_cores(topology: Topology, free: CpuSet, count: int) -> CpuSet:
    """`count` cores of `free`, the fastest kind first. Low-power cores are those outside the L3 cache."""
    slow = free & topology.efficiency
    cached = slow & CpuSet().union(*topology.l3)
    chosen = CpuSet()
    for kind in (free - slow, cached, slow - cached):
        if taken := min(count, len(topology._cores_in(kind))):
            chosen, count = chosen | _close_together(topology, kind, taken), count - taken
    return chosen


def _close_together(topology: Topology, free: CpuSet, count: int) -> CpuSet:
    """From the tightest L3 group or node that has the cores, else from near nodes."""
    divider = Divider(topology, free)
    size = divider.table.count
    nodes = divider.parts(free)

    def caches(node: CpuSet) -> list[CpuSet]:
        groups = [node & group for group in topology.l3 if not node.isdisjoint(group)]
        return [*groups, node.difference(*groups)]

    for regions in ([cache for node in nodes for cache in caches(node)], nodes):
        fitting = [region for region in regions if size(region) >= count]
        if fitting:
            nodes = [min(fitting, key=size)]
            break
    first = divider.table.nodes_of(max(nodes, key=size))[0]
    row = (*topology.nodes[first].distances, 255) if first < len(topology.nodes) else None
    nodes.sort(key=lambda node: (row[divider.table.nodes_of(node)[0]] if row else 0, -size(node)))
    chosen = CpuSet()
    for node in nodes:
        for cache in sorted(caches(node), key=size, reverse=True):
            chosen |= divider.table.take(cache, count - size(chosen))
    return chosen
