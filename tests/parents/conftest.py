import json
import os
import subprocess
import textwrap

import pytest
from support.running import PATIENCE, PROGRAMS, need_cores

from ompplace import OMPProcessManager

PRELUDE = "import multiprocessing, os, subprocess, sys, time\nfrom family import *\n"


class Family:
    """A command that runs as a parent. `parent` is its placement."""

    def __init__(self, manager, process, parent):
        self.manager, self.process, self.parent = manager, process, parent

    def read(self, count):
        return [json.loads(self.process.stdout.readline()) for _ in range(count)]

    def tell(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self):
        output, errors = self.process.communicate(timeout=4 * PATIENCE)
        assert (self.process.returncode, errors) == (0, "")
        return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def family(native, tmp_path):
    """Starts Python code, or a command, with `children` workers."""
    need_cores(2)
    managers = []

    def start(code, through=(), runtime_family="gnu", env=None, children=2, **options):
        python = native.python(*dict.fromkeys([runtime_family, "gnu", "renamed"]))
        command = [python, "-c", PRELUDE + textwrap.dedent(code)] if isinstance(code, str) else code
        managers.append(manager := OMPProcessManager(children=children, **options))
        parent = manager.plan[0]
        base = {
            **os.environ,
            "OMP_WAIT_POLICY": "passive",
            "PYTHONPATH": str(PROGRAMS),
            "PYTHON": str(python),
            "TEST_FAMILY": runtime_family,
            "TEST_FOLDER": str(tmp_path),
            **(env or {}),
        }
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = manager.popen(0, [*through, *command], env=base, cwd=PROGRAMS, text=True, **pipes)
        return Family(manager, process, parent)

    yield start
    for manager in managers:
        manager.close()
