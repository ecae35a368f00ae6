"""Each finding is provoked in a real process. Its printed fix then gives the sound twin."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from importlib.util import find_spec

import psutil
import pytest
from support.checking import BUSY, CPUS, PAIR, SPINNER, STRICT, faults, filled_in, findings
from support.running import (
    CORES,
    HOST,
    OMPPLACE,
    PROGRAMS,
    kill_tree,
    ompplace,
    run,
    wait_for,
)

from ompplace import CpuSet, Error, OMPProcessManager, check, fix

pytestmark = [pytest.mark.alone, pytest.mark.slow]


def test_stacked_threads(native, start, provoke):
    env = {"OMP_NUM_THREADS": 2}
    victim = start("taskset", "-c", CPUS[0], native.program(), "spin", env=env, ready=1)
    assert f"2 busy threads share 1 CPU ({CPUS[0]})" in provoke("stacked-threads", victim, env=env).message


@pytest.mark.live
def test_sibling_threads(native, start, provoke):
    if len(CORES[0]) < 2:
        pytest.skip("needs SMT")
    provoke("sibling-threads", start("taskset", "-c", CORES[0], native.program(), "spin", ready=1))


def test_page_faults(native, start, provoke):
    words = [native.program("temporaries"), "steps 4000 6 20", "ready", "steps 4000 6 1000000000"]
    victim = start(*words, ready=1, start_new_session=True)
    finding = provoke("page-faults", victim, severity="advice", start_new_session=True)
    assert "page faults a second" in finding.message and finding.fix.endswith(" run -- YOUR_COMMAND")


def test_a_team_for_each_request(native, start):
    code = """
import threading, teams
library = teams.load("gnu")
def serve():
    while True:
        request = threading.Thread(target=lambda: [library.team_sleeps() for _ in range(3)])
        request.start()
        request.join()
for _ in range(4):
    threading.Thread(target=serve).start()
print("ready", flush=True)
"""
    victim = start(native.python("gnu"), "-c", code, cwd=PROGRAMS, ready=1)
    finding = wait_for(lambda: findings(victim).get("stacked-threads"))
    assert "threads of the program work at once" in finding.message and "run --threads " in finding.fix


def test_piled_teams(native, start, provoke):
    victim = start(native.python("gnu", "renamed"), BUSY, "threads", "gnu", env=STRICT, ready=2)
    provoke("piled-teams", victim, env=STRICT, ready=2)


@pytest.mark.parametrize("placed", [True, False])
def test_oversized_team(native, start, provoke, placed):
    prefix, env = ([*OMPPLACE, "run", "--map", PAIR, "--no-home", "--"], {}) if placed else ([], STRICT)
    victim = start(*prefix, native.program(), "spin", 4 * len(CORES), env=env, ready=1)
    finding = provoke("oversized-team", victim, env=env)
    assert f"one team of {4 * len(CORES)} has only 2 places" in finding.message
    assert (f"run --map {PAIR} --no-home --" in finding.fix) == placed


def test_the_cure_for_a_count_that_is_too_large_beats_the_variable(native, start, provoke):
    env = {"OMP_NUM_THREADS": 4 * len(HOST.allowed)}
    victim = start(*OMPPLACE, "run", "--map", PAIR, "--", native.program(), "spin", env=env, ready=1)
    assert "--threads 2" in provoke("oversized-team", victim, env=env).fix


def test_two_teams_of_a_placed_worker_are_not_one(native, start, provoke):
    command = [*OMPPLACE, "run", "--cpus", PAIR, native.python("gnu", "renamed"), BUSY, "threads", "gnu"]
    assert (
        "2 threads of the program work at once"
        in provoke("stacked-threads", start(*command, ready=2), ready=2).message
    )


@pytest.mark.parametrize(
    ("way", "code", "words"),
    [
        ("requests", "stacked-threads", "threads of the program work at once"),
        ("joblib_threads", "stacked-threads", "2 threads of the program work at once"),
        ("idle_blas", "idle-spinning", "spins between calls"),
        ("own_mask", "pinned-main", "sched_setaffinity"),
    ],
)
def test_the_blame_and_the_cure_in_real_libraries(start, provoke, way, code, words):
    if not (find_spec("torch") and find_spec("sklearn")):
        pytest.skip("needs torch and scikit-learn")
    victim = start(sys.executable, PROGRAMS / "blamed.py", way, ready=1)
    wait_for(lambda: code in findings(victim))
    assert words in provoke(code, victim).message


def test_a_report_shows_itself_in_a_notebook(native, start):
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    victim = start("taskset", "-c", CPUS[0], native.program(), "spin", 2, ready=1)
    report, repair = check(victim.pid), fix(victim.pid, cpus=PAIR, dry_run=True)
    assert "\nfault: stacked-threads\n" in pretty(report) and "would move 2 threads" in pretty(repair)
    assert str(pickle.loads(pickle.dumps(report))) == pretty(report) and "\x1b" not in str(report)


def test_narrowed_runtime(native, start, provoke):
    victim = start(native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed", env=STRICT, ready=1)
    message = provoke("narrowed-runtime", victim, env=STRICT).message
    assert "libgomp-b.so (on-renamed 1.0)" in message
    assert "(the system)" in message or "(conda)" in message


@pytest.mark.live
def test_narrowed_runtime_with_a_team_of_one(native, start, provoke):
    # Passive, or on a slow machine the idle team would still be spinning during the sample.
    env = {"OMP_PLACES": STRICT["OMP_PLACES"], "OMP_WAIT_POLICY": "passive"}
    # With no count the first team has a thread for each CPU of the mask, so the mask must match the places.
    command = ["taskset", "-c", PAIR, native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed"]
    victim = start(*command, env=env, ready=1)
    assert "only one thread is busy" in provoke("narrowed-runtime", victim, env=env).message


def test_pinned_main(native, start, provoke):
    victim = start(native.python("gnu", "renamed"), BUSY, "children", "gnu", env=STRICT, ready=2)
    provoke("pinned-main", victim, env=STRICT, ready=2)


@pytest.mark.parametrize("code", ["preload-missing", "preload-ignored", "preload-too-old"])
def test_bad_preloads(native, start, provoke, tmp_path, code):
    preload = native.runtime("old") if code == "preload-too-old" else tmp_path / "libgomp.so.1"
    if code == "preload-ignored":
        preload.write_text("no library")
    env = {"LD_PRELOAD": preload}
    victim = start(native.program(), "idle", env=env, ready=1, stderr=subprocess.DEVNULL)
    assert str(preload) in provoke(code, victim, env=env, stderr=subprocess.DEVNULL).message


def test_calls_that_split_with_no_preload(native, start, provoke):
    code = f"import ctypes, time; ctypes.CDLL({str(native.runtime('old'))!r}, ctypes.RTLD_GLOBAL)\n"
    code += f"ctypes.CDLL({str(native.library('gnu'))!r}); print('ready', flush=True); time.sleep(600)"
    message = provoke("split-calls", start(sys.executable, "-c", code, ready=1)).message
    assert "libteam-gnu.so" in message and "libgomp-a.so" in message and "_runtime_" in message


TURNS = """
import ctypes, sys
if sys.argv[1] == "global":
    ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
libraries = list(map(ctypes.CDLL, sys.argv[2:]))
[(library.set_count(2), library.plain()) for library in libraries]
print("ready", flush=True)
while True:
    [library.plain() for library in libraries]
"""


def test_separate_pools(native, start, provoke):
    command = [sys.executable, "-c", TURNS, "local", native.turns("gnu"), native.turns("renamed")]
    provoke("separate-pools", start(*command, env={"OMP_WAIT_POLICY": "active"}, ready=1), severity="advice")


@pytest.mark.parametrize(
    ("options", "scope", "pools", "words"),
    [
        (None, "local", [0, 1], "2, since its runtimes keep apart"),
        (None, "global", [0, None], "one, since one runtime serves all"),
        ([], "local", [0, 0], "one, which 2 runtimes share"),
        (["--runtime", "gnu"], "local", [0, 0], "one, which 2 runtimes share"),
        (["--runtime", "none"], "local", [0, 1], "2, since its runtimes keep apart"),
    ],
)
def test_whether_copies_share_a_pool(native, start, options, scope, pools, words):
    prefix = [] if options is None else [*OMPPLACE, "run", *options, "--"]
    libraries = [native.turns("gnu"), native.turns("renamed")]
    command = [*prefix, native.python("gnu"), "-c", TURNS, scope, *libraries]
    victim = start(*command, env={"OMP_WAIT_POLICY": "passive"}, ready=1)
    report = check(victim.pid, interval=0.1)
    assert sorted((each["pool"] for each in report.processes[0].runtimes), key=str) == pools
    assert f"pools    {words}" in str(report)


def test_a_preload_that_a_space_has_split(native, start, provoke, tmp_path):
    (tmp_path / "my libs").mkdir()
    env = {"LD_PRELOAD": shutil.copy(native.runtime("gnu"), tmp_path / "my libs")}
    victim = start(native.program(), "idle", env=env, ready=1, stderr=subprocess.DEVNULL)
    message = provoke("preload-missing", victim, env=env, stderr=subprocess.DEVNULL).message
    assert env["LD_PRELOAD"] in message and "space" in message


def test_runtime_clash(native, start, provoke):
    env = {"LD_PRELOAD": native.runtime("intel")}
    provoke("runtime-clash", start(native.program(family="llvm"), "idle", env=env, ready=1), env=env)


def test_shared_cores(native, start, provoke):
    victims = [start("taskset", "-c", PAIR, native.program(), "spin", ready=1) for _ in range(2)]
    provoke("shared-cores", *victims, ready=2)


@pytest.mark.live
def test_workers_on_siblings(native, start, provoke):
    if len(CORES[0]) < 2:
        pytest.skip("needs SMT")
    victims = [
        start("taskset", "-c", cpu, native.program(), "spin", 1, ready=1) for cpu in list(CORES[0])[:2]
    ]
    provoke("shared-cores", *victims, ready=2)


@pytest.mark.live
def test_busy_neighbour(native, start, provoke):
    victim = start(*OMPPLACE, "run", "--cpus", PAIR, native.program(), "spin", ready=1)
    neighbour = start("taskset", "-c", CPUS[1], native.plain_program("spinner"), ready=1)
    finding = provoke("busy-neighbour", victim)
    assert finding.pids == (victim.pid, neighbour.pid) and str(neighbour.pid) not in finding.fix.split()
    assert os.sched_getaffinity(neighbour.pid) == {CPUS[1]}
    assert os.sched_getscheduler(neighbour.pid) == os.SCHED_OTHER


def test_a_neighbour_on_every_core_calls_for_a_smaller_team(native, start):
    victim = start(*OMPPLACE, "run", "--cpus", PAIR, native.program(), "spin", ready=1)
    for core in CORES:
        start("taskset", "-c", min(core), *SPINNER, ready=1)
    finding = findings(victim)["busy-neighbour"]
    assert "--threads" in finding.fix and "--cpus" not in finding.fix and finding.live is None


def test_conflicting_variables(native, start, provoke):
    env = {**STRICT, "OMP_PROC_BIND": "false", "MKL_NUM_THREADS": 1}
    victim = start(native.program(), "idle", env=env, ready=1)
    message = provoke("conflicting-variables", victim, severity="advice", env=env).message
    assert "OMP_PROC_BIND=false" in message and "MKL_NUM_THREADS=1" in message


@pytest.mark.parametrize("threads", [1, 2], ids=["moved", "narrowed"])
def test_drift(native, start, provoke, threads):
    victim = start(*OMPPLACE, "run", "--smt", 1, "--threads", threads, native.program(), "idle", ready=1)
    run("taskset", "-a", "-p", "-c", CPUS[1], victim.pid)
    provoke("plan-drift", victim)


@pytest.mark.guest
def test_rewritten_cpuset(native, start, provoke, cgroup):
    inside = cgroup()
    victim = start(
        *OMPPLACE,
        "run",
        "--smt",
        1,
        "--threads",
        2,
        native.program(),
        "spin",
        ready=1,
        preexec_fn=inside.join,
    )
    inside.narrow(CORES[2] | CORES[3])
    assert "cpuset has changed" in provoke("plan-drift", victim, preexec_fn=inside.join).message


@pytest.mark.guest
def test_throttled(native, start, provoke, cgroup):
    inside = cgroup(quota=0.5)
    victim = start(native.program(), "spin", env={"OMP_NUM_THREADS": 4}, ready=1, preexec_fn=inside.join)
    finding = findings(victim)["throttled"]
    assert finding.severity == "fault" and "allows 0.5 CPUs" in finding.message
    line = filled_in(finding)
    kill_tree(victim)
    inside = cgroup(quota=1.2)
    assert "throttled" not in findings(start("sh", "-c", line, ready=1, preexec_fn=inside.join))


@pytest.mark.live
@pytest.mark.skipif(sum(bool(node.cpus & HOST.allowed) for node in HOST.nodes) < 2, reason="needs two nodes")
class TestNodes:
    def test_team_across_nodes(self, native, start, provoke):
        cpus = CpuSet(min(node.cpus) for node in HOST.nodes[:2])
        victim = start(*OMPPLACE, "run", "--cpus", cpus, native.program(), "spin", ready=1)
        provoke("team-across-nodes", victim, severity="advice")

    def test_remote_memory(self, native, start, provoke):
        near, far = HOST.nodes[:2]
        victim = start("taskset", "-c", min(far.cpus), native.program(), "spin", 1, 48, ready=1)
        run("taskset", "-a", "-p", "-c", min(near.cpus), victim.pid)
        assert f"is on node {far.id}" in provoke("remote-memory", victim).message


class TestNoFalseAlarm:
    @pytest.mark.parametrize("options", ["", "-n 2", "--bind strict", "--bind worker", "--smt all"])
    def test_sound_workers(self, native, start, options):
        command = [native.python("gnu", "renamed"), BUSY, "last", "gnu", "renamed"]
        assert not findings(start(*OMPPLACE, "run", *options.split(), *command, ready=1 + ("-n" in options)))

    def test_worker_with_a_blas_pool_or_a_helper(self, native, start):
        code = """
import numpy, os, teams, subprocess, sys
subprocess.Popen(sys.argv[1:])
library, matrix = teams.load("gnu"), numpy.ones((200, 200))
os.write(1, b"ready\\n")  # Unbuffered, print makes two writes, and the helper's line can land between.
while True:
    library.team_count(1000), matrix @ matrix
"""
        env = {"PYTHONPATH": sysconfig.get_path("purelib")}
        for helper, ready in ((["true"], 1), (SPINNER, 2)):
            command = [native.python("gnu", "renamed"), "-c", code, *helper]
            worker = start(*OMPPLACE, "run", *command, env=env, cwd=PROGRAMS, ready=ready)
            assert not faults(worker)
            kill_tree(worker)

    def test_unused_copy_under_strict_places(self, native, start):
        python = native.python("gnu", "renamed")
        code = "import teams; used = teams.load('gnu'); teams.load('renamed'); used.team_spin(0)"
        assert not findings(start(python, "-c", code, env=STRICT, cwd=PROGRAMS, ready=1))

    def test_idle_and_ordinary_programs(self, native, start):
        assert not findings(start(native.program(), "idle", env=STRICT, ready=1), start("sleep", 600))
        assert not findings(*(start(*SPINNER, ready=1) for _ in range(len(HOST.allowed) + 1)))


class TestOddProcesses:
    def test_escape_codes_stay_out(self, native, start, tmp_path):
        program = tmp_path / "a) R \x1b[2J(b"
        shutil.copy(native.program(), program)
        victim = start("taskset", "-c", CPUS[0], program, "spin", env={"OMP_NUM_THREADS": 2}, ready=1)
        for words in (["check"], ["check", "--json"], ["fix", "--dry-run", "--cpus", PAIR]):
            text = ompplace(*words, victim.pid, status=1).stdout
            assert "stacked-threads" in text and "\x1b" not in text

    def test_an_idle_process_cannot_be_judged(self, start):
        victim = start("sleep", 600)
        text = ompplace("check", victim.pid).stdout
        assert "could not judge" in text and "no fault" not in text
        assert "could not be judged" in check(victim.pid, interval=0.02).notes[0]

    def test_zombie(self, start):
        zombie = start("true")
        wait_for(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
        assert "zombie" in ompplace("check", zombie.pid).stdout

    def test_threads_and_children_that_end_mid_read(self, native, start):
        victim = start(native.python("gnu", "renamed"), BUSY, "churn", "gnu", ready=1)
        assert all(check(victim.pid, interval=0.02).processes[0].pid == victim.pid for _ in range(25))

    def test_deleted_library(self, native, start, tmp_path):
        preload = shutil.copy(native.runtime("gnu"), tmp_path)
        victim = start(native.program(), "idle", env={"LD_PRELOAD": preload}, ready=1)
        os.unlink(preload)
        report = check(victim.pid, interval=0.02)
        assert not report.findings and report.processes[0].runtimes[0]["preloaded"]

    @pytest.mark.guest
    def test_another_mount_namespace(self, native, start, tmp_path):
        script = f"mount -t tmpfs none {tmp_path}; cp {native.runtime('old')} {tmp_path}; "
        script += f"LD_PRELOAD={tmp_path}/libgomp-a.so exec {native.program()} idle"
        assert faults(start("unshare", "-m", "sh", "-c", script, ready=1)) == {"preload-too-old"}

    def test_another_users_process(self):
        if os.geteuid():
            pid, prefix = 1, ""
        else:  # Give up root once all is imported, since the checkout may be root's alone.
            pid, prefix = (
                os.getpid(),
                "import ompplace.cli._check, os, psutil; os.setuid(65534); ",
            )
        code = f"{prefix}from ompplace.cli import main; exit(main(['check', '{pid}']))"
        assert "another user" in run(sys.executable, "-c", code, status=2).stderr

    def test_500_threads_are_a_few_lines(self, start):
        code = "import threading\nfor _ in range(499): threading.Timer(600, print).start()"
        victim = start(sys.executable, "-c", code + "\nprint('ready', flush=True)", ready=1)
        table = ompplace("check", victim.pid).stdout.split("\n\n")[0].splitlines()
        assert len(table) < 6 and table[2].split()[0] == "500"


def test_verify_holds_workers_against_the_plan(native):
    with OMPProcessManager(2) as manager:
        with pytest.raises(Error, match="no worker"):
            manager.verify()
        with manager.popen(0, [native.program(), "idle"], stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            before = manager.verify(0.05)
            os.sched_setaffinity(worker.pid, manager.plan[1].cpus)
            after = manager.verify(0.05)
            worker.kill()
    assert before.ok and not after.ok and after.findings[0].code == "plan-drift"


def test_run_check_reports_once_and_keeps_the_status(native):
    done = ompplace("run", "--check", "timeout", 3, native.program(), "spin", status=124)
    assert done.stderr.count("may run on") == 1 and "1 idle" in done.stderr
    assert len(re.findall(r"^(no fault|\d+ faults?) in ", done.stderr, re.MULTILINE)) == 1
    # Other work on this machine is not the test's doing.
    assert set(re.findall(r"^fault: (.*)", done.stderr, re.MULTILINE)) <= {"busy-neighbour"}
    assert "nothing was checked" in ompplace("run", "--check", "true").stderr


def test_watch_ends_with_the_process(start):
    victim = start("sleep", 600)
    watcher = start(*OMPPLACE, "check", "--watch", "--json", "--interval", 0.05, victim.pid)
    reports = [json.loads(watcher.stdout.readline()) for _ in range(2)]
    victim.kill()
    time.sleep(0.1)
    assert all(report["ok"] and report["format"] == 1 for report in reports)
    assert watcher.wait(30) == 0


def test_the_thread_that_checks_is_never_busy():
    """It is runnable whenever it looks, and with many threads to read it has a long turn too."""
    code = """
import ompplace, threading, time
[threading.Thread(target=time.sleep, args=[600], daemon=True).start() for _ in range(300)]
time.sleep(0.1)
print([ompplace.check(interval=0.05).processes[0].busy for _ in range(5)])
"""
    assert run(sys.executable, "-c", code).stdout == "[0, 0, 0, 0, 0]\n"
