"""The variables from which a parent's workers take their placements."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._launch.launchers import LAUNCHERS, whole_number
from ompplace._process.binding import kernel_mode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._launch.launch import Launch
    from ompplace._plan import Placement


def parent_facts(launch: Launch, parent: Placement) -> dict[str, str]:
    facts = {protocol.ROLE: protocol.PARENT, protocol.CHILDREN: str(launch.options.children)}
    if not launch.preloads:
        return facts
    placed = [child for child in parent.children if child.bind != "none"]
    facts[protocol.PLACEMENTS] = protocol.GIVEN_SEPARATOR.join(map(_entry, [parent, *placed]))
    if placed:
        facts[protocol.BIND] = placed[0].bind
    if launch.plan.reserved:
        facts[protocol.RESERVED] = str(launch.plan.reserved)
    if _is_the_parent_itself(launch):
        facts[protocol.PROGRAM] = launch.program.path
    # A rank that is set already is an outer launcher's. A scheduler's tasks are no descendants.
    ranks = dict.fromkeys(each.rank_variable for each in LAUNCHERS.values() if not each.is_scheduler)
    facts[protocol.RANK_SOURCES] = ":".join(name for name in ranks if whole_number(launch.base, name) is None)
    return facts


def _entry(placement: Placement) -> str:
    return f"{placement.cpus}:{placement.threads}:{kernel_mode(placement)}:{CpuSet(placement.memory_nodes)}"


def _is_the_parent_itself(launch: Launch) -> bool:
    """Otherwise the parent may be behind this program, and shows itself by starting workers."""
    program = launch.program
    if program.is_indirect or launch.is_python_wrapper:
        return False
    return program.kind == "python" or (
        program.kind == "native" and bool(launch.known or launch.choice.preload)
    )
