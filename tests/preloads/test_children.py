"""A worker's children keep its mask, and get neither its team nor its preload."""

import json
import sys

import pytest
from support.running import ompplace, planned_masks

from ompplace import OMPProcessManager

pytestmark = pytest.mark.live

WORKER = """
import json, os, shlex, subprocess, sys, threading
mask = "$(grep Cpus_allowed_list /proc/self/status | cut -f2)"
command = ["sh", "-c", f'echo "$OMP_NUM_THREADS|$OMP_PLACES|$LD_PRELOAD|{mask}"']
print(os.environ["OMP_NUM_THREADS"], flush=True)
subprocess.run(command)
subprocess.run(command, env=dict(os.environ))
os.system(shlex.join(command))
os.waitpid(os.posix_spawnp("sh", command, os.environ), 0)
if not os.fork():
    os.execvp("sh", command)
os.wait()
thread = threading.Thread(target=subprocess.run, args=(command,))
thread.start(), thread.join()
subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "77"})
"""


def test_every_way_to_start_a_child():
    (placement,) = OMPProcessManager().plan
    done = ompplace("run", "--", sys.executable, "-c", WORKER, env={"LD_PRELOAD": "libm.so.6"})
    own, *children, chosen = done.stdout.splitlines()
    assert own == str(placement.threads)
    assert children == [f"||libm.so.6|{placement.cpus}"] * 6
    assert chosen == f"77||libm.so.6|{placement.cpus}"


def test_inherit_passes_everything_on():
    (placement,) = OMPProcessManager().plan
    lines = ompplace("run", "--inherit", "--", sys.executable, "-c", WORKER).stdout.splitlines()
    assert all(line.startswith(f"{placement.threads}|{placement.places}|/") for line in lines[1:-1])
    assert len(lines) == 8


def test_a_program_that_replaces_the_worker_keeps_its_places(native):
    code = f"import os; os.execv({str(native.program())!r}, ['team'])"
    (team,) = json.loads(ompplace("run", "--", sys.executable, "-c", code).stdout)["teams"]
    assert team == planned_masks(OMPProcessManager().plan[0])


def test_forked_child_starts_no_team_on_the_places(native):
    code = """
import os, teams
library = teams.load("gnu")
if not os.fork():
    print(len(library.team_masks().split()), flush=True)
    os._exit(0)
os.wait()
"""
    from support.running import PROGRAMS

    done = ompplace("run", "--", native.python("gnu", "renamed"), "-c", code, cwd=PROGRAMS)
    assert done.stdout == "1\n"
