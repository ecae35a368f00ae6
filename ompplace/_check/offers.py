"""Tells whether `ompplace fix` would help against a finding, by planning it."""

from ompplace._check.cure import Cure
from ompplace._check.diagnosis import CODES, COUNT, Diagnosis
from ompplace._check.lines import our_command
from ompplace._check.process import Process, cpus_of
from ompplace._check.sample import Sample
from ompplace._cpuset import CpuSet

_USELESS, _EASES, _MENDS = range(3)


class Offers:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._cures: dict[tuple[tuple[Process, ...], CpuSet | None], Cure] = {}

    def line_for(self, diagnosis: Diagnosis) -> str | None:
        sample, subjects = self._sample, diagnosis.subjects
        if diagnosis.free:
            return diagnosis.fix.line
        if diagnosis.neighbour or (CODES[diagnosis.code] != COUNT and diagnosis.code != "plan-drift"):
            return None
        roots = tuple(dict.fromkeys(sample.lineage(process)[-1] for process in subjects))
        pools: list[CpuSet | None] = [None]
        reach = CpuSet().union(*map(sample.reach, subjects))
        # A plan is left only where it collides with another.
        may_leave = len(roots) > 1 or not any(process.planned for process in subjects)
        if may_leave and sample.idle_cores(reach - cpus_of([t for p in subjects for t in p.busy])):
            pools.append(reach)
        worths = [self._worth(diagnosis, roots, pool) for pool in pools]
        if max(worths) == _USELESS:
            return None
        pool = pools[worths.index(max(worths))]
        return our_command("fix", *(["--cpus", pool] if pool else []), *(root.pid for root in roots))

    def _worth(self, diagnosis: Diagnosis, roots: tuple[Process, ...], pool: CpuSet | None) -> int:
        if (roots, pool) not in self._cures:
            trees = [process for root in roots for process in self._sample.tree_of(root)]
            self._cures[roots, pool] = Cure(self._sample, trees, pool)
        cure = self._cures[roots, pool]
        moved = [thread for process in diagnosis.subjects for thread in cure.moves(process)]
        if diagnosis.code == "pinned-main":  # Its heirs may be idle, and in other processes.
            moved = [thread for process in cure.processes for thread in cure.moves(process)]
        elif diagnosis.code != "plan-drift":
            moved = [thread for thread in moved if thread.busy]
        if not moved:
            return _USELESS
        return _MENDS if set(diagnosis.subjects).isdisjoint(cure.troubled()) else _EASES
