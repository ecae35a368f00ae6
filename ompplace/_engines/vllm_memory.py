"""Keeps the KV caches of vLLM's workers within their nodes. Left alone, each would take 92% of its node."""

from collections import Counter
from typing import Any

from ompplace._cpuset import CpuSet
from ompplace._plan import Plan
from ompplace._topology import Topology

_DEFAULT_FRACTION = 0.92  # up to vLLM 0.35 in the configuration itself, and since then in place of None


def fitting_fraction(config: Any, plan: Plan, topology: Topology, own_cpus: CpuSet | None) -> float | None:
    """A lower --gpu-memory-utilization for all the ranks in `plan`, if they need one.

    A server that has neighbours, and so has `own_cpus`, gets as much of a node's memory as of its cores.
    """
    cache = config.cache_config
    if cache.kv_cache_memory_bytes is not None:
        return None
    nodes = [node.cpus for node in topology.nodes if node.cpus]
    ranks_on = Counter(node for rank in plan for node in nodes if node & rank.share)

    def part_of(node: CpuSet) -> float:
        ours = own_cpus & node if own_cpus else node
        return len(topology._cores_in(ours)) / len(topology._cores_in(node)) / ranks_on[node]

    part = min(sum(part_of(node) for node in nodes if node & rank.share) or 1 for rank in plan)
    given = cache.gpu_memory_utilization
    is_users_and_fits = (
        given not in (None, _DEFAULT_FRACTION) and given * max(ranks_on.values(), default=1) <= 1
    )
    return None if part >= 1 or is_users_and_fits else _DEFAULT_FRACTION * part
