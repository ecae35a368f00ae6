"""Timing beside an earlier release: a clone of it, built in place, which `--against` names."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measure import Settings, Timer, command, compare, interleave

LIMIT = 1.05
# Times each statement that it is sent, for 20 ms.
_TIMER = """
import sys, time
from ompplace import *
for line in sys.stdin:
    code, repeats, begun = compile(line, "", "exec"), 0, time.perf_counter()
    while (seconds := time.perf_counter() - begun) < 0.02:
        exec(code)
        repeats += 1
    print(seconds / repeats, flush=True)
"""


def _environments(settings: Settings) -> dict[str, dict[str, str]]:
    clones = {"now": ROOT, "before": settings.against} if settings.against else {}
    return {name: {**os.environ, "PYTHONPATH": str(Path(clone).resolve())} for name, clone in clones.items()}


def _report(title: str, timers: Mapping[str, Timer], rounds: int, at_most: float) -> None:
    times = interleave(timers, rounds)
    compare(f"{title} / the release", times["now"], times["before"], at_most=at_most)


@contextmanager
def _interpreter(environment: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _TIMER], env=environment, cwd="/", **pipes) as process:
        yield process


def compare_statements(settings: Settings, statements: Mapping[str, str], setup: str = "pass") -> None:
    """The statements may use only public names."""

    def timer(process: subprocess.Popen[str], statement: str) -> Timer:
        def run() -> float:
            print(statement, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return run

    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(_interpreter(env)) for name, env in _environments(settings).items()
        }
        for process in processes.values():
            timer(process, setup)()
        for title, statement in statements.items() if processes else ():
            _report(title, {name: timer(each, statement) for name, each in processes.items()}, 100, LIMIT)


def compare_command(settings: Settings, title: str, *words: object, rounds: int = 200) -> None:
    timers = {name: command(*words, env=env, cwd="/") for name, env in _environments(settings).items()}
    if timers:
        _report(title, timers, rounds, LIMIT)
