"""Thread pools that are not OpenMP's, and that size or pin themselves by the host whatever the mask."""

from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose, rerun
from ompplace._check.process import Process, Thread, cpus_of
from ompplace._check.rules.contention import describe_stack
from ompplace._check.sample import Sample
from ompplace._text import brief, counted


def judge_own_pool(process: Process, stacked: list[Thread], sample: Sample) -> Diagnosis | None:
    row, cpus = process.own_pool, process.planned or process.mask
    has_users_places = process.binding and not process.planned
    if row is None or has_users_places or not process.mask <= cpus:
        return None
    escaped = [t for t in process.threads if len(sample.cores(t.mask)) == 1 and not t.mask <= cpus]
    may_be_a_team = process.uses_openmp and not row.pool_flags and len(process.busy) <= process.count()
    if escaped:
        severity = FAULT if process.planned or any(thread.busy for thread in escaped) else ADVICE
        evidence = (
            f"{row.name} has pinned {counted(len(escaped), 'thread')} to CPUs {brief(cpus_of(escaped), 40)}, "
            f"outside the process's own ({brief(cpus, 40)})"
        )
    elif stacked and len(process.busy) > len(cpus) and not may_be_a_team:
        severity, evidence = (
            FAULT,
            f"{describe_stack(stacked, process, sample)}: {row.name} sizes its own pool",
        )
    else:
        return None
    size = len(sample.cores(cpus))
    has_flag = not {*process.command}.isdisjoint(row.pool_flags.split())
    evidence += f"; set {row.own_setting} to {size}"
    evidence += "" if row.pool_flags else " in the program, if the variable below has no effect"
    is_confined = not process.is_planned and cpus != sample.reach(process)
    fix = rerun({"cpus": cpus} if is_confined else {}, {} if has_flag else {row.pool_setting: str(size)})
    return diagnose("own-pool", severity, process, evidence, fix)
