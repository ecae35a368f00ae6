"""`check` and `fix` for the library, whose results can show themselves as the command line does."""

import os
from collections.abc import Iterable

from ompplace._check import examine, mend
from ompplace._check.examination import Examination
from ompplace._check.report import Repair, Report
from ompplace._errors import Error
from ompplace._keywords import errors_in_keywords
from ompplace._options import truth
from ompplace._render.report import render, render_repair
from ompplace._render.terminal import Painter

_PLAIN = Painter(None)


def check(
    pid: int | Iterable[int] | None = None,
    *,
    interval: float = 0.25,
    all_busy: bool = False,
    all_users: bool = False,
) -> Report:
    """Watch live processes and their children, and say why they are slow. It changes nothing.

    Args:
        pid: A process id, or several. By default this process.
        interval: For how many seconds to watch.
        all_busy: Watch every busy process of this user, in place of `pid`.
        all_users: The same for every user's that may be read.

    Returns:
        A Report, whose `findings` each have a line that mends them.

    Raises:
        Error: There is no such process, it is another user's, or this is not Linux.

    >>> [finding.code for finding in check(interval=0.05).findings]
    []
    """
    if (all_busy or all_users) and pid is not None:
        name = "all_users" if all_users else "all_busy"
        raise Error(f"{name} finds the processes by itself; drop it, or the process id")
    return readable(examine(None if all_busy or all_users else _process_ids(pid), interval, {}, all_users))


def fix(
    pid: int | Iterable[int] | None = None,
    *,
    cpus: str | Iterable[int] | None = None,
    dry_run: bool = False,
    interval: float = 0.25,
) -> Repair:
    """Move the stacked or stray threads of live processes and their children, and then check them.

    Args:
        pid: A process id, or several. By default this process.
        cpus: Where they may go, such as "0-15". By default the CPUs that they have been given.
        dry_run: Only say what would be moved.
        interval: For how many seconds each check watches.

    Returns:
        A Repair, with the `changes` and the findings that remain.

    Raises:
        Error: As for `check`, or `cpus` cannot be had.

    >>> fix(dry_run=True, interval=0.05).changes
    ()
    """
    with errors_in_keywords():
        repair, found = mend(_process_ids(pid), cpus, truth("dry_run", dry_run), interval)
    return repair._replace(text=render_repair(repair, found, _PLAIN))


def readable(found: Examination) -> Report:
    return found.report._replace(text=render(found, _PLAIN))


def _process_ids(pid: int | Iterable[int] | None) -> list[int]:
    pids = list(pid) if isinstance(pid, Iterable) and not isinstance(pid, str) else [pid]
    pids = [os.getpid()] if pid is None else pids
    if not pids or not all(type(each) is int and 0 < each < 1 << 31 for each in pids):
        raise Error(f"{pid!r:.40} is not a process id; give a whole number above 0")
    return pids  # type: ignore[return-value]
