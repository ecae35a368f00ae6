"""What the workers in tests/parents do. As a script it is one worker: family.py [stay | busy]"""

import json
import os
import sys
import time

from teams import load

FAMILY = os.environ.get("TEST_FAMILY", "gnu")
PATIENCE = 60
SAY_MASK = [
    "/bin/sh",
    "-c",
    r"echo \"$(grep Cpus.*list /proc/$$/status | cut -f 2)$OMPPLACE_CHILD\"",
]


def say(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def team():
    return load(FAMILY).team_masks().decode()


def memory_policy():
    if not os.path.exists("/proc/thread-self/numa_maps"):
        return "default"
    with open("/proc/thread-self/numa_maps") as maps:
        return maps.readline().split()[1]


def where():
    masks = team()  # first, since a worker that floats asks for a placement then
    return {
        "pid": os.getpid(),
        "child": os.environ.get("OMPPLACE_CHILD"),
        "children": os.environ.get("OMPPLACE_CHILDREN"),
        "rank": os.environ.get("OMPPLACE_RANK"),
        "cpus": os.environ.get("OMPPLACE_CPUS"),
        "mask": sorted(os.sched_getaffinity(0)),
        "policy": memory_policy(),
        "team": masks,
    }


def compute_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        sum(range(10_000))
        time.sleep(0)


def meet(folder, count):
    """Keeps a pool from giving two tasks to one worker."""
    os.makedirs(folder, exist_ok=True)
    open(f"{folder}/{os.getpid()}", "w").close()
    compute_until(lambda: len(os.listdir(folder)) >= count)


def task(folder, count):
    first = where()
    meet(folder, count)
    return first


def run_pool(method, work=task, folder="round", **keywords):
    import multiprocessing

    count = int(os.environ["OMPPLACE_CHILDREN"])
    with multiprocessing.get_context(method).Pool(count, **keywords) as pool:
        for report in pool.starmap(work, [(f"{os.environ['TEST_FOLDER']}/{folder}", count)] * count, 1):
            say(report)


def stay(is_busy=False):
    say(where())
    while is_busy:
        team()
        time.sleep(0.01)
    time.sleep(10 * PATIENCE)


if __name__ == "__main__":
    stay(sys.argv[1] == "busy") if sys.argv[1:] else say(task(f"{os.environ['TEST_FOLDER']}/script", 2))
