"""One process and its threads, as a check sees them."""

from __future__ import annotations

import os
import re
import threading
from functools import cached_property, lru_cache

from ompplace import _protocol as protocol
from ompplace._check.secrets import without_secrets
from ompplace._cpuset import CpuSet
from ompplace._mask import parse_mask
from ompplace._process import procfs
from ompplace._programs.known import KNOWN, Known
from ompplace._text import shortened

# Only these are kept, by exact name: an environment holds secrets.
_PLACEMENT_VARIABLES = frozenset(
    [
        *protocol.BINDING_VARIABLES,
        *protocol.COUNT_VARIABLES,
        *protocol.WAITING_VARIABLES,
        *(protocol.RANK, protocol.WORKERS, protocol.CPUS, protocol.HOME, protocol.SPIN),
        *(protocol.CHILDREN, protocol.RESERVED),
        *(protocol.ROLE, protocol.BIND, protocol.THREADS, protocol.DEPTH),
        *(protocol.LD_PRELOAD, protocol.OMP_DYNAMIC, protocol.OMP_THREAD_LIMIT),
        *(protocol.MKL_DYNAMIC, protocol.MKL_THREADING_LAYER, protocol.VLLM_BIND, protocol.SGLANG_BIND),
    ]
)
BUSY = 0.35  # of the time on a CPU or waiting for one; crowded threads sleep at barriers for the rest
_LONG_TURN = 0.0005  # seconds on a CPU at a stretch; a poller needs a tenth of that


@lru_cache(maxsize=1024)
def online_mask(text: str, online: CpuSet) -> CpuSet:
    return parse_mask(text) & online if text else online


def mask_in(text: str) -> CpuSet:
    """Another process's variable may hold anything."""
    try:
        return parse_mask(text)
    except ValueError:
        return CpuSet()


class Thread:
    """`load` and `waiting` are the parts of the sample that it spent on a CPU, and in a queue for one."""

    def __init__(self, pid: int, tid: int, name: str, mask: CpuSet, is_runnable: bool) -> None:
        self.pid, self.tid, self.name, self.folder = pid, tid, name, f"{pid}/task/{tid}"
        self.mask, self.was_runnable = mask, is_runnable
        self.load = self.waiting = 0.0
        self.cpu = -1
        self.busy = self.has_long_turns = False
        self._times: tuple[float, float, int] | None = None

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
        ran, waited, turns = (max(0.0, now - then) for now, then in zip(times, self._times, strict=True))
        self.cpu = stat.last_cpu
        self.load = min(1.0, ran / seconds)
        self.waiting = min(1.0 - self.load, waited / seconds)
        self.has_long_turns = ran >= _LONG_TURN * turns
        # A wait is counted only when it ends, which in a long queue can be after the sample.
        if self.was_runnable and stat.is_runnable and self.has_long_turns and self.load + self.waiting < BUSY:
            self.waiting = 1.0 - self.load
        return True


def cpus_of(threads: list[Thread]) -> CpuSet:
    return CpuSet().union(*{thread.mask for thread in threads})


def group_by_mask(threads: list[Thread]) -> dict[CpuSet, list[Thread]]:
    groups: dict[CpuSet, list[Thread]] = {}
    for thread in threads:
        groups.setdefault(thread.mask, []).append(thread)
    return groups


def title_in(command: list[str]) -> str:
    """What a program has written over its command, or nothing. setproctitle pads that with empty words."""
    first = command[0]
    is_sentence = len(command) == 1 and " " in first and not first.startswith(("/", "."))
    is_title = "::" in first or is_sentence or command[-2:] == ["", ""]
    return " ".join(command).strip() if is_title else ""


def public_name(name: str, title: str = "") -> str:
    """The kernel's name for a process or a thread may be the start of a title, with half a secret in it."""
    whole = title if title.startswith(name) else name
    shown = " ".join(without_secrets(whole.split(" ")))
    return name if shown == whole else shown[: len(name)]


class Process:
    """Raises PermissionError for another user's. Its names and its `label` hold no secrets."""

    def __init__(self, pid: int, stat: procfs.Stat, online: CpuSet) -> None:
        self.pid, self.parent, self.started = pid, stat.parent, stat.started
        self.group, self.is_fork = stat.group, stat.is_fork
        self.threads: list[Thread] = []
        for tid in procfs.thread_ids(pid):
            name, state, cpus = procfs.status(f"{pid}/task/{tid}", "Name", "State", "Cpus_allowed_list")
            if state and not state.startswith(("Z", "X")):
                self.threads.append(Thread(pid, tid, name, online_mask(cpus, online), state.startswith("R")))
        # A main thread that has exited takes the process's own files with it.
        self.folder = self.threads[0].folder if self.threads and self.threads[0].tid != pid else str(pid)
        self.mask = self.threads[0].mask if self.threads else CpuSet()
        self.memory: dict[int, int] = {}
        self.anonymous: dict[int, int] = {}
        self.interleaves = False
        self.resident = stat.resident_bytes
        self.command = procfs.command(self.folder)
        self.executable = procfs.link(self.folder, "exe")
        self.working_folder = procfs.link(self.folder, "cwd")
        # The mapped code, with the addresses of one mapping each.
        self.files = procfs.mapped_code(self.folder) if self.threads else {}
        self._read_variables(procfs.environment_entries(self.folder) if self.threads else [])
        self._read_names()

    def _read_variables(self, entries: list[str]) -> None:
        # A title takes the room of the first variables, or of all.
        self.is_wiped = "" in entries
        found = procfs.variables_in(entries)
        self.variables = {name: value for name, value in found.items() if name in _PLACEMENT_VARIABLES}
        self.keeps_counts = protocol.GIVEN in found and protocol.OMP_NUM_THREADS not in found[protocol.GIVEN]
        self.role = protocol.role_in(self.variables)
        self.is_planned = self.role in protocol.PLANNED_ROLES
        self.is_worker = self.role == protocol.WORKER
        self.is_in_family = self.is_planned and not self.is_worker
        self.job = found.get(protocol.JOB, "") if self.is_planned else ""
        self.flags = found.get(protocol.FLAGS, "") if self.is_planned else ""

    def _read_names(self) -> None:
        title = title_in(self.command) or (" ".join(self.command).strip() if self.is_wiped else "")
        self.title = shortened(" ".join(without_secrets(title.split())), 60)
        self.name = public_name(procfs.name(self.pid), title)
        self.label = self.title or self.name
        names = {name: public_name(name, title) for name in {thread.name for thread in self.threads}}
        for thread in self.threads:
            thread.name = names[thread.name]

    def end(self, seconds: float) -> None:
        """Ends the sample. A poller can wait for a CPU all the time, and then has nothing to do on it."""
        self.threads = [thread for thread in self.threads if thread.end(seconds)]
        loads = [thread.load for thread in self.threads]
        least = min(0.05, max(loads) / 20) if sum(loads) >= 0.1 else 0.05
        sampler = threading.get_native_id()  # runnable whenever it looks, and asleep in between
        for thread in self.threads:
            works = thread.load >= least or thread.has_long_turns
            thread.busy = works and thread.load + thread.waiting >= BUSY and thread.tid != sampler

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

    @cached_property
    def planned(self) -> CpuSet:
        """Its CPUs in the plan. Parents and their workers move within the pool and the reserved cores."""
        has_lost_its_role = self.is_wiped and protocol.ROLE not in self.variables
        if has_lost_its_role or self.variables.get(protocol.BIND, "none") == "none":
            return CpuSet()
        cpus = mask_in(self.variables.get(protocol.CPUS, ""))
        return cpus | self.reserved if cpus and self.is_in_family else cpus

    @property
    def has_hidden_plan(self) -> bool:
        return self.is_wiped and not self.planned and self.has_our_library

    @property
    def reserved(self) -> CpuSet:
        return mask_in(self.variables.get(protocol.RESERVED, ""))

    @cached_property
    def listed(self) -> CpuSet:
        """The CPUs that its variables name as places."""
        texts = [self.variables.get(name, "") for name in (protocol.OMP_PLACES, protocol.GOMP_CPU_AFFINITY)]
        texts += re.findall(r"proclist=\[(.*?)\]", self.variables.get(protocol.KMP_AFFINITY, ""))
        return CpuSet().union(*map(mask_in, texts))

    def maps(self, beginnings: str) -> bool:
        """Whether the name of a mapped file begins with one of these words."""
        return any(os.path.basename(path).startswith(tuple(beginnings.split())) for path in self.files)

    @cached_property
    def own_pool(self) -> Known | None:
        """The known program whose thread pool it has."""
        return next((row for row in KNOWN if self.maps(row.libraries)), None)

    @property
    def has_our_library(self) -> bool:
        return any(map(protocol.is_our_library, self.files))

    def count(self, name: str = protocol.OMP_NUM_THREADS) -> int:
        """The outermost thread count in a variable, or 0 if it gives none.

        Where ompplace pins and has set no count, OpenMP takes the plan's from the mask.
        """
        is_pinned = self.is_planned and self.variables.get(protocol.BIND) in ("threads", "strict")
        if name == protocol.OMP_NUM_THREADS and name not in self.variables and is_pinned:
            name = protocol.THREADS
        text = self.variables.get(name, "").partition(",")[0].strip()
        return int(text) if text.isdecimal() and len(text) < 9 else 0

    def __str__(self) -> str:
        return f"process {self.pid} ({self.label})"
