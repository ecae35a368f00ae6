"""Copies of libgomp share one set of threads, and each library sees what it sees alone."""

import json
import os
import shutil
import sys
import textwrap

import pytest
from support.native import CC
from support.running import BY_A_SHELL, IN_GUEST, OMPPLACE, PATIENCE, PROGRAMS, need_cores, run, under_manager

live = pytest.mark.live  # Only those that many CPUs could change are worth a guest.
RUN = [*OMPPLACE, "run", "--"]
SLEEPING = {"OMP_WAIT_POLICY": "passive"}  # Teams here may outnumber the CPUs.
PRELUDE = """
import ctypes, json, os, subprocess, sys, threading, time
from turns import WAYS, load, team

def say(*values):
    os.write(1, json.dumps(values).encode() + b"\\n")

def both(flags=os.RTLD_NOW, count=3):
    libraries = [load(path, flags) for path in sys.argv[1:]]
    for library in libraries:
        library.set_count(count)
    return libraries

def are_shared(one, *others):
    return all(team(one) == team(other) != [] for other in others)

def threads_left(wanted):
    deadline = time.time() + 20
    while (count := len(os.listdir("/proc/self/task"))) != wanted and time.time() < deadline:
        time.sleep(0.01)
    return count
"""


@pytest.fixture
def said(native):
    """Runs code with libraries of turns.c as its arguments, and gives what it said."""

    def said(code, libraries=("renamed", "gnu"), way=RUN, env=SLEEPING):
        paths = [native.turns(each) if isinstance(each, str) else each for each in libraries]
        command = [native.python("gnu"), "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code), *paths]
        return [json.loads(line) for line in output_of(command, way, env).splitlines()]

    return said


def output_of(command, way, env):
    if way == "manager":
        return under_manager(*command, env=env, threads="keep")
    done = run(*way, *command, env=env, cwd=PROGRAMS, timeout=4 * PATIENCE)
    assert not done.stderr
    return done.stdout


WAYS = pytest.mark.parametrize("way", [RUN, "manager"], ids=["run", "manager"])


@WAYS
@pytest.mark.parametrize("order", ["renamed gnu third", "gnu third renamed"])
@live
def test_every_way_to_open_a_region(said, order, way):
    code = """
        first, *later = both()
        expected = team(first)
        for library in later:
            sizes = dict.fromkeys(WAYS.split(), 3) | {"sections": 2}
            say([name for name, size in sizes.items() if team(library, name) != expected[:size]])
    """
    assert said(code, order.split(), way) == [[[]]] * 2
    assert said("say(are_shared(*both()))", order.split(), way=()) == [[False]]


@WAYS
@live
def test_random_calls_give_what_they_give_alone(native, way):
    libraries = [native.turns(family) for family in ("renamed", "gnu", "third")]
    count = {"OMP_NUM_THREADS": "2"}  # for threads that have set none, and whatever mask the manager gives
    for seed in range(2 if IN_GUEST else 6):
        command = [native.python("gnu"), "turns.py", str(seed), *libraries[: 2 + seed % 2]]
        env = count | (SLEEPING if seed % 3 else {"GOMP_SPINCOUNT": "2000"})
        assert output_of(command, way, env) == output_of(command, (), env), seed


@pytest.mark.parametrize(
    ("flags", "binding"),
    [
        ("-Wl,-z,lazy", "os.RTLD_LAZY"),
        ("-Wl,-z,now,-z,relro", "os.RTLD_LAZY"),
        ("-fno-plt -Wl,-z,now,-z,relro", "os.RTLD_NOW"),
        ("-nostartfiles -Wl,--hash-style=sysv", "os.RTLD_NOW"),
    ],
)
def test_every_kind_of_binding(native, said, flags, binding):
    """The first library comes with its copy, and the second finds that loaded."""
    libraries = ["gnu", native.turns("renamed", flags), native.turns("renamed", f"{flags} -DSECOND")]
    code = f"""
        say(are_shared(*both({binding})))
        lines = [line.split() for line in open("/proc/self/maps") if "libturns" in line or "libgomp" in line]
        ranges = [line[0].split("-") for line in lines if "w" in line[1]]
        say(sum(int(end, 16) - int(start, 16) for start, end in ranges))
    """
    (shared, writable_bytes), (_, as_alone) = said(code, libraries), said(code, libraries, way=())
    assert (shared, writable_bytes) == ([True], as_alone)


def test_in_every_process_below_run(said):
    code = """
        def report():
            say(are_shared(*both()))
        again = [sys.executable, *sys.orig_argv[1:]]
        if os.environ.get("AGAIN"):
            sys.exit(report())
        subprocess.run(again, env={**os.environ, "AGAIN": "1"})
        for _ in range(2):  # before the parent has a pool, and after
            if not os.fork():
                os._exit(report() or 0)
            os.wait()
            report()
    """
    need_cores(2)
    for options in ([], ["--children", 2], ["--threads", 1, "--bind", "worker"]):
        assert said(code, way=[*RUN[:-1], *options, "--", *BY_A_SHELL]) == [[True]] * 5
    assert said(code, way=[*RUN[:-1], "-n", 2, "--"]) == [[True]] * 10


@live
def test_a_smaller_team_costs_the_other_library_no_thread(said):
    code = """
        large, small = both(count=5)
        small.set_count(2)
        first = team(large)
        say(all(team(small) == first[:2] and team(large) == first for _ in range(300)))
    """
    assert said(code) == said(code, env={"GOMP_SPINCOUNT": "2000"}) == [[True]]


@pytest.mark.parametrize("ending", ["thread", "pause"])
@live
def test_spare_threads_end_with_the_pool(said, ending):
    code = f"""
        def work():
            large, small = both(count=12)
            small.set_count(2)
            for library in (large, small, large, small):
                team(library)
            large.set_count(7)
            team(large)
            if {ending == "pause"}:
                large.pause_threads(), small.pause_threads()
        threading.Thread(target=work).start() if {ending == "thread"} else work()
        say(threads_left(1))
    """
    assert said(code) == [[1]]


def test_neither_a_pause_nor_a_stranger_takes_a_librarys_threads(native, said):
    code = f"""
        host, guest = both()
        host.accumulate(True), guest.accumulate(True)
        host.pause_threads()
        stranger = load({str(native.turns("third", "-DOFFLOADS"))!r})
        stranger.set_count(3)
        say(guest.accumulate(False), are_shared(host, guest), are_shared(host, stranger))
    """
    assert said(code) == [[28, True, False]]


def test_libraries_that_are_loaded_and_closed_by_several_threads(said):
    code = """
        import _ctypes
        def work(path):
            for _ in range(30):
                library = load(path, os.RTLD_LAZY)
                library.set_count(2)
                sizes.add(library.runtime())
                _ctypes.dlclose(library._handle)
        sizes, threads = set(), [threading.Thread(target=work, args=(path,)) for path in sys.argv[1:]]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        say(*sizes, "turns" in open("/proc/self/maps").read(), are_shared(*both()))
    """
    assert said(code, ["gnu", "renamed", "third"]) == [[2, False, True]]


def test_a_function_that_dlsym_finds_knows_the_team(said):
    """As threadpoolctl sets counts, and as numba's users find their thread's number."""
    code = """
        host, guest = both()
        team(host)
        runtime, numbers = ctypes.CDLL("libgomp.so.1"), set()
        runtime.omp_set_num_threads(4)
        note = lambda: numbers.add(runtime.omp_get_thread_num()) or 0
        guest.call_in_region(ctypes.CFUNCTYPE(ctypes.c_long)(note))
        say(sorted(numbers), len(team(host)), team(guest)[:3] == team(host))
    """
    assert said(code) == [[[0, 1, 2, 3], 3, True]]


def test_fortran(native, said, build):
    flags = ["-shared", "-fPIC", "-fopenmp", "-Wl,--as-needed", native.runtime("renamed")]
    library = build(*flags, f"-Wl,-rpath,{flags[-1].parent}", compiler=["gfortran"], sources=["turns.f90"])
    code = f"""
        (host,), size, last = both(count=4), ctypes.c_int(), ctypes.c_int()
        expected = team(host)
        ctypes.CDLL({str(library)!r}).turn(3, ctypes.byref(size), ctypes.byref(last))
        say(size.value, last.value == expected[2], len(team(host)))
    """
    assert said(code, ["gnu"]) == [[3, True, 4]]


@pytest.mark.parametrize(("first", "expected"), [("renamed", "shared"), ("old", "apart")])
def test_a_native_program_that_is_linked_to_two_copies(native, build, first, expected):
    """Alone, the old copy takes some of the second library's calls."""
    libraries = [native.turns(first, "-Wl,-Bsymbolic"), native.turns("gnu", "-Wl,-Bsymbolic")]
    program = build("-Wl,--no-as-needed", *libraries, "-ldl", sources=["two_copies.c"])
    assert run(*RUN, program, *libraries, env=SLEEPING).stdout == f"{expected}\n"


@WAYS
def test_settings_that_the_script_makes_before_its_imports(said, way):
    code = """
        getattr(ctypes.CDLL(None), "omp_in_parallel", int)()  # as numpy's OpenBLAS does
        os.environ.update(OMP_STACKSIZE="64M", OMP_THREAD_LIMIT="3")
        one, other = both(count=10)
        say(one.deep(), other.deep(), len(team(one)), are_shared(one, other))
    """
    assert said(code, way=way) == [[1, 1, 3, True]]


@WAYS
def test_a_copy_that_starts_with_other_settings_keeps_them(said, way):
    code = """
        first = load(sys.argv[1])
        first.set_count(5)
        team(first)
        os.environ.update(OMP_STACKSIZE="64M", OMP_THREAD_LIMIT="3")
        second = load(sys.argv[2])
        second.set_count(5)
        say(second.deep(), len(team(first)), len(team(second)))
    """
    assert said(code, ["gnu", "renamed"], way) == [[1, 5, 3]]


def test_a_count_that_changes_between_the_imports_stands_in_one_pool(said):
    code = """
        teams = []
        for path, count in zip(sys.argv[1:], "42"):
            os.environ["OMP_NUM_THREADS"] = count
            teams.append(team(load(path)))
        say(len(teams[0]), teams[1] == teams[0][:2])
    """
    assert said(code) == [[4, True]]


def test_an_old_copy_shares_until_a_library_needs_more(native, said):
    code = """
        old, modest = load(sys.argv[1]), load(sys.argv[2])
        old.set_count(3), modest.set_count(3)
        say(are_shared(old, modest))
        demanding = load(sys.argv[3])
        demanding.set_count(3)
        say(len(team(demanding, "runtime")), are_shared(old, demanding))
    """
    libraries = ["old", native.turns("gnu", "-DOLD"), "gnu"]
    assert said(code, libraries) == [[True], [3, False]]
    assert said(code, libraries, "manager") == [[True], [3, True]]


def test_a_limit_on_nesting_stays_with_a_copy_that_has_one_for_all_threads(native, said, on_real_libgomp):
    old, _ = on_real_libgomp("scikit-learn")
    code = "new, old = load(sys.argv[1]), ctypes.CDLL(sys.argv[2])\n"
    code += "team(new); old.team_swap_settings(); new.set_nested(True)\n"
    code += "say(new.nest(), old.team_count(ctypes.c_long(9)), old.team_swap_settings(), new.view())"
    assert said(code, ["renamed", old]) == said(
        code, ["renamed", old], way=[*RUN[:-1], "--runtime", "none", "--"]
    )


def test_copies_keep_apart_where_sharing_is_not_safe_or_not_wanted(native, said, build):
    code = "one, other = both(); say(len(team(one)), len(team(other)), are_shared(one, other))"
    sealed = {"LD_PRELOAD": build("-shared", "-fPIC", sources=["no_rewriting.c"])}
    assert said(code, env=SLEEPING | sealed) == [[3, 3, False]]
    assert said(code, way=[*RUN[:-1], "--runtime", "none", "--"]) == [[3, 3, False]]
    offloading = ["renamed", native.turns("gnu", "-DOFFLOADS")]
    assert said(f"{code}; say(other.in_teams())", offloading) == [[3, 3, False], [6]]


@pytest.mark.parametrize("policy", ["true", "spread"])
@live
def test_binding_in_the_script_leaves_every_copy_all_the_cpus(said, policy):
    need_cores(2)
    code = f"""
        os.environ["OMP_PROC_BIND"] = {policy!r}
        cpus, (one, other) = len(os.sched_getaffinity(0)), map(load, sys.argv[1:])
        say(len(team(other)) == cpus, len(set(team(other, facts="masks"))) == min(cpus, 33))
        expected = team(one, facts="masks")
        other.set_count(2)
        say(all(team(other) and team(one, facts="masks") == expected for _ in range(5)))
    """
    assert said(code, way=())[0] == [False, False]
    assert said(code) == said(code, way="manager") == [[True, True], [True]]


def test_a_sites_binding_does_not_pile_up_subprocesses(native):
    need_cores(2)
    child = f"import ctypes, os; ctypes.CDLL({str(native.turns('gnu'))!r})\n"
    child += "print(len(os.sched_getaffinity(0)) > 1)"
    command = [
        sys.executable,
        "-c",
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])",
    ]
    assert run(*command, env={"OMP_PROC_BIND": "true"}).stdout == "False\n"
    done = run(*RUN, *command, env={"OMP_PROC_BIND": "true"})
    assert done.stdout == "True\n" and "removes your OMP_PROC_BIND" in done.stderr


def test_the_managers_runtime_confines_no_program_that_only_asks_it(said):
    need_cores(2)
    code = "ctypes.CDLL(None).omp_get_max_threads(); say(len(os.sched_getaffinity(0)) > 1)"
    assert said("os.environ['OMP_PROC_BIND'] = 'true'\n" + code, way="manager") == [[True]]


def test_dlopen_finds_and_says_what_it_does_alone(native, said, tmp_path):
    """The library that opens the plug-in has the only run path that leads to it."""
    shutil.copy(native.turns("gnu"), tmp_path / "plugin.so")
    source = "#include <dlfcn.h>\nvoid *volatile found;\n"
    source += "char *try(char *name) { found = dlopen(name, RTLD_LAZY); return dlerror(); }"
    run(
        *CC,
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-o",
        tmp_path / "opener.so",
        f"-Wl,-rpath,{tmp_path}",
        input=source,
    )
    code = f"""
        both()
        attempt = getattr(ctypes.CDLL({str(tmp_path / "opener.so")!r}), "try")
        attempt.restype = ctypes.c_char_p
        say(attempt(b"plugin.so"), attempt(b"missing.so").decode())
    """
    assert said(code) == said(code, way=()) and said(code)[0][0] is None


def test_behind_a_sanitizer_that_wraps_each_thread(said):
    library = run(*CC, "-print-file-name=libasan.so").stdout.strip()
    if not os.path.isabs(library):
        pytest.skip("needs AddressSanitizer")
    inside = [*RUN, "sh", "-c", f'LD_PRELOAD={library}:$LD_PRELOAD exec "$@"', "sh"]
    code = "one, other = both(); say(are_shared(one, other), other.late_tasks(), other.runtime())"
    assert said(code, way=inside, env=SLEEPING | {"ASAN_OPTIONS": "detect_leaks=0"}) == [[True, 3, 3]]


def test_r(native):
    if not shutil.which("Rscript"):
        pytest.skip("needs R")
    code = "for (path in commandArgs(TRUE)) .C(getNativeSymbolInfo('plain', dyn.load(path)))\n"
    code += "cat(sum(!grepl('ompplace', sapply(Sys.glob('/proc/self/task/*/comm'), readLines))))"
    libraries = [native.turns("renamed"), native.turns("third")]
    env = SLEEPING | {"OMP_NUM_THREADS": 3, "OPENBLAS_NUM_THREADS": 1}
    assert (
        run(*RUN, "Rscript", "-e", f"invisible({{{code}}})".replace("\n", ";"), *libraries, env=env).stdout
        == "3"
    )
