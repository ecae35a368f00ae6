import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.machines import TWO_SOCKETS
from support.running import CORES, is_running, need_cores, wait_for

from ompplace import CpuSet, Error, Node, OMPProcessManager, PlacementWarning, PlanError, Topology, parse_mask

WORKERS = min(2, len(CORES))
WHERE = [
    "sh",
    "-c",
    "echo $OMPPLACE_RANK $OMPPLACE_CPUS $(grep Cpus_allowed_list /proc/self/status | cut -f2)",
]


def where():
    return int(os.environ["OMPPLACE_RANK"]), os.sched_getaffinity(0), int(os.environ["OMP_NUM_THREADS"])


def send_where(queue):
    queue.put(where())


def meet(barrier):
    barrier.wait(60)
    return where()


def expected(placement):
    return placement.rank, placement.cpus, placement.threads


@pytest.fixture(autouse=True)
def parent_ends_as_it_began():
    before = {**os.environ, "PYTEST_CURRENT_TEST": ""}, os.sched_getaffinity(0)
    yield
    assert before == ({**os.environ, "PYTEST_CURRENT_TEST": ""}, os.sched_getaffinity(0))


def test_env(machine, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "BLIS_IC_NT", "MKL_NUM_THREADS"):
            patch.setenv(name, "9")
        patch.setenv("LD_PRELOAD", "libtcmalloc.so")
        env = OMPProcessManager(2, topology=machine(TWO_SOCKETS)).env(1)
    assert env["OMP_PLACES"] == "{4,5,6,7},{5},{6},{7}"
    assert {env[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA")} == {"4"}
    assert (env["OMPPLACE_RANK"], env["OMPPLACE_WORKERS"], env["OMPPLACE_CPUS"]) == ("1", "2", "4-7")
    assert not {"KMP_AFFINITY", "GOMP_CPU_AFFINITY", "BLIS_IC_NT"} & env.keys()
    assert env["LD_PRELOAD"].startswith("libtcmalloc.so:") and env["PATH"] == os.environ["PATH"]


def test_places_of_8192_cpus_fit_in_one_variable():
    cpus = CpuSet(range(0, 16384, 2))
    node = Node(id=0, cpus=cpus, memory=None, distances=(10,))
    cores = tuple(CpuSet([cpu]) for cpu in cpus)
    topology = Topology(online=cpus, allowed=cpus, cores=cores, packages=(cpus,), nodes=(node,))
    env = OMPProcessManager(topology=topology).env(0)
    assert len(parse_mask(env["OMP_PLACES"])) == 8192 and len(env["OMP_PLACES"]) < 131000


def test_popen_refuses_cpus_that_this_machine_lacks(machine):
    manager = OMPProcessManager(topology=machine("cores 8000|8001"))
    with pytest.raises(PlanError, match="refuses CPU 8000-8001"):
        manager.popen(0, ["true"])


def test_concurrent_starts_never_mix():
    manager = OMPProcessManager(WORKERS)

    def start(number):
        rank = number % WORKERS
        if number % 3:
            return manager.popen(rank, WHERE, stdout=subprocess.PIPE, text=True).communicate()[0]
        with manager.apply(rank):
            return subprocess.check_output(WHERE, text=True)

    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(start, range(18)))
    assert outputs == [f"{p.rank} {p.cpus} {p.cpus}\n" for p in manager.plan] * (18 // WORKERS)


@pytest.mark.live
def test_process_is_spawned_in_its_place():
    queue = multiprocessing.get_context("spawn").Queue()
    with OMPProcessManager(WORKERS) as manager:
        worker = manager.process(WORKERS - 1, target=send_where, args=(queue,))
        worker.start()
        assert queue.get(timeout=120) == expected(manager.plan[-1])
        worker.join()
    assert worker.exitcode == 0


def test_executor_has_one_worker_a_rank():
    with multiprocessing.get_context("spawn").Manager() as server, OMPProcessManager(WORKERS) as manager:
        results = manager.executor().map(meet, [server.Barrier(WORKERS)] * WORKERS)
        assert sorted(results) == [expected(placement) for placement in manager.plan]


def test_apply_restores_after_an_exception():
    manager = OMPProcessManager(WORKERS)
    with pytest.raises(KeyError), manager.apply(WORKERS - 1) as placement:
        assert where() == expected(placement)
        raise KeyError


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_apply_warns_of_a_child_that_is_not_spawned(method):
    child = multiprocessing.get_context(method).Process(target=os.getpid)
    with pytest.warns(PlacementWarning, match=f"started by {method},"), OMPProcessManager().apply(0):
        child.start()
    child.join()


def test_run_takes_the_next_placement():
    manager = OMPProcessManager(WORKERS)
    with pytest.raises(ZeroDivisionError):
        manager.run(divmod, 1, 0)
    assert [manager.run(where) for _ in manager.plan] == [expected(p) for p in manager.plan]
    with pytest.raises(PlanError, match="in use"):
        manager.run(where)


@pytest.mark.live
def test_move_to_reserved_moves_every_thread():
    need_cores(2)
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    with OMPProcessManager(reserve=1) as manager:
        manager.move_to_reserved()
        masks = os.sched_getaffinity(0), os.sched_getaffinity(thread.native_id)
        output = manager.popen(0, WHERE, stdout=subprocess.PIPE, text=True).communicate()[0]
    done.set()
    assert masks == (manager.plan.reserved,) * 2 and output.split()[2] == str(manager.plan[0].share)


def test_close_stops_workers_and_their_children():
    with OMPProcessManager() as manager:
        worker = manager.popen(0, ["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
        child = int(worker.stdout.readline())
    worker.stdout.close()
    assert worker.returncode == -signal.SIGTERM and wait_for(lambda: not is_running(child))
    with pytest.raises(Error, match="closed"):
        manager.popen(0, [sys.executable])
