"""The variables that carry a placement to a worker, and record what they replaced for its children."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._errors import PlanError
from ompplace._runtime.choice import users_preloads
from ompplace._situation.launchers import launcher_marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ompplace._plan import Placement

Changes = dict[str, str | None]

_MAX_STRING = 131_071


def given_in(base: Mapping[str, str]) -> set[str]:
    """The variables that still have the value that an outer launch gave them."""
    entries = base.get(protocol.GIVEN, "").split(protocol.GIVEN_SEPARATOR) if protocol.role_in(base) else []
    return {name for name, _, value in (entry.partition("=") for entry in entries) if base.get(name) == value}


def users_variables(base: Mapping[str, str]) -> dict[str, str]:
    """`base` as the user or the program set it, with what an outer launch gave taken back."""
    if not protocol.role_in(base):
        return dict(base)
    ours = {protocol.PRELOAD, protocol.GIVEN, protocol.BEFORE_ACTIVATE, *given_in(base)}
    saved = {name for name in base if name.startswith(protocol.USER_PREFIX)}
    variables = {name.removeprefix(protocol.USER_PREFIX): base[name] for name in saved}
    return variables | {name: value for name, value in base.items() if name not in ours and name not in saved}


def place_variables(placement: Placement, family: str | None) -> dict[str, str]:
    if placement.bind == "strict" and family in protocol.KMP_FAMILIES:
        # An unused libgomp would obey OMP_PLACES first, and leave these runtimes a single CPU.
        return {protocol.KMP_AFFINITY: f"granularity=fine,proclist=[{placement.team}],explicit"}
    if not placement.places:
        return {}
    return {protocol.OMP_PLACES: placement.places, protocol.OMP_PROC_BIND: "close"}


def worker_changes(
    placement: Placement,
    given: Mapping[str, str],
    facts: Mapping[str, str],
    preloads: Sequence[str],
    base: Mapping[str, str],
    removed: Sequence[str] = (),
) -> Changes:
    """What to set in `base` for one worker, with None for what to remove.

    The user's values of the `given` and `removed` variables are saved. The `facts` are ompplace's own
    variables, and the fields of the launch's record.
    """
    users = users_variables(base)
    for name in (protocol.CHILD, protocol.CHILDREN, protocol.STARTERS_CHILD):  # of an outer parent
        users.pop(name, None)
    displaced = {*given, *removed}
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

    if preloads:
        changes[protocol.PRELOAD] = ":".join(preloads)
    theirs = users_preloads(base)
    # Ours go after the user's allocators and tracers, but ahead of a runtime of theirs.
    split = next((at for at, entry in enumerate(theirs) if protocol.family_of(entry)), len(theirs))
    if preloads or protocol.LD_PRELOAD in base:
        changes[protocol.LD_PRELOAD] = ":".join([*theirs[:split], *preloads, *theirs[split:]]) or None

    changes[protocol.ROLE] = protocol.WORKER
    changes[protocol.RANK] = str(placement.rank)
    changes[protocol.CPUS] = str(placement.cpus)
    for name in filter(base.get, (protocol.DEBUG_FILE, protocol.REPORT_FILE)):
        changes[name] = os.path.abspath(base[name])  # The program may change its folder.
    changes |= {name: value for name, value in facts.items() if name.startswith(protocol.PREFIX)}
    changes[protocol.LAUNCH] = _record(placement, facts, base)
    for name, value in changes.items():
        if value and len(name) + 1 + len(value) > _MAX_STRING:
            raise PlanError(f"{name} would be past the kernel's {_MAX_STRING:,} bytes; use more workers (-n)")
    return changes


def _record(placement: Placement, facts: Mapping[str, str], base: Mapping[str, str]) -> str:
    depth = protocol.launch_in(base).get(protocol.DEPTH_FIELD, "")
    fields = {
        protocol.DEPTH_FIELD: str(int(depth) + 1 if depth.isdecimal() and len(depth) < 9 else 1),
        protocol.BIND_FIELD: placement.bind,
        protocol.THREADS_FIELD: str(placement.threads),
        protocol.LAUNCHERS_FIELD: ":".join(launcher_marks(base).values()),
    }
    fields |= {name: value for name, value in facts.items() if not name.startswith(protocol.PREFIX)}
    return protocol.packed({name: value for name, value in fields.items() if value})


def changed(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}
