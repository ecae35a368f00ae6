"""`ompplace check`, and the report of `run --check`."""

from __future__ import annotations

import json
import os
import sys
import threading

from ompplace._check import Report, examine
from ompplace._check.readiness import wait_until_busy
from ompplace._errors import Error
from ompplace._plan import Plan
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import Painter, emit, say
from ompplace.cli._report import render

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


class CheckWhenBusy:
    """Reports on a supervisor's workers, once, from a thread."""

    def __init__(self, plan: Plan) -> None:
        self.has_teams = all(placement.threads > 1 for placement in plan)
        self.stop = threading.Event()
        self.thread: threading.Thread | None = None

    def start(self, parent: int) -> None:
        self.thread = threading.Thread(target=self._report, args=(parent,), daemon=True)
        self.thread.start()

    def _report(self, parent: int) -> None:
        workers = wait_until_busy(parent, self.has_teams, self.stop)
        try:
            report = examine(workers, 0.5, {}) if workers else None
        except Error:
            report = None  # One of them has just ended.
        if report and report.processes:
            sys.stderr.write(render(report, Painter(2)) + "\n")
        else:
            say("the workers ended before they were busy for long enough, so nothing was checked")

    def __enter__(self) -> CheckWhenBusy:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop.set()
        if self.thread:
            self.thread.join(2)
