"""What release 3046706 offered, and what it stored. tests/data/3046706 never changes, and this file
drops an expectation only for a change that CHANGELOG.md lists.

It uses only public names, and shares no helper with the other tests, so no change to those can weaken it.
The machine in the capture has 2 sockets of 4 cores of 2 CPUs, nodes 0 and 8, a GPU and a network adapter.
"""

import inspect
import json
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import ompplace
import ompplace.ray
import ompplace.vllm
from ompplace import CpuSet, Device, Finding, Launcher, Node, OMPProcessManager, Topology, parse_mask

DATA = Path(__file__).parent / "data/3046706"
CAPTURE = DATA / "capture.tar.gz"
STORED = pickle.loads((DATA / "values.pickle").read_bytes())
PLAN_OPTIONS = {"workers": 2, "reserve": 1, "threads": 2}
DEVICES = (
    Device(address="0000:3b:00.0", names=("gpu:0",), cpus=parse_mask("4-7,12-15"), node=8),
    Device(address="0000:5e:00.0", names=("eth0",), cpus=parse_mask("0-3,8-11"), node=0),
)
MEMBERS = {
    "Claim": "release __enter__ __exit__",
    "CpuSet": "hex places to_numpy union intersection difference symmetric_difference isdisjoint issubset "
    "issuperset copy",
    "OMPProcessManager": "env popen process executor apply run move_to_reserved verify close __enter__",
    "Placement": "places to_json",
    "Plan": "left_out why for_rank index count",
    "Report": "ok to_json",
    "Finding": "to_json",
    "Topology": "read devices distance_matrix cpu_table to_json",
}
PARAMETERS = {
    "check": "pid interval",
    "claim": "cores wait cpus",
    "create_omp_places": "resources strategy smt",
    "detect_launcher": "environ",
    "OMPProcessManager": "workers topology",
    "OMPProcessManager.env": "self rank command",
    "OMPProcessManager.popen": "self rank args",
    "OMPProcessManager.process": "self rank target",
    "OMPProcessManager.executor": "self initializer initargs",
    "OMPProcessManager.apply": "self rank command",
    "OMPProcessManager.verify": "self interval",
    "Topology.read": "root",
    "ray.options": "cores python runtime_env",
    "vllm.OMPProcessManager": "config topology",
    "vllm.OMPProcessManager.configure_omp_envs": "self rank local_rank",
}


def cli(*words, status=0, **variables):
    command = [sys.executable, "-m", "ompplace", *map(str, words)]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def workers(*words, **variables):
    return json.loads(cli("show", "--json", "--sysroot", CAPTURE, *words, **variables))["plan"]["workers"]


def assert_keys(value, keys):
    assert set(keys.split()) - set(value) == set()


def test_names_and_arguments():
    names = (
        "Claim CpuSet Device Error Finding Launcher Node OMPProcessManager Placement PlacementWarning Plan "
    )
    names += "PlanError PreloadError Report Topology TopologyError check claim create_omp_places "
    assert_keys(ompplace.__all__, names + "detect_launcher parse_mask")
    assert all(getattr(ompplace, name) for name in ompplace.__all__) and ompplace.__version__
    for name, members in MEMBERS.items():
        assert_keys(dir(getattr(ompplace, name)), members)
    for path, parameters in PARAMETERS.items():
        function = ompplace
        for name in path.split("."):
            function = getattr(function, name)
        released = parameters.split()
        assert list(inspect.signature(function).parameters)[: len(released)] == released
    for error in (ompplace.PlanError, ompplace.PreloadError, ompplace.TopologyError):
        assert issubclass(error, ompplace.Error) and issubclass(error, ValueError)
    assert issubclass(ompplace.PlacementWarning, RuntimeWarning)


def test_the_capture_opens_whole(tmp_path):
    topology = Topology.read(CAPTURE)
    masks = [
        topology.online,
        topology.allowed,
        topology.isolated,
        topology.efficiency,
        topology.allowed_nodes,
    ]
    assert list(map(str, masks)) == ["0-15", "0-14", "7", "6-7,14-15", "0,8"]
    assert topology.cores == tuple(CpuSet([cpu, cpu + 8]) for cpu in range(8))
    assert topology.packages == topology.l3 == tuple(device.cpus for device in reversed(DEVICES))
    assert topology.nodes[1] == Node(id=8, cpus=DEVICES[0].cpus, memory=64 << 30, distances=(20, 10))
    assert (topology.quota, topology.books, topology.can_pin, topology.warnings) == (20, (), True, ())
    assert topology.devices == DEVICES
    assert topology.distance_matrix().tolist() == [[10, 20], [20, 10]]
    assert topology.cpu_table()["node"].tolist() == ([0] * 4 + [8] * 4) * 2
    cli("capture", "--sysroot", CAPTURE, tmp_path / "again.tar.gz")
    assert Topology.read(tmp_path / "again.tar.gz") == topology and tarfile.is_tarfile(
        tmp_path / "again.tar.gz"
    )


def as_planned_then(topology, **more):
    """--threads used to narrow the mask."""
    plan = OMPProcessManager(topology=topology, **PLAN_OPTIONS, **more).plan
    return plan._replace(placements=tuple(each._replace(cpus=each.team) for each in plan))


def test_pickles_equal_fresh_values():
    topology = Topology.read(CAPTURE)
    plan = as_planned_then(topology)
    fresh = {
        "topology": topology,
        "plan": plan,
        "one rank": as_planned_then(topology, rank=1),
        "placement": plan[1],
        "cpus": CpuSet([0, 1, 2, 3, 8, 4095]),
        "device": DEVICES[0],
        "node": topology.nodes[1],
        "launcher": Launcher(name="torchrun", rank=1, size=2),
        "finding": Finding(
            code="plan-drift", severity="fault", pids=(7,), message="m", fix="f", restart=False
        ),
    }
    for name, value in fresh.items():
        for stored in (STORED[name], pickle.loads(pickle.dumps(STORED[name]))):
            assert stored == value and hash(stored) == hash(value) and type(stored) is type(value), name
    assert STORED["topology"].devices == DEVICES
    assert as_planned_then(STORED["topology"]) == plan
    for name in ("plan", "one rank"):
        assert STORED[name].left_out == fresh[name].left_out != {}
        assert [STORED[name].why(cpu) for cpu in range(17)] == [fresh[name].why(cpu) for cpu in range(17)]


def test_pickles_of_a_live_machine_open():
    assert STORED["live topology"].to_json() == STORED["live topology as JSON"]
    assert STORED["report"].to_json() == STORED["report as JSON"]


@pytest.mark.parametrize(
    ("flags", "keywords", "expected"),
    [
        ("-n 2", {"workers": 2}, "0-3|4-6"),
        ("--workers=2 --rank 1", {"workers": 2, "rank": 1}, "4-6"),
        ("--strategy nodes --equal", {"strategy": "nodes", "equal": True}, "0-2|4-6"),
        ("--smt all --cpus 0-1,8-9", {"smt": "all", "cpus": "0-1,8-9"}, "0-1,8-9"),
        ("--map 5|0-1", {"map": [[5], "0-1"]}, "5|0-1"),
        ("-n2 --threads 2 --reserve 1", PLAN_OPTIONS, "0-2|4-6"),
        ("--kind performance", {"kind": "performance"}, "0-5"),
        ("--near gpu:0,eth0", {"near": ["gpu:0", "eth0"]}, "4-6|0-3"),
        (
            "--cpus 0,8 --bind worker --memory bind",
            {"cpus": [0, 8], "bind": "worker", "memory": "bind"},
            "0,8",
        ),
        (
            "--bind strict --runtime none --no-home --inherit",
            {"bind": "strict", "runtime": "none", "home": False, "inherit": True},
            "0-6",
        ),
    ],
)
def test_flags_and_keywords(flags, keywords, expected):
    plan = OMPProcessManager(topology=CAPTURE, **keywords).plan
    assert "|".join(str(placement.cpus) for placement in plan) == expected
    for worker, placement in zip(workers(*flags.split()), plan, strict=True):
        assert placement.to_json().items() <= worker.items()


def test_variables_that_are_read():
    def cpus(*words, **variables):
        return [worker["cpus"] for worker in workers(*words, **variables)]

    assert cpus(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2") == ["4-6"]
    assert cpus("--from", "vllm", VLLM_CPU_OMP_THREADS_BIND="0-1|4") == ["0-1", "4"]
    assert cpus("--from", "sglang", SGLANG_CPU_OMP_THREADS_BIND="2|5") == ["2", "5"]
    assert cpus("--claim", 2, "--cpus", "0-3") == ["0-1"]
    assert ompplace.detect_launcher({"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "3"}).size == 3
    assert workers(OMPPLACE_HOME="0")[0]["env"].get("OMPPLACE_HOME", "0") == "0"


def test_variables_that_are_set():
    words = ["env", "--sysroot", CAPTURE, "-n", 2, "--rank", 1]
    worker = json.loads(cli(*words, "--json", KMP_AFFINITY="compact"))
    assert_keys(worker, "format rank cpus threads bind share memory memory_nodes taskset env unset")
    expected = {"OMPPLACE_RANK": "1", "OMPPLACE_WORKERS": "2", "OMPPLACE_CPUS": "4-6"}
    expected |= {"OMP_PLACES": "{4,5,6},{5},{6}", "OMP_PROC_BIND": "close"}
    expected |= {f"{pool}_NUM_THREADS": "3" for pool in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA", "RAYON")}
    assert expected.items() <= worker["env"].items() and worker["unset"] == ["KMP_AFFINITY"]
    assert expected.items() <= OMPProcessManager(2, topology=CAPTURE).env(1).items()
    assert "OMPPLACE_CPUS=4-6\n" in cli(*words, "--format", "file")
    assert "export OMPPLACE_CPUS=4-6;" in cli(*words, "--format", "sh")


def test_json_keys():
    whole = json.loads(cli("show", "--json", "--sysroot", CAPTURE))
    assert whole["format"] == 1
    assert_keys(
        whole["machine"], "online allowed quota cores packages l3 books efficiency isolated claims nodes"
    )
    assert_keys(whole["machine"]["nodes"][0], "id cpus memory distances")
    assert_keys(whole["plan"], "reserved left_out warnings workers")
    assert_keys(whole["plan"]["workers"][0], "rank cpus share threads bind memory memory_nodes env unset")
    assert_keys(whole["runtime"], "preload reason program warnings found")
    for found in whole["runtime"]["found"]:
        assert_keys(found, "path family owner version chosen reason")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        report = json.loads(cli("check", "--json", "--interval", 0.02, idle.pid))
    assert_keys(report, "format ok seconds notes findings processes")
    (process,) = report["processes"]
    assert_keys(process, "pid parent name mask threads busy load groups runtimes memory variables")
    assert_keys(process["groups"][0], "cpus pinned threads busy load waiting")
    assert_keys(STORED["finding"].to_json(), "code severity pids message fix restart")


def test_run_and_its_statuses():
    flags = ["--tag", "--substitute", "--grace", 1, "--check", "--claim", 1, "--wait"]
    assert (
        cli("run", *flags, "--", "sh", "-c", "echo {rank} $OMPPLACE_WORKERS; exit 7", status=7) == "[0] 0 1\n"
    )
    cli("run", "--no-such-flag", "true", status=2)
    cli("run", "no-such-command", status=127)
    assert "--watch" in cli("check", "--help") and ompplace.__version__ in cli("--version")


def test_manager_and_integrations():
    with OMPProcessManager(claim=1, wait=True) as manager:
        assert manager.run(os.getenv, "OMPPLACE_CPUS") == str(manager.plan[0].cpus)
        assert manager.popen(0, ["true"]).wait() == 0
    options = ompplace.ray.options(2, smt="all", cpus="0-3", threads=2, kind="all", bind="worker")
    assert options["num_cpus"] == 2 and "--claim=2" in options["runtime_env"]["py_executable"]
    config = SimpleNamespace(parallel_config=SimpleNamespace(local_world_size=2))
    manager = ompplace.vllm.OMPProcessManager(config, CAPTURE)
    assert (manager.cpu_lists, manager.reserved_cpu_list) == ([[0, 1, 2], [4, 5]], [3, 6])
    assert len(manager.plan) == 2 and callable(manager.move_to_reserved)
