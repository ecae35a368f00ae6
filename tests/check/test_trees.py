"""`check` on trees of processes, and on real programs that are easy to misread."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support.checking import BUSY, CPUS, INTERVAL, PAIR, SPINNER, STRICT, faults, filled_in, findings
from support.running import HOST, OMPPLACE, PROGRAMS, kill_tree, ompplace, run, wait_for, with_field

from ompplace import check

pytestmark = [pytest.mark.alone, pytest.mark.slow]

FULL = {"OMP_NUM_THREADS": len(HOST.allowed)}


def need(*modules):
    for module in modules:
        if not find_spec(module):
            pytest.skip(f"needs {module}")


@pytest.mark.parametrize("way", ["fork", "spawn"])
@pytest.mark.parametrize("prefix", [[], [*OMPPLACE, "run", "--inherit"]], ids=["alone", "placed"])
def test_a_pool(native, start, provoke, way, prefix):
    if prefix and way == "fork":
        prefix = [*OMPPLACE, "run", "--bind", "none"]  # Otherwise forks share the team.
    victim = start(*prefix, native.python("gnu", "renamed"), BUSY, way, "gnu", env=FULL, ready=2)
    (code,) = faults(victim)
    finding = provoke(code, victim, env=FULL, ready=2)
    assert finding.fix.endswith("--children 2 -- YOUR_COMMAND") and finding.commands == (victim.pid,)


def test_one_worker_of_a_pool_is_enough_to_find_it(native, start):
    victim = start(native.python("gnu", "renamed"), BUSY, "spawn", "gnu", env=FULL, ready=2)
    worker = psutil.Process(victim.pid).children()[-1]
    finding = findings(worker)["busy-neighbour"]
    assert finding.fix.endswith("--children 2 -- YOUR_COMMAND") and finding.commands == (victim.pid,)


@pytest.mark.parametrize("count", [len(HOST.allowed), 2 * len(HOST.allowed)], ids=["full", "each too large"])
@pytest.mark.parametrize("whom", ["the script", "its programs"])
def test_a_sweep(native, start, tmp_path, count, whom):
    (tmp_path / "sweep.sh").write_text(f"for n in 1 2; do timeout 600 {native.program()} spin & done; wait")
    keywords = {"env": {"OMP_NUM_THREADS": count}, "ready": 2, "cwd": tmp_path}
    script = start("sh", "sweep.sh", **keywords)
    victims = [script] if whom == "the script" else psutil.Process(script.pid).children()
    (line,) = {filled_in(finding) for finding in findings(*victims).values()}
    assert line.endswith("run --children 2 -- sh sweep.sh")
    kill_tree(script)
    assert not faults(start("sh", "-c", line, **keywords))


def test_xargs(native, start, provoke, tmp_path):
    (tmp_path / "input").write_text("spin spin")
    victim = start("xargs", "-a", tmp_path / "input", "-P2", "-n1", native.program(), env=FULL, ready=2)
    provoke("shared-cores", victim, env=FULL, ready=2)


def test_more_workers_than_cpus(native, start):
    count = len(HOST.allowed) + 1
    script = start("sh", "-c", f"{native.program()} spin & " * count + "wait", env=FULL, ready=count)
    line = filled_in(findings(script)["shared-cores"])
    kill_tree(script)
    again = start("sh", "-c", line, env=FULL, ready=count)
    assert {process.busy for process in check(again.pid, interval=INTERVAL).processes} == {0, 1}
    assert not faults(again)


def test_torchs_spawn(start, provoke, tmp_path):
    need("torch")
    (tmp_path / "train.py").write_text("""
import os, torch
def work(rank):
    square = torch.ones(500, 500)
    square @ square, os.write(1, b"ready\\n")
    while True:
        square @ square
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
""")
    victim = start(sys.executable, "train.py", env=FULL, cwd=tmp_path, ready=2)
    assert "--children 2" in provoke("shared-cores", victim, env=FULL, ready=2).fix


@pytest.mark.parametrize("has_titles", [False, True])
def test_gunicorn(native, start, tmp_path, has_titles):
    need("gunicorn", "setproctitle")
    (tmp_path / "app.py").write_text(f"import teams; teams.load({str(native.library('gnu'))!r}).team_spin(0)")
    if not has_titles:
        (tmp_path / "setproctitle.py").write_text("raise ImportError")
    env = {**FULL, "PYTHONPATH": f"{tmp_path}:{PROGRAMS}"}
    command = (
        f"{Path(sys.executable).parent}/gunicorn -w 2 -k gthread app:x -b unix:socket --no-control-socket"
    )
    keywords = {"env": env, "cwd": tmp_path, "ready": 2, "stderr": subprocess.DEVNULL}
    server = start(*command.split(), **keywords)
    (line,) = {filled_in(finding, command) for finding in findings(server).values()}
    assert line.endswith(f"--children 2 -- {command}")
    kill_tree(server)
    assert not faults(start("sh", "-c", line, **keywords))


@pytest.mark.parametrize("has_parent", [False, True])
def test_a_title_wipes_the_preload(native, start, has_parent):
    need("setproctitle")
    code = f"import setproctitle, teams; library = teams.load({str(native.library('gnu'))!r})\n"
    code += "setproctitle.setproctitle('SERVER::Worker_of_rank_number_17'); library.team_spin(2)"
    shell = ["sh", "-c", '"$@"; exit', "sh"] * has_parent
    env = {"LD_PRELOAD": native.runtime("intel")}
    victim = start(*shell, sys.executable, "-c", code, env=env, cwd=PROGRAMS, ready=1)
    report = check(victim.pid, interval=INTERVAL)
    used = [(each["family"], each["preloaded"]) for each in report.processes[-1].runtimes if each["in_use"]]
    assert used == [("intel", True)] and "overwritten the variables" in report.notes[0]
    assert "(SERVER::Worker_of_rank_number_17)" in ompplace("check", victim.pid, status=None).stdout


def test_pollers_are_no_teams(start):
    need("torch")
    code = """
import torch, torch.distributed as distributed
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
groups, square = [distributed.new_group([0]) for _ in range(12)], torch.ones(256, 256)
print("ready", flush=True)
while True:
    square @ square
"""
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    victim = start(*OMPPLACE, "run", "--cpus", CPUS[0], sys.executable, "-c", code, env=env, ready=1)
    start("taskset", "-c", CPUS[0], *SPINNER, ready=1)
    assert all(list(findings(victim)) == ["busy-neighbour"] for _ in range(3))
    assert "gloo_tcp_loop x13" in ompplace("check", victim.pid).stdout


def test_a_fork_that_waits_for_a_dead_team(native, start, provoke):
    victim = start(native.python("gnu", "renamed"), BUSY, "hang", "gnu", env=FULL, ready=1)
    wait_for(lambda: findings(victim))
    (fork,) = psutil.Process(victim.pid).children()
    assert provoke("dead-team", victim, env=FULL).pids == (fork.pid,)


def test_an_idle_pool_is_not_hung(native, start):
    code = "import multiprocessing, signal, teams; teams.load('gnu').team_masks()\n"
    code += "pool = multiprocessing.get_context('fork').Pool(2); print('ready', flush=True); signal.pause()"
    assert not findings(start(native.python("gnu", "renamed"), "-c", code, cwd=PROGRAMS, ready=1))


OWN_POOLS = {
    "onnxruntime": """
import numpy, onnx.parser, onnxruntime
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[N, N] x) => (float[N, N] y)'
                                '{ y = MatMul(x, x) }')
session, square = onnxruntime.InferenceSession(model.SerializeToString()), numpy.ones((500, 500), "f4")
work = lambda: session.run(None, {"x": square})
""",
    "duckdb": """
import duckdb
duckdb.sql("create table t as select range as n from range(2000000)")
work = lambda: duckdb.sql("select sum(hash(md5(n::varchar))) from t").fetchall()
""",
}


@pytest.mark.parametrize(("module", "setting"), [("onnxruntime", "intra_op_num_threads"), ("duckdb", "SET")])
def test_a_pool_of_its_own(start, provoke, tmp_path, module, setting):
    need(module, "onnx")
    (tmp_path / "job.py").write_text(OWN_POOLS[module] + "print('ready', flush=True)\nwhile True: work()")
    # Without its variable, ONNX Runtime acts as it did before it had one.
    command = [*with_field("default_threads", ""), sys.executable, tmp_path / "job.py"]
    victim = start(*OMPPLACE, "run", "--cpus", CPUS[0], *command, ready=1)
    assert list(findings(victim)) in (["own-pool"], ["own-pool", "plan-drift"])
    finding = provoke("own-pool", victim)
    assert setting in finding.message and f"run --cpus {CPUS[0]} --" in finding.fix


def test_llama_cpp_keeps_its_map(start, tmp_path):
    need("gguf")
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server")
    run(sys.executable, PROGRAMS / "tiny_model.py", tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def keep_asking(server):
        request = json.dumps({"prompt": "hello", "n_predict": 100, "ignore_eos": True}).encode()
        while server.poll() is None:
            try:
                opener.open(f"http://127.0.0.1:{port}/completion", request).close()
            except OSError:
                continue

    def judge(line):
        with open(tmp_path / "log", "w") as log:
            server = start("sh", "-c", line, stdout=log, stderr=log)
        wait_for(lambda: "server is listening" in (tmp_path / "log").read_text(errors="replace"))
        (client := threading.Thread(target=keep_asking, args=(server,))).start()
        wait_for(lambda: "processing task" in (tmp_path / "log").read_text(errors="replace"))
        found = findings(server)
        kill_tree(server)
        client.join()
        return found

    options = f"-m {tmp_path}/model.gguf --host 127.0.0.1 --port {port} --offline"
    found = judge(f"{' '.join(OMPPLACE)} run --map {PAIR} -- llama-server -t 6 {options}")
    assert list(found) == ["own-pool"]
    assert found["own-pool"].message.endswith("set -t to 2")
    assert found["own-pool"].fix.endswith(f"run --map {PAIR} -- YOUR_COMMAND")
    assert not judge(found["own-pool"].fix.replace("YOUR_COMMAND", f"llama-server -t 2 {options}"))


def test_a_notebook_is_not_told_to_restart(native, start, tmp_path):
    need("ipykernel")
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(cwd=PROGRAMS, env={**os.environ, **{name: str(STRICT[name]) for name in STRICT}})
    try:
        client, kernel = manager.client(), psutil.Process(manager.provisioner.pid)
        libraries = [str(native.library(family)) for family in ("gnu", "renamed")]
        client.execute(f"import teams; [*map(teams.load, {libraries})][1].team_spin(0)")
        finding = wait_for(lambda: [each for each in findings(kernel).values() if "share" in each.message])[0]
        assert (finding.code, finding.restart) == ("narrowed-runtime", False)
        run("sh", "-c", finding.fix)
        assert not faults(kernel)
        rival = start(native.program(), "spin", env=FULL, ready=1)  # Now no move can help.
        found = check([kernel.pid, rival.pid], interval=INTERVAL).findings
        lines = {each.commands: each.fix for each in found if each.code == "shared-cores"}
        assert "ompplace.place(threads=" in lines[()] and "run --threads" in lines[(rival.pid,)]
    finally:
        manager.shutdown_kernel(now=True)


def test_no_id_finds_what_is_busy_worst_first(native, start):
    mild = start("taskset", "-c", CPUS[0], native.program(), "spin", 2, ready=1)
    bad = start("taskset", "-c", CPUS[1], native.program(), "spin", 8, ready=1)
    idle = start(native.program(), "idle", ready=1)
    report = json.loads(ompplace("check", "--json", status=1).stdout)
    ours = [
        each["pids"] for each in report["findings"] if each["code"] in ("stacked-threads", "oversized-team")
    ]
    assert ours == [[bad.pid], [mild.pid]]
    assert idle.pid not in [process["pid"] for process in report["processes"]]
    assert bad.pid in [process.pid for process in check(all_busy=True).processes]


def test_with_no_id_an_ordinary_program_is_only_a_neighbour(native, start):
    team = start(*OMPPLACE, "run", "--cpus", PAIR, native.program(), "spin", ready=1)
    other = start("taskset", "-c", CPUS[1], *SPINNER, ready=1, start_new_session=True)  # as a job of its own
    found = [each for each in check(all_busy=True, interval=INTERVAL).findings if other.pid in each.pids]
    assert [(each.code, each.pids[0]) for each in found] == [("busy-neighbour", team.pid)]


@pytest.mark.parametrize(
    ("work", "is_listed"), [("time.sleep(600)", False), ("hashlib.sha256(bytes(1 << 22))", True)]
)
def test_with_no_id_the_caller_counts_only_if_its_other_threads_work(work, is_listed):
    code = f"""
import hashlib, os, threading, time, ompplace
def work():
    while True: {work}
threading.Thread(target=work, daemon=True).start()
print(os.getpid() in [process.pid for process in ompplace.check(all_busy=True).processes])
"""
    assert run(sys.executable, "-c", code).stdout == f"{is_listed}\n"


def test_idle_processes_are_folded(native, start):
    script = start("sh", "-c", f"{'sleep 600 & ' * 9}{native.program()} spin 1", ready=1)
    text = ompplace("check", script.pid).stdout
    assert text.count("may run on") == 1 and re.search(r"and (9|10) idle: .*\(sleep\)", text)
