"""Keeps the KV caches of vLLM's workers within their nodes, and within a cgroup's limit.

Left alone, each would take 92% of its node, or in a container 92% of the limit (vLLM's pull request 45086).
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ompplace._cpuset import CpuSet
from ompplace._plan import Placement, Plan
from ompplace._record import Record
from ompplace._topology import Node, Topology

_DEFAULT_FRACTION = 0.92  # up to vLLM 0.35 in the configuration itself, and since then in place of None


class Sharing(Record):
    """What a server shares its memory with. It is one of that many `servers` of its launch."""

    own_cpus: CpuSet | None  # if it has neighbours
    servers: int
    cpuset: CpuSet
    limit: float  # the cgroup's, in bytes


def fitting_fraction(
    config: Any, plan: Plan, topology: Topology, sharing: Sharing, whole_of: Callable[[int], int]
) -> float | None:
    """A lower --gpu-memory-utilization for all the ranks in `plan`, if they need one.

    `whole_of` gives the bytes that vLLM takes that fraction of, for a worker on the node with that id.
    """
    cache = config.cache_config
    if cache.kv_cache_memory_bytes is not None:
        return None
    nodes = [node for node in topology.nodes if node.cpus]
    nodes_of = {rank: [node for node in nodes if node.cpus & rank.share] for rank in plan}
    ranks_on = Counter(node for each in nodes_of.values() for node in each)
    is_limited = sharing.limit < sum(node.memory or 0 for node in topology.nodes)
    part_of_limit = _part_of_limit(topology, sharing)

    def part_of(node: Node) -> float:
        """A server with neighbours gets as much of a node's memory as of its cores."""
        ours = (sharing.own_cpus or node.cpus) & node.cpus
        part = len(topology._cores_in(ours)) / len(topology._cores_in(node.cpus))
        return max(part, part_of_limit if is_limited else 0) / ranks_on[node]

    def fitting_part(rank: Placement, part_of: Callable[[Node], float], limit: float) -> float:
        part = sum(map(part_of, nodes_of[rank])) or 1
        if not is_limited or not nodes_of[rank] or not (memory := nodes_of[rank][0].memory):
            return part
        return min(part * memory, limit / len(plan)) / whole_of(nodes_of[rank][0].id)

    part = min(fitting_part(rank, part_of, sharing.limit * part_of_limit) for rank in plan)
    most = min(fitting_part(rank, lambda node: 1 / ranks_on[node], sharing.limit) for rank in plan)
    given = cache.gpu_memory_utilization
    is_users_and_fits = given not in (None, _DEFAULT_FRACTION) and given <= most
    return None if part >= 1 or is_users_and_fits else _DEFAULT_FRACTION * part


def _part_of_limit(topology: Topology, sharing: Sharing) -> float:
    """As much as the server has of the cgroup's cores, or of its quota if the launch stays within that."""
    if not sharing.own_cpus:
        return 1
    own = len(topology._cores_in(sharing.own_cpus))
    cores: float = len(topology._cores_in(sharing.cpuset))
    if topology.quota and own * sharing.servers <= topology.quota:
        cores = min(cores, topology.quota)
    return min(1, own / cores)
