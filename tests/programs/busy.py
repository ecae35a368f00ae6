"""Keeps OpenMP teams busy in one of several ways; each team says "ready"."""

import os
import subprocess
import sys
import threading
import time

from teams import load

way, *families = sys.argv[1:]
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
elif way == "churn":
    os.write(1, b"ready\n")
    while True:
        threading.Thread(target=time.sleep, args=(0.002,)).start()
        subprocess.run(["true"])
