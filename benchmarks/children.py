"""Pools inside one worker, beside nothing set and beside a release, and what a fork and a program cost."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measure import Settings, Timer, compare, has, interleave, skipped
from ompplace import OMPProcessManager

RUN = [sys.executable, "-m", "ompplace", "run", "--"]
# A pool whose teams spin for each other may take 30 s a round.
POOL_ROUNDS, START_ROUNDS = 9, 41
# Each prints the time before and after, so that the launch does not count.
FORKS = """
import os, time
print(time.time(), flush=True)
for _ in range(300):
    os.fork() and os.wait() or os._exit(0)
print(time.time())
"""
HELPERS = """
import os, time
print(time.time(), flush=True)
for _ in range(500):
    os.waitpid(os.posix_spawn("/bin/true", ["true"], os.environ), 0)
print(time.time())
"""
STARTS = {
    "500 helpers": [sys.executable, "-I", "-c", HELPERS],
    "300 forks": [sys.executable, "-I", "-c", FORKS],
    "500 programs in a script": [
        "sh",
        "-c",
        "date +%s.%N; for n in $(seq 500); do /bin/true; done; date +%s.%N",
    ],
}


def _printed_seconds(words: list[str], env: dict[str, str]) -> float:
    begun, ended = subprocess.check_output(words, env=env, cwd="/").split()
    return float(ended) - float(begun)


def _ask(worker: subprocess.Popen[str], pool: str) -> float:
    print(pool, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def _report(title: str, timers: dict[str, Timer], rounds: int, **target: float) -> None:
    for rival in filter(timers.get, ("nothing set", "the release")):
        times = interleave({name: timers[name] for name in ("ompplace", rival)}, rounds)
        compare(f"{title} / {rival}", times["ompplace"], times[rival], **target)


def run(settings: Settings) -> None:
    clones = {"nothing set": ROOT, "ompplace": ROOT, "the release": settings.against}
    rivals = {
        name: ([] if name == "nothing set" else RUN, {**os.environ, "PYTHONPATH": str(Path(clone).resolve())})
        for name, clone in clones.items()
        if clone
    }
    for title, words in [(title, words) for title, words in STARTS.items() if settings.only in title]:
        timers = {
            name: partial(_printed_seconds, [*prefix, *words], env) for name, (prefix, env) in rivals.items()
        }
        _report(title, timers, START_ROUNDS)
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
        for pool in [name for name in names.split("|") if settings.only in name]:
            timers = {name: partial(_ask, worker, pool) for name, worker in running.items()}
            _report(pool, timers, POOL_ROUNDS, at_most=1.1)
