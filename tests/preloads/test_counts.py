"""Thread counts are the program's, and the launch's own are set only where CPUs are divided."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.machines import TWO_SOCKETS
from support.running import (
    BY_A_SHELL,
    CORES,
    HOST,
    OMPPLACE,
    json_lines,
    need_cores,
    ompplace,
    plain_placement,
    show,
)

from ompplace import OMPProcessManager, _protocol

TEAM = OMPProcessManager().plan[0].threads
GRANT = {"PBS_JOBID": "1.host", "NCPUS": 1}
SIZES = "library = load('gnu'); report = lambda: say(library.team_size()); report(); in_thread(report)\n"


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def counts(*options, **variables):
    lines = ompplace("run", *options, "--", "env", env=variables).stdout.splitlines()
    pairs = (line.partition("=") for line in lines)
    return {name: value for name, _, value in pairs if name in _protocol.COUNT_VARIABLES}


def team_size(*words, **keywords):
    return len(json_lines(ompplace("run", *words, **keywords).stdout)[0]["teams"][0].split())


def test_plain_run_sets_and_replaces_no_count():
    assert counts() == counts("--cpus", min(HOST.allowed)) == {}
    users = {"OMP_NUM_THREADS": "3,2", "OPENBLAS_NUM_THREADS": "999", "MKL_NUM_THREADS": "nonsense"}
    assert counts(**users) == users


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ({}, (4, 4, 4, 4)),
        ({"OMP_NUM_THREADS": "2"}, (2, 2, 2, 4)),
        ({"OMP_NUM_THREADS": " 2,2"}, (" 2,2", 2, 2, 4)),
        ({"OMP_NUM_THREADS": "64", "NUMBA_NUM_THREADS": "3"}, (4, 4, 4, 3)),
        ({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "64"}, (1, 4, 1, 4)),
        ({"OPENBLAS_NUM_THREADS": "1"}, (4, 4, 1, 4)),
        ({"GOTO_NUM_THREADS": "2", "OMP_NUM_THREADS": "3"}, (3, 3, 2, 4)),
        ({"OMP_NUM_THREADS": "0", "MKL_NUM_THREADS": "many"}, (4, 4, 4, 4)),
    ],
)
def test_the_users_counts_are_ceilings_unless_threads_are_asked_for(machine, monkeypatch, users, expected):
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    names = [f"{each}_NUM_THREADS" for each in ("OMP", "MKL", "OPENBLAS", "NUMBA")]
    divided = OMPProcessManager(2, topology=machine(TWO_SOCKETS)).env(0)
    assert [divided[name] for name in names] == list(map(str, expected))
    forced = OMPProcessManager(2, topology=machine(TWO_SOCKETS), threads=3).env(0)
    assert [forced[name] for name in names] == ["3"] * 4


@pytest.mark.live
@pytest.mark.fixed_pins
def test_threads_sizes_the_team_and_leaves_the_mask(native, machine):
    (report,) = json_lines(ompplace("run", "--threads", 1, "--", native.program()).stdout)
    assert report["teams"] == [str(HOST.allowed)]
    placement = OMPProcessManager(topology=machine(TWO_SOCKETS), threads=3).plan[0]
    assert (str(placement.cpus), placement.places) == ("0-7", "{0,1,2,3,4,5,6,7},{1},{2}")


def test_a_count_above_the_cores_gets_their_siblings(tree):
    def planned(*words, **variables):
        (worker,) = show("--sysroot", tree(TWO_SOCKETS), *words, env=variables)["plan"]["workers"]
        return worker["cpus"], worker["threads"]

    whole = ["--cpus", "0-15"]
    assert planned(*whole, OMP_NUM_THREADS=8) == ("0-7", 8)
    assert planned("--smt", 1, OMP_NUM_THREADS=16) == ("0-7", 16)
    assert planned(*whole, OMP_NUM_THREADS=10) == ("0-15", 10)
    assert planned(*whole, MKL_NUM_THREADS=99) == ("0-15", 16)
    assert planned(*whole, "--", "env", "OMP_NUM_THREADS=16", "true") == ("0-15", 16)


@pytest.mark.live
@pytest.mark.fixed_pins
def test_a_team_above_the_cores_has_a_cpu_for_each_thread(native):
    if len(HOST.allowed) == len(CORES):
        pytest.skip("needs SMT")
    done = ompplace("run", "--", native.program(), env={"OMP_NUM_THREADS": len(HOST.allowed)})
    assert json_lines(done.stdout)[0]["teams"][0].split()[1:] == list(map(str, HOST.allowed))[1:]


@pytest.mark.live
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "manager"])
def test_a_count_holds_if_it_is_set_before_the_imports(worker, plain):
    setting, usual = "os.environ['OMP_NUM_THREADS'] = '1'\n", plain_placement().threads if plain else TEAM
    assert worker(setting + SIZES + "say(getenv('MKL_NUM_THREADS'))", plain=plain) == [[1], [1], [None]]
    assert worker("load('gnu')\n" + setting + SIZES, plain=plain) == [[usual]] * 2
    assert worker(setting + "del os.environ['OMP_NUM_THREADS']\n" + SIZES, plain=plain) == [[usual]] * 2


@pytest.mark.parametrize("setter", ["set_it()", "in_thread(set_it)"])
@pytest.mark.parametrize(
    "way", ["os.putenv('OMP_NUM_THREADS', ' 1')", "ctypes.CDLL(None).putenv(b'OMP_NUM_THREADS=1')"]
)
def test_a_count_set_before_the_imports_reaches_threads_that_run_already(worker, way, setter):
    code = f"""
        import concurrent.futures, ctypes
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()
        set_it = lambda: {way}
        {setter}
        library = load("gnu")
        say(pool.submit(library.team_size).result(), len(masks(library).split()))
    """
    assert worker(code, plain=True) == [[1, 1]]


@pytest.mark.parametrize("inner", [[], ["--threads", "keep"], ["--threads", 2]], ids=str)
def test_a_launch_inside_a_launch_keeps_its_count_unless_told(native, inner):
    command = ["--threads", 1, "--", *OMPPLACE, "run", *inner, "--", native.program()]
    assert team_size(*command) == (2 if 2 in inner else 1)


def test_an_inner_envs_count_holds_for_the_libraries_that_follow_it(worker):
    code = SIZES + "say(getenv('MKL_NUM_THREADS'), getenv('OPENBLAS_NUM_THREADS'))"
    users = {"OPENBLAS_NUM_THREADS": TEAM}
    assert worker(code, through=["env", "OMP_NUM_THREADS=1"], env=users) == [[1], [1], [None, str(TEAM)]]


@pytest.mark.parametrize(("ours", "programs"), [(1, 2), (2, 1)])
def test_a_programs_count_stands_even_if_it_equals_ours(worker, ours, programs):
    setting = f"os.environ.update(OMP_NUM_THREADS='{programs}', OPENBLAS_NUM_THREADS='{ours}')\n"
    asking = "say(getenv('OPENBLAS_NUM_THREADS'), getenv('MKL_NUM_THREADS'))"
    assert worker(setting + asking, threads=ours) == [[str(ours), None]]


def test_a_shells_larger_count_does_not_hide_its_others(worker):
    shell = ["env", "OMP_NUM_THREADS=2", "OPENBLAS_NUM_THREADS=1"]
    assert worker("say(getenv('OPENBLAS_NUM_THREADS'))", through=shell, threads=1) == [["1"]]


@pytest.mark.slow
def test_torchs_own_default_follows_a_plan():
    """A torch without MKL, as on Arm, takes its count from this function."""
    if not find_spec("torch"):
        pytest.skip("needs torch")
    library = Path(find_spec("torch").origin).parent / "lib/libtorch_cpu.so"
    code = f"import ctypes, torch; c = ctypes.CDLL({str(library)!r})\n"
    code += "print(c._ZN2at27intraop_default_num_threadsEv())"
    for options in (["--cpus", min(HOST.allowed)], ["--claim", 1]):
        assert ompplace("run", *options, "--", sys.executable, "-c", code).stdout == "1\n"


@pytest.mark.live
@pytest.mark.parametrize("family", ["gnu", "llvm", "intel"])
def test_under_a_grant_the_count_is_a_default(native, family):
    program = native.program(family=family)
    helper = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    for way in ((), BY_A_SHELL, helper):
        assert team_size("--", *way, program, env=GRANT) == 1
        assert team_size("--", *way, "env", "OMP_NUM_THREADS=3", program, env=GRANT) == 3
    assert counts(**GRANT) == {"NUMEXPR_NUM_THREADS": "1"}


@pytest.mark.parametrize("name", ["libgomp.so.1.0.0", "libomp.so"])
@pytest.mark.fixed_pins
def test_the_newest_runtimes(native, worker, name):
    """From GCC 13 libgomp reads `environ` itself, as libomp does."""
    if "OMPPLACE_TEST_RUNTIMES" not in os.environ:
        pytest.skip("OMPPLACE_TEST_RUNTIMES does not name a folder with conda-forge's libgomp and libomp")
    runtime = Path(os.environ["OMPPLACE_TEST_RUNTIMES"], name)
    program = native.program(family="gnu" if "gomp" in name else "llvm")
    assert team_size("--runtime", runtime, "--", program, env=GRANT) == 1
    if "gomp" in name:
        code = "work = lambda: say(masks(load('gnu')).split()[-1])\nwork()\nos.waitpid(in_fork(work), 0)"
        cpus = OMPProcessManager().plan[0].cpus
        assert worker(code, runtime=runtime) == [[str(max(cpus))], [str(cpus)]]


def test_a_static_program_gets_a_grants_count_as_a_variable(build):
    assert team_size("--", build("-fopenmp", "-static"), env=GRANT) == 1


POOLS = """
import json, os, lightgbm, numexpr, numpy, pyarrow, threadpoolctl, torch
blas = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
trees = lightgbm.LGBMRegressor()._process_n_jobs(None)
print(json.dumps({"": [*blas, torch.get_num_threads(), numexpr.nthreads, pyarrow.cpu_count(), trees]}))
"""


@pytest.mark.slow
def test_real_pools_obey_a_grant():
    for name in ("lightgbm", "numexpr", "pyarrow", "torch"):
        if not find_spec(name):
            pytest.skip(f"needs {name}")
    for way in ((), BY_A_SHELL):
        done = ompplace("run", "--", *way, sys.executable, "-c", POOLS, env=GRANT)
        assert set(json_lines(done.stdout)[0][""]) == {1}


@pytest.mark.slow
def test_joblibs_workers_divide_a_workers_team():
    pytest.importorskip("joblib")
    code = "import joblib, os; names = 'OMP_NUM_THREADS', 'MKL_NUM_THREADS'\n"
    code += "print(*joblib.Parallel(2)(map(joblib.delayed(os.getenv), names)))"
    for options in ([], ["--threads", TEAM]):
        done = ompplace("run", *options, "--", sys.executable, "-c", code)
        assert done.stdout.split() == [str(TEAM // 2)] * 2
    padded = {"VECLIB_MAXIMUM_THREADS": "1" + " " * 20000}
    assert ompplace("run", "--threads", TEAM, "--", sys.executable, "-c", code, env=padded).stdout == "1 1\n"
