import json
import textwrap

import pytest
from support.running import PROGRAMS, ompplace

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

def masks(library):
    return library.team_masks().decode()
"""


@pytest.fixture
def worker(native):
    """Runs Python code under ompplace, and gives what each of its calls to `say` said."""

    def worker(code, *options, through=(), **keywords):
        command = [native.python("gnu", "renamed"), "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
        done = ompplace("run", *options, "--", *through, *command, cwd=PROGRAMS, timeout=300, **keywords)
        assert all(line.startswith("ompplace: ") for line in done.stderr.splitlines()), done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return worker
