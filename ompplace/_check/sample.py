"""Watches some trees of processes, and the rest of the machine, for a moment."""

from __future__ import annotations

import os
import sys
import time

from ompplace import _protocol as protocol
from ompplace._check.mapped import Libraries, Mapped
from ompplace._check.process import Process, online_mask, public_name, title_in
from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._machine.cgroup import Quota, find_cgroup, read_quota
from ompplace._machine.sysfs import read_tree
from ompplace._process import procfs
from ompplace._record import Record
from ompplace._sysfs import Reader
from ompplace._topology import Topology
from ompplace._tree import Folder


class Neighbour(Record):
    """A busy process outside those trees. Its threads were `running` there, and may run on `cpus`."""

    pid: int
    name: str
    load: float
    running: CpuSet
    cpus: CpuSet


class Sample:
    """`processes` are the trees under `roots`. Their relatives are read on demand, and have no load."""

    def __init__(self, topology: Topology, root: Folder) -> None:
        self.topology, self.root = topology, root
        self.table = procfs.process_table()
        self.roots: list[int] = []
        self.processes: list[Process] = []
        self.by_pid: dict[int, Process] = {}
        self.is_survey = False  # The roots are whatever was busy, and nobody named them.
        self.origins: dict[int, Process] = {}  # what origins.py has found
        self._relatives: dict[int, Process | None] = {}
        self._libraries = Libraries()
        self.notes: list[str] = []
        self.neighbours: list[Neighbour] = []
        self.cpu_load: dict[int, float] = {}
        self.mapped: dict[int, Mapped] = {}
        self.quotas: dict[int, Quota] = {}
        self.throttled: dict[str, float] = {}  # by cgroup, the part of its periods that was cut short
        self.seconds = 0.0
        self._reach: dict[int, CpuSet] = {}
        self._core_of = {cpu: core for core in topology.cores for cpu in core}

    def cores(self, cpus: CpuSet) -> set[CpuSet]:
        return {self._core_of[cpu] for cpu in cpus if cpu in self._core_of}

    def reach(self, process: Process) -> CpuSet:
        """The CPUs that the process could have: its cpuset."""
        if process.pid not in self._reach:
            self._reach[process.pid] = self.cpuset(process) - (self.topology.isolated - process.mask)
        return self._reach[process.pid]

    def cpuset(self, process: Process) -> CpuSet:
        reader = Reader(self.root)
        for folder in find_cgroup(self.root, "cpuset", str(process.pid)):
            cpus = reader.mask(f"{folder}/cpuset.cpus.effective") or reader.mask(
                f"{folder}/cpuset.effective_cpus"
            )
            if cpus:
                return cpus & self.topology.online
        return self.topology.online

    def whole_cores(self, cpus: CpuSet) -> CpuSet:
        return CpuSet().union(*self.cores(cpus))

    def idle_cores(self, cpus: CpuSet) -> set[CpuSet]:
        return {core for core in self.cores(cpus) if sum(self.cpu_load.get(cpu, 0) for cpu in core) < 0.5}

    def parent_of(self, process: Process) -> Process | None:
        return self.by_pid.get(process.parent)

    def relative(self, pid: int) -> Process | None:
        """Any process, unless it has gone or is another user's."""
        try:
            return self.read(pid)
        except PermissionError:
            self._relatives[pid] = None
            return None

    def read(self, pid: int) -> Process | None:
        """Raises PermissionError."""
        if pid not in self._relatives and pid in self.table:
            process = self._relatives[pid] = Process(pid, self.table[pid], self.topology.online)
            above = process
            while above.is_wiped and (parent := self.relative(above.parent)):
                above = parent
            self.mapped[pid] = self._libraries.of(process, above.preloads)
        return self._relatives.get(pid)

    def children_of(self, process: Process) -> list[Process]:
        """In the sample or not."""
        pids = [pid for pid, stat in self.table.items() if stat.parent == process.pid and pid != os.getpid()]
        return [child for child in map(self.relative, pids) if child]

    def tree_of(self, process: Process) -> list[Process]:
        top = self.lineage(process)[-1]
        return [other for other in self.processes if self.lineage(other)[-1] is top]

    def lineage(self, process: Process) -> list[Process]:
        """The process and its ancestors within the sample, nearest first."""
        line = [process]
        while (parent := self.parent_of(line[-1])) and parent not in line:
            line.append(parent)
        return line

    def uses_openmp(self, process: Process) -> bool:
        return bool(self.mapped[process.pid].in_use)

    def computes(self, process: Process) -> bool:
        """Whether it has threads that expect cores of their own."""
        return self.uses_openmp(process) or process.own_pool is not None


def with_descendants(roots: list[int], table: dict[int, procfs.Stat]) -> list[int]:
    """Each root and then its descendants, depth first. This process counts only if it is a root."""
    children: dict[int, list[int]] = {}
    for pid, stat in table.items():
        if pid != os.getpid():
            children.setdefault(stat.parent, []).append(pid)
    found: dict[int, None] = {}
    stack = roots[::-1]
    while stack:
        pid = stack.pop()
        if pid not in found and pid in table:
            found[pid] = None
            stack += children.get(pid, [])[::-1]
    return list(found)


def _process_of(pid: int) -> int:
    """`top -H` shows thread ids, so those are taken too."""
    (group,) = procfs.status(pid, "Tgid")
    if group.isdigit():
        return int(group)
    try:
        os.kill(pid, 0)  # sends nothing; tells a process that hidepid conceals from none at all
    except PermissionError:
        raise _foreign(pid) from None
    except OSError:
        pass
    raise Error(f"there is no process {pid}; find the right id with ps or pgrep")


def _foreign(pid: int) -> Error:
    return Error(
        f"process {pid} belongs to another user, or hides its details; check it as that user or root"
    )


def _periods(root: Folder, folder: str) -> tuple[int, int]:
    words = root.text(f"{folder}/cpu.stat").split()
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get("nr_throttled", 0)), int(counts.get("nr_periods", 0))


def new_sample() -> Sample:
    root = Folder("/")
    topology = read_tree(root, CpuSet(range(65536)), False) if sys.platform == "linux" else None
    if topology is None:
        raise Error("check and fix need Linux, with /proc and /sys mounted")
    return Sample(topology, root)


def take_sample(sample: Sample, pids: list[int], interval: float) -> None:
    topology = sample.topology
    sample.roots = roots = pids if sample.is_survey else [_process_of(pid) for pid in pids]
    for pid in with_descendants(roots, sample.table):
        try:
            if process := sample.read(pid):
                sample.processes.append(process)
        except PermissionError:
            if pid in roots and not sample.is_survey:
                raise _foreign(pid) from None
            sample.notes.append(f"process {pid} belongs to another user, and is left out")
        if quota := read_quota(sample.root, [], str(pid)):
            sample.quotas[pid] = quota
    _measure(sample, interval)
    for process in sample.processes:
        if sum(bool(node.memory) for node in topology.nodes) > 1:
            process.read_memory()
        else:
            process.memory = {next((node.id for node in topology.nodes if node.memory), 0): process.resident}
    sample.origins.clear()
    sample.by_pid = {process.pid: process for process in sample.processes}
    if not sample.is_survey:
        sample.notes += [f"process {pid} ended during the check" for pid in roots if pid not in sample.by_pid]


def _measure(sample: Sample, interval: float) -> None:
    threads = [thread for process in sample.processes for thread in process.threads]
    periods = {quota.folder: _periods(sample.root, quota.folder) for quota in sample.quotas.values()}
    table, cpus, begun = procfs.process_table(), procfs.cpu_ticks(), time.monotonic()
    for thread in threads:
        thread.begin()
    time.sleep(max(0.0, begun + interval - time.monotonic()))
    sample.seconds = seconds = time.monotonic() - begun
    for cpu, (idle, total) in procfs.cpu_ticks().items():
        if cpu in cpus and total > cpus[cpu][1]:
            sample.cpu_load[cpu] = 1 - (idle - cpus[cpu][0]) / (total - cpus[cpu][1])
    for process in sample.processes:
        process.end(seconds)
    for folder, (cut, total) in periods.items():
        cut_now, total_now = _periods(sample.root, folder)
        sample.throttled[folder] = (cut_now - cut) / max(1, total_now - total)
    later = procfs.process_table()
    sample.processes = [p for p in sample.processes if p.pid in later and later[p.pid].started == p.started]
    for process in sample.processes:
        _settle_main_mask(process, sample.topology.online)
    ours = {os.getpid(), *(process.pid for process in sample.processes)}
    for pid in (later.keys() & table.keys()) - ours:
        load = (later[pid].cpu_seconds - table[pid].cpu_seconds) / seconds
        if load >= 0.2:
            sample.neighbours.append(_neighbour(pid, load, sample.topology.online))


def _neighbour(pid: int, load: float, online: CpuSet) -> Neighbour:
    running = {tid: stat.last_cpu for tid, stat in procfs.thread_stats(pid).items() if stat.is_runnable}
    masks = [
        online_mask(procfs.status(f"{pid}/task/{tid}", "Cpus_allowed_list")[0], online) for tid in running
    ]
    try:
        title = title_in(procfs.command(str(pid)))
    except PermissionError:
        title = ""
    return Neighbour(
        pid=pid,
        name=public_name(procfs.name(pid), title),
        load=load,
        running=CpuSet(running.values()),
        cpus=CpuSet().union(*masks),
    )


def _settle_main_mask(process: Process, online: CpuSet) -> None:
    """On its way home a worker's first thread has one CPU for a moment, which must not count."""
    if process.threads and process.variables.get(protocol.HOME) == protocol.ON:
        main = process.threads[0]
        for _ in range(5):
            (cpus,) = procfs.status(main.folder, "Cpus_allowed_list")
            if len(main.mask) > 1 or not cpus or process.variables.get(protocol.THREADS) == "1":
                break
            process.mask = main.mask = main.mask | online_mask(cpus, online)
            time.sleep(0.003)
