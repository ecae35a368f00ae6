"""What `run` gives a server's own command, on made-up machines."""

import pytest
from support.running import ompplace, show

from ompplace._engines.vllm_command import read_deployment
from ompplace._options import options_as_text, options_from_text, parse_options

TWO_NODES = "cores 16 x 2 apart\nsockets 2\nnodes 2\n"
BIND = "VLLM_CPU_OMP_THREADS_BIND"


@pytest.fixture
def shown(site, tree):
    root = tree(TWO_NODES)

    def shown(ours, theirs="", env=None):
        words = ["--sysroot", root, *ours.split(), "--", site.command, "serve", "model", *theirs.split()]
        return show(*words, env={**site.env, **(env or {})})["plan"]

    return shown


def summary(plan):
    commands = ["|".join(child["cpus"] for child in each.get("children", [])) for each in plan["workers"]]
    return f"{' '.join(commands)} + {plan['reserved']}"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", (1, 1)),
        ("-tp 2 -pp=2", (4, 1)),
        ("--tensor_parallel_size=4 --data-parallel-size 3", (4, 3)),
        ("--tensor-parallel 2 -tp 8", (8, 1)),
        ("-dp 8 -dpl 2", (1, 2)),
        ("-dp 8 --data-parallel-rank 5", (1, 1)),
        ("--config serve.yaml", None),
        ("-tp 4 --nnodes 2", None),
        ("-tp two", None),
        ("-tp 0", None),
        ("-tp", None),
    ],
)
def test_the_ranks_are_read_from_the_command(words, expected):
    deployment = read_deployment(["serve", "model", *words.split()])
    assert (deployment and (deployment.size, deployment.engines)) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("", "", "0-6 + 7,23"),
        ("", "-tp 2", "0-6|8-14 + 7,15,23,31"),
        ("", "-tp 2 -dp 2", "0-2|4-6|8-10|12-14 + 3,7,11,15,19,23,27,31"),
        ("--reserve 0", "", "0-7 + "),
        ("--reserve 1 --equal", "-dp 2", "0-6|8-14 + 15,31"),
        ("--threads 2 --inherit", "", "0-6 + 7,23"),
        ("--smt 2", "", "0-6,16-22 + 7,23"),
        ("--cpus 8-15", "", "8-14 + 15"),
        ("--claim 12", "", "0-10 + 11,27"),
        ("-n 2", "", "0-6 8-14 + 7,15,23,31"),
        ("--map 0-3|8-9", "-tp 2", "0-3|8-9 + "),
        ("--strategy sockets", "-tp 2", "0-6|8-14 + 7,15,23,31"),
        ("--children 2", "--config serve.yaml", "0-6|8-14 + 7,15,23,31"),
        ("", "-tp 64", " + "),
    ],
)
def test_plans(shown, ours, theirs, expected):
    plan = shown(ours, theirs)
    assert (summary(plan), plan["warnings"]) == (expected, [])


def test_the_server_itself_gets_only_its_mask(shown):
    [parent] = shown("")["workers"]
    assert (parent["cpus"], parent["memory"]) == ("0-31", "none")
    assert all(name.startswith("OMPPLACE_") for name in parent["env"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_from_starts_one_server(site, tree, engine):
    command = site.command.with_name(engine)
    site.command.rename(command)
    env = {**site.env, BIND: "0-1|4-5", "SGLANG_CPU_OMP_THREADS_BIND": "0-1|4-5"}
    plan = show("--sysroot", tree(TWO_NODES), "--from", engine, "--", command, "serve", env=env)["plan"]
    assert [each["cpus"] for each in plan["workers"]] == ["0-31"]
    assert f"--from {engine} is not needed" in plan["warnings"][0]


def test_a_layout_that_starts_several_servers_says_so(shown):
    plan = shown("--strategy nodes")
    assert len(plan["workers"]) == 2 and "starts a vLLM server for each share" in plan["warnings"][0]


def test_options_that_the_ranks_cannot_meet_stop_the_launch(site, tree):
    words = ["--sysroot", tree(TWO_NODES), "--threads", 20, "--", site.command, "serve", "-tp", 2]
    assert (
        "--threads 20: worker 0 has room for only 14"
        in ompplace("show", *words, env=site.env, status=2).stderr
    )


def test_without_the_plugin_it_gets_its_cpus_and_their_nodes(shown, site):
    site.remove_plugin()
    plan = shown("--cpus 8-15", "-dp 2")
    [server], [warning] = plan["workers"], plan["warnings"]
    theirs = {name: value for name, value in server["env"].items() if not name.startswith("OMPPLACE_")}
    assert (server["cpus"], theirs) == ("8-15", {"CPU_VISIBLE_MEMORY_NODES": "1"})
    assert f"install ompplace for {site.python}" in warning
    assert all(name.startswith("OMPPLACE_") for name in shown("")["workers"][0]["env"])


def test_on_gpus_options_for_the_ranks_get_a_warning(shown):
    gpu = {"VLLM_TARGET_DEVICE": "cuda"}
    assert shown("", env=gpu)["warnings"] == []
    assert "--threads cannot be applied" in shown("--threads 2", env=gpu)["warnings"][0]


def test_options_pass_whole():
    given = {"runtime": "/a;b=c/runtime=x.so", "reserve": 0, "home": False, "smt": 65536, "threads": "keep"}
    for more in ({}, {"map": "0-1|4,6"}, {"near": "gpu:0,eth0", "cpus": "0,2-9", "claim": 2, "wait": True}):
        options = parse_options(given | more)
        assert options_from_text(options_as_text(options)) == options


def test_a_script_without_arguments_has_the_default_deployment():
    assert read_deployment([]) == read_deployment(["serve", "MODEL"])
