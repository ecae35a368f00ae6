"""Runs the examples of the manual and of --help. A comment before a block can say what it needs."""

import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.machines import TWO_SOCKETS
from support.running import HOST, OMPPLACE, ROOT, need_cores, run

from ompplace import __version__
from ompplace.cli import main
from ompplace.cli._verbs import VERBS
from ompplace.cli.render.help import help_text

PATHS = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PAGES = {name: path.read_text() for name, path in PATHS.items()}
BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```(sh|python)\n((?s:.*?))```")
EXAMPLES = [
    pytest.param(
        note.removeprefix("needs: "),
        language,
        code,
        id=f"{page}-{number}",
        marks=[] if page == "README.md" else [pytest.mark.slow],
    )
    for page, text in PAGES.items()
    for number, (note, language, code) in enumerate(BLOCK.findall(text))
    if not note.startswith("not run")
]
for verb in VERBS:
    lines = help_text(verb).partition("examples:\n")[2].splitlines()
    EXAMPLES.append(
        pytest.param(
            "", "sh", "\n".join(line for line in lines if not re.search("pgrep|bench.py", line)), id=verb
        )
    )
ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PET_MASTER_ADDR": "127.0.0.1",
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # keeps Ray on loopback
}


@pytest.mark.parametrize(("need", "language", "code"), EXAMPLES)
def test_example(tmp_path, need, language, code):
    need_cores(2)
    if need and not (find_spec(need) if language == "python" else shutil.which(need, path=ENV["PATH"])):
        pytest.skip(f"needs {need}")
    if "'0|1'" in code and not HOST.allowed >= {0, 1}:
        pytest.skip("needs CPUs 0 and 1")
    for name in ("worker.py", "train.py"):
        shutil.copy(ROOT / "examples/worker.py", tmp_path / name)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    pool = "import multiprocessing\nif __name__ == '__main__': multiprocessing.Pool(2).map(abs, [1, 2])\n"
    (tmp_path / "script_with_a_pool.py").write_text(pool)
    (tmp_path / "app").write_text("#!/usr/bin/env python\nimport worker\n")
    (tmp_path / "app").chmod(0o755)
    (tmp_path / "example").write_text(code)
    done = run(
        *(["sh", "-e"] if language == "sh" else [sys.executable]),
        "example",
        cwd=tmp_path,
        env=ENV | {"XDG_DATA_HOME": tmp_path / "data"},
    )
    assert "Traceback" not in done.stderr, done.stderr


def test_equivalents_are_valid_calls(tree):
    root = tree(TWO_SOCKETS + "device 0000:5e:00.0 1 eth0")
    calls = re.findall(r"`ompplace run (.*?) -- CMD`", PAGES["equivalents.md"].replace("\\|", "|"))
    assert calls and all(main(["show", "--sysroot", str(root), *call.split()]) == 0 for call in calls)


def test_the_readmes_map_is_what_show_draws(tree, capsys):
    main(
        [
            "show",
            "--sysroot",
            str(tree("cores 48 x 2 apart\nsockets 2\nnodes 2\nl3 6")),
            "-n",
            "2",
            "--reserve",
            "2",
        ]
    )
    assert capsys.readouterr().out.partition("\nlimits")[0] in PAGES["README.md"]


@pytest.mark.guest
def test_the_page_on_run_has_what_its_example_prints():
    if list(map(str, HOST.cores)) != ["0-1", "2-3", "4-5", "6-7"]:
        pytest.skip("needs four cores of two CPUs")
    for prefix in ([], [*OMPPLACE, "run", "--"]):
        lines = run(*prefix, sys.executable, ROOT / "examples/report.py").stdout.splitlines()
        # Which thread gets which CPU depends on where each has been running.
        counts, team, masks, *rest = lines
        assert "\n".join([counts, team]) in PAGES["run.md"] and "\n".join(rest) in PAGES["run.md"]
        assert len({*masks.split()[3:]}) == (8 if prefix else 1)


def test_releases_are_named_by_version():
    assert f"## {__version__}\n" in PAGES["CHANGELOG.md"]
    assert set(re.findall(r"ompplace-([\d.]+)-cp", "".join(PAGES.values()))) == {__version__}


def test_every_option_and_finding_is_documented():
    options = {flag for verb in VERBS.values() for flag in verb.by_flag}
    assert {option for option in options if f"`{option}" not in PAGES["command-line.md"]} == set()
    source = "".join(path.read_text() for path in ROOT.glob("ompplace/_check/rules/*.py"))
    codes = set(re.findall(r'"((?:[a-z]+-)+[a-z]+|throttled)"', source))
    assert (
        len(codes) > 10
        and {code for code in codes if f"`{code}`" not in PAGES["troubleshooting.md"]} == set()
    )


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", text)):
            path = PATHS[page].parent / (target or page)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
            ]
