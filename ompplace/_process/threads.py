"""Moves all the threads of this process."""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._process.binding import set_mask


class MovedThreads:
    """Moves every thread of this process, and remembers where each was."""

    def __init__(self) -> None:
        self._masks_before: dict[int, set[int]] = {}

    def move(self, cpus: CpuSet) -> None:
        moved: set[int] = set()
        while threads := set(procfs.thread_ids("self")) - moved:  # until none was born meanwhile
            for thread in threads:
                try:
                    self._masks_before.setdefault(thread, os.sched_getaffinity(thread))
                    set_mask(cpus, thread)
                except ProcessLookupError:
                    pass
            moved |= threads

    def restore(self) -> None:
        """A thread that was born since gets the main thread's old mask."""
        masks, self._masks_before = self._masks_before, {}
        for thread in procfs.thread_ids("self") if masks else ():
            try:
                os.sched_setaffinity(thread, masks.get(thread, masks[os.getpid()]))
            except ProcessLookupError:
                pass
