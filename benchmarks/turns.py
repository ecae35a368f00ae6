"""Two libraries that take turns, each with a libgomp of its own, and what sharing their pool costs."""

import ctypes
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import chart
from benchmarks.crowding import RUN, race
from benchmarks.measure import Settings, build, command, compare, has, interleave, machine, report, skipped
from benchmarks.recipes import torchs_libgomp
from benchmarks.turning_jobs import ROWS

PAIRS = [("sklearn", "torch"), ("xgboost", "torch"), ("faiss", "torch"), ("sklearn", "lightgbm")]
NAMES = {"sklearn": "scikit-learn", "xgboost": "XGBoost", "lightgbm": "LightGBM"}
ROUNDS = 21
ONE_RUNTIME = "vLLM's preload"
# Left to itself, glibc returns the temporaries to the kernel in some processes and not in others.
STEADY_MALLOC = ["env", f"MALLOC_TRIM_THRESHOLD_={1 << 30}", f"MALLOC_MMAP_THRESHOLD_={1 << 25}"]


def _recipes() -> dict[str, list[str]]:
    recipes = {
        "alone": [],
        "OMP_WAIT_POLICY=passive": ["OMP_WAIT_POLICY=passive"],
        ONE_RUNTIME: [f"LD_PRELOAD={torchs_libgomp()}"],
        "run": [*RUN, "--"],
    }
    if uv := shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"):
        recipes["run, behind uv"] = [*RUN, "--", uv, "run", "--no-project", "--offline", "--"]
    else:
        skipped("the row behind uv", "uv")
    return {name: [*STEADY_MALLOC, *words] for name, words in recipes.items()}


def _pairs(settings: Settings) -> None:
    recipes, speeds = _recipes(), {}
    for pair in PAIRS:
        for first, second in (pair, pair[::-1]):
            title = f"{NAMES.get(first, first)}, {NAMES.get(second, second)}"
            if settings.only not in f"pairs {title}":
                continue
            program = f"turning_jobs.py {first} {second}"
            for size, times in race(recipes, ROWS, program=program, rounds=ROUNDS).items():
                print(f" {title}, {size}: speed against one runtime, by {ONE_RUNTIME}", flush=True)
                best = times.pop(ONE_RUNTIME)
                for name, theirs in times.items():
                    compare(name, best, theirs, **{"at_least": 0.95} if name.startswith("run") else {})
                if (first, second) == pair and size == "small":
                    speeds[title] = tuple(1 / statistics.median(times[name]) for name in ("alone", "run"))
    if settings.chart and speeds:
        heading = "Two libraries take turns in one process, on 2,000 rows: steps a second."
        settings.chart.write_text(chart.bars(speeds, heading, machine(), ",.0f"))


def _cost_of_a_region(settings: Settings) -> None:
    if not (program := build(settings, "regions.c", "-ldl")):
        return skipped("the cost of a region", "gcc")
    libgomp = ctypes.CDLL(torchs_libgomp())
    landmark, *addresses = (
        ctypes.cast(getattr(libgomp, name), ctypes.c_void_p).value
        for name in ("GOMP_critical_start", "GOMP_parallel", "omp_get_thread_num")
    )
    words = [program, torchs_libgomp(), shutil.copy(torchs_libgomp(), settings.folder)]
    words += [str(address - landmark) for address in addresses]
    for case, more in (("", []), (", with other settings in play", ["nested"])):
        lines = subprocess.check_output([*RUN, "--", *words, *more]).splitlines()
        direct, *others = zip(*(map(float, line.split()) for line in lines), strict=True)
        for whose, times in zip(("its own", "another's"), others, strict=True):
            added = 1e9 * statistics.median(a - b for a, b in zip(times, direct, strict=True))
            figures = f"{added:.0f} ns on top of {1e9 * statistics.median(direct):.0f}"
            report(f"a region in {whose} pool{case}", figures, added, at_most=50)


def _cost_of_an_import() -> None:
    """The library's part alone, without the start of `run` itself."""
    lines = subprocess.check_output([*RUN, "--", "env", "-0"], text=True).split("\0")
    variables = {"alone": None, "run": dict(line.split("=", 1) for line in lines if line)}
    for modules in ("torch", "sklearn.cluster, torch"):
        words = [sys.executable, "-c", f"import os, {modules}; os._exit(0)"]
        times = interleave({name: command(*words, env=env) for name, env in variables.items()}, 40)
        compare(f"import {modules}: against alone", times["run"], times["alone"], at_most=1.02)


def run(settings: Settings) -> None:
    if not has(*{name for pair in PAIRS for name in pair}):
        return skipped("turns", "torch, scikit-learn, XGBoost, faiss and LightGBM")
    _pairs(settings)
    if settings.only in "costs":
        _cost_of_a_region(settings)
        _cost_of_an_import()
