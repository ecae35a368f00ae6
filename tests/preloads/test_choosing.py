"""Which cores a small team chooses, on machines that are made up."""

import sys

import pytest
from support.running import ROOT, run

from ompplace import CpuSet, parse_mask
from ompplace._planning.cores import listed_cores

SERVER = "cores 16 x 2 apart\nsockets 2\nnodes 2\nl3 4"


@pytest.fixture(scope="module")
def chooser(native, tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("chooser"), ROOT / "ompplace/_native"
    run(sys.executable, sources / "write_header.py", folder)
    run("gcc", "-o", folder / "choose", "-I", folder, "-I", sources, ROOT / "tests/programs/choose.c")
    return folder / "choose"


def test_cores_are_listed_by_node_and_l3_group(machine):
    listed = listed_cores(machine(SERVER), parse_mask("2-4,8,18-20,24"))
    assert listed == "2,18:3,19+4,20/8,24"


@pytest.mark.parametrize(
    ("size", "leader", "unusable", "home", "chosen"),
    [
        pytest.param(4, 5, "", 5, "4-7", id="the leader's L3 group"),
        pytest.param(2, 22, "", 6, "4,6", id="the leader's core, from its sibling"),
        pytest.param(4, 5, "23", 0, "0-3", id="a sibling rules a core out"),
        pytest.param(6, 5, "", 5, "0-1,4-7", id="the leader's node"),
        pytest.param(3, 5, "0-5,12", 13, "13-15", id="the tightest group of another node"),
        pytest.param(6, 1, "0-3", 8, "8-13", id="one node, though not the leader's"),
        pytest.param(6, 1, "2-11", 1, "0-1,12-15", id="whatever is left"),
        pytest.param(7, 1, "2-11", -1, "", id="too few"),
    ],
)
def test_a_team_keeps_together_near_its_leader(chooser, machine, size, leader, unusable, home, chosen):
    topology = machine(SERVER)
    words = run(
        chooser, listed_cores(topology, topology.online), size, leader, *parse_mask(unusable or "99")
    ).stdout.split()
    assert (int(words[0]), str(CpuSet(map(int, words[1:])))) == (home, chosen)


@pytest.mark.parametrize(
    ("threads_cpus", "unusable", "chosen"),
    [
        pytest.param("1,9,25,14", "", "1,8-10", id="each on its own node, and together there"),
        pytest.param("1,2,3,9", "3-7", "0-2,9", id="beside other jobs on that node"),
        pytest.param("1,2,3,9", "2-7", "0-1,8-9", id="elsewhere if its node is full"),
        pytest.param("0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,30,31", "", "0-15,24-25", id="siblings too"),
    ],
)
def test_a_team_that_has_worked_stays_on_its_nodes(chooser, machine, threads_cpus, unusable, chosen):
    topology, size = machine(SERVER), threads_cpus.count(",") + 1
    cores = listed_cores(topology, topology.online)
    words = run(chooser, cores, size, threads_cpus, *parse_mask(unusable or "99")).stdout.split()
    assert str(CpuSet(map(int, words[1:]))) == chosen
