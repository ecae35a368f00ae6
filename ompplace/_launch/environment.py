"""The variables that carry a placement to a worker, and record what they replaced for its children."""

from __future__ import annotations

import sys

from ompplace import _protocol as protocol
from ompplace._errors import PlanError
from ompplace._launch.launchers import launcher_marks
from ompplace._runtime.choice import users_preloads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ompplace._plan import Placement

Changes = dict[str, str | None]

# Linux has no Accelerate. There its count must stay unset: variables.c learns joblib's figure from it.
COUNTS = (*protocol.COUNT_VARIABLES, *(() if sys.platform == "linux" else (protocol.ACCELERATE_THREADS,)))
_MAX_STRING = 131_071


def users_variables(base: Mapping[str, str]) -> dict[str, str]:
    """`base` as the user or the program set it, with what an outer launch gave taken back."""
    if protocol.role_in(base) not in protocol.PLANNED_ROLES:
        return dict(base)
    given = base.get(protocol.GIVEN, "").split(protocol.GIVEN_SEPARATOR)
    ours = {*protocol.WORKER_ONLY_VARIABLES, *base.get(protocol.SCOPED, "").split(":")}
    ours |= {name for name, _, value in (entry.partition("=") for entry in given) if base.get(name) == value}
    saved = {name for name in base if name.startswith(protocol.USER_PREFIX)}
    variables = {name.removeprefix(protocol.USER_PREFIX): base[name] for name in saved}
    return variables | {name: value for name, value in base.items() if name not in ours and name not in saved}


def limits_in(variables: Mapping[str, str]) -> list[str]:
    """The variables that would cut a team below its count."""
    names = [name for name in protocol.LIMIT_VARIABLES if name in variables]
    return names + [name for name in protocol.LEVEL_VARIABLES if variables.get(name, "").strip() == "0"]


def count_variables(placement: Placement) -> dict[str, str]:
    return {**dict.fromkeys(COUNTS, str(placement.threads)), protocol.MKL_DYNAMIC: "FALSE"}


def place_variables(placement: Placement, family: str | None) -> dict[str, str]:
    if placement.bind == "strict" and family in protocol.KMP_FAMILIES:
        # An unused libgomp would obey OMP_PLACES first, and leave these runtimes a single CPU.
        return {protocol.KMP_AFFINITY: f"granularity=fine,proclist=[{placement.team}],explicit"}
    if not placement.places:
        return {}
    variables = {protocol.OMP_PLACES: placement.places, protocol.OMP_PROC_BIND: "close"}
    if placement.bind == "threads":
        variables[protocol.KMP_TOPOLOGY_METHOD] = protocol.FLAT_TOPOLOGY  # runtimes.c says why
    return variables


def worker_changes(
    placement: Placement,
    given: Mapping[str, str],
    facts: Mapping[str, str],
    preloads: Sequence[str],
    base: Mapping[str, str],
) -> Changes:
    """What to set in `base` for one worker, with None for what to remove.

    Its children get the user's values back for the `given` variables. The `facts` are ompplace's own.
    """
    users = users_variables(base)
    for name in protocol.COMMAND_VARIABLES:
        users.pop(name, None)
    displaced = set(given)
    if protocol.OMP_NUM_THREADS in given:
        displaced.update(limits_in(users), [protocol.ACCELERATE_THREADS])
    if placement.bind != "none":
        displaced.update(protocol.BINDING_VARIABLES)
    kept = {name: value for name, value in users.items() if name not in displaced}
    changes: Changes = {name: None for name in base if name not in kept}
    changes |= {name: value for name, value in kept.items() if base.get(name) != value}
    changes |= given
    changes |= {protocol.USER_PREFIX + name: value for name, value in users.items() if name in displaced}
    changes[protocol.GIVEN] = protocol.GIVEN_SEPARATOR.join(
        f"{name}={value}" for name, value in given.items()
    )

    theirs = users_preloads(base)
    # Ours go after the user's allocators and tracers, but ahead of a runtime of theirs.
    split = next((at for at, entry in enumerate(theirs) if protocol.family_of(entry)), len(theirs))
    if preloads or protocol.LD_PRELOAD in base:
        changes[protocol.LD_PRELOAD] = ":".join([*theirs[:split], *preloads, *theirs[split:]]) or None

    depth = base.get(protocol.DEPTH, "")
    changes[protocol.DEPTH] = str(int(depth) + 1 if depth.isdecimal() and len(depth) < 9 else 1)
    changes[protocol.ROLE] = protocol.WORKER
    changes[protocol.BIND] = placement.bind
    changes[protocol.THREADS] = str(placement.threads)
    changes[protocol.RANK] = str(placement.rank)
    changes[protocol.CPUS] = str(placement.cpus)
    if marks := launcher_marks(base):
        changes[protocol.LAUNCHERS] = ":".join(marks.values())
    changes |= facts
    for name, value in changes.items():
        if value and len(name) + 1 + len(value) > _MAX_STRING:
            raise PlanError(f"{name} would be past the kernel's {_MAX_STRING:,} bytes; use more workers (-n)")
    return changes


def changed(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}
