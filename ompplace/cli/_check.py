"""`ompplace check`."""

import os

from ompplace._check import examine
from ompplace._check.examination import Examination
from ompplace._errors import Error
from ompplace._process import procfs
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import Painter, emit
from ompplace.cli.render.report import render

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(arguments: Arguments) -> int:
    pids, watch = arguments.process_ids() or None, "watch" in arguments.flags
    interval = arguments.seconds("interval", 1 if watch else 0.25, 0.02, 3600)
    found = examine(pids, interval, {})
    while True:
        if "json" in arguments.flags:
            import json

            emit(json.dumps(found.report.to_json(), indent=None if watch else 1))
        else:
            before = _CLEAR_SCREEN if os.isatty(1) else "\n"
            emit((before if watch else "") + render(found, Painter()))
        later = _look_again(pids, interval) if watch else None
        if later is None:
            return 0 if found.report.ok else 1
        found = later


def _look_again(pids: list[int] | None, interval: float) -> Examination | None:
    """None once the processes have ended, or the user has had enough."""
    try:
        found = examine(pids and [pid for pid in pids if procfs.exists(pid)], interval, {})
    except (KeyboardInterrupt, Error):
        return None
    return found if pids is None or any(process.threads for process in found.report.processes) else None
