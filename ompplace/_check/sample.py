"""Some trees of processes and the rest of the machine, as they were for a moment. `sampling.py` takes one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from ompplace._check.process import Process
from ompplace._cpuset import CpuSet
from ompplace._topology import Topology

_IDLE_LOAD = 0.5  # of a whole core. Below it, a core has room for another thread.


@dataclass
class Neighbour:
    """A busy process outside those trees. Its threads were `running` there, and may run on `cpus`."""

    pid: int
    name: str
    load: float
    running: CpuSet
    cpus: CpuSet


@dataclass(eq=False)
class Sample:
    """`processes` are the trees under `roots`. Their relatives are looked up on demand, and have no load."""

    topology: Topology
    processes: list[Process]
    roots: list[int] = field(default_factory=list)
    is_survey: bool = False  # The roots are whatever was busy, and nobody named them.
    others: list[Process] = field(default_factory=list)  # in a survey, outlines of what is not judged
    claims: dict[int, CpuSet] = field(default_factory=dict)  # in a survey, by process id
    queued: set[int] = field(default_factory=set)  # in a survey, the processes that wait for a claim
    pinned: CpuSet = field(default_factory=CpuSet)  # in a survey, the cores that teams hold
    neighbours: list[Neighbour] = field(default_factory=list)
    cpu_load: dict[int, float] = field(default_factory=dict)
    throttled: dict[str, float] = field(default_factory=dict)  # by cgroup, the part of its periods cut short
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    children: dict[int, list[int]] = field(default_factory=dict)  # of every process
    callers: set[int] = field(default_factory=set)  # the process that checks, and its ancestors
    look_up: Callable[[int], Process | None] = lambda pid: None
    origins: dict[int, Process] = field(default_factory=dict, init=False)  # as origins.py finds them

    @cached_property
    def by_pid(self) -> dict[int, Process]:
        return {process.pid: process for process in self.processes}

    @cached_property
    def _core_of(self) -> dict[int, CpuSet]:
        return {cpu: core for core in self.topology.cores for cpu in core}

    @cached_property
    def _parent_of(self) -> dict[int, int]:
        return {child: parent for parent, children in self.children.items() for child in children}

    def ancestry(self, pid: int) -> list[int]:
        """The process and all its ancestors, nearest first."""
        line = [pid]
        while (parent := self._parent_of.get(line[-1])) and parent not in line:
            line.append(parent)
        return line

    def cores(self, cpus: CpuSet) -> set[CpuSet]:
        return {self._core_of[cpu] for cpu in cpus if cpu in self._core_of}

    def whole_cores(self, cpus: CpuSet) -> CpuSet:
        return CpuSet().union(*self.cores(cpus))

    def idle_cores(self, cpus: CpuSet) -> set[CpuSet]:
        return {core for core in self.cores(cpus) if sum(self.cpu_load.get(c, 0) for c in core) < _IDLE_LOAD}

    def reach(self, process: Process) -> CpuSet:
        """The CPUs that the process could have."""
        return process.cpuset - (self.topology.isolated - process.mask)

    def relative(self, pid: int) -> Process | None:
        """Any process, unless it has gone or is another user's."""
        return self.by_pid.get(pid) or self.look_up(pid)

    def children_of(self, process: Process) -> list[Process]:
        """In the sample or not."""
        return [child for child in map(self.relative, self.children.get(process.pid, ())) if child]

    def tree_of(self, process: Process) -> list[Process]:
        top = self.lineage(process)[-1]
        return [other for other in self.processes if self.lineage(other)[-1] is top]

    def lineage(self, process: Process) -> list[Process]:
        """The process and its ancestors within the sample, nearest first."""
        line = [process]
        while (parent := self.by_pid.get(line[-1].parent)) and parent not in line:
            line.append(parent)
        return line
