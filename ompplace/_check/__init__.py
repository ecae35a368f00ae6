"""Judges live processes by their threads' masks and load, and moves those threads in `repair`."""

import time
from collections.abc import Mapping

from ompplace._check.examination import Examination, judge
from ompplace._check.pace import measure_paces
from ompplace._check.repair import beyond_reach, carry_out, plan_cure, take_back, teams_to_time
from ompplace._check.report import Repair
from ompplace._check.sampling import take_sample
from ompplace._errors import Error
from ompplace._options import parse_options
from ompplace._plan import Placement
from ompplace._process import procfs

_SETTLING_SECONDS = 0.1  # for the kernel to spread the threads that were freed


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
    teams = {} if dry_run else teams_to_time(cure, pool)
    paces = measure_paces(teams, interval)
    changes, notes = carry_out(cure, dry_run)
    slowed: list[int] = []
    if not dry_run and any(not change.error for change in changes):
        time.sleep(_SETTLING_SECONDS)
        for process, pace in measure_paces(teams, interval).items():
            if pace.is_slower_than(paces[process]):
                notes.append(take_back(cure, process))
                slowed.append(process.pid)
        try:
            found = examine([pid for pid in found.sample.roots if procfs.exists(pid)], interval, {})
        except Error as error:
            notes.append(f"the second sample failed, so this is the first: {error}")
    report = found.report._replace(
        notes=(*found.report.notes, *notes, *limits, *beyond_reach(found)),
        findings=tuple(
            each._replace(live=None) if set(each.pids) & set(slowed) else each
            for each in found.report.findings
        ),
    )
    kept = tuple(change for change in changes if change.pid not in slowed)
    repair = Repair(**report._asdict(), changes=kept, dry_run=dry_run)
    return repair, found._replace(report=repair)
