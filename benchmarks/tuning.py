"""`tune` on real jobs, beside a grid that starts every one of its plans with `ompplace run`."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import Settings, Timer, build, compare, duration, has, interleave, skipped
from ompplace._options import DECLARED
from ompplace._tune.bench import Bench
from ompplace._tune.tuner import Tuner
from ompplace._tune.values import Candidate, Goal

OMPPLACE = (sys.executable, "-m", "ompplace")
ALONE = "the command alone"
BUDGET = 120
GRID_ROUNDS = 2
FINALISTS = 3
FINAL_ROUNDS = 9


def _name(candidate: Candidate) -> str:
    words = " ".join(word for choice in candidate.choices for word in choice).replace("--workers", "-n")
    return ALONE if candidate.is_alone else words


def _timer(candidate: Candidate, command: list[str], metric: str | None) -> Timer:
    """Seconds for each run, or for each unit of the metric."""
    words = command if candidate.is_alone else [*OMPPLACE, "run", *_name(candidate).split(), "--", *command]

    def timer() -> float:
        begun = time.perf_counter()
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        if metric:
            return 1 / sum(map(float, re.findall(metric, output)))
        return (time.perf_counter() - begun) / candidate.workers

    return timer


def _tune(command: list[str], metric: str | None) -> str:
    options = ["--json", "--copies", f"--budget={BUDGET}", *[f"--metric={metric}"] * bool(metric)]
    begun = time.perf_counter()
    done = subprocess.run([*OMPPLACE, "tune", *options, "--", *command], capture_output=True, check=True)
    result = json.loads(done.stdout)
    pick = ALONE if result["best"]["alone"] else " ".join(result["best"]["options"])
    runs = sum(len(trial["scores"]) for trial in result["trials"])
    claim = f"claims {result['gain']:.2f} times" if result["significant"] else "claims no gain"
    print(f"  tune picks {pick!r} in {runs} trials and {duration(time.perf_counter() - begun)}, and {claim}")
    return pick


def _measure(title: str, command: list[str], metric: str | None = None) -> None:
    print(f"\n  {title}", flush=True)
    bench = Bench(command, dict.fromkeys(DECLARED), os.environ, substitute=False)
    tuner = Tuner(bench, Goal(budget=BUDGET, has_copies=True))
    timers = {_name(each): _timer(each, command, metric) for each in tuner.search.candidates}
    timers[ALONE]()  # fills the page cache
    pick, begun = _tune(command, metric), time.perf_counter()
    grid = interleave(timers, GRID_ROUNDS, warm_up=False)
    print(f"  the grid has {len(grid)} plans, and took {duration(time.perf_counter() - begun)}")
    # The grid's leaders were lucky too, so they are measured afresh.
    leaders = sorted(grid, key=lambda name: statistics.geometric_mean(grid[name]))[:FINALISTS]
    final = interleave({name: timers[name] for name in (*leaders, pick, ALONE)}, FINAL_ROUNDS, warm_up=False)
    best = min(leaders, key=lambda name: statistics.geometric_mean(final[name]))
    print(f"  the grid's best is {best!r}")
    compare("tune's pick / the grid's best", final[pick], final[best], at_most=1.1)
    compare("tune's pick / the command alone", final[pick], final[ALONE])


def run(settings: Settings) -> None:
    batch = [sys.executable, str(Path(__file__).with_name("batch.py"))]
    heat = build(settings, "heat.c", "-fopenmp")
    if not has("torch", "sklearn") or heat is None:
        return skipped("all of it", "torch, scikit-learn and gcc")
    jobs = {
        "encoder": ([*batch, "encode"], "sentences/s: ([0-9.]+)"),
        "boosting": ([*batch, "boost"], None),
        "native": ([str(heat)], None),
    }
    for title, job in jobs.items():
        if settings.only in title:
            _measure(title, *job)
