"""Judges live processes by their threads' masks and load. It only reads /proc and /sys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ompplace._check.examination import Examination, describe
from ompplace._check.report import Finding, ProcessReport, Report, ThreadGroup
from ompplace._check.rules.crowding import judge_crowding
from ompplace._check.rules.drift import judge_drift
from ompplace._check.rules.preloads import judge_preloads
from ompplace._check.rules.resources import judge_nodes, judge_quota
from ompplace._check.rules.variables import judge_variables
from ompplace._check.sample import take_sample
from ompplace._errors import Error
from ompplace._plan import Placement

__all__ = ["Examination", "Finding", "ProcessReport", "Report", "ThreadGroup", "check", "examine"]


def check(pid: int | Iterable[int] | None = None, *, interval: float = 0.25) -> Report:
    """Sample one process or several, by default this one, and their children for `interval` seconds.

    Raises Error if there is no such process, or it is another user's.
    """
    pids = list(pid) if isinstance(pid, Iterable) and not isinstance(pid, str) else [pid]
    pids = [os.getpid()] if pid is None else pids
    if not pids or not all(type(each) is int and 0 < each < 1 << 31 for each in pids):
        raise Error(f"{pid!r:.40} is not a process id; give a whole number above 0")
    return examine(pids, interval, {}).report  # type: ignore[arg-type]


def examine(pids: list[int], interval: float, plans: Mapping[int, Placement]) -> Examination:
    """`plans` has the placements that some of the processes are known to have been given."""
    if not 0.02 <= interval <= 3600:
        raise Error(f"interval {interval!r}: give seconds, from 0.02 to 3600")
    sample = take_sample(pids, interval)
    diagnoses = [*judge_crowding(sample), *judge_quota(sample)]
    for process in sample.processes:
        diagnoses += judge_preloads(process, sample)
        diagnoses += judge_drift(process, sample, plans.get(process.pid))
        diagnoses += judge_nodes(process, sample)
        diagnoses += judge_variables(process, sample)
    return describe(sample, diagnoses)
