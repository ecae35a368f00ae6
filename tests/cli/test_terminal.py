"""The same keys, typed at the bare command and at the supervised one, have the same effect."""

import os
import shlex
import sys

import psutil
import pytest
from support.running import HOST, OMPPLACE, wait_for
from support.terminal import CTRL_C, CTRL_Z, PROMPT, Shell

RUN, PYTHON = shlex.join([*OMPPLACE, "run"]), shlex.quote(sys.executable)
# --check keeps the supervisor as --claim does, and needs no free core.
PREFIXES = {"bare": "", "one": f"{RUN} --check --", "two": f"{RUN} -n 2 --"}


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture(params=PREFIXES)
def prefix(request):
    if request.param == "two" and len(HOST.allowed) < 2:
        pytest.skip("needs 2 CPUs")
    return PREFIXES[request.param]


def python(code):
    return f"{PYTHON} -c {shlex.quote('import os, signal, time;' + code)}"


def started(shell, prefix):
    """The workers, each of which prints `pid N.`"""
    lines = [shell.expect(r"pid \d+\.") for _ in range(1 + ("-n 2" in prefix))]
    return [psutil.Process(int(line.rpartition(" ")[2][:-1])) for line in lines]


def are_stopped(workers):
    return [worker.status() == psutil.STATUS_STOPPED for worker in workers]


READY = "os.write(1, b'pid %d.' % os.getpid())"


@pytest.mark.parametrize(
    ("handler", "goes_on"),
    [("signal.SIG_DFL", False), ("lambda *_: os._exit(130)", True)],
    ids=["dies", "exits"],
)
def test_ctrl_c_stops_a_script_if_it_kills_the_command(shell, prefix, handler, goes_on):
    command = python(f"signal.signal(signal.SIGINT, {handler}); {READY}; time.sleep(600)")
    shell.type(shlex.join(["bash", "-c", f"{prefix} {command}; echo NEXT $?"]) + "\n")
    started(shell, prefix)
    shell.type(CTRL_C)
    shown = shell.expect(PROMPT)
    assert ("NEXT 130" in shown) == goes_on and "worker 0" not in shown


@pytest.mark.parametrize("prefix", ["", f"{RUN} --check --grace 0 --"], ids=["bare", "supervised"])
def test_a_debugger_lives_on_after_ctrl_c(shell, prefix):
    shell.type(f"{prefix} {PYTHON} -c 'breakpoint(); raise SystemExit(5)'\n")
    shell.expect(r"\(Pdb\) ")
    for _ in range(3):
        shell.type("6 * 7\n")
        shell.expect(r"42\s+\(Pdb\) ")
        [debugger] = [
            each for each in psutil.Process(shell.process.pid).children(True) if not each.children()
        ]
        wait_for(lambda debugger=debugger: debugger.status() == psutil.STATUS_SLEEPING)
        shell.type(CTRL_C)
        shell.expect(r"(?s)KeyboardInterrupt.*\(Pdb\) ")
    shell.run("continue")
    assert shell.run("echo $?") == "5"


def test_a_background_job_that_is_brought_forward(shell, prefix):
    code = (
        f"signal.pthread_sigmask(0, [10]); {READY}; signal.sigwait([10]); os.read(os.open('/dev/tty', 0), 9)"
    )
    shell.type(f"{prefix} {python(code)} </dev/null &\n")
    workers = started(shell, prefix)
    shell.type("fg\n")
    shell.expect("sigwait")
    job = psutil.Process(shell.process.pid).children()[0]
    wait_for(lambda: os.tcgetpgrp(shell.terminal) == job.pid)
    shell.type(CTRL_Z)
    shell.expect("Stopped")
    assert wait_for(lambda: all(are_stopped(workers)))
    shell.type("bg; kill -USR1 %1\n")
    shell.expect("Stopped")  # since it reads the terminal from the background
    shell.type("fg; echo status $?\n" + "typed\n" * len(workers))
    shell.expect("status 0")


def test_a_command_that_answers_ctrl_z_with_sigstop(shell, prefix):
    code = f"signal.pthread_sigmask(0, [20]); {READY}; signal.sigwait([20]); os.kill(os.getpid(), 19)"
    shell.type(f"{prefix} {python(code)}\n")
    workers = started(shell, prefix)
    shell.type(CTRL_Z)
    shell.expect("Stopped")
    wait_for(lambda: all(are_stopped(workers)))
    shell.type("fg; echo status $?\n")
    assert shell.expect(r"status \d+").endswith("status 0")


def test_a_command_that_ignores_ctrl_z_stays_in_front(shell, prefix):
    code = f"signal.pthread_sigmask(0, [20]); {READY}; signal.sigwait([20]); os.read(0, 9)"
    shell.type(f"{prefix} {python(code)}; echo status $?\n")
    workers = started(shell, prefix)
    shell.type(CTRL_Z + "typed\n" * len(workers))
    assert shell.expect(r"status \d+").endswith("status 0")


@pytest.mark.parametrize("prefix", ["", PREFIXES["one"]], ids=["bare", "supervised"])
def test_a_command_that_suspends_itself(shell, prefix):
    assert "Stopped" in shell.run(f"{prefix} sh -c 'kill -TSTP $$; exit 4'")
    shell.run("fg")
    assert shell.run("echo $?") == "4"
