"""Whose the busy threads of a crowded process are. Where nothing shows that, these say so."""

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, Fix, diagnose, rerun
from ompplace._check.process import BLAS, OPENMP, PROGRAM, Process, Thread, cpus_of
from ompplace._check.rules.contention import smaller_teams
from ompplace._check.sample import Sample
from ompplace._record import Record
from ompplace._text import counted, unquoted

# Without the options that can bring a crowd about.
AFRESH = dict.fromkeys(["bind", "threads", "inherit"])
_SPINNING = 0.6  # of a CPU, beyond all that its callers have used. One last call gives less.


class Cause(Record):
    words: str
    fix: Fix
    code: str = "stacked-threads"
    severity: str = FAULT


def _busy_of(process: Process, kind: str) -> list[Thread]:
    return [thread for thread in process.busy if thread.kind == kind]


def cause_among_teams(process: Process, stacked: list[Thread], sample: Sample) -> Cause | None:
    """None if neither OpenMP nor OpenBLAS has a part in the crowd."""
    if not all(thread.kind for thread in process.busy):
        return _cause_by_variables(process, sample) if process.uses_openmp else None
    members, pool, own = (_busy_of(process, kind) for kind in (OPENMP, BLAS, PROGRAM))
    cpus = len(cpus_of(stacked))
    if members and len(own) > 1 and len(members) + len(own) > cpus:
        words = f"{len(own)} threads of the program work at once, and their teams have {len(members)} more"
        fix = smaller_teams(process, len(own), sample)
        if process.binding and process.bind != "threads":
            words += f", and each team starts on the first places of {process.binding[0]}"
            return Cause(code="piled-teams", words=words, fix=fix)
        return Cause(words=f"{words}; a count set by a call holds only for the thread that makes it", fix=fix)
    if members and len(members) >= cpus:
        return _too_many_members(process, members, sample)
    if pool:
        words = f"{counted(len(pool), 'thread')} of OpenBLAS's own pool compete with the rest"
        return Cause(
            words=words, severity=FAULT if len(own) > 1 else ADVICE, fix=_calmer_blas(process, len(own))
        )
    return Cause(words="", fix=rerun(AFRESH)) if members else None


def _calmer_blas(process: Process, callers: int) -> Fix:
    """Under ompplace its idle threads soon sleep, so those that are still busy do work."""
    if callers < 2 and not process.has_our_library:
        return rerun()
    return Fix(inner_variables={protocol.OPENBLAS_NUM_THREADS: "1"})


def _too_many_members(process: Process, members: list[Thread], sample: Sample) -> Cause:
    places = len(cpus_of(process.busy))
    limit = len(process.planned or sample.cores(sample.reach(process)))
    size = len(members) + 1
    if len({thread.starter for thread in members}) > 1:
        return Cause(
            words="the teams of separate OpenMP runtimes take turns, and each spins", fix=rerun(AFRESH)
        )
    words = f"one team of {size} has only {counted(places, 'place')}"
    if size <= limit:  # Its mask is the trouble, and not its size.
        return Cause(words=words, fix=rerun(AFRESH))
    if process.count() == size:
        return Cause(code="oversized-team", words=words, fix=rerun({"threads": limit}))
    words += "; no variable has that count, so it is best lowered in the program"
    fix = rerun(inner_variables={protocol.OMP_THREAD_LIMIT: str(limit)})
    return Cause(code="oversized-team", words=words, fix=fix)


def _cause_by_variables(process: Process, sample: Sample) -> Cause:
    limit = len(process.planned or sample.cores(sample.reach(process)))
    if len(process.busy) >= process.count() > limit:
        words = f"{protocol.OMP_NUM_THREADS} asks for teams of {process.count()}"
        return Cause(code="oversized-team", words=words, fix=rerun({"threads": limit}))
    words = "check cannot tell whether these are one team, several, or another pool; as root it can"
    return Cause(words=words, fix=rerun(AFRESH))


def judge_idle_pool(process: Process) -> Diagnosis | None:
    """A pool works only while a thread of the program waits for it, and that thread works too."""
    pool = [thread.load + thread.waiting for thread in _busy_of(process, BLAS)]
    callers = sum(thread.load + thread.waiting for thread in process.threads if thread.kind != BLAS)
    if not pool or max(pool) - callers < _SPINNING:
        return None
    evidence = (
        f"OpenBLAS's pool keeps {counted(len(pool), 'CPU')} busy, while the threads that could call it work "
        f"{callers:.0%} of the time: it spins between calls"
    )
    # Either of these would keep `run` from shortening the wait.
    unset: dict[str, None] = {}
    if protocol.OPENBLAS_THREAD_TIMEOUT in process.variables:
        unset[protocol.OPENBLAS_THREAD_TIMEOUT] = None
    if unquoted(process.variables.get(protocol.SPIN, "")).lower() == protocol.SPIN_ALWAYS:
        unset[protocol.SPIN] = None
    fix = Fix(options={"spin": None}, variables=unset)
    return diagnose("idle-spinning", FAULT, process, evidence, fix)
