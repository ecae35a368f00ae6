"""Workers that are no longer where ompplace put them."""

from __future__ import annotations

from collections.abc import Iterator

from ompplace._check.fixes import rerun
from ompplace._check.process import Process, cpus_of
from ompplace._check.report import Finding
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._mask import parse_mask
from ompplace._plan import Placement
from ompplace._text import brief, counted


def judge_drift(process: Process, sample: Sample, placement: Placement | None) -> Iterator[Finding]:
    """Without a `placement`, the plan is the one in the process's variables."""
    variables = process.variables
    try:
        planned = placement.cpus if placement else parse_mask(variables.get("OMPPLACE_CPUS", ""))
    except ValueError:
        return
    bind = placement.bind if placement else variables.get("OMPPLACE_BIND", "none")
    if bind == "none" or not planned or not process.threads:
        return
    # A worker's children, forked ones too, are free to narrow their masks.
    parent = sample.parent_of(process)
    forked = parent is not None and parent.command == process.command
    is_worker = placement is not None or ("OMPPLACE_THREADS" in variables and not forked)
    strays = [thread for thread in process.threads if not thread.mask <= planned]
    expected = {planned, CpuSet([min(planned)])} if bind == "strict" else {planned}
    count = str(placement.threads) if placement else variables.get("OMPPLACE_THREADS")
    severity = "fault"
    if strays:
        cpus = cpus_of(strays)
        evidence = f"{counted(len(strays), 'thread')} may now run on {brief(cpus, 40)}"
        severity = "fault" if is_worker or process.busy else "advice"
    elif is_worker and process.mask not in expected:
        evidence = f"its main thread now has only {brief(process.mask, 40)}"
    elif is_worker and variables and variables.get("OMP_NUM_THREADS", count) != count:
        evidence = (
            f"it was started with OMP_NUM_THREADS={variables['OMP_NUM_THREADS']:.20} in place of {count}"
        )
        severity = "advice"
    else:
        return
    movable = planned <= sample.reach(process) and "OMP_NUM_THREADS" not in evidence
    rank, workers = variables.get("OMPPLACE_RANK", ""), variables.get("OMPPLACE_WORKERS", "")
    layout = (
        ["-n", workers, "--rank", rank] if rank.isdecimal() and workers.isdecimal() and workers != "1" else []
    )
    reason = "" if planned <= sample.reach(process) else "; its cpuset has changed, or CPUs went offline"
    yield Finding(
        code="plan-drift",
        severity=severity,
        pids=(process.pid,),
        message=f"{process}: ompplace placed it on CPUs {brief(planned, 40)}, but {evidence}{reason}",
        fix=f"taskset -a -p -c {planned} {process.pid}" if movable else rerun(process, sample, *layout),
        restart=not movable,
    )
