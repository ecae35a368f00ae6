"""Which team has the places, and when they pass to another."""

import os

import psutil
import pytest
from support.running import (
    BY_A_SHELL,
    OMPPLACE,
    PROGRAMS,
    floating_masks,
    json_lines,
    need_cores,
    ompplace,
    plain_placement,
    planned_masks,
    run,
)

from ompplace import OMPProcessManager

pytestmark = pytest.mark.live
(PLACEMENT,) = OMPProcessManager().plan
PINNED, FLOATING = planned_masks(PLACEMENT), floating_masks(PLACEMENT.cpus, PLACEMENT.threads)
PLAIN = plain_placement()


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


@pytest.mark.parametrize("through", [(), BY_A_SHELL], ids=["preloaded", "behind a shell"])
@pytest.mark.fixed_pins
def test_the_first_team_is_pinned_and_the_others_float(worker, through):
    code = """
        library = load("renamed")
        in_thread(lambda: say(masks(library)))
        while len(os.listdir("/proc/self/task")) > 1:  # Python's join returns before the thread has ended.
            time.sleep(0.01)
        say(masks(library))
        os.closerange(3, 1000)
        in_thread(lambda: say(masks(library)))
        os.waitpid(in_fork(lambda: say(masks(library))), 0)
        say(masks(library))
    """
    in_fork = floating_masks(PLACEMENT.share, PLACEMENT.threads)
    assert worker(code, through=through) == [[PINNED], [PINNED], [FLOATING], [in_fork], [PINNED]]


@pytest.mark.fixed_pins
def test_a_floating_team_takes_the_places_when_their_owner_ends(worker):
    code = """
        library = load("gnu")
        (started, start), (ended, end) = os.pipe(), os.pipe()
        owner = in_fork(lambda: (say(masks(library)), os.write(start, b"."), os.read(ended, 1)))
        os.read(started, 1)
        say(masks(library))
        os.write(end, b".")
        os.waitpid(owner, 0)
        time.sleep(0.05)  # It asks every 20 ms.
        say(masks(library))
    """
    in_fork = PINNED.replace(str(PLACEMENT.cpus), str(PLACEMENT.share), 1)
    assert worker(code) == [[in_fork], [FLOATING], [PINNED]]


@pytest.mark.fixed_pins
def test_the_places_are_free_after_exec_while_a_fork_lives_on(worker):
    code = """
        say(masks(load("gnu")))
        ended, end = os.pipe()
        os.set_inheritable(end, True)
        in_fork(lambda: (os.close(end), os.read(ended, 1)))
        again = "import json, teams; print(json.dumps([teams.load('gnu').team_masks().decode()]))"
        os.execv(sys.executable, [sys.executable, "-c", again])
    """
    assert worker(code) == [[PINNED], [PINNED]]


@pytest.mark.fixed_pins
def test_a_team_larger_than_its_places_pins_one_thread_to_each(worker):
    code = f"""
        library = load("gnu")
        library.team_resize({3 * PLACEMENT.threads})
        masks(library)
        say(*masks(library).split())
    """
    (masks,) = worker(code)
    assert sorted(mask for mask in masks if mask != str(PLACEMENT.cpus)) == sorted(PINNED.split()[1:])


def test_what_a_team_mate_starts_has_the_whole_mask(worker):
    code = """
        import ctypes
        def own_mask():
            say(sorted(os.sched_getaffinity(0)))
        command = [sys.executable, "-Ic", "import os; print([sorted(os.sched_getaffinity(0))])"]
        @ctypes.CFUNCTYPE(None)
        def action():
            in_thread(own_mask)
            os.waitpid(in_fork(own_mask), 0)
            subprocess.run(command)
            os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)
            own_mask()
        load("gnu").team_call(action)
    """
    assert worker(code) == [[list(PLACEMENT.cpus)], *[[list(PLACEMENT.share)]] * 3, [[max(PLACEMENT.cpus)]]]


@pytest.mark.parametrize("through", [(), BY_A_SHELL], ids=["preloaded", "behind a shell"])
def test_a_mask_set_before_the_imports_stands_and_limits_the_team(worker, through):
    cpu = max(PLACEMENT.cpus)
    code = f"os.sched_setaffinity(0, [{cpu}]); say(masks(load('renamed')))"
    assert worker(code, through=through, plain=True) == [[str(cpu)]]


@pytest.mark.fixed_pins
def test_xargs_pins_one_of_its_programs(native, start):
    jobs = ["xargs", "-P4", "-n1", native.program()]
    root = start(
        "sh", "-c", 'echo idle idle idle idle | "$@"', "sh", *OMPPLACE, "run", "--children=0", *jobs, ready=4
    )
    threads = [thread.id for child in psutil.Process(root.pid).children(True) for thread in child.threads()]
    pinned = [min(mask) for mask in map(os.sched_getaffinity, threads) if len(mask) == 1]
    assert sorted(pinned) == list(PLAIN.cpus)[1:] and len(threads) >= 4 * PLAIN.threads


@pytest.mark.fixed_pins
def test_a_second_job_on_the_same_cpus_floats_until_the_first_has_ended(native, start):
    def team():
        return json_lines(ompplace("run", "--", native.program()).stdout)[0]["teams"]

    first = start(*OMPPLACE, "run", "--", native.program(), "idle", ready=1)
    assert team() == [floating_masks(PLAIN.cpus, PLAIN.threads)]
    first.kill()
    first.wait()
    assert team() == [planned_masks(PLAIN)]


def test_a_script_that_overwrites_the_preload_leaves_teams_floating(native):
    done = ompplace("run", "--", "sh", "-c", 'LD_PRELOAD= "$0"', native.program())
    assert json_lines(done.stdout)[0]["teams"] == [floating_masks(PLACEMENT.share, len(PLACEMENT.share))]


@pytest.mark.parametrize("family", ["gnu", "llvm"])
@pytest.mark.fixed_pins
def test_a_place_list_of_ours_pins_one_team_too(native, family):
    code = f"""
import threading, teams
say = lambda: print(teams.load({family!r}).team_masks().decode())
say()
threading.Thread(target=say).start()
"""
    with OMPProcessManager().apply(0, [native.python(family)]):
        done = run(native.python(family), "-c", code, cwd=PROGRAMS)
    assert (done.stdout.splitlines(), done.stderr) == ([PINNED, FLOATING], "")


@pytest.mark.fixed_pins
def test_a_team_that_is_only_ever_nested_floats_since_nothing_watches_it(native):
    env = {"OMP_NUM_THREADS": "1,2", "OMP_WAIT_POLICY": "passive"}
    assert {*ompplace("run", "--", native.program("nests"), env=env).stdout.split()} == {"floats"}


@pytest.mark.fixed_pins
def test_nested_teams_pin_no_two_threads_to_one_cpu(native):
    env = {"OMP_NUM_THREADS": f"2,{max(2, PLACEMENT.threads // 2)}", "OMP_WAIT_POLICY": "passive"}
    nests = [
        line.split() for line in ompplace("run", "--", native.program("nests"), env=env).stdout.splitlines()
    ]
    assert len(nests) == 30
    for masks in nests:
        pinned = [mask for mask in masks if mask.isdecimal()]
        assert pinned and len(pinned) == len(set(pinned)) and len(masks) >= 4


@pytest.mark.fixed_pins
def test_the_places_are_free_once_the_runtime_has_ended_its_threads(worker):
    code = """
        import ctypes
        library = load("gnu")
        masks(library)
        ctypes.CDLL(None).omp_pause_resource_all(2)
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.01)
        in_thread(lambda: say(masks(library)))
    """
    assert worker(code) == [[PINNED]]


def test_a_mask_that_another_thread_sets_during_system_stands(worker):
    cpu = max(PLACEMENT.cpus)
    code = f"""
        (started, start), (ended, end) = os.pipe(), os.pipe()
        os.set_inheritable(start, True), os.set_inheritable(ended, True)
        def narrow():
            os.read(started, 1), os.sched_setaffinity(os.getpid(), [{cpu}]), os.write(end, b"\\n")
        threading.Thread(target=narrow).start()
        os.system(f"echo >&{{start}}; read line <&{{ended}}")
        say(*os.sched_getaffinity(0))
    """
    assert worker(code) == [[cpu]]


def test_a_team_inside_a_librarys_constructor(worker, native):
    code = f"""
        import ctypes
        say(ctypes.c_int.in_dll(ctypes.CDLL({str(native.constructor())!r}), "threads_seen").value)
    """
    assert worker(code) == worker(code, through=BY_A_SHELL) == [[2]]


def test_a_constructor_that_waits_for_another_threads_region(worker, build):
    library = build("-shared", "-fPIC", "-fopenmp", sources=["waiting_constructor.c"])
    code = f"import ctypes; load('renamed'); library = ctypes.CDLL({str(library)!r})\n"
    assert worker(code + "say(ctypes.c_int.in_dll(library, 'threads_seen').value)") == [[2]]


@pytest.mark.parametrize("family", ["renamed", "llvm", "intel"])
@pytest.mark.fixed_pins
def test_a_pinned_thread_does_not_pass_for_a_machine_of_one_cpu(native, family):
    done = ompplace("run", "--", native.program("member_starts"), native.library(family))
    assert done.stdout.split() == [str(PLAIN.threads)] * 3
