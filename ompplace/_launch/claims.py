"""Cores held against other ompplace jobs on this host."""

from __future__ import annotations

import os
import time

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import parse_options
from ompplace._planning.claims import check_size, choose_cores
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._process.locks import describe_holder, holders, lock_core, lock_turn
from ompplace._text import brief, counted
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ompplace._options import Options
    from ompplace._plan import Plan

_held: set[Claim] = set()


class Claim:
    """Holds `cpus` until `release()`, the end of a `with` block, or the end of this process."""

    def __init__(self, cpus: CpuSet, locks: list[int]) -> None:
        self.cpus = cpus
        self._locks = locks
        _held.add(self)

    def release(self) -> None:
        _held.discard(self)
        while self._locks:
            os.close(self._locks.pop())

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Claim of CPUs {self.cpus}{'' if self._locks else ', released'}>"


def _forget_in_child() -> None:
    """A forked child's copies of the locks would keep a claim alive after its holder."""
    for held in list(_held):
        held.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def claim(cores: int, *, wait: bool = False, cpus: str | Iterable[int] | None = None) -> Claim:
    """Take whole cores that no other ompplace job holds, from `cpus` or from all that are allowed."""
    options = parse_options({"claim": cores, "cpus": cpus, "wait": wait})
    topology = Topology.read()
    return _acquire(topology, usable_cpus(topology, options), options.claim or 1, options.wait)


def _acquire(
    topology: Topology, pool: CpuSet, count: int, wait: bool, report: Callable[[str], None] | None = None
) -> Claim:
    cores = check_size(topology, pool, count)
    if not topology.can_pin:
        raise PlanError("--claim needs Linux's sysfs, which this system lacks; use -n and --rank")
    while True:
        try:
            result = _attempt(topology, cores, pool, count)
        except OSError as error:
            way_out = "raise `ulimit -n`" if error.errno == 24 else "use -n and --rank"
            raise PlanError(f"--claim cannot lock {error.filename}: {error.strerror}; {way_out}") from None
        if isinstance(result, Claim):
            return result
        if not wait:
            raise PlanError(f"{_shortage(topology, pool, result, count)}; claim fewer, or add --wait")
        if report:
            report(f"{_shortage(topology, pool, result, count)}; waiting")
            report = None
        time.sleep(0.2)


def _attempt(topology: Topology, cores: list[CpuSet], pool: CpuSet, count: int) -> Claim | CpuSet:
    """A claim, or else the free CPUs, which are too few."""
    # Taking turns keeps racing jobs from each seeing the other's probes. It is only a courtesy:
    # the cores' own locks keep claims apart, so a stopped process cannot hold everyone up.
    deadline = time.monotonic() + 5
    while (turn := lock_turn()) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    locks: list[int] = []
    try:
        while True:
            free = []
            for core in cores:
                probe = lock_core(core)
                if probe is not None:
                    os.close(probe)
                    free.append(core & pool)
            if len(free) < count:
                return CpuSet().union(*free)
            chosen = choose_cores(topology, CpuSet().union(*free), count)
            for core in cores:
                if not core.isdisjoint(chosen) and (lock := lock_core(core)) is not None:
                    locks.append(lock)
            if len(locks) == count:
                held, locks = Claim(chosen, locks), []
                return held
            while locks:
                os.close(locks.pop())
    finally:
        for lock in locks if turn is None else [*locks, turn]:
            os.close(lock)


def _shortage(topology: Topology, pool: CpuSet, free: CpuSet, count: int) -> str:
    held = {pid: cpus for pid, cpus in holders(topology).items() if not cpus.isdisjoint(pool)}
    parts = [f"{describe_holder(pid)} holds CPUs {brief(cpus)}" for pid, cpus in held.items()]
    unseen = (pool - free).difference(*held.values())
    parts += [f"a process that cannot be seen from here holds CPUs {brief(unseen)}"] if unseen else []
    cores = sum(not core.isdisjoint(free) for core in topology.cores)
    more = f", and {len(parts) - 8} more" if len(parts) > 8 else ""
    return f"--claim {count}: only {counted(cores, 'core')} free: {', '.join(parts[:8])}{more}"


def plan_claim(
    topology: Topology, options: Options, hold: bool, report: Callable[[str], None] | None
) -> tuple[Plan, Claim | None]:
    """Plan on `options.claim` free cores. Without `hold`, or on a stored machine, it is only a preview."""
    count, pool = options.claim or 1, usable_cpus(topology, options)
    if options.near:
        pool = CpuSet().union(*(p.share for p in make_plan(topology, options._replace(rank=None))))
    cores = check_size(topology, pool, count)
    if not hold or not topology.is_this_machine:
        free = pool.difference(*holders(topology).values()) if topology.is_this_machine else pool
        if sum(not core.isdisjoint(free) for core in cores) < count:
            raise PlanError(f"{_shortage(topology, pool, free, count)}; claim fewer")
        return make_plan(topology, options, claimed=choose_cores(topology, free, count)), None
    # What is impossible on any cores should fail now, and not after a wait.
    make_plan(topology, options, claimed=choose_cores(topology, pool, count))
    held = _acquire(topology, pool, count, options.wait, report)
    try:
        return make_plan(topology, options, claimed=held.cpus), held
    except BaseException:
        held.release()
        raise
