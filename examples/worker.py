"""A worker that runs an OpenMP team and prints where the kernel has its threads.

python -m ompplace run -n 2 -- python examples/worker.py
"""

import ctypes
import os
import sys
import threading

from ompplace import CpuSet

masks: dict[int, CpuSet] = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def note_mask(_: int) -> None:
    masks[openmp.omp_get_thread_num()] = CpuSet(os.sched_getaffinity(threading.get_native_id()))


name = f"worker {os.environ.get('OMPPLACE_RANK', 0)} of {os.environ.get('OMPPLACE_WORKERS', 1)}"
try:
    openmp = ctypes.CDLL(None)  # the preloaded runtime, if there is one
    if not hasattr(openmp, "GOMP_parallel"):
        openmp = ctypes.CDLL("libgomp.so.1")
except OSError:
    sys.exit(f"{name}: this example needs GCC's OpenMP runtime, libgomp")
openmp.GOMP_parallel(note_mask, None, 0, 0)  # what `#pragma omp parallel` compiles to
places = ", ".join(f"thread {number} on CPU {mask}" for number, mask in sorted(masks.items()))
sys.stdout.write(f"{name}: {places}\n")
