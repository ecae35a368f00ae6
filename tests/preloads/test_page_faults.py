"""A numeric job keeps the memory that it needs at each step, within a bound."""

import random
import shutil
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.running import OMPPLACE, run, with_field

RUN = [*OMPPLACE, "run", "--"]
# Blocks of 4,000 KB, six at a time, for 40 steps. Those of an odd size are freed from the top down.
MEDIUM, DOWNWARDS, LARGE = "steps 4000 6 40", "steps 4001 6 40", "steps 70002 2 5"
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class Use(NamedTuple):
    faults: int
    resident: int
    peak: int


@pytest.fixture
def use(native):
    def use(prefix, *script, program=None, **keywords):
        # Only one process of a group keeps memory, and other tests run beside this one.
        words = [*prefix, program or native.program("temporaries"), *script]
        return Use(*map(int, run(*words, start_new_session=True, **keywords).stdout.split()))

    return use


def assert_within_bound(ours, alone):
    bound = max(64_000_000 // 1024, alone.peak // 10)
    assert ours.peak <= alone.peak + bound and ours.resident <= alone.resident + bound


@pytest.mark.parametrize("steps", [MEDIUM, DOWNWARDS])
@pytest.mark.slow
def test_temporaries_are_not_faulted_in_again(use, steps):
    ours, alone = (use(prefix, steps, steps) for prefix in (RUN, []))
    assert ours.faults < alone.faults / 20
    assert_within_bound(ours, alone)


@pytest.mark.slow
def test_of_too_many_temporaries_some_are_kept(use):
    ours, alone = (use(prefix, *["steps 4000 25 20"] * 2) for prefix in (RUN, []))
    assert ours.faults < 0.8 * alone.faults
    assert_within_bound(ours, alone)


def test_full_blocks_that_recur_get_huge_pages(use):
    if not HUGE_PAGES.exists() or "[madvise]" not in HUGE_PAGES.read_text():
        pytest.skip("needs huge pages on request")
    ours, alone = (use(prefix, LARGE, LARGE) for prefix in (RUN, []))
    assert ours.faults < alone.faults / 2 and ours.peak < alone.peak + 5000


@pytest.mark.slow
def test_numpy_gains_without_openmp():
    code = """
import numpy, resource
rows = numpy.ones(500_000)
for _ in range(2):
    before = resource.getrusage(0).ru_minflt
    sums = [sum([rows + k for k in range(6)])[0] for _ in range(30)]
print(sums[-1], resource.getrusage(0).ru_minflt - before)
"""
    ours, alone = (
        run(*p, sys.executable, "-c", code, start_new_session=True).stdout.split() for p in (RUN, [])
    )
    assert ours[0] == alone[0] and int(ours[1]) < int(alone[1]) / 5


@pytest.mark.slow
def test_r_keeps_memory_though_its_library_is_bound_lazily():
    if not shutil.which("Rscript"):
        pytest.skip("needs R")
    code = "x <- runif(5e5); for (i in 1:300) y <- sum((x + 1) * (x - 1))"
    done = run(*OMPPLACE, "run", "--report", "--", "Rscript", "-e", code, start_new_session=True)
    assert "kept freed memory" in done.stderr


SCRIPTS = {
    "sparse blocks": ["sparse-steps 70000 6 8"],
    "sparse blocks beside full ones": [LARGE, "hold-sparse 100000 8", LARGE],
    "a sparse block of the same size at each step": ["steps 70000 2 1", "hold-sparse 70000 1"] * 12,
    "sparse buffers of the temporaries' size": ["steps 70002 4 5", "hold-sparse 70002 4", "map 300000"],
    "a smaller sparse block at each step": ["steps 4000 8 1", "hold-sparse 4000 1"] * 100,
    "a smaller phase after a larger": ["steps 8000 40 3", "steps 500 8 50"],
    "another kind of memory after the temporaries": ["steps 4000 40 10", "map 300000"],
    "data that is freed below the temporaries": ["steps 4000 1 1", "hold 2000 150", MEDIUM, "release"],
    "small data that is freed below them": ["steps 4000 1 1", "hold 8 30000", MEDIUM, "release"],
    "threads that take turns": [MEDIUM, *["thread 4000 8 4"] * 16],
    "a pool of 16 forks": [MEDIUM, *["fork 4000 8 6"] * 16],
    "a pool whose parent keeps nothing": ["fork 4000 8 6"] * 16,
}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_memory_stays_within_the_bound(use, script):
    assert_within_bound(use(RUN, *script), use([], *script))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_phases_stay_within_the_bound(use, seed):
    rng = random.Random(seed)

    def phase():
        verb = rng.choice(
            ["steps", "steps", "steps", "sparse-steps", "hold", "hold-sparse", "release", "thread"]
        )
        size = int(2 ** rng.uniform(6, 16.5))
        return f"{verb} {size} {rng.randint(1, max(2, min(500, 120_000 // size)))} {rng.randint(1, 8)}"

    script = [phase() for _ in range(12)]
    assert_within_bound(use(RUN, *script), use([], *script))


CHOICES = {
    "a variable": ([*RUN, "env", "MALLOC_ARENA_MAX=4"], []),
    "a tunable": ([*RUN, "env", "GLIBC_TUNABLES=glibc.malloc.arena_max=4"], []),
    "mallopt at the start": (RUN, ["mallopt"]),
    "mallopt later": (RUN, [MEDIUM, "mallopt"]),
    "the option": ([*OMPPLACE, "run", "--allocator", "system", "--"], []),
}


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "first"), CHOICES.values(), ids=CHOICES)
def test_a_choice_of_the_users_stands(use, prefix, first):
    assert use(prefix, *first, MEDIUM, MEDIUM).faults > 0.9 * 40 * 5000


def test_a_program_without_numeric_work_is_left_alone(use, native):
    assert use(RUN, MEDIUM, MEDIUM, program=native.plain_program("temporaries")).faults > 0.9 * 40 * 5000


@pytest.mark.parametrize("flags", [["-no-pie", "-fno-pic"], ["-fno-plt", "-Wl,-z,now"]], ids=" ".join)
def test_however_the_program_is_linked(use, build, tmp_path, flags):
    (tmp_path / "addresses.c").write_text(
        "#include <stdlib.h>\nvoid *address(void) { return (void *)realloc; }"
    )
    sources = ["temporaries.c", "team.c", tmp_path / "addresses.c"]
    assert use(RUN, MEDIUM, MEDIUM, program=build("-fopenmp", *flags, sources=sources)).faults < 10_000


def test_a_programs_own_allocator_is_left_alone(use, build, tmp_path):
    (tmp_path / "own.c").write_text("""
        static char heap[1 << 28], *next = heap;
        void *malloc(unsigned long size) { return (next += (size + 15) & -16) - ((size + 15) & -16); }
        void free(void *block) {}""")
    program = build("-fopenmp", sources=["temporaries.c", "team.c", tmp_path / "own.c"])
    assert use(RUN, "steps 4000 6 4", program=program).resident > 24 * 4000


@pytest.mark.slow
def test_valgrind_finds_nothing_of_ours(native):
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind")
    run(*RUN, "valgrind", "-q", "--error-exitcode=9", native.program("temporaries"), "steps 4000 6 4")


@pytest.mark.guest
def test_a_job_that_just_fits_its_memory_limit_still_fits(use, cgroup, native):
    script = ["steps 4000 12 8", "map 150000"]
    group = cgroup(memory=(use([], *script).peak << 10) + (20 << 20))
    assert_within_bound(*(use(prefix, *script, preexec_fn=group.join) for prefix in (RUN, [])))
    # With what it may keep where there is no limit, it would not fit.
    careless = [*RUN, *with_field("spare_memory", 60), native.program("temporaries"), *script]
    run(*careless, preexec_fn=group.join, start_new_session=True, status=-signal.SIGKILL)
