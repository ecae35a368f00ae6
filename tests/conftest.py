import itertools
import os
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.cgroups import Cgroup
from support.machines import write_machine
from support.native import CC, Native
from support.running import IN_GUEST, PROGRAMS, kill_tree

from ompplace import Topology
from ompplace._launch.activation import deactivation

pytest_plugins = ["support.scheduling"]
pytest.register_assert_rewrite("support.promises")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These need the venv that .ci/vllm makes.
collect_ignore = [] if os.environ.get("OMPPLACE_TEST_VLLM") else ["engines/test_served.py"]


# The tests may be started in an activated shell.
for name, value in deactivation(os.environ).items():
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})


def forget_tuning():
    """The tests set what they need. The caller's tuning, or joblib's on import, would change results."""
    for name in list(os.environ):
        tuning = name.startswith(("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "SLURM_", "VLLM_", "LOCAL_"))
        if tuning or name.endswith("_VISIBLE_DEVICES") or name in ("LD_PRELOAD", "NO_COLOR", "FORCE_COLOR"):
            del os.environ[name]


forget_tuning()

# With it `print` writes each word and the newline apart, so the lines of workers that share a pipe would mix.
os.environ.pop("PYTHONUNBUFFERED", None)

# Under `&` or nohup these are ignored, which ompplace would rightly pass on to the workers that tests signal.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)


def pytest_runtest_setup(item):
    forget_tuning()
    # Pins are host-wide, and another test or job must not make this one's team float.
    os.environ["OMPPLACE_LOCK_SPACE"] = str(os.getpid())
    os.environ.pop("OMPPLACE_SPIN", None)
    if item.get_closest_marker("fixed_pins"):
        os.environ["OMPPLACE_SPIN"] = "always"
    if item.get_closest_marker("guest") and not IN_GUEST:
        pytest.skip("changes cgroups or CPUs, so it runs only in a throwaway guest")


@pytest.fixture
def tree(tmp_path):
    """Writes a made-up machine, and gives its folder."""
    numbers = itertools.count()
    return lambda description: write_machine(tmp_path / f"machine{next(numbers)}", description)


@pytest.fixture
def machine(tree):
    return lambda description: Topology.read(tree(description))


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    if not shutil.which(CC[0]):
        pytest.skip(f"needs {CC[0]} with OpenMP")
    # xdist's workers would race to build in one folder.
    shared = None if "PYTEST_XDIST_WORKER" in os.environ else os.environ.get("OMPPLACE_TEST_BUILD")
    return Native(shared or tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="session")
def reference():
    """Third-party captures and mask cases, whose licences keep them out of this repository."""
    folder = os.environ.get("OMPPLACE_TEST_DATA")
    if not folder:
        pytest.skip("OMPPLACE_TEST_DATA does not name a folder of third-party captures")
    return Path(folder)


@pytest.fixture
def start():
    """Starts a program with piped output, and ends it and its descendants after the test."""
    started = []

    def start(*words, env=None, ready=0, **keywords):
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        keywords = {"stdout": subprocess.PIPE, "text": True, **keywords}
        started.append(subprocess.Popen([str(word) for word in words], env=environment, **keywords))
        for _ in range(ready):
            assert started[-1].stdout.readline() == "ready\n"
        return started[-1]

    yield start
    for process in started:
        kill_tree(process)


@pytest.fixture
def cgroup():
    assert IN_GUEST, "mark the test with `guest`"
    return Cgroup


@pytest.fixture
def build(tmp_path):
    def build(*flags, compiler=CC, sources=("team_main.c", "team.c"), name="program"):
        words = [*compiler, "-o", tmp_path / name, *(PROGRAMS / each for each in sources), *flags]
        if not shutil.which(compiler[0]) or subprocess.run(words, capture_output=True).returncode:
            pytest.skip(f"needs {compiler[0]} {' '.join(map(str, flags))}")
        return tmp_path / name

    return build


@pytest.fixture
def on_real_libgomp(build, tmp_path):
    """Builds team.c on a copy of libgomp that others have shipped, and gives the library and the copy."""
    site = Path(sysconfig.get_path("platlib"))
    folders = {
        "oldest": os.environ.get("OMPPLACE_TEST_OLD_LIBGOMP"),
        "newest": os.environ.get("OMPPLACE_TEST_RUNTIMES"),
        "torch": site / "torch/lib",
        "scikit-learn": site / "scikit_learn.libs",
    }

    def on_real_libgomp(source):
        copy = max(Path(folders[source] or tmp_path).glob("libgomp*.so.1*"), default=None)
        if not copy:
            pytest.skip(f"needs the libgomp that is called {source!r} in {__file__}")
        for name in {copy.name, "libgomp.so.1"}:  # One of them is its soname.
            (tmp_path / name).symlink_to(copy)
        # The oldest has no entry point for today's `schedule(runtime)`.
        flags = ["-shared", "-fPIC", "-fopenmp", "-Dschedule(kind)=", copy, f"-Wl,-rpath,{tmp_path}"]
        return build(*flags, sources=["team.c", "old_regions.c"], name="libteam.so"), copy.resolve()

    return on_real_libgomp
