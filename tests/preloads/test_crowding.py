"""Crowded teams give way, and come back. These tests judge states; the `crowding` benchmark has the times."""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import pytest
from support.crowds import ASLEEP, READY, UNPINNED, State, Team, rival_on, threads_of
from support.running import (
    BY_A_SHELL,
    IN_GUEST,
    OMPPLACE,
    PATIENCE,
    PROGRAMS,
    need_cores,
    ompplace,
    plain_placement,
    wait_for,
)

from ompplace import OMPProcessManager, _protocol

pytestmark = pytest.mark.alone
live, slow = pytest.mark.live, pytest.mark.slow  # Only those that many CPUs could change are worth a guest.
PLACEMENT = plain_placement()
SEAT = max(PLACEMENT.team)


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


@pytest.fixture
def team(native, start):
    def team(*families, how="regions", options=(), through=(), libraries=(), **keywords):
        command = [
            *through,
            native.python(*families),
            "-W",
            "ignore",
            "waits.py",
            how,
            *(libraries or families),
        ]
        process = start(
            *OMPPLACE, "run", *options, "--", *command, stdin=subprocess.PIPE, cwd=PROGRAMS, **keywords
        )
        return Team(process)

    return team


@pytest.fixture
def rival(native):
    """As many as it takes to make sleeping pay: one for each doubling of the team. Gives the last."""

    @contextmanager
    def rival(**keywords):
        with ExitStack() as stack:
            cpus = list(PLACEMENT.team)[-(PLACEMENT.threads - 1).bit_length() :]
            yield [
                stack.enter_context(rival_on(cpu, native.plain_program("spinner"), **keywords))
                for cpu in cpus
            ][-1]

    return rival


def assert_gives_way_and_comes_back(team, rival, calm=READY, crowded=ASLEEP):
    team.becomes(calm)
    with rival():
        team.becomes(crowded)
    team.becomes(calm)


def usual(values):
    return Counter(values).most_common(1)[0][0]


@live
def test_a_team_gives_way_without_flapping_and_comes_back(team, rival):
    one = team("gnu")
    one.becomes(READY)
    size = len(threads_of(one.pid))
    with rival():
        one.becomes(ASLEEP)
        seen = one.looks(seconds=2)
        assert {state.place for state in seen} == {"floats"} and usual(seen) == ASLEEP
        assert (one.watcher(), len(threads_of(one.pid))) == (_protocol.WATCHER_CROWDED, size)
    one.becomes(READY)
    assert size == PLACEMENT.threads + 1


@slow
@pytest.mark.parametrize("family", ["gnu", "llvm"])
def test_a_lightly_crowded_team_is_only_unpinned(native, team, rival, family):
    """Sleeping would cost it more than the rival does."""
    one = team(family)
    one.becomes(READY)
    with rival_on(SEAT, native.plain_program("bursts")):
        one.becomes(UNPINNED)
        assert usual(one.looks(seconds=2)) == UNPINNED
        with rival():
            one.becomes(ASLEEP)
        one.becomes(UNPINNED)
        assert usual(one.looks(seconds=2)) == UNPINNED
    one.becomes(READY)


@live
@slow
def test_a_large_team_beside_one_command_is_only_unpinned(native, team):
    if PLACEMENT.threads < 8:
        pytest.skip("needs 8 CPUs")
    one = team("gnu")
    one.becomes(READY)
    with rival_on(SEAT, native.plain_program("spinner")):
        one.becomes(UNPINNED)
        assert usual(one.looks(seconds=3)) == UNPINNED


@slow
@pytest.mark.parametrize("through", [(), BY_A_SHELL], ids=["directly", "behind a shell"])
@pytest.mark.parametrize("family", ["renamed", "llvm", "intel"])
def test_every_runtime(team, rival, family, through):
    assert_gives_way_and_comes_back(team(family, through=through), rival)


@slow
def test_two_copies_that_keep_apart_give_way_to_each_other(team):
    team("gnu", "renamed", options=["--runtime", "none"]).becomes(ASLEEP)


@live
@slow
@pytest.mark.parametrize("family", ["gnu", "llvm", "intel"])
def test_inside_one_long_region(team, rival, family):
    assert_gives_way_and_comes_back(team(family, how="long-region"), rival)


@slow
@pytest.mark.parametrize("family", ["llvm", "intel"])
def test_around_inner_regions(team, rival, family):
    assert_gives_way_and_comes_back(team(family, how="inner-regions"), rival)


@slow
@pytest.mark.parametrize("source", ["oldest", "newest", "torch", "scikit-learn"])
def test_real_copies_of_libgomp(team, rival, on_real_libgomp, source):
    library, copy = on_real_libgomp(source)
    one = team("gnu", through=BY_A_SHELL, libraries=[library])
    mapped = {part.path for part in psutil.Process(one.pid).memory_maps()}
    assert {path for path in mapped if "/libgomp" in path} == {str(copy)}
    assert_gives_way_and_comes_back(one, rival)


@live
@slow
@pytest.mark.parametrize("family", ["gnu", "llvm"])
@pytest.mark.parametrize("how", ["fork", "helper"])
def test_forks_and_helpers(team, rival, how, family):
    """Their parent's team holds the places, so they float."""
    child = team(family, how=how, options=["--smt", "all"])
    assert child.pid != child.process.pid
    assert_gives_way_and_comes_back(child, rival, calm=UNPINNED)


@live
@slow
def test_two_jobs_give_way_to_each_other(team):
    first = team("gnu")
    first.becomes(READY)
    second = team("llvm")
    first.becomes(ASLEEP)
    second.becomes(ASLEEP)
    second.process.stdin.close()
    first.becomes(READY)


@slow
def test_another_team_of_the_same_process(team):
    one = team("llvm", how="second-team")
    one.becomes(READY)
    os.kill(one.pid, signal.SIGUSR1)
    wait_for(lambda: one.look().place == "floats")
    os.kill(one.pid, signal.SIGUSR1)
    one.becomes(READY)


@pytest.mark.guest
def test_another_users_process(team, rival):
    as_nobody = partial(
        rival,
        through=["setpriv", "--reuid=65534", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"],
    )
    assert_gives_way_and_comes_back(team("gnu"), as_nobody)


@slow
@pytest.mark.parametrize(
    ("family", "how", "options", "env"),
    [
        ("gnu", "regions", (), {"OMP_WAIT_POLICY": "active"}),
        ("gnu", "regions", (), {"GOMP_SPINCOUNT": "infinite"}),
        ("gnu", "sets-active", (), {}),
        ("llvm", "regions", (), {"OMP_WAIT_POLICY": "active"}),
        ("llvm", "regions", (), {"KMP_BLOCKTIME": 5000}),
        ("llvm", "regions", ("--spin", "never"), {"KMP_BLOCKTIME": 5000}),
        ("gnu", "regions", ("--spin", "never"), {"GOMP_SPINCOUNT": "infinite"}),
        ("gnu", "regions", ("--spin", "always"), {}),
        ("llvm", "regions", (), {"OMPPLACE_SPIN": "always"}),
    ],
    ids=str,
)
def test_a_choice_to_spin_stands(team, rival, family, how, options, env):
    one = team(family, how=how, options=options, env=env)
    one.becomes(READY)
    with rival():
        seen = one.looks()
    assert {state.place for state in seen} == {"pinned"} and usual(seen) == READY
    assert one.watcher() == (None if "always" in (*options, *env.values()) else _protocol.WATCHER_READY)


@slow
@pytest.mark.parametrize(
    ("family", "how", "options", "env"),
    [
        ("gnu", "regions", ("--spin", "never"), {}),
        ("gnu", "regions", ("--spin", "never"), {"KMP_BLOCKTIME": 0}),
        ("gnu", "regions", (), {"GOMP_SPINCOUNT": 0}),
        ("gnu", "sets-passive", (), {"OMP_WAIT_POLICY": "active"}),
        ("llvm", "regions", ("--spin", "never"), {}),
        ("llvm", "regions", (), {"KMP_LIBRARY": "throughput"}),
    ],
    ids=str,
)
def test_a_team_that_sleeps_by_choice_is_only_unpinned(team, rival, family, how, options, env):
    one = team(family, how=how, options=options, env=env)
    assert_gives_way_and_comes_back(one, rival, calm=State("sleeps", "pinned"))
    assert usual(one.looks(seconds=0.3)).waits == "sleeps"


@slow
@pytest.mark.parametrize(
    ("how", "env"), [("changes-its-mind", {}), ("regions", {"OMP_WAIT_POLICY": ""})], ids=str
)
def test_a_policy_that_is_not_in_force_changes_nothing(team, rival, how, env):
    assert_gives_way_and_comes_back(team("gnu", how=how, env=env), rival)


@slow
def test_a_blocktime_that_the_program_sets_stands(team, rival):
    one = team("llvm", how="own-blocktime")
    with rival():
        assert usual(one.looks()).waits == "spins"


@slow
def test_a_program_that_saves_its_blocktime_never_gets_ours(team, rival):
    assert_gives_way_and_comes_back(team("llvm", how="reads-blocktime"), rival)


@slow
def test_after_a_hard_pause_libomp_cannot_give_way(team):
    one = team("llvm", how="hard-pause", options=["--smt", 1])
    wait_for(lambda: one.watcher() == _protocol.WATCHER_CANNOT)


@live
@slow
def test_strict_places_stay(team, rival):
    one = team("gnu", options=["--bind", "strict", "--smt", "all"])
    assert_gives_way_and_comes_back(one, rival, crowded=State("sleeps", "pinned"))


@slow
@pytest.mark.parametrize("is_narrow", [True, False], ids=["narrow", "wide"])
def test_a_mask_that_someone_else_has_set_stays(team, rival, is_narrow):
    one = team("gnu")
    one.becomes(READY)
    member = sorted(map(int, os.listdir(f"/proc/{one.pid}/task")))[1]
    pin = wait_for(lambda: len(cpus := os.sched_getaffinity(member)) == 1 and cpus)
    mask = {min(set(PLACEMENT.team) - pin)} if is_narrow else set(PLACEMENT.cpus)
    os.sched_setaffinity(member, mask)
    with rival():
        wait_for(lambda: one.watcher() == _protocol.WATCHER_CROWDED)
        one.looks(seconds=0.3)
        assert os.sched_getaffinity(member) == mask
    if len(mask) > 1:  # On one CPU with its leader, it would stay crowded.
        wait_for(lambda: one.watcher() == _protocol.WATCHER_READY)
        assert os.sched_getaffinity(member) == mask


@slow
def test_a_team_that_starts_before_main_with_much_thread_local_data(build, start, rival):
    library = build("-shared", "-fPIC", "-fopenmp", sources=["early_team.c"], name="libearly.so")
    program = build("-Wl,--no-as-needed", library, "-fopenmp", sources=["hello.c"])
    process = start(*OMPPLACE, "run", "--", program, ready=1)
    with rival():
        wait_for(lambda: _protocol.WATCHER_CROWDED in dict(threads_of(process.pid)))


@slow
def test_no_word_is_written_without_proof(team, rival):
    one = team("gnu", how="twin-word", through=BY_A_SHELL)
    one.becomes(READY)
    with rival():
        assert {state.place for state in one.looks()} == {"pinned"}
    one.becomes(READY)
    assert "cannot give way" in ompplace("check", one.pid, status=None).stdout


@live
@slow
def test_check_shows_the_state_and_the_rival(team, rival):
    def checked():
        (process,) = json.loads(ompplace("check", "--json", one.pid, status=None).stdout)["processes"]
        return process["teams"], process["rivals"]

    def has_given_way_to(process):
        state, rivals = checked()
        return state == "given-way" and process in rivals

    def says(*phrases):
        text = " ".join(ompplace("check", one.pid, status=None).stdout.split())
        return all(phrase in text for phrase in phrases)

    one = team("gnu")
    with rival() as spinner:
        one.becomes(ASLEEP)
        # In an emulator, the start of check can stall the team, which then comes back for a moment.
        seconds = PATIENCE if IN_GUEST else 0
        wait_for(lambda: has_given_way_to({"pid": spinner.pid, "name": "spinner"}), seconds)
        wait_for(lambda: says("have given way to", f"process {spinner.pid} (spinner)"), seconds)
    one.becomes(READY)
    wait_for(lambda: checked() == ("ready", []))


@pytest.mark.guest
def test_a_quota_is_a_rival_only_while_it_throttles(team, cgroup):
    """A team that sleeps leaves its quota for the work."""
    limit = cgroup(quota=len(PLACEMENT.cpus))
    one = team("gnu", options=["--bind", "threads", "--threads", 2], preexec_fn=limit.join)
    one.becomes(READY)
    limit.set_quota(0.2)
    one.becomes(ASLEEP)
    limit.set_quota(len(PLACEMENT.cpus))
    one.becomes(READY)


@live
@slow
def test_a_polling_neighbour_on_a_reserved_core_is_no_rival(native, team):
    need_cores(3)
    reserved = OMPProcessManager(reserve=1).plan.reserved
    one = team("gnu", options=["--reserve", 1])
    with rival_on(min(reserved), native.plain_program("spinner")):
        one.becomes(READY)
        assert usual(one.looks(seconds=3)) == READY
