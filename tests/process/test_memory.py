import json
import re
import subprocess
import sys

import pytest
from support.native import CC
from support.running import HOST, PROGRAMS, ompplace, planned_masks, run

from ompplace import OMPProcessManager
from ompplace._linux import get_memory_policy

NODES = [node for node in HOST.nodes if node.cpus & HOST.allowed and node.memory]


@pytest.mark.live
@pytest.mark.skipif(len(NODES) < 2, reason="needs two nodes")
@pytest.mark.parametrize(
    ("mode", "whole", "policy"),
    [
        ("auto", False, "prefer:{}"),
        ("auto", True, "default"),
        ("prefer", False, "prefer:{}"),
        ("bind", False, "bind:{}"),
        ("interleave", True, "interleave:"),
        ("none", False, "default"),
    ],
)
def test_policy_and_pages(native, mode, whole, policy):
    node = NODES[-1]
    pool = [] if whole else ["--cpus", node.cpus & HOST.allowed]
    line = ompplace("run", "--memory", mode, *pool, "--", native.program(), "policy").stdout
    assert line.split()[1].startswith(policy.format(node.id))
    used = {int(number) for number in re.findall(r" N(\d+)=", line)}
    if mode == "interleave":
        assert used == {node.id for node in NODES}
    elif not whole:
        assert used == {node.id}


@pytest.mark.live
@pytest.mark.skipif(len(NODES) < 2, reason="needs two nodes")
def test_inherited_policy_is_kept_and_the_parents_restored(native):
    inner = [sys.executable, "-m", "ompplace", "run", "--cpus", min(NODES[-1].cpus), "--"]
    line = ompplace("run", "--memory", "interleave", "--", *inner, native.program(), "policy").stdout
    assert line.split()[1].startswith("interleave")
    before = get_memory_policy()
    OMPProcessManager(memory="bind").popen(0, ["true"]).wait()
    assert get_memory_policy() == before


@pytest.mark.fixed_pins
def test_refusal_keeps_the_cpu_binding_and_warns_once(native, tmp_path):
    subprocess.run([*CC, "-o", tmp_path / "like_docker", PROGRAMS / "like_docker.c"], check=True)
    manager = OMPProcessManager(min(2, len(HOST.allowed)))
    words = ["run", "-n", len(manager.plan), "--memory", "bind", "--", native.program()]
    done = run(tmp_path / "like_docker", sys.executable, "-m", "ompplace", *words)
    teams = sorted(json.loads(line)["teams"][0] for line in done.stdout.splitlines())
    assert teams == sorted(map(planned_masks, manager.plan))
    assert done.stderr.count("refuses the memory policy") == 1
