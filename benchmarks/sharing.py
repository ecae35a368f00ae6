"""Small jobs side by side that are given only their count, and what choosing their cores costs."""

import statistics
import subprocess
import sys
from pathlib import Path

from support.machines import SERVER_768, write_machine

import ompplace
from benchmarks.crowding import RUN, TEAM_JOBS, race
from benchmarks.measure import Settings, build, compare, duration, has, interleave, report, skipped, timed
from ompplace._planning.cores import listed_cores


def _choosing(settings: Settings) -> None:
    sources = Path(ompplace.__file__).with_name("_native")
    subprocess.run([sys.executable, sources / "write_header.py", settings.folder], check=True)
    if not (program := build(settings, "choosing.c", f"-I{sources}", f"-I{settings.folder}")):
        return skipped("choosing cores", "gcc")
    topology = ompplace.Topology.read(write_machine(settings.folder / "shared", SERVER_768))
    listed = listed_cores(topology, topology.online)
    timers = {
        "launch": timed(lambda: listed_cores(topology, topology.online)),
        "team": lambda: float(subprocess.check_output([program, listed])),
    }
    launch, team = map(statistics.median, interleave(timers, 25).values())
    figures = f"{duration(launch)} in the launch, {duration(team)} in the team"
    report("choosing among 768 CPUs, in ms", figures, 1000 * (launch + team), at_most=5)


def run(settings: Settings) -> None:
    _choosing(settings)
    if not has("torch", "sklearn"):
        return skipped("two small jobs", "torch and scikit-learn")
    count = max(1, ompplace.OMPProcessManager().plan[0].threads // 2)
    by_hand = ["env", f"OMP_NUM_THREADS={count}"]
    recipes = {
        "alone": by_hand,
        "--threads": [*RUN, f"--threads={count}", "--"],
        "env": [*RUN, "--", *by_hand],
    }
    for job, times in race(recipes, TEAM_JOBS, copies=2, rounds=21).items():
        for name in ("--threads", "env"):
            compare(f"{job}, {name} / the variable alone", times[name], times["alone"], at_most=1.05)
