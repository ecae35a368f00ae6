"""A real vLLM, unedited. .ci/vllm runs these."""

import json
import os
import re
import threading

import pytest
from support.running import CORES, HOST, PROGRAMS, need_cores, run, wait_for
from support.vllm_server import MODEL, PROMPT, SETTINGS, Server, Tree

from ompplace import CpuSet, check, fix, parse_mask

pytestmark = pytest.mark.timeout(1800)
VENV = os.environ["OMPPLACE_TEST_VLLM"]
EAGER = "--enforce-eager"


def masks(process):
    return {thread.id: CpuSet(os.sched_getaffinity(thread.id)) for thread in process.threads()}


def planned(*words):
    done = run(f"{VENV}/bin/ompplace", "show", "--json", *words, env={"PATH": f"{VENV}/bin:/usr/bin:/bin"})
    plan = json.loads(done.stdout)["plan"]
    ranks = [parse_mask(child["cpus"]) for child in plan["workers"][0]["children"]]
    return ranks, parse_mask(plan["reserved"]) if plan["reserved"] else HOST.allowed


def is_pinned_to(worker, cpus):
    """The main thread has the whole mask, as has any other, but each team mate has a CPU of its own."""
    found = masks(worker)
    narrow = sorted(list(mask) for mask in found.values() if mask != cpus)
    return found[worker.pid] == cpus and narrow == [[cpu] for cpu in list(cpus)[1:]]


def runtimes_in_use(worker):
    [process] = check([worker.pid], interval=0.1).to_json()["processes"]
    return [os.path.basename(each["path"]) for each in process["runtimes"] if each["in_use"]]


def assert_placed(tree, ranks, rest, runtime="libgomp"):
    workers = tree.members("VLLM::Worker")
    workers.sort(key=lambda worker: (worker.parent().cmdline(), worker.cmdline()))
    assert len(workers) == len(ranks)
    for worker, cpus in zip(workers, ranks, strict=True):
        wait_for(lambda worker=worker, cpus=cpus: is_pinned_to(worker, cpus))
        used = runtimes_in_use(worker)
        assert len(used) == 1 and used[0].startswith(runtime)
    engines = tree.members("VLLM::EngineC")
    front = tree.members("vllm") + tree.members("VLLM::APIServer")
    assert engines and (front or not isinstance(tree, Server))
    for process in engines + front:
        assert set(masks(process).values()) == {rest}, process.name()
    [ours] = re.findall(".*(?:ompplace: |PlacementWarning).*", tree.log.read_text())
    assert re.search("INFO.*ompplace: .*rank 0 on CPUs", ours)


@pytest.fixture
def started(tmp_path):
    need_cores(2)
    trees = []

    def start(kind, *arguments, **keywords):
        trees.append(kind(VENV, tmp_path / f"log{len(trees)}", *arguments, **keywords))
        return trees[-1]

    yield start
    for tree in trees:
        tree.stop()


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """What vLLM does with ompplace installed, but not asked for."""
    server = Server(VENV, tmp_path_factory.mktemp("stock") / "log", env={"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"})
    try:
        tokens = server.tokens()
        [worker] = server.members("VLLM::Worker")
        files = [each.path for each in worker.memory_maps()]
        return {"tokens": tokens, "main": masks(worker)[worker.pid], "files": files, "log": server.log}
    finally:
        server.stop()


def test_installing_ompplace_changes_nothing(stock):
    assert len(stock["tokens"]) == 12 and len(stock["main"]) == 1
    assert not any("ompplace-" in os.path.basename(path) for path in stock["files"])
    log = stock["log"].read_text()
    assert "OpenMP thread binding info" in log and "ompplace: " not in log


@pytest.mark.parametrize(
    ("ours", "theirs", "runtime"),
    [
        pytest.param([], [EAGER], "libgomp", id="default"),
        pytest.param([], [EAGER, "-tp", 2], "libgomp", id="tensor parallel"),
        pytest.param([], [EAGER, "-dp", 2, "--api-server-count", 1], "libgomp", id="data parallel"),
        pytest.param(["--reserve", 0, "--inherit"], [], "libgomp", id="compiled"),
        pytest.param(["--reserve", 0, "--runtime", "intel"], [EAGER], "libiomp5", id="intel"),
    ],
)
def test_serve(started, stock, ours, theirs, runtime):
    server = started(Server, ["ompplace", "run", *ours, "--"], theirs)
    assert server.tokens() == stock["tokens"]
    assert_placed(server, *planned(*ours, "--", "vllm", "serve", MODEL, *theirs), runtime)


def test_several_api_servers_run_on_the_reserved_cores(started, stock):
    options = [EAGER, "--api-server-count", 2]
    server = started(Server, ["ompplace", "run", "--"], options)
    assert server.tokens() == stock["tokens"]
    (rank,), reserved = planned("--", "vllm", "serve", MODEL)
    assert len(server.members("VLLM::APIServer")) == 2
    for process in server.members("VLLM::APIServer") + server.members("VLLM::EngineC"):
        assert set(masks(process).values()) == {reserved}
    assert is_pinned_to(server.members("VLLM::Worker")[0], rank)


def test_two_servers_with_claims(started, stock):
    servers = [started(Server, ["ompplace", "run", "--claim", len(CORES) // 2, "--"]) for _ in range(2)]
    assert [server.tokens() for server in servers] == [stock["tokens"]] * 2
    used = [
        CpuSet().union(*(mask for each in server.members("VLLM::") for mask in masks(each).values()))
        for server in servers
    ]
    assert [sum(not core.isdisjoint(cpus) for core in CORES) for cpus in used] == [len(CORES) // 2] * 2
    assert not any(core & used[0] and core & used[1] for core in CORES)
    assert not any(re.search("(WARNING.*|^)ompplace: ", server.log.read_text(), re.M) for server in servers)


def test_two_ranks_on_one_node_fit_its_memory(started, stock):
    """They size their caches as usual, but allocate only a few blocks."""
    settings = {name: value for name, value in SETTINGS.items() if name != "kv_cache_memory_bytes"}
    node = next(node for node in HOST.nodes if node.cpus & HOST.allowed)
    prefix = ["ompplace", "run", "--cpus", node.cpus & HOST.allowed, "--"]
    server = started(Server, prefix, [EAGER, "-tp", 2, "--num-gpu-blocks-override", 32], settings=settings)
    assert server.tokens() == stock["tokens"]
    asked = re.findall(r"with ([0-9.]+) GiB requested memory", server.log.read_text())
    assert len(asked) == 2 and 0 < sum(map(float, asked)) <= 0.93 * node.memory / 2**30


def test_behind_a_shell_script(started, stock):
    shell = ["sh", "-c", '"$@" & trap "kill $!" TERM; wait; wait', "sh"]
    server = started(Server, ["ompplace", "run", "--reserve", 1, "--inherit", "--", *shell])
    assert server.tokens() == stock["tokens"]
    assert_placed(server, *planned("--reserve", 1, "--", "vllm", "serve", MODEL))


@pytest.mark.parametrize(
    ("prefix", "options"),
    [(["env", "OMPPLACE_VLLM=1"], []), (["ompplace", "run", "--reserve", 0, "--"], ["--reserve", 0])],
    ids=["variable", "run"],
)
def test_offline(started, stock, prefix, options):
    script = started(
        Tree,
        [*prefix, "python", PROGRAMS / "offline.py"],
        {"TEST_JOB": json.dumps([MODEL, PROMPT, SETTINGS])},
    )
    script.wait_until(lambda: "\ntokens " in script.log.read_text())
    assert f"\ntokens {stock['tokens']}" in script.log.read_text()
    assert_placed(script, *planned(*options, "--", "vllm", "serve", MODEL))


def test_without_the_plugin_it_binds_as_it_does_alone(started, stock):
    variables = {"VLLM_PLUGINS": "", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    server = started(Server, ["ompplace", "run", "--"], [EAGER], variables)
    assert server.tokens() == stock["tokens"]
    [worker] = server.members("VLLM::Worker")
    assert masks(worker)[worker.pid] == stock["main"]
    assert "VLLM_PLUGINS leaves ompplace out" in server.log.read_text()


def findings_under_load(server):
    """Of several samples. Its client, like any other work on this machine, is not the server's fault."""
    server.wait_until(server.is_ready)
    client = threading.Thread(target=lambda: server.complete(tokens=480).read())
    client.start()
    reports = [check(server.process.pid, interval=0.5) for _ in range(4)]
    text = run(f"{VENV}/bin/ompplace", "check", server.process.pid, status=None).stdout
    assert client.is_alive() and len(text.splitlines()) < 50 and "(VLLM::Worker)" in text
    client.join()
    return [each for report in reports for each in report.findings if each.code != "busy-neighbour"]


def test_checks_one_fix_gives_a_server_with_no_fault(started):
    variables = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    server = started(Server, env=variables)
    found = findings_under_load(server)
    assert "pinned-main" in {each.code for each in found}
    line = max({each.fix for each in found}, key=len)
    assert {each.commands for each in found if each.restart} == {(server.process.pid,)}

    [worker] = server.members("VLLM::Worker")
    assert {change.pid for change in fix(server.process.pid).changes} == {worker.pid}
    assert "pinned-main" not in {each.code for each in findings_under_load(server)}

    server.stop()
    again = started(Server, ["sh", "-c", "exec " + line.replace("YOUR_COMMAND", '"$@"'), "sh"], env=variables)
    assert findings_under_load(again) == []
    assert fix(again.process.pid).changes == ()
