"""Teams that live for a moment, as in a server with a thread for each request. They should cost nothing."""

import subprocess
from functools import partial

from benchmarks.crowding import RUN, race
from benchmarks.measure import Settings, build, compare, has, interleave, skipped

ROUNDS = 41
RECIPES = {"alone": [], "run": [*RUN, "--"]}
CASES = {
    "a thread for each region, passive": ("threads", "OMP_WAIT_POLICY=passive"),
    "a thread for each region": ("threads",),
    "target regions on the host": ("target",),
}


def _seconds(*words: object) -> float:
    return float(subprocess.check_output(list(map(str, words))))


def run(settings: Settings) -> None:
    if not (program := build(settings, "short_lived.c", "-fopenmp")):
        return skipped("short teams", "gcc with OpenMP")
    for title, (case, *variables) in CASES.items():
        timers = {
            name: partial(_seconds, "env", *variables, *words, program, case)
            for name, words in RECIPES.items()
        }
        times = interleave(timers, ROUNDS)
        compare(f"{title}: speed", times["alone"], times["run"], at_least=0.95)
    if not has("faiss", "torch", "sklearn"):
        return skipped("faiss's requests", "faiss, torch and scikit-learn")
    (times,) = race(RECIPES, ["faiss in request threads"], rounds=ROUNDS).values()
    compare("faiss in request threads: speed", times["alone"], times["run"], at_least=0.95)
