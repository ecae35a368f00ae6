"""Prints the mask, the memory policy and the team that a process has, and those of what it starts."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

policy = Path("/proc/self/numa_maps").read_text().split()[1] if Path("/proc/self/numa_maps").exists() else ""
threads = ctypes.CDLL("libgomp.so.1").omp_get_max_threads()
print(sys.argv[1:], sorted(os.sched_getaffinity(0)), policy, threads, "threads", flush=True)
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
