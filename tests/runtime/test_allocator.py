"""`--allocator`, with the real libraries where they are installed."""

import json
import shutil
import subprocess
import sys

import pytest
from support.native import CC
from support.running import PROGRAMS, ompplace, run, show

from ompplace import OMPProcessManager, PreloadError
from ompplace._protocol import ALLOCATORS

# The file whose malloc the program calls.
WHOSE_MALLOC = """
import ctypes
address = ctypes.cast(ctypes.CDLL(None).malloc, ctypes.c_void_p).value
for line in open("/proc/self/maps"):
    low, high = (int(each, 16) for each in line.split()[0].split("-"))
    if low <= address < high:
        print(line.split()[-1])
"""
PROBE = (sys.executable, "-c", WHOSE_MALLOC)


def installed(name):
    done = ompplace("show", "--json", "--allocator", name, status=None)
    if "there is no" in done.stderr:
        pytest.skip(f"needs {name}")
    return json.loads(done.stdout)["allocator"]


@pytest.mark.parametrize("name", ALLOCATORS)
def test_the_worker_allocates_with_it(name):
    installed(name)
    assert name in ompplace("run", "--allocator", name, "--", *PROBE).stdout


def test_env_show_the_manager_and_a_path_agree(tmp_path):
    path = installed("jemalloc")
    assert "jemalloc" not in ompplace("run", "--", *PROBE).stdout and show()["allocator"] is None
    assert path in ompplace("show", "--allocator", " JEmalloc").stdout
    assert "jemalloc" in ompplace("run", "--bind", "none", "--allocator", path, "--", *PROBE).stdout
    exports = ompplace("env", "--allocator", "jemalloc").stdout
    assert "jemalloc" in run("sh", "-c", exports + '\nexec "$@"', "sh", *PROBE).stdout
    with OMPProcessManager(allocator="jemalloc") as manager:
        assert b"jemalloc" in manager.popen(0, PROBE, stdout=subprocess.PIPE).communicate()[0]
    (tmp_path / "my libs").mkdir()
    spaced = shutil.copy(path, tmp_path / "my libs")
    assert "jemalloc" in ompplace("run", "--allocator", spaced, "--", *PROBE).stdout


def test_the_environment_comes_before_the_system(tmp_path):
    (tmp_path / "lib").mkdir()
    own = shutil.copy(installed("jemalloc"), tmp_path / "lib/libjemalloc.so.2")
    assert show("--allocator", "jemalloc", env={"CONDA_PREFIX": tmp_path})["allocator"] == str(own)


def test_no_second_allocator_is_added(tmp_path, native):
    path, _ = installed("jemalloc"), installed("tcmalloc")
    users = {"LD_PRELOAD": path}
    preloads = ompplace("run", "--allocator", "jemalloc", "--", "printenv", "LD_PRELOAD", env=users).stdout
    assert preloads.count("jemalloc") == 1
    assert (
        f"already names {path}"
        in ompplace("run", "--allocator", "tcmalloc", "--", "true", env=users, status=2).stderr
    )
    run(*CC, "-o", tmp_path / "linked", PROGRAMS / "hello.c", "-Wl,--no-as-needed", path)
    done = ompplace("run", "--allocator", "tcmalloc", "--", tmp_path / "linked", status=2)
    assert "is linked to libjemalloc" in done.stderr and not done.stdout


def test_a_nested_launch_replaces_the_outer_ones():
    installed("jemalloc"), installed("tcmalloc")
    inner = [
        sys.executable,
        "-m",
        "ompplace",
        "run",
        "--allocator",
        "tcmalloc",
        "--",
        "printenv",
        "LD_PRELOAD",
    ]
    preloads = ompplace("run", "--allocator", "jemalloc", "--", *inner).stdout
    assert "tcmalloc" in preloads and "jemalloc" not in preloads


def test_a_missing_one_is_refused_with_its_package(monkeypatch):
    monkeypatch.setattr(ALLOCATORS["tcmalloc"], "sonames", ("libtcmalloc_not_installed.so.4",))
    with pytest.raises(PreloadError, match="install Debian's libtcmalloc-minimal4"):
        OMPProcessManager(allocator="tcmalloc").env(0)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("tcmaloc", "use tcmalloc, jemalloc"),
        ("/no/libjemalloc.so", "no such file"),
        (__file__, "no shared library"),
    ],
    ids=["misspelt", "missing", "text"],
)
def test_a_wrong_value_starts_nothing(value, words):
    done = ompplace("run", "--allocator", value, "--", "echo", "started", status=2)
    assert words in done.stderr and not done.stdout
