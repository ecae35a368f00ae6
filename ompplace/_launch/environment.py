"""The variables that carry a placement to a worker's runtimes."""

from __future__ import annotations

import os
import sys

from ompplace._errors import PlanError
from ompplace._runtime.choice import users_preloads
from ompplace._runtime.loader import family_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ompplace._options import Options
    from ompplace._plan import Placement
    from ompplace._runtime.choice import Choice

Changes = dict[str, str | None]

COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    # Accelerate's. On Linux it must stay unset: _native/children.c learns joblib's share from it.
    *(() if sys.platform == "linux" else ("VECLIB_MAXIMUM_THREADS",)),
)
# Inherited, each of these would change a team's size. They are removed, since an empty value still counts.
_RIVAL_COUNTS = (
    "OMP_DYNAMIC OMP_THREAD_LIMIT KMP_ALL_THREADS KMP_DEVICE_THREAD_LIMIT KMP_MAX_THREADS KMP_LIBRARY "
    "MKL_DOMAIN_NUM_THREADS GOTO_NUM_THREADS BLIS_JC_NT BLIS_PC_NT BLIS_IC_NT BLIS_JR_NT BLIS_IR_NT "
    "VECLIB_MAXIMUM_THREADS"
)
BINDING_VARIABLES = (
    "OMP_PLACES",
    "OMP_PROC_BIND",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
    "KMP_HW_SUBSET",
    "KMP_PLACE_THREADS",
)
_MAX_STRING = 131_071
_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def preload_entries(
    choice: Choice, bind: str, options: Options, base: Mapping[str, str], warnings: list[str]
) -> list[str]:
    """What ompplace adds to LD_PRELOAD: the worker library, the home library and the runtime, as needed."""
    if not choice.accepts_preloads or (bind == "none" and (choice.is_users or not choice.preload)):
        return []
    wants_home = bind == "threads" and options.home and base.get("OMPPLACE_HOME") != "0"
    runtime = None if choice.is_users else choice.preload
    paths = [f"{_FOLDER}/libompplace-worker.so"]
    paths += [f"{_FOLDER}/libompplace-home.so"] if wants_home and choice.preload else []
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
    own = dict.fromkeys(COUNT_VARIABLES, str(placement.threads))
    own["MKL_DYNAMIC"] = "FALSE"
    if placement.bind == "strict" and family in ("llvm", "intel"):
        # An unused libgomp would obey OMP_PLACES first, and leave these runtimes a single CPU.
        own["KMP_AFFINITY"] = f"granularity=fine,proclist=[{placement.team}],explicit"
    elif placement.bind in ("threads", "strict"):
        own["OMP_PLACES"] = placement.places
        own["OMP_PROC_BIND"] = "close"
    if any("libompplace-home" in entry for entry in preloads):
        own["OMPPLACE_HOME"] = "1"
    if preloads:
        own["OMPPLACE_PRELOAD"] = ":".join(preloads)
    own["OMPPLACE_BIND"] = placement.bind
    own["OMPPLACE_THREADS"] = str(placement.threads)
    if preloads and inherit:
        own["OMPPLACE_SCOPED"] = "OMPPLACE_HOME"  # only one process can have the home CPU
    elif preloads:
        own["OMPPLACE_SCOPED"] = ":".join(
            [*(name for name in own if name != "OMPPLACE_BIND"), "OMPPLACE_SCOPED"]
        )

    stale = [*_RIVAL_COUNTS.split(), "OMPPLACE_PRELOAD", "OMPPLACE_SCOPED", "LD_PRELOAD"]
    stale += ["OMPPLACE_HOME"] if base.get("OMPPLACE_HOME") != "0" else []
    # Without a binding of ours the user's own stays, but not one that an outer ompplace left.
    stale += BINDING_VARIABLES if placement.bind != "none" or "OMPPLACE_THREADS" in base else ()
    changes: Changes = {name: None for name in stale if name in base}
    changes.update(own)
    theirs = users_preloads(base)
    # Ours go after the user's allocators and tracers, but ahead of a runtime of theirs.
    split = next((at for at, entry in enumerate(theirs) if family_of(entry)), len(theirs))
    if theirs or preloads:
        changes["LD_PRELOAD"] = ":".join([*theirs[:split], *preloads, *theirs[split:]])
    depth = base.get("OMPPLACE_DEPTH", "")
    changes["OMPPLACE_DEPTH"] = str(int(depth) + 1 if depth.isdecimal() and len(depth) < 9 else 1)
    changes["OMPPLACE_RANK"] = str(placement.rank)
    changes["OMPPLACE_WORKERS"] = str(workers)
    changes["OMPPLACE_CPUS"] = str(placement.cpus)
    for name, value in changes.items():
        if value and len(name) + 1 + len(value) > _MAX_STRING:
            raise PlanError(f"{name} would be past the kernel's {_MAX_STRING:,} bytes; use more workers (-n)")
    return changes


def changed(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}
