"""Real wheels, which `pip install .[wheels]` brings."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.running import BY_A_SHELL, PROGRAMS, need_cores, ompplace, run, show, under_manager

from ompplace import OMPProcessManager

WORKLOADS = [sys.executable, PROGRAMS / "workloads.py"]


def needs(*names):
    missing = [name for name in names if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@needs("torch", "sklearn")
@pytest.mark.parametrize("first", ["torch", "sklearn.ensemble"])
@pytest.mark.slow
def test_thread_counts_and_helpers_masks(first):
    (placement,) = OMPProcessManager().plan
    report = json.loads(ompplace("run", "--", *WORKLOADS, first).stdout)
    counts = report["counts"]
    assert counts["torch"] == counts["sklearn"] == placement.threads
    assert set(counts["blas"]) == {min(64, placement.threads)}  # the wheels' OpenBLAS stops at 64
    assert report["helpers"] == [list(placement.cpus)] * 2


@needs("torch", "sklearn", "xgboost", "lightgbm")
@pytest.mark.slow
def test_results_equal_an_unplaced_runs(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path}
    placed = json.loads(ompplace("run", "--", *WORKLOADS, "sklearn.ensemble", "results", env=env).stdout)
    unplaced = json.loads(run(*WORKLOADS, "torch", "results", env=env).stdout)
    assert placed["results"] == pytest.approx(unplaced["results"], rel=1e-9) and len(placed["results"]) == 7


ONE_POOL = """
import json, os, threading, sklearn.cluster, lightgbm, numpy, threadpoolctl, torch
def read(thread, name):
    return open(f"/proc/self/task/{thread}/{name}").read()
def working_threads(work):  # other than this one
    work()
    threads = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    before = {each: read(each, "schedstat") for each in threads if "ompplace" not in read(each, "comm")}
    work()
    return [each for each in before if read(each, "schedstat") != before[each]]
rows = numpy.random.default_rng(0).random((50000, 8))
clusters = sklearn.cluster.KMeans(4, n_init=1).fit(rows)
trees = lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, rows[:, 0]), 2)
compiled, tensor = torch.compile(lambda each: each.sin().sum()), torch.rand(1 << 20)
jobs = [lambda: clusters.predict(rows), lambda: trees.predict(rows), tensor.exp, lambda: compiled(tensor)]
teams = [working_threads(job) for job in jobs]
with threadpoolctl.threadpool_limits(1):
    limited = working_threads(lambda: clusters.fit(rows))
print(json.dumps([teams, limited]))
"""


@needs("torch", "sklearn", "lightgbm")
@pytest.mark.slow
def test_real_wheels_and_compiled_code_have_the_same_threads(tmp_path):
    env = {"OMP_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1, "OMP_WAIT_POLICY": "passive"}
    env["TORCHINDUCTOR_CACHE_DIR"] = tmp_path
    teams, limited = json.loads(
        ompplace("run", "--", *BY_A_SHELL, sys.executable, "-c", ONE_POOL, env=env).stdout
    )
    assert len(set(teams[0]).intersection(*teams)) == 1 and not limited


def test_scikit_learn_1_2_2s_libgomp_is_not_preloaded(native, tmp_path):
    if "OMPPLACE_TEST_OLD_SKLEARN" not in os.environ:
        pytest.skip("OMPPLACE_TEST_OLD_SKLEARN does not name a folder with scikit-learn 1.2.2")
    folder = Path(os.environ["OMPPLACE_TEST_OLD_SKLEARN"])
    (old,) = folder.glob("scikit_learn.libs/libgomp*")
    (native.make_venv(tmp_path, ["gnu"]) / "old.pth").write_text(f"{folder}\n")
    command = [tmp_path / "bin/python", PROGRAMS / "teams.py", "gnu"]
    assert json.loads(run(*command, env={"LD_PRELOAD": old}).stdout)["counts"] == [2000]
    assert json.loads(under_manager(*command))["counts"] == [1000]
    assert "scikit-learn 1.2.2" in {found["owner"] for found in show("--", *command)["runtime"]["found"]}


# vLLM pinned its own runtime's team by affinity calls; torch's copy then started on one CPU.
ARM_REPORT = """
import ctypes, os, sys
cpus = sorted(os.sched_getaffinity(0))[:4]
import sklearn.ensemble, torch
torch.set_num_threads(len(cpus))
gomp = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "learn.libs/libgomp" in line))
Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
pin = Body(lambda _: os.sched_setaffinity(0, [cpus[gomp.omp_get_thread_num()]]))
gomp.GOMP_parallel(pin, None, len(cpus), 0)
matrix = torch.rand(600, 600)
matrix @ matrix
print("ready", flush=True)
while True:
    matrix @ matrix
"""


@needs("torch", "sklearn")
@pytest.mark.slow
def test_check_names_the_arm_reports_fault(start):
    need_cores(2)
    victim = start(sys.executable, "-c", ARM_REPORT, ready=1)
    report = json.loads(ompplace("check", "--json", victim.pid, status=1).stdout)
    finding = report["findings"][0]
    assert finding["code"] == "narrowed-runtime"
    assert all(word in finding["message"] for word in ("(scikit-learn ", "(torch ", "torch/lib/libgomp"))
    assert not {"OMP_PLACES", "GOMP_CPU_AFFINITY"} & report["processes"][0]["variables"].keys()


@needs("torch", "sklearn", "xgboost", "lightgbm")
@pytest.mark.parametrize("through", [(), BY_A_SHELL], ids=["preloaded", "behind a shell"])
@pytest.mark.slow
def test_forks_after_work_give_the_parents_results(through):
    done = ompplace("run", "--", *through, sys.executable, PROGRAMS / "fork_after_work.py")
    assert done.stdout.split()[1::2] == ["True"] * 10
