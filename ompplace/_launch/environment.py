"""The variables that carry a placement to a worker's runtimes."""

from __future__ import annotations

import os
import sys

from ompplace import _protocol as protocol
from ompplace._errors import PlanError
from ompplace._runtime.choice import users_preloads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ompplace._options import Options
    from ompplace._plan import Placement
    from ompplace._runtime.choice import Choice

Changes = dict[str, str | None]

# Linux has no Accelerate. There its count must stay unset: children.c learns joblib's share from it.
_COUNTS = (*protocol.COUNT_VARIABLES, *(() if sys.platform == "linux" else (protocol.ACCELERATE_THREADS,)))
_MAX_STRING = 131_071
_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def preload_entries(
    choice: Choice, bind: str, options: Options, base: Mapping[str, str], warnings: list[str]
) -> list[str]:
    """What ompplace adds to LD_PRELOAD: the worker library, the home library and the runtime, as needed."""
    if not choice.accepts_preloads or (bind == "none" and (choice.is_users or not choice.preload)):
        return []
    wants_home = bind == "threads" and options.home and base.get(protocol.HOME) != protocol.OFF
    runtime = None if choice.is_users else choice.preload
    paths = [f"{_FOLDER}/{protocol.WORKER_LIBRARY}"]
    paths += [f"{_FOLDER}/{protocol.HOME_LIBRARY}"] if wants_home and choice.preload else []
    paths += [runtime] if runtime else []
    entries = []
    for path in paths:
        try:
            os.stat(path)
            if " " in path or not path.isprintable() or ":" in path or "$" in path:
                from ompplace._runtime.alias import preload_name

                entries.append(preload_name(path))
            else:
                entries.append(path)
        except OSError as error:
            # All or nothing: a runtime must not reach children unguarded, nor the home library go alone.
            warnings.append(f"nothing is preloaded, because {path} cannot be: {error.strerror or error}")
            return []
    return entries


def worker_changes(
    placement: Placement,
    workers: int,
    family: str | None,
    preloads: Sequence[str],
    inherit: bool,
    base: Mapping[str, str],
) -> Changes:
    """What to set in `base` for one worker, with None for what to remove."""
    own = dict.fromkeys(_COUNTS, str(placement.threads))
    own[protocol.MKL_DYNAMIC] = "FALSE"
    if placement.bind == "strict" and family in protocol.KMP_FAMILIES:
        # An unused libgomp would obey OMP_PLACES first, and leave these runtimes a single CPU.
        own[protocol.KMP_AFFINITY] = f"granularity=fine,proclist=[{placement.team}],explicit"
    elif placement.bind in ("threads", "strict"):
        own[protocol.OMP_PLACES] = placement.places
        own[protocol.OMP_PROC_BIND] = "close"
    if any(entry.endswith(protocol.HOME_LIBRARY) for entry in preloads):
        own[protocol.HOME] = protocol.ON
    own[protocol.THREADS] = str(placement.threads)
    if preloads:
        own[protocol.PRELOAD] = ":".join(preloads)
        own[protocol.RUNTIME] = ":".join(
            entry for entry in preloads if not entry.endswith(protocol.WORKER_LIBRARY)
        )
        own[protocol.INHERIT] = protocol.ON if inherit else protocol.OFF
        # Even under --inherit, only one process can have the home CPU.
        own[protocol.SCOPED] = protocol.HOME if inherit else ":".join([*own, protocol.SCOPED])
    own[protocol.BIND] = placement.bind
    own[protocol.ROLE] = protocol.WORKER

    stale = [*protocol.LIMIT_VARIABLES, protocol.ACCELERATE_THREADS, protocol.LD_PRELOAD]
    stale += [protocol.PRELOAD, protocol.RUNTIME, protocol.INHERIT, protocol.SCOPED]
    stale += [protocol.HOME] if base.get(protocol.HOME) != protocol.OFF else []
    # Without a binding of ours the user's own stays, but not one that an outer ompplace left.
    if placement.bind != "none" or protocol.role_in(base) == protocol.WORKER:
        stale += protocol.BINDING_VARIABLES
    changes: Changes = {name: None for name in stale if name in base}
    changes.update(own)
    theirs = users_preloads(base)
    # Ours go after the user's allocators and tracers, but ahead of a runtime of theirs.
    split = next((at for at, entry in enumerate(theirs) if protocol.family_of(entry)), len(theirs))
    if theirs or preloads:
        changes[protocol.LD_PRELOAD] = ":".join([*theirs[:split], *preloads, *theirs[split:]])
    depth = base.get(protocol.DEPTH, "")
    changes[protocol.DEPTH] = str(int(depth) + 1 if depth.isdecimal() and len(depth) < 9 else 1)
    changes[protocol.RANK] = str(placement.rank)
    changes[protocol.WORKERS] = str(workers)
    changes[protocol.CPUS] = str(placement.cpus)
    for name, value in changes.items():
        if value and len(name) + 1 + len(value) > _MAX_STRING:
            raise PlanError(f"{name} would be past the kernel's {_MAX_STRING:,} bytes; use more workers (-n)")
    return changes


def changed(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}
