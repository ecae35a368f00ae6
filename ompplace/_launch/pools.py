"""Sets the thread counts of a process that is running already."""

import os
import sys
import threading
from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._launch.counts import COUNTS
from ompplace._plan import Placement


def limit_later_pools(placement: Placement) -> None:
    """Most pools size themselves by the mask. A variable is set only where that is not enough, since children
    inherit it, and joblib's would then each start a full team."""
    is_mask_enough = len(placement.cpus) == placement.threads
    for name in COUNTS:
        is_needed = name in os.environ or name in protocol.MASK_BLIND_COUNTS or not is_mask_enough
        # numba raises an error if its variable changes while it runs.
        if is_needed and not (name == protocol.NUMBA_THREADS and "numba" in sys.modules):
            os.environ[name] = str(placement.threads)


def restart_advice() -> str:
    if protocol.role_in(os.environ) in protocol.PLANNED_ROLES:
        return "move these options to the line that starts this program"
    return "start the program with `ompplace run`"


def limit_loaded_pools(placement: Placement) -> Iterator[str]:
    """Gives a message for each thing that is past changing."""
    from threadpoolctl import ThreadpoolController

    pools, threads = ThreadpoolController(), placement.threads
    runtimes = pools.select(user_api="openmp").lib_controllers
    largest = max((runtime.num_threads for runtime in runtimes), default=0)
    pools.limit(limits=threads)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    early = f"call place() before the imports, or {restart_advice()}"
    if largest > threads and threading.active_count() > 1:
        yield f"OpenMP teams that other threads start, torch's apart, still have {largest} threads; {early}"
    for runtime in runtimes:
        name = os.path.basename(runtime.filepath)
        is_kmp = protocol.family_of(name) in protocol.KMP_FAMILIES
        if is_kmp and placement.bind != "none" and runtime.dynlib.omp_get_num_procs() != len(placement.cpus):
            yield f"{name} has started already, and gives any new thread the mask from before; {early}"
