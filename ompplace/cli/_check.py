"""`ompplace check`."""

import os

from ompplace._check import examine
from ompplace._check.examination import Examination
from ompplace._errors import Error
from ompplace._process import procfs
from ompplace._render.report import render
from ompplace._render.terminal import Painter
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, redraw


def main(arguments: Arguments) -> int:
    pids, watch = arguments.process_ids() or None, "watch" in arguments.flags
    interval = arguments.seconds("interval", 1 if watch else 0.25, 0.02, 3600)
    all_users = "all" in arguments.flags
    if all_users and pids:
        raise Error("--all finds the processes by itself; drop it, or the process ids")
    found = examine(pids, interval, {}, all_users)
    while True:
        if "json" in arguments.flags:
            import json

            emit(json.dumps(found.report.to_json(), indent=None if watch else 1))
        elif watch and os.isatty(1):
            redraw(render(found, Painter()))
        else:
            emit(("\n" if watch else "") + render(found, Painter()))
        later = _look_again(pids, interval, all_users) if watch else None
        if later is None:
            return 0 if found.report.ok else 1
        found = later


def _look_again(pids: list[int] | None, interval: float, all_users: bool) -> Examination | None:
    """None once the processes have ended, or the user has had enough."""
    try:
        found = examine(pids and [pid for pid in pids if procfs.exists(pid)], interval, {}, all_users)
    except (KeyboardInterrupt, Error):
        return None
    return found if pids is None or any(process.threads for process in found.report.processes) else None
