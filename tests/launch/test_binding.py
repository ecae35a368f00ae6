"""Every thread's mask, as the kernel reports it, in every runtime, import order and way of starting."""

import json
import shlex
import sys

import pytest
from support.running import (
    CORES,
    HOST,
    IN_GUEST,
    OMPPLACE,
    PROGRAMS,
    json_lines,
    need_cores,
    ompplace,
    planned_masks,
    run,
)

from ompplace import CpuSet, OMPProcessManager, parse_mask

pytestmark = pytest.mark.live
TEAMS = PROGRAMS / "teams.py"
FIRST = min(HOST.allowed)
HOSTILE = {
    "KMP_AFFINITY": f"granularity=fine,proclist=[{FIRST}],explicit",
    "GOMP_CPU_AFFINITY": FIRST,
    "OMP_PROC_BIND": "false",
}


def assert_placed(output, teams, *args, **options):
    reports = {report["rank"]: report for report in json_lines(output)}
    plan = OMPProcessManager(*args, **options).plan
    assert {rank: report["teams"] for rank, report in reports.items()} == {
        placement.rank: [planned_masks(placement)] * teams for placement in plan
    }
    assert all(count == 1000 for report in reports.values() for count in report.get("counts", ()))


@pytest.fixture
def wrapped(tmp_path):
    def wrapped(way, *command):
        script = tmp_path / "start.sh"
        script.write_text(f"#!/bin/sh\n{shlex.join(map(str, command))}\nexit $?\n")
        script.chmod(0o755)
        return {"direct": command, "env": ("env", "A=1", *command), "script": (script,)}[way]

    return wrapped


def test_strict_places_collapse_the_second_copy(native):
    need_cores(2)
    cpus = [min(core) for core in CORES]
    strict = {"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in cpus), "OMP_NUM_THREADS": len(cpus)}
    done = run(native.python("gnu", "renamed"), TEAMS, "gnu", "renamed", env=strict)
    first, second = (team.split() for team in json.loads(done.stdout)["teams"])
    assert first == [str(cpu) for cpu in cpus]
    assert second == [str(cpus[0])] * len(cpus)


@pytest.mark.parametrize("way", ["direct", "env", "script"])
@pytest.mark.parametrize("order", [("gnu", "renamed"), ("renamed", "gnu")], ids="-".join)
@pytest.mark.fixed_pins
def test_two_copies(native, wrapped, way, order):
    command = wrapped(way, native.python("gnu", "renamed"), TEAMS, *order)
    assert_placed(ompplace("run", "--", *command, env=HOSTILE).stdout, 2, smt="all")


@pytest.mark.parametrize("bind", ["threads", "strict", "worker"])
@pytest.mark.parametrize("family", ["gnu", "llvm", "intel"])
def test_matrix(native, wrapped, family, bind):
    python = native.python(*dict.fromkeys([family, "gnu", "renamed"]))
    orders = [(family, "renamed"), ("renamed", family)]
    cases = [(way, order) for way in ("direct", "env") for order in orders]
    for way, order in cases[1:3] if IN_GUEST else cases:
        command = wrapped(way, python, TEAMS, *order)
        done = ompplace("run", "--runtime", family, "--bind", bind, "--", *command, env=HOSTILE)
        assert_placed(done.stdout, 2, bind=bind)


@pytest.mark.parametrize("bind", ["threads", "strict"])
@pytest.mark.parametrize("family", ["gnu", "llvm", "intel"])
@pytest.mark.fixed_pins
def test_native_program(native, wrapped, family, bind):
    for way in ("direct", "script"):
        done = ompplace(
            "run", "--bind", bind, "--", *wrapped(way, native.program(family=family)), env=HOSTILE
        )
        assert_placed(done.stdout, 1, bind=bind)


@pytest.mark.parametrize("family", ["llvm", "intel"])
@pytest.mark.fixed_pins
def test_libgomp_beside_another_runtime_by_default(native, family):
    python = native.python(family, "gnu", "renamed")
    for order in ((family, "renamed"), ("renamed", family)):
        assert_placed(ompplace("run", "--", python, TEAMS, *order).stdout, 2, smt="all")


def test_two_workers(native):
    need_cores(2)
    done = ompplace(
        "run", "-n", 2, "--", native.python("gnu", "renamed"), TEAMS, "renamed", "gnu", env=HOSTILE
    )
    assert_placed(done.stdout, 2, 2)


def test_team_of_more_than_16(native):
    if len(HOST.allowed) <= 16:
        pytest.skip("needs more than 16 CPUs")
    done = ompplace("run", "--smt", "all", "--", native.python("gnu", "renamed"), TEAMS, "renamed", "gnu")
    assert_placed(done.stdout, 2, smt="all")


@pytest.mark.fixed_pins
def test_variables_from_env_bind_alike(native):
    program = native.program()
    line = f'eval "$({shlex.join(OMPPLACE)} env -- {program})"; exec taskset -c "$OMPPLACE_CPUS" {program}'
    assert_placed(run("sh", "-c", line, env=HOSTILE).stdout, 1)


@pytest.mark.parametrize("bind", ["threads", "strict"])
@pytest.mark.fixed_pins
def test_ompplace_in_a_worker_divides_its_cpus(native, bind):
    need_cores(2)
    workers = 2 if len(CORES) >= 4 else 1
    outer = OMPProcessManager(workers, rank=workers - 1).plan[0]
    inner = [*OMPPLACE, "run", "-n", 2, "--", native.program()]
    done = ompplace("run", "-n", workers, "--rank", outer.rank, "--bind", bind, "--", *inner)
    assert_placed(done.stdout, 1, 2, cpus=outer.cpus)


PINNED_PARENT = """
import ctypes, os, ompplace
ctypes.CDLL("libgomp.so.1")
topology = ompplace.Topology.read()
print(len(os.sched_getaffinity(0)), topology.allowed, len(topology.warnings))
"""


@pytest.mark.fixed_pins
def test_parent_pinned_by_libgomp_gets_its_set_back():
    need_cores(2)
    done = run(sys.executable, "-c", PINNED_PARENT, env={"OMP_PROC_BIND": "true"})
    assert done.stdout.split() == ["1", str(HOST.allowed), "0"]
    done = run(sys.executable, "-c", PINNED_PARENT, env={"OMP_PLACES": f"{{{FIRST}}}"})
    assert done.stdout.split() == ["1", str(FIRST), "1"]


@pytest.mark.fixed_pins
def test_a_taskset_is_never_widened():
    done = run("taskset", "-c", FIRST, sys.executable, "-c", PINNED_PARENT, env={"OMP_PROC_BIND": "true"})
    assert parse_mask(done.stdout.split()[1]) == CpuSet([FIRST])


class TestHome:
    REGIONS = "plain dynamic monotonic_dynamic guided monotonic_guided runtime monotonic_runtime"
    REGIONS += " nonmonotonic_runtime sections old_style nested"

    @pytest.fixture(autouse=True)
    def two_cores(self, native):
        need_cores(2)
        self.counter = native.move_counter()

    def moves(self, program, *options, env=None):
        env = {"LD_PRELOAD": self.counter, **(env or {})}
        # On just two cores, since a smaller team would make its home wherever its leader is.
        return json.loads(
            ompplace("run", "--cpus", CORES[0] | CORES[1], *options, "--", program, env=env).stdout
        )

    def test_acts_only_for_the_pinned_teams_outermost_regions(self, native):
        expected = dict.fromkeys(self.REGIONS.split(), 2) | {"alone": 0, "own_mask": 0}
        assert self.moves(native.program("regions")) == expected | {"forked": 2, "other_thread": 0}

    def test_off_switches(self, native):
        program = native.program("regions")
        assert set(self.moves(program, "--no-home").values()) == {0}
        assert set(self.moves(program, env={"OMPPLACE_HOME": 0}).values()) == {0}

    def test_with_a_preloaded_runtime_and_with_copies_that_keep_apart(self, native):
        program = native.program("regions")
        assert (
            self.moves(program, "--runtime", "gnu")
            == self.moves(program, "--runtime", "none")
            == self.moves(program)
        )

    def test_under_libomp(self, native):
        moves = self.moves(native.program("regions", "llvm"))
        assert (moves["plain"], moves["dynamic"], moves["alone"], moves["own_mask"]) == (2, 2, 0, 0)

    def test_harmless_if_the_runtime_is_taken_out_of_the_preload(self, native):
        environment = OMPProcessManager().env(0, [native.program()])
        environment["LD_PRELOAD"] = environment["LD_PRELOAD"].rpartition(":")[0]
        assert environment["LD_PRELOAD"].endswith("ompplace-worker.so")
        assert run("echo", "fine", env=environment).stdout == "fine\n"
        done = run(native.python("gnu", "renamed"), TEAMS, "renamed", "gnu", env=environment)
        assert json.loads(done.stdout)["counts"] == [1000, 1000]
