import json
import shlex

import pytest
from support.machines import TWO_SOCKETS
from support.running import OMPPLACE, PROGRAMS, ompplace, run

NASTY = "/a/'$(touch${IFS}owned)`id`;\"\\\x1b[31m\udcff*.so"


@pytest.mark.parametrize("quote", ['"', ""])
def test_eval_keeps_text_as_text(tmp_path, quote):
    env = f"LD_PRELOAD=$NASTY {shlex.join(OMPPLACE)} env --bind none 2>/dev/null"
    script = f'{env} >text; eval {quote}$(cat text){quote}; printf %s "$LD_PRELOAD ${{BLIS_IC_NT-gone}}"'
    done = run("sh", "-c", script, env={"NASTY": NASTY, "BLIS_IC_NT": "9"}, cwd=tmp_path)
    assert done.stdout == f"{NASTY} gone"
    assert [path.name for path in tmp_path.iterdir()] == ["text"] and "\x1b" not in (
        tmp_path / "text"
    ).read_text()


def test_formats_agree(tree):
    words = ["env", "--sysroot", tree(TWO_SOCKETS), "-n", 2, "--rank", 1]
    described = json.loads(ompplace(*words, "--json").stdout)
    *lines, taskset = ompplace(*words, "--format", "file").stdout.splitlines()
    from_file = dict(line.split("=", 1) for line in lines)
    assert {*from_file.pop("LD_PRELOAD").split(":")} == {*described["env"].pop("LD_PRELOAD").split(":")}
    assert from_file == described["env"]
    assert (taskset, described["taskset"]) == ("# taskset -c 4-7", "4-7")


def test_what_an_env_file_cannot_hold_is_refused():
    assert "--format sh" in ompplace("env", "--format", "file", env={"LD_PRELOAD": NASTY}, status=2).stderr


@pytest.mark.parametrize("options", [[], ["--children", 1]])
def test_a_shell_gives_the_same_worker_from_a_file_with_crlf(native, tmp_path, options):
    python = native.python("gnu", "renamed")
    code = """
import os, subprocess, teams
print({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
print([each for each in os.environ.items() if "OMP" in each[0]])
print(teams.load("renamed").team_masks(), flush=True)
subprocess.run(["printenv", "LD_PRELOAD"])
"""
    text, seen = ompplace("env", *options, "--format", "file", "--", python).stdout, []
    for ending in ("\n", "\r\n"):
        (tmp_path / "worker.env").write_text(text, newline=ending)
        words = ["bash", "-ac", '. "$0"; exec "$@"', tmp_path / "worker.env", python, "-c", code]
        seen.append(run(*words, cwd=PROGRAMS))
    assert seen[0].stdout == seen[1].stdout and not seen[0].stderr
    assert "libgomp" in seen[0].stdout.splitlines()[0]
