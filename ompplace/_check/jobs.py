"""Gathers the busy processes of a whole host into jobs, and gives each its claim."""

from ompplace._check.origins import job_of, origin_of
from ompplace._check.process import GIVEN_WAY, Process, Thread, cpus_of
from ompplace._check.report import JobReport
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet

PINNED, FLOATING, IDLE, QUEUED = "pinned", "floating", "idle", "queued"


def jobs_in(sample: Sample) -> tuple[JobReport, ...]:
    """In the order of their start, so that a job keeps its letter while it is watched."""
    everyone = {each.pid: each for each in (*sample.others, *sample.processes)}
    members: dict[object, list[Process]] = {}
    for process in everyone.values():
        if (
            process.busy
            or process.pid in sample.queued
            or _claimant(process, sample)
            or held_by(process, sample)
        ):
            members.setdefault(_job_of(process, everyone, sample), []).append(process)
    in_order = sorted(members.values(), key=lambda group: min((each.started, each.pid) for each in group))
    return tuple(_describe(group, sample) for group in in_order)


def held_by(process: Process, sample: Sample) -> CpuSet:
    """A lock on a core names no holder, but a thread of the holder's is pinned there."""
    if not process.threads or len(process.mask) == 1:  # It is confined as a whole.
        return CpuSet()
    return cpus_of([thread for thread in process.threads if len(thread.mask) == 1]) & sample.pinned


def _claimant(process: Process, sample: Sample) -> int | None:
    return next((pid for pid in sample.ancestry(process.pid) if pid in sample.claims), None)


def _job_of(process: Process, everyone: dict[int, Process], sample: Sample) -> object:
    if process.pid in sample.queued:
        return process.pid
    if claimant := _claimant(process, sample):
        return claimant
    if process.pid in sample.by_pid and (process.computes or process.is_planned):
        return job_of(process, sample)
    if len(process.busy) < 2:  # such as the compilers of one build
        return process.user, process.group, process.name
    while process.is_fork and process.parent in everyone:
        process = everyone[process.parent]
    return process.pid


def _state(group: list[Process], busy: list[Thread], sample: Sample) -> str:
    if group[0].pid in sample.queued:
        return QUEUED
    if not busy:
        return IDLE
    if any(process.teams == GIVEN_WAY for process in group):
        return GIVEN_WAY
    return PINNED if any(len(sample.cores(thread.mask)) == 1 for thread in busy) else FLOATING


def _describe(group: list[Process], sample: Sample) -> JobReport:
    busy = [thread for process in group for thread in process.busy]
    # A claim's holder may be only the supervisor.
    first = max(group, key=lambda process: (bool(process.busy), process.name != group[0].name))
    origin = origin_of(first, sample) if first.pid in sample.by_pid else first
    state, running = _state(group, busy, sample), CpuSet(thread.cpu for thread in busy)
    held = CpuSet().union(*(held_by(process, sample) for process in group))
    return JobReport(
        pid=origin.pid,
        user=first.user,
        name=origin.title or origin.name,
        state=state,
        threads=len(busy),
        cpus=running if state == PINNED else cpus_of(busy) if busy else held,
        running=running,
        claim=sample.claims.get(_claimant(first, sample) or -1, CpuSet()),
        waiting=round(sum(thread.waiting for thread in busy) / max(1, len(busy)), 2),
    )
