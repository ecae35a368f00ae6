"""What an activated shell adds to the start of a program that has no OpenMP."""

import os
import subprocess
import sys

from benchmarks.measure import Settings, build, compare, interleave, skipped, timed

PROGRAMS = {
    "true": ["true"],
    "ls": ["ls", "/"],
    "git": ["git", "--version"],
    "python": [sys.executable, "-c", ""],
}


def run(settings: Settings) -> None:
    if not (empty := build(settings, "empty.c", "-shared", "-fPIC")):
        return skipped("all of it", "gcc")
    script = f'eval "$({sys.executable} -m ompplace activate)"; env -0'
    base = {**os.environ, "XDG_DATA_HOME": str(settings.folder)}
    entries = subprocess.check_output(["sh", "-c", script], env=base, text=True).split("\0")
    variables = {
        "empty": {**base, "LD_PRELOAD": str(empty)},
        "activated": dict(entry.split("=", 1) for entry in entries if entry),
    }
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    for name, words in PROGRAMS.items():
        timers = {
            way: timed(
                lambda w=words, e=env: os.waitpid(os.posix_spawnp(w[0], w, e, file_actions=quiet), 0), 5
            )
            for way, env in variables.items()
        }
        times = interleave(timers, 20 if name == "python" else 200)
        compare(f"{name}: against an empty preload", times["activated"], times["empty"], at_most=1.15)
