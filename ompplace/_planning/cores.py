"""Lists cores for the chooser in _native/cores.c, which serves teams, claims and strict places alike."""

from ompplace._cpuset import CpuSet
from ompplace._topology import Topology

ByNode = dict[int, list[list[CpuSet]]]  # cores by L3 group, for each position in `Topology.nodes` or -1


def listed_cores(topology: Topology, share: CpuSet) -> str:
    """For the worker library. A team that has to use slow cores has no choice."""
    return _listing(_by_node(topology, share - topology.efficiency or share))


def choose_cores(topology: Topology, free: CpuSet, count: int) -> CpuSet:
    """`count` cores of `free`, the fastest kind first. Low-power cores are those outside the L3 cache."""
    from ompplace._cores import closest_cores

    slow = free & topology.efficiency
    cached = slow & CpuSet().union(*topology.l3)
    chosen: list[int] = []
    for kind in (free - slow, cached, slow - cached):
        if wanted := min(count - len(chosen), len(topology._cores_in(kind))):
            chosen += closest_cores(_listing(_in_order(topology, _by_node(topology, kind), wanted)), wanted)
    firsts = CpuSet(chosen)
    return CpuSet().union(*(core for core in topology._cores_in(free) if not core.isdisjoint(firsts)))


def _by_node(topology: Topology, cpus: CpuSet) -> ByNode:
    nodes: dict[int, dict[int, list[CpuSet]]] = {}
    node_of = {cpu: at for at, node in enumerate(topology.nodes) for cpu in node.cpus & cpus}
    l3_of = {cpu: at for at, group in enumerate(topology.l3) for cpu in group & cpus}
    for core in topology._cores_in(cpus):
        first = core._lowest()
        nodes.setdefault(node_of.get(first, -1), {}).setdefault(l3_of.get(first, -1), []).append(core)
    return {node: list(groups.values()) for node, groups in nodes.items()}


def _in_order(topology: Topology, nodes: ByNode, count: int) -> ByNode:
    """What fits into no node is taken in this order: the largest node, and then those nearest to it."""
    sizes, order = {node: sum(map(len, groups)) for node, groups in nodes.items()}, sorted(nodes)
    largest = max(order, key=sizes.__getitem__)
    if sizes[largest] < count:
        distances = (*topology.nodes[largest].distances, 255)
        order.sort(key=lambda node: (distances[node], -sizes[node]))
    return {node: sorted(nodes[node], key=len, reverse=True) for node in order}


def _listing(nodes: ByNode) -> str:
    def l3_group(cores: list[CpuSet]) -> str:
        return ":".join(",".join(map(str, core)) for core in cores)

    return "/".join("+".join(map(l3_group, groups)) for groups in nodes.values())
