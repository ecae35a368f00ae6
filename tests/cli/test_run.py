import fcntl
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
from ompplace._process.locks import claims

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
    done = run(*RUN_TWO, "--grace", 1, "sh", "-c", script, status=status, timeout=30)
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


@pytest.mark.parametrize("name", ["USR1", "HUP", "WINCH", "TTIN", "ALRM", "RTMIN"])
def test_other_signals_are_forwarded(start, name):
    code = f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIG{name}])
os.write(1, b"ready\\n")
os.write(1, b"%d " % signal.sigwait([signal.SIG{name}]))
"""
    launcher, number = start(*RUN_TWO, sys.executable, "-c", code, ready=2), getattr(signal, f"SIG{name}")
    launcher.send_signal(number)
    assert (launcher.stdout.read(), launcher.wait()) == (f"{number:d} " * 2, 0)


def test_stopping_and_continuing_without_a_terminal(start):
    launcher = start(*RUN_TWO, "sh", "-c", "echo $$; exec cat", stdin=-1, preexec_fn=os.setpgrp)
    members = [psutil.Process(pid) for pid in (launcher.pid, *pids_of(launcher))]
    for number, state in ((signal.SIGTSTP, "stopped"), (signal.SIGCONT, "sleeping")) * 3:
        launcher.send_signal(number)
        assert wait_for(lambda state=state: {member.status() for member in members} == {state})


def test_as_pid_1_an_interrupt_gives_a_status(start):
    if run("unshare", "--pid", "--fork", "--mount-proc", "true", status=None).returncode:
        pytest.skip("needs a PID namespace")
    script = "kill -INT 1; exec sleep 600"
    run("unshare", "--pid", "--fork", "--mount-proc", *RUN_TWO, "sh", "-c", script, status=130)


def test_a_worker_that_kills_itself_with_sigint_gives_a_status():
    run(*RUN_TWO, "sh", "-c", "kill -INT $$", status=130)


@pytest.mark.parametrize(("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "Bad file")])
def test_output_that_cannot_be_written_is_an_error(redirection, message):
    done = run("sh", "-c", f'"$@" {redirection}', "sh", *OMPPLACE, "run", "--tag", "echo", "hi", status=1)
    assert message in done.stderr and done.stderr.count("\n") == 1


def test_a_reader_that_has_had_enough_ends_it_in_silence():
    done = run("bash", "-c", 'set -o pipefail; "$@" | head -1', "sh", *RUN_TWO, "--tag", "yes", status=141)
    assert done.stdout.endswith("] y\n") and not done.stderr


@pytest.mark.parametrize("command", ["yes", "trap '' TERM; yes", "yes | head -c 40000"])
def test_sigterm_ends_it_while_nobody_reads(start, command):
    launcher = start(*OMPPLACE, "run", "--tag", "--grace", 0.2, "sh", "-c", command, stderr=subprocess.STDOUT)
    wait_for(lambda: fcntl.ioctl(launcher.stdout, termios.FIONREAD, bytes(4)) != bytes(4))
    launcher.terminate()
    assert launcher.wait(30) in (143, 137)


def test_a_slow_reader_gets_all_of_a_failed_workers_output(start):
    launcher = start(*OMPPLACE, "run", "--tag", "--grace", 0, "sh", "-c", "yes | head -n 30000; exit 3")
    assert launcher.stdout.readline() == "[0] y\n"
    wait_for(lambda: len(psutil.Process(launcher.pid).children(recursive=True)) == 1)
    assert (launcher.stdout.read(), launcher.wait()) == ("[0] y\n" * 29999, 3)


@pytest.mark.parametrize("limit", range(6, 18))
def test_too_few_descriptors(limit):
    done = run(
        "sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", *RUN_TWO, "--tag", "echo", "hi", status=None
    )
    assert "Traceback" not in done.stderr
    if done.returncode or limit == 9:
        assert (done.returncode, done.stdout) == (2, "") and "ulimit -n" in done.stderr and limit < 16
    else:
        assert sorted(done.stdout.splitlines()) == ["[0] hi", "[1] hi"]


def test_a_progress_bar_is_shown_as_it_is_drawn(start):
    launcher = start(*OMPPLACE, "run", "--tag", "cat", stdin=subprocess.PIPE, text=False, bufsize=0)
    for written, shown in [
        (b"\r10%", b"\r[0] 10%"),
        (b"\r20", b"\r[0] 20"),
        (b"%", b"%"),
        (b"\ndos\r\n\r\nheld", b"\n[0] dos\r\n[0] \r\n"),
        (b" back\r", b"[0] held back\r"),
        (b"over\n", b"[0] over\n"),
    ]:
        launcher.stdin.write(written)
        assert launcher.stdout.read(100) == shown


def test_a_line_does_not_run_into_another_workers_bar(start, tmp_path):
    os.mkfifo(tmp_path / "0"), os.mkfifo(tmp_path / "1")
    launcher = start(*RUN_TWO, "--tag", "--substitute", "cat", tmp_path / "{rank}", text=False, bufsize=0)
    with open(tmp_path / "0", "wb", 0) as bar, open(tmp_path / "1", "wb", 0) as lines:
        for pipe, written, shown in [
            (bar, b"\r1%", b"\r[0] 1%"),
            (lines, b"news\n", b"\n[1] news\n"),
            (bar, b"\r2%", b"\r[0] 2%"),
        ]:
            pipe.write(written)
            assert launcher.stdout.read(100) == shown
    assert launcher.stdout.read(100) == b"\n"


@pytest.mark.parametrize("status", [0, 3])
def test_a_writer_that_is_left_behind_gets_the_grace(tmp_path, status):
    script = f"echo data > >(sleep 1; cat >out); exit {status}"
    done = ompplace("run", "--tag", "bash", "-c", script, status=status, cwd=tmp_path)
    assert ((tmp_path / "out").read_text(), done.stderr) == ("data\n", "")


def test_what_a_failure_leaves_behind_is_named_and_killed():
    script = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid); exit(3)"
    done = ompplace("run", "--tag", "--grace", "100ms", sys.executable, "-c", script, status=3)
    pid = int(done.stdout.split()[1])
    assert f"process {pid} (sleep)" in done.stderr and "--grace" in done.stderr and not is_running(pid)


@pytest.mark.parametrize(("option", "tag"), [("--claim=1", ""), ("--tag", "[0] ")])
def test_what_outlives_the_bare_command_outlives_a_success(start, option, tag):
    script = "exec 3<&0; (read word <&3; echo $word) & echo first"
    words = [*OMPPLACE, "run", option, "--grace", 0.1, "sh", "-c", script]
    launcher = start(*words, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    assert launcher.wait(30) == 0 and not claims()
    output, said = launcher.communicate("late\n", 30)
    assert output == f"{tag}first\n{tag}late\n" and "leaving process" in said


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_sigpipe_stays_ignored_if_a_script_ignores_it(tmp_path, workers, shell):
    for trap in ("trap '' PIPE", ""):
        (tmp_path / "job").write_text(f'#!/bin/{shell}\n{trap}\n"$@" grep SigIgn /proc/self/status\nexit\n')
        (tmp_path / "job").chmod(0o755)
        placed = run(tmp_path / "job", *OMPPLACE, "run", "-n", workers, "--").stdout
        assert placed == run(tmp_path / "job").stdout * workers


def test_sigpipe_stays_ignored_in_a_systemd_service(tmp_path):
    (tmp_path / "systemd").symlink_to("/bin/sh")
    words = [tmp_path / "systemd", "-c", 'trap "" PIPE; "$@" grep SigIgn /proc/self/status; exit', "-"]
    assert run(*words, *OMPPLACE, "run", "--", env={"INVOCATION_ID": "a1"}).stdout == run(*words).stdout


@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        (["FOO=1", "true"], "put `env` in front"),
        (["echo hello"], "drop its quotes"),
        (["true\r"], "line ends"),
    ],
)
def test_a_command_as_people_type_it_gets_the_real_mistake(words, way_out):
    assert way_out in ompplace("run", "--", *words, status=127).stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_ignored_signals_stay_so_but_for_the_two_that_python_hides(workers):
    def ignored(*words):
        lines = run(*words, "grep", "SigIgn", "/proc/self/status").stdout.splitlines()
        return {int(line.split()[1], 16) for line in lines}

    ours = [*OMPPLACE, "run", "-n", workers, "--"]
    assert ignored("env", "--ignore-signal=HUP,CHLD,PIPE,XFSZ", *ours) == ignored(
        "env", "--ignore-signal=HUP,CHLD"
    )
    assert ignored(*ours, "env", "--ignore-signal=PIPE") == ignored("env", "--ignore-signal=PIPE")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "command", [["echo", "1"], [sys.executable, "-c", "print(1)"], [sys.executable, "../one.py"]]
)
def test_a_deleted_working_folder_and_a_nameless_variable(tmp_path, workers, command):
    (tmp_path / "one.py").write_text("print(1)")
    (tmp_path / "gone").mkdir()
    start = ["sh", "-c", 'rmdir "$PWD"; exec env =x LD_LIBRARY_PATH=: "$@"', "sh"]
    done = run(*start, *OMPPLACE, "run", "-n", workers, "--", *command, cwd=tmp_path / "gone")
    assert (done.stdout.split(), done.stderr) == (["1"] * workers, "")


def test_a_placeholder_that_is_not_replaced_gets_a_warning():
    assert "--substitute" in ompplace("run", "echo", "out.{rank}").stderr
    assert (
        not ompplace("run", "echo", "${rank}").stderr
        + ompplace("run", "--substitute", "echo", "{rank}").stderr
    )


PORTABLE = """
import sys
from ompplace._launch.command import Worker
from ompplace._launch.supervisor.portable import supervise_plainly
from ompplace import OMPProcessManager
workers = [
    Worker(placement=each, path=path, argv=["sh", "-c", script], env={})
    for each, path, script in zip(OMPProcessManager(2).plan, sys.argv[1::2], sys.argv[2::2])
]
sys.exit(supervise_plainly(workers, 0.2, print))
"""
STUBBORN = "trap '' TERM; sleep 600 & echo $$ $!; wait"


@pytest.mark.parametrize(
    ("end", "status", "said"),
    [("fails", 3, "worker 1 failed with exit status 3; stopping"), ("signal", 143, "")],
)
def test_the_portable_supervisor_stops_the_others(start, end, status, said):
    launcher = start(
        sys.executable, "-c", PORTABLE, "/bin/sh", STUBBORN, "/bin/sh", "read _; exit 3", stdin=-1
    )
    pids = [int(pid) for pid in launcher.stdout.readline().split()]
    launcher.stdin.close() if end == "fails" else launcher.terminate()
    assert launcher.wait(30) == status and said in launcher.stdout.read() and not any(map(is_running, pids))


def test_the_portable_supervisor_waits_for_all_and_leaves_nothing_half_started():
    assert run(sys.executable, "-c", PORTABLE, *["/bin/sh", "echo a"] * 2).stdout == "a\na\n"
    # The first worker has our output pipe, so this returns only if that has been stopped.
    done = run(
        sys.executable, "-c", PORTABLE, "/bin/sh", "exec sleep 600", "/no/sh", "", status=1, timeout=30
    )
    assert "CommandError" in done.stderr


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


@pytest.mark.slow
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
