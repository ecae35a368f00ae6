"""Trees of forks, threads, spawns, shells and execs, alone and under ompplace.

Both must give the same sums. Under ompplace none may hang, and no CPU may have two threads pinned to it.
"""

import os
import random
import re
import select
import shlex
import subprocess
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from support.running import BY_A_SHELL, IN_GUEST, PATIENCE, is_running, kill_tree, need_cores, ompplace

from ompplace import CpuSet, OMPProcessManager, _protocol

pytestmark = pytest.mark.live
SEEDS = int(os.environ.get("OMPPLACE_TEST_TREES", 2 if IN_GUEST else 12))
# Scripts for programs/tree.c.
SHAPES = {
    "one team": "0z",
    "a fork after work": "0f(0z)z",
    "forks before work": "f(0z)f(0z)f(0z)z",
    "a fork of a fork": "0f(0f(0z)z)z",
    "a team in each thread": "t(0z)t(0z)t(0z)z",
    "the owner ends": "t(0)wt(0z)0z",
    "programs side by side": "s(0z)s(0z)h(0z)z",
    "an exec after work": "0e(0z)",
    "a fork inside a region": "i(0z)0z",
    "a fork with its own mask": "0f(m0z)z",
    "a thread with its own mask": "t(m0z)0z",
    "a fork in a signal handler": "0g(0z)z",
    "a cancelled leader": "c(0)0z",
}
# Waiting threads sleep, or spin for a few milliseconds.
QUIET = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}
SPINNING = {"GOMP_SPINCOUNT": "100000", "KMP_BLOCKTIME": "5"}
GIVING_WAY = {"OMPPLACE_SPIN": "auto"}


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


@pytest.fixture(autouse=True)
def remove_libomps_litter():
    """It registers each process in a file, which only an orderly exit removes."""
    before = set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"))
    yield
    for path in set(Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*")) - before:
        if not is_running(int(path.name.split("_")[5])):
            path.unlink(missing_ok=True)


def random_script(rng, depth=0, ends=False):
    """Each thread keeps to one library, since one thread's teams in two runtimes do share the places."""
    library, steps = rng.choice("012"), ""
    if depth and not ends and rng.random() < 0.15:
        return f"m{library}z"
    for _ in range(rng.randint(1, 4)):
        kind = rng.choice("rrrffttshgc" if depth < 2 else "r")
        if kind == "r":
            steps += library
        elif kind == "c":
            steps += f"c({library})"
        elif kind != "h" and (ends or rng.random() < 0.3):
            steps += f"{kind}({random_script(rng, depth + 1, ends=True)})w"
        elif not ends:
            steps += f"{kind}({random_script(rng, depth + 1)})"
    return steps + ("" if ends else "z")


def threads_in_session(session):
    """The masks that each thread has chosen and has. A shell's job leaves the tree, not the session."""
    found = []
    for pid in [int(name) for name in os.listdir("/proc") if name.isdecimal()]:
        try:
            for task in Path(f"/proc/{pid}/task").iterdir() if os.getsid(pid) == session else ():
                names = {(folder / "comm").read_text() for folder in (task, task.parents[1])}
                # The watcher inherits the mask of the thread that starts it, but not its name.
                is_watcher = any(name.strip() in _protocol.WATCHER_NAMES for name in names)
                if not is_watcher and b"\nState:\tZ" not in (task / "status").read_bytes():
                    chosen = {int(name.split()[1]) for name in names if name.startswith("own ")}
                    found.append((chosen, CpuSet(os.sched_getaffinity(int(task.name)))))
        except (ProcessLookupError, FileNotFoundError):
            pass
    return found


@pytest.fixture
def grow():
    def grow(popen, command, script, env, judge=None):
        """Gives the sums, after letting `judge` see the whole tree at rest."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        root = popen(list(map(str, command)), env={**os.environ, **env}, start_new_session=True, **pipes)
        output = b""
        deadline = time.monotonic() + PATIENCE
        try:
            while output.count(b"done\n") < script.count("z"):
                left = max(0, deadline - time.monotonic())
                assert select.select([root.stdout], [], [], left)[0], f"{script} hangs: {output}"
                output += (more := os.read(root.stdout.fileno(), 4096))
                assert more, f"{script} ended early: {output}"
            if judge:
                judge(root.pid)
        finally:
            os.killpg(root.pid, 9)
            kill_tree(root)
        return sorted(float(line) for line in output.decode().splitlines() if line != "done")

    return grow


@pytest.fixture
def compare(native, grow, tmp_path):
    def compare(script, families, way, bind="threads", waiting=QUIET):
        has_libomp = not {"llvm", "intel"}.isdisjoint(families)
        if has_libomp:  # Its waits are cancellation points, also without ompplace.
            script = re.sub(r"c\((.)\)", r"t(\1)w", script)
        manager = OMPProcessManager(bind=bind)  # as `run` does it, without a Python's start for each tree
        placement = manager.plan[0]
        env = {f"TREE_LIBRARY_{at}": str(native.library(family)) for at, family in enumerate(families)}
        env |= waiting
        linked = "llvm" if set(families) == {"llvm"} else "gnu"
        # Only a program that shows its OpenMP gets a runtime preloaded, and is a worker from its start.
        program = native.program("tree", linked) if way == "preloaded" else native.plain_program("tree")
        command, whole = [program, script], script
        if way == "twice in a shell":
            line = shlex.join(map(str, command))
            command, whole = ["sh", "-c", f"exec 3<&0; {line} <&3 & {line}"], script * 2

        def judge(session):
            if "m" in script and has_libomp:
                return  # These runtimes give every thread the mask of the one that started them.
            threads = threads_in_session(session)
            last_cpus = [{max(placement.cpus)}, {max(placement.share)}]  # A fork has the siblings too.
            assert all(mask == chosen and mask in last_cpus for chosen, mask in threads if chosen), script
            others = [mask for chosen, mask in threads if not chosen]
            assert all(mask in (placement.cpus, placement.share) or len(mask) == 1 for mask in others), script
            counts = Counter(min(mask) for mask in others if len(mask) == 1)
            assert max(counts.values(), default=0) <= 1, f"{script}: {counts}"
            if script == "0z" and waiting is not GIVING_WAY:
                assert set(counts) == placement.cpus - {min(placement.cpus)}

        log = tmp_path / "decisions"
        log.write_text("")
        with_log = {**env, "OMPPLACE_DEBUG": str(log)}
        placed = grow(
            partial(manager.popen, 0), command, whole, with_log, judge if bind == "threads" else None
        )
        # Whatever comes later, a tree that begins with a team has pinned that.
        if bind == "threads" and script[0] in "012":
            assert "is pinned to CPU" in log.read_text(), script
        # Left alone, libgomp hangs in a fork after work. Teams of one do not, and give the same sums.
        has_forks = "f" in script or "g" in script
        alone = {**env, "OMP_NUM_THREADS": "1"} if has_forks and linked == "gnu" else env
        unplaced = grow(subprocess.Popen, command, whole, alone)
        assert placed == pytest.approx(unplaced, rel=1e-12), script
        assert len(placed) == sum(map(whole.count, "012"))

    return compare


@pytest.mark.parametrize("way", ["preloaded", "twice in a shell"])
@pytest.mark.parametrize("family", ["gnu", "renamed", "llvm"])
def test_shapes(compare, family, way):
    for script in SHAPES.values():
        compare(script, [family], way)


def test_shapes_under_intels_runtime(compare):
    for name in ("one team", "a fork after work", "a team in each thread", "a fork with its own mask"):
        compare(SHAPES[name], ["intel"], "twice in a shell")


@pytest.mark.parametrize("way", ["preloaded", "plain", "twice in a shell"])
@pytest.mark.parametrize("families", ["gnu renamed gnu", "llvm llvm llvm", "gnu renamed llvm"])
def test_random_trees(compare, families, way):
    for seed in range(SEEDS):
        script = random_script(random.Random(f"{families} {way} {seed}"))
        compare(script, families.split(), way, waiting=(GIVING_WAY, QUIET, SPINNING)[seed % 3])


@pytest.mark.parametrize("family", ["gnu", "renamed", "llvm"])
def test_strict_places_give_the_same_sums_and_never_hang(compare, family):
    for script in ("0f(0z)t(0z)s(0z)i(0z)z", *(random_script(random.Random(seed)) for seed in range(3))):
        compare(script, [family] * 3, "plain", "strict")


@pytest.mark.parametrize("way", [[], BY_A_SHELL], ids=["preloaded", "behind a shell"])
@pytest.mark.slow
def test_forks_beside_a_thread_that_loads_libraries(native, way):
    forks = 100 if IN_GUEST else 1000
    command = [native.program("fork_beside_loader"), forks, native.library("gnu"), native.library("renamed")]
    assert ompplace("run", "--", *way, *command, env=QUIET).stdout == f"{forks}\n"


def test_libomps_idle_threads_leave_the_places_to_libgomps_team(compare):
    compare("t(1)w0z", ["gnu", "llvm"], "plain")
