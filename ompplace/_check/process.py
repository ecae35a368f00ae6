"""One process and its threads, as a check sees them."""

from __future__ import annotations

from functools import lru_cache

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._mask import parse_mask
from ompplace._process import procfs

# Only these are kept, by exact name: an environment holds secrets.
_PLACEMENT_VARIABLES = frozenset(
    [
        *protocol.BINDING_VARIABLES,
        *protocol.COUNT_VARIABLES,
        *protocol.WAITING_VARIABLES,
        *(protocol.RANK, protocol.WORKERS, protocol.CPUS, protocol.HOME),
        *(protocol.CHILDREN, protocol.RESERVED),
        *(protocol.ROLE, protocol.BIND, protocol.THREADS, protocol.DEPTH),
        *(protocol.LD_PRELOAD, protocol.OMP_DYNAMIC, protocol.OMP_THREAD_LIMIT),
        *(protocol.MKL_DYNAMIC, protocol.MKL_THREADING_LAYER, protocol.VLLM_BIND),
    ]
)
BUSY = 0.35  # of the time on a CPU or waiting for one; crowded threads sleep at barriers for the rest


@lru_cache(maxsize=1024)
def online_mask(text: str, online: CpuSet) -> CpuSet:
    return parse_mask(text) & online if text else online


class Thread:
    """`load` and `waiting` are the parts of the sample that it spent on a CPU, and in a queue for one."""

    def __init__(self, pid: int, tid: int, mask: CpuSet, is_runnable: bool) -> None:
        self.pid, self.tid, self.folder = pid, tid, f"{pid}/task/{tid}"
        self.mask, self.was_runnable = mask, is_runnable
        self.load = self.waiting = 0.0
        self.cpu = -1
        self._times: tuple[float, float] | None = None

    def begin(self) -> None:
        self._times = procfs.scheduler_times(self.folder)

    def end(self, seconds: float) -> bool:
        """Returns whether the thread is still there."""
        times = procfs.scheduler_times(self.folder)
        if times and times == self._times and not self.was_runnable:
            return True  # It slept throughout, as most of a thousand threads do.
        stat = procfs.stat(self.folder)
        if not stat or not times or not self._times:
            return False
        self.cpu = stat.last_cpu
        self.load = min(1.0, max(0.0, times[0] - self._times[0]) / seconds)
        self.waiting = min(1.0 - self.load, max(0.0, times[1] - self._times[1]) / seconds)
        # A wait is counted only when it ends, which in a long queue can be after the sample.
        if self.was_runnable and stat.is_runnable and not self.waiting and self.load < BUSY:
            self.waiting = 1.0 - self.load
        return True

    @property
    def busy(self) -> bool:
        return self.load + self.waiting >= BUSY


def cpus_of(threads: list[Thread]) -> CpuSet:
    return CpuSet().union(*{thread.mask for thread in threads})


def group_by_mask(threads: list[Thread]) -> dict[CpuSet, list[Thread]]:
    groups: dict[CpuSet, list[Thread]] = {}
    for thread in threads:
        groups.setdefault(thread.mask, []).append(thread)
    return groups


class Process:
    """Raises PermissionError for another user's."""

    def __init__(self, pid: int, stat: procfs.Stat, online: CpuSet) -> None:
        self.pid, self.parent, self.started = pid, stat.parent, stat.started
        self.name = procfs.name(pid)
        self.threads: list[Thread] = []
        for tid in procfs.thread_ids(pid):
            state, cpus = procfs.status(f"{pid}/task/{tid}", "State", "Cpus_allowed_list")
            if state and not state.startswith(("Z", "X")):
                self.threads.append(Thread(pid, tid, online_mask(cpus, online), state.startswith("R")))
        # A main thread that has exited takes the process's own files with it.
        self.folder = self.threads[0].folder if self.threads and self.threads[0].tid != pid else str(pid)
        self.mask = self.threads[0].mask if self.threads else CpuSet()
        self.variables: dict[str, str] = {}
        self.files: dict[str, str] = {}  # the mapped code, with the addresses of one mapping each
        self.memory: dict[int, int] = {}
        self.anonymous: dict[int, int] = {}
        self.interleaves = False
        self.resident = stat.resident_bytes
        self.command = procfs.command(self.folder)
        self.keeps_counts = False  # under --threads keep
        if self.threads:
            found = procfs.environment(self.folder)
            self.variables = {name: value for name, value in found.items() if name in _PLACEMENT_VARIABLES}
            self.keeps_counts = (
                protocol.GIVEN in found and protocol.OMP_NUM_THREADS not in found[protocol.GIVEN]
            )
            self.files = procfs.mapped_code(self.folder)
        self.role = protocol.role_in(self.variables)
        self.is_worker = self.role == protocol.WORKER
        self.is_in_family = self.role in (protocol.PARENT, protocol.UNDER_PARENT)

    def read_memory(self) -> None:
        """Memory by node. The kernel walks the page tables for this, so it is only for several nodes."""
        for line in procfs.numa_maps(self.folder):
            if " kernelpagesize_kB=" in line:
                words = line.split()
                page = int(words[-1].partition("=")[2]) * 1024
                self.interleaves |= words[1].startswith("interleave")
                for word in words:
                    node, _, pages = word[1:].partition("=")
                    if word[0] == "N" and node.isdecimal():
                        for totals in (self.memory,) if " file=" in line else (self.memory, self.anonymous):
                            totals[int(node)] = totals.get(int(node), 0) + int(pages) * page

    @property
    def busy(self) -> list[Thread]:
        return [thread for thread in self.threads if thread.busy]

    @property
    def binding(self) -> list[str]:
        """The variables that make a runtime pin its threads."""
        return protocol.binding_in(self.variables)

    @property
    def preloads(self) -> list[str]:
        return protocol.preloads_in(self.variables)

    def count(self, name: str = protocol.OMP_NUM_THREADS) -> int:
        """The outermost thread count in a variable, or 0 if it gives none."""
        text = self.variables.get(name, "").partition(",")[0].strip()
        return int(text) if text.isdecimal() and len(text) < 9 else 0

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})"
