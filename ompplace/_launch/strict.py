"""Moves a small team's strict places, which are fixed before the program starts, off other jobs' cores."""

from ompplace._cpuset import CpuSet
from ompplace._plan import LeftOut, Plan, Reason
from ompplace._planning.cores import choose_cores
from ompplace._process import locks
from ompplace._topology import Topology


def on_free_cores(topology: Topology, plan: Plan) -> Plan:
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
