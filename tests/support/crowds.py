"""Starts programs/waits.py and its rivals, and tells how its teams wait and whether they are pinned."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from ompplace import _protocol, parse_mask
from support.running import IN_GUEST, PATIENCE, kill_tree


class State(NamedTuple):
    waits: str  # "spins", "sleeps", or "mixed" if its teams differ
    place: str  # "pinned" or "floats"


READY, UNPINNED, ASLEEP = State("spins", "pinned"), State("spins", "floats"), State("sleeps", "floats")


def threads_of(pid):
    """The name and mask of each."""
    threads = []
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        fields = dict(line.partition(":\t")[::2] for line in path.read_text().splitlines())
        threads.append((fields["Name"], parse_mask(fields["Cpus_allowed_list"])))
    return threads


class Team:
    def __init__(self, process, pause=0.5 if IN_GUEST else 0.02):
        """Without a `pause` before each look, the test itself would be a rival."""
        self.process, self.pause = process, pause
        self.look()

    def look(self):
        time.sleep(self.pause)
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        answer = json.loads(self.process.stdout.readline())
        self.pid = answer["pid"]
        waits = "sleeps" if all(answer["sleeps"]) else "mixed" if any(answer["sleeps"]) else "spins"
        return State(waits, "pinned" if any(len(mask) == 1 for _, mask in threads_of(self.pid)) else "floats")

    def watcher(self):
        return next((name for name, _ in threads_of(self.pid) if name in _protocol.WATCHER_NAMES), None)

    def becomes(self, state):
        deadline = time.monotonic() + PATIENCE
        while (seen := self.look()) != state:
            assert time.monotonic() < deadline, f"it is {seen}, and never became {state}"

    def looks(self, seconds=1):
        """Long enough for several of the watcher's own."""
        deadline, seen = time.monotonic() + seconds, [self.look() for _ in range(3)]
        while time.monotonic() < deadline:
            seen.append(self.look())
        return seen


@contextmanager
def rival_on(cpu, spinner, through=()):
    words = ["taskset", "-c", str(cpu), *through, spinner]
    process = subprocess.Popen(words, stdout=subprocess.PIPE)
    try:
        assert process.stdout.readline()
        yield psutil.Process(process.pid)
    finally:
        kill_tree(process)
