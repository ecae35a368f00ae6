"""Applies the rules to a sample, and puts their diagnoses into words and plain data."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping

from ompplace._check.diagnosis import CODES, FAULT, RUINOUS, Diagnosis, Fix
from ompplace._check.jobs import jobs_in
from ompplace._check.lines import cell_line, restart_line
from ompplace._check.offers import Offers
from ompplace._check.origins import is_notebook, job_of, origin_of
from ompplace._check.process import Process, Thread, cpus_of, group_by_mask
from ompplace._check.report import Finding, ProcessReport, Report, ThreadGroup
from ompplace._check.rules.contention import rivals_of
from ompplace._check.rules.crowding import judge_crowding
from ompplace._check.rules.drift import judge_drift
from ompplace._check.rules.neighbours import judge_neighbours
from ompplace._check.rules.preloads import judge_preloads
from ompplace._check.rules.resources import judge_nodes, judge_paging, judge_quota
from ompplace._check.rules.variables import judge_variables
from ompplace._check.sample import Sample
from ompplace._plan import Placement
from ompplace._record import Record
from ompplace._text import brief


class Examination(Record):
    """A report, and what else it takes to draw it. `diagnoses` is in the order of the report's findings."""

    report: Report
    diagnoses: list[Diagnosis]
    sample: Sample


def _group(threads: list[Thread], pinned: bool) -> ThreadGroup:
    names = Counter(thread.name for thread in sorted(threads, key=lambda thread: not thread.busy))
    return ThreadGroup(
        names=tuple(names.items()),
        cpus=cpus_of(threads),
        pinned=pinned,
        threads=len(threads),
        busy=sum(thread.busy for thread in threads),
        load=round(sum(thread.load for thread in threads), 2),
        waiting=round(sum(thread.waiting for thread in threads), 2),
        busy_load=round(sum(thread.load for thread in threads if thread.busy), 2),
        busy_waiting=round(sum(thread.waiting for thread in threads if thread.busy), 2),
    )


def _describe_process(process: Process, sample: Sample) -> ProcessReport:
    by_mask = group_by_mask(process.threads)
    alone = [by_mask.pop(mask)[0] for mask in list(by_mask) if len(mask) == 1 == len(by_mask[mask])]
    groups = [_group(threads, False) for threads in by_mask.values()]
    if alone:
        groups.append(_group(alone, True))
    return ProcessReport(
        pid=process.pid,
        parent=process.parent,
        name=process.name,
        title=process.title,
        teams=process.teams,
        rivals=rivals_of(process, sample),
        mask=process.mask,
        threads=len(process.threads),
        busy=len(process.busy),
        load=round(sum(thread.load for thread in process.threads), 2),
        groups=tuple(sorted(groups, key=lambda group: -group.busy)),
        runtimes=tuple(
            {
                "path": copy.path,
                "family": copy.family,
                "owner": copy.owner,
                "version": copy.version,
                "preloaded": copy.is_preloaded,
                "in_use": copy.is_in_use,
                "pool": copy.pool,
            }
            for copy in process.runtimes.copies
        ),
        memory=dict(sorted(process.memory.items())),
        variables=dict(sorted(process.variables.items())),
    )


def _worst_first(diagnoses: list[Diagnosis], sample: Sample) -> list[Diagnosis]:
    """By the CPUs that each command loses, and within a command, causes before their effects."""
    harm: dict[object, dict[int, float]] = {}
    for each in diagnoses:
        for process in each.subjects:
            lost = sum(thread.waiting for thread in process.busy)
            by_process = harm.setdefault(job_of(each.subjects[0], sample), {})
            by_process[process.pid] = math.inf if each.code in RUINOUS else by_process.get(process.pid, lost)

    def rank(each: Diagnosis) -> tuple[bool, float, int]:
        lost = sum(harm[job_of(each.subjects[0], sample)].values())
        return each.severity != FAULT, -lost, list(CODES).index(each.code)

    return sorted(diagnoses, key=rank)


def _findings(diagnoses: list[Diagnosis], sample: Sample) -> list[tuple[Finding, Diagnosis]]:
    """A pool's workers have the same trouble, which needs saying once."""
    fixes: dict[object, list[tuple[Process, Fix]]] = {}
    for each in diagnoses:
        for process in () if each.fix.line else each.subjects:
            fixes.setdefault(job_of(process, sample), []).append(
                (process, each.own_fixes.get(process.pid, each.fix))
            )
    offers = Offers(sample)
    merged: dict[object, tuple[Finding, Diagnosis]] = {}
    for each in diagnoses:
        jobs = {job_of(process, sample): origin_of(process, sample) for process in each.subjects}
        by_line: dict[tuple[str, bool], list[Process]] = {}
        live = offers.line_for(each)
        for job, origin in jobs.items():
            line = each.fix.line
            if (
                not line
                and is_notebook(origin)
                and not any(fix.variables or fix.first for _, fix in fixes[job])
            ):
                line = live or cell_line(origin, each.own_fixes.get(origin.pid, each.fix))
            by_line.setdefault((line or restart_line(origin, fixes[job], sample), not line), []).append(
                origin
            )
        for (line, restart), origins in by_line.items():
            finding = Finding(
                code=each.code,
                severity=each.severity,
                pids=each.pids,
                message=_message(each),
                fix=line,
                restart=restart,
                live=live,
                commands=tuple(origin.pid for origin in origins) if restart else (),
            )
            key = each.code, each.severity, line, *jobs
            merged[key] = _merge(merged[key], each, live) if key in merged else (finding, each)
    return list(merged.values())


def _merge(
    earlier: tuple[Finding, Diagnosis], later: Diagnosis, live: str | None
) -> tuple[Finding, Diagnosis]:
    finding, first = earlier
    both = first._replace(also=(*first.also, *(pid for pid in later.pids if pid not in first.pids)))
    return finding._replace(pids=both.pids, live=finding.live or live), both


def _message(diagnosis: Diagnosis) -> str:
    first, *others = diagnosis.subjects
    ids = brief(", ".join(str(process.pid) for process in diagnosis.subjects), 50)
    return f"processes {ids}: {diagnosis.evidence}" if others else f"{first}: {diagnosis.evidence}"


def _blind_spots(sample: Sample, diagnoses: list[Diagnosis]) -> Iterator[str]:
    wiped = [str(each.pid) for each in sample.processes if each.is_wiped and each.runtimes.copies]
    if wiped:
        yield (
            f"a title has overwritten the variables of process {brief(', '.join(wiped), 40)}, so a "
            "preload is inferred from the maps and the parent, and places and counts may be unknown; "
            "SPT_NOENV=1 keeps them"
        )
    has_fault = any(each.severity == FAULT for each in diagnoses)
    if any(process.busy for process in sample.others):
        how = (
            "`ompplace check --all` judges them too"
            if os.geteuid() == 0
            else "root can judge them with --all"
        )
        yield f"other users' jobs are only listed; {how}"
    if sample.is_survey and not sample.processes:
        yield "none of your processes is busy"
    elif not has_fault and not any(process.busy for process in sample.processes):
        yield "no thread was busy, so the placement could not be judged; check again while the work runs"


def judge(sample: Sample, plans: Mapping[int, Placement] = {}) -> Examination:
    """`plans` has the placements that some processes are known to have."""
    diagnoses = [*judge_crowding(sample), *judge_neighbours(sample), *judge_quota(sample)]
    for process in sample.processes:
        diagnoses += judge_preloads(process, sample)
        diagnoses += judge_drift(process, sample, plans.get(process.pid))
        diagnoses += judge_nodes(process, sample)
        diagnoses += judge_paging(process, sample)
        diagnoses += judge_variables(process)
    found = _findings(_worst_first(diagnoses, sample), sample)
    return Examination(
        report=Report(
            findings=tuple(finding for finding, _ in found),
            processes=tuple(_describe_process(process, sample) for process in sample.processes),
            notes=(*sample.notes, *_blind_spots(sample, diagnoses)),
            seconds=round(sample.seconds, 3),
            jobs=jobs_in(sample) if sample.is_survey else (),
        ),
        diagnoses=[diagnosis for _, diagnosis in found],
        sample=sample,
    )
