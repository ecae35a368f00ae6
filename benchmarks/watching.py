"""How soon a team gives way and comes back, and what the watcher costs."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import Settings, build, duration, report, skipped
from benchmarks.recipes import busy_process
from ompplace import OMPProcessManager, _protocol

MANY_THREADS = 248


@contextmanager
def _running(*command: object) -> Iterator[list[Path]]:
    """Gives the folders of its threads."""
    words = [sys.executable, "-m", "ompplace", "run", "--", *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(1.5)
            yield list(Path(f"/proc/{process.pid}/task").iterdir())
        finally:
            process.kill()


def _watchers_load(threads: list[Path]) -> float:
    watcher = next(each for each in threads if (each / "comm").read_text().strip() in _protocol.WATCHER_NAMES)
    before, begun = int((watcher / "schedstat").read_text().split()[0]), time.perf_counter_ns()
    time.sleep(5)
    return (int((watcher / "schedstat").read_text().split()[0]) - before) / (time.perf_counter_ns() - begun)


def _seconds_until(condition: Callable[[], bool]) -> float:
    begun = time.perf_counter()
    while not condition() and time.perf_counter() - begun < 10:
        time.sleep(0.004)
    return time.perf_counter() - begun


def _reactions(program: Path) -> None:
    rng, ins, outs, flaps = random.Random(0), [], [], 0
    with _running(program, OMPProcessManager().plan[0].threads, "team") as threads:

        def is_pinned() -> bool:
            return any(len(os.sched_getaffinity(int(each.name))) == 1 for each in threads[1:])

        for _ in range(20):
            time.sleep(rng.uniform(0.2, 0.4))
            with busy_process():
                ins.append(_seconds_until(lambda: not is_pinned()))
                for _ in range(rng.randrange(10, 150)):
                    time.sleep(0.02)
                    flaps += is_pinned()
            outs.append(_seconds_until(is_pinned))
    for title, times, limit in (("gives way to a busy process", ins, 0.1), ("comes back", outs, 1)):
        figures = f"median {duration(statistics.median(times))}, longest {duration(max(times))}"
        report(title, figures, max(times), at_most=limit)
    report("times seen pinned meanwhile", str(flaps), flaps, at_most=0)


def run(settings: Settings) -> None:
    if not (program := build(settings, "watched.c", "-fopenmp")):
        return skipped("the watcher", "gcc with OpenMP")
    _reactions(program)
    # The watcher reads each thread's figures as often as it would if all were at work on CPUs of their own.
    with _running(program, MANY_THREADS, "alone") as threads:
        load = 100 * _watchers_load(threads)
    figures = f"{load:.2g}% of a CPU, {load / MANY_THREADS:.2g}% of the team's"
    report(f"watching {MANY_THREADS} threads", figures, load / MANY_THREADS, at_most=0.1)
    for size in (MANY_THREADS, 2):
        with _running(program, size, "idle") as threads:
            report(
                f"{size} threads, while the program is idle", f"{100 * _watchers_load(threads):.2g}% of a CPU"
            )
