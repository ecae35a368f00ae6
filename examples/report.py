"""Prints all that ompplace can change in a program. Run it alone, and then behind `ompplace run --`."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
team: dict[int, str] = {}


def cpus(status: str) -> str:
    return status.partition("Cpus_allowed_list:")[2].split()[0]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def note_mask(_: int) -> None:
    status = Path(f"/proc/self/task/{threading.get_native_id()}/status").read_text()
    team[openmp.omp_get_thread_num()] = cpus(status)


try:
    openmp = ctypes.CDLL("libgomp.so.1")
except OSError:
    sys.exit("this example needs GCC's OpenMP runtime, libgomp")
nothing = ctypes.CDLL(None).getpid
end = time.monotonic() + 1
while time.monotonic() < end:  # A team is pinned once it has been busy.
    openmp.GOMP_parallel(nothing, None, 0, 0)  # what `#pragma omp parallel` compiles to
openmp.GOMP_parallel(note_mask, None, 0, 0)

names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
facts = {
    "count variables": [f"{name}={os.environ[name]}" for name in COUNTS if name in os.environ],
    "threads in a team": [len(team)],
    "CPUs of each": [mask for _, mask in sorted(team.items())],
    "CPUs of a subprocess": [cpus(subprocess.check_output(["cat", "/proc/self/status"], text=True))],
    "added threads": [name for name in names if name.startswith("ompplace")],
    "preloaded": [Path(path).name for path in os.environ.get("LD_PRELOAD", "").replace(":", " ").split()],
}
for title, values in facts.items():
    print(f"{title:<21}", *(values or ["none"]))
