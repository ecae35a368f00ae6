"""Jobs that know nothing of each other share one host: a core has one pinned thread."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
from support.crowds import rival_on, threads_of
from support.running import (
    CORES,
    HOST,
    IN_GUEST,
    OMPPLACE,
    PROGRAMS,
    ROOT,
    need_cores,
    ompplace,
    run,
    wait_for,
)

from ompplace import CpuSet
from ompplace._process import locks

pytestmark = [pytest.mark.live, pytest.mark.alone]
SIZE = len(CORES) // 2
SMALL = {"option": ["--threads", SIZE, "--"], "variable": ["--", "env", f"OMP_NUM_THREADS={SIZE}"]}


@pytest.fixture
def job(native, start):
    def job(*words, how="idle", family="gnu", **keywords):
        need_cores(4)
        return start(*OMPPLACE, "run", *words, native.program(family=family), how, ready=1, **keywords)

    return job


def pins_of(process):
    """The whole cores of its pinned threads."""
    last = psutil.Process(process.pid).children(recursive=True)[-1:] or [process]
    cpus = CpuSet().union(*(mask for _, mask in threads_of(last[0].pid) if len(mask) == 1))
    return CpuSet().union(*(core for core in CORES if core & cpus))


def wait_idly_for(condition):
    """A small team takes only idle cores, and a test that looks all the time keeps one busy."""
    return wait_for(condition, pause=1 if IN_GUEST else 0.1)


def count(cpus):
    return sum(bool(core & cpus) for core in CORES)


def are_apart_and_pinned(*processes, size=SIZE):
    pins = list(map(pins_of, processes))
    return all(count(each) == size - 1 for each in pins) and count(CpuSet().union(*pins)) == sum(
        map(count, pins)
    )


@pytest.mark.parametrize(("how", "family"), [("option", "gnu"), ("variable", "gnu"), ("variable", "llvm")])
@pytest.mark.fixed_pins
def test_small_teams_take_cores_of_their_own_on_one_node_and_a_third_waits(job, how, family):
    first, second, third = (job(*SMALL[how], family=family) for _ in range(3))
    assert are_apart_and_pinned(first, second)
    assert sum(bool(node.cpus & pins_of(first)) for node in HOST.nodes) <= max(1, len(HOST.nodes) // 2)
    assert len(CORES) % 2 or not pins_of(third)


def test_a_team_that_found_too_few_cores_tries_again(job):
    first, second = job("--smt", 1, "--"), job("--threads", 2, "--", how="regions")
    assert not pins_of(second)
    first.kill()
    wait_idly_for(lambda: are_apart_and_pinned(second, size=2))


@pytest.mark.fixed_pins
def test_a_claim_and_a_small_team_keep_apart_in_either_order(job):
    first, claimant = job("--threads", 2, "--"), job("--claim", len(CORES) - 2, "--")
    (claimed,) = locks.claims().values()
    assert pins_of(first) and claimed.isdisjoint(pins_of(first)) and pins_of(claimant) <= claimed
    first.kill()
    first.wait()
    later = job("--threads", 2, "--")
    assert pins_of(later) and claimed.isdisjoint(pins_of(later))


def test_a_claim_takes_pinned_cores_if_it_must_and_their_team_floats(job):
    full = job("--smt", 1, "--")
    wait_for(lambda: pins_of(full))
    size, claimant = len(threads_of(full.pid)), job("--claim", 2, "--")
    wait_for(lambda: not pins_of(full) and pins_of(claimant))
    assert len(threads_of(full.pid)) == size


def test_containers_that_cannot_see_each_others_locks_do_not_stay_piled(job):
    teams = [job("--threads", 2, "--", how="regions", env={"OMPPLACE_LOCK_SPACE": space}) for space in (1, 2)]
    wait_idly_for(lambda: are_apart_and_pinned(*teams, size=2))


@pytest.mark.parametrize("cpu_of", [max, min], ids=["a sibling", "its CPU"])
def test_a_small_team_leaves_a_core_that_a_stranger_takes(job, native, cpu_of):
    team = job("--threads", 2, "--", how="regions")
    before = wait_for(lambda: pins_of(team))
    with rival_on(cpu_of(before), native.plain_program("spinner")):
        wait_idly_for(lambda: pins_of(team) - before)


def test_what_a_worker_starts_has_its_whole_share():
    code = """
import os, subprocess, sys
show = "import os; print(sorted(os.sched_getaffinity(0)), flush=True)"
subprocess.run([sys.executable, "-c", show])
os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "-c", show], os.environ), 0)
os.waitpid(os.fork() or (exec(show), os._exit(0)), 0)
exec(show)
"""
    done = ompplace("run", "--smt", 1, "--", sys.executable, "-c", code)
    *children, worker = map(json.loads, done.stdout.splitlines())
    need_cores(2)
    assert children == [list(HOST.allowed)] * 3 and worker == [min(core) for core in CORES]


@pytest.mark.guest
def test_two_users_start_kill_and_claim_at_random(native):
    """OMPPLACE_TEST_STEPS=300 makes a longer run, and `-s` shows its figures."""
    for needed in (ROOT, native.root, Path(sys.prefix), Path(sys.base_prefix)):
        for folder in (needed, *needed.parents):
            folder.chmod(folder.stat().st_mode | 0o005)
    programs = [native.plain_program("spinner"), native.program(), native.program(family="llvm")]
    steps = os.environ.get("OMPPLACE_TEST_STEPS", 12)
    result = json.loads(run(sys.executable, PROGRAMS / "sharers.py", steps, *programs, cwd="/").stdout)
    print(result)
    assert result["counts"]["pins seen"] and not result["left"]
