"""Which runtime is preloaded, and that a wrong one never is."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.native import CC, install
from support.running import PROGRAMS, ompplace, run, show, under_manager

from ompplace._runtime import installation
from ompplace._runtime.chooser import choose_runtime
from ompplace._runtime.program import identify

TEAMS = PROGRAMS / "teams.py"
SYSTEM = {"the system", "needed by a package"}  # the second is conda's, under its Python


def choice(*words, **keywords):
    return show(*words, **keywords)["runtime"]


def chosen(runtime):
    """What the manager and `env` preload."""
    return next((found["path"] for found in runtime["found"] if found["chosen"]), None)


def reasons(runtime):
    return {os.path.basename(found["path"]): found["reason"] for found in runtime["found"]}


def owners(runtime):
    return {found["owner"] for found in runtime["found"]}


def test_an_old_preload_miscounts_and_is_never_chosen(native):
    python, old = native.python("gnu", "old"), native.runtime("old")
    assert json.loads(run(python, TEAMS, "gnu", env={"LD_PRELOAD": old}).stdout)["counts"] == [2000]
    assert json.loads(under_manager(python, TEAMS, "gnu"))["counts"] == [1000]
    assert "lacks GOMP_5.0, which libteam.so (on-gnu 1.0) needs" in reasons(choice("--", python))[old.name]
    assert "unsafe to preload" in ompplace("run", "--runtime", old, "--", python, TEAMS, status=2).stderr


def test_run_preloads_no_runtime_and_the_manager_and_env_do(native):
    python = native.python("gnu", "renamed")
    shown = show("--", python)
    best = chosen(shown["runtime"])
    assert shown["runtime"]["preload"] is None and "libgomp" in best
    assert "libgomp" not in json.loads(ompplace("run", "--", python, TEAMS).stdout)["preload"]
    assert json.loads(under_manager(python, TEAMS))["preload"].endswith(best)
    assert shown["plan"]["workers"][0]["env"]["LD_PRELOAD"].endswith(best)
    assert best in ompplace("env", "--", python).stdout
    assert json.loads(ompplace("run", "--runtime", "gnu", "--", python, TEAMS).stdout)["preload"].endswith(
        best
    )


def test_the_users_runtime_is_kept(native):
    python, old = native.python("gnu", "old"), native.runtime("old")
    done = ompplace("run", "--", python, TEAMS, env={"LD_PRELOAD": f"libm.so.6 {old}"})
    entries = json.loads(done.stdout)["preload"].split(":")
    assert (entries[0], entries[-1]) == ("libm.so.6", str(old)) and sum("libgomp" in e for e in entries) == 1
    assert not done.stderr


def test_variables_suit_the_users_runtime(native):
    (worker,) = show("--bind", "strict", env={"LD_PRELOAD": native.runtime("llvm")})["plan"]["workers"]
    assert "proclist" in worker["env"]["KMP_AFFINITY"] and "OMP_PLACES" not in worker["env"]


def test_our_own_inherited_preload_is_not_taken_for_the_users(native):
    inner = [sys.executable, "-m", "ompplace", "show", "--json", "--", native.program(family="llvm")]
    runtime = json.loads(under_manager(*inner))["runtime"]
    assert chosen(runtime).endswith("libomp.so.5")


def test_libomp_is_never_added_beside_libiomp5(native):
    python = native.python("intel", "gnu", "renamed")
    assert (
        "abort or hang"
        in ompplace("show", "--runtime", native.runtime("llvm"), "--", python, status=2).stderr
    )


def test_each_way_to_name_an_interpreter(native, tmp_path):
    python = native.python("gnu", "renamed")
    path = {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    for name, line in (("console", f"#!{python}"), ("by-env", "#!/usr/bin/env python3")):
        (tmp_path / name).write_text(f"{line}\n")
        (tmp_path / name).chmod(0o755)
    commands = [
        [python],
        ["env", "python"],
        ["timeout", 9, "python3"],
        [tmp_path / "console"],
        [tmp_path / "by-env"],
    ]
    for command in commands:  # and nothing of the launcher's own environment is among them
        assert owners(choice("--", *command, env=path)) - SYSTEM == {"on-renamed 1.0"}


@pytest.mark.parametrize("way", ["pth", "addsitedir", "import hook", "user site", "PYTHONPATH", "conda"])
def test_packages_outside_site_packages(native, tmp_path, way):
    site, project = native.make_venv(tmp_path / "venv", ["old"]), tmp_path / "project"
    env = {"PYTHONPATH": project} if way == "PYTHONPATH" else {}
    if way == "pth":
        (site / "project.pth").write_text(f"{project}\n")
    elif way == "addsitedir":
        (site / "overlay.pth").write_text(f'import site; site.addsitedir("{project}")\n')
    elif way == "import hook":
        (site / "__editable___project_finder.py").write_text(
            f"MAPPING = {{'kernels': '{project}/kernels'}}\n"
        )
    elif way == "user site":
        config = tmp_path / "venv/pyvenv.cfg"
        config.write_text(config.read_text().replace("packages = false", "packages = true"))
        env, project = {"PYTHONUSERBASE": project}, project / site.relative_to(tmp_path / "venv")
    folder = tmp_path / "venv/lib" if way == "conda" else project / "kernels"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(native.library("gnu"), folder / "libkernels.so")
    assert "libkernels.so" in reasons(choice("--", tmp_path / "venv/bin/python", env=env))["libgomp-a.so"]


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_native_program_gets_what_the_loader_would_load(native, tmp_path, tags):
    for folder in ("own", "path"):
        (tmp_path / folder).mkdir()
        shutil.copy(native.runtime("llvm"), tmp_path / folder)
    program, env = tmp_path / "program", {"LD_LIBRARY_PATH": tmp_path / "path"}
    sources = [PROGRAMS / "team_main.c", native.object("team"), native.runtime("llvm")]
    subprocess.run([*CC, "-o", program, *sources, f"-Wl,{tags},-rpath,$ORIGIN/own"], check=True)
    loaded = (
        run(program, env={**env, "LD_TRACE_LOADED_OBJECTS": 1}).stdout.split("libomp.so.5 => ")[1].split()[0]
    )
    found = choice("--", program, env=env)["found"]
    assert [each["path"] for each in found if each["owner"] == "needed by the program"] == [loaded]


def test_an_opaque_script_gets_no_runtime(tmp_path):
    runtime = choose_runtime(identify(["sh", "-c", "python train.py"], os.environ))
    assert runtime.preload is None and "proved safe" in runtime.reason


def test_the_root_on_pythons_path_does_not_bring_the_whole_disk_in_reach(native):
    python = native.python("gnu")
    assert choice("--", python, env={"PYTHONPATH": "."}, cwd="/") == choice("--", python)


def test_a_search_that_gives_up_says_so(native, tmp_path, monkeypatch):
    for number in range(3):
        (tmp_path / "data" / str(number)).mkdir(parents=True)
    monkeypatch.setattr(installation, "MAX_WALK", 2)
    program = identify([str(native.python("gnu"))], {"PYTHONPATH": str(tmp_path)})
    result = choose_runtime(program)
    assert result.preload is None and f"{tmp_path}/data has too many files" in result.reason
    assert choose_runtime(program, "gnu").preload and not choose_runtime(program, "none").warnings


def test_damaged_and_foreign_copies_are_skipped_with_a_reason(native, tmp_path):
    site, whole = native.make_venv(tmp_path / "venv", ["gnu"]), native.runtime("renamed").read_bytes()
    contents = {"cut": whole[:3000], "foreign": whole[:18] + b"\x16\x00" + whole[20:], "text": b"no"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        install(site, name, {f"{name}.libs/libgomp-{name}.so.1": tmp_path / name})
    runtime = choice("--", tmp_path / "venv/bin/python")
    why = reasons(runtime)
    assert "damaged" in why["libgomp-cut.so.1"] and "architecture" in why["libgomp-foreign.so.1"]
    assert "not an ELF" in why["libgomp-text.so.1"] and "/libgomp.so.1" in chosen(runtime)


def test_path_with_a_space_and_a_colon(native, tmp_path):
    folder = tmp_path / "my env: $1"
    folder.mkdir()
    runtime = shutil.copy(native.runtime("renamed"), folder)
    code = "print(open('/proc/self/maps').read())"
    python = native.python("gnu", "renamed")
    done = ompplace("run", "--runtime", runtime, "--", python, "-c", code, env={"XDG_RUNTIME_DIR": tmp_path})
    assert runtime in done.stdout and not done.stderr


def test_runtime_none_and_bad_values(native):
    assert choice("--runtime", "none")["preload"] is None
    assert "no such file" in ompplace("show", "--runtime", "gcc", status=2).stderr
    assert "no libgomp, libomp or" in ompplace("show", "--runtime", native.library("gnu"), status=2).stderr


def test_with_no_openmp_code_in_reach_nothing_is_preloaded(native):
    runtime = choose_runtime(identify([str(native.python("old")), "-I"], os.environ))
    assert (runtime.preload, runtime.reason) == (None, "no OpenMP code is in reach") and runtime.found


def test_a_libomp_under_libgomps_name_is_the_installations_choice(native, tmp_path):
    native.make_venv(tmp_path, ["gnu"])
    (tmp_path / "conda-meta").mkdir()
    shutil.copy(native.runtime("llvm"), tmp_path / "lib/libomp.so")
    (tmp_path / "lib/libgomp.so.1").symlink_to("libomp.so")
    command = ["--", tmp_path / "bin/python", TEAMS, "gnu"]
    assert os.path.samefile(chosen(choice(*command)), tmp_path / "lib/libomp.so")
    assert json.loads(ompplace("run", *command).stdout)["counts"] == [1000]


def test_show_warns_when_libomp_and_libiomp5_are_both_needed(native):
    stderr = ompplace("show", "--", native.python("llvm", "intel"), "-c", "").stderr
    assert stderr.count("\n") == 1 and all(
        word in stderr for word in ("on-llvm", "on-intel", "aborts or hangs")
    )


def test_two_names_for_one_file_do_not_clash(native, tmp_path):
    """As in conda-forge's PyTorch."""
    site = native.make_venv(tmp_path, ["llvm", "intel"])
    (site / "on_intel/libiomp5.so").unlink()
    (site / "on_intel/libiomp5.so").symlink_to(site / "on_llvm/libomp.so.5")
    for options in ([], ["--runtime", "llvm"]):
        done = ompplace("show", "--json", *options, "--", tmp_path / "bin/python")
        assert os.path.samefile(chosen(json.loads(done.stdout)["runtime"]), site / "on_llvm/libomp.so.5")
        assert not done.stderr
