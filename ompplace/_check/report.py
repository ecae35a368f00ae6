"""What a check gives, as plain data."""

from __future__ import annotations

from collections import Counter

from ompplace._check.process import Process, Thread, cpus_of, group_by_mask
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._record import Record
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Finding(Record):
    """`severity` is "fault" or "advice". `fix` is a shell line; with `restart` it starts the program anew."""

    code: str
    severity: str
    pids: tuple[int, ...]
    message: str
    fix: str
    restart: bool = True

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "pids": list(self.pids)}


class ThreadGroup(Record):
    """Threads with the mask `cpus`, or if `pinned`, each on its own one of them. Loads are in CPUs."""

    cpus: CpuSet
    pinned: bool
    threads: int
    busy: int
    load: float
    waiting: float

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "cpus": str(self.cpus)}


class ProcessReport(Record):
    """`mask` is the main thread's, `load` in CPUs, `memory` in bytes by node. A zombie has no threads."""

    pid: int
    parent: int
    name: str
    mask: CpuSet
    threads: int
    busy: int
    load: float
    groups: tuple[ThreadGroup, ...]
    runtimes: tuple[dict[str, Any], ...]
    memory: dict[int, int]
    variables: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            "mask": str(self.mask),
            "groups": [group.to_json() for group in self.groups],
            "runtimes": list(self.runtimes),
            "memory": {str(node): size for node, size in self.memory.items()},
        }


class Report(Record):
    """Faults come first in `findings`. `notes` says what could not be looked at."""

    findings: tuple[Finding, ...]
    processes: tuple[ProcessReport, ...]
    notes: tuple[str, ...]
    seconds: float
    _topology: Topology
    _busy_threads: dict[int, int]  # by the CPU that they were last on
    _cpu_load: dict[int, float]

    _incidental = ("_topology", "_busy_threads", "_cpu_load")

    @property
    def ok(self) -> bool:
        """True if there is no fault. There may be advice."""
        return all(finding.severity != "fault" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "processes": [process.to_json() for process in self.processes],
            "notes": list(self.notes),
            "seconds": self.seconds,
        }


def _group(threads: list[Thread], pinned: bool) -> ThreadGroup:
    return ThreadGroup(
        cpus=cpus_of(threads),
        pinned=pinned,
        threads=len(threads),
        busy=sum(thread.busy for thread in threads),
        load=round(sum(thread.load for thread in threads), 2),
        waiting=round(sum(thread.waiting for thread in threads), 2),
    )


def _describe_process(process: Process, sample: Sample) -> ProcessReport:
    by_mask = group_by_mask(process.threads)
    alone = [by_mask.pop(mask)[0] for mask in list(by_mask) if len(mask) == 1 == len(by_mask[mask])]
    groups = [_group(threads, False) for threads in by_mask.values()] + [_group(alone, True)] * bool(alone)
    mapped = sample.mapped[process.pid]
    return ProcessReport(
        pid=process.pid,
        parent=process.parent,
        name=process.name,
        mask=process.mask,
        threads=len(process.threads),
        busy=len(process.busy),
        load=round(sum(thread.load for thread in process.threads), 2),
        groups=tuple(sorted(groups, key=lambda group: -group.busy)),
        runtimes=tuple(
            {
                "path": copy.path,
                "family": copy.family,
                "owner": copy.owner,
                "version": copy.version,
                "preloaded": copy in mapped.preloaded,
                "in_use": copy in mapped.in_use,
            }
            for copy in mapped.copies
        ),
        memory=dict(sorted(process.memory.items())),
        variables=dict(sorted(process.variables.items())),
    )


def describe(sample: Sample, findings: list[Finding]) -> Report:
    # A pool's workers have the same trouble, which needs saying once.
    merged: dict[tuple[str, str, str], Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.code, finding.severity, finding.fix), finding)
        pids = tuple(dict.fromkeys((*first.pids, *finding.pids)))
        merged[finding.code, finding.severity, finding.fix] = first._replace(pids=pids)
    return Report(
        findings=tuple(sorted(merged.values(), key=lambda finding: finding.severity != "fault")),
        processes=tuple(_describe_process(process, sample) for process in sample.processes),
        notes=tuple(sample.notes),
        seconds=round(sample.seconds, 3),
        _topology=sample.topology,
        _busy_threads=Counter(thread.cpu for process in sample.processes for thread in process.busy),
        _cpu_load=sample.cpu_load,
    )
