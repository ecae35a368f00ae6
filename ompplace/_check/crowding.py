"""Busy threads that get in each other's way, and the likeliest cause."""

from __future__ import annotations

from collections.abc import Iterator

from ompplace._check.fixes import origin, rerun
from ompplace._check.procfs import Process, Thread
from ompplace._check.report import Finding
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._text import brief, counted


def judge_crowding(sample: Sample) -> Iterator[Finding]:
    calm = []
    for process in sample.processes:
        stacked = _stacked(process.busy)
        finding = _explain_stack(process, stacked, sample) if stacked else _siblings([process], sample)
        if finding is None:
            calm.append(process)
            finding = _latent_pinning(process, sample)
        if finding:
            yield finding
    yield from _between_processes([process for process in calm if process.busy], sample)
    yield from _neighbours(sample)


def _cpus(threads: list[Thread]) -> CpuSet:
    return CpuSet().union(*{thread.mask for thread in threads})


def _stacked(busy: list[Thread]) -> list[Thread]:
    """The threads confined to some set of CPUs that is too small for them, and waiting because of it."""
    by_mask: dict[CpuSet, list[Thread]] = {}
    for thread in busy:
        by_mask.setdefault(thread.mask, []).append(thread)
    crowded: list[CpuSet] = []
    for mask in sorted(by_mask, key=len):
        # A crowd inside a wide mask is no evidence against the threads that can get away from it.
        within = [mask] if len(mask) == 1 else [m for m in by_mask if m <= mask and m not in crowded]
        inside = [thread for other in within for thread in by_mask[other]]
        if len(inside) > len(mask) and sum(t.load + t.waiting for t in inside) > 1.1 * len(mask) + 0.15:
            crowded += within
    return [thread for mask in crowded for thread in by_mask[mask]]


def _evidence(threads: list[Thread], process: Process, sample: Sample) -> str:
    cpus = _cpus(threads)
    waiting = sum(thread.waiting for thread in threads) / len(threads)
    idle = len(sample.idle_cores(sample.reach(process)))
    return (
        f"{len(threads)} busy threads share {counted(len(cpus), 'CPU')} ({brief(cpus, 40)}) and wait "
        f"{waiting:.0%} of the time" + (f", with {counted(idle, 'core')} idle" if idle else "")
    )


def _main_was_pinned(process: Process, sample: Sample) -> bool:
    """On one core, and not by a taskset of the whole process, which would leave no sign of more CPUs."""
    if len(sample.cores(process.mask)) != 1 or len(sample.cores(sample.reach(process))) < 2:
        return False
    if any(not thread.mask <= process.mask for thread in process.threads):
        return True
    planned = process.variables.get("OMPPLACE_CPUS")
    return bool(process.binding and sample.mapped[process.pid].copies) and planned != str(process.mask)


def _rival_copies(process: Process, sample: Sample) -> str | None:
    copies = sample.mapped[process.pid].in_use
    # Under `--bind strict` each copy is shown the whole mask.
    if len(copies) < 2 or any("libompplace-worker" in path for path in process.files):
        return None
    return (
        f"{' and '.join(map(str, copies))} are separate OpenMP runtimes; the main thread was pinned to CPU "
        f"{process.mask} for the first, so that is the only CPU that a later one finds"
    )


def _explain_stack(process: Process, stacked: list[Thread], sample: Sample) -> Finding:
    evidence, cpus = f"{process}: {_evidence(stacked, process, sample)}", _cpus(stacked)
    code, severity, cause, fix = "stacked-threads", "fault", "", rerun(process, sample)
    teams = _team_count(process, stacked)
    if cpus <= process.mask and _main_was_pinned(process, sample):
        rivals = _rival_copies(process, sample)
        code = "narrowed-runtime" if rivals else "pinned-main"
        cause = f": {rivals or 'they inherited the mask of the main thread, which is pinned there'}"
    elif teams > 1:
        code, cause = "piled-teams", f": {teams} teams each start on the first places of {process.binding[0]}"
        fix = _floating_teams(process, teams, sample)
    elif not sample.uses_openmp(process):
        # An ordinary program may well run more threads than a full machine has CPUs.
        severity = "fault" if sample.idle_cores(sample.reach(process) - cpus) else "advice"
        if sample.reach(process) - cpus:
            fix = f"taskset -a -p -c {sample.reach(process)} {process.pid}"
    elif (size := _team_size(process)) and len(process.busy) >= 2 * size:
        cause = f": there are several teams of {size}"
        fix = _floating_teams(process, len(process.busy) // size, sample)
    return Finding(
        code=code,
        severity=severity,
        pids=(process.pid,),
        message=evidence + cause,
        fix=fix,
        restart=not fix.startswith("taskset"),
    )


def _team_size(process: Process) -> int:
    text = process.variables.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and len(text) < 9 else 0


def _team_count(process: Process, stacked: list[Thread]) -> int:
    """How many teams are on the same places, as far as that can be told."""
    if not process.binding or _team_size(process) == len(process.busy) <= len(stacked):
        return 1
    masks = [thread.mask for thread in stacked]
    return masks.count(min(masks, key=len))


def _floating_teams(process: Process, teams: int, sample: Sample) -> str:
    threads = max(1, len(sample.cores(sample.reach(process))) // teams)
    return rerun(process, sample, "--bind worker --threads", threads)


def _latent_pinning(process: Process, sample: Sample) -> Finding | None:
    """Nothing waits yet, but what the pinned main thread starts will have its one CPU."""
    if not process.busy or not _main_was_pinned(process, sample):
        return None
    if process.variables.get("OMPPLACE_BIND") == "strict":
        return None
    rivals = _rival_copies(process, sample)
    if rivals and len(process.busy) == 1:
        # A runtime that finds one CPU, and is given no count, makes a team of one.
        severity = "fault" if process.binding and not _team_size(process) else "advice"
        code, message = "narrowed-runtime", f"only one thread is busy, and {rivals}"
    else:
        threads = sum(thread.mask == process.mask for thread in process.threads[1:])
        children = sum(p.parent == process.pid and p.mask == process.mask for p in sample.processes)
        if not threads + children:
            return None
        heirs = [
            counted(n, noun) for n, noun in ((threads, "other thread"), (children, "child process")) if n
        ]
        code, severity = "pinned-main", "advice"
        message = f"the main thread is pinned to CPU {process.mask}, and {' and '.join(heirs)} inherited that"
    fix = rerun(process, sample)
    return Finding(
        code=code, severity=severity, pids=(process.pid,), message=f"{process}: {message}", fix=fix
    )


def _siblings(processes: list[Process], sample: Sample) -> Finding | None:
    """Busy threads that their masks keep on fewer cores than their number, while whole cores are idle."""
    first = processes[0]
    busy = [thread for process in processes for thread in process.busy]
    cores = sample.cores(_cpus(busy))
    if not len(cores) < len(busy) <= len(_cpus(busy)):
        return None
    idle = sample.idle_cores(sample.reach(first)) - cores
    # With --smt all, the other cores are the other workers'.
    planned = first.variables.get("OMPPLACE_CPUS")
    if not idle or (planned and len(processes) == 1 and first.variables.get("OMPPLACE_WORKERS") != "1"):
        return None
    threads = min(len(busy), len(sample.cores(sample.reach(first))))
    return Finding(
        code="sibling-threads",
        severity="fault" if not planned and any(map(sample.uses_openmp, processes)) else "advice",
        pids=(first.pid,),
        message=f"{first}: {len(busy)} busy threads are on the SMT siblings of {counted(len(cores), 'core')} "
        f"(CPUs {brief(_cpus(busy), 40)}), with {counted(len(idle), 'whole core')} idle",
        fix=rerun(first, sample, "--threads", threads),
    )


def _between_processes(processes: list[Process], sample: Sample) -> Iterator[Finding]:
    for cluster in _clusters(processes, sample):
        stacked = _stacked([thread for process in cluster for thread in process.busy])
        rivals = [process for process in cluster if any(thread.pid == process.pid for thread in stacked)]
        if not rivals and (siblings := _siblings(cluster, sample)):
            rivals, severity = cluster, "fault" if any(map(sample.uses_openmp, cluster)) else "advice"
            evidence = siblings.message.removeprefix(f"{cluster[0]}: ")
        elif rivals:
            confined = sample.idle_cores(sample.reach(rivals[0]) - _cpus(stacked))
            teams = any(sample.uses_openmp(process) and len(process.busy) > 1 for process in rivals)
            placed = all("OMPPLACE_THREADS" in process.variables for process in rivals)
            severity = "fault" if confined or teams or placed else "advice"
            evidence = _evidence(stacked, rivals[0], sample)
        if len(rivals) > 1:
            yield _explain_rivalry(rivals, evidence, severity, sample)


def _clusters(processes: list[Process], sample: Sample) -> list[list[Process]]:
    """The groups of several processes whose busy threads can meet on a core."""
    clusters: list[tuple[set[CpuSet], list[Process]]] = []
    for process in processes:
        cores, members = sample.cores(_cpus(process.busy)), [process]
        for other in [other for other in clusters if not other[0].isdisjoint(cores)]:
            clusters.remove(other)
            cores, members = cores | other[0], other[1] + members
        clusters.append((cores, members))
    return [members for _, members in clusters if len(members) > 1]


def _explain_rivalry(rivals: list[Process], evidence: str, severity: str, sample: Sample) -> Finding:
    pids = tuple(process.pid for process in rivals)
    names = f"processes {brief(', '.join(map(str, pids)), 50)}"
    lineages = [sample.lineage(process) for process in rivals]
    common = next((p for p in lineages[0] if all(p in lineage for lineage in lineages)), None)
    cpus = CpuSet().union(*(_cpus(process.busy) for process in rivals))
    origins = list({each.pid: each for each in (origin(process, sample) for process in rivals)}.values())
    if common and cpus <= common.mask and _main_was_pinned(common, sample):
        code, fix = "pinned-main", rerun(common, sample)
        evidence += f": they inherited the mask of the main thread of {common}, which is pinned there"
    elif common and (len(origins) == 1 or (common.binding and sample.uses_openmp(common))):
        code, fix = (
            "piled-teams" if common.binding else "shared-cores",
            _floating_teams(common, len(rivals), sample),
        )
    elif len(origins) <= len(sample.reach(rivals[0])):
        lines = [rerun(each, sample, "-n", len(origins), "--rank", rank) for rank, each in enumerate(origins)]
        code, fix = "shared-cores", " & ".join(lines)
    else:
        code, fix = "shared-cores", f"kill {' '.join(map(str, pids[len(sample.reach(rivals[0])) :]))}"
        evidence += "; there are more of them than CPUs, so some have to go"
    message = f"{names}: {evidence}"
    restart = not fix.startswith("kill")
    return Finding(code=code, severity=severity, pids=pids, message=message, fix=fix, restart=restart)


def _neighbours(sample: Sample) -> Iterator[Finding]:
    teams = [process for process in sample.processes if sample.uses_openmp(process) and process.busy]
    used = CpuSet().union(*sample.cores(CpuSet(t.cpu for process in teams for t in process.busy)))
    for process in teams:
        # A team with room to spare is moved out of the way by the kernel.
        roomy = len(_cpus(process.busy)) > len(process.busy)
        fixed = [thread for thread in process.busy if not roomy or len(sample.cores(thread.mask)) == 1]
        cores = CpuSet().union(*sample.cores(_cpus(fixed)))
        for neighbour in sample.neighbours:
            met = CpuSet(neighbour.threads.values()) & cores
            if not met:
                continue
            waiting = max(thread.waiting for thread in fixed)
            free = sample.reach(process) - used - cores
            yield Finding(
                code="busy-neighbour",
                severity="fault" if waiting >= 0.25 and len(process.busy) > 1 else "advice",
                pids=(process.pid, neighbour.pid),
                message=f"{process}: process {neighbour.pid} ({neighbour.name}) is {neighbour.load:.0%} "
                f"busy on CPU {brief(met, 40)}, a core of the team, whose thread waits "
                f"{waiting:.0%} of the time",
                fix=f"taskset -a -p -c {free} {neighbour.pid}"
                if free
                else f"chrt -a --idle -p 0 {neighbour.pid}",
                restart=False,
            )
