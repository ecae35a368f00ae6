import copy
import json
import os
import pickle
import shutil
import sys

import pytest
from support.machines import CPU, NODE, TWO_SOCKETS, write_files
from support.promises import check_promises
from support.running import HOST, ROOT, ompplace, run

from ompplace import OMPProcessManager, PlacementWarning, Topology, TopologyError, parse_mask
from ompplace._machine.sysfs import read_tree
from ompplace._tree import Folder, Tree


def lists(groups):
    return [str(group) for group in groups]


def test_reads_every_level(machine):
    topology = machine(TWO_SOCKETS + "memory 64 32\ndistances 10 21 | 21 10\noffline 15\nallowed 2-15")
    assert (str(topology.online), str(topology.allowed)) == ("0-14", "2-14")
    assert lists(topology.cores) == ["0,8", "1,9", "2,10", "3,11", "4,12", "5,13", "6,14", "7"]
    assert lists(topology.packages) == lists(topology.l3) == ["0-3,8-11", "4-7,12-14"]
    assert [(node.id, str(node.cpus), node.memory >> 30) for node in topology.nodes] == [
        (0, "0-3,8-11", 64),
        (1, "4-7,12-14", 32),
    ]
    assert topology.distance_matrix().tolist() == [[10, 21], [21, 10]]
    row = topology.cpu_table()[12]
    assert (row["cpu"], row["core"], row["node"], row["allowed"]) == (12, 4, 1, True)
    assert not topology.warnings


def test_efficiency_cores_by_clustered_capacity(machine):
    assert (
        str(machine("cores 10 x 1\ncapacity 718:0-1 731:2-3 997:4-5 1017:6-7 1024:8-9").efficiency) == "0-3"
    )
    assert not machine("cores 4 x 1\ncapacity 997:0-1 1024:2-3").efficiency


class Watched(Tree):
    def __init__(self, root, before_read=lambda path: None):
        self.folder, self.before_read, self.paths = Folder(str(root)), before_read, []

    def read(self, path):
        self.before_read(path)
        self.paths.append(path)
        return self.folder.read(path)

    def names(self, path):
        return self.folder.names(path)


def test_reads_a_groups_file_once(tree):
    watched = Watched(tree("cores 64 x 4 apart\nsockets 2\nnodes 2\nl3 8"))
    read_tree(watched, None, None)
    for name, count in (("core_cpus_list", 64), ("package_cpus_list", 2), ("shared_cpu_list", 8)):
        assert sum(path.endswith(name) for path in watched.paths) == count


def test_cpu_that_vanishes_during_the_read(tree):
    root = tree("cores 4 x 1")

    def unplug(path):
        if "cpu2/topology" in path and (root / CPU / "cpu3").exists():
            shutil.rmtree(root / CPU / "cpu3")
            write_files(root, {f"{CPU}/online": "0-2"})

    topology = read_tree(Watched(root, unplug), None, None)
    assert (str(topology.online), lists(topology.cores)) == ("0-2", ["0", "1", "2"])


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes().strip()[:-2]),
    "garbage": lambda path: path.write_bytes(b"\xff\xfe-,\n"),
    "oversized": lambda path: path.write_bytes(b"1," * (4 << 20)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "endless": lambda path: (path.unlink(), path.symlink_to("/dev/zero")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_gives_the_right_machine_or_a_warning(tree, damage):
    root = tree(TWO_SOCKETS + "quota 2")
    right = Topology.read(root)
    names = [f"{CPU}/cpu0/topology/{name}_cpus_list" for name in ("core", "package")]
    names += [f"{CPU}/cpu4/cache/index3/{name}" for name in ("level", "shared_cpu_list")]
    names += [f"{NODE}/node1/{name}" for name in ("cpulist", "meminfo", "distance")]
    for path in (root / name for name in [*names, f"{CPU}/online", "sys/fs/cgroup/pod/cpu.max"]):
        original = path.read_bytes()
        DAMAGE[damage](path)
        topology = Topology.read(root)
        assert topology == right or topology.warnings, path
        check_promises(topology, OMPProcessManager(2, topology=topology).plan, whole=False)
        path.rmdir() if path.is_dir() else path.unlink()
        path.write_bytes(original)


def test_nul_bytes_after_the_text(tree):
    root = tree(TWO_SOCKETS)
    right = Topology.read(root)
    for path in (root / "sys").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes() + bytes(40))
    assert Topology.read(root) == right


def test_folder_that_is_no_machine(tmp_path):
    with pytest.raises(TopologyError, match="is not a machine"):
        Topology.read(tmp_path)


V1 = "31 20 0:27 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
V2 = "30 20 0:26 {} /sys/fs/cgroup{} rw shared:4 - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("cgroup", "mounts", "files", "quota"),
    [
        ("0::/a/b", V2.format("/", ""), {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ("0::/a/b", V2.format("/", ""), {"a/b/cpu.max": "max 100000"}, None),
        ("0::/", V2.format("/", ""), {"cpu.max": "200000 100000"}, 2),
        ("0::/pod/a", V2.format("/pod", ""), {"a/cpu.max": "50000 100000"}, 0.5),
        ("0::/../../other", V2.format("/", ""), {"cpu.max": "300000 100000"}, 3),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n0::/y",
            V2.format("/", "/unified") + "\n" + V1.format("/docker/1"),
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 250000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "unified/y/cpu.max": "100000 100000",
            },
            2.5,
        ),
    ],
    ids=["parent", "unlimited", "namespaced", "mounted below the root", "outside the namespace", "hybrid"],
)
def test_quota(tree, cgroup, mounts, files, quota):
    root = tree("cores 8 x 1")
    write_files(root, {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts})
    write_files(root / "sys/fs/cgroup", files)
    assert Topology.read(root).quota == quota


def test_without_sysfs_only_counts_are_set(tmp_path):
    from ompplace._machine.host import read_host

    topology = read_host(Folder(str(tmp_path)))
    manager = OMPProcessManager(topology=topology)
    assert "nothing is pinned" in manager.plan.warnings[0]
    assert manager.plan[0].bind == "none"
    assert manager.env(0)["OMP_NUM_THREADS"] == str(manager.plan[0].threads)
    assert not {"OMP_PLACES", "LD_PRELOAD"} & manager.env(0).keys()


def test_import_changes_and_loads_nothing():
    code = """
import os, sys
before = dict(os.environ), os.sched_getaffinity(0)
from ompplace import *
OMPProcessManager().env(0)
assert before == (dict(os.environ), os.sched_getaffinity(0))
print({"numpy", "psutil"} & set(sys.modules), "libgomp" in open("/proc/self/maps").read())
"""
    assert run(sys.executable, "-c", code).stdout == "set() False\n"


@pytest.mark.live
def test_this_machine_matches_lscpu():
    if not shutil.which("lscpu"):
        pytest.skip("needs lscpu")
    cores = {}
    for line in run("lscpu", "-p=CPU,CORE").stdout.splitlines():
        if not line.startswith("#"):
            cores.setdefault(line.split(",")[1], set()).add(int(line.split(",")[0]))
    assert set(HOST.cores) == set(map(frozenset, cores.values()))
    assert HOST.allowed == os.sched_getaffinity(0)


@pytest.mark.slow
def test_real_machines(reference):
    expected = json.loads((reference / "machines/expected.json").read_text())
    assert len(expected) >= 42
    for name, facts in expected.items():
        topology = Topology.read(reference / "machines" / name)
        found = {
            "online": str(topology.online),
            "nodes": {str(node.id): str(node.cpus) for node in topology.nodes if node.cpus},
        }
        for key in found.keys() & facts.keys():
            assert found[key] == facts[key], (name, key)
        for key in {"cores", "packages", "l3"} & facts.keys():
            assert set(getattr(topology, key)) == set(map(parse_mask, facts[key])), (name, key)
        pool = topology.allowed - topology.isolated
        for workers in range(1, min(len(pool), 9) + 1):
            plan = OMPProcessManager(workers, topology=topology).plan
            check_promises(topology, plan, pool, whole=topology.quota is None)


def test_a_pickled_topology_is_not_this_machine():
    live = Topology.read()
    stored = pickle.loads(pickle.dumps(live))
    assert live.is_this_machine and copy.deepcopy(live).is_this_machine
    assert stored == live and not stored.is_this_machine
    released = pickle.loads((ROOT / "tests/data/3046706/values.pickle").read_bytes())
    assert not released["live topology"].is_this_machine
    with pytest.warns(PlacementWarning, match="holds no core"):
        OMPProcessManager(topology=stored, claim=1)


def test_a_pickle_holds_the_devices_and_not_their_folder(tree):
    root = tree(TWO_SOCKETS + "device 0000:5e:00.0 1 eth0")
    stored = pickle.dumps(Topology.read(root))
    shutil.rmtree(root)
    assert [device.names for device in pickle.loads(stored).devices] == [("eth0",)]


@pytest.mark.parametrize(
    ("limits", "allowed"), [("allowed 8-11", "8-11"), ("allowed 2-5", "2-5"), ("allowed 0-63", "0-62")]
)
def test_lxcfs_lists_a_count_and_not_the_cpus(tree, tmp_path, limits, allowed):
    real, seen = (
        tree(f"cores 32 x 2 apart\nnodes 2\noffline 63\n{limits}\n{lie}") for lie in ("", "lxcfs 0-3")
    )
    assert Topology.read(seen) == Topology.read(real) and str(Topology.read(seen).allowed) == allowed
    ompplace("capture", "--sysroot", seen, tmp_path / "capture")
    assert Topology.read(tmp_path / "capture") == Topology.read(real)
