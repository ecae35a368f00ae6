"""Tells from outside whether a move has made a team slower.

A team that sleeps between its regions, as one does whose libgomp started on a single CPU, must wake another
CPU for each region once it is spread. Short regions lose more by that than they gain. Each region also makes
its threads sleep, so their sleeps show the job's pace.
"""

import time
from collections.abc import Mapping, Sequence

from ompplace._check.process import Process, Thread
from ompplace._process import procfs
from ompplace._record import Record

_SHORT_REGIONS = 1000  # sleeps a second. With fewer, waking takes too little of the time to matter.
_SPINNING = 0.65  # of its time. A thread that is awake for longer sleeps less because it now spins.


class Pace(Record):
    sleeps: float  # a second, of all the threads together
    awake: float  # the mean part of the time

    def is_slower_than(self, before: "Pace") -> bool:
        return _SHORT_REGIONS < self.sleeps < before.sleeps and self.awake < _SPINNING


def measure_paces(teams: Mapping[Process, Sequence[Thread]], seconds: float) -> dict[Process, Pace]:
    begun, first = time.monotonic(), {process: _totals(team) for process, team in teams.items()}
    time.sleep(seconds if teams else 0)
    elapsed, last = time.monotonic() - begun, {process: _totals(team) for process, team in teams.items()}
    return {
        process: Pace(
            sleeps=(last[process][0] - first[process][0]) / elapsed,
            awake=(last[process][1] - first[process][1]) / elapsed / len(team),
        )
        for process, team in teams.items()
    }


def _totals(team: Sequence[Thread]) -> tuple[int, float]:
    """The threads' sleeps, and their seconds on a CPU or in a queue for one."""
    folders = [f"{thread.pid}/task/{thread.tid}" for thread in team]
    sleeps = sum(int(procfs.status(folder, "voluntary_ctxt_switches")[0] or 0) for folder in folders)
    return sleeps, sum(sum(times[:2]) for folder in folders if (times := procfs.scheduler_times(folder)))
