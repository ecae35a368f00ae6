"""Presses Tab in real shells, on a terminal."""

import os
import pty
import select
import shutil
import signal
import subprocess

import pytest
from support.running import PATIENCE, ompplace

from ompplace.cli._verbs import VERBS

HELPERS = "/usr/share/bash-completion/bash_completion"
# Each shell's command, and what it needs before our script. The test's `ompplace` prints its arguments.
SHELLS = {
    "bash": (["bash", "--norc", "-i"], ""),
    "bash with its helpers": (["bash", "--norc", "-i"], f"source {HELPERS}; "),
    "zsh": (["zsh", "-f", "-i"], "autoload compinit; compinit -u -D; "),
    "fish": (["fish", "--no-config", "-i"], ""),
}
LINES = {
    "ca\t": "capture",
    "run --thr\t 2": "run --threads 2",
    "run --bind st\t": "run --bind strict",
    "run -n 2 --spin=ne\t": "run -n 2 --spin=never",
    "env --format j\t": "env --format json",
    "show --sysroot a-f\t": "show --sysroot a-file",
    "run --near gpu:0 --ta\t": "run --near gpu:0 --tag",
    "run -n 2 -- a-prog\t": "run -n 2 -- a-program",
    "run --tag a-prog\t": "run --tag a-program",
    "run -- a-program a-f\t": "run -- a-program a-file",
    "run a-program a-f\t": "run a-program a-file",
    "run -- a-program --thr\t": "run -- a-program --thr",
    "run a-program --thr\t": "run a-program --thr",
    "check --ta\t": "check --ta",
    "capture a-f\t": "capture a-file",
    "completion z\t": "completion zsh",
}


def read_until(terminal, marker):
    seen = b""
    while marker not in seen:
        assert select.select([terminal], [], [], PATIENCE)[0], seen
        seen += os.read(terminal, 65536)
    return seen.decode()


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_verbs_options_values_and_the_users_command(tmp_path, name):
    command, before = SHELLS[name]
    if not shutil.which(command[0]) or (HELPERS in before and not os.path.exists(HELPERS)):
        pytest.skip(f"needs {name}")
    (tmp_path / "bin").mkdir()
    for program in ("ompplace", "a-program"):
        (tmp_path / "bin" / program).write_text('#!/bin/sh\necho "got<$*>end"\n')
        (tmp_path / "bin" / program).chmod(0o755)
    (tmp_path / "a-file").touch()
    (tmp_path / "script").write_text(ompplace("completion", command[0]).stdout)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    terminal, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(["setsid", "-c", *command], env=env, cwd=tmp_path, **streams) as shell:
        try:
            os.write(terminal, f"{before}source ./script; ompplace\n".encode())
            read_until(terminal, b">end")
            completed = {}
            for typed in LINES:
                os.write(terminal, f"ompplace {typed}\n".encode())
                completed[typed] = read_until(terminal, b">end").rpartition("got<")[2].partition(">end")[0]
        finally:
            shell.send_signal(signal.SIGKILL)
            os.close(terminal)
            os.close(theirs)
    # zsh ends an option that takes a value with `=`.
    assert {typed: line.replace("= ", " ") for typed, line in completed.items()} == LINES


@pytest.mark.parametrize("shell", ["bash", "/usr/bin/zsh", "Fish"])
def test_every_option_is_offered(shell):
    script = ompplace("completion", shell).stdout
    assert [flag for verb in VERBS.values() for flag in verb.by_flag if flag[2:] not in script] == []


@pytest.mark.parametrize("words", [[], ["tcsh"], ["bash", "zsh"]])
def test_a_wrong_call_names_the_shells(words):
    done = ompplace("completion", *words, status=2)
    assert "bash, zsh or fish" in done.stderr and not done.stdout
