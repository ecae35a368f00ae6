"""A lone job's page faults, speed and peak memory: alone, under `run`, and with other allocators."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from ctypes.util import find_library
from functools import partial
from pathlib import Path

from benchmarks.crowding import RUN
from benchmarks.faulting_jobs import JOBS
from benchmarks.measure import Settings, compare, has, interleave, report, skipped

STARTS = 3  # How much glibc returns differs between two starts of one job.
TURNS = {"small": (0.05, 15), "large": (2, 2)}  # the seconds of one, and how many count
NEEDS = {
    "image_model": "transformers",
    "language_model": "transformers",
    "xgboost": "xgboost",
    "pandas": "pandas",
}


def _recipes() -> dict[str, list[str]]:
    recipes = {"alone": [], "run": [*RUN, "--"]}
    for name, stem in (("tcmalloc", "tcmalloc_minimal"), ("jemalloc", "jemalloc")):
        if library := find_library(stem):
            recipes[name] = ["env", f"LD_PRELOAD={library}"]
        else:
            skipped(f"the rows for {name}", f"lib{stem}")
    return recipes


def _turn(process: subprocess.Popen, seconds: float) -> list[float]:
    time.sleep(0.05)  # until the last one's threads have stopped spinning
    print(seconds, file=process.stdin, flush=True)
    return list(map(float, process.stdout.readline().split()))


def _measure(recipes: dict[str, list[str]], job: str, size: str) -> dict[str, list[list[float]]]:
    program = [sys.executable, str(Path(__file__).with_name("faulting_jobs.py")), job, size]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    samples, (seconds, count) = {name: [] for name in recipes}, TURNS[size]
    for _ in range(STARTS):
        with ExitStack() as stack:
            turns = {
                name: partial(
                    _turn, stack.enter_context(subprocess.Popen([*words, *program], **pipes)), seconds
                )
                for name, words in recipes.items()
            }
            for name, rounds in interleave(turns, count).items():
                samples[name] += rounds
    return samples


def _judge(title: str, samples: dict[str, list[list[float]]]) -> dict[str, float]:
    """Gives each recipe's speed as a multiple of that alone."""
    print(f" {title}", flush=True)
    alone, _, peaks_alone = zip(*samples["alone"], strict=True)
    speeds = {}
    for name, rounds in samples.items():
        seconds, faults, peaks = zip(*rounds, strict=True)
        figures = f"{statistics.median(faults):,.0f} faults a step, peak {max(peaks) / 1e6:.0f} MB"
        part_of_bound = (max(peaks) - max(peaks_alone)) / max(64e6, max(peaks_alone) / 10)
        report(name, figures, part_of_bound, **{"at_most": 1} if name == "run" else {})
        if name != "alone":
            compare(f"{name}: speed", alone, seconds, **{"at_least": 0.97} if name == "run" else {})
            speeds[name] = statistics.median(a / b for a, b in zip(alone, seconds, strict=True))
    return speeds


def run(settings: Settings) -> None:
    recipes = _recipes()
    for size in ("small", "large"):
        speeds = []
        for job in (each.__name__ for each in JOBS if settings.only in f"{each.__name__} {size}"):
            if has("torch", NEEDS.get(job, "numpy")):
                speeds.append(_judge(f"{job}, {size}", _measure(recipes, job, size)))
            else:
                skipped(job, f"torch and {NEEDS.get(job, 'numpy')}")
        for name in speeds[0] if speeds else ():
            mean = statistics.geometric_mean(each[name] for each in speeds)
            report(f"{name} on {size} inputs: mean speed", f"{mean:.2f}")
