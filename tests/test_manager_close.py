"""What `close` must leave, and must not."""

import os
import subprocess
import sys
import threading

import psutil
import pytest
from support.running import HOST, is_running, need_cores, run, wait_for

from ompplace import CpuSet, Error, OMPProcessManager

STARTS = {
    "popen": lambda manager, words, **more: manager.popen(0, words, **more),
    "run": lambda manager, words, **more: manager.run(subprocess.Popen, words, **more),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_start_that_races_with_close_leaves_no_worker(start):
    manager, is_starting, may_go_on = OMPProcessManager(), threading.Event(), threading.Event()
    before = psutil.Process().children()

    class Folder(os.PathLike):
        """Holds the start up just before the fork."""

        def __fspath__(self):
            if sys._getframe(1).f_code.co_name != "fsdecode" or sys._getframe(2).f_code.co_name != "popen":
                is_starting.set()
                may_go_on.wait()
            return "/"

    def starter():
        try:
            start(manager, ["sleep", "600"], cwd=Folder())
        except Error as error:
            assert "closed" in str(error)

    threads = [threading.Thread(target=starter), threading.Thread(target=manager.close)]
    threads[0].start()
    is_starting.wait()
    threads[1].start()
    threads[1].join(0.2)  # Either it ends, or it waits for the start.
    may_go_on.set()
    for thread in threads:
        thread.join()
    assert psutil.Process().children() == before


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_the_descendants_of_a_worker_that_has_ended_are_stopped(start):
    with OMPProcessManager() as other, OMPProcessManager() as manager:
        pids = []
        for each in (other, manager):
            with start(
                each, ["sh", "-c", "setsid sleep 600 >&- & echo $!"], stdout=subprocess.PIPE
            ) as worker:
                pids.append(int(worker.stdout.read()))
            wait_for(lambda: psutil.Process(pids[-1]).cmdline() == ["sleep", "600"])
        manager.close()
        assert list(map(is_running, pids)) == [True, False]


FORKED = """
import os, ompplace
with ompplace.OMPProcessManager(reserve=1) as manager:
    manager.move_to_reserved()
    worker = manager.popen(0, ["sleep", "600"])
    if not (child := os.fork()):
        own = manager.popen(0, ["sleep", "600"])
        manager.close()
        os._exit(own.poll() is None)
    print(os.waitpid(child, 0)[1], worker.poll())
"""


def test_close_in_a_forked_child_stops_only_that_childs_workers():
    need_cores(2)
    assert run(sys.executable, "-c", FORKED).stdout == "0 None\n"


def test_an_unbound_worker_does_not_inherit_the_reserved_cores():
    need_cores(2)
    with OMPProcessManager(bind="none", reserve=1) as manager:
        reserved = manager.move_to_reserved()
        worker = manager.popen(0, ["sleep", "600"])
        assert (CpuSet(os.sched_getaffinity(worker.pid)), CpuSet(os.sched_getaffinity(0))) == (
            HOST.allowed,
            reserved,
        )


def test_moving_ends_although_threads_keep_being_born(monkeypatch):
    need_cores(2)
    end, threads, get_mask = threading.Event(), [], os.sched_getaffinity

    def with_a_birth(thread):
        if not threads or thread == threads[-1].native_id:
            assert len(threads) < 500
            threads.append(threading.Thread(target=end.wait))
            threads[-1].start()
            os.sched_setaffinity(threads[-1].native_id, HOST.allowed)
        return get_mask(thread)

    with OMPProcessManager(reserve=1) as manager:
        monkeypatch.setattr(os, "sched_getaffinity", with_a_birth)
        try:
            assert manager.move_to_reserved() == CpuSet(get_mask(0)) and len(threads) > 2
        finally:
            end.set()
