"""The first rule, on real programs: under plain `run` each has its output, status and counts from alone.

Every process prints its own counts. CI also runs the quick rows in a guest with SMT and two nodes.
"""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from support.running import CORES, HOST, OMPPLACE, PROGRAMS, need_cores, run

CPUS = len(HOST.allowed)
NODE = next(node.cpus & HOST.allowed for node in HOST.nodes if node.cpus & HOST.allowed)
PORT = 20000 + os.getpid() % 9000
TORCHRUN = f"--master-addr 127.0.0.1 --master-port {PORT} --nproc-per-node 2 pools.py torch"
ENTRY_POINT = "import sys; from torch.distributed.run import main; main(sys.argv[1:])"
ACCELERATE = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {PORT}"


class Row(NamedTuple):
    line: str  # for a shell, which puts ompplace where it says RUN
    needs: str = ""  # modules or programs
    shows: str = ""  # in the output, so that two failures do not pass for the same result


QUICK = {
    "the mask, the policy and the count": Row("RUN python inherited.py", shows=f"{CPUS} threads"),
    "the same on one node": Row(f"taskset -c {NODE} RUN python inherited.py", shows=f"{len(NODE)} threads"),
    "forks stride by their parent's count": Row("RUN $STRIDES", shows="1000 steps"),
    "a fork's thread fills its buffer": Row("RUN sh -c '$STRIDES in-thread; exit'", shows="1000 steps"),
}
SLOW = {
    "torchrun behind a script": Row(f"RUN python -c '{ENTRY_POINT}' {TORCHRUN}", "torch", "'torch': 1"),
    "torchrun behind uv and a shell": Row(
        f"RUN uv run --no-project --offline sh -c 'torchrun {TORCHRUN}'", "torch uv", "'torch': 1"
    ),
    "accelerate": Row(f"RUN accelerate launch {ACCELERATE} pools.py torch", "accelerate", "'torch': 1"),
    "Dask": Row("RUN python dask_cluster.py", "distributed", "'blas': [1]"),
    "Ray": Row("RUN python ray_task.py", "ray", "'blas': [1]"),
    "Snakemake": Row(f"RUN snakemake --quiet --cores {CPUS}", "snakemake", "OMP_NUM_THREADS"),
    "setdefault": Row("RUN python set_default.py", "sklearn torch", "'torch': 1, 'sklearn': 1"),
    "a tuned server": Row("OMP_NUM_THREADS=1 RUN python web_server.py", "fastapi uvicorn torch", '"torch":1'),
    "one BLAS thread": Row(
        "OPENBLAS_NUM_THREADS=1 RUN python pools.py scipy.linalg torch", "scipy torch", "'blas': [1, 1]"
    ),
    "Julia": Row("RUN julia -e 'using LinearAlgebra; @show BLAS.get_num_threads()'", "julia", "threads() = "),
    "a grant": Row("PBS_JOBID=1.host NCPUS=1 RUN python raise_counts.py", "numba numexpr", "2 2"),
    "make with one ready target": Row("RUN make -j8", "make sklearn", f"'sklearn': {len(CORES)}"),
}

CASES = [
    pytest.param(name, marks=pytest.mark.live if name in QUICK else pytest.mark.slow) for name in QUICK | SLOW
]


@pytest.mark.parametrize("name", CASES)
def test_the_same_as_alone(native, tmp_path, name):
    row = (QUICK | SLOW)[name]
    need_cores(2)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for need in row.needs.split():
        if not find_spec(need) and not shutil.which(need, path=path):
            pytest.skip(f"needs {need}")
    env = {"PATH": path, "STRIDES": native.program("strides"), "XDG_CACHE_HOME": tmp_path}
    env |= {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    env |= {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}  # on loopback
    folder = shutil.copytree(PROGRAMS / "alone", tmp_path / "work")

    def outcome(*prefix):
        done = run(
            "sh", "-c", row.line.replace("RUN", '"$@"'), "sh", *prefix, env=env, cwd=folder, status=None
        )
        assert row.shows in done.stdout, done.stderr
        return done.returncode, sorted(done.stdout.splitlines()), done.stderr.count("ompplace: ")

    assert outcome(*OMPPLACE, "run", "--") == outcome()
