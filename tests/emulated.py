"""The live tests for `.ci/aarch64`. Under qemu-user a program cannot exec another of its own
architecture, so each is started through the emulator, with its variables passed by -E."""

import json
import os
import platform
import subprocess

import pytest
from support.crowds import ASLEEP, READY, Team, rival_on
from support.running import CORES, PROGRAMS, planned_masks

from ompplace import OMPProcessManager


def emulated(variables, *command):
    # The emulator splits -E at commas, so only the preload goes that way; the rest it inherits.
    preload = ["-E", f"LD_PRELOAD={variables.pop('LD_PRELOAD')}"] if "LD_PRELOAD" in variables else []
    return [f"qemu-{platform.machine()}", *preload, *command]


def emulate(variables, *command):
    return subprocess.check_output(emulated(variables, *command), env=variables, cwd=PROGRAMS, text=True)


def teams(python, variables, order):
    return json.loads(emulate(variables, python, "teams.py", *order))


@pytest.mark.parametrize("order", [("gnu", "renamed"), ("renamed", "gnu")], ids="-".join)
def test_two_copies(native, order):
    python, cpus = native.python("gnu", "renamed"), [min(core) for core in CORES]
    strict = {"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in cpus), "OMP_NUM_THREADS": str(len(cpus))}
    assert teams(python, {**os.environ, **strict}, order)["teams"][1].split() == [str(cpus[0])] * len(cpus)
    with OMPProcessManager().apply(0, [python]) as placement:
        report = teams(python, dict(os.environ), order)
    assert report["teams"] == [planned_masks(placement)] * 2 and report["counts"] == [1000] * 2
    assert "libgomp" in report["preload"]


def as_under_run(python):
    """The manager's variables, without its runtime or its places."""
    variables = OMPProcessManager(bind="worker", threads="keep").env(0, [python])
    variables["LD_PRELOAD"] = variables["LD_PRELOAD"].partition(":")[0]
    return {**variables, "OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": "2"}


@pytest.mark.parametrize("flags", ["", "-fno-plt -Wl,-z,now,-z,relro"])
def test_copies_share_a_pool_and_give_what_they_give_alone(native, flags):
    python = native.python("gnu")
    libraries = [native.turns(each, flags) for each in ("renamed", "gnu", "third")]
    code = """
import os, sys
from turns import WAYS, load, team
first, *later = [load(path, os.RTLD_LAZY) for path in sys.argv[1:]]
print({team(first) == team(each, way) for each in later for way in WAYS.split()})
"""
    assert emulate(as_under_run(python), python, "-c", code, *libraries) == "{True}\n"
    alone = {**os.environ, "OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": "2"}
    command = [python, "turns.py", "1", *libraries]
    assert emulate(as_under_run(python), *command) == emulate(alone, *command)


def test_calls_do_not_split(native):
    python = native.python("gnu")
    code = f"import ctypes, teams; ctypes.CDLL({str(native.runtime('old'))!r}, ctypes.RTLD_GLOBAL)\n"
    code += "print(teams.load('gnu').team_count(ctypes.c_long(1000)))"
    assert emulate(dict(os.environ), python, "-c", code) == "2000\n"
    assert emulate(as_under_run(python), python, "-c", code) == "1000\n"


@pytest.mark.parametrize("options", [{}, {"runtime": "none"}], ids=["preloaded", "two copies"])
def test_a_fork_after_work(native, options):
    code = """
import os, signal, teams, threading, time
libraries = [teams.load("gnu"), teams.load("renamed")]
def work():
    print(*[f"{len(each.team_masks().split())} {each.team_sum():.9f}" for each in libraries], flush=True)
# qemu-user 7.2 aborts if a fork's new thread gets the number of one of its parent's threads.
# These hold the low numbers until the teams have taken higher ones.
teams_started = threading.Event()
for _ in range(2 * os.cpu_count()):
    threading.Thread(target=teams_started.wait).start()
work()
threads = len(os.listdir("/proc/self/task"))
teams_started.set()
while len(os.listdir("/proc/self/task")) > threads - 2 * os.cpu_count():
    time.sleep(0.01)
if not os.fork():
    signal.alarm(60)
    work()
    os._exit(0)
os.wait()
"""
    python = native.python("gnu", "renamed")
    with OMPProcessManager(**options).apply(0, [python]) as placement:
        output = emulate(dict(os.environ), python, "-c", code)
    assert output.split() == [str(placement.threads), "8.178368104"] * 4


def test_a_crowded_team_gives_way_and_comes_back(native, start):
    python = native.python("renamed")
    with OMPProcessManager(runtime="none").apply(0, [python]) as placement:
        variables = dict(os.environ)
    command = emulated(variables, python, "waits.py", "regions", "renamed")
    team = Team(start(*command, env=variables, stdin=subprocess.PIPE, cwd=PROGRAMS), pause=0.3)
    team.becomes(READY)
    with rival_on(max(placement.team), native.plain_program("spinner"), emulated({})):
        team.becomes(ASLEEP)
    team.becomes(READY)
