"""Whether a process's teams have given way, and to whom. The name of its watcher thread says the first."""

from __future__ import annotations

import time

from ompplace import _protocol as protocol
from ompplace._check.process import Process, cpus_of, online_mask
from ompplace._check.sample import Sample
from ompplace._process import procfs

READY, GIVEN_WAY, CANNOT = "ready", "given-way", "cannot"
_STATES = {protocol.WATCHER_SPINS: READY, protocol.WATCHER_YIELDS: GIVEN_WAY, protocol.WATCHER_CANNOT: CANNOT}
_RETURN_SECONDS = 1.0  # A team is back this long after its rival has gone.


def state_of_teams(process: Process) -> str:
    """Empty if no watcher runs in it."""
    return next((_STATES[thread.name] for thread in process.threads if thread.name in _STATES), "")


def rivals_of(process: Process, sample: Sample) -> tuple[tuple[int, str], ...]:
    """The id and name of each process that was busy on its CPUs. Too many threads make it its own rival."""
    if state_of_teams(process) != GIVEN_WAY:
        return ()
    cpus = cpus_of(process.threads)
    others = [other for other in sample.processes if other is not process]
    rivals = [process] * (len(process.busy) > len(cpus))
    rivals += [other for other in others if any(thread.cpu in cpus for thread in other.busy)]
    strangers = [each for each in sample.neighbours if not each.running.isdisjoint(cpus)]
    return (*((each.pid, each.label) for each in rivals), *((each.pid, each.name) for each in strangers))


def wait_out_own_start(sample: Sample) -> None:
    """Where a team has every CPU, it gives way to the start of `check` itself, which must not be reported."""
    deadline = time.monotonic() + _RETURN_SECONDS
    for process in sample.processes:
        if state_of_teams(process) != GIVEN_WAY or rivals_of(process, sample):
            continue
        watcher = next(thread for thread in process.threads if thread.name == protocol.WATCHER_YIELDS)
        while (
            name := procfs.status(watcher.folder, "Name")[0]
        ) == watcher.name and time.monotonic() < deadline:
            time.sleep(0.03)
        if name == protocol.WATCHER_SPINS:
            watcher.name = name
            for thread in process.threads[1:]:
                (cpus,) = procfs.status(thread.folder, "Cpus_allowed_list")
                thread.mask = online_mask(cpus, sample.topology.online) if cpus else thread.mask
