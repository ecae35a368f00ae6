"""Threads of one process that get in each other's way, and the likeliest cause."""

from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose, move, rerun
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import (
    describe_stack,
    is_set_aside,
    main_was_pinned,
    on_siblings,
    stacked_among,
)
from ompplace._check.rules.drift import is_off_its_plan
from ompplace._check.rules.pools import judge_own_pool
from ompplace._check.rules.rivalry import judge_rivalry
from ompplace._check.rules.teams import AFRESH, Cause, cause_among_teams, judge_idle_pool
from ompplace._check.sample import Sample
from ompplace._text import counted


def judge_crowding(sample: Sample) -> Iterator[Diagnosis]:
    calm: list[Process] = []
    crowded: list[Process] = []
    for process in sample.processes:
        if not process.threads or is_set_aside(process, sample):
            continue
        stacked = stacked_among(process.busy)
        found = judge_own_pool(process, stacked, sample)
        # Where such threads get in others' way, that is only an effect.
        is_astray = bool(found) or is_off_its_plan(process, sample)
        found = found or (
            _explain_stack(process, stacked, sample) if stacked else on_siblings([process], sample)
        )
        if process.busy and not is_astray:
            (crowded if found else calm).append(process)
        if found := found or _latent_pinning(process, sample) or judge_idle_pool(process):
            yield found
    yield from judge_rivalry(calm, crowded, sample)


def _rival_copies(process: Process, sample: Sample) -> str | None:
    copies = process.runtimes.in_use
    # Under ompplace each copy is shown the whole mask.
    if len(copies) < 2 or process.has_our_library or not _has_pinned_team(process, sample):
        return None
    return (
        f"{' and '.join(map(str, copies))} are separate OpenMP runtimes; the main thread was pinned to CPU "
        f"{process.mask} for the first, so that is the only CPU that a later one finds"
    )


def _has_pinned_team(process: Process, sample: Sample) -> bool:
    """Whether the main thread's pin is a runtime's doing, or that of code which pins a whole team."""
    others = [thread for thread in process.threads if thread.mask != process.mask]
    return bool(process.binding) or any(len(sample.cores(thread.mask)) == 1 for thread in others)


def _explain_stack(process: Process, stacked: list[Thread], sample: Sample) -> Diagnosis | None:
    cpus, reach = cpus_of(stacked), sample.reach(process)
    has_room = bool(sample.idle_cores(reach - cpus))
    if cpus <= process.mask and main_was_pinned(process, sample):
        cause = _pinned_main(process, sample)
    elif found := cause_among_teams(process, stacked, sample):
        cause = found
    elif reach <= cpus:
        return None  # An ordinary program may well run more threads than the machine has CPUs.
    else:
        cause = Cause(words="", severity=FAULT if has_room else ADVICE, fix=move(process.pid, reach))
    parts = [cause.words] if cause.words else []
    is_confined = {thread.mask for thread in process.threads} == {cpus} and cpus != reach
    is_ours = process.is_planned or cpus in (process.planned, process.share)
    if is_confined and not (cause.fix.line or process.binding or is_ours):
        parts.append(
            "the whole process has only this mask, so remove the taskset or the call that has set it"
        )
    evidence = ": ".join(filter(None, [describe_stack(stacked, process, sample), "; ".join(parts)]))
    return diagnose(cause.code, cause.severity, process, evidence, cause.fix)


def _pinned_main(process: Process, sample: Sample) -> Cause:
    if rivals := _rival_copies(process, sample):
        return Cause(code="narrowed-runtime", words=rivals, fix=rerun(AFRESH))
    words = "they inherited the mask of the main thread, which is pinned there"
    if _has_pinned_team(process, sample):
        return Cause(code="pinned-main", words=words, fix=rerun(AFRESH))
    words += " by no variable, so look for a call of sched_setaffinity in the program"
    return Cause(code="pinned-main", words=words, fix=move(process.pid, cpus_of(process.threads)))


def _latent_pinning(process: Process, sample: Sample) -> Diagnosis | None:
    """Nothing waits yet, but what the pinned main thread starts will have its one CPU."""
    if not process.busy or not main_was_pinned(process, sample):
        return None
    if process.bind == "strict":
        return None
    rivals = _rival_copies(process, sample)
    if rivals and len(process.busy) == 1:
        # A runtime that finds one CPU, and is given no count, makes a team of one.
        severity = FAULT if process.binding and not process.count() else ADVICE
        code, message = "narrowed-runtime", f"only one thread is busy, and {rivals}"
    else:
        theirs = [thread for thread in process.threads[1:] if thread.name not in protocol.WATCHER_NAMES]
        threads = sum(thread.mask == process.mask for thread in theirs)
        children = sum(p.parent == process.pid and p.mask == process.mask for p in sample.processes)
        if not threads + children:
            return None
        others = [
            counted(n, noun) for n, noun in ((threads, "other thread"), (children, "child process")) if n
        ]
        code, severity = "pinned-main", ADVICE
        message = (
            f"the main thread is pinned to CPU {process.mask}, and {' and '.join(others)} inherited that"
        )
    fix = _pinned_main(process, sample).fix
    return diagnose(code, severity, process, message, fix)
