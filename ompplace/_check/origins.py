"""Finds the command that a user would start again: not a pool's worker, but what started the pool."""

import os

from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._process.procfs import SHELLS

_POOL_MARKS = ("--multiprocessing-fork", "popen_loky", "multiprocessing.forkserver")


def origin_of(process: Process, sample: Sample) -> Process:
    if process.pid not in sample.origins:
        above = _starter_of(process, sample)
        sample.origins[process.pid] = origin_of(above, sample) if above else process
    return sample.origins[process.pid]


def job_of(process: Process, sample: Sample) -> str | int:
    """The same value for all the processes that one shell line starts."""
    origin = origin_of(process, sample)
    return origin.job or origin.pid


def workers_of(parent: Process, sample: Sample) -> list[Process]:
    """The nearest processes below it that compute."""
    found = []
    for child in sample.children_of(parent):
        found += [child] if child.computes else workers_of(child, sample)
    # A fork server has its workers' libraries, and so has vLLM's engine.
    below = workers_of(found[0], sample) if len(found) == 1 and len(found[0].busy) < 2 else []
    return below if len(below) > 1 else found


def is_engine(origin: Process, sample: Sample) -> bool:
    """An inference server, or a script with one inside. It takes no `--children`."""
    return any("::" in child.title for child in sample.children_of(origin))  # as they name what they spawn


def is_notebook(process: Process) -> bool:
    return any(word.startswith(("ipykernel", "spyder_kernels")) for word in process.command[1:6])


def _starter_of(process: Process, sample: Sample) -> Process | None:
    parent = sample.relative(process.parent)
    if parent is None or (is_notebook(process) and not process.is_fork):
        return None
    if _is_part_of(process, parent, sample):
        return parent
    # What ompplace launched is a whole command. A shell or a terminal gives each one a group of its own.
    while parent and not process.is_planned and _share_a_job(process, parent, sample):
        if _starts_workers(parent, sample):
            return parent
        process, parent = parent, sample.relative(parent.parent)
    return None


def _is_part_of(process: Process, parent: Process, sample: Sample) -> bool:
    is_same_program = process.executable == parent.executable
    if process.title and not process.is_fork:
        return is_same_program and "::" in process.title  # as inference servers name what they spawn
    is_spawned = any(mark in word for word in process.command for mark in _POOL_MARKS)
    is_same_launch = bool(process.job) and process.job == parent.job
    return is_spawned or is_same_launch or (process.is_fork and is_same_program)


def _share_a_job(process: Process, parent: Process, sample: Sample) -> bool:
    if parent.pid not in sample.by_pid and parent.pid in sample.callers:
        return False  # It is what runs this check.
    # timeout and torchrun make groups for their commands too.
    return process.group == parent.group or process.name == "timeout" or bool(parent.known)


def _starts_workers(process: Process, sample: Sample) -> bool:
    row, words = process.known, process.command[1:]
    if row and any(word.startswith(tuple(row.flags.split())) for word in words):
        return bool(workers_of(process, sample))
    if os.path.basename(process.executable) in SHELLS:
        can_be_repeated = any(not word.startswith("-") for word in words)
    else:
        can_be_repeated = process.pid in sample.by_pid or process.is_planned or sample.is_survey
    return can_be_repeated and len(workers_of(process, sample)) > 1
