"""Keeps OpenMP teams busy in one of several ways; each team says "ready"."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

from teams import load

way, *families = sys.argv[1:] if __name__ == "__main__" else [""]
libraries = [load(family) for family in families]
if way == "last":  # The others have had a team, and are idle now.
    for library in libraries[:-1]:
        library.team_masks()
    libraries[-1].team_spin(0)
elif way == "threads":
    for _ in range(2):
        threading.Thread(target=libraries[0].team_spin, args=(0,)).start()
elif way == "children":
    spinner = ["sh", "-c", "echo ready; while :; do :; done"]
    children = [subprocess.Popen(spinner) for _ in range(2)]
    children[0].wait()
elif way == "pile":  # vLLM 27369: one runtime's team is pinned by calls, and then a second runtime starts.
    cpus = [int(cpu) for cpu in os.environ["TEST_CPUS"].split()]
    libraries[0].team_pin(len(cpus), (ctypes.c_int * len(cpus))(*cpus))
    libraries[1].team_spin(len(cpus))
elif way in ("fork", "spawn"):
    context = multiprocessing.get_context(way)
    with context.Pool(2) as pool:
        pool.map(exec, [f"from teams import load; load({families[0]!r}).team_spin(0)"] * 2, 1)
elif way == "hang":
    libraries[0].team_masks()
    if not os.fork():
        os.write(1, b"ready\n")
        libraries[0].team_masks()
    signal.pause()
elif way == "churn":
    os.write(1, b"ready\n")
    while True:
        threading.Thread(target=time.sleep, args=(0.002,)).start()
        subprocess.run(["true"])
