"""The plugin inside the code of vLLM's newest release, on real processes. See programs/vllm_skeleton.py."""

import re

import pytest
from support.running import (
    BY_A_SHELL,
    CORES,
    HOST,
    OMPPLACE,
    free_cores,
    json_lines,
    need_cores,
    planned_masks,
    run,
)

from ompplace import CpuSet, OMPProcessManager

NODES = [node for node in HOST.nodes if node.cpus & HOST.allowed]

pytestmark = pytest.mark.slow  # Each starts a tree of processes.


def two_nodes(test):
    """Only these are live: in the guest, each start of vLLM's code takes many seconds."""
    return pytest.mark.live(pytest.mark.skipif(len(NODES) < 2, reason="needs two nodes")(test))


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def cpus_of(report):
    return CpuSet().union(*map(CpuSet, report["masks"]))


def cores_of(cpus):
    return [core for core in CORES if not core.isdisjoint(cpus)]


def assert_placed(tree, regions, reserved_each=1, moves_front=True):
    """Each rank has a pinned team on its region but for the last cores, and the rest of vLLM has those."""
    reserved = CpuSet()
    for worker, region in zip(tree.workers, regions, strict=True):
        cores = cores_of(region)
        team = cores[: max(1, len(cores) - reserved_each)]
        reserved = reserved.union(*cores[len(team) :])
        placement = OMPProcessManager(cpus=CpuSet().union(*team)).plan[0]
        assert worker["team"] == planned_masks(placement)
        assert worker["preloads"].count("libgomp-a.so") == 0 and len(worker["preloads"]) == 2
        if len(NODES) > 1:
            assert worker["policy"] == "bind:" + str(CpuSet(node.id for node in NODES if node.cpus & region))
    rest = [*tree.engines, *[tree.front] * moves_front]
    assert CpuSet().union(*map(cpus_of, rest)) == (reserved or CpuSet().union(*regions))
    [line] = [line for line in tree.log.splitlines() if re.search("ompplace(?!.*(lopsided|memory is))", line)]
    assert line.startswith("INFO ompplace: ") and f"reserved: {reserved or 'none'}" in line


def halves():
    return [placement.share for placement in OMPProcessManager(2).plan]


def test_installing_ompplace_changes_nothing(serve, site):
    beside = serve(None)
    site.remove_plugin()
    alone = serve(None)
    assert (beside.workers, beside.engines, beside.log) == (alone.workers, alone.engines, alone.log)


def test_one_rank_has_the_first_node(serve):
    tree = serve([])
    assert_placed(tree, [NODES[0].cpus & HOST.allowed])
    assert [each["count"] for each in (tree.front, *tree.engines)] == [None, None]


@two_nodes
def test_two_ranks_have_the_cores_that_vllm_gives_them(serve):
    theirs, ours = serve(None, "-tp", 2), serve([], "-tp", 2)
    assert_placed(ours, [node.cpus for node in NODES[:2]])
    for stock, placed in zip(theirs.workers, ours.workers, strict=True):
        assert cores_of(cpus_of(stock)) == cores_of(cpus_of(placed))
        assert (stock["count"], stock["policy"]) == (placed["count"], placed["policy"])


@pytest.mark.parametrize("servers", [1, 2])
def test_engines_that_outnumber_the_nodes_divide_them(serve, servers):
    node = NODES[0].cpus & HOST.allowed
    tree = serve(["--cpus", node, "--reserve", 0], "-dp", 2, "--api-server-count", servers)
    assert_placed(tree, [each.share for each in OMPProcessManager(2, cpus=node).plan], reserved_each=0)


@two_nodes
def test_a_server_in_a_mask_on_the_second_node_uses_that(serve, site):
    command = ["taskset", "-c", NODES[1].cpus, site.command, "serve"]
    assert_placed(serve(None, command=command, env={"OMPPLACE_VLLM": "1"}), [NODES[1].cpus])


@two_nodes
def test_a_claim_over_two_nodes_has_the_memory_of_both(serve):
    free_cores(len(CORES))
    assert_placed(serve(["--claim", len(CORES), "--reserve", 0]), [HOST.allowed], reserved_each=0)


def test_the_memory_option_outlasts_vllms_own_binding(serve):
    assert serve(["--memory", "interleave"]).workers[0]["policy"] == f"interleave:{NODES[0].id}"


@pytest.mark.parametrize("more", [[], ["--inherit"], ["--bind", "strict"]])
def test_a_script_keeps_its_place_and_its_engines_get_the_options(serve, site, more):
    tree = serve(["--reserve", 0, *more], "-tp", 2, command=[site.python, site.script])
    assert [cores_of(cpus_of(worker)) for worker in tree.workers] == list(map(cores_of, halves()))
    assert tree.front["count"] is None and tree.engines[0]["count"] is None
    if "strict" not in more:
        assert_placed(tree, halves(), reserved_each=0, moves_front=False)


@pytest.mark.parametrize(
    ("theirs", "fraction"),
    [
        (["-tp", 2], 0.46),
        (["-dp", 2], 0.46),
        (["-tp", 2, "--gpu-memory-utilization", 0.9], 0.46),
        (["-tp", 2, "--gpu-memory-utilization", 0.3], 0.3),
        (["-tp", 2, "--kv-cache-memory-bytes", 10**8], 0.92),  # which vLLM then does not use
    ],
)
def test_workers_on_one_node_fit_its_memory_together(serve, theirs, fraction):
    ours = ["--cpus", NODES[0].cpus & HOST.allowed]
    [alone] = serve(ours).workers
    asked = [worker["memory"] / alone["memory"] * 0.92 for worker in serve(ours, *theirs).workers]
    assert asked == pytest.approx([fraction] * 2)


def test_a_server_with_a_claim_gets_that_part_of_the_memory(serve):
    free_cores(1)
    [alone], [claiming] = serve([]).workers, serve(["--claim", 1]).workers
    [node] = [node.cpus for node in NODES if node.cpus & cpus_of(claiming)]
    cores = sum(not core.isdisjoint(node) for core in HOST.cores)
    assert claiming["memory"] * cores == pytest.approx(alone["memory"], rel=0.1)


def test_a_server_on_some_cpus_gets_that_part_of_the_memory(serve):
    need_cores(2)
    [alone], [confined] = serve([]).workers, serve(["--cpus", CORES[0]]).workers
    cores = sum(not core.isdisjoint(NODES[0].cpus) for core in HOST.cores)
    assert confined["memory"] * cores == pytest.approx(alone["memory"], rel=0.1)


@pytest.mark.guest
@pytest.mark.parametrize(
    ("by", "ours", "theirs", "is_container", "part"),
    [
        ("cpuset", ["--claim", 1], [], True, 0.46),
        ("quota", ["--claim", 1], [], True, 0.46),
        ("cpuset", ["--reserve", 0], ["-tp", 2], True, 0.46),
        ("cpuset", [], [], False, 0.92),
    ],
)
def test_workers_divide_a_cgroups_limit(site, source, cgroup, by, ours, theirs, is_container, part):
    limit = 600 << 20
    group = cgroup(memory=limit, **({"cpus": CORES[0] | CORES[-1]} if by == "cpuset" else {"quota": 2}))
    # A container has its own cgroup at the top, which is the only place where vLLM looks.
    script = f'mount --bind {group.parents[0]} /sys/fs/cgroup && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", script, "sh"] if is_container else []
    command = [*inside, *OMPPLACE, "run", *ours, "--", site.command, "serve", *theirs]
    done = run(*command, env={**site.env, "TEST_VLLM_SOURCE": source}, preexec_fn=group.join)
    asked = [report["memory"] / limit for report in json_lines(done.stdout) if "memory" in report]
    assert asked == pytest.approx([part] * (2 if theirs else 1), rel=0.01)


def test_offline_only_this_hosts_engines_divide_it(serve, site):
    site.script.write_text(site.script.read_text().replace("main()", "start_offline(2)"))
    node, variables = NODES[0].cpus & HOST.allowed, {"VLLM_DP_MASTER_IP": "first-of-32-hosts"}
    tree = serve(
        ["--cpus", node, "--reserve", 0], "-dp", 64, command=[site.python, site.script], env=variables
    )
    assert [cores_of(cpus_of(worker)) for worker in tree.workers] == [
        cores_of(each.share) for each in OMPProcessManager(2, cpus=node).plan
    ]


def test_behind_a_shell(serve, site):
    tree = serve(["--reserve", 1], command=[*BY_A_SHELL, site.command, "serve"])
    assert_placed(tree, [NODES[0].cpus & HOST.allowed])


def test_a_map_names_the_ranks(serve):
    cpus = [min(CORES[-1]), min(CORES[0])]
    tree = serve(["--map", f"{cpus[0]}|{cpus[1]}"], "-tp", 2)
    assert [worker["team"] for worker in tree.workers] == list(map(str, cpus))


def test_the_users_preload_stays_and_another_runtime_replaces_vllms(serve, site, native):
    users = serve([], env={"LD_PRELOAD": site.torchs_runtime})
    assert users.workers[0]["preloads"][-1] == "libgomp-a.so" and "WARNING" not in users.log
    chosen = serve(["--runtime", native.runtime("llvm")])
    assert [name for name in chosen.workers[0]["preloads"] if "lib" in name] == ["libomp.so.5"]


@pytest.mark.parametrize(
    ("variables", "theirs", "message"),
    [
        ({"VLLM_CPU_OMP_THREADS_BIND": "{0}|{0}"}, ["-tp", 2], "names CPU {0} twice"),
        ({}, ["--distributed-executor-backend", "uni"], "this is 'uni'"),
        ({"OMPPLACE_VLLM": "maybe"}, [], "OMPPLACE_VLLM='maybe' is neither"),
    ],
)
def test_what_it_cannot_place_is_left_to_vllm_with_a_warning(serve, variables, theirs, message):
    cpu = min(HOST.allowed)
    variables = {name: value.format(cpu) for name, value in variables.items()}
    ours = serve([], *theirs, env=variables)
    variables.pop("OMPPLACE_VLLM", None)
    assert ours.workers == serve(None, *theirs, env=variables).workers
    assert message.format(cpu) in ours.log


@pytest.mark.parametrize("options", [[], None], ids=["under run", "by the plugin's variable"])
def test_disabled_it_binds_as_it_does_alone(serve, options):
    ours = serve(options, env={"OMPPLACE_DISABLE": "1", "OMPPLACE_VLLM": "1"})
    assert ours.workers == serve(None).workers and "ompplace" not in ours.log


def test_without_the_hook_vllms_binding_stays_whole(serve, site):
    site.command.write_text(
        site.command.read_text().replace(
            "    vllm_skeleton.main()",
            "    import vllm.v1.engine.utils as utils\n"
            "    starter = vars(utils).pop('CoreEngineProcManager')\n"
            "    vllm_skeleton.load_plugins()\n"
            "    utils.CoreEngineProcManager = starter\n"
            "    vllm_skeleton.main()",
        )
    )
    ours = serve([])
    assert ours.workers == serve(None).workers and ours.log.count("lacks a hook") == 1


@pytest.mark.parametrize("is_script", [False, True])
def test_installed_apart_it_binds_as_it_does_alone(serve, site, is_script):
    site.remove_plugin()
    command = [site.python, site.script] if is_script else None
    ours = serve(["--smt", "all"], command=command)
    [worker], [alone] = ours.workers, serve(None, command=command).workers
    assert worker["preloads"][-1] == "libgomp-a.so"
    assert ("not installed beside vLLM" in ours.log) != is_script  # For a script, no package is read.
    assert {**worker, "preloads": []} == {**alone, "preloads": []}


@two_nodes
def test_installed_apart_it_starts_on_the_second_node(serve, site):
    site.remove_plugin()
    [worker] = serve(["--cpus", NODES[1].cpus]).workers
    assert cpus_of(worker) <= NODES[1].cpus and worker["policy"] == f"bind:{NODES[1].id}"


@pytest.mark.parametrize("through", [(), BY_A_SHELL])
def test_on_gpus_it_has_the_whole_mask_and_no_policy_which_its_own_binding_needs(serve, site, through):
    tree = serve([], command=[*through, site.command, "serve"], env={"VLLM_TARGET_DEVICE": "cuda"})
    assert (cpus_of(tree.front), tree.front["policy"], tree.front["count"]) == (HOST.allowed, "default", None)
    assert "ompplace" not in tree.log
