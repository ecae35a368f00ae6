"""The variables from which a parent's workers take their placements."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._process.binding import kernel_mode
from ompplace._situation.launchers import LAUNCHERS, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._launch.launch import Launch
    from ompplace._plan import Placement

# These start the real command as a child, and that may be the parent.
_PYTHON_WRAPPERS = ("conda", "pdm", "hatch", "accelerate", "deepspeed")


def parent_facts(launch: Launch, parent: Placement) -> dict[str, str]:
    facts = {protocol.ROLE: protocol.PARENT, protocol.CHILDREN: str(launch.options.children)}
    if not launch.preloads:
        return facts
    placed = [child for child in parent.children if child.bind != "none"]
    ceiling = min((each for each in launch.ceilings.values() if each >= parent.threads), default=None)
    entries = [_entry(each, ceiling) for each in (parent, *placed)]
    facts[protocol.PLACEMENTS] = protocol.GIVEN_SEPARATOR.join(entries)
    if placed:
        facts[protocol.BIND] = placed[0].bind
    if launch.plan.reserved:
        facts[protocol.RESERVED] = str(launch.plan.reserved)
    if _is_the_parent_itself(launch):
        facts[protocol.PROGRAM] = launch.program.path
    elif not (launch.known and launch.known.is_python):  # That one is the first Python, as behind `uv run`.
        facts[protocol.ROLE] = protocol.UNDER_UNKNOWN_PARENT
    # A rank that is set already is an outer launcher's. A scheduler's tasks are no descendants.
    ranks = dict.fromkeys(each.rank_variable for each in LAUNCHERS.values() if not each.is_scheduler)
    facts[protocol.RANK_SOURCES] = ":".join(name for name in ranks if whole_number(launch.base, name) is None)
    return facts


def _entry(placement: Placement, ceiling: int | None) -> str:
    team = placement.team if placement.bind == "threads" else ""
    threads = min(placement.threads, ceiling or placement.threads)
    return f"{placement.cpus}:{team}:{threads}:{kernel_mode(placement)}:{CpuSet(placement.memory_nodes)}"


def _is_the_parent_itself(launch: Launch) -> bool:
    """Otherwise the parent may be behind this program."""
    program = launch.program
    if program.is_indirect or (program.script in _PYTHON_WRAPPERS and not launch.known):
        return False
    return program.kind == "python" or (
        program.kind == "native" and bool(launch.known or launch.choice.preload)
    )
