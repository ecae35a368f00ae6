import json
import shlex

import pytest
from support.machines import TWO_SOCKETS
from support.running import OMPPLACE, ompplace, run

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
    *lines, _, taskset = ompplace(*words, "--format", "file").stdout.splitlines()
    from_file = dict(line.split("=", 1) for line in lines)
    assert from_file == described["env"]
    assert (taskset, described["taskset"]) == ("# taskset -c 4-7", "4-7")


def test_what_an_env_file_cannot_hold_is_refused():
    assert "--format sh" in ompplace("env", "--format", "file", env={"LD_PRELOAD": NASTY}, status=2).stderr


@pytest.mark.fixed_pins
def test_a_shell_that_reads_a_file_with_crlf_says_so_and_has_the_same_team(native, tmp_path):
    text, seen = ompplace("env", "--format", "file", "--", native.program()).stdout, []
    for ending in ("\n", "\r\n"):
        (tmp_path / "worker.env").write_text(text, newline=ending)
        seen.append(run("bash", "-ac", '. "$0"; exec "$@"', tmp_path / "worker.env", native.program()))
    assert seen[0].stdout.partition("teams")[2] == seen[1].stdout.partition("teams")[2] != ""
    assert not seen[0].stderr
    assert "$'\\r'" in seen[1].stderr
