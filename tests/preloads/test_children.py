"""A worker's children keep its mask, its counts and our library, but not its places or its runtime."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.running import OMPPLACE, ompplace, plain_placement, planned_masks, run

from ompplace import OMPProcessManager, _protocol

WORKER = """
import json, os, shlex, subprocess, sys, threading
mask = "$(grep Cpus_allowed_list /proc/self/status | cut -f2)"
command = ["sh", "-c", f'echo "$OMP_NUM_THREADS|$OMP_PLACES|$LD_PRELOAD|{mask}"']
print(os.environ["LD_PRELOAD"], flush=True)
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


LIBRARY = Path(_protocol.__file__).with_name(_protocol.WORKER_LIBRARY)


@pytest.mark.live
@pytest.mark.parametrize(("options", "count"), [((), ""), (("--threads", 1), "1")], ids=["plain", "threads"])
def test_every_way_to_start_a_child(native, options, count):
    (placement,) = OMPProcessManager().plan
    done = ompplace(
        "run",
        "--runtime",
        "gnu",
        *options,
        "--",
        native.python("gnu"),
        "-c",
        WORKER,
        env={"LD_PRELOAD": "libm.so.6"},
    )
    own, *children, chosen = done.stdout.splitlines()
    assert "libgomp" in own
    assert children == [f"{count}||libm.so.6:{LIBRARY}|{placement.share}"] * 6
    assert chosen == f"77||libm.so.6:{LIBRARY}|{placement.share}"


def test_a_helper_does_not_get_the_place_list(native):
    with OMPProcessManager().apply(0, [native.python("gnu")]) as placement:
        children = run(native.python("gnu"), "-c", WORKER).stdout.splitlines()[1:-1]
    assert children == [f"{placement.threads}||{LIBRARY}|{placement.share}"] * 6


def test_inherit_passes_everything_on(native):
    own, *children = ompplace(
        "run", "--inherit", "--runtime", "gnu", "--", native.python("gnu"), "-c", WORKER
    ).stdout.splitlines()
    assert "libgomp" in own and [line.split("|")[2] for line in children] == [own] * 7


@pytest.mark.live
@pytest.mark.fixed_pins
def test_a_program_that_replaces_the_worker_keeps_its_places(native):
    code = f"import os; os.execv({str(native.program())!r}, ['team'])"
    (team,) = json.loads(ompplace("run", "--", sys.executable, "-c", code).stdout)["teams"]
    assert team == planned_masks(plain_placement())


SEEN = """
def seen(*names, **added):
    output = subprocess.check_output(["env", "-0"], env={**os.environ, **added}, text=True)
    variables = dict(entry.split("=", 1) for entry in output.split("\\0") if entry)
    say(*map(variables.get, names))
"""
USERS = {"OMP_NUM_THREADS": "1", "OMP_PLACES": "cores", "KMP_AFFINITY": "it's $odd", "OMP_THREAD_LIMIT": "1"}
WITHOUT_PLACES = ["1", None, None, "1"]


def test_a_helper_has_the_users_environment_but_for_its_places(worker):
    code = """
        import shlex
        command = [sys.executable, "-Ic", "import json, os; print(json.dumps([dict(os.environ)]))"]
        subprocess.run(command)
        os.system(shlex.join(command))
        os.waitpid(in_fork(lambda: subprocess.run(command)), 0)
    """
    expected = {**os.environ, "OMP_WAIT_POLICY": "passive", **USERS}
    for (variables,) in (environments := worker(code, env=USERS, plain=True)):
        ours = {name for name in variables if name not in expected or variables[name] != expected[name]}
        others = {name for name in ours if not name.startswith("OMPPLACE_")}
        assert others - {"PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE"} == {"LD_PRELOAD"}
        assert [variables.get(name) for name in USERS] == WITHOUT_PLACES
    assert len(environments) == 3


@pytest.mark.guest
def test_a_quota_caps_a_childs_team(native, cgroup):
    command = [sys.executable, "-c", f"import subprocess; subprocess.run([{str(native.program())!r}])"]
    for done in (
        ompplace("run", "--", *command, preexec_fn=cgroup(quota=2).join),
        ompplace("run", "--bind", "worker", "--threads", 2, "--", *command),
    ):
        assert len(json.loads(done.stdout)["teams"][0].split()) == 2


def test_a_huge_environment_on_a_small_stack(worker):
    code = """
        threading.stack_size(128 << 10)
        many = {**os.environ, **{f"V{number}": "1" for number in range(20000)}}
        def start():
            spawned = os.posix_spawn("/bin/true", ["true"], many)
            say(os.waitpid(spawned, 0)[1], subprocess.check_output(["env"], env=many).count(b"\\nV") >= 20000)
        def mapped():
            return int(open("/proc/self/statm").read().split()[0])
        in_thread(start)
        subprocess.run(["true"], env=many)
        before = mapped()
        for _ in range(10):
            subprocess.run(["true"], env=many)
        say((mapped() - before) * os.sysconf("SC_PAGE_SIZE") < 2 << 20)
    """
    assert worker(code) == [[0, True], [True]]


def test_a_nested_launch_passes_the_users_variables_on(worker):
    inner = [*OMPPLACE, "run", "--"]
    code = SEEN + f"seen(*{list(USERS)}, 'MKL_NUM_THREADS')"
    assert worker(code, through=inner, env=USERS, plain=True) == [[*WITHOUT_PLACES, None]]
    assert worker(code, through=inner, env=USERS) == [[*WITHOUT_PLACES, "1"]]


def test_no_preload_of_ours_reads_as_llvms_runtime():
    preloads = OMPProcessManager().env(0, ["sh"])["LD_PRELOAD"] + OMPProcessManager().env(0)["LD_PRELOAD"]
    assert "ompplace-worker.so" in preloads and "libomp" not in preloads
