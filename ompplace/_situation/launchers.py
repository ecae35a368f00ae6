"""Which launchers started this process, as which of how many ranks on this host."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._errors import PlanError
from ompplace._launchers import Launcher
from ompplace._record import Record
from ompplace._text import unquoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


class Convention(Record):
    """How one launcher tells a rank its place on the host, and how to turn its own binding off."""

    rank_variable: str
    size_variable: str
    unbind: str
    job_variables: tuple[str, ...] = ()  # They tell one launch from another, and from a script's imitation.
    is_trainer: bool = False  # Another launcher may start several of it on one host.
    is_scheduler: bool = False  # Its variables are also set under mpirun, where they do not count.


def _row(rank: str, size: str, unbind: str, job: str = "", **kind: bool) -> Convention:
    return Convention(
        rank_variable=rank, size_variable=size, unbind=unbind, job_variables=tuple(job.split()), **kind
    )


TORCHRUN, FLUX, SLURM = "torchrun", "Flux", "Slurm"
# From the innermost to the outermost.
LAUNCHERS = {
    TORCHRUN: _row(
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "drop --numa-binding",
        "TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE",
        is_trainer=True,
    ),
    "DeepSpeed": _row("LOCAL_RANK", "LOCAL_SIZE", "drop --bind_cores_to_rank", "CROSS_RANK", is_trainer=True),
    "Horovod": _row("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "drop --binding-args", is_trainer=True),
    "Open MPI": _row(
        "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "pass it --bind-to none", "PMIX_NAMESPACE"
    ),
    "MPICH": _row("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "pass it -bind-to none (Intel MPI: I_MPI_PIN=0)"),
    "MVAPICH": _row("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", "set MV2_ENABLE_AFFINITY=0"),
    "PALS": _row("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "pass it --cpu-bind none", "PALS_APID"),
    FLUX: _row(
        "FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE", "pass it --cores-per-task", "FLUX_JOB_ID", is_scheduler=True
    ),
    SLURM: _row(
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
        "pass srun --cpus-per-task, or --cpu-bind=none",
        "SLURM_JOB_ID SLURM_STEP_ID",
        is_scheduler=True,
    ),
}
_WAY_OUT = "correct the variables, or give -n and --rank"


class Ranks(Record):
    """`levels` are the launchers that together make this `rank` of `size`. A size of 0 is unknown."""

    rank: int
    size: int
    levels: tuple[Launcher, ...]

    @property
    def launcher(self) -> Launcher:
        return Launcher(name=self.levels[0].name, rank=self.rank, size=self.size)


def whole_number(environ: Mapping[str, str], name: str) -> int | None:
    value = unquoted(environ.get(name, ""))
    return int(value) if value.isdecimal() and len(value) < 10 else None


def _number(environ: Mapping[str, str], name: str) -> int:
    number = whole_number(environ, name)
    if number is None:
        state = f"={environ[name]!r:.40} is not a whole number" if name in environ else " is not set"
        raise PlanError(f"the launcher's {name}{state}")
    return number


def _present(environ: Mapping[str, str]) -> list[str]:
    """Accelerate and Transformers write -1 for no rank."""
    return [
        name
        for name, row in LAUNCHERS.items()
        if unquoted(environ.get(row.rank_variable, "")) not in ("", "-1")
    ]


def _level(name: str, environ: Mapping[str, str]) -> Launcher | None:
    row = LAUNCHERS[name]
    rank = _number(environ, row.rank_variable)
    if not environ.get(row.size_variable, "").strip():
        return None if row.is_scheduler else Launcher(name=name, rank=rank, size=0)
    if name == SLURM:
        from ompplace._situation.slurm import count_on_node, is_first_task

        if rank == 0 and not is_first_task(environ):
            return None
        size = count_on_node(environ, row.size_variable, _number(environ, "SLURM_NODEID"))
    elif name == FLUX:
        size, odd = divmod(_number(environ, row.size_variable), whole_number(environ, "FLUX_JOB_NNODES") or 1)
        if odd or rank >= size:
            return Launcher(name=name, rank=rank, size=0)
    else:
        size = _number(environ, row.size_variable)
    if rank >= size:
        raise PlanError(
            f"{row.rank_variable}={rank} does not fit {row.size_variable}={environ[row.size_variable]}"
        )
    if name == TORCHRUN and rank == 0:
        rank = _torchrun_rank(environ, size)
    return Launcher(name=name, rank=rank, size=size)


def _torchrun_rank(environ: Mapping[str, str], size: int) -> int:
    """Under --virtual-local-rank every LOCAL_RANK is 0. If the hosts are alike, RANK still tells."""
    if "RANK" not in environ or "WORLD_SIZE" not in environ:
        return 0
    hosts, odd = divmod(_number(environ, "WORLD_SIZE"), size)
    alike = not odd and environ.get("GROUP_WORLD_SIZE", str(hosts)) == str(hosts)
    return _number(environ, "RANK") % size if alike else 0


def _inferred_size(level: Launcher, environ: Mapping[str, str]) -> int:
    """Lightning gives only the size of the whole job."""
    world = whole_number(environ, "WORLD_SIZE") if level.name == TORCHRUN else None
    is_local = world == 1 or environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1")
    hosts = 1 if is_local else whole_number(environ, "GROUP_WORLD_SIZE") or whole_number(environ, "NNODES")
    return world // hosts if world and hosts and world % hosts == 0 and level.rank < world // hosts else 0


def _is_genuine(name: str, environ: Mapping[str, str]) -> bool:
    """A script under mpirun often copies its rank into a trainer's variables."""
    return any(variable in environ for variable in LAUNCHERS[name].job_variables)


def _levels(names: Sequence[str], environ: Mapping[str, str]) -> list[Launcher]:
    levels: list[Launcher] = []
    for name in names:
        sized = [level for level in levels if level.size]
        is_scheduler = LAUNCHERS[name].is_scheduler
        if is_scheduler and not all(LAUNCHERS[level.name].is_trainer for level in levels):
            break
        try:
            levels += filter(None, [_level(name, environ)])
        except PlanError:
            if not (is_scheduler and sized):
                raise
    return levels


def _combined(levels: list[Launcher], environ: Mapping[str, str]) -> Ranks:
    several = [level for level in levels if level.size > 1]
    if not several:  # One rank a host, which may have started some that do not say how many they are.
        level = levels[0]
        alone = [each for each in levels if each.size and level.rank == 0]
        size = level.size or _inferred_size(level, environ) or len(alone[:1])
        return Ranks(rank=level.rank, size=size, levels=(*alone,) if alone and size == 1 else (level,))
    kept, rank, size = several[:1], several[0].rank, several[0].size
    for level in several[1:]:
        inner, row = kept[-1], LAUNCHERS[level.name]
        if LAUNCHERS[inner.name].is_trainer and not row.is_trainer and _is_genuine(kept[0].name, environ):
            rank, size = level.rank * size + rank, level.size * size
        elif (level.rank, level.size) != (inner.rank, inner.size):
            if row.is_scheduler:
                continue
            first = LAUNCHERS[inner.name]
            raise PlanError(
                f"{first.rank_variable} and {first.size_variable} say rank {inner.rank} of {inner.size}, but "
                f"{row.rank_variable} and {row.size_variable} say rank {level.rank} of {level.size}"
            )
        kept.append(level)
    return Ranks(rank=rank, size=size, levels=tuple(kept))


def _find(names: Sequence[str], environ: Mapping[str, str]) -> Ranks | None:
    try:
        levels = _levels(names, environ)
        return _combined(levels, environ) if levels else None
    except PlanError as error:
        raise PlanError(f"{error}; {_WAY_OUT}") from None


def launcher_marks(environ: Mapping[str, str]) -> dict[str, str]:
    """A checksum of each launcher's variables, by which a worker can tell a new one from those above it."""
    marks = {}
    for name in _present(environ):
        from zlib import crc32

        row = LAUNCHERS[name]
        values = [environ.get(each) for each in (row.rank_variable, row.size_variable, *row.job_variables)]
        marks[name] = f"{crc32(ascii([name, *values]).encode()):08x}"
    return marks


def own_ranks(environ: Mapping[str, str]) -> Ranks | None:
    """This process's rank among those that have yet to divide the CPUs."""
    names = _present(environ)
    if names and protocol.role_in(environ):
        # A parent's workers have taken placements by their ranks.
        if protocol.CHILDREN in environ:
            return None
        above = protocol.launch_in(environ).get(protocol.LAUNCHERS_FIELD, "").split(":")
        old = [name for name, mark in launcher_marks(environ).items() if mark in above]
        old_ranks = {environ[LAUNCHERS[name].rank_variable] for name in old if name != SLURM or len(old) == 1}

        def is_a_copy(name: str) -> bool:
            row = LAUNCHERS[name]
            return (
                row.is_trainer and environ[row.rank_variable] in old_ranks and not _is_genuine(name, environ)
            )

        names = [name for name in names if name not in old and not is_a_copy(name)]
    return _find(names, environ)


def ranks_in(environ: Mapping[str, str]) -> Ranks | None:
    """What the variables say, whether or not an ompplace further up has obeyed them."""
    return _find(_present(environ), environ)


def detect_launcher(environ: Mapping[str, str] | None = None) -> Launcher | None:
    """Tell which launcher, such as mpirun, srun or torchrun, has started this process.

    Args:
        environ: The variables to look at. By default os.environ.

    Returns:
        A Launcher, or None if there is none or it does not say how many ranks this host has.

    Raises:
        PlanError: Its variables make no sense.

    >>> detect_launcher({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"})
    Launcher(name='torchrun', rank=1, size=4)
    """
    ranks = ranks_in(os.environ if environ is None else environ)
    if ranks and not ranks.size and ranks.launcher.name not in (TORCHRUN, FLUX):
        row = LAUNCHERS[ranks.launcher.name]
        raise PlanError(f"{row.rank_variable} is set but {row.size_variable} is not; {_WAY_OUT}")
    return ranks.launcher if ranks and ranks.size else None
