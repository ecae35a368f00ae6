"""What a check gives, as plain data. Stored pickles name this module."""

from __future__ import annotations

from ompplace._check.diagnosis import FAULT
from ompplace._cpuset import CpuSet
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _keys(record: Record, *later: str) -> dict[str, Any]:
    """A value stored by an earlier release lacks the `later` fields, and its JSON stays as it was."""
    return {
        name: value for name, value in record._asdict().items() if name not in later or name in vars(record)
    }


class Finding(Record):
    """One thing that is wrong, from `Report.findings`.

    Attributes:
        code: Its kind, such as "stacked-threads". docs/troubleshooting.md has them all.
        severity: "fault" or "advice".
        pids: The processes that it concerns.
        message: The evidence, in words.
        fix: A shell line that mends it.
        restart: Whether that line starts a program anew. YOUR_COMMAND in it then stands for the command of
            each process in `commands`.
        live: An `ompplace fix` line that helps without a restart, or None.

    >>> lines = [finding.live or finding.fix for finding in check(interval=0.05).findings]
    """

    code: str
    severity: str
    pids: tuple[int, ...]
    message: str
    fix: str
    restart: bool = True
    live: str | None = None
    commands: tuple[int, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """As in `ompplace check --json`."""
        keys = _keys(self, "live", "commands")
        return {name: list(value) if isinstance(value, tuple) else value for name, value in keys.items()}


class ThreadGroup(Record):
    """Threads with the mask `cpus`, or if `pinned`, each on its own one of them. Loads are in CPUs."""

    cpus: CpuSet
    pinned: bool
    threads: int
    busy: int
    load: float
    waiting: float
    names: tuple[tuple[str, int], ...] = ()  # each with its number of threads, those of busy ones first
    busy_load: float = 0.0  # The same two sums, of the busy threads alone.
    busy_waiting: float = 0.0

    def to_json(self) -> dict[str, Any]:
        names = {"names": dict(self.names)} if self.names else {}
        return {**_keys(self, "names", "busy_load", "busy_waiting"), "cpus": str(self.cpus), **names}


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
    title: str = ""  # the first word of what it has written over its command
    teams: str = ""  # "ready" to give way, "given-way", or "cannot"; empty where ompplace does not watch them
    rivals: tuple[tuple[int, str], ...] = ()  # the id and name of each process that they have given way to

    def to_json(self) -> dict[str, Any]:
        rivals = [{"pid": pid, "name": name} for pid, name in self.rivals]
        return {
            **_keys(self, "title", "teams", "rivals"),
            **({"rivals": rivals} if "rivals" in vars(self) else {}),
            "mask": str(self.mask),
            "groups": [group.to_json() for group in self.groups],
            "runtimes": list(self.runtimes),
            "memory": {str(node): size for node, size in self.memory.items()},
        }


class JobReport(Record):
    """One job of the host. `state` is "pinned", "floating", "given-way", "idle" or "queued".

    Its busy `threads` are pinned to `cpus` or may run there, were last `running` on those CPUs, and spent the
    part `waiting` of their time in a queue. The `cpus` of an idle job are those that its team still holds.
    """

    pid: int
    user: str
    name: str
    state: str
    threads: int
    cpus: CpuSet
    running: CpuSet
    claim: CpuSet
    waiting: float

    def to_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            "cpus": str(self.cpus),
            "running": str(self.running),
            "claim": str(self.claim),
        }


class Report(Record):
    """What `check` returns. It prints as the command's report does.

    Attributes:
        findings: Each Finding, the faults first.
        processes: The threads, masks, load, runtimes and memory of each process.
        jobs: The jobs of all users, if no process was named.
        notes: What could not be looked at.
        seconds: For how long it watched.

    >>> check(interval=0.05).ok
    True
    """

    findings: tuple[Finding, ...]
    processes: tuple[ProcessReport, ...]
    notes: tuple[str, ...]
    seconds: float
    jobs: tuple[JobReport, ...] = ()
    text: str = ""  # as the command line prints it
    _incidental = ("text",)

    def __str__(self) -> str:
        return self.text or repr(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """For IPython and notebooks."""
        printer.text(str(self))

    @property
    def ok(self) -> bool:
        """True if there is no fault. There may be advice."""
        return all(finding.severity != FAULT for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """What `ompplace check --json` prints, as a dict."""
        return {
            "format": 1,
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "processes": [process.to_json() for process in self.processes],
            **({"jobs": [job.to_json() for job in self.jobs]} if "jobs" in vars(self) else {}),
            "notes": list(self.notes),
            "seconds": self.seconds,
        }


class Change(Record):
    """These `threads` went from the CPUs `before` to `after`, or if `pinned`, each to one of them.

    With an `error`, the kernel refused that.
    """

    pid: int
    name: str
    threads: tuple[int, ...]
    before: CpuSet
    after: CpuSet
    pinned: bool
    error: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            "threads": list(self.threads),
            "before": str(self.before),
            "after": str(self.after),
        }


class Repair(Report):
    """What `fix` returns: the Report after the `changes`. In a `dry_run` those were only planned.

    >>> moved = sum(len(change.threads) for change in fix(dry_run=True, interval=0.05).changes)
    """

    changes: tuple[Change, ...]
    dry_run: bool

    def to_json(self) -> dict[str, Any]:
        """What `ompplace fix --json` prints, as a dict."""
        return {
            **super().to_json(),
            "dry_run": self.dry_run,
            "changes": [each.to_json() for each in self.changes],
        }
