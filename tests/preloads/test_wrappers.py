"""Programs between ompplace and the worker, and programs that cannot load our library."""

import shutil

import pytest
from support.running import (
    BY_A_SHELL,
    floating_masks,
    json_lines,
    need_cores,
    ompplace,
    plain_placement,
    planned_masks,
    run,
)

PLACEMENT = plain_placement()
PINNED, FLOATING = planned_masks(PLACEMENT), floating_masks(PLACEMENT.cpus, PLACEMENT.threads)


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def team(*words, **keywords):
    done = ompplace("run", *words, **keywords)
    return json_lines(done.stdout)[0]["teams"][0], done.stderr


@pytest.mark.parametrize("tool", ["perf stat -e task-clock", "gdb -q -batch -nx -ex run --args"])
@pytest.mark.fixed_pins
def test_tools_that_link_libpython_are_wrappers(native, tool):
    words = tool.split()
    if not shutil.which(words[0]) or not json_lines(run(*words, native.program(), status=None).stdout):
        pytest.skip(f"needs a {words[0]} that works here")
    assert team("--", *words, native.program(), env={"DEBUGINFOD_URLS": ""})[0] == PINNED


@pytest.mark.fixed_pins
def test_an_inner_taskset_stands_and_sizes_the_team(native):
    cpu = max(PLACEMENT.cpus)
    assert team("--", "taskset", "-c", cpu, native.program()) == (str(cpu), "")


def test_an_inner_binding_stands(native):
    cpus = [*PLACEMENT.cpus][::-1]
    inner = ["env", f"GOMP_CPU_AFFINITY={' '.join(map(str, cpus))}"]
    assert team("--", *inner, native.program()) == (" ".join(map(str, cpus)), "")


def test_a_static_program_floats_unless_told_otherwise(build):
    program = build("-fopenmp", "-static")
    masks, warning = team("--", program)
    assert masks == FLOATING and "linked statically" in warning and "--bind threads" in warning
    as_alone = floating_masks(PLACEMENT.share, len(PLACEMENT.share))
    assert team("--", *BY_A_SHELL, program) == team("--", "xargs", program, input="") == (as_alone, "")
    assert team("--bind", "threads", "--smt", "all", "--", program)[0] == PINNED


@pytest.mark.fixed_pins
def test_a_static_wrapper_passes_the_plan_on(native, build, tmp_path):
    code = "#include <unistd.h>\nint main(int count, char **words) { return execv(words[1], words + 1); }"
    (tmp_path / "wrapper.c").write_text(code)
    wrapper = build("-static", sources=[tmp_path / "wrapper.c"])
    assert (
        team("--", wrapper, native.program())
        == team("--", *BY_A_SHELL, wrapper, native.program())
        == (PINNED, "")
    )


@pytest.mark.fixed_pins
def test_a_sanitized_program_behind_a_shell_runs(build):
    program = build("-fopenmp", "-fsanitize=address")
    assert team("--", *BY_A_SHELL, program, env={"ASAN_OPTIONS": "detect_leaks=0"}) == (PINNED, "")


def test_a_musl_program_behind_a_shell_runs(build):
    program = build(compiler=["musl-gcc"], sources=["hello.c"])
    done = ompplace("run", "--", *BY_A_SHELL, program)
    assert (done.stdout, done.stderr) == ("hello\n", "")
