"""A fork starts afresh, and forks share their parent's team."""

import subprocess

import pytest
from support.running import BY_A_SHELL, OMPPLACE, PROGRAMS, need_cores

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
def test_a_lone_fork_has_the_whole_team_and_its_parents_settings(worker, through):
    code = """
        libraries = [load("gnu"), load("renamed")]
        def facts(library):
            return len(masks(library).split()), round(library.team_sum(), 9), library.team_swap_settings()
        def work():
            say(*map(facts, libraries))
        for library in libraries:
            library.team_swap_settings()
        work()
        for _ in range(3):  # Those that have ended do not count, even before they are collected.
            os.waitid(os.P_PID, in_fork(work), os.WEXITED | os.WNOWAIT)
    """
    assert worker(code, through=through) == [[[TEAM, 8.178368104, 373]] * 2] * 4


@pytest.mark.parametrize("first", ["pass", "library.team_sum()"], ids=["before work", "after work"])
def test_a_pool_shares_the_team(worker, first):
    code = POOL + f"{first}\npool(lambda: say(len(masks(library).split())))\nsay(library.team_size())"
    assert worker(code) == [[TEAM // 2], [TEAM // 2], [TEAM]]


def test_without_a_preload_each_fork_takes_its_share_at_birth(worker):
    code = POOL + "pool(lambda: say(library.team_size()))"
    assert sorted(worker(code, through=BY_A_SHELL)) == [[TEAM // 2], [TEAM]]


def test_a_forks_new_threads_have_its_share(worker):
    assert worker(POOL + "pool(lambda: in_thread(lambda: say(library.team_size())))") == [[TEAM // 2]] * 2


def test_a_count_that_was_read_stands_when_siblings_come_and_go(worker):
    code = """
        library = load("gnu")
        def ask_twice(asked, changed):
            first = library.team_size()
            os.write(asked[1], b".")
            os.read(changed[0], 1)
            say(first, library.team_size(), len(masks(library).split()))
        pipes = [(os.pipe(), os.pipe()) for _ in "ab"]
        forks = []
        for asked, changed in pipes:
            forks.append(in_fork(lambda: ask_twice(asked, changed)))
            os.read(asked[0], 1)
        for fork, (_, changed) in zip(forks, pipes):
            os.write(changed[1], b".")
            os.waitpid(fork, 0)
    """
    assert worker(code) == [[TEAM] * 3, [TEAM // 2] * 3]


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


def test_a_fork_that_execs_takes_no_share(worker):
    code = """
        library = load("gnu")
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: None)
        os.waitpid(in_fork(lambda: say(library.team_size())), 0)
    """
    assert worker(code) == [[TEAM]]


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
