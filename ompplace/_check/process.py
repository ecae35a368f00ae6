"""What /proc says of one process. Any part of it may end while it is being read."""

from __future__ import annotations

import os
from functools import lru_cache

from ompplace._cpuset import CpuSet
from ompplace._launch.environment import BINDING_VARIABLES, COUNT_VARIABLES
from ompplace._mask import parse_mask
from ompplace._tree import Folder

# Only these are kept, by exact name: an environment holds secrets.
_PLACEMENT_VARIABLES = frozenset(
    [
        *BINDING_VARIABLES,
        *COUNT_VARIABLES,
        *(f"OMPPLACE_{name}" for name in ("RANK", "WORKERS", "CPUS", "BIND", "THREADS", "HOME", "DEPTH")),
        *("LD_PRELOAD", "OMP_DYNAMIC", "OMP_THREAD_LIMIT", "OMP_WAIT_POLICY", "MKL_DYNAMIC"),
        *("MKL_THREADING_LAYER", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "VLLM_CPU_OMP_THREADS_BIND"),
    ]
)
# Positions in stat, counted from the field after the name.
STATE, PARENT, USER_TIME, SYSTEM_TIME, START, RESIDENT, PROCESSOR = 0, 1, 11, 12, 19, 21, 36
BUSY = 0.35  # of the time on a CPU or waiting for one; crowded threads sleep at barriers for the rest

_proc = Folder("/proc")


def read(path: str) -> bytes:
    """A small file under /proc; empty if its process has gone."""
    try:
        return _proc.read(path) or b""
    except OSError:
        return b""


def _read_whole(path: str) -> str:
    """A file of any size. Raises PermissionError."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, ProcessLookupError):
        return ""


def read_stat(folder: str | int) -> list[bytes]:
    """The fields after the name, which may itself hold spaces and brackets."""
    fields = read(f"{folder}/stat").rpartition(b") ")[2].split()
    return fields if len(fields) > PROCESSOR else []


def cpu_seconds(stat: list[bytes]) -> float:
    return (int(stat[USER_TIME]) + int(stat[SYSTEM_TIME])) / os.sysconf("SC_CLK_TCK")


def status_field(status: bytes, name: bytes) -> bytes:
    at = status.find(b"\n" + name + b":\t")
    return b"" if at < 0 else status[at + len(name) + 3 : status.find(b"\n", at + 1)]


@lru_cache(maxsize=1024)
def _mask(text: bytes) -> CpuSet:
    return parse_mask(text.decode())


def mask_in(status: bytes, online: CpuSet) -> CpuSet:
    text = status_field(status, b"Cpus_allowed_list")
    return _mask(text) & online if text else online


def thread_ids(pid: int) -> list[int]:
    return [int(name) for name in _proc.names(f"{pid}/task") or ()]


class Thread:
    """`load` and `waiting` are the parts of the sample that it spent on a CPU, and in a queue for one."""

    def __init__(self, pid: int, tid: int, status: bytes, online: CpuSet) -> None:
        self.pid, self.tid, self.folder = pid, tid, f"{pid}/task/{tid}"
        self.mask = mask_in(status, online)
        self.was_runnable = status_field(status, b"State").startswith(b"R")
        self.load = self.waiting = 0.0
        self.cpu = -1
        self._times: tuple[float, float] | None = None

    def _read_times(self) -> tuple[float, float] | None:
        words = read(f"{self.folder}/schedstat").split()
        if len(words) == 3 and words[0] != b"0":
            return int(words[0]) / 1e9, int(words[1]) / 1e9
        stat = read_stat(self.folder)  # a kernel without scheduler statistics
        return (cpu_seconds(stat), 0.0) if stat else None

    def begin(self) -> None:
        self._times = self._read_times()

    def end(self, seconds: float) -> bool:
        """Returns whether the thread is still there."""
        times = self._read_times()
        if times and times == self._times and not self.was_runnable:
            return True  # It slept throughout, as most of a thousand threads do.
        stat = read_stat(self.folder)
        if not stat or not times or not self._times:
            return False
        self.cpu = int(stat[PROCESSOR])
        self.load = min(1.0, max(0.0, times[0] - self._times[0]) / seconds)
        self.waiting = min(1.0 - self.load, max(0.0, times[1] - self._times[1]) / seconds)
        # A wait is counted only when it ends, which in a long queue can be after the sample.
        if self.was_runnable and stat[STATE] == b"R" and not self.waiting and self.load < BUSY:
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

    def __init__(self, pid: int, stat: list[bytes], online: CpuSet) -> None:
        self.pid, self.parent, self.started = pid, int(stat[PARENT]), stat[START]
        self.name = os.fsdecode(read(f"{pid}/comm").removesuffix(b"\n"))
        self.threads: list[Thread] = []
        for tid in thread_ids(pid):
            status = read(f"{pid}/task/{tid}/status")
            if status and status_field(status, b"State")[:1] not in (b"Z", b"X"):
                self.threads.append(Thread(pid, tid, status, online))
        # A main thread that has exited takes the process's own files with it.
        self.folder = self.threads[0].folder if self.threads and self.threads[0].tid != pid else str(pid)
        self.mask = self.threads[0].mask if self.threads else CpuSet()
        self.variables: dict[str, str] = {}
        self.files: dict[str, str] = {}  # the mapped code, with the addresses of one mapping each
        self.memory: dict[int, int] = {}
        self.anonymous: dict[int, int] = {}
        self.interleaves = False
        self.resident = int(stat[RESIDENT]) * os.sysconf("SC_PAGE_SIZE")
        self.command = os.fsdecode(read(f"{self.folder}/cmdline")).removesuffix("\0").split("\0")
        if self.threads:
            self._read_environment()
            self._read_maps()

    def _read_environment(self) -> None:
        for entry in _read_whole(f"{self.folder}/environ").split("\0"):
            name, _, value = entry.partition("=")
            if name in _PLACEMENT_VARIABLES:
                self.variables.setdefault(name, value)

    def _read_maps(self) -> None:
        for line in _read_whole(f"{self.folder}/maps").split("\n"):
            if " r-xp " in line and " /" in line:
                self.files.setdefault("/" + line.partition(" /")[2], line.partition(" ")[0])

    def read_memory(self) -> None:
        """Memory by node. The kernel walks the page tables for this, so it is only for several nodes."""
        try:
            lines = _read_whole(f"{self.folder}/numa_maps").split("\n")
        except OSError:
            return
        for line in lines:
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
        off = ("", "false", "none", "disabled")
        if (
            self.variables.get("OMP_PROC_BIND", "").lower() == "false"
            and "KMP_AFFINITY" not in self.variables
        ):
            return []
        return [name for name in BINDING_VARIABLES if self.variables.get(name, "").lower() not in off]

    @property
    def preloads(self) -> list[str]:
        return self.variables.get("LD_PRELOAD", "").replace(":", " ").split()

    def count(self, name: str = "OMP_NUM_THREADS") -> int:
        """The outermost thread count in a variable, or 0 if it gives none."""
        text = self.variables.get(name, "").partition(",")[0].strip()
        return int(text) if text.isdecimal() and len(text) < 9 else 0

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})"
