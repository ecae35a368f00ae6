"""--near gpu and cuda:N, on made-up machines. Node 0 has CPUs 0-3,8-11, and node 1 the rest."""

import gzip
import pickle
import shlex

import pytest
from support.machines import FOUR_GPUS, KFD, TWO_SOCKETS, uuid_of, write_files
from support.running import ompplace, show

from ompplace import OMPProcessManager, PlanError, Topology

NVIDIA, AMD = f"{FOUR_GPUS}\ndriver nvidia", f"{FOUR_GPUS}\ndriver amd 2 3 0 1"
CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
QUARTERS = ["0-1,8-9", "2-3,10-11", "4-5,12-13", "6-7,14-15"]
HALVES = ["0-3,8-11", "4-7,12-15"]


@pytest.fixture
def plan(monkeypatch):
    def plan(topology, variables=None, **options):
        with monkeypatch.context() as patch:
            for name, value in (variables or {}).items():
                patch.setenv(name, str(value))
            return OMPProcessManager(topology=topology, **options).plan

    return plan


def masks(placements):
    return [str(each.cpus) for each in placements]


def seen(root, variables):
    devices = show("--sysroot", root, env=variables)["machine"]["devices"]
    numbered = sorted((number, each["names"][0]) for each in devices for number in each["cuda"])
    return [int(name.removeprefix("gpu:")) for _, name in numbered]


@pytest.mark.parametrize(
    ("machine_text", "variables", "gpus"),
    [
        (FOUR_GPUS, {}, [0, 1, 2, 3]),
        (FOUR_GPUS, {CUDA: ' "3, 0",\r'.replace('",', '"')}, [3, 0]),
        (FOUR_GPUS, {CUDA: "0,2,-1,1"}, [0, 2]),
        (FOUR_GPUS, {CUDA: ""}, []),
        (FOUR_GPUS, {CUDA: "1,1"}, []),
        (NVIDIA, {CUDA: f"{uuid_of(2)},GPU-A1b", ROCR: "0"}, [2, 1]),
        (NVIDIA, {CUDA: f"MIG-{uuid_of(3)}/1/0"}, [3]),
        (f"{NVIDIA}\ngranted 1,3", {}, [1, 3]),
        (f"{NVIDIA}\ngranted 1,3", {CUDA: "1"}, [3]),
        (f"{NVIDIA}\ngranted 2", {CUDA: "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f"}, [2]),
        (AMD, {}, [2, 3, 0, 1]),
        (AMD, {ROCR: "1,2,3", HIP: "2,0", CUDA: "0"}, [1, 3]),
        (AMD, {ROCR: "GPU-00000000000abcd1,0", CUDA: "0"}, [1]),
        (f"{AMD}\ngranted 0,3", {}, [3, 0]),
        (AMD, {"GPU_DEVICE_ORDINAL": "1"}, [2, 3, 0, 1]),
    ],
)
def test_gpus_are_counted_as_the_program_will(tree, machine_text, variables, gpus):
    assert seen(tree(machine_text), variables) == gpus


def test_a_partitioned_card_counts_once_for_each_part(tree):
    root = tree(AMD)
    write_files(root, {f"{KFD}/8/properties": f"simd_count 9\nlocation_id {0x8601}\ndrm_render_minor 128"})
    assert seen(root, {}) == [2, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, {"workers": 4}, QUARTERS),
        ({CUDA: "1,2"}, {"workers": 2}, HALVES),
        ({CUDA: "3,0,2"}, {"workers": 3}, [QUARTERS[2], HALVES[0], QUARTERS[3]]),
        ({CUDA: "2"}, {}, HALVES[1:]),
        ({CUDA: "2"}, {"workers": 2, "near": " GPU "}, QUARTERS[2:]),
        ({CUDA: "1,2", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, {}, HALVES[1:]),
        ({"LOCAL_RANK": 2}, {}, QUARTERS[2:3]),
    ],
)
def test_each_rank_floats_on_its_part_of_its_gpus_node(plan, tree, variables, options, expected):
    made = plan(tree(FOUR_GPUS), variables, **{"near": "gpu", **options})
    assert masks(made) == expected
    for each in made:
        assert (each.bind, each.memory, each.memory_nodes) == ("worker", "prefer", (min(each.cpus) // 4,))


def test_cuda_counts_as_the_program_and_gpu_as_the_host(plan, tree):
    root, variables = tree(FOUR_GPUS), {CUDA: "2,1"}
    programs, hosts = (plan(root, variables, near=near) for near in ("cuda:0,cuda:1", "gpu:0,gpu:2"))
    assert (masks(programs), programs.warnings) == (["4-7", "0-3"], ())
    assert masks(hosts) == ["0-3", "4-7"]
    [warning] = hosts.warnings
    assert "gpu:0" in warning and "hidden" in warning and f"{CUDA}='2,1'" in warning


@pytest.mark.parametrize(
    "order", [[0, 1, 2, 3], [3, 2, 1, 0], [0, 2], [2, 3], [1, 1, 1], [0, 0, 1, 1, 2, 2, 3, 3]]
)
def test_ranks_that_see_one_gpu_each_and_cannot_meet_stay_apart(plan, tree, order):
    root, size = tree(FOUR_GPUS), len(order)
    shares = []
    for rank, gpu in enumerate(order):
        [own] = plan(root, {CUDA: gpu, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}, near="gpu")
        assert (own.rank, own.memory_nodes) == (rank, (gpu // 2,))
        shares.append(own.share)
    assert sum(map(len, shares)) == len(set().union(*shares))
    assert size != 4 or list(map(str, shares)) == [QUARTERS[gpu] for gpu in order]


def test_children_have_a_gpu_each(plan, tree):
    root = tree(FOUR_GPUS)
    [parent] = plan(root, {CUDA: "2,0,3"}, near="gpu", children=3)
    assert masks(parent.children) == [QUARTERS[2], HALVES[0], QUARTERS[3]]
    assert (str(parent.cpus), parent.memory) == ("0-15", "none")
    parents = plan(root, near="gpu", workers=2, children=2)
    assert (
        masks(parents) == HALVES and [mask for each in parents for mask in masks(each.children)] == QUARTERS
    )
    [second] = plan(root, {"MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}, near="gpu", children=2)
    assert (second.rank, masks(second.children)) == (1, QUARTERS[2:])


@pytest.fixture
def script(tmp_path):
    def script(name):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return script


@pytest.mark.parametrize("count", ["2", "gpu"])
def test_in_front_of_torchrun(tree, script, count):
    command, root = ["--", script("torchrun"), "--nproc-per-node", count, "train.py"], tree(FOUR_GPUS)
    near = show("--sysroot", root, "--near", "gpu", *command, env={CUDA: "2,1"})["plan"]
    assert [each["cpus"] for each in near["workers"][0]["children"]] == HALVES[::-1] and not near["warnings"]
    [warning] = show("--sysroot", root, *command, env={CUDA: "2,1"})["plan"]["warnings"]
    assert "--near gpu" in warning


@pytest.mark.parametrize(("gpus", "cpus"), [("2,3", HALVES[1]), ("1,2", "0-15")])
def test_a_server_has_the_nodes_of_all_its_gpus(tree, script, gpus, cpus):
    shown = show("--sysroot", tree(FOUR_GPUS), "--near", "gpu", "--", script("sglang"), env={CUDA: gpus})
    assert [each["cpus"] for each in shown["plan"]["workers"]] == [cpus]


@pytest.mark.parametrize(
    ("gpus", "size", "warns"),
    [("1,2", 2, False), ("2,3", 2, True), ("2,3", 3, False), ("3", 4, True), ("3", 1, False)],
)
def test_a_rank_far_from_its_gpu_gets_a_warning(plan, tree, gpus, size, warns):
    made = plan(tree(FOUR_GPUS), {CUDA: gpus, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": size})
    assert any("rank 0 is far" in each and "--near gpu" in each for each in made.warnings) == warns


@pytest.mark.parametrize(
    ("machine_text", "gpus", "near", "message"),
    [
        (TWO_SOCKETS, "0", "gpu", "shows no GPU"),
        (FOUR_GPUS, "", "gpu", f"sees 0 .*{CUDA}=''"),
        (FOUR_GPUS, "0,7", "gpu", "'7' is past the 4"),
        (FOUR_GPUS, "NoDevFiles", "cuda:0", "'NoDevFiles' is neither"),
        (FOUR_GPUS, "1,2", "cuda:2", "cuda:2': the job sees 2"),
        (FOUR_GPUS, "1,2", "cuda:x", "give a number"),
        (FOUR_GPUS, uuid_of(1), "gpu", "hold none"),
        (NVIDIA, "GPU-a", "gpu", "several GPUs"),
        (f"{NVIDIA}\ngranted 0", uuid_of(1), "gpu", "only 1 may be opened.*no granted GPU"),
        (NVIDIA, "MIG-c6d4f1ef", "gpu", "MIG instance"),
    ],
)
def test_what_cannot_be_resolved_is_refused(plan, tree, machine_text, gpus, near, message):
    with pytest.raises(PlanError, match=message):
        plan(tree(machine_text), {CUDA: gpus}, near=near, workers=2)


def test_doubts_are_told(plan, tree):
    root = tree(NVIDIA)
    [in_turn] = plan(root, {CUDA: "0,2"}, near="gpu", workers=4).warnings
    assert "4 workers for 2 GPUs" in in_turn
    information = root / "proc/driver/nvidia/gpus/0000:18:00.0/information"
    information.write_text(information.read_text().replace("H100", "T4"))
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in plan(root, near="gpu").warnings[0]
    assert not plan(root, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, near="gpu").warnings


@pytest.mark.parametrize("machine_text", [FOUR_GPUS, f"{NVIDIA}\ngranted 1,3", f"{AMD}\ngranted 0,3"])
def test_a_capture_and_a_pickle_replay_the_gpus(plan, tree, tmp_path, machine_text):
    root, archive = tree(machine_text), tmp_path / "machine.tar.gz"
    ompplace("capture", "--sysroot", root, archive)
    content = gzip.decompress(archive.read_bytes())
    assert not any(secret in content for secret in (b"UUID", b"b2c3d4", b"unique_id", b"%d" % 0xABCD0))
    assert seen(archive, {}) == seen(root, {})
    stored = pickle.loads(pickle.dumps(Topology.read(root)))
    assert plan(stored, near="gpu", workers=2) == plan(root, near="gpu", workers=2)


def test_show_draws_the_devices_by_their_nodes(tree):
    root = tree(f"{FOUR_GPUS}\ndevice 0000:d8:00.0 -1 ib0")
    lines = ompplace("show", "--sysroot", root, env={CUDA: "2,1"}).stdout.splitlines()
    assert [
        " ".join(shlex.split(line)) for line in lines if "gpu:" in line or "ib0" in line or "GiB" in line
    ] == [
        "node 0, socket 0: 64 GiB",
        "devices gpu:0 (hidden), gpu:1 (cuda:1), eth0",
        "node 1, socket 1: 64 GiB",
        "devices gpu:2 (cuda:0), gpu:3 (hidden)",
        "node unknown ib0",
    ]
