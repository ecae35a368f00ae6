"""What was placed on purpose, and so limits a cure."""

from collections import Counter

from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.drift import is_off_its_plan
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet


def zone_of(process: Process, sample: Sample) -> CpuSet:
    """Where it may go."""
    if process.has_hidden_plan:
        return (cpus_of(process.threads) | process.listed) & process.cpuset
    is_on_plan = _has_plan(process) and cpus_of(process.threads) <= process.planned
    if is_on_plan or is_off_its_plan(process, sample):
        return (process.planned - process.reserved) & process.cpuset or _given_to(process, sample)
    return _given_to(process, sample)


def _has_plan(process: Process) -> bool:
    """A helper or a fork has the plan's variables too, and may have been given a part of its CPUs."""
    return process.is_planned and not process.is_fork


def _given_to(process: Process, sample: Sample) -> CpuSet:
    """Its own CPUs, and its parent's too unless something like taskset has chosen among those."""
    own, lineage = cpus_of(process.threads), sample.lineage(process)
    named = (own | process.listed | (process.planned if _has_plan(process) else own)) & process.cpuset
    if len(lineage) == 1:
        return named
    parents = _given_to(lineage[1], sample) & process.cpuset
    is_inherited = own == lineage[1].mask
    return named | parents if is_inherited or _is_narrowed_by_runtime(process, parents, sample) else named


def _is_narrowed_by_runtime(process: Process, parents: CpuSet, sample: Sample) -> bool:
    """A thread's wide mask would show what it was given. Without a list, a runtime begins at the start."""
    if not process.binding or any(len(sample.cores(thread.mask)) > 1 for thread in process.threads):
        return False
    return bool(process.listed) or min(parents, default=None) in process.mask


def settled_threads(sample: Sample) -> set[Thread]:
    """Those that are pinned to a core to which no other busy thread is, and have not just inherited it."""
    core_of = {
        thread: sample.whole_cores(thread.mask)
        for process in sample.processes
        for thread in process.threads
        if len(sample.cores(thread.mask)) == 1
    }
    busy_on = Counter(core for thread, core in core_of.items() if thread.busy)
    return {
        thread
        for thread, core in core_of.items()
        if busy_on[core] == thread.busy and (thread.busy or thread.mask != sample.by_pid[thread.pid].mask)
    }
