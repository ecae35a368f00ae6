"""The cores that jobs on this host have pinned, have claimed, or wait for."""

import os

from ompplace import _locks
from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._locks import CLAIMS, PID_BITS, PINS, TAG_BITS, WAITS, Lock
from ompplace._process import procfs
from ompplace._text import printable

UNSEEN = 0  # in place of the id of a process in another PID namespace
_CLAIM_MUTEX = 0


def can_lock() -> bool:
    space = os.environ.get(protocol.LOCK_SPACE, "")
    return _locks.prepare(int(space[-9:]) if space.isdecimal() else 0)


def _by_holder(kind: int) -> dict[int, CpuSet]:
    found: dict[int, CpuSet] = {}
    for holder, cpus in _locks.locked(kind) if can_lock() else ():
        found[holder] = found.get(holder, CpuSet()) | CpuSet(cpus)
    return found


def pinned() -> CpuSet:
    return CpuSet().union(*_by_holder(PINS).values())


def claims() -> dict[int, CpuSet]:
    """By process id."""
    found: dict[int, CpuSet] = {}
    for holder, cpus in _by_holder(CLAIMS).items():
        pid = pid_of(holder) if holder == _locks.holder_of(pid_of(holder)) else UNSEEN
        found[pid] = found.get(pid, CpuSet()) | cpus
    return found


def waits() -> dict[int, CpuSet]:
    """The pool of each claim that waits, by a ticket that has its process's id."""
    return _by_holder(WAITS)


def pid_of(ticket: int) -> int:
    return ticket % (1 << PID_BITS)


def lock_claim(cpus: CpuSet) -> Lock | None:
    """It does not look for other claims."""
    return _locks.lock_cpus(CLAIMS, _locks.holder_of(os.getpid()), cpus)


def lock_wait(pool: CpuSet) -> Lock | None:
    """Each wait has a ticket of its own, so that nobody takes a process's next one for its last."""
    tag = int.from_bytes(os.urandom(TAG_BITS // 8), "big")
    return _locks.lock_cpus(WAITS, tag << PID_BITS | os.getpid(), pool)


def lock_claim_mutex() -> Lock | None:
    """The lock that claims hold while they choose their cores."""
    return _locks.lock_number(_CLAIM_MUTEX)


def describe_holder(pid: int) -> str:
    if pid == UNSEEN:
        return "a process that cannot be seen from here"
    from ompplace._process.owners import user_name

    user = user_name(pid)
    return printable(f"process {pid} ({procfs.name(pid)}, user {user})" if user else f"process {pid}")
