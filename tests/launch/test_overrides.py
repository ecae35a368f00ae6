"""What `run` says and does about the user's own OpenMP variables."""

import shutil
import sys
from pathlib import Path

import pytest
from support.running import OMPPLACE, json_lines, need_cores, ompplace, planned_masks, run

from ompplace import OMPProcessManager

(PLACEMENT,) = OMPProcessManager().plan


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def warning(*options, **variables):
    return ompplace("run", *options, "--", "true", env=variables).stderr


@pytest.mark.parametrize(
    ("variables", "way"),
    [
        ({"OMP_NUM_THREADS": 9999, "MKL_NUM_THREADS": 9999}, "--threads keep"),
        ({"OMP_PLACES": "cores"}, "--bind none"),
        ({"OMP_NUM_THREADS": 9999, "KMP_AFFINITY": "compact"}, "--threads keep --bind none"),
    ],
)
def test_one_line_names_what_is_replaced_and_the_way_to_keep_it(variables, way):
    line = warning("-n", 2, **variables)
    assert line.count("\n") == 1 and line.endswith(f"add {way}\n")
    assert all(f"{name}={value}" in line for name, value in variables.items())
    assert "to keep that" not in warning("-n", 2, *way.split(), **variables)


def test_silent_when_nothing_of_the_users_changes():
    assert not warning(OMP_NUM_THREADS=9999, OMP_PROC_BIND="false", OMP_THREAD_LIMIT=1)
    assert not warning("-n", 2, OMP_NUM_THREADS=1, OMP_DYNAMIC="FALSE", MKL_NUM_THREADS="")
    assert not warning("--", *OMPPLACE, "run", "--threads", 1)


@pytest.mark.slow
def test_torchruns_own_default_is_not_the_users():
    torchrun = shutil.which("torchrun", path=Path(sys.executable).parent)
    if not torchrun:
        pytest.skip("needs torchrun")
    # Each rank plans for the whole machine, where there is room for more than one thread.
    code = "import ompplace; print(ompplace.OMPProcessManager(1).env(0)['OMP_NUM_THREADS'])"
    command = [torchrun, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", sys.executable]
    assert run(*command, "-c", code).stdout.split() == [str(PLACEMENT.threads)] * 2
    assert run(*command, "-c", code, env={"OMP_NUM_THREADS": 1}).stdout.split() == ["1", "1"]


@pytest.mark.parametrize(
    "limit",
    ["OMP_THREAD_LIMIT_ALL=1", "OMP_DYNAMIC_ALL=true", "OMP_MAX_ACTIVE_LEVELS=0", "OMP_THREAD_LIMIT=1"],
)
@pytest.mark.fixed_pins
def test_a_limit_stays_unless_threads_are_asked_for(native, limit):
    name, value = limit.split("=")
    env, forced = {name: value}, ["--threads", PLACEMENT.threads]
    assert ompplace("run", "--", "printenv", name, env=env).stdout.split() == [value]
    assert ompplace("run", "-n", 2, "--", "printenv", name, env=env).stdout.split() == [value] * 2
    # Only libgomp from GCC 13 on reads the first two, and the system's may be older.
    assert ompplace("run", *forced, "--", "printenv", name, env=env, status=1).stdout == ""
    done = ompplace("run", *forced, "--", native.program(), env=env)
    assert json_lines(done.stdout)[0]["teams"] == [planned_masks(PLACEMENT)]


def test_the_users_places_for_several_unbound_workers():
    assert "all 2 processes on the same places" in warning("-n", 2, "--bind", "none", OMP_PLACES="cores")
    assert not warning("--bind", "none", OMP_PLACES="cores") and not warning("-n", 2, "--bind", "none")
