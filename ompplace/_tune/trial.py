"""Runs the command once under one plan, and leaves nothing of it behind."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from ompplace._launch.command import Worker, describe_end, exec_failure
from ompplace._linux import die_with_parent
from ompplace._process.descendants import descendants_of, stop_trees
from ompplace._tune.guard import ENDINGS
from ompplace._tune.metric import Reading, last_reading, refuse_other_unit
from ompplace._tune.streams import Tail, open_input
from ompplace._tune.values import BEHIND, FAILED, FINISHED, Goal, Order, Trial

_TICK = 0.1  # seconds between looks at a trial
_GRACE = 1.0
_STDERR_LINES = 5


class Runner:
    """Its process must adopt orphans and have no other children, so that it finds whatever a trial leaves."""

    def __init__(self, goal: Goal, metric: re.Pattern[str] | None) -> None:
        self._goal, self._metric = goal, metric
        self._first_reading: Reading | None = None

    def run(self, order: Order, workers: Sequence[Worker], tick: Callable[[], None]) -> Trial:
        begun = time.monotonic()
        processes: list[subprocess.Popen[bytes]] = []
        peaks: list[int] = []
        try:
            for worker in workers:
                processes.append(self._start(worker))
            outputs = [(Tail(process.stdout), Tail(process.stderr)) for process in processes]
            culprit = _wait(processes, begun + order.limit, tick, peaks)
            seconds = time.monotonic() - begun
            code = None if culprit is None else processes[culprit].returncode
        finally:
            self._clean_up(processes)
        texts = [(stdout.text(), stderr.text()) for stdout, stderr in outputs]
        trial = Trial(
            candidate=order.candidate,
            outcome=FINISHED,
            seconds=time.monotonic() - begun,
            score=len(workers) / seconds,
            is_fresh=order.is_fresh,
            memory=sum(peaks),
        )
        if culprit is None:
            return self._scored(trial, texts) if self._metric else trial
        if code is not None:
            return _mishap(trial, FAILED, describe_end(culprit, code), texts[culprit][1])
        cause = ", far behind the best" if order.late == BEHIND else ""
        return _mishap(trial, order.late, f"it was stopped after {seconds:.1f} s{cause}", texts[culprit][1])

    def _start(self, worker: Worker) -> subprocess.Popen[bytes]:
        with open_input() as stdin:
            try:
                return subprocess.Popen(
                    worker.argv,
                    executable=worker.path,
                    env={name: value for name, value in worker.env.items() if name},
                    stdin=stdin,
                    stdout=subprocess.PIPE if self._metric else subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is for us alone.
                    preexec_fn=lambda: die_with_parent(signal.SIGKILL),
                )
            except OSError as error:
                raise exec_failure(worker.argv[0], error.errno or 0) from None

    def _clean_up(self, processes: Sequence[subprocess.Popen[bytes]]) -> None:
        """A second Ctrl-C must not cut this short."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
        try:
            for _ in range(5):
                left = [each.pid for each in descendants_of([os.getpid()])]
                stop_trees(left, _GRACE)
                for process in processes:
                    process.poll()
                for pid in left:
                    try:
                        os.waitpid(pid, os.WNOHANG)
                    except ChildProcessError:
                        pass
                if not left:
                    break
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _scored(self, trial: Trial, outputs: Sequence[tuple[str, str]]) -> Trial:
        """Raises MetricError, since a plan that is left out for its number may be the best."""
        assert self._metric
        numbers, option = [], f"--metric {self._metric.pattern!r:.80}"
        for stdout, stderr in outputs:
            reading = last_reading(self._metric, stdout) or last_reading(self._metric, stderr)
            if reading is None:
                return _mishap(trial, FAILED, f"{option} matches no number in its output", stdout or stderr)
            if not 0 < reading.value < math.inf:
                return _mishap(trial, FAILED, f"{option} gives {reading.value:g}, not above 0", stderr)
            self._first_reading = self._first_reading or reading
            refuse_other_unit(self._first_reading, reading)
            numbers.append(reading.value)
        return trial._replace(score=max(numbers) if self._goal.minimizes else sum(numbers))


def _wait(
    processes: Sequence[subprocess.Popen[bytes]], deadline: float, tick: Callable[[], None], peaks: list[int]
) -> int | None:
    """The rank of one that has failed or is late, if any. `peaks` gets the memory of each that ends."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        while True:
            for process in (each for each in processes if each.returncode is None):
                pid, status, usage = os.wait4(process.pid, os.WNOHANG)
                if pid:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    peaks.append(usage.ru_maxrss * 1024)
            codes = [process.returncode for process in processes]
            if failed := [rank for rank, code in enumerate(codes) if code]:
                return failed[0]
            if None not in codes:
                return None
            if (left := deadline - time.monotonic()) <= 0:
                return codes.index(None)
            if not signal.sigtimedwait([signal.SIGCHLD], min(left, _TICK)):
                tick()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _mishap(trial: Trial, outcome: str, problem: str, output: str) -> Trial:
    lines = [line[:300] for line in output.split("\n") if line.strip()]
    return trial._replace(outcome=outcome, problem=problem, stderr="\n".join(lines[-_STDERR_LINES:]))
