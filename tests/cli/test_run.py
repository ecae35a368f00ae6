import os
import pty
import random
import select
import signal
import subprocess
import sys
import termios
import time

import psutil
import pytest
from support.running import HOST, OMPPLACE, is_running, ompplace, run, wait_for

from ompplace import OMPProcessManager

pytestmark = pytest.mark.skipif(len(HOST.allowed) < 2, reason="needs 2 CPUs")
RUN_TWO = [*OMPPLACE, "run", "-n", 2]
# Prints its own id and that of a descendant which has left both its parent and its session.
FAMILY = ["sh", "-c", "(setsid sleep 600 & echo $$ $!); sleep 600"]


def pids_of(launcher):
    return [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]


@pytest.mark.parametrize("options", [[], ["--tag"]])
def test_arguments_stdin_and_status_pass_untouched(options):
    words = ["a b", "", "--json", "-n", "{rank}", "$HOME", "\udcff"]
    script = 'printf "<%s>" "$@"; cat; exit 7'
    done = ompplace("run", *options, "sh", "-c", script, "sh", *words, input="typed\n", status=7)
    assert done.stdout.removeprefix("[0] ") == "".join(f"<{word}>" for word in words) + "typed\n"


def test_one_worker_takes_the_launchers_place(start):
    launcher = start(*OMPPLACE, "run", "--", "sh", "-c", "echo $$")
    assert int(launcher.stdout.read()) == launcher.pid


@pytest.mark.parametrize("workers", [1, 2])
def test_signal_state_and_locale_are_as_the_caller_left_them(workers):
    command = ["sh", "-c", "grep -E '^Sig(Ign|Blk)' /proc/self/status; echo ${LC_CTYPE-unset}"]
    env = {"LANG": "C", "LC_ALL": ""}
    lines = run(
        "env", "-u", "LC_CTYPE", *OMPPLACE, "run", "-n", workers, *command, env=env
    ).stdout.splitlines()
    assert set(lines) == set(run("env", "-u", "LC_CTYPE", *command, env=env).stdout.splitlines())


@pytest.mark.parametrize(
    ("end", "status", "words"), [("exit 3", 3, "status 3"), ("kill -9 $$", 137, "SIGKILL")]
)
def test_one_failure_stops_the_others(end, status, words):
    script = f'[ "$OMPPLACE_RANK" = 1 ] && {end}; sleep 600'
    done = run(*RUN_TWO, "sh", "-c", script, status=status, timeout=30)
    assert "worker 1" in done.stderr and words in done.stderr


def test_commands_that_cannot_run(tmp_path):
    (tmp_path / "plain").write_text("true\n")
    (tmp_path / "orphan").write_text("#!/no/such/shell\n")
    (tmp_path / "orphan").chmod(0o755)
    for workers in (1, 2):
        for command, status in (("no-such-command", 127), ("./plain", 126), (".", 127), ("./orphan", 127)):
            done = ompplace("run", "-n", workers, command, status=status, cwd=tmp_path)
            assert done.stderr.count("\n") == 1 and command in done.stderr


def test_tag_keeps_lines_whole():
    code = """
import os
for _ in range(300):
    os.write(1, b"{rank}" * 9000)
    os.write(1, b"\\n")
os.write(2, b"end")
"""
    done = run(*RUN_TWO, "--tag", "--substitute", sys.executable, "-c", code)
    assert sorted(done.stdout.splitlines()) == ["[0] " + "0" * 9000] * 300 + ["[1] " + "1" * 9000] * 300
    assert {"[0] end", "[1] end"} <= set(done.stderr.splitlines())


@pytest.mark.parametrize("victim", ["launcher", "group", "keeper"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(start, victim, number):
    launcher = start(*RUN_TWO, *FAMILY, start_new_session=True)
    pids = pids_of(launcher)
    target = {"launcher": launcher.pid, "group": -launcher.pid, "keeper": psutil.Process(pids[0]).ppid()}
    os.kill(target[victim], number)
    assert launcher.wait(30) in (128 + number, -number)
    assert wait_for(lambda: not any(map(is_running, pids)))


def test_other_signals_are_forwarded(start):
    launcher = start(
        *RUN_TWO, "sh", "-c", "trap 'echo got; exit' USR1; echo ready; sleep 600 & wait", ready=2
    )
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.stdout.read() == "got\ngot\n"


def test_a_worker_that_ignores_sigterm_is_killed(start):
    script = "trap '' TERM; echo ready; sleep 600"
    launcher = start(*RUN_TWO, "--grace", 0.2, "sh", "-c", script, ready=2, stderr=subprocess.PIPE)
    launcher.terminate()
    assert launcher.wait(30) == 137 and "did not stop within 0.2 s" in launcher.stderr.read()


def test_the_supervisor_sleeps(start):
    launcher = start(*RUN_TWO, "--tag", *FAMILY)
    launcher.stdout.readline(), launcher.stdout.readline()
    watchers = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
    time.sleep(0.3)
    before = [(each.num_ctx_switches(), each.cpu_times()[:2]) for each in watchers]
    time.sleep(0.7)
    assert [(each.num_ctx_switches(), each.cpu_times()[:2]) for each in watchers] == before


def test_ctrl_c_acts_once_and_leaves_the_terminal_sane(start):
    code = """
import os, signal, termios, time
count = []
signal.signal(signal.SIGINT, lambda *_: count.append(1))
settings = termios.tcgetattr(0)
settings[3] &= ~termios.ECHO
termios.tcsetattr(0, termios.TCSANOW, settings)
os.write(1, b"ready ")
while not count:
    time.sleep(0.01)
time.sleep(0.5)
os.write(1, b"got %d " % len(count))
os._exit(130)
"""
    terminal, side = pty.openpty()
    before = termios.tcgetattr(side)
    command = ["setsid", "--ctty", *RUN_TWO, sys.executable, "-c", code]
    launcher = start(*command, stdin=side, stdout=side, stderr=side)
    seen = b""
    while seen.count(b"ready") < 2:
        seen += os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert launcher.wait(30) == 130
    while select.select([terminal], [], [], 0)[0]:
        seen += os.read(terminal, 1000)
    assert seen.count(b"got 1") == 2 and b"Traceback" not in seen
    assert termios.tcgetattr(side) == before
    os.close(terminal), os.close(side)


def test_starts_and_stops_leak_nothing():
    """OMPPLACE_TEST_CYCLES=1000 is the full run."""
    cycles, rng, me = int(os.environ.get("OMPPLACE_TEST_CYCLES", 25)), random.Random(0), psutil.Process()
    mark = f"600.{os.getpid()}"

    def cycle():
        launcher = subprocess.Popen(
            [*map(str, RUN_TWO), "sh", "-c", f"sleep {mark} & wait"], stderr=subprocess.DEVNULL
        )
        with OMPProcessManager(2) as manager:
            workers = [manager.popen(rank, ["sleep", mark]) for rank in range(2)]
            time.sleep(rng.uniform(0, 0.15))
            rng.choice(workers).kill()
        rng.choice([psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]).send_signal(
            rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        )
        launcher.wait(30)

    for _ in range(5):
        cycle()
    descriptors, memory, children = me.num_fds(), me.memory_info().rss, len(me.children())
    for _ in range(cycles):
        cycle()
    assert (me.num_fds(), len(me.children())) == (descriptors, children)
    assert me.memory_info().rss - memory < 2 << 20
    assert wait_for(
        lambda: not any(mark in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    )
