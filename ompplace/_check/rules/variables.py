"""Variables that contradict each other. The harm, if any, shows in other findings, so these are advice."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from ompplace._check.fixes import restart
from ompplace._check.process import Process
from ompplace._check.report import Finding
from ompplace._check.sample import Sample

_LISTS = ("KMP_AFFINITY", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def _conflicts(process: Process, is_gnu: bool) -> Iterator[tuple[str, str]]:
    """Each contradiction, and the variable to drop."""
    variables = process.variables
    places = variables.get("OMP_PLACES", "")
    lists = [name for name in _LISTS if name in variables and not (is_gnu and name == "KMP_AFFINITY")]
    if variables.get("OMP_PROC_BIND", "").strip().lower() == "false" and set(lists) - {"KMP_AFFINITY"}:
        yield f"OMP_PROC_BIND=false turns off the binding that {lists[-1]} asks for", "OMP_PROC_BIND"
    if is_gnu and "KMP_AFFINITY" in variables and lists:
        yield f"libgomp obeys {lists[0]} and ignores KMP_AFFINITY", "KMP_AFFINITY"
    # libgomp prefers OMP_PLACES, and the other two prefer GOMP_CPU_AFFINITY.
    order = lists if is_gnu else sorted(lists, key=lambda name: name == "OMP_PLACES")
    for loser in order[1:]:
        yield f"{order[0]} and {loser} both say where threads go, and this runtime ignores {loser}", loser
    if any(before.isdecimal() and after == "-" for before, after in pairwise(places)):
        yield (
            f"OMP_PLACES={places:.30} is invalid, since a place has no ranges: {{0:4}} is 0 to 3",
            "OMP_PLACES",
        )
    threads, mkl, limit = (
        process.count(n) for n in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_THREAD_LIMIT")
    )
    if threads and mkl and threads != mkl:
        yield f"in torch and MKL, MKL_NUM_THREADS={mkl} beats OMP_NUM_THREADS={threads}", "MKL_NUM_THREADS"
    if threads and limit and limit < threads:
        yield f"OMP_THREAD_LIMIT={limit} cuts OMP_NUM_THREADS={threads}", "OMP_THREAD_LIMIT"


def judge_variables(process: Process, sample: Sample) -> Iterator[Finding]:
    in_use = sample.mapped[process.pid].in_use
    conflicts = list(_conflicts(process, in_use[0].family == "gnu")) if in_use else []
    if conflicts:
        yield Finding(
            code="conflicting-variables",
            severity="advice",
            pids=(process.pid,),
            message=f"{process}: {'; '.join(message for message, _ in conflicts)}",
            fix=restart(process, sample, dict.fromkeys(name for _, name in conflicts)),
        )
