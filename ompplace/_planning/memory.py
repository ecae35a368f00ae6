"""Chooses a worker's memory policy and nodes."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._planning.draft import Draft
    from ompplace._topology import Topology


def choose_memory(draft: Draft, positions: tuple[int, ...], bind: str) -> tuple[str, tuple[int, ...]]:
    """For a worker whose CPUs are in the nodes at `positions`. The position past the last means no node."""
    topology, mode = draft.topology, draft.options.memory
    chosen = _nearest_memory(topology, positions)
    if mode == "auto":
        has_one_of_several = len(chosen) == 1 and len(topology.nodes) > 1
        has_cpus_in_no_node = len(topology.nodes) in positions
        is_left_to_us = bind != "none" and not topology.has_memory_policy
        mode = "prefer" if has_one_of_several and not has_cpus_in_no_node and is_left_to_us else "none"
    elif mode != "none" and not (chosen and topology.can_pin):
        draft.warnings.append(f"--memory {mode} is skipped for workers whose memory node is unknown")
        mode = "none"
    return mode, tuple(sorted(chosen))


def _nearest_memory(topology: Topology, positions: tuple[int, ...]) -> set[int]:
    """The id of each of these nodes, or else of the nearest one whose memory may be used."""
    nodes, allowed = topology.nodes, topology.allowed_nodes
    usable = [at for at, n in enumerate(nodes) if n.memory != 0 and (allowed is None or n.id in allowed)]
    chosen = set()
    for at in positions:
        if at in usable:
            chosen.add(nodes[at].id)
        elif at < len(nodes) and usable:
            # On a tie, ordinary memory beats a node without CPUs, which may be a GPU's or a slow tier.
            _, _, nearest = min(
                (nodes[at].distances[other], not nodes[other].cpus, other) for other in usable
            )
            chosen.add(nodes[nearest].id)
    return chosen
