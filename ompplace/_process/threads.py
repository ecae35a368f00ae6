"""Moves the threads of a live process, which may start and end more of them meanwhile."""

import os
from collections.abc import Mapping

from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._process.binding import set_mask
from ompplace._record import Record
from ompplace._text import brief

_MOST_PASSES = 20
ENDED = "it has ended"


class Moved(Record):
    thread: int
    before: CpuSet
    after: CpuSet
    error: str | None = None


def move_threads_of(
    pid: int, moves: list[Moved], known: set[int], heirs: Mapping[CpuSet, CpuSet]
) -> list[Moved]:
    """A thread that is not `known` is new, and follows the old mask that it was born with into `heirs`."""
    done, seen = [], set(known)
    for _ in range(_MOST_PASSES):
        done += [each._replace(error=_try_move(pid, each)) for each in moves]
        born = [thread for thread in procfs.thread_ids(pid) if thread not in seen]
        seen.update(born)
        masks = {thread: _mask_of(thread) for thread in born}
        moves = [Moved(thread=t, before=m, after=heirs[m]) for t, m in masks.items() if heirs.get(m, m) != m]
        if not moves:
            break
    return done


def _mask_of(thread: int) -> CpuSet:
    try:
        return CpuSet(os.sched_getaffinity(thread))
    except OSError:
        return CpuSet()


def _try_move(pid: int, move: Moved) -> str | None:
    try:
        if not procfs.stat(f"{pid}/task/{move.thread}"):  # Its number may be another's by now.
            return ENDED
        os.sched_setaffinity(move.thread, move.after)
        dropped = move.after - os.sched_getaffinity(move.thread)
    except ProcessLookupError:
        return ENDED
    except OSError as error:
        return error.strerror
    return f"its cpuset lacks CPU {brief(dropped)}" if dropped else None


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
