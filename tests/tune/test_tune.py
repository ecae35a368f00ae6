"""`tune` on real commands. Their scores come from their plans, so that no test depends on a clock."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.running import CORES, OMPPLACE, PROGRAMS, is_running, need_cores, ompplace, run, wait_for
from support.terminal import CTRL_C, PROMPT, Shell

from ompplace import CpuSet

pytestmark = pytest.mark.slow

METRIC = ("--metric", "score: ([0-9.]+)")
FEW_PLANS = ("--cpus", str(CpuSet().union(*CORES[:2])), "--smt", "1", "--allocator", "none")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    need_cores(2)
    monkeypatch.chdir(tmp_path)


def job(expression):
    return [sys.executable, "-IS", str(PROGRAMS / "tunable.py"), expression]


def tune(expression, *options, **keywords):
    return ompplace("tune", "--copies", *METRIC, *FEW_PLANS, *options, "--", *job(expression), **keywords)


def verdict(expression, *options):
    return json.loads(tune(expression, "--json", *options).stdout)


def runs():
    """The id, the workers and the threads of each."""
    return [tuple(map(int, line.split())) for line in Path("runs").read_text().splitlines()]


def test_the_scores_of_all_workers_are_summed_and_the_line_can_be_pasted():
    done = tune("10")
    assert "many times, and up to 2 copies of it side by side" in done.stderr and "\r" not in done.stderr
    assert "2.00 times as good as the command alone (between 1.96 and 2.04)" in " ".join(done.stdout.split())
    assert "Use:" in done.stdout
    assert re.search(r"\n20 .*############ .*2 x 1, -n 2\n", done.stdout)
    assert re.search(r"\n10 .* ###### .*the command alone", done.stdout)
    assert max(map(len, done.stdout.splitlines()[:-1])) <= 100
    os.remove("runs")
    run(
        "sh", "-c", done.stdout.splitlines()[-1], env={"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    )
    assert [each[1:] for each in runs()] == [(2, 1), (2, 1)]


def test_minimize_takes_the_worst_worker():
    result = verdict(
        "9 if alone else 5 if workers == 1 else 1 + 6 * int(os.getenv('OMPPLACE_RANK'))", "--minimize"
    )
    assert (result["best"]["score"], result["significant"]) == (pytest.approx(5), True)
    assert result["gain"] == pytest.approx(9 / 5) and {*result["best"]["options"]} == {*FEW_PLANS}
    assert {score for each in result["trials"] if each["workers"] == 2 for score in each["scores"]} == {7}


def test_a_given_option_is_fixed_and_a_tie_goes_to_the_command_alone():
    result = verdict("10", "-n", "1")
    assert {workers for _, workers, _ in runs()} == {0, 1}
    assert result["format"] == 1 and not result["significant"] and result["best"] == result["baseline"]
    assert result["baseline"].keys() >= {"options", "workers", "threads", "score", "scores"}
    assert "It is a tie" in tune("10", "-n", "1").stdout


def test_the_command_alone_gets_the_users_variables_and_mask():
    seen = "open('seen', 'a').write(f'{os.environ}{os.sched_getaffinity(0)}\\n') if alone else fail('x')"
    env = {"OMP_NUM_THREADS": 7}
    run(*job(seen), env=env)
    tune(seen, env=env)
    assert len(set(Path("seen").read_text().splitlines())) == 1 < len(runs())


@pytest.mark.parametrize(
    ("mishap", "error"),
    [("fail", "worker 1 failed with exit status 1"), ("hang", "it was stopped after")],
    ids=["fails", "hangs"],
)
def test_a_trial_that_goes_wrong_is_reported_and_never_wins(mishap, error):
    second = "os.getenv('OMPPLACE_RANK') == '1'"
    result = verdict(f"{mishap}('the port is taken') if {second} else 1000 if workers == 2 else 1 + workers")
    bad = [each for each in result["trials"] if each["error"]]
    assert {(error in each["error"], each["stderr"], each["workers"]) for each in bad} == {
        (True, "the port is taken", 2)
    }
    assert result["best"]["workers"] == 1 and not any(is_running(pid) for pid, _, _ in runs())


def test_a_failures_output_stays_text():
    assert "  | \\x1b]0;title" in tune("fail('\\x1b]0;title') if workers == 2 else 1").stdout


def test_without_a_metric_a_trial_far_behind_is_stopped():
    words = [
        "tune",
        "--copies",
        "--json",
        "--budget",
        "6s",
        *FEW_PLANS,
        "--",
        *job("workers == 2 and hang('slow')"),
    ]
    result = json.loads(ompplace(*words).stdout)
    assert {each["workers"] for each in result["trials"] if "far behind" in (each["error"] or "")} == {2}
    assert result["best"]["workers"] == 1


@pytest.mark.parametrize(
    ("options", "expression", "words"),
    [
        ([], "fail('no such model')", ["status 1", "make it work first", "  no such model"]),
        (["--metric", "tokens: (.*)"], "1", ["'tokens: (.*)' matches no number", "  score: 1"]),
        ([], "0", ["gives 0, not above 0"]),
        (["--budget", "2"], "hang('serving')", ["a command that ends", "  serving"]),
    ],
)
def test_a_command_that_is_no_good_alone_stops_it_at_once(options, expression, words):
    metric = () if "--metric" in options else METRIC
    done = ompplace("tune", *metric, *options, "--", *job(expression), status=2)
    assert all(word in done.stderr for word in words) and not done.stdout, done.stderr
    ((pid, _, _),) = runs()
    assert not is_running(pid)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--metric", "(["], "--metric '(['"),
        (["--minimize"], "add that, or drop --minimize"),
        (["--budget", "0"], "--budget"),
        (["--budget", "soon"], "'soon'"),
        (["--rank", "0"], "drop --rank"),
        (["-n", "99999"], "99999"),
    ],
)
def test_a_wrong_call_starts_nothing(options, words):
    assert words in ompplace("tune", *options, "--", *job("1"), status=2).stderr
    assert not Path("runs").exists()


def test_a_missing_command_has_the_shells_status():
    assert "no-such-job" in ompplace("tune", "--", "no-such-job", status=127).stderr


def test_nothing_is_left_running():
    tune("leave_a_daemon()", "--bind", "threads", "--threads", "1")
    daemons = Path("daemons").read_text().split()
    assert len(daemons) > 3 and not any(is_running(int(pid)) for pid in daemons)


STALLS = "leave_a_daemon() and hang('') if len(open('runs').readlines()) > 2 else 1 + workers"


def stalled_processes():
    wait_for(lambda: Path("daemons").exists() and Path("daemons").read_text())
    return [*(pid for pid, _, _ in runs()), *map(int, Path("daemons").read_text().split())]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_it(start, number):
    tuner = start(
        *OMPPLACE, "tune", "--json", *METRIC, *FEW_PLANS, "--", *job(STALLS), stderr=subprocess.DEVNULL
    )
    pids = stalled_processes()
    tuner.send_signal(number)
    output = tuner.stdout.read()
    wait_for(lambda: not any(map(is_running, pids)))
    if number != signal.SIGKILL:
        assert tuner.wait() == 128 + number and json.loads(output)["complete"] is False


def test_nothing_outlives_a_kill_of_its_group_or_of_its_other_process(start):
    for kill in (lambda pid: os.killpg(pid, 9), lambda pid: psutil.Process(pid).children()[0].kill()):
        words = [*OMPPLACE, "tune", *METRIC, *FEW_PLANS, "--", *job(STALLS)]
        tuner = start(*words, stderr=subprocess.DEVNULL, start_new_session=True)
        pids = stalled_processes()
        kill(tuner.pid)
        wait_for(lambda pids=pids: not any(map(is_running, pids)))
        assert tuner.wait() in (-9, 128 + 9)
        os.remove("runs"), os.remove("daemons")


def test_a_trial_during_which_it_was_paused_does_not_count(start):
    pauses = "open('gate').read() or 1000 if len(open('runs').readlines()) == 1 else 1"
    os.mkfifo("gate")
    tuner = start(
        *OMPPLACE, "tune", "--json", *METRIC, *FEW_PLANS, "--", *job(pauses), stderr=subprocess.DEVNULL
    )
    wait_for(lambda: Path("runs").exists() and runs())
    tuner.send_signal(signal.SIGTSTP)
    wait_for(lambda: psutil.Process(tuner.pid).status() == psutil.STATUS_STOPPED)
    wait_for(lambda: psutil.Process(runs()[0][0]).status() == psutil.STATUS_STOPPED)
    tuner.send_signal(signal.SIGCONT)
    Path("gate").write_text("")
    assert {*json.load(tuner.stdout)["baseline"]["scores"]} == {1}


def test_a_terminal_shows_progress_and_ctrl_c_prints_what_is_known(tmp_path):
    shell = Shell(tmp_path)
    try:
        shell.run("export TERM=xterm")
        shell.type(shlex.join([*OMPPLACE, "tune", *METRIC, *FEW_PLANS, "--", *job(STALLS)]) + "\n")
        shell.expect(r"trial 3, at most [45]:\d\d left")
        pids = stalled_processes()
        shell.type(CTRL_C)
        shown = shell.expect(PROMPT)
    finally:
        shell.close()
    assert "the default plan" in shown and "It was stopped before a winner was confirmed" in shown
    assert "may be cut short" in shown and "Traceback" not in shown and not any(map(is_running, pids))


def test_installed_allocators_are_tried():
    if "libjemalloc" not in ompplace("show", "--allocator", "jemalloc", status=None).stdout:
        pytest.skip("needs jemalloc")
    words = ["-n", "1", "--threads", "1", "--", *job("1 + ('jemalloc' in preloads)")]
    assert "run -n 1 --threads 1 --allocator jemalloc -- " in ompplace("tune", *METRIC, *words).stdout


def test_only_runtimes_that_are_proved_safe_are_tried(native):
    native.runtime("llvm")

    def tried(python):
        script = "import os; print('score:', 1 + ('libomp.so' in os.environ.get('LD_PRELOAD', '')))"
        words = ["--json", *METRIC, *FEW_PLANS, "-n", "1", "--threads", "2", "--", python, "-c", script]
        return json.loads(ompplace("tune", *words).stdout)

    assert tried(native.python("gnu"))["best"]["options"][-2:] == ["--runtime", "llvm"]
    assert all("--runtime" not in each["options"] for each in tried(native.python())["trials"])


def plainly(expression, *options, **keywords):
    words = ["--json", *METRIC, *FEW_PLANS, "--spin", "auto", *options]
    return ompplace("tune", *words, "--", *job(expression), **keywords)


def test_one_copy_at_a_time_and_a_pool_gets_children():
    result = json.loads(
        plainly("run_a_pool() if len(open('runs').readlines()) == 1 else 1 + children").stdout
    )
    assert "--children 2" in " ".join(result["best"]["options"])
    assert {workers for _, workers, _ in runs()} == {0, 1}


def test_each_trial_reads_a_file_from_where_it_stood():
    Path("input").write_text("skip 42")
    with open("input", "rb", buffering=0) as file:
        file.read(5)
        result = json.loads(plainly("int(input())", "--copies", stdin=file).stdout)
    assert {score / each["workers"] for each in result["trials"] for score in each["scores"]} == {42}


@pytest.mark.parametrize("writer", ["echo 42", "until test -e runs; do sleep 0.01; done; echo 42; :>sent"])
def test_a_pipe_with_data_is_refused(writer):
    waits = "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('sent'), True)] and 1 or 1"
    words = [*OMPPLACE, "tune", *METRIC, "--", *job(waits)]
    done = run("sh", "-c", f"({writer}) | {shlex.join(words)}", status=2)
    assert "a pipe with data" in done.stderr and not done.stdout


def test_the_last_run_is_a_whole_one():
    writes = "(open('result', 'w'), workers and hang('stuck'), open('result', 'w').write('whole'))[-1]"
    done = plainly(writes, "--budget", "2")
    assert Path("result").read_text() == "whole" and "cut short" not in done.stderr
    assert [workers for _, workers, _ in runs()] == [0, 1, 0]


def test_a_number_that_turns_unreadable_or_changes_its_unit_ends_it():
    assert "'score: 1,5'" in plainly("'1,5' if workers else 1", status=2).stderr
    assert "unit has changed" in plainly("'1.2 s' if workers else '950 ms'", status=2).stderr


def test_noise_takes_neither_disk_nor_memory():
    noisy = (
        "[sys.stderr.write('x' * (1 << 20)) for _ in range(200)] and os.fstat(2).st_size + 1 if alone else 1"
    )
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    code += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    words = [*OMPPLACE, "tune", "--json", *METRIC, *FEW_PLANS, "--budget", "2", "--", *job(noisy)]
    done = run(sys.executable, "-c", code, *words)
    assert json.loads(done.stdout)["baseline"]["score"] == 1 and int(done.stderr.split()[-1]) < 150_000


@pytest.mark.guest
def test_copies_are_sized_by_their_trees_and_fit_a_cgroups_limit(cgroup):
    """Each process is a fifth of the limit, so only the sum shows that two copies would not fit."""
    group = cgroup(memory=400 << 20)
    words = ["--json", "--copies", *METRIC, *FEW_PLANS, "--spin=auto", "--bind=threads", "--children=0"]
    expression = "fill_memory(3, 70) if len(open('runs').readlines()) == 1 else 1 + workers"
    ompplace("tune", *words, "--budget=40", "--", *job(expression), preexec_fn=group.join)
    assert {workers for _, workers, _ in runs()} == {0, 1}
