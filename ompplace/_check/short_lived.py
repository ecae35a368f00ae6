"""Threads that start and end within a sample, as in a server with a team for each request."""

import statistics
import time

from ompplace._check.process import Process, Thread
from ompplace._check.reading import folder_of, threads_of
from ompplace._check.starters import read_starters
from ompplace._cpuset import CpuSet

_LEAST_LOAD = 0.35  # CPUs
_LOOKS, _PAUSE = 15, 0.005


def short_lived_threads(process: Process, load: float, online: CpuSet) -> list[Thread]:
    """Those of a typical moment. They share the `load` that no lasting thread explains."""
    unexplained = load - sum(thread.load for thread in process.threads)
    if not process.computes or unexplained < max(_LEAST_LOAD, load / 3):
        return []
    lasting, moments = {thread.tid for thread in process.threads}, []
    for _ in range(_LOOKS):
        threads = [
            each for each in threads_of(process.pid, online) if each.is_runnable and each.tid not in lasting
        ]
        read_starters(process, folder_of(process), threads)
        moments.append(threads)
        time.sleep(_PAUSE)
    demand = statistics.fmean(map(len, moments))
    known = [threads for threads in moments if threads and all(thread.kind for thread in threads)]
    typical = min(known or filter(None, moments), key=lambda threads: abs(len(threads) - demand), default=[])
    for number, thread in enumerate(typical):
        thread.name = process.name  # Its own may come from a title.
        thread.load = min(1.0, unexplained / len(typical))
        thread.waiting = max(0.0, min(1.0, demand / len(typical)) - thread.load)
        thread.cpu, thread.busy = list(thread.mask)[number % len(thread.mask)], True
    return typical
