"""Real launchers, on loopback."""

import shutil
import sys
from importlib.util import find_spec

import pytest

from ompplace import parse_mask
from support.running import CORES, json_lines, run


def mpirun(name, *words, through=()):
    if not shutil.which(f"mpirun.{name}"):
        pytest.skip(f"needs {name}")
    local = ["--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo", "--mca", "plm_rsh_agent", "false"]
    return run(*through, f"mpirun.{name}", *(local if name == "openmpi" else ["-hosts", "127.0.0.1"]), *words)


def torchrun(ranks):
    """The words in front of a program."""
    if not find_spec("torch"):
        pytest.skip("needs torch")
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}", "--no-python"]


def cores_by_rank(output, ranks):
    teams = {
        report["rank"]: parse_mask(report["teams"][0].replace(" ", ",")) for report in json_lines(output)
    }
    assert sorted(teams) == list(range(ranks))
    cores = [{core for core in CORES if core & teams[rank]} for rank in range(ranks)]
    assert sum(map(len, cores)) == len(set().union(*cores))
    return cores
