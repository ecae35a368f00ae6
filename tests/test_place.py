"""`place` changes the process that calls it, so each test runs in a new one."""

import json
import os
import sys
import textwrap

import pytest
from support.running import CORES, HOST, OMPPLACE, PROGRAMS, free_cores, need_cores, run

from ompplace import OMPProcessManager

PRELUDE = """
import os, subprocess, sys, threading, time, warnings
from family import load, memory_policy, say
from ompplace import Error, place

def masks():
    return sorted({tuple(sorted(os.sched_getaffinity(int(id)))) for id in os.listdir("/proc/self/task")})

def warned(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        place(**options)
    return " ".join(str(each.message) for each in caught)
"""


@pytest.fixture
def python():
    need_cores(2)

    def python(code, through=(), **variables):
        command = [*through, sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        done = run(*command, cwd=PROGRAMS, env={"OMP_WAIT_POLICY": "passive", **variables})
        return [json.loads(line) for line in done.stdout.splitlines()]

    return python


def policy_of(placement):
    return "default" if placement.memory == "none" else f"{placement.memory}:{placement.memory_nodes[0]}"


@pytest.mark.live
def test_every_thread_moves_and_it_can_be_called_again(python, native):
    code = f"""
        library = load({str(native.library("gnu"))!r})
        library.team_masks()
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        for rank, workers in [(1, 2), (0, 2), (None, None)]:
            placement = place(rank, workers)
            say([placement.rank, masks(), len(library.team_masks().split()), memory_policy()])
    """
    placements = [*reversed(OMPProcessManager(2).plan), *OMPProcessManager().plan]
    assert python(code) == [
        [each.rank, [list(each.cpus)], each.threads, policy_of(each)] for each in placements
    ]


@pytest.mark.slow
def test_the_counts_of_real_libraries(python):
    pytest.importorskip("torch"), pytest.importorskip("sklearn")
    code = """
        import sklearn.cluster, threadpoolctl, torch
        torch.ones(300, 300) @ torch.ones(300, 300)
        say(warned(rank=1, workers=2))
        say([*{torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}])
        say([masks(), os.getenv("OMP_NUM_THREADS")])
    """
    placement = OMPProcessManager(2).plan[1]
    assert python(code) == ["", [placement.threads], [[list(placement.cpus)], None]]


@pytest.mark.parametrize(
    ("call", "variables"),
    [
        ("place()", {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 64}),
        ("place(workers=2)", {"LOCAL_RANK": 1, "OMP_NUM_THREADS": 64}),
        ("place(1, 2)", {"LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 3, "OMP_NUM_THREADS": 64}),
    ],
)
def test_rank_and_size(python, call, variables):
    placement = OMPProcessManager(2).plan[1]
    said = python(f"{call}; say([masks(), os.environ['OMP_NUM_THREADS']])", **variables)
    assert said == [[[list(placement.cpus)], str(placement.threads)]]


@pytest.mark.live
def test_a_rank_that_the_first_rank_starts_gets_its_own_share(python):
    code = """
        place(0, 2)
        second = "from family import *; import ompplace; say([str(ompplace.place({}).cpus), memory_policy()])"
        subprocess.run([sys.executable, "-c", second.format("1, 2")], check=True)
        subprocess.run([sys.executable, "-c", second.format("")], check=True)
    """
    assert python(code) == [[str(each.cpus), policy_of(each)] for each in reversed(OMPProcessManager(2).plan)]


def test_a_pools_initializer_claims_cores(python, tmp_path):
    free_cores(2)
    code = f"""
        import functools, multiprocessing, family
        def task(_):
            family.meet({str(tmp_path)!r}, 2)
            return masks()
        with multiprocessing.get_context("fork").Pool(2, functools.partial(place, claim=1)) as pool:
            say(pool.map(task, range(2), 1))
    """
    (([first], [second]),) = python(code)
    assert len({core for core in CORES for cpu in first + second if cpu in core}) == 2 == len(first + second)


@pytest.mark.parametrize(
    "refused", [f"claim={len(CORES)}", "claim=9999", "claim=9999, wait=True", "claim=1, threads=999"]
)
def test_a_refused_claim_leaves_the_former_one(python, start, refused):
    free_cores(2)
    code = f"""
        from ompplace._process.locks import claims
        place(claim=1)
        before = claims()[os.getpid()]
        try:
            place({refused})
        except Error:
            say(claims()[os.getpid()] == before)
    """
    start(*OMPPLACE, "run", "--claim", 1, "--", "sh", "-c", "echo ready; exec sleep 600", ready=1)
    assert python(code) == [True]


def test_a_worker_of_run_keeps_its_share(python):
    said = python("say([place(1, 2).rank, masks()])", through=[*OMPPLACE, "run", "-n", 2, "--rank", 1, "--"])
    assert said == [[1, [list(OMPProcessManager(2).plan[1].cpus)]]]


def test_what_comes_too_late_is_said(python, native):
    code = f"""
        say(warned())
        say(warned(bind="threads", runtime="gnu", memory="bind"))
        load({str(native.library("llvm"))!r}).team_masks()
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        os.environ["OMP_PROC_BIND"] = "true"
        say(warned(rank=0, workers=2))
    """
    nothing, options, runtime = python(code)
    assert not nothing and all(
        word in options for word in ("bind='threads'", "runtime='gnu'", "memory='bind'")
    )
    assert all(words in runtime for words in ("OMP_PROC_BIND", "other threads", "has started already"))


def test_a_refusal_changes_nothing(python):
    code = """
        before = dict(os.environ)
        for options in [{"workers": 2}, {"rank": 2, "workers": 2}, {"children": 2}, {"threads": 9999}]:
            try:
                place(**options)
            except Error as error:
                say(str(error))
        say([masks(), os.environ == before])
    """
    *messages, after = python(code)
    assert after == [[sorted(os.sched_getaffinity(0))], True] and HOST.allowed == set(after[0][0])
    for words, message in zip(["rank=", "no rank 2", "ompplace run", "threads=9999"], messages, strict=True):
        assert words in message


def test_under_run_it_does_not_advise_starting_with_run():
    code = "import ompplace; ompplace.place(bind='threads'); ompplace.place(spin='never')"
    said = run(
        sys.executable, "-m", "ompplace", "run", "--bind=threads", "--", sys.executable, "-c", code
    ).stderr
    assert "move these options" in said and "ompplace run" not in said and "bind='threads' comes" not in said
