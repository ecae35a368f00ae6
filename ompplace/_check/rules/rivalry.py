"""Processes that compete for the same cores."""

from __future__ import annotations

from collections.abc import Iterator

from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis
from ompplace._check.fixes import Fix, move, origin, rerun, together
from ompplace._check.process import Process, cpus_of
from ompplace._check.rules.contention import (
    describe_stack,
    floating_teams,
    main_was_pinned,
    on_siblings,
    stacked_among,
)
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet
from ompplace._text import brief


def judge_rivalry(processes: list[Process], sample: Sample) -> Iterator[Diagnosis]:
    for cluster in _clusters(processes, sample):
        stacked = stacked_among([thread for process in cluster for thread in process.busy])
        rivals = [process for process in cluster if any(thread.pid == process.pid for thread in stacked)]
        if not rivals and (siblings := on_siblings(cluster, sample)):
            rivals, severity = cluster, FAULT if any(map(sample.uses_openmp, cluster)) else ADVICE
            evidence = siblings.evidence
        elif rivals:
            confined = sample.idle_cores(sample.reach(rivals[0]) - cpus_of(stacked))
            teams = any(sample.uses_openmp(process) and len(process.busy) > 1 for process in rivals)
            placed = all(process.is_worker for process in rivals)
            if not (confined or any(map(sample.uses_openmp, rivals))):
                continue  # ordinary programs on a full machine, as under make -j
            severity = FAULT if (confined or teams or placed) and not _are_helpers(rivals, sample) else ADVICE
            evidence = describe_stack(stacked, rivals[0], sample)
        if len(rivals) > 1:
            yield _explain_rivalry(rivals, evidence, severity, sample)


def _are_helpers(rivals: list[Process], sample: Sample) -> bool:
    """Whether these are one worker and children of one thread each, which are meant to share its CPUs."""
    worker = next((p for p in sample.lineage(rivals[0]) if p.is_worker), None)
    worker = worker and origin(worker, sample)
    return worker is not None and all(
        each is worker
        or (worker in sample.lineage(each) and len(each.busy) == 1 and each.mask == worker.mask)
        for each in rivals
    )


def _clusters(processes: list[Process], sample: Sample) -> list[list[Process]]:
    """The groups of several processes whose busy threads can meet on a core."""
    clusters: list[tuple[set[CpuSet], list[Process]]] = []
    for process in processes:
        cores, members = sample.cores(cpus_of(process.busy)), [process]
        for other in [other for other in clusters if not other[0].isdisjoint(cores)]:
            clusters.remove(other)
            cores, members = cores | other[0], other[1] + members
        clusters.append((cores, members))
    return [members for _, members in clusters if len(members) > 1]


def _explain_rivalry(rivals: list[Process], evidence: str, severity: str, sample: Sample) -> Diagnosis:
    lineages = [sample.lineage(process) for process in rivals]
    common = next((p for p in lineages[0] if all(p in lineage for lineage in lineages)), None)
    cpus = CpuSet().union(*(cpus_of(process.busy) for process in rivals))
    origins = list({each.pid: each for each in (origin(process, sample) for process in rivals)}.values())
    if common and cpus <= common.mask and main_was_pinned(common, sample):
        code, fix = "pinned-main", rerun(common, sample)
        evidence += f": they inherited the mask of the main thread of {common}, which is pinned there"
    elif common and (len(origins) == 1 or (common.binding and sample.uses_openmp(common))):
        piled = common.binding and sum(len(process.busy) > 1 for process in rivals) > 1
        code, fix = "piled-teams" if piled else "shared-cores", floating_teams(common, len(rivals), sample)
    elif len(origins) <= len(sample.reach(rivals[0])):
        lines = [rerun(each, sample, "-n", len(origins), "--rank", rank) for rank, each in enumerate(origins)]
        code, fix = "shared-cores", together(lines)
    else:
        code, fix = "shared-cores", together(rerun(each, sample, "--claim 1 --wait") for each in origins)
        evidence += "; there are more of them than CPUs, so they have to take turns"
    return Diagnosis(code=code, severity=severity, subjects=tuple(rivals), evidence=evidence, fix=fix)


def judge_neighbours(sample: Sample) -> Iterator[Diagnosis]:
    teams = [process for process in sample.processes if sample.uses_openmp(process) and process.busy]
    used = CpuSet().union(*sample.cores(CpuSet(t.cpu for process in teams for t in process.busy)))
    for process in teams:
        # A team with room to spare is moved out of the way by the kernel.
        roomy = len(cpus_of(process.busy)) > len(process.busy)
        fixed = [thread for thread in process.busy if not roomy or len(sample.cores(thread.mask)) == 1]
        cores = CpuSet().union(*sample.cores(cpus_of(fixed)))
        for neighbour in sample.neighbours:
            met = CpuSet(neighbour.threads.values()) & cores
            if not met:
                continue
            waiting = max(thread.waiting for thread in fixed)
            free = sample.reach(process) - used - cores
            yield Diagnosis(
                code="busy-neighbour",
                severity=FAULT if waiting >= 0.25 and len(process.busy) > 1 else ADVICE,
                subjects=(process,),
                neighbour=neighbour.pid,
                evidence=f"process {neighbour.pid} ({neighbour.name}) is {neighbour.load:.0%} "
                f"busy on CPU {brief(met, 40)}, a core of the team, whose thread waits "
                f"{waiting:.0%} of the time",
                fix=move(neighbour.pid, free)
                if free
                else Fix(line=f"chrt -a --idle -p 0 {neighbour.pid}", restarts=False),
            )
