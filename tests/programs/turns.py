"""Drives copies of turns.c. As a script, it makes random calls, and prints each result: SEED LIBRARY..."""

import ctypes
import os
import random
import sys

WAYS = "plain old_style dynamic nonmonotonic_dynamic guided runtime task_reduction late_tasks sections"


def load(path, flags=os.RTLD_NOW):
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    library = ctypes.CDLL(path, handle=dlopen(os.fsencode(path), flags))  # ctypes itself adds RTLD_NOW.
    for name in ("view", "visit", "call_in_region", "nest", "accumulate"):
        getattr(library, name).restype = ctypes.c_long
    return library


def team(library, way="plain", facts="thread_ids"):
    """The ids of a team's threads, in order."""
    size = getattr(library, way)()
    return list((ctypes.c_int * size).in_dll(library, facts))


def random_calls(rng, libraries):
    counts, accumulated_with = dict.fromkeys(libraries, 3), {}
    for library in libraries:
        library.set_count(3)
    for _ in range(150):
        library, other = rng.sample(libraries, 2)
        call = rng.choice(
            ["count", "count", "schedule", "nested", "way", "visit", "nest", *["accumulate"] * 4]
        )
        if call == "count":
            counts[library] = rng.randint(1, 5)
            library.set_count(counts[library])
            accumulated_with.pop(library, None)
        elif call == "schedule":
            library.set_schedule(rng.randint(1, 9))
        elif call == "nested":
            library.set_nested(rng.random() < 0.5)
        elif call == "way":
            yield len(team(library, rng.choice(WAYS.split()[:-1])))
        elif call == "visit":
            yield library.call_in_region(other.visit)
            accumulated_with.pop(other, None)
        elif call == "nest":
            yield library.nest()
        else:
            yield library.accumulate(accumulated_with.get(library) != counts[library])
            accumulated_with[library] = counts[library]
        yield library.view()


if __name__ == "__main__":
    print(*random_calls(random.Random(sys.argv[1]), list(map(load, sys.argv[2:]))))
