"""How known programs' commands are read, and the plans that follow."""

import os
import shlex
import sys

import pytest
from support.machines import TWO_SOCKETS
from support.running import ompplace, show

from ompplace import OMPProcessManager, PlacementWarning
from ompplace._programs.known import known_program
from ompplace._programs.reading import read_command
from ompplace._runtime.program import identify

UNREADABLE = None
COUNTS = {
    "gunicorn -w 4 app:app": 4,
    "gunicorn app:app -w4": 4,
    "gunicorn -Dw=4 app:app": 4,
    "gunicorn --workers=4 --worker-connections 9 --worker-class gthread app": 4,
    "gunicorn -w 2 -n -w8 -w 3 app": 3,
    "gunicorn -bweb:80 app": 1,
    "WEB_CONCURRENCY=3 gunicorn app": 3,
    "WEB_CONCURRENCY=3 GUNICORN_CMD_ARGS='--bind :80 --workers 5' gunicorn app": 5,
    "GUNICORN_CMD_ARGS=-w5 gunicorn -w 2 app": 2,
    "WEB_CONCURRENCY=3 gunicorn -c settings.py app": UNREADABLE,
    "gunicorn -c settings.py -w 2 app": UNREADABLE,
    "gunicorn --conf=settings.py -w 2 app": UNREADABLE,
    "gunicorn -w 2 --dirty-workers 2 --dirty-app work:App app": UNREADABLE,
    "GUNICORN_CMD_ARGS=--dirty-w=2 gunicorn -w 2 app": UNREADABLE,
    "gunicorn --chdir src --reload -w 2 app": 2,
    "gunicorn -w many app": UNREADABLE,
    "uvicorn app --workers 4": 4,
    "uvicorn app": 0,
    "uvicorn app --workers 1": 0,
    "uvicorn app --reload": UNREADABLE,
    "WEB_CONCURRENCY=3 uvicorn app --reload": UNREADABLE,
    "UVICORN_RELOAD=1 uvicorn app --workers 3": UNREADABLE,
    "uvicorn app --env-file .env": UNREADABLE,
    "WEB_CONCURRENCY=3 uvicorn app": 3,
    "torchrun --standalone --nproc-per-node 4 train.py": 4,
    "torchrun --nnodes 1 --no_python --nproc_per_node=4 train --nproc-per-node 9": 4,
    "torchrun --nproc 4 -m train": 4,
    "torchrun -m train --nproc-per-node 9": 1,
    "PET_NPROC_PER_NODE=3 torchrun train.py": 3,
    "torchrun --nproc-per-node gpu train.py": UNREADABLE,
    "xargs -P 4 -n 1 job": 4,
    "xargs -0rP4 job -P 9": 4,
    "xargs -n 1 -I {} --arg-file list --max-procs=4 job": 4,
    "xargs -IP -P 4 job": 4,
    "xargs -iP job": 0,
    "xargs grep -P 4": 0,
    "xargs -P1 job": 0,
    "xargs -P 0 job": UNREADABLE,
    "make -j16": 0,
    "MAKEFLAGS=-j4 make": 0,
    "xargs -P99999999": 65536,
    "pytest -n 4 tests": 4,
    "pytest tests -vn4 -k n5": 4,
    "PYTEST_ADDOPTS='--numprocesses 3' pytest": 3,
    "pytest -n 0": UNREADABLE,
    "pytest -n 2 --maxprocesses 1": UNREADABLE,
    "PYTEST_ADDOPTS=--maxprocesses=1 pytest -n 2": UNREADABLE,
    "pytest -n 2 --co": UNREADABLE,
    "pytest -n 2 --cov --color=yes": 2,
    "pytest -kname": 0,
    "pytest -n auto": UNREADABLE,
    "dask worker address --nworkers 4": 4,
    "dask worker address": 1,
    "dask worker address --no-nanny": UNREADABLE,
    "dask worker address --nworkers -1": UNREADABLE,
}


@pytest.mark.parametrize("line", COUNTS)
def test_the_number_of_workers(line):
    words, environ = shlex.split(line), {}
    while "=" in words[0]:
        environ.update([words.pop(0).split("=", 1)])
    assert read_command(known_program(tuple(words)), words[1:], environ).workers == COUNTS[line]


@pytest.mark.parametrize(("folder", "workers"), [(".", None), ("src", "2")])
def test_gunicorn_reads_the_file_in_the_folder_that_it_starts_in(tmp_path, monkeypatch, folder, workers):
    (tmp_path / "src").mkdir()
    (tmp_path / folder / "gunicorn.conf.py").touch()
    monkeypatch.chdir(tmp_path)
    shown = show("--", sys.executable, "-m", "gunicorn", "--chdir", "src", "-w", 2, "app")
    assert shown["plan"]["workers"][0]["env"].get("OMPPLACE_CHILDREN") == workers


@pytest.fixture
def programs(tmp_path):
    """Scripts with known names, on the PATH."""
    (tmp_path / "bin").mkdir()
    for name, interpreter in {"gunicorn": sys.executable, "uvicorn": "/bin/sh", "uv": "/bin/sh"}.items():
        (tmp_path / "bin" / name).write_text(f"#!{interpreter}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("line", "name", "is_indirect"),
    [
        ("gunicorn -w 2", "gunicorn", False),
        ("timeout 9 env A=1 gunicorn -w 2", "gunicorn", False),
        ("PYTHON -u -m torch.distributed.run -w 2", "torchrun", False),
        ("uvicorn -w 2", "uvicorn", True),  # as a pyenv shim is
        ("uv run gunicorn -w 2", "gunicorn", True),
        ("uv run python -m pytest -w 2", "pytest", True),
    ],
)
def test_recognition(programs, line, name, is_indirect):
    program = identify(line.replace("PYTHON", sys.executable).split(), programs)
    assert (known_program(program.words).name, program.is_indirect) == (name, is_indirect)
    assert program.words[1:] == ("-w", "2")


@pytest.mark.parametrize("words", [(), ("dask", "scheduler"), ("gmx", "grompp", "mdrun"), ("cmake", "-j4")])
def test_others_are_not_known(words):
    assert known_program(words) is None


@pytest.fixture
def plan(tree):
    root = tree("cores 8 x 2 apart\nsockets 2\nnodes 2")

    def plan(options, module, env=None):
        shown = show(
            "--sysroot", root, *options.split(), "--", sys.executable, "-m", *module.split(), env=env
        )
        shown["plan"]["workers"][0]["env"].pop("OMPPLACE_LAUNCH")
        return shown["plan"]["workers"][0], " ".join(shown["plan"]["warnings"])

    return plan


def shapes(parent):
    return [(child["cpus"], child["threads"], child["bind"]) for child in parent.get("children", ())]


def test_a_known_program_is_planned_as_with_children(plan):
    parent, warnings = plan("", "gunicorn -w 2")
    assert (parent, warnings) == plan("--children 2", "unknown") and not warnings
    assert shapes(parent) == [("0-3", 4, "threads"), ("4-7", 4, "threads")]
    assert (parent["cpus"], parent["env"]["OMP_NUM_THREADS"]) == ("0-15", "4") and "OMP_PLACES" not in parent[
        "env"
    ]
    assert len(shapes(plan("--children 4", "gunicorn -w 2")[0])) == 4


@pytest.mark.parametrize("option", ["--children 0", "--inherit"])
def test_it_can_be_the_worker_all_the_same(plan, option):
    assert plan(option, "gunicorn -w 2") == plan(option, "unknown")


@pytest.mark.parametrize(("options", "count", "threads"), [("", 17, "1"), ("--threads 5", 4, "5")])
def test_a_count_that_is_read_refuses_no_launch(plan, options, count, threads):
    parent, warnings = plan(options, f"gunicorn -w {count}")
    assert (shapes(parent), parent["cpus"], parent["env"]["OMP_NUM_THREADS"]) == ([], "0-15", threads)
    assert "so they float" in warnings


def test_an_unreadable_count_leaves_torchrun_its_own(plan):
    worker, warnings = plan("", "torch.distributed.run --nproc-per-node gpu train.py")
    assert not warnings
    assert worker["cpus"] == "0-15" and {"OMP_NUM_THREADS", "OMP_PLACES"}.isdisjoint(worker["env"])


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ("--nthreads 1", ("0-3", 4, "threads")),
        ("--nthreads 2", ("0-3,8-11", 2, "worker")),
        ("", ("0-3,8-11", 1, "worker")),
    ],
)
def test_dasks_tasks_share_their_workers_cores(plan, flags, first):
    assert shapes(plan("", f"dask worker address --nworkers 2 {flags}")[0])[0] == first


def test_keep_sets_no_count_and_leaves_the_users(plan):
    worker, _ = plan("--threads keep", "unknown", env={"OMP_NUM_THREADS": 3, "OMP_DYNAMIC": "true"})
    assert (worker["cpus"], worker["bind"], worker["unset"]) == ("0-15", "worker", [])
    assert [name for name in worker["env"] if "_THREADS" in name] == []


def test_show_names_the_row_and_draws_the_workers(tree, programs):
    text = ompplace("show", "--sysroot", tree(TWO_SOCKETS), "-n", 2, "gunicorn", "-w2", env=programs).stdout
    assert "gunicorn, which starts 2 children" in text and "\n1.1 (3) " in text
    done = ompplace("show", "gunicorn", "-c", "settings.py", env=programs)
    assert "gunicorn, undivided" in done.stdout and not done.stderr


def test_the_manager_knows_them_too():
    with OMPProcessManager() as manager:
        assert manager.env(0, [sys.executable, "-m", "gunicorn"])["OMPPLACE_CHILDREN"] == "1"
        with pytest.warns(PlacementWarning, match="so they float"):
            manager.env(0, ["xargs", "-P9999"])
