"""`ompplace check`."""

from __future__ import annotations

import os

from ompplace._check import Report, examine
from ompplace._errors import Error
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import Painter, emit
from ompplace.cli.render.report import render

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(arguments: Arguments) -> int:
    words = " ".join(arguments.operands).replace(",", " ").split()
    if not words:
        raise Error("check needs a process id, as in `ompplace check 4242`; ps and pgrep list them")
    for word in words:
        if not word.isdecimal() or len(word) > 9 or not int(word):
            raise Error(f"{word!r:.40} is not a process id; give a number, as pgrep prints it")
    pids, watch = [int(word) for word in words], "watch" in arguments.flags
    interval = arguments.seconds("interval", 1 if watch else 0.25, 0.02, 3600)
    report = examine(pids, interval, {})
    while True:
        if "json" in arguments.flags:
            import json

            emit(json.dumps(report.to_json(), indent=None if watch else 1))
        else:
            before = _CLEAR_SCREEN if os.isatty(1) else "\n"
            emit(before * watch + render(report, Painter()))
        later = _next_report(pids, interval) if watch else None
        if later is None:
            return 0 if report.ok else 1
        report = later


def _next_report(pids: list[int], interval: float) -> Report | None:
    """None once the processes have ended, or the user has had enough."""
    try:
        report = examine([pid for pid in pids if os.path.exists(f"/proc/{pid}")], interval, {})
    except (KeyboardInterrupt, Error):
        return None
    return report if any(process.threads for process in report.processes) else None
