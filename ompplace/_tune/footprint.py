"""What the command's whole tree takes, and how much memory there is for copies of it."""

import os
import time
from collections import Counter
from contextlib import suppress

import psutil

from ompplace._machine.cgroup import read_free_memory
from ompplace._process.descendants import descendants_of
from ompplace._tree import Folder

_USABLE_MEMORY = 0.8
_BUSY = 0.15  # of a CPU


def usable_memory() -> float:
    return float(_USABLE_MEMORY * min(psutil.virtual_memory().available, read_free_memory(Folder("/"))))


class Footprint:
    """Of this process's descendants. `memory` is their peak together, with shared pages counted for each."""

    def __init__(self) -> None:
        self.memory = 0
        self._worked: dict[int, float] = {}
        self._looked = time.monotonic()
        self._busy_counts: Counter[int] = Counter()

    def look(self) -> None:
        now, own = time.monotonic(), os.getpid()
        facts = {}
        for process in descendants_of([own]):
            with suppress(psutil.Error):
                facts[process.pid] = process.ppid(), sum(process.cpu_times()[:2]), process.memory_info().rss
        self.memory = max(self.memory, sum(resident for _, _, resident in facts.values()))
        least = _BUSY * (now - self._looked)
        busy = [
            parent for pid, (parent, worked, _) in facts.items() if worked - self._worked.get(pid, 0) >= least
        ]
        self._busy_counts[sum(parent != own for parent in busy)] += 1
        self._worked, self._looked = {pid: worked for pid, (_, worked, _) in facts.items()}, now

    @property
    def pool(self) -> int:
        """The usual number of the command's children that were busy together, or 0 if it had no pool."""
        sizes = (size for size, looks in self._busy_counts.most_common() if size > 1 and looks > 1)
        return next(sizes, 0)
