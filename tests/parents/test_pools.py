"""Workers take their placements, however they are started."""

import sys
import sysconfig

import pytest
from support.families import assert_apart, expected, found
from support.running import BY_A_SHELL, CORES, HOST, planned_masks, run

pytestmark = pytest.mark.live
METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.fixed_pins
def test_before_and_after_the_parent_has_computed(family, method):
    job = family(f"""
        run_pool({method!r})
        say(where())
        run_pool({method!r}, folder="second")
    """)
    *first, parent = job.read(3)
    assert found(first) == found(job.finish()) == expected(job.parent)
    assert (parent["child"], parent["children"], parent["mask"]) == (None, "2", list(HOST.allowed))
    assert parent["team"] == planned_masks(job.parent)


@pytest.mark.parametrize("runtime", ["renamed", "llvm", "intel"])
@pytest.mark.parametrize("children", [1, 2])
def test_forks_of_a_parent_that_has_computed_in_each_runtime(family, runtime, children):
    job = family("team(); run_pool('fork')", runtime_family=runtime, children=children, equal=True)
    assert found(job.finish()) == expected(job.parent)


@pytest.mark.parametrize("method", METHODS)
def test_a_replacement_gets_the_freed_placement(family, method):
    job = family(f"""
        with multiprocessing.get_context({method!r}).Pool(2, maxtasksperchild=1) as pool:
            for round in range(3):
                say(pool.starmap(task, [(f"{{os.environ['TEST_FOLDER']}}/{{round}}", 2)] * 2, 1))
    """)
    rounds = job.finish()
    if method == "fork" and sysconfig.get_config_var("Py_GIL_DISABLED"):  # Its os.environ is out of reach.
        planned = sorted((each["mask"], each["team"]) for each in expected(job.parent))
        assert [sorted((each["mask"], each["team"]) for each in reports) for reports in rounds] == [
            planned
        ] * 3
    else:
        assert [found(reports) for reports in rounds] == [expected(job.parent)] * 3
    assert len({report["pid"] for reports in rounds for report in reports}) == 6


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_beside_a_manager_and_a_stray_program(family, method):
    job = family(f"""
        stray = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        with multiprocessing.get_context({method!r}).Manager():
            run_pool({method!r})
        stray.communicate()
    """)
    assert_apart(job.finish(), job.parent)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_parent_behind_a_wrapper(family, method):
    job = family(f"run_pool({method!r}); say(where())", through=("timeout", "300"))
    *workers, parent = job.finish()
    assert found(workers) == expected(job.parent)
    assert (parent["child"], parent["mask"], parent["policy"]) == (None, list(HOST.allowed), "default")


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_behind_a_shell(family, method):
    job = family(f"team(); run_pool({method!r})", through=BY_A_SHELL, equal=True)
    assert_apart(job.finish(), job.parent)


def test_every_rank_of_a_launcher_behind_a_shell_is_placed(family):
    code = """
        for rank in "01":
            subprocess.run([sys.executable, "-c", "from family import *; say(where())"],
                           env={**os.environ, "LOCAL_RANK": rank})
    """
    job = family(code, through=BY_A_SHELL)
    assert found(job.finish()) == expected(job.parent)


def test_only_one_rank_may_use_its_launchers_placement(family):
    code = """
        for _ in "ab":
            subprocess.Popen([sys.executable, "family.py"], env={**os.environ, "LOCAL_RANK": "0"})
        os.wait(), os.wait()
    """
    assert {report["child"] for report in family(code, through=BY_A_SHELL).finish()} == {"0", None}


def test_a_shell_as_the_parent(family):
    job = family(["sh", "-c", '"$PYTHON" family.py & env nice "$PYTHON" family.py; wait'])
    assert found(job.finish()) == expected(job.parent)


@pytest.mark.parametrize(
    "leave",
    ["leave(); os.setsid(); leave()", "leave(); os.setsid()", "leave()"],
    ids=["twice", "once", "in its session"],
)
def test_the_workers_of_a_parent_that_daemonizes(family, leave):
    job = family(f"""
        def leave():
            ended, end = os.pipe()
            if os.fork():
                os._exit(0)
            os.close(end)
            os.read(ended, 1)
        {leave}
        run_pool("fork")
    """)
    assert_apart(job.finish(), job.parent)


def test_a_workers_own_children_stay_in_its_share(family):
    job = family("""
        if not os.fork():
            if not os.fork():
                say(sorted(os.sched_getaffinity(0)))
                os._exit(0)
            os.wait()
            code = "from os import *; print([sorted(sched_getaffinity(0)), environ['LD_PRELOAD'].count(':')])"
            subprocess.run([sys.executable, "-c", code])
            os._exit(0)
        os.wait()
    """)
    share = list(job.parent.children[0].share)
    assert job.finish() == [share, [share, 0]]


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(COMMAND, preexec_fn=os.getpid)",
        "os.waitpid(os.posix_spawn(COMMAND[0], COMMAND, os.environ), 0)",
        "os.system(shlex.join(COMMAND))",
    ],
    ids=["fork and exec", "posix_spawn", "system"],
)
def test_only_programs_that_may_compute_are_placed(family, start):
    job = family(f"""
        import shlex
        COMMAND = SAY_MASK
        {start}
        COMMAND = [sys.executable, "-c", "from family import *; say(where())"]
        {start}
    """)
    mask, worker = job.finish()
    assert mask == str(HOST.allowed) and found([worker]) == expected(job.parent)[:1]


def test_a_local_rank_chooses_the_placement(family):
    job = family(
        """
        for rank in "10":
            subprocess.run([sys.executable, "-c", "from family import *; say(where())"],
                           env={**os.environ, "LOCAL_RANK": rank})
        """,
        env={"OMPI_COMM_WORLD_LOCAL_RANK": "0"},  # an outer launcher's
        workers=1,
    )
    assert [report["child"] for report in job.finish()] == ["1", "0"]


def test_teams_of_different_sizes(family):
    if len(CORES) < 3:
        pytest.skip("needs 3 cores")
    pool = CORES[0] | CORES[1] | CORES[2]
    job = family("run_pool('spawn'); run_pool('fork', folder='second')", cpus=pool)
    assert sorted(child.threads for child in job.parent.children) == [1, 2]
    assert found(job.read(2)) == expected(job.parent)
    forks = found(job.finish())  # They have their parent's count.
    assert [each["team"] for each in forks] == [str(child.cpus) for child in job.parent.children]


@pytest.mark.fixed_pins
def test_a_team_that_shrinks_and_grows_is_pinned_again(family):
    job = family(
        """
        if not os.fork():
            library = load(FAMILY)
            size = library.team_size()
            for threads in [size, 2, size, 2, size]:
                library.team_resize(threads)
                team()
            compute_until(lambda: len(os.listdir("/proc/self/task")) == size)
            say(where())
            os._exit(0)
        os.wait()
        """,
        children=1,
    )
    (report,) = job.finish()
    assert sorted(report["team"].split()) == sorted(planned_masks(job.parent.children[0]).split())


def test_a_workers_own_mask_and_count_stand(family):
    cpu = max(HOST.allowed)
    job = family(
        f"""
        report = [sys.executable, "-c", "from family import *; say([os.getenv('OMPPLACE_CHILD'), team()])"]
        subprocess.run(["taskset", "-c", "{cpu}", *report])
        subprocess.run(["env", "OMP_NUM_THREADS=1", *report])
        """,
        children=1,
    )
    (own_number, own_masks), counted = job.finish()
    assert (own_number, set(own_masks.split())) == (None, {str(cpu)})
    assert counted == ["0", str(job.parent.children[0].cpus)]


def test_a_worker_has_no_thread_of_ours(family):
    job = family("""
        if not os.fork():
            time.sleep(0.2)
            say(len(os.listdir("/proc/self/task")))
            os._exit(0)
        os.wait()
    """)
    assert job.finish() == [1]


def test_a_worker_may_enter_a_user_namespace(family):
    code = "import ctypes; print(ctypes.CDLL(None).unshare(0x10000000))"
    if run(sys.executable, "-c", code).stdout != "0\n":
        pytest.skip("needs user namespaces")
    job = family(["xargs", "-P2", "-n1", sys.executable, "-c", code])
    assert job.process.communicate("a b") == ("0\n0\n", "")
