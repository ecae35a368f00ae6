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
from ompplace import _protocol

TEAM_SIZES = (8, 64, 240)


@contextmanager
def _running(*words: object) -> Iterator[list[Path]]:
    """Gives the folders of its threads."""
    with subprocess.Popen(
        [sys.executable, "-m", "ompplace", "run", *map(str, words)], stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(1.5)
            yield list(Path(f"/proc/{process.pid}/task").iterdir())
        finally:
            process.kill()


def _watchers_use(threads: list[Path]) -> tuple[float, float, float]:
    """The part of a CPU that it takes, and how many looks it has and files it reads in a second."""
    watcher = next(each for each in threads if (each / "comm").read_text().strip() in _protocol.WATCHER_NAMES)

    def counters() -> list[float]:
        ran = int((watcher / "schedstat").read_text().split()[0]) / 1e9
        looks = (watcher / "status").read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0]
        reads = (watcher / "io").read_text().partition("syscr:")[2].split()[0]
        return [ran, int(looks), int(reads), time.perf_counter()]

    before = counters()
    time.sleep(10)
    ran, looks, reads, seconds = (now - then for now, then in zip(counters(), before, strict=True))
    return ran / seconds, looks / seconds, reads / seconds


def _cost(program: Path, size: int) -> None:
    """A team that has too few CPUs is left idle, under a plan that keeps its watcher."""
    is_at_work = size <= len(os.sched_getaffinity(0))
    words = ["--", program, size, "work"] if is_at_work else ["--smt", "all", "--", program, size, "idle"]
    with _running(*words) as threads:
        load, looks, reads = _watchers_use(threads)
    figures = f"{100 * load:.2g}% of a CPU; a look: {duration(load / looks)}, {reads / looks:.0f} files"
    report(f"watching {size} {'busy' if is_at_work else 'idle'} threads", figures, 100 * load, at_most=0.3)


def _seconds_until(condition: Callable[[], bool]) -> float:
    begun = time.perf_counter()
    while not condition() and time.perf_counter() - begun < 10:
        time.sleep(0.004)
    return time.perf_counter() - begun


def _reactions(program: Path) -> None:
    rng, ins, outs, flaps = random.Random(0), [], [], 0
    with _running("--", program, len(os.sched_getaffinity(0)), "work") as threads:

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
    if settings.only in "reactions":
        _reactions(program)
    for size in sorted({*TEAM_SIZES, min(len(os.sched_getaffinity(0)), *TEAM_SIZES)}):
        if settings.only in f"cost of {size}":
            _cost(program, size)
