"""`activate` and `deactivate`, in real shells, and the manual's recipes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.activating import activating_environment, kinds_in, recipe
from support.crowds import threads_of
from support.running import CORES, HOST, OMPPLACE, need_cores, ompplace, run, wait_for, with_field

from ompplace import _protocol

ON, OFF = 'eval "$(ompplace activate)"', 'eval "$(ompplace deactivate)"'
ODD = "it's $HOME `x` \\ \x1b\n\udcff;"


@pytest.fixture
def shell(tmp_path):
    need_cores(2)

    def shell(script, name="sh", env=None, **keywords):
        if not shutil.which(name):
            pytest.skip(f"needs {name}")
        env = {**activating_environment(tmp_path), **(env or {})}
        return run(name, "-c", script, env=env, cwd=tmp_path, **keywords)

    return shell


def environments(text):
    """Of `env -0; echo NEXT`, again and again."""
    parts = [
        dict(entry.split("=", 1) for entry in part.split("\0") if entry) for part in text.split("NEXT\n")
    ]
    return [{name: value for name, value in part.items() if name != "_"} for part in parts]


@pytest.mark.parametrize("name", ["sh", "bash", "zsh", "fish"])
@pytest.mark.parametrize(
    "given",
    [{}, {"LD_PRELOAD": " libm.so.6  libdl.so.2", "OMP_PLACES": ODD, "OMPPLACE_SPIN": "never"}],
    ids=["", "odd"],
)
def test_twice_is_as_once_and_deactivate_restores_all(shell, name, given):
    on, off = (
        (f"ompplace {verb} fish | source" for verb in ("activate", "deactivate"))
        if name == "fish"
        else (ON, OFF)
    )
    script = "; env -0; echo NEXT; ".join(["true", on, on, off, off]) + "; env -0; true"
    before, once, twice, after, later = environments(shell(script, name, given).stdout)
    assert once == twice and before == after == later
    assert once["LD_PRELOAD"].endswith("/$PLATFORM/ompplace-worker.so") and "OMP_PLACES" not in once


def test_fish_need_not_be_named(shell):
    done = shell("ompplace activate | source; ompplace deactivate | source; echo -n $LD_PRELOAD", "fish")
    assert not done.stdout + done.stderr


def test_what_was_set_meanwhile_stays(shell):
    script = (
        f'{ON}; export LD_PRELOAD="libm.so.6:$LD_PRELOAD" OMP_PLACES=cores OMPPLACE_SPIN=never; {OFF}; env -0'
    )
    (after,) = environments(shell(script, env={"OMP_PLACES": "threads"}).stdout)
    assert (after["LD_PRELOAD"], after["OMP_PLACES"], after["OMPPLACE_SPIN"]) == (
        "libm.so.6",
        "cores",
        "never",
    )


def test_a_worker_keeps_its_plan(shell):
    inner = shlex.quote(f"{ON}; {OFF}; echo $OMPPLACE_ROLE $OMPPLACE_WORKERS $LD_PRELOAD")
    lines = shell(f"{ON}; ompplace run -n 2 -- sh -c {inner}").stdout.splitlines()
    assert len(lines) == 2 and all(
        re.fullmatch(r"worker 2 [^:$]*/ompplace-worker.so", line) for line in lines
    )


def test_the_manager_inside(shell, native):
    code = f"""
import ompplace
with ompplace.OMPProcessManager(1, smt=1) as manager:
    manager.popen(0, [{str(native.program())!r}]).wait()
"""
    inside, outside = (shell(f"{first}; python -c {shlex.quote(code)}").stdout for first in (ON, "true"))
    assert json.loads(inside) == json.loads(outside)


def test_a_program_has_the_library_unless_it_is_disabled(shell, native, tmp_path):
    shell(f"{ON}; for n in 0 1; do OMPPLACE_DISABLE=$n OMPPLACE_REPORT=log$n {native.program()}; done")
    assert kinds_in(tmp_path / "log0")[0]["team_sizes"] == [len(HOST.allowed)] and not kinds_in(
        tmp_path / "log1"
    )


PROGRAM_32 = 'void _start(void) { __asm__("int $0x80" : : "a"(1), "b"(0)); }'


@pytest.mark.parametrize("kind", ["static", "musl", "32-bit", "asan"])
def test_other_programs_print_nothing_and_do_not_fail(shell, build, tmp_path, kind):
    if kind == "32-bit":
        if not os.path.exists("/lib/ld-linux.so.2"):
            pytest.skip("needs a 32-bit loader")
        (tmp_path / "small.c").write_text(PROGRAM_32)
        program = build("-m32", "-nostdlib", "-pie", sources=[tmp_path / "small.c"])
    else:
        flags = {"static": ["-static"], "asan": ["-fsanitize=address"]}.get(kind, [])
        program = build(*flags, sources=["hello.c"], **{"compiler": ["musl-gcc"]} if kind == "musl" else {})
    alone, ours = (shell(f"{first}; {program}; env {program}") for first in ("true", ON))
    assert (ours.stdout, ours.stderr) == (alone.stdout, alone.stderr)


def test_the_shell_outlasts_the_installation(shell):
    (variables,) = environments(shell(f"{ON}; env -0").stdout)
    assert os.path.dirname(_protocol.__file__) not in "".join(
        variables[name] for name in variables if "PRELOAD" in name
    )


def test_a_folder_that_cannot_hold_the_copy(shell, tmp_path):
    (tmp_path / "file").touch()
    for folder in ("file", "with space"):
        done = shell("ompplace activate", env={"XDG_DATA_HOME": tmp_path / folder}, status=2)
        assert not done.stdout and "set XDG_DATA_HOME" in done.stderr
    assert "name one of bash, zsh, fish or systemd" in ompplace("activate", "csh", status=2).stderr


def has_pins(pid):
    return any(len(mask) == 1 for _, mask in threads_of(pid))


@pytest.mark.live
@pytest.mark.alone
def test_no_pins_by_another_hosts_description(native, start, tmp_path):
    need_cores(2)
    env = activating_environment(tmp_path) | {"OMPPLACE_SPIN": "always"}
    elsewhere = shlex.join(with_field("host_files", "1//proc/sys/kernel/random/boot_id"))
    for change, is_pinned in (("", True), (elsewhere, False)):
        team = start("sh", "-c", f"{ON}; exec {change} {native.program()} idle", env=env, ready=1)
        assert has_pins(team.pid) == is_pinned
        team.kill()
        team.wait()


@pytest.mark.guest
def test_no_count_by_a_quota_that_has_changed(shell, cgroup, native):
    group, other = cgroup(quota=2), cgroup()
    count = f"{native.program()} | tr -cd ' ' | wc -c"
    move = f"for parent in {' '.join(map(str, other.parents))}; do echo $$ > $parent/inner/cgroup.procs; done"
    change = f"echo 300000 > {group.quota_file}"
    script = f"{count}; {ON}; {count}; {change}; {count}; {ON}; {count}; {move}; {count}"
    done = shell(f"{script}; ! printenv NUMEXPR_NUM_THREADS", preexec_fn=group.join)
    alone, two, stale, three, moved = map(int, done.stdout.split())
    assert len(CORES) > 3 and (two + 1, stale, moved) == (three, alone, alone) and three < alone


def test_the_recipe_for_a_profile(shell, native, tmp_path):
    path = activating_environment(tmp_path)["PATH"]
    (tmp_path / ".profile").write_text(f"PATH={shlex.quote(path)}\n{recipe('A login profile')}")
    shell(f"sh -l -c {native.program()}", env={"HOME": tmp_path, "OMPPLACE_REPORT": tmp_path / "log"})
    assert kinds_in(tmp_path / "log")


@pytest.mark.slow
def test_the_recipe_for_conda(shell, tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    (tmp_path / "env/conda-meta").mkdir(parents=True)
    show = 'echo "role $OMPPLACE_ROLE"'
    script = f"""eval "$(micromamba shell hook --shell bash)"; micromamba activate ./env
{recipe("A conda environment")}
micromamba deactivate; {show}; micromamba activate ./env; {show}; micromamba deactivate; {show}"""
    done = shell(script, "bash", {"MAMBA_ROOT_PREFIX": tmp_path / "root"})
    assert done.stdout.splitlines() == ["role ", "role plain", "role "]


@pytest.mark.slow
def test_pips_default_kernel_starts_below_a_server_under_run(native, start, tmp_path):
    if not find_spec("ipykernel"):
        pytest.skip("needs ipykernel")
    cell = f"import subprocess; subprocess.run({str(native.program())!r})"
    server = f"""
from jupyter_client import KernelManager
manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.blocking_client()
client.wait_for_ready(30)
client.execute({cell!r})
input()
"""
    env = {"OMPPLACE_REPORT": "log", "PATH": "/usr/bin:/bin"}  # whose `python` has no kernel
    start(*OMPPLACE, "run", "--", sys.executable, "-c", server, cwd=tmp_path, env=env, stdin=subprocess.PIPE)
    log = tmp_path / "log"
    wait_for(lambda: log.exists() and log.stat().st_size)
    assert kinds_in(log)[0]["team_sizes"]


def test_the_file_for_systemd_has_nothing_of_its_writers_environment(native, tmp_path):
    need_cores(2)
    lines = ompplace("activate", "systemd", env={"LD_PRELOAD": "libm.so.6", "OMP_PLACES": "cores"}).stdout
    assert "libm" not in lines and "OMP_PLACES" not in lines
    variables = dict(entry.split("=", 1) for entry in shlex.split(lines))
    run(native.program(), env={**variables, "OMPPLACE_REPORT": tmp_path / "log"})
    assert kinds_in(tmp_path / "log")
