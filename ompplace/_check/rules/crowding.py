"""Threads of one process that get in each other's way, and the likeliest cause."""

from __future__ import annotations

from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose
from ompplace._check.fixes import move, rerun
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import (
    describe_stack,
    floating_teams,
    main_was_pinned,
    on_siblings,
    stacked_among,
)
from ompplace._check.rules.rivalry import judge_neighbours, judge_rivalry
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._text import counted


def judge_crowding(sample: Sample) -> Iterator[Diagnosis]:
    calm = []
    for process in sample.processes:
        stacked = stacked_among(process.busy)
        found = _explain_stack(process, stacked, sample) if stacked else on_siblings([process], sample)
        if found is None:
            calm.append(process)
            found = _latent_pinning(process, sample)
        if found:
            yield found
    yield from judge_rivalry([process for process in calm if process.busy], sample)
    yield from judge_neighbours(sample)


def _rival_copies(process: Process, sample: Sample) -> str | None:
    copies = sample.mapped[process.pid].in_use
    # Under ompplace each copy is shown the whole mask.
    if len(copies) < 2 or any(map(protocol.is_our_library, process.files)):
        return None
    return (
        f"{' and '.join(map(str, copies))} are separate OpenMP runtimes; the main thread was pinned to CPU "
        f"{process.mask} for the first, so that is the only CPU that a later one finds"
    )


def _explain_stack(process: Process, stacked: list[Thread], sample: Sample) -> Diagnosis | None:
    evidence, cpus = describe_stack(stacked, process, sample), cpus_of(stacked)
    code, severity, cause, fix = "stacked-threads", FAULT, "", rerun(process, sample)
    teams = _team_count(process, stacked)
    if cpus <= process.mask and main_was_pinned(process, sample):
        rivals = _rival_copies(process, sample)
        code = "narrowed-runtime" if rivals else "pinned-main"
        cause = f": {rivals or 'they inherited the mask of the main thread, which is pinned there'}"
    elif teams > 1:
        code, cause = "piled-teams", f": {teams} teams each start on the first places of {process.binding[0]}"
        fix = floating_teams(process, teams, sample)
    elif not sample.uses_openmp(process):
        if sample.reach(process) <= cpus:
            return None  # An ordinary program may well run more threads than the machine has CPUs.
        severity = FAULT if sample.idle_cores(sample.reach(process) - cpus) else ADVICE
        fix = move(process.pid, sample.reach(process))
    elif _takes_turns_with_blas(process, cpus):
        severity, cause = (
            ADVICE,
            ": OpenBLAS has its own pool, and each pool spins while another works",
        )
        fix = rerun(process, sample, inside=f"env {protocol.OPENBLAS_NUM_THREADS}=1")
    elif (size := process.count()) and len(process.busy) >= 2 * size:
        cause = f": there are several teams of {size}"
        fix = floating_teams(process, len(process.busy) // size, sample)
    return diagnose(code, severity, process, evidence + cause, fix)


def _takes_turns_with_blas(process: Process, cpus: CpuSet) -> bool:
    """Whether pools that each fit the CPUs explain the crowd. numpy and scipy bring one each."""
    pools = 1 + sum("openblas" in path.rpartition("/")[2] for path in process.files)
    return pools > 1 and process.count() <= len(cpus) and len(process.busy) <= 1 + pools * (len(cpus) - 1)


def _team_count(process: Process, stacked: list[Thread]) -> int:
    """How many teams are on the same places, as far as that can be told."""
    if not process.binding or process.count() == len(process.busy) <= len(stacked):
        return 1
    masks = [thread.mask for thread in stacked]
    return masks.count(min(masks, key=len))


def _latent_pinning(process: Process, sample: Sample) -> Diagnosis | None:
    """Nothing waits yet, but what the pinned main thread starts will have its one CPU."""
    if not process.busy or not main_was_pinned(process, sample):
        return None
    if process.variables.get(protocol.BIND) == "strict":
        return None
    rivals = _rival_copies(process, sample)
    if rivals and len(process.busy) == 1:
        # A runtime that finds one CPU, and is given no count, makes a team of one.
        severity = FAULT if process.binding and not process.count() else ADVICE
        code, message = "narrowed-runtime", f"only one thread is busy, and {rivals}"
    else:
        threads = sum(thread.mask == process.mask for thread in process.threads[1:])
        children = sum(p.parent == process.pid and p.mask == process.mask for p in sample.processes)
        if not threads + children:
            return None
        heirs = [
            counted(n, noun) for n, noun in ((threads, "other thread"), (children, "child process")) if n
        ]
        code, severity = "pinned-main", ADVICE
        message = f"the main thread is pinned to CPU {process.mask}, and {' and '.join(heirs)} inherited that"
    return diagnose(code, severity, process, message, rerun(process, sample))
