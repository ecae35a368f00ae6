"""Cores held against other ompplace jobs on this host."""

from __future__ import annotations

import os
import time
from _thread import get_ident

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import Options, parse_options
from ompplace._plan import Plan
from ompplace._planning.cores import choose_cores
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._process import locks, procfs
from ompplace._text import brief, counted
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

    from ompplace._locks import Lock

_POLL_SECONDS = 0.1
_LONGEST_HOLD_SECONDS = 5  # After that its holder must be stopped, and cannot hold everyone up.
_MOST_NAMED = 8


class Claim:
    """What `claim` returns. It holds `cpus` until `release()`, or the end of a `with` block or this process.

    >>> held = claim(1, wait=True)
    >>> held.release()
    """

    def __init__(self, cpus: CpuSet, whole_cores: CpuSet, lock: Lock) -> None:
        self.cpus, self._cores, self._lock = cpus, whole_cores, lock

    def release(self) -> None:
        """Give the cores up. A second call does nothing."""
        self._lock.release()

    def _take_again(self) -> None:
        """After `release`, unless another job has taken some of its cores since."""
        around = set(procfs.ancestors())
        if not any(cpus & self._cores for pid, cpus in locks.claims().items() if pid not in around):
            self._lock = locks.lock_claim(self._cores) or self._lock

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Claim of CPUs {self.cpus}{'' if self._lock.is_held else ', released'}>"


class ClaimMutex:
    """While it is entered, no other process or thread chooses cores for a claim. It may be nested."""

    _holder: tuple[int, int] | None = None

    def __enter__(self) -> None:
        self._lock, own = None, (os.getpid(), get_ident())
        deadline = time.monotonic() + _LONGEST_HOLD_SECONDS
        while ClaimMutex._holder != own and time.monotonic() < deadline:
            if lock := locks.lock_claim_mutex():
                self._lock, ClaimMutex._holder = lock, own
            else:
                time.sleep(0.002)

    def __exit__(self, *exception: object) -> None:
        if self._lock:
            ClaimMutex._holder = None
            self._lock.release()


def claim(cores: int, *, wait: bool = False, cpus: str | Iterable[int] | None = None) -> Claim:
    """Take whole cores that no other ompplace job on this host has claimed. It moves no thread.

    Args:
        cores: How many.
        wait: Wait until that many are free, in place of failing.
        cpus: Where to take them from, such as "0-15". By default all that this process may use.

    Returns:
        A Claim, which holds them until it is released.

    Raises:
        PlanError: There are not that many, or without `wait`, not that many are free.

    >>> with claim(1, wait=True) as held:
    ...     held.cpus <= Topology.read().allowed
    True
    """
    options = parse_options({"claim": cores, "cpus": cpus, "wait": wait})
    topology = Topology.read()
    return _Request(topology, usable_cpus(topology, options), options.claim or 1).acquire(options.wait)


def plan_claim(
    topology: Topology, options: Options, hold: bool, report: Callable[[str], None] | None
) -> tuple[Plan, Claim | None]:
    """Plan on `options.claim` free cores. Without `hold`, or on a stored machine, it is only a preview."""
    count, pool = options.claim or 1, usable_cpus(topology, options)
    if options.near:
        pool = CpuSet().union(*(p.share for p in make_plan(topology, options._replace(rank=None))))
    if not topology.is_this_machine:
        _check_size(topology, pool, count)
        return make_plan(topology, options, claimed=choose_cores(topology, pool, count)), None
    request = _Request(topology, pool, count)
    if not hold:
        chosen = request.choose()
        if not chosen:
            raise PlanError(f"{request.shortage()}; claim fewer")
        return make_plan(topology, options, claimed=chosen), None
    # What is impossible on any cores should fail now, and not after a wait.
    make_plan(topology, options, claimed=choose_cores(topology, request.pool, count))
    held = request.acquire(options.wait, report)
    try:
        return make_plan(topology, options, claimed=held.cpus), held
    except BaseException:
        held.release()
        raise


def _check_size(topology: Topology, pool: CpuSet, count: int) -> None:
    cores = len(topology._cores_in(pool))
    if count > cores:
        raise PlanError(
            f"--claim {count}: this process may use only {counted(cores, 'core')} "
            f"(CPUs {brief(pool)}); claim {cores} or fewer"
        )


def _is_stopped(pid: int) -> bool:
    return procfs.status(pid, "State")[0].startswith(("T", "t"))


def _nearest_claimant(pid: int, claims: Mapping[int, CpuSet]) -> int | None:
    return next((each for each in (pid, *procfs.ancestors(pid)) if each in claims), None)


class _Request:
    """For `count` cores of `pool`. It may take those of the claims that are `around` it."""

    def __init__(self, topology: Topology, pool: CpuSet, count: int) -> None:
        if not topology.can_pin or not locks.can_lock():
            raise PlanError(
                "--claim needs Linux's sysfs and a file to lock, which this system lacks; use -n and --rank"
            )
        self.topology, self.pool, self.count = topology, pool, count
        self.around: list[int] = []
        claims = locks.claims() if protocol.role_in(os.environ) else {}
        # A worker's own job never gives its cores up, so a claim that needs them divides that job's.
        for pid in [each for each in procfs.ancestors() if each in claims][::-1]:
            if len(topology._cores_in(self.pool - claims[pid])) < count and self.pool & claims[pid]:
                self.pool &= claims[pid]
                self.around.append(pid)
        _check_size(topology, self.pool, count)

    def _whole(self, cpus: CpuSet) -> CpuSet:
        return CpuSet().union(*(core for core in self.topology.cores if not core.isdisjoint(cpus)))

    def _rivals(self) -> dict[int, CpuSet]:
        return {
            pid: cpus for pid, cpus in locks.claims().items() if pid not in self.around and cpus & self.pool
        }

    def choose(self) -> CpuSet | None:
        """It spares the cores that teams are pinned to, as far as it can."""
        free = self.pool.difference(*self._rivals().values())
        if len(self.topology._cores_in(free)) < self.count:
            return None
        unpinned = free - self._whole(locks.pinned())
        first = min(self.count, len(self.topology._cores_in(unpinned)))
        rest = choose_cores(self.topology, free - unpinned, self.count - first)
        return choose_cores(self.topology, unpinned, first) | rest

    def acquire(self, wait: bool, report: Callable[[str], None] | None = None) -> Claim:
        ahead = self._waiting(locks.waits())
        ticket = None
        try:
            while True:
                ahead = self._waiting({each: pool for each, pool in locks.waits().items() if each in ahead})
                # One that is stopped keeps its place, and holds nobody up meanwhile.
                awake = [pid for pid in map(locks.pid_of, ahead) if not _is_stopped(pid)]
                if not awake and (held := self._attempt()):
                    return held
                cause = self.shortage()
                if awake and self.choose():
                    first = locks.describe_holder(awake[0])
                    cause = f"--claim {self.count}: {first} waits for cores, and came first"
                if not wait:
                    raise PlanError(f"{cause}; {'' if awake else 'claim fewer, or '}add --wait")
                ticket = ticket or locks.lock_wait(self.pool)
                if report:
                    report(f"{cause}; waiting")
                    report = None
                time.sleep(_POLL_SECONDS)
        finally:
            if ticket:
                ticket.release()

    def _waiting(self, waits: Mapping[int, CpuSet]) -> list[int]:
        """Those that want the same cores. A holder waits behind none of those who wait for its end."""
        claims = locks.claims() if waits else {}
        own = _nearest_claimant(os.getpid(), claims) if waits else None
        return [
            ticket
            for ticket, pool in waits.items()
            if pool & self.pool and _nearest_claimant(locks.pid_of(ticket), claims) == own
        ]

    def _attempt(self) -> Claim | None:
        with ClaimMutex():
            while chosen := self.choose():
                lock = locks.lock_claim(self._whole(chosen))
                if lock is None:
                    raise PlanError(f"--claim {self.count}: the system refuses the lock; use -n and --rank")
                # The mutex can time out. This check is what keeps claims apart.
                if not any(cpus & chosen for pid, cpus in self._rivals().items() if pid != os.getpid()):
                    return Claim(chosen, self._whole(chosen), lock)
                lock.release()
            return None

    def shortage(self) -> str:
        rivals = self._rivals()
        parts = [f"{locks.describe_holder(pid)} holds CPUs {brief(cpus)}" for pid, cpus in rivals.items()]
        if parts[_MOST_NAMED:]:
            parts[_MOST_NAMED:] = [f"and {len(parts) - _MOST_NAMED} more"]
        free = self.topology._cores_in(self.pool.difference(*rivals.values()))
        return f"--claim {self.count}: only {counted(len(free), 'core')} free: {', '.join(parts)}"
