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
        ({"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1}, "add --threads 1\n"),
        ({"OMP_PLACES": "cores"}, "add --bind none\n"),
        ({"OMP_NUM_THREADS": 1, "KMP_AFFINITY": "compact"}, "add --threads 1 --bind none\n"),
        ({"OMP_NUM_THREADS": 9999}, "put `env OMP_NUM_THREADS=...` in front"),
        ({"OMP_THREAD_LIMIT": 1}, "put `env OMP_THREAD_LIMIT=...` in front"),
    ],
)
def test_one_line_names_what_is_replaced_and_the_way_to_keep_it(variables, way):
    line = warning(**variables)
    assert line.count("\n") == 1 and way in line
    assert all(f"{name}={value}" in line for name, value in variables.items())
    if way.startswith("add"):
        assert not warning(*way.split()[1:], **variables)


def test_silent_when_nothing_of_the_users_changes():
    assert not warning(OMP_NUM_THREADS=PLACEMENT.threads, OMP_PROC_BIND="false", OMP_MAX_ACTIVE_LEVELS=2)
    assert not warning(OMP_DYNAMIC="FALSE", OMP_NUM_THREADS="")
    assert not warning("--", *OMPPLACE, "run", "--threads", 1)


def test_torchruns_own_default_is_not_the_users(tmp_path):
    torchrun = shutil.which("torchrun", path=Path(sys.executable).parent)
    if not torchrun:
        pytest.skip("needs torchrun")
    # Two threads a rank are what replaces the 1, and every machine has room for one rank of two.
    rank = [*OMPPLACE, "run", "--rank", 0, "--", "true"]
    script = ["sh", "-c", 'LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 RANK=0 WORLD_SIZE=1 exec "$@"', "sh", *rank]
    command = [torchrun, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", *script]
    assert "ompplace" not in run(*command).stderr
    assert "replaces your OMP_NUM_THREADS=1" in run(*command, env={"OMP_NUM_THREADS": 1}).stderr


@pytest.mark.parametrize(
    "limit", ["OMP_THREAD_LIMIT_ALL=1", "OMP_DYNAMIC_ALL=true", "OMP_MAX_ACTIVE_LEVELS=0"]
)
def test_inherited_limits_do_not_cut_the_team(native, limit):
    name, value = limit.split("=")
    done = ompplace("run", "--", native.program(), env={name: value})
    assert json_lines(done.stdout)[0]["teams"] == [planned_masks(PLACEMENT)]
    # Only libgomp from GCC 13 on reads the first two, and the system's may be older.
    assert ompplace("run", "--", "printenv", name, env={name: value}, status=1).stdout == ""


def test_the_users_places_for_several_unbound_workers():
    assert "all 2 workers on the same places" in warning("-n", 2, "--bind", "none", OMP_PLACES="cores")
    assert not warning("--bind", "none", OMP_PLACES="cores") and not warning("-n", 2, "--bind", "none")
