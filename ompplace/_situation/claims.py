"""Cores held against other ompplace jobs on this host."""

from __future__ import annotations

import os
import time

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import parse_options
from ompplace._planning.claims import check_size, choose_cores
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._process import procfs
from ompplace._process.locks import DEEPEST, Lock, describe_holder, holders, lock_core, lock_turn
from ompplace._text import brief, counted
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ompplace._options import Options
    from ompplace._plan import Plan


class Claim:
    """Holds `cpus` until `release()`, the end of a `with` block, or the end of this process."""

    def __init__(self, cpus: CpuSet, locks: list[Lock]) -> None:
        self.cpus = cpus
        self._locks = locks

    def release(self) -> None:
        for lock in self._locks:
            lock.release()

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return (
            f"<Claim of CPUs {self.cpus}{'' if any(lock.is_held for lock in self._locks) else ', released'}>"
        )


def claim(cores: int, *, wait: bool = False, cpus: str | Iterable[int] | None = None) -> Claim:
    """Take whole cores that no other ompplace job holds, from `cpus` or from all that are allowed."""
    options = parse_options({"claim": cores, "cpus": cpus, "wait": wait})
    topology = Topology.read()
    return _acquire(topology, usable_cpus(topology, options), options.claim or 1, options.wait)


def _level_and_pool(topology: Topology, pool: CpuSet, count: int) -> tuple[int, CpuSet]:
    """A worker's own job never gives its cores up, so a claim that needs them divides that job's."""
    if not topology.is_this_machine or not protocol.role_in(os.environ):
        return 0, pool
    above = procfs.ancestors()
    for level in range(DEEPEST + 1):
        ours = pool & CpuSet().union(
            *(cpus for pid, cpus in holders(topology, level).items() if pid in above)
        )
        if not ours or len(topology._cores_in(pool - ours)) >= count:
            return level, pool
        pool = ours
    raise PlanError(f"--claim {count}: this job is inside {DEEPEST + 1} claims already; drop the option")


def _acquire(
    topology: Topology, pool: CpuSet, count: int, wait: bool, report: Callable[[str], None] | None = None
) -> Claim:
    level, pool = _level_and_pool(topology, pool, count)
    cores = check_size(topology, pool, count)
    if not topology.can_pin:
        raise PlanError("--claim needs Linux's sysfs, which this system lacks; use -n and --rank")
    while True:
        try:
            result = _attempt(topology, cores, pool, count, level)
        except OSError as error:
            way_out = "raise `ulimit -n`" if error.errno == 24 else "use -n and --rank"
            raise PlanError(f"--claim cannot lock {error.filename}: {error.strerror}; {way_out}") from None
        if isinstance(result, Claim):
            return result
        if not wait:
            raise PlanError(f"{_shortage(topology, pool, result, count, level)}; claim fewer, or add --wait")
        if report:
            report(f"{_shortage(topology, pool, result, count, level)}; waiting")
            report = None
        time.sleep(0.2)


def _attempt(topology: Topology, cores: list[CpuSet], pool: CpuSet, count: int, level: int) -> Claim | CpuSet:
    """A claim, or else the free CPUs, which are too few."""
    # Taking turns keeps racing jobs from each seeing the other's probes. It is only a courtesy:
    # the cores' own locks keep claims apart, so a stopped process cannot hold everyone up.
    deadline = time.monotonic() + 5
    while (turn := lock_turn()) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    locks: list[Lock] = []
    try:
        while True:
            free = []
            for core in cores:
                probe = lock_core(core, level)
                if probe is not None:
                    probe.release()
                    free.append(core & pool)
            if len(free) < count:
                return CpuSet().union(*free)
            chosen = choose_cores(topology, CpuSet().union(*free), count)
            for core in cores:
                if not core.isdisjoint(chosen) and (lock := lock_core(core, level)) is not None:
                    locks.append(lock)
            if len(locks) == count:
                held, locks = Claim(chosen, locks), []
                return held
            while locks:
                locks.pop().release()
    finally:
        for lock in locks if turn is None else [*locks, turn]:
            lock.release()


def _shortage(topology: Topology, pool: CpuSet, free: CpuSet, count: int, level: int) -> str:
    held = {pid: cpus for pid, cpus in holders(topology, level).items() if not cpus.isdisjoint(pool)}
    parts = [f"{describe_holder(pid)} holds CPUs {brief(cpus)}" for pid, cpus in held.items()]
    unseen = (pool - free).difference(*held.values())
    parts += [f"a process that cannot be seen from here holds CPUs {brief(unseen)}"] if unseen else []
    cores = len(topology._cores_in(free))
    more = f", and {len(parts) - 8} more" if len(parts) > 8 else ""
    return f"--claim {count}: only {counted(cores, 'core')} free: {', '.join(parts[:8])}{more}"


def plan_claim(
    topology: Topology, options: Options, hold: bool, report: Callable[[str], None] | None
) -> tuple[Plan, Claim | None]:
    """Plan on `options.claim` free cores. Without `hold`, or on a stored machine, it is only a preview."""
    count, pool = options.claim or 1, usable_cpus(topology, options)
    if options.near:
        pool = CpuSet().union(*(p.share for p in make_plan(topology, options._replace(rank=None))))
    level, inner = _level_and_pool(topology, pool, count)
    cores = check_size(topology, inner, count)
    if not hold or not topology.is_this_machine:
        free = inner.difference(*holders(topology, level).values()) if topology.is_this_machine else pool
        if sum(not core.isdisjoint(free) for core in cores) < count:
            raise PlanError(f"{_shortage(topology, inner, free, count, level)}; claim fewer")
        return make_plan(topology, options, claimed=choose_cores(topology, free, count)), None
    # What is impossible on any cores should fail now, and not after a wait.
    make_plan(topology, options, claimed=choose_cores(topology, inner, count))
    held = _acquire(topology, pool, count, options.wait, report)
    try:
        return make_plan(topology, options, claimed=held.cpus), held
    except BaseException:
        held.release()
        raise
