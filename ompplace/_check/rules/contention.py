"""Signs that busy threads get in each other's way, in one process or across several."""

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, Fix, rerun
from ompplace._check.origins import origin_of, workers_of
from ompplace._check.process import GIVEN_WAY, Process, Thread, cpus_of, group_by_mask
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._text import brief, counted

_MOST_DEMAND = 1.1  # for each CPU. Threads that only wake for a moment add this much, and harm nobody.
_SAMPLING_ERROR = 0.15  # CPUs. A sample's edges can count a turn that is not in it.


def stacked_among(busy: list[Thread]) -> list[Thread]:
    """The threads confined to some set of CPUs that is too small for them, and waiting because of it."""
    by_mask = group_by_mask(busy)
    crowded: list[CpuSet] = []
    for mask in sorted(by_mask, key=len):
        # A crowd inside a wide mask is no evidence against the threads that can get away from it.
        within = [mask] if len(mask) == 1 else [m for m in by_mask if m <= mask and m not in crowded]
        inside = [thread for other in within for thread in by_mask[other]]
        demand = sum(thread.load + thread.waiting for thread in inside)
        if len(inside) > len(mask) and demand > _MOST_DEMAND * len(mask) + _SAMPLING_ERROR:
            crowded += within
    return [thread for mask in crowded for thread in by_mask[mask]]


def describe_stack(threads: list[Thread], process: Process, sample: Sample) -> str:
    cpus = cpus_of(threads)
    waiting = sum(thread.waiting for thread in threads) / len(threads)
    idle = len(sample.idle_cores(sample.reach(process)))
    return (
        f"{len(threads)} busy threads share {counted(len(cpus), 'CPU')} ({brief(cpus, 40)}) and wait "
        f"{waiting:.0%} of the time" + (f", with {counted(idle, 'core')} idle" if idle else "")
    )


def main_was_pinned(process: Process, sample: Sample) -> bool:
    """On one core, and not by a taskset of the whole process, which would leave no sign of more CPUs."""
    if len(sample.cores(process.mask)) != 1 or len(sample.cores(sample.reach(process))) < 2:
        return False
    if any(not thread.mask <= process.mask for thread in process.threads):
        return True
    may_be_planned = process.has_hidden_plan or process.variables.get(protocol.CPUS) == str(process.mask)
    return bool(process.binding and process.runtimes.copies) and not may_be_planned


def are_on_siblings(busy: list[Thread], sample: Sample) -> bool:
    return len(sample.cores(cpus_of(busy))) < len(busy) <= len(cpus_of(busy))


def on_siblings(processes: list[Process], sample: Sample) -> Diagnosis | None:
    """Busy threads that their masks keep on fewer cores than their number, while whole cores are idle."""
    first = processes[0]
    busy = [thread for process in processes for thread in process.busy]
    if not are_on_siblings(busy, sample):
        return None
    cores = sample.cores(cpus_of(busy))
    idle = sample.idle_cores(sample.reach(first)) - cores
    # With --smt all, the other cores are the other workers'.
    planned = first.variables.get(protocol.CPUS)
    if not idle or (planned and len(processes) == 1 and first.workers > 1):
        return None
    threads = min(len(busy), len(sample.cores(sample.reach(first))))
    return Diagnosis(
        code="sibling-threads",
        severity=FAULT if not planned and any(each.uses_openmp for each in processes) else ADVICE,
        subjects=(first,),
        evidence=f"{len(busy)} busy threads are on the SMT siblings of {counted(len(cores), 'core')} "
        f"(CPUs {brief(cpus_of(busy), 40)}), with {counted(len(idle), 'whole core')} idle",
        fix=rerun({"threads": threads, "smt": None}),
    )


def smaller_teams(process: Process, teams: int, sample: Sample) -> Fix:
    threads = max(1, len(sample.cores(process.planned or sample.reach(process))) // teams)
    return rerun({"bind": None, "threads": threads})


def fair_share(rivals: list[Process], jobs: int, sample: Sample) -> Fix:
    """What one job's owner can do alone. A small team takes idle cores, and several workers need a claim."""
    origin = origin_of(rivals[0], sample)
    cores = len(sample.cores(sample.reach(origin)))
    share = max(1, cores // jobs)
    if jobs > cores or origin.workers > 1 or len(workers_of(origin, sample)) > 1:
        return rerun({"claim": share, "wait": True})
    threads = min(share, sum(len(process.busy) for process in rivals))
    return rerun({"threads": threads, **dict.fromkeys(["cpus", "map", "near", "bind"])})


def clusters(busy: dict[int, list[Thread]], sample: Sample) -> list[list[int]]:
    """The groups of processes, by id, whose busy threads can meet on a core."""
    groups: list[tuple[set[CpuSet], list[int]]] = []
    for pid, threads in busy.items():
        cores, members = sample.cores(cpus_of(threads)), [pid]
        for other in [other for other in groups if not other[0].isdisjoint(cores)]:
            groups.remove(other)
            cores, members = cores | other[0], other[1] + members
        groups.append((cores, members))
    return [members for _, members in groups]


def is_set_aside(process: Process, sample: Sample) -> bool:
    """Whether ompplace has moved it to the reserved cores, which are there to be shared."""
    cpus = cpus_of(process.threads)
    if process.reserved or not any("/ompplace/_core." in path for path in process.files):
        return cpus == process.reserved
    # A manager, as in vLLM's plugin, moves its own process, and no variable shows that.
    family = [other for other in sample.tree_of(process) if other is not process]
    workers = [other for other in family if other.has_our_library and other.uses_openmp]
    is_apart = any(cpus.isdisjoint(cpus_of(worker.threads)) for worker in workers)
    return is_apart and not process.has_our_library and len(group_by_mask(process.threads)) == 1


def rivals_of(process: Process, sample: Sample) -> tuple[tuple[int, str], ...]:
    """The id and name of each process that its teams give way to. Too many threads make it its own rival."""
    if process.teams != GIVEN_WAY:
        return ()
    cpus = cpus_of(process.threads)
    rivals = [process] if len(process.busy) > len(cpus) else []
    rivals += [
        p for p in sample.processes if p is not process and any(thread.cpu in cpus for thread in p.busy)
    ]
    strangers = [
        (each.pid, each.name) for each in sample.neighbours if each.running & cpus and each.pid != process.pid
    ]
    return (*((each.pid, each.title or each.name) for each in rivals), *strangers)
