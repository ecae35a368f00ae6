"""Judges live processes by their threads' masks and load, and moves those threads in `repair`."""

import os
import time
from collections.abc import Iterable, Mapping

from ompplace._check.examination import Examination, judge
from ompplace._check.repair import beyond_reach, carry_out, plan_cure
from ompplace._check.report import Repair, Report
from ompplace._check.sampling import take_sample
from ompplace._errors import Error
from ompplace._options import parse_options, truth
from ompplace._plan import Placement
from ompplace._process import procfs

_SETTLING_SECONDS = 0.1  # for the kernel to spread the threads that were freed


def check(
    pid: int | Iterable[int] | None = None,
    *,
    interval: float = 0.25,
    all_busy: bool = False,
    all_users: bool = False,
) -> Report:
    """Sample one process or several, by default this one, and their children for `interval` seconds.

    With `all_busy`, sample every busy process of this user instead, and with `all_users` everyone's that may
    be read. Raises Error if there is no such process, or it is another user's.
    """
    if (all_busy or all_users) and pid is not None:
        name = "all_users" if all_users else "all_busy"
        raise Error(f"{name} finds the processes by itself; drop it, or the process id")
    return examine(None if all_busy or all_users else _process_ids(pid), interval, {}, all_users).report


def fix(
    pid: int | Iterable[int] | None = None,
    *,
    cpus: str | Iterable[int] | None = None,
    dry_run: bool = False,
    interval: float = 0.25,
) -> Repair:
    """Move the threads of one process or several, by default this one, and of their children.

    They stay within the CPUs that they have been given, or else within `cpus`. Raises Error as `check` does.
    """
    return mend(_process_ids(pid), cpus, truth("dry_run", dry_run), interval)[0]


def _process_ids(pid: int | Iterable[int] | None) -> list[int]:
    pids = list(pid) if isinstance(pid, Iterable) and not isinstance(pid, str) else [pid]
    pids = [os.getpid()] if pid is None else pids
    if not pids or not all(type(each) is int and 0 < each < 1 << 31 for each in pids):
        raise Error(f"{pid!r:.40} is not a process id; give a whole number above 0")
    return pids  # type: ignore[return-value]


def examine(
    pids: list[int] | None, interval: float, plans: Mapping[int, Placement], all_users: bool = False
) -> Examination:
    """Without `pids`, of all that is busy. `plans` has the placements that some are known to have."""
    if not 0.02 <= interval <= 3600:
        raise Error(f"interval {interval!r}: give seconds, from 0.02 to 3600")
    return judge(take_sample(pids, interval, all_users), plans)


def mend(pids: list[int], cpus: object, dry_run: bool, interval: float) -> tuple[Repair, Examination]:
    """The result, and the last sample."""
    pool = parse_options({"cpus": cpus}).cpus
    found = examine(pids, interval, {})
    cure, limits = plan_cure(found.sample, pool)
    changes, notes = carry_out(cure, dry_run)
    if not dry_run and any(not change.error for change in changes):
        time.sleep(_SETTLING_SECONDS)
        try:
            found = examine([pid for pid in found.sample.roots if procfs.exists(pid)], interval, {})
        except Error as error:
            notes.append(f"the second sample failed, so this is the first: {error}")
    report = found.report
    all_notes = (*report.notes, *notes, *limits, *beyond_reach(found))
    repair = Repair(**{**report._asdict(), "notes": all_notes}, changes=tuple(changes), dry_run=dry_run)
    return repair, found._replace(report=repair)
