"""`ompplace run --check`."""

from __future__ import annotations

import sys
import threading

from ompplace._check import examine
from ompplace._check.readiness import wait_until_busy
from ompplace._errors import Error
from ompplace._plan import Plan
from ompplace._render.report import render
from ompplace._render.terminal import Painter
from ompplace.cli._output import say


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
            found = examine(workers, 0.5, {}) if workers else None
        except Error:
            found = None  # One of them has just ended.
        if found and found.report.processes:
            sys.stderr.write(render(found, Painter(2)) + "\n")
        else:
            say("the workers ended before they were busy for long enough, so nothing was checked")

    def __enter__(self) -> CheckWhenBusy:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop.set()
        if self.thread:
            self.thread.join(2)
