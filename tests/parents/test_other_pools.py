"""Real programs whose thread pools are their own."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request

import pytest
from support.families import cpus_of
from support.running import OMPPLACE, PROGRAMS, json_lines, need_cores, ompplace, run, wait_for

from ompplace import OMPProcessManager

ONNX = """
import json, os, numpy, onnx.parser, onnxruntime
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[N, N] x) => (float[N, N] y)'
                                '{ y = MatMul(x, x) }')
before = len(os.listdir("/proc/self/task"))
session = onnxruntime.InferenceSession(model.SerializeToString())
assert session.run(None, {"x": numpy.ones((300, 300), "f4")})[0][0, 0] == 300
threads = list(map(int, os.listdir("/proc/self/task")))
cpus = sorted(set().union(*map(os.sched_getaffinity, threads)))
os.write(1, json.dumps({"cpus": cpus, "threads": len(threads) - before + 1}).encode() + b"\\n")
"""


@pytest.mark.slow
def test_onnx_runtime():
    need_cores(2)
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    reports = json_lines(ompplace("run", "-n", 2, "--", sys.executable, "-c", ONNX).stdout)
    planned = [{"cpus": list(each.cpus), "threads": each.threads} for each in OMPProcessManager(2).plan]
    assert sorted(reports, key=str) == sorted(planned, key=str)


def test_llama_cpps_server(start, tmp_path):
    need_cores(2)
    pytest.importorskip("gguf")
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server")
    run(sys.executable, PROGRAMS / "tiny_model.py", tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        tmp_path / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--offline",
    ]
    with open(tmp_path / "log", "w") as log:
        server = start(*OMPPLACE, "run", "-n", 2, "--rank", 1, "--", *command, stdout=log, stderr=log)
    wait_for(lambda: "server is listening" in (tmp_path / "log").read_text(errors="replace"))
    request = json.dumps({"prompt": "hello", "n_predict": 4, "ignore_eos": True}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/completion", request) as answer:
        assert json.load(answer)["tokens_predicted"] == 4
    placement = OMPProcessManager(2).plan[1]
    assert cpus_of(server.pid) == placement.cpus
    assert f"n_threads = {placement.threads} " in (tmp_path / "log").read_text(errors="replace")
    assert "LLAMA_ARG" not in ompplace("run", "--", "llama-server", "-t", 1, "--version").stderr


@pytest.fixture(scope="module")
def water(tmp_path_factory):
    if not shutil.which("gmx"):
        pytest.skip("needs GROMACS")
    folder = tmp_path_factory.mktemp("water")
    includes = '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spc.itp"\n'
    (folder / "topol.top").write_text(includes + "[ system ]\nwater\n[ molecules ]\n")
    (folder / "grompp.mdp").write_text("nsteps = 5\nrvdw = 0.7\nrcoulomb = 0.7\n")
    run("gmx", "solvate", "-cs", "-box", 3, "-o", "conf.gro", "-p", "topol.top", cwd=folder)
    run("gmx", "grompp", "-maxwarn", 5, cwd=folder)
    return folder


@pytest.mark.parametrize("flags", ["", "-nt 1", "-ntmpi 2", "-ntmpi 1 -ntomp 1"])
def test_gromacs_runs_as_it_does_alone(water, flags):
    need_cores(2)

    def account(*prefix):
        words = [*prefix, "gmx", "mdrun", "-nobackup", "-reprod", *flags.split()]
        errors = run(*words, cwd=water, stdin=subprocess.DEVNULL).stderr
        log = (water / "md.log").read_text()
        remarks = re.findall(r"Using \d+ (?:MPI|OpenMP).*|.*(?:[Pp]inning|affinit|ompplace:).*", errors + log)
        return remarks, (water / "confout.gro").read_text()

    alone = account()
    assert account(*OMPPLACE, "run", "--") == alone and alone[0]
