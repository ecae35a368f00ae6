"""The CPUs that a scheduler grants by number alone. Where it leaves the mask whole, they act as a quota."""

from __future__ import annotations

import os

from ompplace._errors import PlanError
from ompplace._situation.launchers import LAUNCHERS, SLURM, Ranks, whole_number
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


def with_grant(topology: Topology, environ: Mapping[str, str], ranks: Ranks | None = None) -> Topology:
    name, cpus = _grant(topology, environ, ranks)
    if cpus and _is_unenforced(topology, cpus, name) and (topology.quota is None or cpus < topology.quota):
        return topology._replace(quota=float(cpus), quota_source=name)
    return topology


def _grant(topology: Topology, environ: Mapping[str, str], ranks: Ranks | None) -> tuple[str, int | None]:
    """The variable that tells, and the CPUs on this host. LSF's and Grid Engine's totals count all hosts."""
    if cpus := whole_number(environ, "SLURM_CPUS_PER_TASK"):
        return "SLURM_CPUS_PER_TASK", cpus * _tasks(environ, ranks)
    if cpus := whole_number(environ, "SLURM_CPUS_ON_NODE"):
        return "SLURM_CPUS_ON_NODE", cpus
    if "PBS_JOBID" in environ and (cpus := whole_number(environ, "NCPUS")):
        slots = _on_this_host([(words[0], "1") for words in _lines(environ.get("PBS_NODEFILE", ""))])
        # It is `ompthreads` for each slot, or else the whole chunk's `ncpus`, and nothing says which.
        is_for_each = slots and slots != cpus and slots * cpus <= len(topology.cores)
        return "NCPUS", slots * cpus if is_for_each else max(cpus, slots or _tasks(environ, ranks))
    if "LSB_JOBID" in environ:
        words = environ.get("LSB_MCPU_HOSTS", "").split()
        if cpus := _on_this_host([*zip(words[::2], words[1::2], strict=False)]):
            return "LSB_MCPU_HOSTS", cpus
        return "LSB_DJOB_NUMPROC", whole_number(environ, "LSB_DJOB_NUMPROC")
    if "SGE_ROOT" in environ:
        if cpus := _on_this_host(
            [words[:2] for words in _lines(environ.get("PE_HOSTFILE", "")) if words[1:]]
        ):
            return "PE_HOSTFILE", cpus
        return "NSLOTS", -(-(whole_number(environ, "NSLOTS") or 0) // (whole_number(environ, "NHOSTS") or 1))
    return "", None


def _lines(path: str) -> list[list[str]]:
    """Only the job's first host is sure to have the file."""
    try:
        with open(path, errors="replace") as file:
            return [words for line in file if (words := line.split())]
    except OSError:
        return []


def _on_this_host(entries: Sequence[Sequence[str]]) -> int:
    """Of hosts and their slots. If the scheduler has another name for this one, the first stands for it."""
    slots: dict[str, int] = {}
    for name, count in entries:
        host = name.partition(".")[0].lower()
        slots[host] = slots.get(host, 0) + (whole_number({host: count}, host) or 0)
    return (
        slots.get(os.uname().nodename.partition(".")[0].lower(), next(iter(slots.values()))) if slots else 0
    )


def _is_unenforced(topology: Topology, cpus: int, name: str) -> bool:
    """Schedulers count either CPUs or cores, so a mask of just that many cores is the job's own."""
    cores = len(topology._cores_in(topology.allowed))
    if topology.allowed >= topology.online - topology.isolated:
        return cpus < len(topology.allowed) and cpus != cores
    return cpus < cores and name.startswith("SLURM")  # The others' slots may be bound to many cores each.


def _tasks(environ: Mapping[str, str], ranks: Ranks | None) -> int:
    """On this host. The ranks of a trainer such as torchrun share one task."""
    started = [level for level in (ranks.levels if ranks else ()) if not LAUNCHERS[level.name].is_trainer]
    tasks = started[-1].size if started else 1
    if "SLURM_TASKS_PER_NODE" not in environ or (started and started[-1].name == SLURM):
        return tasks
    from ompplace._situation.slurm import count_on_node

    try:
        node = whole_number(environ, "SLURM_NODEID") or 0
        return max(tasks, count_on_node(environ, "SLURM_TASKS_PER_NODE", node))
    except PlanError:
        return tasks
