"""Cores held against other ompplace jobs on this host.

A claim is an flock on each core's own sysfs folder. The kernel drops it when the holder dies, and there
is no lock file that anyone could plant, replace or leave behind.
"""

from __future__ import annotations

import os
import time

from ompplace._cpuset import CpuSet
from ompplace._errors import PlanError
from ompplace._options import parse_options
from ompplace._planning.divider import Divider
from ompplace._planning.planner import usable_cpus
from ompplace._text import brief, counted, printable
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_CPU_FOLDER = "/sys/devices/system/cpu"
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
    return acquire(topology, usable_cpus(topology, options), options.claim or 1, options.wait)


def choose_cores(topology: Topology, free: CpuSet, count: int) -> CpuSet:
    """`count` cores of `free`: from the tightest L3 group or node that has them, else from near nodes."""
    divider = Divider(topology, free)
    size = divider.table.count
    nodes = divider.parts(free)

    def caches(node: CpuSet) -> list[CpuSet]:
        groups = [node & group for group in topology.l3 if not node.isdisjoint(group)]
        return [*groups, node.difference(*groups)]

    for regions in ([cache for node in nodes for cache in caches(node)], nodes):
        fitting = [region for region in regions if size(region) >= count]
        if fitting:
            nodes = [min(fitting, key=size)]
            break
    first = divider.table.nodes_of(max(nodes, key=size))[0]
    row = (*topology.nodes[first].distances, 255) if first < len(topology.nodes) else None
    nodes.sort(key=lambda node: (row[divider.table.nodes_of(node)[0]] if row else 0, -size(node)))
    chosen = CpuSet()
    for node in nodes:
        for cache in sorted(caches(node), key=size, reverse=True):
            chosen |= divider.table.take(cache, count - size(chosen))
    return chosen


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


def check_size(topology: Topology, pool: CpuSet, count: int) -> list[CpuSet]:
    cores = [core for core in topology.cores if not core.isdisjoint(pool)]
    if count > len(cores):
        raise PlanError(
            f"--claim {count}: this process may use only {counted(len(cores), 'core')} "
            f"(CPUs {brief(pool)}); claim {len(cores)} or fewer"
        )
    return cores


def acquire(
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
            raise PlanError(f"{shortage(topology, pool, result, count)}; claim fewer, or add --wait")
        if report:
            report(f"{shortage(topology, pool, result, count)}; waiting")
            report = None
        time.sleep(0.2)


def _attempt(topology: Topology, cores: list[CpuSet], pool: CpuSet, count: int) -> Claim | CpuSet:
    """A claim, or else the free CPUs, which are too few."""
    # Taking turns keeps racing jobs from each seeing the other's probes. It is only a courtesy:
    # the cores' own locks keep claims apart, so a stopped process cannot hold everyone up.
    deadline = time.monotonic() + 5
    while (turn := _try_lock(_CPU_FOLDER)) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    locks: list[int] = []
    try:
        while True:
            free = []
            for core in cores:
                probe = _try_lock(_folder(core))
                if probe is not None:
                    os.close(probe)
                    free.append(core & pool)
            if len(free) < count:
                return CpuSet().union(*free)
            chosen = choose_cores(topology, CpuSet().union(*free), count)
            for core in cores:
                if not core.isdisjoint(chosen) and (lock := _try_lock(_folder(core))) is not None:
                    locks.append(lock)
            if len(locks) == count:
                held, locks = Claim(chosen, locks), []
                return held
            while locks:
                os.close(locks.pop())
    finally:
        for lock in locks if turn is None else [*locks, turn]:
            os.close(lock)


def holders(topology: Topology) -> dict[int, CpuSet]:
    """The claimed CPUs by process id, as the kernel lists them. Nothing is locked to find out."""
    try:
        with open("/proc/locks") as file:
            rows = [line.split() for line in file if " FLOCK " in line and "->" not in line]
        by_file = {row[5]: int(row[4]) for row in rows}
        found: dict[int, CpuSet] = {}
        for core in topology.cores if by_file else ():
            status = os.stat(_folder(core))
            pid = by_file.get(f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}")
            if pid is not None:
                found[pid] = found.get(pid, CpuSet()) | core
    except OSError:
        return {}
    return found


def describe_holder(pid: int) -> str:
    import pwd

    try:
        user = os.stat(f"/proc/{pid}").st_uid
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            name = file.read().strip()
    except OSError:
        return f"process {pid}"
    try:
        owner = pwd.getpwuid(user).pw_name
    except KeyError:
        owner = str(user)
    return printable(f"process {pid} ({name}, user {owner})")


def shortage(topology: Topology, pool: CpuSet, free: CpuSet, count: int) -> str:
    held = {pid: cpus for pid, cpus in holders(topology).items() if not cpus.isdisjoint(pool)}
    parts = [f"{describe_holder(pid)} holds CPUs {brief(cpus)}" for pid, cpus in held.items()]
    unseen = (pool - free).difference(*held.values())
    parts += [f"a process that cannot be seen from here holds CPUs {brief(unseen)}"] if unseen else []
    cores = sum(not core.isdisjoint(free) for core in topology.cores)
    more = f", and {len(parts) - 8} more" if len(parts) > 8 else ""
    return f"--claim {count}: only {counted(cores, 'core')} free: {', '.join(parts[:8])}{more}"
