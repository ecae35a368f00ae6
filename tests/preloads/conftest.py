import json
import os
import subprocess
import textwrap
from functools import partial

import pytest
from support.running import OMPPLACE, PATIENCE, PROGRAMS

from ompplace import OMPProcessManager

PRELUDE = """
import json, os, subprocess, sys, threading, time
from teams import load

def say(*values):
    os.write(1, json.dumps(values).encode() + b"\\n")

def in_fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid

def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

def getenv(name):
    # as a library sees it
    import ctypes
    function = ctypes.CDLL(None).getenv
    function.restype = ctypes.c_char_p
    return (value := function(name.encode())) and value.decode()

def masks(library):
    return library.team_masks().decode()
"""


@pytest.fixture
def worker(native):
    """Runs Python code under ompplace, and gives what each of its calls to `say` said.

    With `plain` it runs under `ompplace run` without options, and otherwise under a manager.
    """

    def worker(code, through=(), env=None, plain=False, **options):
        command = [
            *through,
            native.python("gnu", "renamed"),
            "-W",
            "ignore",
            "-c",
            PRELUDE + textwrap.dedent(code),
        ]
        base = {
            **os.environ,
            "OMP_WAIT_POLICY": "passive",
            **{name: str(value) for name, value in (env or {}).items()},
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with OMPProcessManager(**options) as manager:
            popen = subprocess.Popen if plain else partial(manager.popen, 0)
            process = popen([*OMPPLACE, "run", "--"] * plain + command, env=base, cwd=PROGRAMS, **pipes)
            output, errors = process.communicate(timeout=2 * PATIENCE)
        assert process.returncode == 0 and all(
            line.startswith("ompplace: ") for line in errors.splitlines()
        ), errors
        return [json.loads(line) for line in output.splitlines()]

    return worker
