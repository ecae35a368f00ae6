"""Moves all the threads of this process."""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._process.binding import set_mask

_MOST_PASSES = 20


class MovedThreads:
    """Moves every thread of this process, and remembers where each was."""

    def __init__(self) -> None:
        self._masks_before: dict[int, set[int]] = {}
        self._main_before: set[int] = set()

    @property
    def is_moved(self) -> bool:
        return bool(self._masks_before)

    def move(self, cpus: CpuSet) -> None:
        """A thread that is born meanwhile has the old mask only if its creator had yet to be moved."""
        if not self.is_moved:
            self._main_before = os.sched_getaffinity(os.getpid())
        for number in range(_MOST_PASSES):
            is_done = True
            for thread in procfs.thread_ids("self"):
                try:
                    mask = os.sched_getaffinity(thread)
                    if number == 0 or CpuSet(mask) != cpus:
                        is_done = False
                        self._masks_before.setdefault(thread, mask)
                        set_mask(cpus, thread)
                except ProcessLookupError:
                    pass
            if is_done:
                break

    def restore(self) -> None:
        """A thread that was born since gets the main thread's old mask."""
        masks, self._masks_before = self._masks_before, {}
        for thread in procfs.thread_ids("self") if masks else ():
            try:
                os.sched_setaffinity(thread, masks.get(thread, self._main_before))
            except ProcessLookupError:
                pass
