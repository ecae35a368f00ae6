"""The CPUs that a scheduler grants by number alone. Where it leaves the mask whole, they act as a quota."""

from __future__ import annotations

from ompplace._errors import PlanError
from ompplace._situation.launchers import LAUNCHERS, SLURM, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ompplace._situation.launchers import Ranks
    from ompplace._topology import Topology

# The variable with the number, one that proves it to be the scheduler's, and whether it counts for each task.
_GRANTS = (
    ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK", True),
    ("SLURM_CPUS_ON_NODE", "SLURM_CPUS_ON_NODE", False),
    ("NCPUS", "PBS_JOBID", True),
    ("LSB_DJOB_NUMPROC", "LSB_JOBID", False),
    ("NSLOTS", "SGE_ROOT", False),
)


def with_grant(topology: Topology, environ: Mapping[str, str], ranks: Ranks | None = None) -> Topology:
    for name, proof, is_per_task in _GRANTS:
        if proof in environ and (cpus := whole_number(environ, name)):
            cpus *= _tasks(environ, ranks) if is_per_task else 1
            if _is_unenforced(topology, cpus, name) and cpus < (topology.quota or cpus + 1):
                return topology._replace(quota=float(cpus), quota_source=name)
            break
    return topology


def _is_unenforced(topology: Topology, cpus: int, name: str) -> bool:
    """Schedulers count either CPUs or cores, so a mask of just that many cores is the job's own."""
    cores = sum(not core.isdisjoint(topology.allowed) for core in topology.cores)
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
