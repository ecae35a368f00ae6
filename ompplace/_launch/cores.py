"""Lets a team that is smaller than its pool choose its cores."""

from ompplace._cpuset import CpuSet
from ompplace._plan import LeftOut, Plan, Reason
from ompplace._topology import Topology


def listed_cores(topology: Topology, share: CpuSet) -> str:
    """For the worker library, whose cores.h has the form. A team that has to use slow cores has no choice."""
    usable = share - topology.efficiency or share
    nodes: dict[int, dict[int, list[str]]] = {}
    node_of = {cpu: at for at, node in enumerate(topology.nodes) for cpu in node.cpus & usable}
    l3_of = {cpu: at for at, group in enumerate(topology.l3) for cpu in group & usable}
    for core in topology._cores_in(usable):
        first = core._lowest()
        groups = nodes.setdefault(node_of.get(first, -1), {})
        groups.setdefault(l3_of.get(first, -1), []).append(",".join(map(str, core)))
    return "/".join("+".join(map(":".join, groups.values())) for groups in nodes.values())


def on_free_cores(topology: Topology, plan: Plan) -> Plan:
    """For strict places, which are fixed before the program starts."""
    from ompplace._planning.claims import choose_cores
    from ompplace._process import locks

    placement = plan[0]
    taken = locks.pinned().union(*locks.claims().values())
    free = CpuSet().union(*(core for core in topology._cores_in(placement.share) if core.isdisjoint(taken)))
    if placement.team <= free or len(topology._cores_in(free & placement.cpus)) < placement.threads:
        return plan
    team = CpuSet(
        map(min, topology._cores_in(choose_cores(topology, free & placement.cpus, placement.threads)))
    )
    unused = [each._replace(cpus=each.cpus - team) for each in plan.unused]
    unused.append(LeftOut(cpus=placement.team - team, reason=Reason.OTHER_JOBS))
    return plan._replace(
        placements=(placement._replace(team=team),), unused=tuple(u for u in unused if u.cpus)
    )
