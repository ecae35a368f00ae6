"""Carries a cure out on the live threads, and says what came of it."""

from collections.abc import Iterator

from ompplace._check.cure import Cure
from ompplace._check.diagnosis import CODES, FAULT
from ompplace._check.examination import Examination
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.report import Change
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._process import procfs
from ompplace._process.threads import ENDED, Moved, move_threads_of
from ompplace._text import brief, counted

_AT_WORK = 0.02  # of a CPU. A member of a piled team may get far less than a busy thread does.


def plan_cure(sample: Sample, cpus: CpuSet | None) -> tuple[Cure, list[str]]:
    """With notes on what limits it. Raises Error for `cpus` that cannot be had."""
    if cpus and not cpus <= sample.topology.online:
        raise Error(
            f"--cpus names CPU {brief(cpus - sample.topology.online)}, which is offline or does not exist; "
            f"choose among {brief(sample.topology.online)}"
        )
    cure, notes = Cure(sample, sample.processes, cpus), {}
    troubled = cure.troubled()
    for process, zone in cure.zones.items():
        cpuset = process.cpuset
        if cpus and not zone:
            raise Error(
                f"--cpus {brief(cpus)} is outside the cpuset of {process}; choose among {brief(cpuset)}"
            )
        if cpus and zone != cpus:
            notes[cpuset] = f"the cpuset of {process} leaves only {brief(zone)} of --cpus"
        is_stuck = zone < sample.reach(process) and not cpus and not cure.moves(process)
        is_single = len(zone) == 1 and not (zone == process.planned or process.has_hidden_plan)
        if is_stuck and (process in troubled or is_single):
            top = [each for each in sample.lineage(process) if cure.zones.get(each) == zone][-1]
            noun = "CPUs" if len(zone) > 1 else "CPU"
            notes.setdefault(
                zone,
                f"{top} has been given only {noun} {brief(zone)}, as by taskset, so it stays there; "
                f"to let it use more, add --cpus, as in --cpus {brief(sample.reach(process))}",
            )
    return cure, list(notes.values())


def carry_out(cure: Cure, dry_run: bool) -> tuple[list[Change], list[str]]:
    changes: list[Change] = []
    notes = []
    for process in cure.processes:
        if not (moves := cure.moves(process)):
            continue
        results = [Moved(thread=each.tid, before=each.mask, after=mask) for each, mask in moves.items()]
        if not dry_run:
            stat = procfs.stat(process.pid)
            if not stat or stat.started != process.started:
                notes.append(f"{process} ended before it could be moved")
                continue
            known = {thread.tid for thread in process.threads}
            results = move_threads_of(process.pid, results, known, cure.areas[process])
            if born := sum(each.thread not in known and not each.error for each in results):
                notes.append(f"{counted(born, 'thread')} of {process} started meanwhile, and moved too")
            if ended := sum(each.error == ENDED for each in results):
                notes.append(f"{counted(ended, 'thread')} of {process} ended meanwhile")
        changes += _changes(process, [each for each in results if each.error != ENDED], cure)
    return changes, notes


def teams_to_time(cure: Cure, cpus: CpuSet | None) -> dict[Process, list[Thread]]:
    """The working threads of each process whose move may be taken back. One into `cpus` was asked for."""
    teams = {each: [thread for thread in each.threads if thread.load >= _AT_WORK] for each in cure.processes}
    return {
        process: team
        for process, team in teams.items()
        if len(team) > 1
        and not cure.moves(process).keys().isdisjoint(team)
        and (not cpus or cpus_of(process.threads) <= cpus)
    }


def take_back(cure: Cure, process: Process) -> str:
    """Gives the note that says so."""
    moves = [
        Moved(thread=each.tid, before=mask, after=each.mask) for each, mask in cure.moves(process).items()
    ]
    move_threads_of(process.pid, moves, set(), {})
    return (
        f"{process} got slower when its threads were moved, so they are back where they were: "
        "its regions are short, and its runtime sleeps between them; only a restart mends that"
    )


def _changes(process: Process, results: list[Moved], cure: Cure) -> Iterator[Change]:
    groups: dict[tuple[CpuSet | None, str | None], list[Moved]] = {}
    for each in results:
        area = each.after if each.after in cure.areas[process].values() else None
        groups.setdefault((area, each.error), []).append(each)
    for (area, error), members in groups.items():
        yield Change(
            pid=process.pid,
            name=process.title or process.name,
            threads=tuple(each.thread for each in members),
            before=CpuSet().union(*(each.before for each in members)),
            after=CpuSet().union(*(each.after for each in members)),
            pinned=area is None,
            error=error,
        )


def beyond_reach(found: Examination) -> Iterator[str]:
    """Notes on the faults that no move can mend."""
    codes: dict[str, dict[str, None]] = {}
    for finding in found.report.findings:
        if finding.severity == FAULT and not finding.live and (cause := CODES[finding.code]):
            codes.setdefault(cause, {})[finding.code] = None
    for cause, names in codes.items():
        yield f"fix cannot change {cause}, which is what it would take to mend {' and '.join(names)}"
