"""Locks on cores, which all jobs on this host can see.

A core's lock is an flock on its own sysfs folder. The kernel drops it when the holder dies, and there is no
lock file that anyone could plant, replace or leave behind.
"""

from __future__ import annotations

import os

from ompplace._cpuset import CpuSet
from ompplace._process import procfs
from ompplace._text import printable
from ompplace._topology import Topology

_CPU_FOLDER = "/sys/devices/system/cpu"


def _try_lock(path: str) -> int | None:
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def _folder(core: CpuSet) -> str:
    return f"{_CPU_FOLDER}/cpu{core._lowest()}"


def lock_core(core: CpuSet) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if someone else has it."""
    return _try_lock(_folder(core))


def lock_turn() -> int | None:
    """The same for the lock that jobs hold while they choose their cores."""
    return _try_lock(_CPU_FOLDER)


def holders(topology: Topology) -> dict[int, CpuSet]:
    """The claimed CPUs by process id, as the kernel lists them. Nothing is locked to find out."""
    found: dict[int, CpuSet] = {}
    try:
        by_file = procfs.flock_holders()
        for core in topology.cores if by_file else ():
            status = os.stat(_folder(core))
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
