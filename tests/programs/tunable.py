"""A job for `tune` whose score is given, not measured: its argument is an expression that sees its plan."""

import os
import subprocess
import sys
import time


def fail(message):
    sys.exit(message)


def hang(message):
    print(message, file=sys.stderr, flush=True)
    time.sleep(600)


def leave_a_daemon():
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
    with open("daemons", "a") as file:
        print(daemon.pid, file=file)
    return 1


def in_children(count, code):
    for child in [subprocess.Popen([sys.executable, "-ISc", f"import time\n{code}"]) for _ in range(count)]:
        child.wait()
    return 1


def run_a_pool():
    return in_children(2, "while time.process_time() < 0.6: pass")


def fill_memory(processes, megabytes):
    return in_children(processes, f"filled = b'x' * ({megabytes} << 20); time.sleep(3)")


children = int(os.environ.get("OMPPLACE_CHILDREN", 0))
workers, threads = (int(os.environ.get(name, 0)) for name in ("OMPPLACE_WORKERS", "OMP_NUM_THREADS"))
alone, preloads = not workers, os.environ.get("LD_PRELOAD", "")
with open("runs", "a") as file:
    print(os.getpid(), workers, threads, file=file)
print("score: 0.001")
print("score:", eval(sys.argv[1]))
