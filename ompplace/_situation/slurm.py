"""What Slurm's variables say, and when they are only left over from a step."""

from __future__ import annotations

import os

from ompplace._errors import PlanError
from ompplace._process import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


def count_on_node(environ: Mapping[str, str], name: str, node: int) -> int:
    """One node's entry in a list such as `2(x3),1`."""
    found, left = None, node
    for item in environ[name].strip().split(","):
        count, bracket, times = item.partition("(x")
        times = times[:-1] if times.endswith(")") else "" if bracket else "1"
        if not (count.isdecimal() and times.isdecimal() and len(item) < 20):
            raise PlanError(f"{name}={environ[name]!r:.40} is not a list such as 2(x3),1")
        if 0 <= left < int(times):
            found = int(count)
        left -= int(times)
    if found is None:
        raise PlanError(f"{name}={environ[name]} has no node SLURM_NODEID={node}")
    return found


def is_first_task(environ: Mapping[str, str]) -> bool:
    """Whether task 0's variables mean a task. `srun --pty bash` and `sbatch` from a step have them too.

    A step that is started from either inherits their marks, so the process tree is asked first.
    """
    has_terminal = "SLURM_PTY_PORT" in environ
    task = procfs.own_id()
    for pid in procfs.ancestors():
        title = " ".join(procfs.command(str(pid))) if procfs.name(pid) == "slurmstepd" else ""
        _, is_this_job, step = title.partition(f"[{environ.get('SLURM_JOB_ID')}.")
        if is_this_job:
            return step[:1].isdecimal() and not (has_terminal and _is_a_prompt(task))
        task = pid
    # sbatch sets these two afresh, and leaves the step's own.
    counts_differ = any(
        environ.get(job, environ.get(step)) != environ.get(step, environ.get(job))
        for job, step in (
            ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"),
            ("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"),
        )
    )
    return not has_terminal and not (environ.get("ENVIRONMENT") == "BATCH" and counts_differ)


def _is_a_prompt(pid: int) -> bool:
    program, *words = procfs.command(str(pid))
    return os.path.basename(program).lstrip("-") in procfs.SHELLS and all(word[:1] == "-" for word in words)
