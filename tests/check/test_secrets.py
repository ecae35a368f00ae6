"""People post reports in public."""

import sys

import pytest
from support.checking import CPUS, PAIR
from support.running import PROGRAMS, ompplace

from ompplace._check.reading import public


@pytest.mark.parametrize(
    ("name", "title", "shown"),
    [
        ("pg://bob:hunter", "pg://bob:hunter2@db", "pg"),
        ("job -p482913", "job -p482913", "job"),
        ("gunicorn: maste", "gunicorn: master [app:create('key')]", "gunicorn"),
        ("VLLM::Worker_TP", "VLLM::Worker_TP0", "VLLM::Worker_TP"),
        ("Web Content", "", "Web Content"),
    ],
)
def test_only_the_first_word_of_a_title_is_shown(name, title, shown):
    assert public(name, title) == shown


@pytest.mark.alone
@pytest.mark.parametrize("has_title", [False, True])
def test_no_argument_is_printed(native, start, has_title):
    code = f"import sys, teams; sys.argv.append(teams.load({str(native.library('gnu'))!r}))\n"
    if has_title:
        pytest.importorskip("setproctitle")
        code += "import setproctitle; setproctitle.setproctitle(' '.join(sys.argv[1:-1]))\n"
    words = ["a://b:hunter2@db", "-p482913", "--login", "admin:hunter2", "harmless"]
    command = ["taskset", "-c", CPUS[0], sys.executable, "-c", code + "sys.argv[-1].team_spin(2)", *words]
    victim = start(*command, env={"OMP_API_TOKEN": "hunter2"}, cwd=PROGRAMS, ready=1)
    for verb in (["check"], ["fix", "--dry-run", "--cpus", PAIR]):
        for form in ([], ["--json"]):
            text = ompplace(*verb, *form, victim.pid, status=1).stdout
            assert "stacked-threads" in text and "YOUR_COMMAND" in text
            assert not [word for word in ("hunter", "482913", "--login", "harmless") if word in text]
