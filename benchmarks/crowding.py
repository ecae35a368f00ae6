"""Plain `run` among rivals and alone, against other ways to set up the same full teams."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from benchmarks import chart
from benchmarks.measure import Settings, compare, has, interleave, machine, report, skipped
from benchmarks.recipes import busy_process, own_locks
from ompplace import OMPProcessManager

ROUNDS = 9
RUN = [sys.executable, "-m", "ompplace", "run"]
TEAM_JOBS = ("boosting", "encoder", "small operations")
IDLE_BLAS = """
import time, numpy
square = numpy.ones((200, 200))
square @ square
time.sleep(0.3)
worked, begun = time.process_time(), time.perf_counter()
for _ in range(40):
    square @ square
    time.sleep(0.05)
print((time.process_time() - worked) / (time.perf_counter() - begun))
"""


def _by_hand(copies: int) -> list[str]:
    return ["env", f"OMP_NUM_THREADS={max(1, OMPProcessManager().plan[0].threads // copies)}"]


def _seconds_a_run(processes: list[subprocess.Popen[str]], job: str) -> float:
    time.sleep(0.15)  # for the last recipe's threads to stop spinning
    for process in processes:
        print(job, file=process.stdin, flush=True)
    return 1 / sum(float(process.stdout.readline()) for process in processes)


def race(
    recipes: Mapping[str, list[str]],
    jobs: Iterable[str],
    copies: int = 1,
    program: str = "crowded_jobs.py",
    rival: Callable[[], AbstractContextManager[None]] = nullcontext,
    rounds: int = ROUNDS,
) -> dict[str, dict[str, list[float]]]:
    """Each job's times under each recipe, which is the words before the command."""
    script, *arguments = program.split()
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    crews = {}
    with ExitStack() as stack:
        for name, words in recipes.items():
            env = {**os.environ, **own_locks()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": "/"}
            crews[name] = [
                stack.enter_context(subprocess.Popen([*words, *command], env=env, **pipes))
                for _ in range(copies)
            ]
            for process in crews[name]:
                process.stdout.readline()
        with rival():
            return {
                job: interleave(
                    {name: partial(_seconds_a_run, crew, job) for name, crew in crews.items()}, rounds
                )
                for job in jobs
            }


def _rivals(copies: int, pool: str = "") -> dict[str, dict[str, list[float]]]:
    recipes = {"by hand": _by_hand(max(2, copies)), "nothing": [], "run": [*RUN, "--"]}
    if copies == 2:  # what full teams get that never spin
        recipes["passive"] = ["env", "OMP_WAIT_POLICY=passive"]
    results = race(recipes, TEAM_JOBS, copies, f"crowded_jobs.py {pool}")
    for job, times in results.items():
        compare(f"{job}: speed against by hand", times["by hand"], times["run"], at_least=0.7)
        compare("  with nothing set", times["by hand"], times["nothing"])
        if "passive" in times:
            compare("  with OMP_WAIT_POLICY=passive", times["by hand"], times["passive"])
    return results


def _two_copies(target: Path | None) -> None:
    def speed(times: dict[str, list[float]], recipe: str) -> float:
        return statistics.median(a / b for a, b in zip(times["by hand"], times[recipe], strict=True))

    speeds = {job: (speed(times, "nothing"), speed(times, "run")) for job, times in _rivals(2).items()}
    if target:
        heading = "Two jobs on one machine. 100% is their speed with thread counts divided by hand."
        target.write_text(chart.bars(speeds, heading, machine()))


def _trials_in_threads() -> None:
    if not has("optuna", "xgboost"):
        return skipped("trials in threads", "optuna and xgboost")
    for job, times in race({"nothing": [], "run": [*RUN, "--"]}, ["Optuna", "joblib"]).items():
        compare(f"{job}: time against alone", times["run"], times["nothing"], at_most=1)


def _beside_a_busy_process() -> None:
    recipes = {
        "one thread": ["env", "OMP_NUM_THREADS=1"],
        "run": [*RUN, "--"],
        "nothing": [],
        "GOMP_SPINCOUNT=0": ["env", "GOMP_SPINCOUNT=0"],
        "GOMP_SPINCOUNT=1000": ["env", "GOMP_SPINCOUNT=1000"],
        "run --spin always": [*RUN, "--spin", "always", "--"],
    }
    for job, times in race(recipes, TEAM_JOBS, rival=busy_process).items():
        one, ours = times.pop("one thread"), times.pop("run")
        compare(f"{job}: speed against one thread", one, ours, at_least=0.57)
        for name, theirs in times.items():
            compare(f"  {name}", one, theirs)
        best = min(times, key=lambda name: statistics.median(times[name]))
        compare("  speed against the best of those", times[best], ours, at_least=1)


def _light_crowding() -> None:
    recipes = {"nothing": [], "run": [*RUN, "--"]}
    for work, pause in ((3, 7), (30, 70), (100, 200)):
        rival = partial(busy_process, work / 1000, pause / 1000)
        for job, times in race(recipes, TEAM_JOBS, rival=rival, rounds=25).items():
            title = f"{job}, {work} ms in {work + pause}: against nothing"
            compare(title, times["run"], times["nothing"], at_most=1.03)
    (times,) = race(recipes, ["DataLoader"], rounds=25).values()
    compare("a DataLoader: time against alone", times["run"], times["nothing"], at_most=1.03)


def _idle_machine() -> None:
    recipes = {"nothing": [], "nothing again": [], "run": [*RUN, "--"]}
    for job, times in race(recipes, [*TEAM_JOBS, "numpy matmul"], rounds=15).items():
        compare(f"{job}: time against nothing set", times["run"], times["nothing"], at_most=1.03)
        compare("  the noise: nothing against nothing", times["nothing again"], times["nothing"])


def _openblas() -> None:
    for name, words in (("nothing set", []), ("run", [*RUN, "--"])):
        load = 100 * float(subprocess.check_output([*words, sys.executable, "-c", IDLE_BLAS]))
        report(
            f"a matmul every 50 ms, {name}", f"{load:.0f}% of a CPU", load, **{"at_most": 10} if words else {}
        )
    recipes = {"nothing": [], "one BLAS thread": ["env", "OPENBLAS_NUM_THREADS=1"], "run": [*RUN, "--"]}
    (times,) = race(recipes, ["L-BFGS with torch"]).values()
    compare(
        "L-BFGS with torch: time against 1 BLAS thread", times["run"], times["one BLAS thread"], at_most=1.6
    )
    compare("  with nothing set", times["nothing"], times["one BLAS thread"])
    del recipes["one BLAS thread"]
    jobs = [f"small matmuls, {pace}" for pace in ("back to back", "0.2 ms apart", "1 ms apart")]
    for job, times in race(recipes, jobs).items():
        compare(f"{job}: against nothing", times["run"], times["nothing"])


def run(settings: Settings) -> None:
    if not has("torch", "sklearn"):
        return skipped("crowding", "torch and scikit-learn")
    parts = {
        "two copies": partial(_two_copies, settings.chart),
        "four copies": partial(_rivals, 4),
        "a spawned pool": partial(_rivals, 1, "spawn"),
        "a pool of forks": partial(_rivals, 1, "fork"),
        "trials in threads": _trials_in_threads,
        "beside a busy process": _beside_a_busy_process,
        "light crowding": _light_crowding,
        "an idle machine": _idle_machine,
        "OpenBLAS": _openblas,
    }
    for name, part in parts.items():
        if settings.only in name:
            print(f" {name}", flush=True)
            part()
