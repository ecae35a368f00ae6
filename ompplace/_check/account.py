"""Sums up the records of a run by kind of process, and asks the rules of `check` what would help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from mmap import PAGESIZE

from ompplace._check.examination import judge
from ompplace._check.process import OPENMP, PROGRAM, Copy, Paging, Process, Runtimes, Thread, mask_in
from ompplace._check.records import ProcessRecord
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._options import Options, options_from_text
from ompplace._protocol import WORKER_LIBRARY, family_of
from ompplace._topology import Topology

# The findings for which a record has the evidence.
_JUDGED = ("stacked-threads", "oversized-team", "shared-cores", "page-faults")
_MOST_THREADS = 8192
_LEAST_MILLISECONDS = 2000  # of a process. In a shorter one, most page faults are those of its start.


@dataclass
class Kind:
    """Processes that are alike. The shares are of `busy_seconds`, and None if no team was busy for long."""

    program: str
    is_fork: bool
    processes: int
    runtimes: list[str]
    team_sizes: list[int]
    cures: dict[str, int]  # in how many of the processes
    busy_seconds: float
    pinned: float | None
    gave_way: float | None
    slept: float | None
    waited: float | None


@dataclass
class Advice:
    """It is for the job with a process of `program` that started at `time`, in seconds since the epoch."""

    code: str
    evidence: str
    line: str
    program: str
    time: float


@dataclass
class Account:
    kinds: list[Kind]
    advice: Advice | None
    damaged_lines: int


def account_of(records: Sequence[ProcessRecord], damaged_lines: int, topology: Topology) -> Account:
    alike: dict[object, list[ProcessRecord]] = {}
    for each in records:
        alike.setdefault((each.program, each.is_fork, bool(each.sizes), *each.runtimes), []).append(each)
    kinds = sorted(map(_kind_of, alike.values()), key=lambda kind: (-kind.busy_seconds, not kind.team_sizes))
    return Account(kinds, next(_advice(records, topology), None), damaged_lines)


def _kind_of(records: list[ProcessRecord]) -> Kind:
    def share(parts: list[str], whole: str = "busy") -> float | None:
        total = sum(getattr(each, whole) for each in records)
        return (
            round(sum(getattr(each, part) for each in records for part in parts) / total, 3)
            if total
            else None
        )

    cures = [cure for each in records for cure in each.cures]
    return Kind(
        program=records[0].program,
        is_fork=bool(records[0].is_fork),
        processes=len(records),
        runtimes=records[0].runtimes,
        team_sizes=sorted({size for each in records for size in each.sizes}),
        cures={cure: cures.count(cure) for cure in dict.fromkeys(cures)},
        busy_seconds=sum(each.busy for each in records) / 1000,
        pinned=share(["pinned"]),
        gave_way=share(["giving_way", "sleeping"]),
        slept=share(["sleeping"]),
        waited=share(["waited"], "observed"),
    )


def _advice(records: Sequence[ProcessRecord], topology: Topology) -> Iterator[Advice]:
    """From the time at which threads waited most, and from the process that was longest in the kernel."""
    known = [each for each in records if CpuSet() < mask_in(each.cpus) <= topology.online]
    if not known:
        return
    worst, slowest = max(known, key=lambda each: each.waited), max(known, key=lambda each: each.kernel)
    moment = (worst.busy_from + worst.busy_until) / 2
    together = [each for each in known if each.observed and each.busy_from <= moment <= each.busy_until]
    crowded, paging = _sample_of(together, topology), _sample_of([slowest], topology)
    paging.seconds = (slowest.end - slowest.start) / 1000
    paging.by_pid[slowest.pid].paging = Paging(
        slowest.faults,
        slowest.peak_kilobytes * 1024 // PAGESIZE,
        slowest.kernel / max(1, slowest.user + slowest.kernel),
    )
    is_long = slowest.end - slowest.start >= _LEAST_MILLISECONDS
    for sample, record in [(crowded, worst), *([(paging, slowest)] if is_long else [])]:
        examination = judge(sample)
        for finding, diagnosis in zip(examination.report.findings, examination.diagnoses, strict=True):
            if (
                finding.code in _JUDGED
                and finding.restart
                and not finding.fix.endswith(" run -- YOUR_COMMAND")
            ):
                yield Advice(
                    finding.code, diagnosis.evidence, finding.fix, record.program, record.start / 1000
                )


def _sample_of(records: Sequence[ProcessRecord], topology: Topology) -> Sample:
    """What `check` would have seen. A process group is a job, whose first process may have left no record."""
    processes = {each.pid: _process_of(each) for each in records}
    starters: dict[int, Process] = {}
    for process in processes.values():
        if process.group not in starters:
            starters[process.group] = Process(
                -1 - process.group, [], process.cpuset, job=process.job, options=process.options
            )
        process.parent = starters[process.group].pid
    everyone = [*starters.values(), *processes.values()]
    children = {
        starter.pid: [each.pid for each in processes.values() if each.parent == starter.pid]
        for starter in starters.values()
    }
    cpu_load = {cpu: 1.0 for each in everyone for cpu in each.cpuset}
    return Sample(topology, everyone, children=children, cpu_load=cpu_load)


def _process_of(record: ProcessRecord) -> Process:
    cpus, observed = mask_in(record.cpus), max(1, record.observed)
    threads = [
        Thread(
            record.pid,
            record.pid + number,
            cpus,
            load=record.ran / observed,
            waiting=record.waited / observed,
            cpu=min(cpus),
            busy=True,
            kind=PROGRAM if number < record.primaries else OPENMP,
        )
        for number in range(min(record.threads, _MOST_THREADS))
    ]
    copies = [Copy(path, family_of(path) or "", "", is_in_use=True) for path in record.runtimes[:1]]
    try:
        options = options_from_text(record.options)
    except (Error, TypeError):
        options = Options()  # Another release has written them.
    return Process(
        record.pid,
        threads,
        cpus,
        group=record.group,
        name=record.program,
        files=dict.fromkeys([WORKER_LIBRARY, *(["blas"] if "idle-spinning" in record.cures else [])], "0-0"),
        runtimes=Runtimes(copies),
        job=str(record.group),
        options=options,
    )
