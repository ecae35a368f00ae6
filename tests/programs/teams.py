"""Loads the packages named, in that order, runs a team in each, and prints the threads' masks as JSON."""

import ctypes
import json
import os
import sys
import sysconfig


def load(family):
    """A package of this venv, or else the path of a library."""
    path = family if "/" in family else f"{sysconfig.get_path('purelib')}/on_{family}/libteam.so"
    library = ctypes.CDLL(path)
    library.team_masks.restype = ctypes.c_char_p
    library.team_count.restype = ctypes.c_long
    library.team_sum.restype = ctypes.c_double
    return library


if __name__ == "__main__":
    libraries = [load(family) for family in sys.argv[1:]]
    report = {
        "rank": int(os.environ.get("OMPPLACE_RANK", 0)),
        "teams": [library.team_masks().decode() for library in libraries],
        "counts": [library.team_count(ctypes.c_long(1000)) for library in libraries],
        "preload": os.environ.get("LD_PRELOAD"),
    }
    sys.stdout.write(json.dumps(report) + "\n")
