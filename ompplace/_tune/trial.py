"""Runs the command once under one plan, and leaves nothing of it behind."""

from __future__ import annotations

import math
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO

from ompplace._errors import Error
from ompplace._launch.command import Worker, describe_end, exec_failure
from ompplace._linux import die_with_parent
from ompplace._process.binding import Bound
from ompplace._process.descendants import descendants_of, stop_trees
from ompplace._tune.front import ENDINGS
from ompplace._tune.values import BEHIND, FAILED, FINISHED, Goal, Order, Trial

_TICK = 0.5  # seconds between reports of progress
_GRACE = 1.0
_OUTPUT_BYTES = 1 << 20  # The metric is looked for in this much of the end of each output.
_STDERR_LINES = 5
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|[-+]?\.\d+")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Runner:
    """Its process must adopt orphans and have no other children, so that it finds whatever a trial leaves."""

    def __init__(self, goal: Goal, metric: re.Pattern[str] | None, warn: Callable[[str], None]) -> None:
        self._goal, self._metric, self._warn = goal, metric, warn

    def run(self, order: Order, workers: Sequence[Worker], begun: float, tick: Callable[[], None]) -> Trial:
        """`begun` is from before the workers were planned, since `run` takes that time too."""
        with ExitStack() as stack:
            outputs = [[stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)] for _ in workers]
            processes: list[subprocess.Popen[bytes]] = []
            try:
                for worker, (stdout, stderr) in zip(workers, outputs, strict=True):
                    processes.append(self._start(worker, stdout if self._metric else None, stderr))
                culprit = _wait(processes, begun + order.limit, tick)
                seconds = time.monotonic() - begun
                code = None if culprit is None else processes[culprit].returncode
            finally:
                self._clean_up(processes)
            trial = Trial(
                candidate=order.candidate,
                outcome=FINISHED,
                seconds=time.monotonic() - begun,
                score=len(workers) / seconds,
                is_fresh=order.is_fresh,
                memory=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024,
            )
            if culprit is None:
                return self._scored(trial, outputs) if self._metric else trial
            if code is not None:
                return _mishap(trial, FAILED, describe_end(culprit, code), outputs[culprit][1])
            problem = f"it was stopped after {seconds:.1f} s" + (
                ", far behind the best" * (order.late == BEHIND)
            )
            return _mishap(trial, order.late, problem, outputs[culprit][1])

    def _start(self, worker: Worker, stdout: IO[bytes] | None, stderr: IO[bytes]) -> subprocess.Popen[bytes]:
        try:
            with Bound(worker.placement, self._warn):
                return subprocess.Popen(
                    worker.argv,
                    executable=worker.path,
                    env={name: value for name, value in worker.env.items() if name},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout or subprocess.DEVNULL,
                    stderr=stderr,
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

    def _scored(self, trial: Trial, outputs: Sequence[Sequence[IO[bytes]]]) -> Trial:
        assert self._metric
        numbers = []
        for stdout, stderr in outputs:
            found = (last_number(self._metric, _end_of(file)) for file in (stdout, stderr))
            number = next((each for each in found if each is not None), None)
            if number is None or not 0 < number < math.inf:
                what = (
                    "matches no number in its output" if number is None else f"gives {number:g}, not above 0"
                )
                shown = stdout if number is None and stdout.tell() else stderr
                return _mishap(trial, FAILED, f"--metric {self._metric.pattern!r:.80} {what}", shown)
            numbers.append(number)
        return trial._replace(score=max(numbers) if self._goal.minimizes else sum(numbers))


def compile_metric(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError) as error:
        raise Error(f"--metric {pattern!r:.80}: {error}; write it as in 'tokens/s: ([0-9.]+)'") from None


def last_number(metric: re.Pattern[str], text: str) -> float | None:
    """From the pattern's first group that has one, or else the last in its whole match."""
    for match in reversed([*metric.finditer(text)]):
        spans = [match.span(group) for group in range(1, metric.groups + 1)] or [match.span()]
        for start, end in (span for span in spans if span[0] >= 0):
            # A group such as [0-9.]+ cuts 1,234.5 and 1.2e3 short, so the number is read to its real end.
            numbers = [each for each in _NUMBER.finditer(text, start, end + 40) if each.start() < end]
            if numbers:
                return float(numbers[-1].group().replace(",", ""))
    return None


def _wait(
    processes: Sequence[subprocess.Popen[bytes]], deadline: float, tick: Callable[[], None]
) -> int | None:
    """The rank of one that has failed or is late, if any. It sleeps, so as not to disturb them."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        while True:
            codes = [process.poll() for process in processes]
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


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
    return _COLOUR.sub("", "\n".join(file.read().decode(errors="replace").splitlines()))


def _mishap(trial: Trial, outcome: str, problem: str, output: IO[bytes]) -> Trial:
    lines = [line[:300] for line in _end_of(output).split("\n") if line.strip()]
    return trial._replace(outcome=outcome, problem=problem, stderr="\n".join(lines[-_STDERR_LINES:]))
