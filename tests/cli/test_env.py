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
    *lines, taskset = ompplace(*words, "--format", "file").stdout.splitlines()
    assert dict(line.split("=", 1) for line in lines) == described["env"]
    assert (taskset, described["taskset"]) == ("# taskset -c 4-7", "4-7")


def test_what_an_env_file_cannot_hold_is_refused():
    assert "--format sh" in ompplace("env", "--format", "file", env={"LD_PRELOAD": NASTY}, status=2).stderr
