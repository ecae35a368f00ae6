"""Each known program that starts workers, unchanged and with no flag.

gunicorn --preload and torchrun compute with torch and scikit-learn. With OMPPLACE_TEST_ALL_WHEELS=1 all do.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support.families import assert_apart, expected, found
from support.running import OMPPLACE, PATIENCE, PROGRAMS, is_running, json_lines, need_cores, run, wait_for

from ompplace import OMPProcessManager

RUN = [*OMPPLACE, "run", "--"]
SCRIPTS = Path(sys.executable).parent
GUNICORN = ["served:wsgi", "--bind", "unix:socket", "--no-control-socket", "--log-level", "error"]


def need(*modules):
    for module in modules:
        if not find_spec(module):
            pytest.skip(f"needs {module}")


@pytest.fixture
def setting(native, tmp_path):
    """The keywords that run a command beside programs/served.py."""
    need_cores(2)
    variables = {"PYTHONPATH": PROGRAMS, "TEST_FAMILY": native.library("gnu"), "TEST_FOLDER": tmp_path}
    variables["TEST_WHEELS"] = os.environ.get("OMPPLACE_TEST_ALL_WHEELS", "")
    return {"env": variables, "cwd": tmp_path}


def with_wheels(setting):
    need("torch", "sklearn")
    setting["env"]["TEST_WHEELS"] = "1"


def assert_placed(reports, workers=2):
    parent = OMPProcessManager(children=workers).plan[0]
    for report in reports:
        counts = report.pop("counts")
        assert not counts or parent.threads <= counts[0] <= counts[-1] <= len(report["mask"])
    assert found(reports) == expected(parent)
    return parent


def connect(folder):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(4 * PATIENCE)
    wait_for(lambda: not connection.connect_ex(str(folder / "socket")), 4 * PATIENCE)
    return connection


def ask_each_worker(folder, name="round", workers=2):
    """A worker answers only once all have a request, so each gets one."""
    connections = []
    for number in range(1, workers + 1):
        connections.append(connect(folder))
        connections[-1].sendall(f"GET /{name} HTTP/1.0\r\n\r\n".encode())
        wait_for(lambda number=number: len(list(folder.glob(f"{name}/*"))) == number, 4 * PATIENCE)
    reports = []
    for connection in connections:
        with connection, connection.makefile("rb") as answer:
            reports.append(json.loads(answer.read().partition(b"\r\n\r\n")[2]))
    return reports


def test_gunicorn_through_reloads_and_a_kill(start, setting, tmp_path):
    need("gunicorn")
    master = psutil.Process(start(*RUN, SCRIPTS / "gunicorn", "-w", 2, *GUNICORN, **setting).pid)
    reports = ask_each_worker(tmp_path)
    known = {report["pid"] for report in reports}
    assert_placed(reports)

    def workers(of=master):
        return {child.pid for child in of.children()}

    master.send_signal(signal.SIGHUP)
    wait_for(lambda: known.isdisjoint(workers()) and len(workers()) == 2)
    assert_placed(ask_each_worker(tmp_path, "reloaded"))
    os.kill(victim := min(workers()), signal.SIGKILL)
    wait_for(lambda: victim not in workers() and len(workers()) == 2)
    assert_placed(ask_each_worker(tmp_path, "replaced"))

    known = workers()
    master.send_signal(signal.SIGUSR2)
    successor = psutil.Process(wait_for(lambda: min(workers() - known, default=0)))
    try:
        wait_for(lambda: len(workers(successor)) == 2)
        master.terminate()
        wait_for(lambda: not any(map(is_running, known)))
        assert_placed(ask_each_worker(tmp_path, "upgraded"))
    finally:
        successor.terminate()
        wait_for(lambda: not is_running(successor.pid))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_gunicorn_after_its_parent_has_computed(start, setting, tmp_path, workers):
    need("gunicorn")
    with_wheels(setting)
    setting["env"]["WEB_CONCURRENCY"] = workers
    start(*RUN, sys.executable, "-m", "gunicorn", "--preload", *GUNICORN, **setting)
    assert_placed(ask_each_worker(tmp_path, workers=workers), workers)


def test_gunicorn_as_a_daemon(setting, tmp_path):
    need("gunicorn")
    run(*RUN, SCRIPTS / "gunicorn", "--workers=2", "--daemon", "--pid", "pid", *GUNICORN, **setting)
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    try:
        reports = ask_each_worker(tmp_path)
        assert_apart(
            [report for report in reports if not report.pop("counts")], OMPProcessManager(children=2).plan[0]
        )
    finally:
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not is_running(pid))


@pytest.mark.parametrize("flags", [["--workers", "2"], []], ids=["--workers", "WEB_CONCURRENCY"])
def test_uvicorn(start, setting, tmp_path, flags):
    need("uvicorn")
    setting["env"]["WEB_CONCURRENCY"] = 5 if flags else 2
    options = [
        "--uds",
        "socket",
        "--lifespan",
        "off",
        "--log-level",
        "error",
        "--timeout-worker-healthcheck",
        60,
    ]
    start(*RUN, SCRIPTS / "uvicorn", "served:asgi", *options, *flags, **setting)
    assert_placed(ask_each_worker(tmp_path))


@pytest.mark.slow
def test_torchrun(setting):
    with_wheels(setting)
    address = ["--master-addr", "127.0.0.1", "--master-port", 20000 + os.getpid() % 9000]
    code = "import os, served; served.family.say({**served.report(), 'local': os.environ['LOCAL_RANK']})"
    (setting["cwd"] / "train.py").write_text(code)
    done = run(*RUN, SCRIPTS / "torchrun", *address, "--nproc-per-node", 2, "train.py", **setting)
    reports = json_lines(done.stdout)
    assert [report.pop("local") for report in reports] == [report["child"] for report in reports]
    assert_placed(reports)
    assert "ompplace" not in done.stderr


@pytest.mark.live
def test_xargs(setting):
    command = ["xargs", "-P", 2, "-n", 1, sys.executable, "-m", "served"]
    assert_placed(json_lines(run(*RUN, *command, input="a b", **setting).stdout))


@pytest.mark.live
def test_make(setting, tmp_path):
    if not shutil.which("make"):
        pytest.skip("needs make")
    (tmp_path / "Makefile").write_text(f"all: a b\na b:\n\t@true; {sys.executable} -m served\n")
    assert_placed(json_lines(run(*OMPPLACE, "run", "--children", 2, "--", "make", "-j2", **setting).stdout))


def test_more_jobs_than_cpus_float_with_a_thread_each(native, setting):
    jobs = len(os.sched_getaffinity(0)) + 1
    done = run(*RUN, "xargs", f"-P{jobs}", "-n1", native.program(), input="a " * jobs, **setting)
    whole = str(OMPProcessManager(bind="worker").plan[0].cpus)
    assert [report["teams"] for report in json_lines(done.stdout)] == [[whole]] * jobs
    assert "so they float, with 1 thread each" in done.stderr


def test_pytest(setting, tmp_path):
    need("xdist")
    code = "import json, os, served\ndef test():\n"
    code += "    json.dump(served.report(), open(f'{os.getpid()}.json', 'w'))\n"
    (tmp_path / "test_it.py").write_text(code)
    own_folder = f"--basetemp={tmp_path}/base"  # or it would spend its time deleting those of earlier runs
    run(*RUN, sys.executable, "-m", "pytest", own_folder, "-n", 2, "--dist", "each", **setting)
    assert_placed([json.loads(path.read_text()) for path in tmp_path.glob("*.json")])


@pytest.mark.slow
def test_dask_worker(start, setting, tmp_path):
    need("distributed")
    code = """
import distributed, family, served
with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
    print(cluster.scheduler_address, flush=True)
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2, 120)
        for report in client.run(served.report).values():
            family.say(report)
"""
    scheduler = start(sys.executable, "-c", code, **setting)
    options = ["--nworkers", 2, "--nthreads", 1, "--host", "127.0.0.1", "--no-dashboard"]
    options += ["--dashboard-address", "127.0.0.1:0", "--local-directory", tmp_path]
    address = scheduler.stdout.readline().strip()
    start(*RUN, SCRIPTS / "dask", "worker", address, *options, stderr=subprocess.DEVNULL, **setting)
    assert_placed(json_lines(scheduler.stdout.read()))


@pytest.mark.slow
def test_dasks_local_cluster(setting):
    need("distributed")
    code = """
import distributed, family, served
options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with distributed.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client() as client:
    for report in client.run(served.report).values():
        family.say(report)
"""
    done = run(*OMPPLACE, "run", "--children", 2, "--", sys.executable, "-c", code, **setting)
    assert_placed(json_lines(done.stdout))
