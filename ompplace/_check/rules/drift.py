"""Workers that are no longer where ompplace put them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose
from ompplace._check.fixes import move, rerun
from ompplace._check.process import Process, cpus_of
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._mask import parse_mask
from ompplace._plan import Placement
from ompplace._text import brief, counted


def _reserved(variables: Mapping[str, str]) -> CpuSet:
    try:
        return parse_mask(variables.get(protocol.RESERVED, ""))
    except ValueError:
        return CpuSet()


def judge_drift(process: Process, sample: Sample, placement: Placement | None) -> Iterator[Diagnosis]:
    """Without a `placement`, the plan is the one in the process's variables."""
    variables = process.variables
    try:
        planned = placement.cpus if placement else parse_mask(variables.get(protocol.CPUS, ""))
    except ValueError:
        return
    bind = placement.bind if placement else variables.get(protocol.BIND, "none")
    if bind == "none" or not planned or not process.threads:
        return
    if process.is_in_family or (placement and placement.children):
        # Parents and their workers move, but only within the pool and the reserved cores.
        planned |= _reserved(variables)
        placement = None
    # A worker's children, forked ones too, are free to narrow their masks.
    parent = sample.parent_of(process)
    forked = parent is not None and parent.command == process.command
    is_worker = placement is not None or (process.is_worker and not forked)
    strays = [thread for thread in process.threads if not thread.mask <= planned]
    expected = {planned, CpuSet([min(planned)])} if bind == "strict" else {planned}
    count = str(placement.threads) if placement else variables.get(protocol.THREADS)
    process_count = count if process.keeps_counts else variables.get(protocol.OMP_NUM_THREADS, count)
    severity, is_the_mask = FAULT, True
    if strays:
        cpus = cpus_of(strays)
        evidence = f"{counted(len(strays), 'thread')} may now run on {brief(cpus, 40)}"
        severity = FAULT if is_worker or process.busy else ADVICE
    elif is_worker and process.mask not in expected:
        evidence = f"its main thread now has only {brief(process.mask, 40)}"
    elif is_worker and process_count != count:
        evidence = f"it was started with OMP_NUM_THREADS={process_count:.20} in place of {count}"
        severity, is_the_mask = ADVICE, False
    else:
        return
    movable = planned <= sample.reach(process) and is_the_mask
    rank, workers = variables.get(protocol.RANK, ""), variables.get(protocol.WORKERS, "")
    layout = (
        ["-n", workers, "--rank", rank] if rank.isdecimal() and workers.isdecimal() and workers != "1" else []
    )
    reason = "" if planned <= sample.reach(process) else "; its cpuset has changed, or CPUs went offline"
    yield diagnose(
        "plan-drift",
        severity,
        process,
        f"ompplace placed it on CPUs {brief(planned, 40)}, but {evidence}{reason}",
        move(process.pid, planned) if movable else rerun(process, sample, *layout),
    )
