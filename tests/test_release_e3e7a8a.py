"""What release e3e7a8a added, and what it stored. tests/data/e3e7a8a never changes, and this file drops an
expectation only for a change that CHANGELOG.md lists.

It uses only public names, and shares no helper with the other tests. Its machine is 3046706's too.
"""

import inspect
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import ompplace
from ompplace import OMPProcessManager, Topology

DATA = Path(__file__).parent / "data/e3e7a8a"
CAPTURE = DATA / "capture.tar.gz"
STORED = pickle.loads((DATA / "values.pickle").read_bytes())
PLANS = {
    "parents": {"workers": 2, "children": 2},
    "near a GPU": {"near": "gpu:0", "children": 2, "reserve": 1},
}


def cli(*words):
    command = [sys.executable, "-m", "ompplace", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def holds(value, released):
    """Keys may have been added."""
    if isinstance(released, dict):
        return all(holds(value[key], each) for key, each in released.items())
    if isinstance(released, list):
        return len(value) == len(released) and all(map(holds, value, released))
    return value == released


def test_names_and_arguments():
    assert {"Repair", "fix", "place"} <= {*ompplace.__all__}
    assert list(inspect.signature(ompplace.place).parameters)[:2] == ["rank", "workers"]
    assert list(inspect.signature(ompplace.fix).parameters)[:4] == ["pid", "cpus", "dry_run", "interval"]
    assert "--dry-run" in cli("fix", "--help") and "--budget" in cli("tune", "--help")
    assert all(flag in cli("run", "--help") for flag in ("--children", "--l3", "--allocator", "--from"))


def test_the_capture_and_the_stored_topology_open_whole():
    topology = Topology.read(CAPTURE)
    assert topology == STORED["topology"]
    assert topology.devices == STORED["topology"].devices == STORED["devices"] != ()
    assert holds(topology.to_json(), STORED["topology as JSON"])


@pytest.mark.parametrize("name", [*PLANS, "two threads"])
def test_stored_plans_open_whole(name):
    plan = pickle.loads(pickle.dumps(STORED[name]))
    described = {
        "workers": [each.to_json() for each in plan],
        "places": [each.places for each in plan],
        "left out": {reason: str(cpus) for reason, cpus in plan.left_out.items()},
    }
    assert holds(described, STORED["as JSON"][name])


@pytest.mark.parametrize("name", PLANS)
def test_stored_plans_equal_fresh_ones(name):
    for topology in (CAPTURE, STORED["topology"]):
        assert OMPProcessManager(topology=topology, **PLANS[name]).plan == STORED[name]


def test_those_who_start_workers_themselves_get_counts_and_places():
    expected = {"OMP_PLACES": "{0,1,2,3,4,5,6},{1},{2},{3},{4},{5},{6}", "OMP_PROC_BIND": "close"}
    expected |= {f"{name}_NUM_THREADS": "7" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA", "ORT_INTRA_OP")}
    manager = OMPProcessManager(topology=CAPTURE)
    assert holds(json.loads(cli("env", "--json", "--sysroot", CAPTURE))["env"], expected)
    assert holds(
        json.loads(cli("show", "--json", "--sysroot", CAPTURE))["plan"]["workers"][0]["env"], expected
    )
    assert holds(manager.env(0), expected)
    here = OMPProcessManager()
    assert here.run(os.environ.copy)["OMP_NUM_THREADS"] == str(here.plan[0].threads)


def test_a_parents_workers_learn_their_numbers():
    code = "import os; names = 'OMPPLACE_CHILD', 'OMPPLACE_CHILDREN'\n"
    code += "os.wait() if os.fork() else print(*map(os.getenv, names))"
    assert cli("run", "--children", 1, "--", sys.executable, "-c", code) == "0 1\n"
