import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from support.running import CORES, json_lines, planned_masks, show

from ompplace import CpuSet, PlanError, Topology, parse_mask
from ompplace.vllm import OMPProcessManager

FOUR_NODES = "cores 16 x 2 apart\nsockets 2\nnodes 4\n"
BIND, RESERVED = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"


def config(size, engine=None, engines=1, nodes=None, kv=None):
    parallel = SimpleNamespace(
        local_world_size=size,
        data_parallel_rank_local=engine,
        _api_process_count=engines,
        assigned_physical_gpu_ids=nodes,
    )
    return SimpleNamespace(parallel_config=parallel, kv_transfer_config=kv)


def summary(manager):
    return (
        "|".join(str(CpuSet(cpus)) for cpus in manager.cpu_lists) + f" + {CpuSet(manager.reserved_cpu_list)}"
    )


@pytest.mark.parametrize(
    ("description", "settings", "variables", "expected"),
    [
        ("", config(2), {}, "0-2|4-6 + 3,7"),
        ("", config(2, kv=object()), {}, "0-1|4-5 + 2-3,6-7"),
        ("", config(3), {RESERVED: "4"}, "0-2|4-6|8-9 + 3,7,10-11"),
        ("", config(2), {RESERVED: "0", "CPU_VISIBLE_MEMORY_NODES": "3,1"}, "12-15|4-7 + "),
        ("", config(1, nodes=[2]), {"CPU_VISIBLE_MEMORY_NODES": "3,1"}, "8-10 + 11"),
        ("", config(2), {BIND: "5,2-3|8-9"}, "2-3,5|8-9 + "),
        ("", config(2, engine=1), {BIND: "0|1|2|3"}, "2|3 + "),
        ("", config(2), {BIND: "nobind"}, " + "),
        ("", config(2, 1, 3), {"VLLM_CPU_SIM_MULTI_NUMA": "1", RESERVED: "0"}, "4-5|6-7 + "),
        ("style power", config(2), {}, "0-3,16-19|4-6,20-22 + 7"),
        # Where vLLM itself fails:
        ("", config(8), {RESERVED: "2"}, "0-1|2-3|4-5|6-7|8-9|10-11|12|14 + 13,15"),
        ("allowed 4-7,20-23", config(2), {}, "4|6 + 5,7"),
        ("allowed 4-5", config(2), {}, "4|5 + "),
        ("nodes |0-7,16-23||8-15,24-31", config(2), {}, "0-6|8-14 + 7,15"),
        ("quota 4", config(2), {}, "0-1|4-5 + 3,7"),
        ("", config(1), {BIND: "0-1|2-3"}, "0-1 + "),
    ],
)
def test_plans(machine, monkeypatch, description, settings, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert summary(OMPProcessManager(settings, machine(FOUR_NODES + description))) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [(BIND, "0-3"), (BIND, "0-3|x"), (BIND, "0|99"), (RESERVED, "-1"), ("CPU_VISIBLE_MEMORY_NODES", "a")],
)
def test_bad_variables_are_named(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(PlanError, match=name):
        OMPProcessManager(config(2), machine(FOUR_NODES))


@pytest.mark.parametrize("servers", [1, 2, 5])
@pytest.mark.parametrize(
    "variables", [{}, {"VLLM_CPU_SIM_MULTI_NUMA": "1"}, {"CPU_VISIBLE_MEMORY_NODES": "0,0"}]
)
def test_engines_on_one_node_do_not_overlap(machine, monkeypatch, servers, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    topology, lists = machine("cores 16 x 1 apart\n"), []
    for engine in range(2):
        settings = config(1, engine, servers, [0 if "CPU_VISIBLE_MEMORY_NODES" in variables else engine])
        settings.parallel_config.data_parallel_size_local = 2
        lists += OMPProcessManager(settings, topology).cpu_lists
    assert lists == [[*range(7)], [*range(8, 15)]]


def test_a_rank_has_a_book_on_s390x(machine):
    topology = machine("cores 8 x 1 apart\nsockets 4\n")
    two_books = topology._replace(books=(parse_mask("0-3"), parse_mask("4-7")))
    assert summary(OMPProcessManager(config(1), two_books)) == "0-2 + 3"
    assert summary(OMPProcessManager(config(2), topology._replace(books=(topology.online,)))) == "0-1|2 + 3"


def test_sglang_has_cache_groups_spare_lists_and_bound_memory(tree):
    root = tree("cores 16 x 1 apart\nsockets 2\nnodes 2\nl3 4\n")

    def workers(count, lists="all"):
        plan = show(
            "--sysroot", root, "--from", "sglang", "-n", count, env={"SGLANG_CPU_OMP_THREADS_BIND": lists}
        )
        return [(each["cpus"], each["memory"], each["memory_nodes"]) for each in plan["plan"]["workers"]]

    assert workers(3) == [("0-3", "bind", [0]), ("4-7", "bind", [0]), ("8-11", "bind", [1])]
    assert workers(1, "6-9|10-11") == [("6-9", "bind", [0, 1])]


@pytest.mark.live
@pytest.mark.fixed_pins
def test_workers_start_in_their_places(native):
    manager, before = OMPProcessManager(config(min(2, len(CORES)))), dict(os.environ)
    for placement in manager.plan:
        with manager.configure_omp_envs(rank=placement.rank, local_rank=placement.rank):
            output = subprocess.check_output([native.program()], text=True)
        assert json_lines(output)[0]["teams"] == [planned_masks(placement)]
    assert dict(os.environ) == before


def test_kmp_defaults_yield_to_the_user(native, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(native.runtime("llvm")))
    monkeypatch.setenv("KMP_TPAUSE", "1")
    with OMPProcessManager(config(1)).configure_omp_envs(rank=0, local_rank=0):
        assert (os.environ["KMP_BLOCKTIME"], os.environ["KMP_TPAUSE"]) == ("5", "1")


def test_the_command_line_obeys_on_request(tree):
    root = tree(FOUR_NODES)
    env = {BIND: "0-1|4-5", "SGLANG_CPU_OMP_THREADS_BIND": "all"}

    def cpus(*words):
        return [worker["cpus"] for worker in show("--sysroot", root, *words, env=env)["plan"]["workers"]]

    assert cpus("--from", "vllm") == ["0-1", "4-5"]
    assert cpus("--from", "sglang", "-n", 2) == ["0-3", "4-7"]
    assert cpus() == ["0-31"]


def test_same_cores_as_vllm_on_real_machines(reference):
    for name, plans in json.loads((reference / "machines/vllm-plans.json").read_text()).items():
        topology = Topology.read(reference / "machines" / name)
        topology = topology._replace(allowed=topology.online)

        def cores(cpus, topology=topology):
            return len(cpus), {core for core in topology.cores if not core.isdisjoint(cpus)}

        for size, plan in plans.items():
            manager = OMPProcessManager(config(int(size)), topology)
            assert list(map(cores, manager.cpu_lists)) == [cores(parse_mask(cpus)) for cpus in plan["ranks"]]
            assert cores(manager.reserved_cpu_list) == cores(parse_mask(plan["reserved"]))


@pytest.mark.slow
def test_a_sound_plan_on_every_real_machine(reference):
    for archive in (reference / "machines").glob("*.tar.*"):
        topology = Topology.read(archive)
        for size in range(1, min(4, len(topology.allowed)) + 1):
            manager = OMPProcessManager(config(size), topology)
            cpus = [cpu for own in (*manager.cpu_lists, manager.reserved_cpu_list) for cpu in own]
            assert len(manager.cpu_lists) == size and all(manager.cpu_lists), archive
            assert len(cpus) == len(set(cpus)) and set(cpus) <= topology.allowed
