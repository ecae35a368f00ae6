"""A torch job whose team is piled on one CPU, before and after `fix`, against one that was started well."""

import statistics
import threading
from contextlib import ExitStack
from functools import partial

from benchmarks.measure import Settings, compare, has, interleave, skipped
from benchmarks.recipes import Crew
from ompplace import OMPProcessManager, fix

JOBS = ("torch matmul", "small ops", "first token", "next token")
# Under strict places, scikit-learn's runtime pins the main thread before torch's has started.
RECIPES = {"piled": "strict places", "fixed": "strict places", "well started": "ompplace"}
ROUNDS = 25


def _seconds(crew: Crew, job: str) -> float:
    return statistics.mean(crew.run(job)[0])


def _fix_while_it_works(crew: Crew) -> None:
    work = threading.Thread(target=lambda: [crew.run(JOBS[0]) for _ in range(15)])
    work.start()
    assert fix(crew.processes[0].pid).changes, "the team was not piled up"
    work.join()


def run(settings: Settings) -> None:
    if not has("torch", "sklearn") or OMPProcessManager(smt=1).plan[0].threads < 2:
        return skipped("all of it", "torch, scikit-learn and two cores")
    with ExitStack() as stack:
        crews = {name: stack.enter_context(Crew(how, 1, "sklearn.ensemble")) for name, how in RECIPES.items()}
        _fix_while_it_works(crews["fixed"])
        for job in (job for job in JOBS if settings.only in job):
            times = interleave({name: partial(_seconds, crew, job) for name, crew in crews.items()}, ROUNDS)
            compare(f"{job}, piled / well started", times["piled"], times["well started"])
            compare(f"{job}, after fix / well started", times["fixed"], times["well started"], at_most=1.15)
