"""Processes that compete for the same cores."""

from collections.abc import Iterator

from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, rerun
from ompplace._check.origins import is_engine, job_of, origin_of, workers_of
from ompplace._check.process import Process, cpus_of
from ompplace._check.rules.contention import (
    clusters,
    describe_stack,
    fair_share,
    main_was_pinned,
    on_siblings,
    smaller_teams,
    stacked_among,
)
from ompplace._check.rules.neighbours import bystanders_in
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet


def judge_rivalry(calm: list[Process], crowded: list[Process], sample: Sample) -> Iterator[Diagnosis]:
    """The `crowded` have a finding of their own, whose fix covers a rival from the same command."""
    processes = [process for process in sample.processes if process in calm or process in crowded]
    bystanders = bystanders_in(sample)
    for group in ([p for p in processes if p not in bystanders], [p for p in processes if p in bystanders]):
        for pids in clusters({process.pid: process.busy for process in group}, sample):
            found = _judge_cluster([sample.by_pid[pid] for pid in pids], sample) if len(pids) > 1 else None
            is_one_job = found and len({job_of(each, sample) for each in found.subjects}) == 1
            if found and not (is_one_job and any(each in crowded for each in found.subjects)):
                yield found


def _judge_cluster(cluster: list[Process], sample: Sample) -> Diagnosis | None:
    stacked = stacked_among([thread for process in cluster for thread in process.busy])
    rivals = [process for process in cluster if any(thread.pid == process.pid for thread in stacked)]
    if not rivals and (siblings := on_siblings(cluster, sample)):
        severity = FAULT if any(each.computes for each in cluster) else ADVICE
        return _explain_rivalry(cluster, siblings.evidence, severity, sample)
    if len(rivals) < 2:
        return None
    confined = sample.idle_cores(sample.reach(rivals[0]) - cpus_of(stacked))
    if not (confined or any(each.computes for each in rivals)):
        return None  # ordinary programs on a full machine, as under make -j
    teams = any(process.computes and len(process.busy) > 1 for process in rivals)
    placed = all(process.is_worker for process in rivals)
    severity = FAULT if (confined or teams or placed) and not _are_helpers(rivals, sample) else ADVICE
    return _explain_rivalry(rivals, describe_stack(stacked, rivals[0], sample), severity, sample)


def _are_helpers(rivals: list[Process], sample: Sample) -> bool:
    """Whether these are one worker and children of one thread each, which are meant to share its CPUs."""
    worker = next((p for p in sample.lineage(rivals[0]) if p.is_worker or p.is_plain), None)
    worker = worker and origin_of(worker, sample)
    return worker is not None and all(
        each is worker
        or (worker in sample.lineage(each) and len(each.busy) == 1 and each.mask == worker.mask)
        for each in rivals
    )


def _explain_rivalry(rivals: list[Process], evidence: str, severity: str, sample: Sample) -> Diagnosis:
    lineages = [sample.lineage(process) for process in rivals]
    common = next((p for p in lineages[0] if all(p in lineage for lineage in lineages)), None)
    cpus = CpuSet().union(*(cpus_of(process.busy) for process in rivals))
    commands = list({job_of(process, sample): origin_of(process, sample) for process in rivals}.values())
    code, own_fixes = "shared-cores", {}
    if row := next(filter(None, (process.own_pool for process in rivals)), None):
        evidence += f"; {row.name} sizes its own pool, by {row.own_setting}"
    if common and cpus <= common.mask and main_was_pinned(common, sample):
        code, fix = "pinned-main", rerun({"bind": None})
        evidence += f": they inherited the mask of the main thread of {common}, which is pinned there"
    elif len(commands) == 1 and is_engine(commands[0], sample):
        workers = workers_of(commands[0], sample)
        has_room = len(workers) < len(sample.cores(sample.reach(commands[0])))
        lacks_a_core = not commands[0].options.reserve and any(each in workers for each in rivals)
        fix = rerun({"reserve": 1} if has_room and lacks_a_core else {})
    elif len(commands) == 1 or (common and common.binding and common.uses_openmp):
        starter = commands[0] if len(commands) == 1 or not common else common
        if starter.binding and sum(len(process.busy) > 1 for process in rivals) > 1 and _are_piled(rivals):
            code = "piled-teams"
        fix = smaller_teams(starter, len(rivals), sample)
    else:
        for process in rivals:
            kin = [each for each in rivals if job_of(each, sample) == job_of(process, sample)]
            own_fixes[process.pid] = fair_share(kin, len(commands), sample)
        fix = own_fixes[rivals[0].pid]
        if len(commands) > len(sample.cores(sample.reach(commands[0]))):
            evidence += "; there are more of them than cores, so they have to take turns"
    return Diagnosis(
        code=code, severity=severity, subjects=tuple(rivals), evidence=evidence, fix=fix, own_fixes=own_fixes
    )


def _are_piled(rivals: list[Process]) -> bool:
    return all(any(len(thread.mask) == 1 for thread in process.busy) for process in rivals)
