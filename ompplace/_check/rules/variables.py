"""Variables that contradict each other. The harm, if any, shows in other findings, so these are advice."""

from collections.abc import Iterator
from itertools import pairwise

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, Diagnosis, Fix
from ompplace._check.process import Process

# Where several variables say where threads go, a runtime obeys the one with the lowest number.
_GNU_PREFERENCE = {protocol.OMP_PLACES: 0, protocol.GOMP_CPU_AFFINITY: 1}
_KMP_PREFERENCE = {protocol.KMP_AFFINITY: 0, protocol.GOMP_CPU_AFFINITY: 1, protocol.OMP_PLACES: 2}


def _conflicts(process: Process, is_gnu: bool) -> Iterator[tuple[str, str]]:
    """Each contradiction, and the variable to drop."""
    variables = process.variables
    places = variables.get(protocol.OMP_PLACES, "")
    preference = _GNU_PREFERENCE if is_gnu else _KMP_PREFERENCE
    lists = sorted(preference.keys() & variables.keys(), key=preference.__getitem__)
    if variables.get(protocol.OMP_PROC_BIND, "").strip().lower() == "false" and set(lists) - {
        protocol.KMP_AFFINITY
    }:
        yield f"OMP_PROC_BIND=false turns off the binding that {lists[-1]} asks for", protocol.OMP_PROC_BIND
    if is_gnu and protocol.KMP_AFFINITY in variables and lists:
        yield f"libgomp obeys {lists[0]} and ignores KMP_AFFINITY", protocol.KMP_AFFINITY
    for loser in lists[1:]:
        yield f"{lists[0]} and {loser} both say where threads go, and this runtime ignores {loser}", loser
    if any(before.isdecimal() and after == "-" for before, after in pairwise(places)):
        yield (
            f"OMP_PLACES={places:.30} is invalid, since a place has no ranges: {{0:4}} is 0 to 3",
            protocol.OMP_PLACES,
        )
    threads, mkl, limit = (
        process.count(n)
        for n in (protocol.OMP_NUM_THREADS, protocol.MKL_NUM_THREADS, protocol.OMP_THREAD_LIMIT)
    )
    if threads and mkl and threads != mkl:
        yield (
            f"in torch and MKL, MKL_NUM_THREADS={mkl} beats OMP_NUM_THREADS={threads}",
            protocol.MKL_NUM_THREADS,
        )
    if threads and limit and limit < threads:
        yield f"OMP_THREAD_LIMIT={limit} cuts OMP_NUM_THREADS={threads}", protocol.OMP_THREAD_LIMIT


def judge_variables(process: Process) -> Iterator[Diagnosis]:
    in_use = process.runtimes.in_use
    conflicts = list(_conflicts(process, in_use[0].family == protocol.GNU)) if in_use else []
    if conflicts:
        yield Diagnosis(
            code="conflicting-variables",
            severity=ADVICE,
            subjects=(process,),
            evidence="; ".join(message for message, _ in conflicts),
            fix=Fix(variables=dict.fromkeys(name for _, name in conflicts)),
        )
