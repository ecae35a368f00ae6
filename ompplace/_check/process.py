"""One process and its threads, as values. `reading.py` fills them in from /proc."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property

from ompplace import _protocol as protocol
from ompplace._cpuset import CpuSet
from ompplace._machine.cgroup import Quota
from ompplace._mask import parse_mask
from ompplace._options import Options
from ompplace._programs.known import KNOWN, Known

READY, GIVEN_WAY, CANNOT = "ready", "given-way", "cannot"
OPENMP, BLAS, PROGRAM = "OpenMP's", "OpenBLAS's", "the program's"  # whose a thread is
# Why the loader has not loaded an entry of LD_PRELOAD.
NO_FILE, PASSED_OVER, SPLIT = "no file", "passed over", "split"
_STATES = {
    protocol.WATCHER_READY: READY,
    protocol.WATCHER_CROWDED: GIVEN_WAY,
    protocol.WATCHER_CANNOT: CANNOT,
}


@dataclass(eq=False)
class Thread:
    """`load` and `waiting` are the parts of the sample that it spent on a CPU, and in a queue for one."""

    pid: int
    tid: int
    mask: CpuSet
    name: str = ""
    load: float = 0.0
    waiting: float = 0.0
    cpu: int = -1
    busy: bool = False
    is_runnable: bool = False  # when it was first read
    starter: str = ""  # the file with its first function
    kind: str = ""  # empty where that cannot be read


@dataclass
class Copy:
    """A mapped OpenMP runtime. `path` is as the process sees it."""

    path: str
    family: str
    owner: str
    version: str | None = None
    names: tuple[str, ...] = ()  # by which other files ask for it
    is_preloaded: bool = False
    is_in_use: bool = False
    pool: int | None = None  # the same for copies whose libraries have the same threads; None if it has none

    def __str__(self) -> str:
        return f"{self.path} ({self.owner})"


@dataclass
class Runtimes:
    copies: list[Copy] = field(default_factory=list)
    callers: dict[str, list[str]] = field(default_factory=dict)  # the runtimes that each file asks for
    unloaded: dict[str, str] = field(default_factory=dict)  # entries of LD_PRELOAD, each with the cause
    objection: str = ""  # why the preloaded one is unsafe
    splits: dict[str, dict[str, str]] = field(default_factory=dict)  # by file, a call to each of its runtimes
    is_guess: bool = False  # Which is preloaded is, since LD_PRELOAD cannot be seen.

    @property
    def in_use(self) -> list[Copy]:
        return [copy for copy in self.copies if copy.is_in_use]

    @property
    def preloaded(self) -> list[Copy]:
        return [copy for copy in self.copies if copy.is_preloaded]


@dataclass
class Paging:
    """What happened in the sample. `kernel_part` is that of the process's CPU time."""

    faults: int = 0
    grown_pages: int = 0
    kernel_part: float = 0.0


@dataclass(eq=False)
class Process:
    """Its `command` may hold secrets, and is never shown. A zombie has no threads."""

    pid: int
    threads: list[Thread]
    cpuset: CpuSet
    parent: int = 0
    group: int = 0
    started: int = 0
    is_fork: bool = False
    user: str = ""
    name: str = ""
    title: str = ""  # the first word of what it has written over its command
    executable: str = ""
    command: list[str] = field(default_factory=list)
    known: Known | None = None
    files: dict[str, str] = field(default_factory=dict)  # the mapped code, with the addresses of each
    runtimes: Runtimes = field(default_factory=Runtimes)
    variables: dict[str, str] = field(default_factory=dict)  # only those that concern placement
    launch: dict[str, str] = field(default_factory=dict)  # the fields of its launch's record
    is_wiped: bool = False  # A title has taken the room of its first variables, or of all.
    job: str = ""
    options: Options = field(default_factory=Options)  # of the launch that planned it
    keeps_counts: bool = False
    quota: Quota | None = None
    memory: dict[int, int] = field(default_factory=dict)  # bytes by node
    anonymous: dict[int, int] = field(default_factory=dict)
    interleaves: bool = False
    paging: Paging = field(default_factory=Paging)
    has_malloc_settings: bool = False
    waits_for_team_in: Copy | None = None

    @property
    def mask(self) -> CpuSet:
        return self.threads[0].mask if self.threads else CpuSet()

    @property
    def busy(self) -> list[Thread]:
        return [thread for thread in self.threads if thread.busy]

    @property
    def is_planned(self) -> bool:
        return protocol.role_in(self.variables) in protocol.PLANNED_ROLES

    @property
    def is_worker(self) -> bool:
        return protocol.role_in(self.variables) == protocol.WORKER

    @property
    def is_plain(self) -> bool:
        """Under ompplace, but with a mask that is its own."""
        return protocol.role_in(self.variables) == protocol.PLAIN

    @property
    def workers(self) -> int:
        """How many its launch has."""
        return self.count(protocol.WORKERS) or 1

    @property
    def bind(self) -> str:
        return self.launch.get(protocol.BIND_FIELD, "none")

    @property
    def binding(self) -> list[str]:
        """The variables that make a runtime pin its threads."""
        return protocol.binding_in(self.variables)

    @property
    def uses_openmp(self) -> bool:
        return bool(self.runtimes.in_use)

    @property
    def computes(self) -> bool:
        """Whether it has threads that expect cores of their own."""
        return self.uses_openmp or self.own_pool is not None

    @property
    def teams(self) -> str:
        """Whether they have given way, which the watcher's name says. Empty if no watcher runs in it."""
        return next((_STATES[thread.name] for thread in self.threads if thread.name in _STATES), "")

    @cached_property
    def planned(self) -> CpuSet:
        """Its CPUs in the plan. Parents and their workers move within the pool and the reserved cores."""
        has_lost_its_role = self.is_wiped and protocol.ROLE not in self.variables
        if has_lost_its_role or self.bind == "none" or self.is_plain:
            return CpuSet()
        cpus = mask_in(self.variables.get(protocol.CPUS, ""))
        return cpus | self.reserved if cpus else cpus

    @property
    def share(self) -> CpuSet:
        return mask_in(self.launch.get(protocol.SHARE_FIELD, "")) | self.planned

    @property
    def has_hidden_plan(self) -> bool:
        return self.is_wiped and not self.planned and not self.is_plain and self.has_our_library

    @property
    def reserved(self) -> CpuSet:
        """Those that it may use, as a parent may."""
        is_in_family = self.is_planned and not self.is_worker and not self.is_plain
        return mask_in(self.launch.get(protocol.RESERVED_FIELD, "")) if is_in_family else CpuSet()

    @cached_property
    def listed(self) -> CpuSet:
        """The CPUs that its variables name as places."""
        texts = [self.variables.get(name, "") for name in (protocol.OMP_PLACES, protocol.GOMP_CPU_AFFINITY)]
        texts += re.findall(r"proclist=\[(.*?)\]", self.variables.get(protocol.KMP_AFFINITY, ""))
        return CpuSet().union(*map(mask_in, texts))

    @cached_property
    def own_pool(self) -> Known | None:
        """The known program whose thread pool it has."""
        names = [os.path.basename(path) for path in self.files]
        rows = (row for row in KNOWN if any(name.startswith(tuple(row.libraries.split())) for name in names))
        return next(rows, None)

    @cached_property
    def has_our_library(self) -> bool:
        return any(map(protocol.is_our_library, self.files))

    def count(self, name: str = protocol.OMP_NUM_THREADS) -> int:
        """The outermost thread count in a variable, or 0 if it gives none.

        Where ompplace pins and has set no count, OpenMP takes the plan's from the mask.
        """
        is_pinned = self.is_planned and self.bind in ("threads", "strict")
        planned = self.launch.get(protocol.THREADS_FIELD, "")
        default = planned if is_pinned and name == protocol.OMP_NUM_THREADS else ""
        text = self.variables.get(name, default).partition(",")[0].strip()
        return int(text) if text.isdecimal() and len(text) < 9 else 0

    def __str__(self) -> str:
        return f"process {self.pid} ({self.title or self.name})"


def mask_in(text: str) -> CpuSet:
    """Another process's variable may hold anything."""
    try:
        return parse_mask(text)
    except ValueError:
        return CpuSet()


def cpus_of(threads: list[Thread]) -> CpuSet:
    return CpuSet().union(*{thread.mask for thread in threads})


def group_by_mask(threads: list[Thread]) -> dict[CpuSet, list[Thread]]:
    groups: dict[CpuSet, list[Thread]] = {}
    for thread in threads:
        groups.setdefault(thread.mask, []).append(thread)
    return groups
