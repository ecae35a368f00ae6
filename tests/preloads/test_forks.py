"""A fork starts afresh, with its parent's count."""

import subprocess

import pytest
from support.running import BY_A_SHELL, OMPPLACE, PROGRAMS, need_cores, plain_placement

from ompplace import OMPProcessManager

pytestmark = pytest.mark.live
TEAM = OMPProcessManager().plan[0].threads
# Two forks, which ask for their counts once both are there, and end once both have asked.
POOL = """
def pool(work):
    (go, start), (asked, ask), (ended, end) = os.pipe(), os.pipe(), os.pipe()
    forks = [in_fork(lambda: (os.read(go, 1), work(), os.write(ask, b"."), os.read(ended, 1))) for _ in "ab"]
    os.write(start, b"..")
    os.read(asked, 1), os.read(asked, 1)
    os.write(end, b"..")
    for fork in forks:
        os.waitpid(fork, 0)
library = load("renamed")
"""


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


@pytest.mark.parametrize("through", [(), BY_A_SHELL], ids=["preloaded", "behind a shell"])
def test_a_fork_has_its_parents_settings(worker, through):
    code = """
        libraries = [load("gnu"), load("renamed")]
        def facts(library):
            return len(masks(library).split()), round(library.team_sum(), 9), library.team_swap_settings()
        def work():
            say(*map(facts, libraries))
        for library in libraries:
            library.team_swap_settings()
        work()
        for _ in range(3):
            os.waitpid(in_fork(work), 0)
    """
    assert worker(code, through=through) == [[[TEAM, 8.178368104, 373]] * 2] * 4


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "manager"])
@pytest.mark.parametrize("first", ["pass", "library.team_sum()"], ids=["before work", "after work"])
def test_each_of_a_pool_has_its_parents_count(worker, first, plain):
    count = plain_placement().threads if plain else TEAM
    report = "say(len(masks(library).split()))"
    code = POOL + f"{first}\npool(lambda: ({report}, in_thread(lambda: {report})))"
    assert worker(code, plain=plain) == worker(code, through=BY_A_SHELL, plain=plain) == [[count]] * 4


@pytest.mark.parametrize("way", ["preloaded", "behind a shell", "a wheel's copy"])
def test_a_fork_spins_as_its_parent_does(worker, on_real_libgomp, way):
    """libgomp spins only while its threads do not outnumber the CPUs. If told to, it then never sleeps."""
    code = """
        import ctypes, resource
        library = load(os.environ["LIBRARY"])
        @ctypes.CFUNCTYPE(None)
        def dawdle():
            sum(range(200_000))
        def sleeps():
            library.team_call(dawdle)
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            for _ in range(20):
                library.team_call(dawdle)
            say(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before < 10)
        library.team_sum()
        if in_fork(sleeps):  # The parent's team must not spin beside the fork's.
            os.execvp("sleep", ["sleep", "0"])
    """
    library = on_real_libgomp("scikit-learn")[0] if way == "a wheel's copy" else "renamed"
    env = {"OMP_WAIT_POLICY": "active", "LIBRARY": library}
    assert worker(code, through=() if way == "preloaded" else BY_A_SHELL, env=env) == [[True]]


def test_a_helpers_fork_starts_afresh_too(worker):
    helper = "import os, teams; work = teams.load('gnu').team_sum; work()\n"
    helper += "os.wait() if os.fork() else print([round(work(), 9)])"
    assert worker(f"subprocess.run([sys.executable, '-c', {helper!r}])", plain=True) == [[8.178368104]]


def test_a_count_that_the_program_sets_stands(worker):
    in_parent = f"library.team_resize({TEAM + 1})\npool(lambda: say(library.team_size()))"
    in_forks = f"pool(lambda: (library.team_resize({TEAM}), say(len(masks(library).split()))))"
    assert worker(POOL + in_parent) == [[TEAM + 1]] * 2
    assert worker(POOL + in_forks) == [[TEAM]] * 2
    assert (
        worker(
            POOL + "pool(lambda: say(library.team_size()))", through=["env", f"OMP_NUM_THREADS={TEAM + 1}"]
        )
        == [[TEAM + 1]] * 2
    )


def test_libomp_starts_again_in_a_fork_after_joblibs_import(native):
    code = """
import os, signal, teams
os.environ.setdefault("KMP_INIT_AT_FORK", "FALSE")  # as joblib and scikit-learn do
library = teams.load("llvm")
for _ in range(2):
    library.team_sum()
    if os.fork():
        os.wait()
        break
    signal.alarm(60)
else:
    print(round(library.team_sum(), 9))
"""
    command = [*OMPPLACE, "run", "--", native.python("llvm"), "-c", code]
    assert subprocess.check_output(command, cwd=PROGRAMS, text=True) == "8.178368104\n"
