"""Locks on cores, which all jobs on this host can see.

A core's lock is an flock on its own sysfs folder. The kernel drops it when the holder dies, and there is no
lock file that anyone could plant, replace or leave behind.
"""

from __future__ import annotations

import os
import threading

from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._text import printable
from ompplace._topology import Topology

_CPU_FOLDER = "/sys/devices/system/cpu"
# In a core's folder, what is locked by a claim, by a claim inside that one, and so on.
_LEVELS = ("", "/topology", "/topology/core_id")
DEEPEST = len(_LEVELS) - 1

_open: set[Lock] = set()
_no_fork = threading.RLock()  # held from opening a descriptor until it is in `_open`, and around a fork


class Lock:
    def __init__(self, path: str) -> None:
        """Raises BlockingIOError if someone else has it."""
        import fcntl

        with _no_fork:
            self._descriptor = os.open(path, os.O_RDONLY)
            _open.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        import fcntl

        with _no_fork:
            if self in _open:
                _open.remove(self)
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # for any copy in a child that has yet to exec
                os.close(self._descriptor)

    @property
    def is_held(self) -> bool:
        return self in _open


def _close_in_child() -> None:
    """A forked child's copies would keep a lock alive after its holder."""
    while _open:
        os.close(_open.pop()._descriptor)
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child
    )


def _try_lock(path: str) -> Lock | None:
    try:
        return Lock(path)
    except BlockingIOError:
        return None


def _path(core: CpuSet, level: int) -> str:
    return f"{_CPU_FOLDER}/cpu{core._lowest()}{_LEVELS[level]}"


def lock_core(core: CpuSet, level: int) -> Lock | None:
    """None if someone else has it."""
    return _try_lock(_path(core, level))


def lock_turn() -> Lock | None:
    """The same for the lock that jobs hold while they choose their cores."""
    return _try_lock(_CPU_FOLDER)


def holders(topology: Topology, level: int = 0) -> dict[int, CpuSet]:
    """The claimed CPUs by process id, as the kernel lists them. Nothing is locked to find out."""
    found: dict[int, CpuSet] = {}
    try:
        by_file = procfs.flock_holders()
        for core in topology.cores if by_file else ():
            status = os.stat(_path(core, level))
            pid = by_file.get((status.st_dev, status.st_ino))
            if pid is not None:
                found[pid] = found.get(pid, CpuSet()) | core
    except OSError:
        return {}
    return found


def describe_holder(pid: int) -> str:
    import pwd

    user = procfs.user(pid)
    if user is None:
        return f"process {pid}"
    try:
        owner = pwd.getpwuid(user).pw_name
    except KeyError:
        owner = str(user)
    return printable(f"process {pid} ({procfs.name(pid)}, user {owner})")
