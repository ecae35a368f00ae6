"""Finds what this user is running that is busy."""

from __future__ import annotations

import os
import time

from ompplace._check.origins import origin_of
from ompplace._check.sample import Sample, with_descendants
from ompplace._process import procfs

_SECONDS = 0.2
_BUSY = 0.15  # of a CPU. In a long queue it gets less, but is seen waiting both times.


def busy_commands(sample: Sample) -> list[int]:
    """The roots of the trees to look at."""
    before, spent = sample.table, time.process_time()
    time.sleep(_SECONDS)
    own_load = (time.process_time() - spent) / _SECONDS  # of our other threads, since checking is not work
    sample.table = table = procfs.process_table()
    roots: dict[int, None] = {}
    for pid in sorted(table.keys() & before.keys()):
        load = (table[pid].cpu_seconds - before[pid].cpu_seconds) / _SECONDS
        if pid == os.getpid():
            is_busy = own_load >= _BUSY
        else:
            is_busy = load >= _BUSY or (table[pid].is_runnable and before[pid].is_runnable)
        if is_busy and procfs.user(pid) == os.geteuid():
            process = sample.relative(pid)
            if process and process.executable:  # A kernel thread has none.
                roots[origin_of(process, sample).pid] = None
    below = {pid for root in roots for pid in with_descendants([root], table)[1:]}
    return [pid for pid in roots if pid not in below]
