"""Pools inside one worker, beside nothing set and beside a release, and what a fork and a program cost."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measure import Settings, command, compare, has, interleave, skipped
from ompplace import OMPProcessManager

RUN = [sys.executable, "-m", "ompplace", "run", "--"]
STARTS = {
    "300 forks": [
        sys.executable,
        "-I",
        "-c",
        "import os\nfor _ in range(300): os.fork() and os.wait() or os._exit(0)",
    ],
    "a script of 500 programs": ["sh", "-c", "for each in $(seq 500); do /bin/true; done"],
}


def _ask(worker: subprocess.Popen[str], pool: str) -> float:
    print(pool, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def _report(title: str, times: dict[str, list[float]], **target: float) -> None:
    compare(f"{title} / nothing set", times["ompplace"], times["nothing"], **target)
    if "release" in times:
        compare(f"{title} / the release", times["ompplace"], times["release"], **target)


def run(settings: Settings) -> None:
    clones = {"nothing": ROOT, "ompplace": ROOT, "release": settings.against}
    rivals = {
        name: ([] if name == "nothing" else RUN, {**os.environ, "PYTHONPATH": str(Path(clone).resolve())})
        for name, clone in clones.items()
        if clone
    }
    for title, words in STARTS.items():
        timers = {name: command(*prefix, *words, env=env, cwd="/") for name, (prefix, env) in rivals.items()}
        _report(title, interleave(timers, 9))
    workers = OMPProcessManager().plan[0].threads
    if workers < 2 or not has("torch", "sklearn"):
        return skipped("the pools", "torch, scikit-learn and two cores")
    job = [sys.executable, "-I", str(Path(__file__).with_name("pools.py")), str(workers)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": "/"}
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(subprocess.Popen([*prefix, *job], env=env, **pipes))
            for name, (prefix, env) in rivals.items()
        }
        (names,) = {worker.stdout.readline().strip() for worker in running.values()}
        for pool in names.split("|"):
            timers = {name: partial(_ask, worker, pool) for name, worker in running.items()}
            _report(pool, interleave(timers, 9), at_most=1.1)
