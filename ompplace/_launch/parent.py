"""The variables from which a parent's workers take their placements."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._launch.preloads import Preloads
from ompplace._plan import Placement
from ompplace._process.binding import kernel_mode
from ompplace._programs.known import Known
from ompplace._runtime.program import Program
from ompplace._situation.launchers import LAUNCHERS, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# These start the real command as a child, and that may be the parent.
_PYTHON_WRAPPERS = ("conda", "pdm", "hatch", "accelerate", "deepspeed")


def parent_facts(
    children: int, program: Program, known: Known | None, preloads: Preloads, base: Mapping[str, str]
) -> dict[str, str]:
    facts = {protocol.ROLE: protocol.PARENT, protocol.CHILDREN: str(children)}
    if not preloads.paths:
        return facts
    is_wrapper = program.is_indirect or (program.script in _PYTHON_WRAPPERS and not known)
    computes = program.kind == "python" or (program.kind == "native" and (known or preloads.choice.family))
    if computes and not is_wrapper:
        facts[protocol.PROGRAM_FIELD] = program.path
    elif not (known and known.is_python):  # That one is the first Python, as behind `uv run`.
        facts[protocol.ROLE] = protocol.UNDER_UNKNOWN_PARENT
    # A rank that is set already is an outer launcher's. A scheduler's tasks are no descendants.
    ranks = dict.fromkeys(each.rank_variable for each in LAUNCHERS.values() if not each.is_scheduler)
    facts[protocol.RANK_SOURCES_FIELD] = ":".join(name for name in ranks if whole_number(base, name) is None)
    return facts


def placement_facts(parent: Placement, ceilings: Mapping[str, int]) -> dict[str, str]:
    placed = [child for child in parent.children if child.bind != "none"]
    ceiling = min((each for each in ceilings.values() if each >= parent.threads), default=None)
    entries = [_entry(each, ceiling) for each in (parent, *placed)]
    bind = placed[0].bind if placed else parent.bind
    return {protocol.PLACEMENTS_FIELD: protocol.GIVEN_SEPARATOR.join(entries), protocol.BIND_FIELD: bind}


def _entry(placement: Placement, ceiling: int | None) -> str:
    team = placement.team if placement.bind == "threads" else ""
    threads = min(placement.threads, ceiling or placement.threads)
    memory = f"{kernel_mode(placement)}:{CpuSet(placement.memory_nodes)}"
    return f"{placement.cpus}:{placement.share}:{team}:{threads}:{memory}"
