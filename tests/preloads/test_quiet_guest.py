"""What is lawful without the preloaded libraries is lawful with them."""

import os
import shutil
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest
from support.running import (
    BY_A_SHELL,
    OMPPLACE,
    floating_masks,
    json_lines,
    need_cores,
    ompplace,
    plain_placement,
    planned_masks,
    run,
)

from ompplace import OMPProcessManager

(PLACEMENT,), PLAIN = OMPProcessManager().plan, plain_placement()
PINNED, FLOATING = planned_masks(PLAIN), floating_masks(PLAIN.cpus, PLAIN.threads)
WAYS = [("run", "--"), ("run", "--children", 2, "--")]
LAWFUL = """
    fork_in_handler pause_before_fork under_a_cancel raw_fork small_stacks mask_after_vfork main_thread_ends
    seccomp lone_thread setenv_while_placements_free_up threads_in_a_nested_team
    team_ends descriptors_beside_a_team pipe_closes_beside_a_team blocked_signal_beside_a_team fewer_rights
"""
WITH_STATE = """
    fork_in_orphaned_loop fork_in_orphaned_sections fork_in_teams fork_in_a_team_of_one
    nest_lock_across_fork dlerror_lasts longest_command sandbox_then_exec
"""


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def assert_as_alone(*command, env=None):
    alone = run(*command, env=env)
    for way in WAYS:
        done = ompplace(*way, *command, env={**(env or {}), "OMPPLACE_SPIN": ""})
        assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr), way
    return alone


@pytest.mark.live
@pytest.mark.parametrize("case", LAWFUL.split())
def test_unusual_but_lawful(native, case):
    # The program's own late binding would need more of a small stack than anything else.
    assert_as_alone(native.program("lawful"), case, env={"LD_BIND_NOW": 1})


@pytest.mark.parametrize("case", WITH_STATE.split())
def test_the_programs_state_stays(native, case):
    assert assert_as_alone(native.program("lawful"), case, env={"LD_BIND_NOW": 1}).stdout == "0\n"


@pytest.mark.parametrize("place", ["program", "library"])
def test_a_programs_own_functions_are_not_called(build, tmp_path, place):
    flags = ["-std=c11", "-fopenmp"]
    if place == "library":
        library = build(*flags, "-shared", "-fPIC", "-DAS_LIBRARY", sources=["own_names.c"], name="libown.so")
        (tmp_path / "main.c").write_text("int work(void); int main(void) { return work(); }")
        program = build(library, sources=[tmp_path / "main.c"])
    else:
        program = build(*flags, sources=["own_names.c"])
    assert "somebody" not in assert_as_alone(program).stdout


def test_a_program_with_its_own_sanitizer_defaults(build, tmp_path):
    (tmp_path / "own.c").write_text('const char *__asan_default_options(void) { return "detect_leaks=0"; }')
    for linking in ("-pie", "-no-pie"):
        program = build("-fsanitize=address", linking, sources=["hello.c", tmp_path / "own.c"])
        assert assert_as_alone(*BY_A_SHELL, program).stdout == "hello\n"


@pytest.mark.live
@pytest.mark.parametrize("verdict", ["kill", "refuse"])
@pytest.mark.slow
def test_a_host_that_forbids_placing(native, verdict):
    hardened, job = [native.plain_program("hardened"), verdict], [native.program("lawful"), "dlerror_lasts"]
    for options, copies, warnings in [
        ([], 1, 0),
        (["--spin", "always"], 1, 0),
        (["--bind", "none"], 1, 0),
        (["-n", 2], 2, 1),
        (["--children", 2], 1, 1),
        (["--claim", 1], 1, 1),
        (["--bind", "strict"], 1, 1),
    ]:
        done = run(*hardened, *OMPPLACE, "run", *options, "--", *job)
        assert done.stdout == "0\n" * copies, options
        assert done.stderr.count("ompplace: ") == done.stderr.count("sched_setaffinity") == warnings, options
    assert "ompplace-worker" in run(*hardened, *OMPPLACE, "run", "--", "printenv", "LD_PRELOAD").stdout
    assert run(*hardened, *OMPPLACE, "run", "--memory", "bind", "--", *job).stdout == "0\n"
    for options in ([], ["--smt", 1], ["--children", 2]):
        behind = ompplace("run", *options, "--", *hardened, *job)
        assert (behind.stdout, behind.stderr) == ("0\n", ""), options
    code = "import os, ompplace as o; o.place(); print(o.OMPProcessManager().run(os.getpid) > 0)"
    assert run(*hardened, sys.executable, "-c", code).stdout == "True\n"


@pytest.mark.parametrize("sanitizer", ["leak", "address"])
def test_a_leak_checker_finds_nothing_of_ours(build, sanitizer):
    program = build(f"-fsanitize={sanitizer}", sources=["hello.c"])
    assert assert_as_alone(*BY_A_SHELL, program).stdout == "hello\n"


def test_valgrind_finds_nothing_of_ours(build):
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind")
    checks = ["--leak-check=full", "--errors-for-leak-kinds=all", "--error-exitcode=9"]
    assert assert_as_alone("valgrind", "-q", *checks, build(sources=["hello.c"])).stdout == "hello\n"


def test_thread_sanitizer_keeps_archer(build):
    program = build("-fopenmp", "-fsanitize=thread", compiler=["clang-14"], sources=["barrier.c"])
    # LLVM 14's sanitizer cannot start where the kernel scatters mappings widely.
    command = ["setarch", "-R", program]
    env = {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1"}
    assert assert_as_alone(*command, env=env).stdout == "7\n"
    assert run("setarch", "-R", *OMPPLACE, "run", "--", program, env=env).stdout == "7\n"


@pytest.mark.live
@pytest.mark.parametrize("way", ["preloaded", "linked"])
@pytest.mark.fixed_pins
def test_a_profiler_sees_every_region_and_the_team_is_pinned(native, build, way):
    profiler = build("-shared", "-fPIC", "-ldl", sources=["profiler.c"], name="libprofiler.so")
    if way == "linked":
        program, env = build(profiler, "-fopenmp"), {}
    else:
        program, env = native.program(), {"LD_PRELOAD": profiler}
    done = ompplace("run", "--", program, env=env)
    assert done.stderr == run(program, env=env).stderr != ""
    assert json_lines(done.stdout)[0]["teams"] == [PINNED]


@pytest.mark.live
def test_a_fork_starts_afresh_behind_a_profiler(worker, build):
    profiler = build("-shared", "-fPIC", "-ldl", sources=["profiler.c"], name="libprofiler.so")
    code = "work = lambda: say(masks(load('gnu')))\nwork()\nos.waitpid(in_fork(work), 0)\nos._exit(0)"
    assert worker(code, env={"LD_PRELOAD": profiler}) == [
        [planned_masks(PLACEMENT)],
        [floating_masks(PLACEMENT.share, PLACEMENT.threads)],
    ]


@pytest.mark.parametrize(("forgets", "numbers"), [("devices", ["0", "1"]), ("all", ["None"] * 2)])
def test_a_lock_holds_or_the_workers_float(native, forgets, numbers):
    env = {"LD_PRELOAD": native.forgetful_mmap(), "FORGETS": forgets}
    code = """
import os
ended, end = os.pipe()
for _ in range(2):
    born, bear = os.pipe()
    if not os.fork():
        print(os.environ.get("OMPPLACE_CHILD"), flush=True)
        os.close(end), os.write(bear, b"."), os.read(ended, 1), os._exit(0)
    os.read(born, 1)
"""
    done = ompplace("run", "--children", 2, "--", sys.executable, "-c", code, env=env)
    assert done.stdout.split() == numbers


@pytest.mark.fixed_pins
def test_a_program_with_another_loader_sees_the_same_locks(build, tmp_path):
    """As one from Nix has, or any that starts after an upgrade of glibc."""
    (loader,) = {each.path for each in psutil.Process().memory_maps() if "/ld-" in each.path}
    program = build("-fopenmp", f"-Wl,--dynamic-linker={shutil.copy(loader, tmp_path)}")
    assert json_lines(ompplace("run", "--", program).stdout)[0]["teams"] == [PINNED]
    with subprocess.Popen(
        [*OMPPLACE, "run", "--claim", "1", "--", "sh", "-c", "echo; cat"], stdin=PIPE, stdout=PIPE
    ) as holder:
        holder.stdout.readline()
        assert json_lines(ompplace("run", "--", program).stdout)[0]["teams"] == [FLOATING]


@pytest.mark.guest
@pytest.mark.fixed_pins
def test_locks_hold_in_a_container_on_linux_7_4(native):
    """The guest's root is an overlay, as a container's is."""
    env = {"LD_PRELOAD": native.forgetful_mmap(), "FORGETS": "devices"}
    script = 'touch /dev/shm/hosts /etc/hosts && mount --bind /dev/shm/hosts /etc/hosts && exec "$@"'
    done = run(
        "unshare", "--mount", "sh", "-c", script, "sh", *OMPPLACE, "run", "--", native.program(), env=env
    )
    assert json_lines(done.stdout)[0]["teams"] == [PINNED]


def test_no_message_where_the_library_cannot_be_seen(native, tmp_path):
    """The sandbox hides the package's folder, and only then starts the program."""
    folder = os.path.dirname(sys.modules["ompplace"].__file__)
    script = 'mount -t tmpfs none "$0" && exec "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, native.program()]
    if run(*command, status=None).returncode:
        pytest.skip("needs user namespaces")
    done = ompplace("run", "--", *command)
    assert (json_lines(done.stdout)[0]["teams"], done.stderr) == ([FLOATING], "")
    code = f"import os; os.system('mount -t tmpfs none {folder}'); os.system('echo quiet')"
    done = ompplace("run", "--", *command[:3], sys.executable, "-c", code)
    assert (done.stdout, done.stderr) == ("quiet\n", "")


@pytest.mark.fixed_pins
def test_each_decision_goes_into_the_debug_file(native, tmp_path):
    command = ["sh", "-c", 'cd /; "$0"; exit', native.program()]
    done = ompplace("run", "--smt", 1, "--", *command, env={"OMPPLACE_DEBUG": "log"}, cwd=tmp_path)
    log = (tmp_path / "log").read_text()
    for part in ("sh: starts as wrapper", f"starts {native.program()} as worker", "is pinned to CPU"):
        assert part in log
    assert not done.stderr
    refused = ompplace("run", "--", "true", env={"OMPPLACE_DEBUG": tmp_path / "missing/log"})
    assert "OMPPLACE_DEBUG" in refused.stderr and "cannot be written" in refused.stderr
