"""What a rule gives. It becomes a `Finding`, with its message, only in the report."""

from collections.abc import Mapping

from ompplace._check.process import Process
from ompplace._cpuset import CpuSet
from ompplace._record import Record

FAULT, ADVICE = "fault", "advice"

# What a finding comes down to, if moving threads does not mend it.
PRELOAD, COUNT = "a preload", "a thread count"

# Causes come before their effects.
CODES = {
    "preload-too-old": PRELOAD,
    "split-calls": PRELOAD,
    "runtime-clash": PRELOAD,
    "dead-team": PRELOAD,
    "preload-missing": PRELOAD,
    "preload-ignored": PRELOAD,
    "own-pool": COUNT,
    "plan-drift": None,
    "narrowed-runtime": COUNT,
    "pinned-main": COUNT,
    "oversized-team": COUNT,
    "piled-teams": COUNT,
    "throttled": COUNT,
    "stacked-threads": COUNT,
    "shared-cores": COUNT,
    "sibling-threads": COUNT,
    "busy-neighbour": COUNT,
    "separate-pools": PRELOAD,
    "idle-spinning": None,
    "page-faults": None,
    "remote-memory": None,
    "team-across-nodes": None,
    "conflicting-variables": None,
}
# Wrong numbers or a hang are worse than any loss of speed.
RUINOUS = ("preload-too-old", "split-calls", "runtime-clash", "dead-team")


class Fix(Record):
    """A new start of the job, or else a `line` that works on the live process."""

    options: Mapping[str, object] | None = None  # for `ompplace run`, if that is needed. None removes one.
    variables: Mapping[str, str | None] = {}
    inner_variables: Mapping[str, str] = {}  # These go after `ompplace run`, which would replace them.
    first: tuple[str, ...] = ()  # commands that must run before it
    line: str = ""


def rerun(options: Mapping[str, object] = {}, inner_variables: Mapping[str, str] = {}) -> Fix:
    return Fix(options=options, inner_variables=inner_variables)


def move(pid: int, cpus: CpuSet) -> Fix:
    return Fix(line=f"taskset -a -p -c {cpus} {pid}")


class Diagnosis(Record):
    """`evidence` is about the `subjects`, and names the `neighbour`. It holds for the ids in `also` too.

    `free` has the CPUs to which its threads should move, if they have to leave their own. Subjects of
    unrelated jobs have `own_fixes`, by process id.
    """

    code: str
    severity: str
    subjects: tuple[Process, ...]
    evidence: str
    fix: Fix
    own_fixes: Mapping[int, Fix] = {}
    neighbour: int | None = None
    also: tuple[int, ...] = ()
    free: CpuSet | None = None

    @property
    def pids(self) -> tuple[int, ...]:
        neighbours = [] if self.neighbour is None else [self.neighbour]
        return (*(process.pid for process in self.subjects), *neighbours, *self.also)


def diagnose(code: str, severity: str, process: Process, evidence: str, fix: Fix) -> Diagnosis:
    return Diagnosis(code=code, severity=severity, subjects=(process,), evidence=evidence, fix=fix)
