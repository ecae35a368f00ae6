"""Threads of one process that get in each other's way, and the likeliest cause."""

from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, Fix, diagnose, move, rerun
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import (
    describe_stack,
    floating_teams,
    is_set_aside,
    main_was_pinned,
    on_siblings,
    stacked_among,
)
from ompplace._check.rules.drift import is_off_its_plan
from ompplace._check.rules.pools import judge_own_pool
from ompplace._check.rules.rivalry import judge_rivalry
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._text import counted

# Without the options that can bring such a crowd about.
_AFRESH = dict.fromkeys(["bind", "threads", "inherit"])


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
        if found := found or _latent_pinning(process, sample):
            yield found
    yield from judge_rivalry(calm, crowded, sample)


def _rival_copies(process: Process, sample: Sample) -> str | None:
    copies = process.runtimes.in_use
    # Under ompplace each copy is shown the whole mask.
    if len(copies) < 2 or process.has_our_library:
        return None
    return (
        f"{' and '.join(map(str, copies))} are separate OpenMP runtimes; the main thread was pinned to CPU "
        f"{process.mask} for the first, so that is the only CPU that a later one finds"
    )


def _explain_stack(process: Process, stacked: list[Thread], sample: Sample) -> Diagnosis | None:
    evidence, cpus = describe_stack(stacked, process, sample), cpus_of(stacked)
    code, severity, cause, fix = "stacked-threads", FAULT, "", rerun(_AFRESH)
    teams, size = _team_count(process, stacked), process.count()
    if cpus <= process.mask and main_was_pinned(process, sample):
        rivals = _rival_copies(process, sample)
        code = "narrowed-runtime" if rivals else "pinned-main"
        cause = f": {rivals or 'they inherited the mask of the main thread, which is pinned there'}"
    elif _is_one_team(process) and not _takes_turns_with_blas(process, cpus):
        code, (cause, fix) = "oversized-team", _smaller_team(process, sample)
    elif teams > 1:
        code, cause = "piled-teams", f": {teams} teams each start on the first places of {process.binding[0]}"
        fix = floating_teams(process, teams, sample)
    elif not process.uses_openmp:
        if sample.reach(process) <= cpus:
            return None  # An ordinary program may well run more threads than the machine has CPUs.
        severity = FAULT if sample.idle_cores(sample.reach(process) - cpus) else ADVICE
        fix = move(process.pid, sample.reach(process))
    elif _takes_turns_with_blas(process, cpus):
        severity, cause = (
            ADVICE,
            ": OpenBLAS has its own pool, and each pool spins while another works",
        )
        fix = rerun(inner_variables={protocol.OPENBLAS_NUM_THREADS: "1"})
    elif size and len(process.busy) >= 2 * size:
        cause = f": there are several teams of {size}"
        fix = floating_teams(process, len(process.busy) // size, sample)
    return diagnose(code, severity, process, evidence + cause, fix)


def _takes_turns_with_blas(process: Process, cpus: CpuSet) -> bool:
    """Whether pools that each fit the CPUs explain the crowd. numpy and scipy bring one each."""
    pools = 1 + sum("openblas" in path.rpartition("/")[2] for path in process.files)
    return pools > 1 and process.count() <= len(cpus) and len(process.busy) <= 1 + pools * (len(cpus) - 1)


def _is_one_team(process: Process) -> bool:
    """A runtime deals out a large team in the order of its threads, some to each place and then the rest."""
    busy = sorted(process.busy, key=lambda thread: thread.tid)
    masks = [thread.mask for thread in busy]
    if len(busy) <= len(process.planned or process.listed):
        return False
    places = list(dict.fromkeys(masks))
    each, rest = divmod(len(masks), len(places))
    has_leader = busy[0].tid == process.pid or len(places) > 2
    if process.is_planned and process.bind != "strict":
        # Our library pins a team's first threads after its leader, and the rest float.
        pinned = [at for at, mask in enumerate(masks) if mask != process.mask]
        is_dealt = bool(pinned) and pinned == list(range(1, len(places)))
        return (is_dealt and has_leader) or bool(process.count() and len(busy) % process.count())
    dealt = [place for place in places for _ in range(each)] + places[:rest]
    is_dealt = masks in (dealt, sorted(masks, key=places.index))
    return bool(process.binding) and len(places) > 1 and is_dealt and has_leader


def _smaller_team(process: Process, sample: Sample) -> tuple[str, Fix]:
    places = len(process.planned or cpus_of(process.busy))
    cause = f": one team of {len(process.busy)} has only {counted(places, 'place')}"
    limit = len(process.planned or sample.cores(sample.reach(process)))
    if process.count() == len(process.busy):
        return cause, rerun({"threads": limit})
    cause += "; the program sets that count itself, so it is best lowered there"
    return cause, rerun(inner_variables={protocol.OMP_THREAD_LIMIT: str(limit)})


def _team_count(process: Process, stacked: list[Thread]) -> int:
    """How many teams are on the same places, as far as that can be told."""
    is_filtered = process.has_our_library and process.bind == "threads"
    if not process.binding or is_filtered or process.count() == len(process.busy) <= len(stacked):
        return 1
    masks = [thread.mask for thread in stacked]
    return masks.count(min(masks, key=len))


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
    return diagnose(code, severity, process, message, rerun(_AFRESH))
