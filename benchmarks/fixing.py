"""A torch job whose team is piled on one CPU, before and after `fix`, against one that was started well."""

import statistics
import threading
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.measure import Settings, compare, has, interleave, skipped
from benchmarks.recipes import Crew
from ompplace import OMPProcessManager, fix

JOBS = ("torch matmul", "small ops", "first token", "next token")
# Under strict places, scikit-learn's runtime pins the main thread before torch's has started.
RECIPES = {"piled": "strict places", "well started": "ompplace"}
ROUNDS = 25


def _seconds(crew: Crew, job: str) -> float:
    return statistics.mean(crew.run(job)[0])


def _fix_while_it_works(crew: Crew, job: str) -> bool:
    """Gives whether the move was kept."""
    is_done = threading.Event()
    work = threading.Thread(target=lambda: [crew.run(job) for _ in iter(is_done.is_set, True)])
    work.start()
    time.sleep(0.5)
    repair = fix(crew.processes[0].pid)
    is_done.set()
    work.join()
    return bool(repair.changes)


def run(settings: Settings) -> None:
    if not has("torch", "sklearn") or OMPProcessManager(smt=1).plan[0].threads < 2:
        return skipped("all of it", "torch, scikit-learn and two cores")
    with ExitStack() as stack:
        crews = {name: stack.enter_context(Crew(how, 1, "sklearn.ensemble")) for name, how in RECIPES.items()}
        for job in (job for job in JOBS if settings.only in job):
            with Crew(RECIPES["piled"], 1, "sklearn.ensemble") as fixed:
                fixed.run(job)
                outcome = "moved" if _fix_while_it_works(fixed, job) else "left as it was"
                timers = {
                    name: partial(_seconds, crew, job) for name, crew in {**crews, "fixed": fixed}.items()
                }
                times = interleave(timers, ROUNDS)
            compare(f"{job}, piled / well started", times["piled"], times["well started"])
            compare(f"  after fix ({outcome}) / well started", times["fixed"], times["well started"])
            compare("  after fix / piled", times["fixed"], times["piled"], at_most=1.05)
