"""What a rule gives. It becomes a `Finding`, with its message, only in the report."""

from __future__ import annotations

from ompplace._check.fixes import Fix
from ompplace._check.process import Process
from ompplace._record import Record

FAULT, ADVICE = "fault", "advice"


class Diagnosis(Record):
    """`evidence` is about the `subjects`, and names the `neighbour`. It holds for the ids in `also` too."""

    code: str
    severity: str
    subjects: tuple[Process, ...]
    evidence: str
    fix: Fix
    neighbour: int | None = None
    also: tuple[int, ...] = ()

    @property
    def pids(self) -> tuple[int, ...]:
        neighbours = [] if self.neighbour is None else [self.neighbour]
        return (*(process.pid for process in self.subjects), *neighbours, *self.also)


def diagnose(code: str, severity: str, process: Process, evidence: str, fix: Fix) -> Diagnosis:
    return Diagnosis(code=code, severity=severity, subjects=(process,), evidence=evidence, fix=fix)
