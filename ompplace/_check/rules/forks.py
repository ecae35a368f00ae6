"""Forks that wait for ever. libgomp's team does not survive a fork, but the child's record of it does."""

from __future__ import annotations

from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import FAULT, Diagnosis, diagnose
from ompplace._check.fixes import rerun
from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._process import procfs


def judge_forks(sample: Sample) -> Iterator[Diagnosis]:
    hidden = []
    for process in sample.processes:
        slept = process.threads and not any(thread.load or thread.was_runnable for thread in process.threads)
        if not (process.is_fork and slept and sample.uses_openmp(process)) or process.has_our_library:
            continue
        try:
            runtime = _runtime_it_waits_in(process, sample)
        except PermissionError:
            hidden += [process.pid] * procfs.sleeps_on_futex(process.folder)
            continue
        if runtime:
            evidence = (
                f"this fork of process {process.parent} waits in {runtime} for the team that its parent had "
                "started; a fork has no such threads, so it will wait for ever"
            )
            yield diagnose("dead-team", FAULT, process, evidence, rerun(process, {"--bind": None}))
    if hidden and not any(process.busy for process in sample.processes):
        sample.notes.append(
            f"the system hides what fork {hidden[0]} waits for; to rule out a hang, check it as root"
        )


def _runtime_it_waits_in(process: Process, sample: Sample) -> str | None:
    """A live team mate would be working, or sleeping in another call than its leader's."""
    leader = procfs.blocked_call(process.threads[0].folder)
    for copy in sample.mapped[process.pid].copies if leader else ():
        start, _, end = process.files[copy.path].partition("-")
        if leader and copy.family == protocol.GNU and int(start, 16) <= leader[1] < int(end, 16):
            calls = [procfs.blocked_call(thread.folder) for thread in process.threads[1:]]
            return str(copy) if all(call and call[0] == leader[0] for call in calls) else None
    return None
