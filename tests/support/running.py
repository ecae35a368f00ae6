"""Runs ompplace and other programs, and reads what the kernel says of them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ompplace import CpuSet, OMPProcessManager, Topology
from ompplace._process.locks import claims

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/programs"
OMPPLACE = [sys.executable, "-m", "ompplace"]
IN_GUEST = os.environ.get("OMPPLACE_TEST_GUEST") == "1"
PATIENCE = 120 if IN_GUEST else 30
HOST = Topology.read()
CORES = [core & HOST.allowed for core in HOST.cores if core & HOST.allowed]


def with_field(name, value):
    """In front of a command under `run`, gives one field of the launch's record another value."""
    edit = f"s/@{name}=[^@]*/@{name}={value}/; s/%{name}=[^%]*/%{name}={value}/"
    return ["sh", "-c", f'OMPPLACE_LAUNCH=$(echo "$OMPPLACE_LAUNCH" | sed \'{edit}\') exec "$@"', "sh"]


def plain_placement():
    """What plain `run` comes to under the mark `fixed_pins`: a team has every CPU, and is pinned at once."""
    return OMPProcessManager(smt="all").plan[0]


def need_cores(count):
    if len(CORES) < count or HOST.quota:
        pytest.skip(f"needs {count} cores and no quota")


def free_cores(needed):
    """Those that no other job on this host has claimed."""
    held = CpuSet().union(*claims().values())
    free = [core for core in CORES if core.isdisjoint(held)]
    if len(free) < needed:
        pytest.skip(f"needs {needed} cores that no other job has claimed")
    return free


def run(*words, status=0, env=None, **keywords):
    """Run to the end. `env` is added to the environment; `status=None` takes any."""
    done = subprocess.run(
        [str(word) for word in words],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        errors="surrogateescape",
        **keywords,
    )
    assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def ompplace(*words, **keywords):
    return run(*OMPPLACE, *words, **keywords)


def under_manager(*words, env=None, **options):
    """The output of a command that the library's manager starts, and so with a preloaded runtime."""
    variables = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    with OMPProcessManager(**options) as manager:
        worker = manager.popen(0, list(map(str, words)), env=variables, cwd=PROGRAMS, stdout=subprocess.PIPE)
        output = worker.communicate(timeout=4 * PATIENCE)[0].decode()
    assert worker.returncode == 0, output
    return output


def show(*words, **keywords):
    return json.loads(ompplace("show", "--json", *words, **keywords).stdout)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def wait_for(condition, seconds=PATIENCE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_tree(process):
    """End a process that a test started, and all below it."""
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            try:
                member.kill()
            except psutil.NoSuchProcess:
                pass
    process.wait()
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe:
            pipe.close()


def planned_masks(placement):
    """What `team_masks` of programs/team.c should give in this place."""
    if placement.bind in ("worker", "none"):
        return floating_masks(placement.cpus, placement.threads)
    first, *others = placement.team
    return " ".join(map(str, [placement.cpus if placement.bind == "threads" else first, *others]))


def floating_masks(cpus, threads):
    return " ".join([str(cpus)] * threads)


BY_A_SHELL = ("sh", "-c", '"$@"; exit', "sh")  # in front of a command, hides it from the choice of a runtime
