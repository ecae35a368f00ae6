import re

import pytest
from support.machines import SERVER_768, TWO_SOCKETS
from support.running import ompplace, show


def test_map(tree):
    root = tree(TWO_SOCKETS.replace("l3       2", "l3 4") + "allowed 1-15")
    lines = ompplace("show", "--sysroot", root, "-n", 2, "--reserve", 1).stdout.splitlines()
    assert lines[:8] == [
        "2 sockets, 2 nodes, 4 L3 groups, 8 cores, 16 CPUs",
        "",
        "node 0, socket 0: 64 GiB",
        "              0-3 - 0 | 0 0",
        "             8-11 0 . | . .",
        "node 1, socket 1: 64 GiB",
        "              4-7 1 1 | 1 +",
        "            12-15 . . | . +",
    ]
    assert "limits    CPUs 1-15 allowed" in lines and any("7,15: reserved" in line for line in lines)


@pytest.mark.parametrize("description", [SERVER_768, "cores 768 x 1", "cores 96 x 8 together\nl3 96"])
def test_768_cpus_fit_80_columns(tree, description):
    text = ompplace("show", "--sysroot", tree(description), "-n", 8, "--smt", "all").stdout
    drawing = text.split("\n\n")[1].splitlines()
    assert max(map(len, text.splitlines())) <= 80 and len(drawing) <= 36
    cells = "".join(line[18:] for line in drawing if line.startswith(" "))
    assert [cells.count(str(rank)) for rank in range(8)] == [96] * 8


def test_colour_only_adds_to_the_text():
    plain, coloured = ompplace("show").stdout, ompplace("show", env={"FORCE_COLOR": 1}).stdout
    assert "\x1b" not in plain and "\x1b" in coloured and re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    assert ompplace("show", env={"FORCE_COLOR": 1, "NO_COLOR": 1}).stdout == plain


def test_json(tree):
    whole = show(
        "--sysroot", tree(TWO_SOCKETS + "quota 20"), "-n", 2, "--reserve", 2, env={"KMP_AFFINITY": "x"}
    )
    machine, worker = whole["machine"], whole["plan"]["workers"][1]
    assert (whole["format"], machine["online"], machine["quota"], machine["cores"][0]) == (
        1,
        "0-15",
        20,
        "0,8",
    )
    assert {"id": 1, "cpus": "4-7,12-15", "memory": 64 << 30}.items() <= machine["nodes"][1].items()
    assert {
        "rank": 1,
        "cpus": "4-6",
        "threads": 3,
        "bind": "threads",
        "memory_nodes": [1],
    }.items() <= worker.items()
    assert (worker["env"]["OMP_NUM_THREADS"], worker["unset"]) == ("3", ["KMP_AFFINITY"])
    assert "PATH" not in worker["env"] and whole["plan"]["reserved"] == "3,7,11,15"
    assert {"preload", "reason", "found"} <= whole["runtime"].keys()


@pytest.mark.slow
def test_every_real_machine_fits(reference, capsys):
    from ompplace.cli import main

    for archive in sorted((reference / "machines").glob("*.tar.*")):
        assert main(["show", "--sysroot", str(archive), "--strategy", "l3"]) == 0
        assert max(map(len, capsys.readouterr().out.splitlines())) <= 80, archive


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "are treated as the command itself is"),
        ("--smt 1", "forks and programs get whole cores, and choose their own counts"),
        ("-n 2", "forks and programs get whole cores, and the worker's counts"),
        (
            "--bind worker",
            "forks and programs get whole cores, and the team's size as a default",
        ),
        ("--smt 1 --inherit", "get the worker's mask, counts, preload and pins"),
        ("--bind none -n 2", "inherit the worker's mask and all its variables"),
    ],
)
def test_a_line_says_what_children_get(tree, options, words):
    assert (
        f"\nchildren  {words}\n" in ompplace("show", "--sysroot", tree(TWO_SOCKETS), *options.split()).stdout
    )


@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ("", {}, ("0-15", 16, "0-15", "none")),
        ("--threads 4", {}, ("0-15", 4, "0-3", "none")),
        ("", {"OMP_NUM_THREADS": 8}, ("0-15", 8, "0-7", "none")),
        ("-- env OMP_NUM_THREADS=99 true", {}, ("0-15", 99, "0-15", "none")),
        ("--smt 1", {}, ("0-7", 8, "0-7", "none")),
        ("-n 2", {"OMP_NUM_THREADS": 3}, ("0-3", 3, "0-2", "prefer")),
        ("-n 2", {"OMP_NUM_THREADS": 7}, ("0-3", 4, "0-3", "prefer")),
    ],
    ids=str,
)
def test_it_draws_the_mask_and_the_team_that_the_program_will_have(tree, words, env, expected):
    worker = show("--sysroot", tree(TWO_SOCKETS), *words.split(), env=env)["plan"]["workers"][0]
    assert (worker["cpus"], worker["threads"], worker["team"], worker["memory"]) == expected


@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        ("", {}, "once it is busy, and until it is idle again spin auto: idle threads spin"),
        ("--spin always", {}, "pinned as it starts spin always:"),
        ("-n 2", {"OMPPLACE_SPIN": "never"}, "pinned as it starts spin never: idle threads sleep"),
        ("", {"OMP_WAIT_POLICY": "active"}, "spin auto: your OMP_WAIT_POLICY stands"),
    ],
    ids=str,
)
def test_it_says_when_a_team_is_pinned_and_how_it_waits(tree, options, env, words):
    assert words in " ".join(
        ompplace("show", "--sysroot", tree(TWO_SOCKETS), *options.split(), env=env).stdout.split()
    )
