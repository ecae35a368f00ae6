"""Puts a sample and the rules' diagnoses into words and plain data."""

from __future__ import annotations

from collections import Counter

from ompplace._check.diagnosis import FAULT, Diagnosis
from ompplace._check.fixes import Fix
from ompplace._check.process import Process, Thread, cpus_of, group_by_mask
from ompplace._check.report import Finding, ProcessReport, Report, ThreadGroup
from ompplace._check.sample import Sample
from ompplace._record import Record
from ompplace._text import brief
from ompplace._topology import Topology


class Examination(Record):
    """A report, and what else it takes to draw it. `diagnoses` is in the order of the report's findings."""

    report: Report
    diagnoses: list[Diagnosis]
    topology: Topology
    busy_threads: dict[int, int]  # by the CPU that they were last on
    cpu_load: dict[int, float]


def _group(threads: list[Thread], pinned: bool) -> ThreadGroup:
    return ThreadGroup(
        cpus=cpus_of(threads),
        pinned=pinned,
        threads=len(threads),
        busy=sum(thread.busy for thread in threads),
        load=round(sum(thread.load for thread in threads), 2),
        waiting=round(sum(thread.waiting for thread in threads), 2),
    )


def _describe_process(process: Process, sample: Sample) -> ProcessReport:
    by_mask = group_by_mask(process.threads)
    alone = [by_mask.pop(mask)[0] for mask in list(by_mask) if len(mask) == 1 == len(by_mask[mask])]
    groups = [_group(threads, False) for threads in by_mask.values()] + [_group(alone, True)] * bool(alone)
    mapped = sample.mapped[process.pid]
    return ProcessReport(
        pid=process.pid,
        parent=process.parent,
        name=process.name,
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
                "preloaded": copy in mapped.preloaded,
                "in_use": copy in mapped.in_use,
            }
            for copy in mapped.copies
        ),
        memory=dict(sorted(process.memory.items())),
        variables=dict(sorted(process.variables.items())),
    )


def _merge(diagnoses: list[Diagnosis]) -> list[Diagnosis]:
    """A pool's workers have the same trouble, which needs saying once."""
    merged: dict[tuple[str, str, Fix], Diagnosis] = {}
    for each in diagnoses:
        key = each.code, each.severity, each.fix
        first = merged.setdefault(key, each)
        merged[key] = first._replace(also=(*first.also, *(pid for pid in each.pids if pid not in first.pids)))
    return list(merged.values())


def _finding(diagnosis: Diagnosis) -> Finding:
    first, *others = diagnosis.subjects
    ids = brief(", ".join(str(process.pid) for process in diagnosis.subjects), 50)
    return Finding(
        code=diagnosis.code,
        severity=diagnosis.severity,
        pids=diagnosis.pids,
        message=f"processes {ids}: {diagnosis.evidence}" if others else f"{first}: {diagnosis.evidence}",
        fix=diagnosis.fix.line,
        restart=diagnosis.fix.restarts,
    )


def describe(sample: Sample, diagnoses: list[Diagnosis]) -> Examination:
    diagnoses = sorted(_merge(diagnoses), key=lambda each: each.severity != FAULT)
    return Examination(
        report=Report(
            findings=tuple(map(_finding, diagnoses)),
            processes=tuple(_describe_process(process, sample) for process in sample.processes),
            notes=tuple(sample.notes),
            seconds=round(sample.seconds, 3),
        ),
        diagnoses=diagnoses,
        topology=sample.topology,
        busy_threads=Counter(thread.cpu for process in sample.processes for thread in process.busy),
        cpu_load=sample.cpu_load,
    )
