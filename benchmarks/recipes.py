"""The ways to start workers that are compared, and a crew of workers that runs jobs on demand."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ompplace import OMPProcessManager
from ompplace._process.descendants import stop_trees

PEERS = ("nothing set", "mask and count", "strict places", "vLLM's recipe")
OURS = {"ompplace": [], "--no-home": ["--no-home"]}
_lock_spaces = itertools.count(os.getpid() * 16)


def own_locks() -> dict[str, str]:
    """Variables for one crew, which when idle must not hold the CPUs that another would pin."""
    return {"OMPPLACE_LOCK_SPACE": str(next(_lock_spaces))}


def torchs_libgomp() -> str:
    site = Path(find_spec("torch").origin).parents[1]
    return str(next(site.glob("torch*/**/libgomp*")))


def _recipe(name: str, workers: int, rank: int) -> tuple[list[str], dict[str, str]]:
    """The words before the command, and the variables. Every recipe gets the same CPUs."""
    if name in OURS:
        share = [f"-n{workers}", f"--rank={rank}"] if workers > 1 else []
        return [sys.executable, "-m", "ompplace", "run", *share, *OURS[name], "--"], {}
    cpus = OMPProcessManager(workers).plan[rank].team
    count, preload = {"OMP_NUM_THREADS": str(len(cpus))}, {"LD_PRELOAD": torchs_libgomp()}
    strict = {**count, "OMP_PLACES": cpus.places(), "OMP_PROC_BIND": "close"}
    return {
        "nothing set": ([], {}),
        "mask and count": (["taskset", "--cpu-list", str(cpus)], count),
        "strict places": ([], strict),
        "strict+preload": ([], {**strict, **preload}),
        "vLLM's recipe": ([], {**count, **preload, "GOMP_CPU_AFFINITY": " ".join(map(str, cpus))}),
    }[name]


class Crew:
    """Workers that stay alive and idle, so that recipes can take turns without paying for imports."""

    def __init__(self, recipe: str, workers: int, first_import: str) -> None:
        self.processes = []
        env = {**os.environ, **own_locks()}
        for rank in range(workers):
            words, variables = _recipe(recipe, workers, rank)
            words += [sys.executable, str(Path(__file__).with_name("jobs.py")), first_import]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            pipes["stderr"] = None if recipe in OURS else subprocess.DEVNULL  # libgomp warns of strict places
            self.processes.append(subprocess.Popen(words, env={**env, **variables}, cwd="/", **pipes))
        for process in self.processes:
            if not process.stdout.readline():
                sys.exit(f"a worker under the recipe {recipe!r} failed to start")

    def run(self, job: str) -> list[list[float]]:
        """Each worker's seconds for each repeat of the job. They all start at once."""
        time.sleep(0.15 if "numpy" in job else 0.03)  # for the last crew's threads to stop spinning
        for process in self.processes:
            print(job, file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in self.processes]

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.stdin.close()
        stop_trees([process.pid for process in self.processes if not _ends(process)], 1)


def _ends(process: subprocess.Popen[str]) -> bool:
    try:
        return process.wait(10) is not None
    except subprocess.TimeoutExpired:
        return False


_BURSTS = """
import sys, time
work, pause = map(float, sys.argv[1:])
while True:
    end = time.process_time() + work
    while time.process_time() < end:
        pass
    time.sleep(pause)
"""


@contextmanager
def busy_process(work: float = 1, pause: float = 0) -> Iterator[None]:
    """It pauses for `pause` seconds after each `work` seconds on a CPU."""
    in_bursts = [sys.executable, "-S", "-c", _BURSTS, str(work), str(pause)]
    with subprocess.Popen(in_bursts if pause else ["sh", "-c", "while :; do :; done"]) as process:
        try:
            yield
        finally:
            process.kill()
