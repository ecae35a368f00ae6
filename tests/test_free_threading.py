import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.machines import TWO_SOCKETS
from support.running import run

from ompplace import OMPProcessManager, Topology, check


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    code = "import sys; from ompplace import *; OMPProcessManager().env(0); print(sys._is_gil_enabled())"
    assert run(sys.executable, "-c", code).stdout == "False\n"


def test_threads_read_plan_and_check_at_once(tree):
    root = tree(TWO_SOCKETS)
    shared = Topology.read(root)

    def work(_):
        plans = [OMPProcessManager(3, topology=topology).plan for topology in (root, shared) * 10]
        return {*plans}, Topology.read(), check(os.getpid(), interval=0.02).processes[0].pid

    expected = work(0)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [expected] * 16
