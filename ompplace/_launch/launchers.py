"""Which launcher started this process, as which of how many ranks on this host."""

from __future__ import annotations

import os

from ompplace._errors import PlanError
from ompplace._launchers import Launcher
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


class Convention(Record):
    """How one launcher tells a rank its place on the host, and how to turn its own binding off.

    Where the variables of several are set, the one with the highest `priority` is believed.
    """

    rank_variable: str
    size_variable: str
    unbind: str
    priority: int


TORCHRUN, DEEPSPEED, SLURM = "torchrun", "DeepSpeed", "Slurm"
LAUNCHERS = {
    TORCHRUN: Convention(
        rank_variable="LOCAL_RANK", size_variable="LOCAL_WORLD_SIZE", unbind="drop --numa-binding", priority=5
    ),
    DEEPSPEED: Convention(
        rank_variable="LOCAL_RANK", size_variable="LOCAL_SIZE", unbind="drop --bind_cores_to_rank", priority=4
    ),
    "Open MPI": Convention(
        rank_variable="OMPI_COMM_WORLD_LOCAL_RANK",
        size_variable="OMPI_COMM_WORLD_LOCAL_SIZE",
        unbind="pass it --bind-to none",
        priority=3,
    ),
    "MPICH": Convention(
        rank_variable="MPI_LOCALRANKID",
        size_variable="MPI_LOCALNRANKS",
        unbind="pass it -bind-to none (Intel MPI: I_MPI_PIN=0)",
        priority=2,
    ),
    "PALS": Convention(
        rank_variable="PALS_LOCAL_RANKID",
        size_variable="PALS_LOCAL_SIZE",
        unbind="pass it --cpu-bind none",
        priority=1,
    ),
    # Slurm's variables are also set in a batch script and under mpirun, so they count only on their own.
    SLURM: Convention(
        rank_variable="SLURM_LOCALID",
        size_variable="SLURM_STEP_TASKS_PER_NODE",
        unbind="pass srun --cpus-per-task, or --cpu-bind=none",
        priority=0,
    ),
}
_WAY_OUT = "correct the variables, or give -n and --rank"


def _number(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name, "").strip()
    if not value.isdecimal() or len(value) > 9:
        state = f"={environ[name]!r:.40} is not a whole number" if name in environ else " is not set"
        raise PlanError(f"the launcher's {name}{state}; {_WAY_OUT}")
    return int(value)


def slurm_count(environ: Mapping[str, str], name: str) -> int:
    """This node's entry in a list such as `2(x3),1`."""
    node = _number(environ, "SLURM_NODEID")
    found = None
    for item in environ[name].strip().split(","):
        count, bracket, times = item.partition("(x")
        times = times[:-1] if times.endswith(")") else "" if bracket else "1"
        if not (count.isdecimal() and times.isdecimal() and len(item) < 20):
            raise PlanError(f"{name}={environ[name]!r:.40} is not a list such as 2(x3),1; {_WAY_OUT}")
        if 0 <= node < int(times):
            found = int(count)
        node -= int(times)
    if found is None:
        raise PlanError(
            f"{name}={environ[name]} has no node SLURM_NODEID={environ['SLURM_NODEID']}; {_WAY_OUT}"
        )
    return found


def _torchrun_rank(environ: Mapping[str, str], size: int) -> int:
    """Under --virtual-local-rank every LOCAL_RANK is 0. If the hosts are alike, RANK still tells."""
    if "RANK" not in environ or "WORLD_SIZE" not in environ:
        return 0
    hosts, odd = divmod(_number(environ, "WORLD_SIZE"), size)
    alike = not odd and environ.get("GROUP_WORLD_SIZE", str(hosts)) == str(hosts)
    return _number(environ, "RANK") % size if alike else 0


def detect_launcher(environ: Mapping[str, str] | None = None) -> Launcher | None:
    """The launcher that set this environment, or None. Raises PlanError if its variables make no sense."""
    environ = os.environ if environ is None else environ
    found: list[Launcher] = []
    by_priority = sorted(LAUNCHERS, key=lambda name: -LAUNCHERS[name].priority)
    for name in by_priority:
        rank_name, size_name = LAUNCHERS[name].rank_variable, LAUNCHERS[name].size_variable
        if rank_name not in environ or size_name not in environ or (name == SLURM and found):
            continue
        rank = _number(environ, rank_name)
        size = slurm_count(environ, size_name) if name == SLURM else _number(environ, size_name)
        if rank >= size:
            raise PlanError(f"{rank_name}={rank} does not fit {size_name}={environ[size_name]}; {_WAY_OUT}")
        if name == TORCHRUN and rank == 0:
            rank = _torchrun_rank(environ, size)
        # One rank a host that starts another launcher is no contradiction.
        if found and size > 1 and (rank, size) != (found[0].rank, found[0].size):
            first = LAUNCHERS[found[0].name]
            raise PlanError(
                f"{first.rank_variable} and {first.size_variable} say "
                f"rank {found[0].rank} of {found[0].size}, but "
                f"{rank_name} and {size_name} say rank {rank} of {size}; {_WAY_OUT}"
            )
        found.append(Launcher(name=name, rank=rank, size=size))
    if found:
        return found[0]
    for name in by_priority:
        rank_name, size_name = LAUNCHERS[name].rank_variable, LAUNCHERS[name].size_variable
        if name not in (SLURM, DEEPSPEED) and (rank_name in environ or size_name in environ):
            present, absent = (rank_name, size_name) if rank_name in environ else (size_name, rank_name)
            raise PlanError(f"{present} is set but {absent} is not; {_WAY_OUT}")
    return None
