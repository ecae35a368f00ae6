"""Workers that are no longer where ompplace put them."""

from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose, move, rerun
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import is_set_aside
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._plan import Placement
from ompplace._text import brief, counted


def is_off_its_plan(process: Process, sample: Sample) -> bool:
    """Whether its masks should be put back."""
    planned = process.planned
    has_moved = planned and (_strays(process, planned, sample) or is_narrowed(process, sample))
    return bool(has_moved) and _occupant(process, planned, sample) is None


def is_narrowed(process: Process, sample: Sample) -> bool:
    bind = process.bind
    return _is_the_worker(process, sample) and not _is_main_mask(process.mask, process.planned, bind)


def _strays(process: Process, planned: CpuSet, sample: Sample) -> list[Thread]:
    """What a worker starts may use its whole share."""
    if not _is_the_worker(process, sample):
        planned = sample.whole_cores(planned) | process.share
    return [thread for thread in process.threads if not thread.mask <= planned]


def _is_the_worker(process: Process, sample: Sample) -> bool:
    """A worker's children, forked ones too, are free to narrow their masks."""
    parent = sample.by_pid.get(process.parent)
    return process.is_worker and not process.is_fork and not (parent and parent.command == process.command)


def _is_main_mask(mask: CpuSet, planned: CpuSet, bind: str) -> bool:
    return mask == planned or (bind == "strict" and mask == CpuSet([min(planned)]))


def _occupant(process: Process, planned: CpuSet, sample: Sample) -> int | None:
    """A process out of whose way this one has been moved, as by `fix --cpus`."""
    own, cores, reach = cpus_of(process.threads), sample.whole_cores(planned), sample.reach(process)
    others = {each.pid: each.cpus for each in sample.neighbours}
    others |= {
        each.pid: cpus_of(each.busy)
        for each in sample.processes
        if not each.planned or (each.job != process.job and not each.planned.isdisjoint(planned))
    }
    for pid, cpus in others.items():
        has_same_plan = pid in sample.by_pid and sample.by_pid[pid].planned
        is_in_the_way = has_same_plan or (not cpus.isdisjoint(cores) and not reach <= cpus)
        if cpus and is_in_the_way and cpus.isdisjoint(own):
            return pid
    return None


def judge_drift(process: Process, sample: Sample, placement: Placement | None) -> Iterator[Diagnosis]:
    """Without a `placement`, the plan is the one in the process's variables."""
    variables = process.variables
    planned = placement.cpus if placement else process.planned
    bind = placement.bind if placement else process.bind
    if bind == "none" or not planned or not process.threads or is_set_aside(process, sample):
        return
    if placement and placement.children:
        planned, placement = planned | process.reserved, None
    is_worker = placement is not None or _is_the_worker(process, sample)
    count = str(placement.threads) if placement else process.launch.get(protocol.THREADS_FIELD)
    process_count = count if process.keeps_counts else variables.get(protocol.OMP_NUM_THREADS, count)
    severity, is_the_mask = FAULT, True
    if strays := _strays(process, planned, sample):
        evidence = f"{counted(len(strays), 'thread')} may now run on {brief(cpus_of(strays), 40)}"
        severity = FAULT if is_worker or process.busy else ADVICE
    elif is_worker and not _is_main_mask(process.mask, planned, bind):
        evidence = f"its main thread now has only {brief(process.mask, 40)}"
    elif is_worker and process_count != count:
        evidence = f"it was started with OMP_NUM_THREADS={process_count:.20} in place of {count}"
        severity, is_the_mask = ADVICE, False
    else:
        return
    fix = move(process.pid, planned) if is_the_mask else rerun()
    if not planned <= sample.reach(process):
        evidence += "; its cpuset has changed, or CPUs went offline"
        fix = rerun({"cpus": None, "map": None})
    elif is_the_mask and (occupant := _occupant(process, planned, sample)):
        evidence += f", which keeps it out of the way of process {occupant}"
        severity, fix = ADVICE, rerun({"cpus": cpus_of(process.threads)})
    yield diagnose(
        "plan-drift",
        severity,
        process,
        f"ompplace placed it on CPUs {brief(planned, 40)}, but {evidence}",
        fix,
    )
