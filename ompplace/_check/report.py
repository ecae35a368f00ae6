"""What a check gives, as plain data. Stored pickles name this module."""

from __future__ import annotations

from ompplace._check.diagnosis import FAULT
from ompplace._cpuset import CpuSet
from ompplace._record import Record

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

    @property
    def ok(self) -> bool:
        """True if there is no fault. There may be advice."""
        return all(finding.severity != FAULT for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "processes": [process.to_json() for process in self.processes],
            "notes": list(self.notes),
            "seconds": self.seconds,
        }
