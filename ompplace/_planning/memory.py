"""Chooses a worker's memory policy and nodes."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._planning.draft import Draft
    from ompplace._topology import Node, Topology


def choose_memory(draft: Draft, positions: tuple[int, ...], bind: str) -> tuple[str, tuple[int, ...]]:
    """For a worker whose CPUs are in the nodes at `positions`. The position past the last means no node."""
    topology, mode = draft.topology, draft.options.memory
    chosen = {node for at in positions if (node := _nearest_memory(topology, at)) is not None}
    if "set_mempolicy" in topology.forbidden_calls:
        if mode not in ("auto", "none"):
            draft.warnings.append(f"this system forbids set_mempolicy, so --memory {mode} is skipped")
        mode = "none"
    elif mode == "auto":
        has_one_of_several = len(chosen) == 1 and len(topology.nodes) > 1
        has_cpus_in_no_node = len(topology.nodes) in positions
        is_left_to_us = bind != "none" and not topology.has_memory_policy
        mode = "prefer" if has_one_of_several and not has_cpus_in_no_node and is_left_to_us else "none"
    elif mode != "none" and not (chosen and topology.can_pin):
        draft.warnings.append(f"--memory {mode} is skipped for workers whose memory node is unknown")
        mode = "none"
    return mode, tuple(sorted(chosen))


def _has_usable_memory(topology: Topology, node: Node) -> bool:
    return node.memory != 0 and (topology.allowed_nodes is None or node.id in topology.allowed_nodes)


def _nearest_memory(topology: Topology, position: int) -> int | None:
    """The id of the node at `position`, or else of the nearest one whose memory may be used."""
    if position == len(topology.nodes):
        return None
    own = topology.nodes[position]
    if _has_usable_memory(topology, own):
        return own.id
    others = [
        (distance, node)
        for distance, node in zip(own.distances, topology.nodes, strict=True)
        if _has_usable_memory(topology, node)
    ]
    # On a tie, ordinary memory beats a node without CPUs, which may be a GPU's or a slow tier.
    return min(others, key=lambda pair: (pair[0], not pair[1].cpus))[1].id if others else None
