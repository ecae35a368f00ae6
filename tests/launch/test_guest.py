"""Real cgroups, offline CPUs and memory-only nodes. These change the machine, so it must be a guest."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.running import HOST, OMPPLACE, ompplace, planned_masks, run

from ompplace import CpuSet, OMPProcessManager

pytestmark = pytest.mark.guest


def team(native, *options, **keywords):
    return json.loads(ompplace("run", *options, "--", native.program(), **keywords).stdout)["teams"][0]


@pytest.mark.fixed_pins
def test_cpuset_on_the_second_node(native, cgroup):
    node = HOST.nodes[1]
    inside = cgroup(cpus=node.cpus, mems=node.id)
    assert team(native, preexec_fn=inside.join) == planned_masks(
        OMPProcessManager(cpus=node.cpus, smt="all").plan[0]
    )


def test_quota_on_a_parent(native, cgroup):
    assert team(native, preexec_fn=cgroup(quota=2.5).join) == f"{HOST.allowed} {HOST.allowed}"


def test_offline_cpu(native):
    switch = Path("/sys/devices/system/cpu/cpu2/online")
    switch.write_text("0")
    try:
        masks = team(native, "--smt", 1).split()
    finally:
        switch.write_text("1")
        os.sched_setaffinity(0, HOST.allowed)
    cpus = CpuSet(min(core - {2}) for core in HOST.cores)
    assert masks == [str(cpus), *map(str, list(cpus)[1:])] and 3 in cpus


@pytest.mark.fixed_pins
def test_memory_only_node(native):
    if all(node.cpus for node in HOST.nodes):
        pytest.skip("needs a node without CPUs")
    lines = ompplace("run", "--strategy", "nodes", "--", native.program()).stdout.splitlines()
    expected = [planned_masks(OMPProcessManager(cpus=node.cpus).plan[0]) for node in HOST.nodes if node.cpus]
    assert sorted(json.loads(line)["teams"][0] for line in lines) == sorted(expected)


def test_capture_replays_the_limits(cgroup, tmp_path):
    inside = cgroup(cpus=HOST.nodes[1].cpus, mems=1, quota=2.5)
    code = f"""
from ompplace import Topology, cli
cli.main(["capture", {str(tmp_path / "m.tar.gz")!r}])
print(Topology.read() == Topology.read({str(tmp_path / "m.tar.gz")!r}), Topology.read().quota)
"""
    assert run(sys.executable, "-c", code, preexec_fn=inside.join).stdout == "True 2.5\n"


@pytest.fixture
def lxcfs(tmp_path):
    """In front of a command, shows it that many CPUs as online, as lxcfs does."""

    def lxcfs(count):
        (tmp_path / "online").write_text(f"0-{count - 1}\n")
        mount = f"mount --bind {tmp_path}/online /sys/devices/system/cpu/online"
        return ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]

    return lxcfs


@pytest.mark.fixed_pins
def test_lxcfs_with_a_cpuset(native, cgroup, lxcfs):
    cpus = HOST.cores[-1] | HOST.cores[-2]
    inside = {"preexec_fn": cgroup(cpus=cpus, mems=1).join}
    done = run(*lxcfs(len(cpus)), *OMPPLACE, "run", native.program(), **inside)
    assert json.loads(done.stdout)["teams"][0] == planned_masks(
        OMPProcessManager(cpus=cpus, smt="all").plan[0]
    )
    done = run(*lxcfs(len(cpus)), "sh", "-c", '"$@" $$', "sh", *OMPPLACE, "check", "--json", **inside)
    assert json.loads(done.stdout)["processes"][0]["mask"] == str(cpus)


def test_lxcfs_with_a_quota(native, cgroup, lxcfs):
    done = run(*lxcfs(3), *OMPPLACE, "run", native.program(), preexec_fn=cgroup(quota=3).join)
    assert json.loads(done.stdout)["teams"][0].split() == [str(HOST.allowed)] * 3
