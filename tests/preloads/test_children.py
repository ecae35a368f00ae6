"""A worker's children keep its mask, and get neither its team nor its preload."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.running import OMPPLACE, need_cores, ompplace, planned_masks, run

from ompplace import OMPProcessManager, _protocol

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


@pytest.mark.live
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


@pytest.mark.live
def test_a_program_that_replaces_the_worker_keeps_its_places(native):
    code = f"import os; os.execv({str(native.program())!r}, ['team'])"
    (team,) = json.loads(ompplace("run", "--", sys.executable, "-c", code).stdout)["teams"]
    assert team == planned_masks(OMPProcessManager().plan[0])


SEEN = """
def seen(*names, **added):
    output = subprocess.check_output(["env", "-0"], env={**os.environ, **added}, text=True)
    variables = dict(entry.split("=", 1) for entry in output.split("\\0") if entry)
    assert variables["OMPPLACE_ROLE"] == "helper"
    say(*map(variables.get, names))
"""
USERS = {"OMP_NUM_THREADS": "1", "OMP_PLACES": "cores", "KMP_AFFINITY": "it's $odd", "OMP_THREAD_LIMIT": "1"}


def test_a_helper_has_the_users_environment_whole(worker):
    code = """
        import shlex
        command = [sys.executable, "-Ic", "import json, os; print(json.dumps([dict(os.environ)]))"]
        subprocess.run(command)
        os.system(shlex.join(command))
        os.waitpid(in_fork(lambda: subprocess.run(command)), 0)
    """
    expected = {**os.environ, "OMP_WAIT_POLICY": "passive", **USERS}
    for (variables,) in (environments := worker(code, env=USERS)):
        ours = {name for name in variables if name not in expected or variables[name] != expected[name]}
        public = {
            f"OMPPLACE_{name}" for name in ("RANK", "WORKERS", "CPUS", "BIND", "DEPTH", "ROLE", "MANAGERS")
        }
        assert (
            ours - {"PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE"} == public
            and USERS.items() <= variables.items()
        )
    assert len(environments) == 3


def test_an_inner_envs_count_is_the_programs_own(worker):
    need_cores(2)
    code = SEEN + "say(load('gnu').team_size(), os.getenv('MKL_NUM_THREADS'))\n"
    code += "seen('OMP_NUM_THREADS', 'MKL_NUM_THREADS')"
    assert worker(code, through=["env", "OMP_NUM_THREADS=1"]) == [[1, None], ["1", None]]


def test_a_count_set_before_the_imports_is_obeyed(worker):
    need_cores(2)
    report = "say(library.team_size(), getenv(b'OPENBLAS_NUM_THREADS'))"
    start = "import ctypes; getenv = ctypes.CDLL(None).getenv\n"
    count, imports = "os.environ['OMP_NUM_THREADS'] = '1'\n", "library = load('gnu')\n"
    assert worker(start + count + imports + report) == [[1, 0]]
    assert worker(start + imports + count + report) == [[OMPProcessManager().plan[0].threads, 0]]


def test_the_counts_stay_as_a_cap_where_the_mask_is_wider(worker):
    need_cores(2)
    code = SEEN + "seen('OMP_NUM_THREADS', 'OPENBLAS_NUM_THREADS', 'MKL_NUM_THREADS')"
    assert worker(code, bind="worker", threads=1, env={"MKL_NUM_THREADS": 64}) == [["1", "1", "1"]]


def test_the_cap_does_not_overrule_a_smaller_count(worker):
    need_cores(2)
    code = SEEN + "seen('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'NUMBA_NUM_THREADS')"
    assert worker(code, bind="worker", threads=1, env={"OMP_NUM_THREADS": 1}) == [["1", None, "1"]]


@pytest.mark.guest
def test_a_quota_caps_a_childs_team(native, cgroup):
    command = [sys.executable, "-c", f"import subprocess; subprocess.run([{str(native.program())!r}])"]
    for done in (
        ompplace("run", "--", *command, preexec_fn=cgroup(quota=2).join),
        ompplace("run", "--bind", "worker", "--threads", 2, "--", *command),
    ):
        assert len(json.loads(done.stdout)["teams"][0].split()) == 2


def test_accelerates_count_is_only_that(worker):
    code = (
        SEEN
        + """
seen("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS", VECLIB_MAXIMUM_THREADS="7")
os.environ["VECLIB_MAXIMUM_THREADS"] = "7"
seen("VECLIB_MAXIMUM_THREADS", "MKL_NUM_THREADS")"""
    )
    assert worker(code) == [["7", None]] * 2


def test_joblibs_workers_get_the_count_that_joblib_means():
    pytest.importorskip("joblib")
    code = "import joblib, os; names = 'OMP_NUM_THREADS', 'MKL_NUM_THREADS'\n"
    code += "print(joblib.Parallel(2)(map(joblib.delayed(os.getenv), names)))"
    alone = run("taskset", "-c", OMPProcessManager().plan[0].cpus, sys.executable, "-c", code).stdout
    assert ompplace("run", "--", sys.executable, "-c", code).stdout == alone and "None" not in alone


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
    assert worker(SEEN + f"seen(*{list(USERS)}, 'MKL_NUM_THREADS')", through=inner, env=USERS) == [
        [*USERS.values(), None]
    ]


@pytest.mark.live
def test_an_env_file_from_3046706_still_does_its_job(native):
    """These are the variables that it wrote, for this installation's folder."""
    need_cores(2)
    (placement,), folder = OMPProcessManager().plan, Path(_protocol.__file__).parent
    preloads = f"{folder}/libompplace-worker.so:{folder}/libompplace-home.so:{native.runtime('gnu')}"
    scoped = {"OMP_NUM_THREADS": placement.threads, "MKL_DYNAMIC": "FALSE", "OMP_PLACES": placement.places}
    scoped |= {"OMP_PROC_BIND": "close", "OMPPLACE_HOME": 1, "OMPPLACE_PRELOAD": preloads}
    scoped |= {"OMPPLACE_THREADS": placement.threads}
    env = scoped | {"OMPPLACE_SCOPED": ":".join([*scoped, "OMPPLACE_SCOPED"]), "OMPPLACE_BIND": "threads"}
    env |= {"LD_PRELOAD": preloads, "OMPPLACE_DEPTH": 1, "OMPPLACE_RANK": 0, "OMPPLACE_CPUS": placement.cpus}
    taskset = ["taskset", "-c", placement.cpus]
    done = run(*taskset, sys.executable, "-c", WORKER, env=env)
    assert done.stdout.splitlines()[1:7] == [f"|||{placement.cpus}"] * 6 and not done.stderr
    moves = json.loads(run(*taskset, native.program("regions"), env=env).stdout)
    assert (moves["plain"], moves["other_thread"]) == (2, 0)
    assert json.loads(run(native.program(), env=env).stdout)["teams"] == [planned_masks(placement)]


def test_no_preload_of_ours_reads_as_llvms_runtime():
    preloads = OMPProcessManager().env(0, ["sh"])["LD_PRELOAD"] + OMPProcessManager().env(0)["LD_PRELOAD"]
    assert "ompplace-worker.so" in preloads and "libomp" not in preloads
