import os
import sys

import pytest
from support.running import HOST, need_cores, ompplace, run

OFF = {"OMPPLACE_DISABLE": 1}
STATE = ["sh", "-c", "env | sort; grep -e _allowed_list -e ^PPid /proc/$$/status"]
FIRST = min(HOST.allowed)


@pytest.mark.live
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--threads", 1, "--cpus", FIRST, "--memory", "bind"],
        ["--claim", 60000, "--wait"],
        ["--children", 2, "--check"],
        ["--cpus", 60000, "--runtime", "/missing.so", "--near", "gpu"],
    ],
)
def test_a_lone_command_is_as_it_is_alone_whatever_the_options(options):
    done = ompplace("run", *options, "--", *STATE, env=OFF)
    assert (done.stdout, done.stderr) == (run(*STATE, env=OFF).stdout, "")


@pytest.mark.parametrize(
    ("options", "variables", "lines"),
    [
        (["-n", 3], {}, ["0 0/3", "1 1/3", "2 2/3"]),
        (["-n", 2, "--rank", 1], {}, ["1 1/2"]),
        (["-n", 2, "--tag"], {}, ["[0] 0 0/2", "[1] 1 1/2"]),
        (["--map", "|".join(map(str, [*HOST.allowed][:2]))], {}, ["0 0/2", "1 1/2"]),
        ([], {"LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4}, ["2 2/4"]),
    ],
)
def test_every_worker_still_starts_with_its_rank_and_no_place(options, variables, lines):
    need_cores(2)
    script = 'echo {rank} $OMPPLACE_RANK/$OMPPLACE_WORKERS$LD_PRELOAD$OMP_NUM_THREADS "on $(nproc)"'
    done = ompplace("run", *options, "--substitute", "--", "sh", "-c", script, env=OFF | variables)
    assert sorted(done.stdout.splitlines()) == [f"{line} on {len(os.sched_getaffinity(0))}" for line in lines]


@pytest.mark.parametrize(
    ("value", "is_off"),
    [("1", True), (" TRUE\r", True), ("'1'", True), ("y", True), ("0", False), ("False", False), ("", False)],
)
def test_values_as_people_write_them(value, is_off):
    code = "import os; print('OMPPLACE_CPUS' not in os.environ)"
    done = ompplace("run", "--", sys.executable, "-c", code, env={"OMPPLACE_DISABLE": value})
    assert done.stdout == f"{is_off}\n"


def test_the_other_verbs_say_so():
    assert "OMPPLACE_DISABLE is set" in ompplace("show", env=OFF).stderr
    assert "OMPPLACE_DISABLE is set" in ompplace("tune", "--", "true", env=OFF, status=2).stderr
