"""The installed `ompplace` command, beside a job's own settings for Python."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest
from support.running import OMPPLACE, run

COMMAND = Path(sysconfig.get_path("scripts"), "ompplace")
is_installed = pytest.mark.skipif(not COMMAND.exists() or sys.platform != "linux", reason="needs the command")


@is_installed
@pytest.mark.parametrize("options", [[], ["-n", 2, "--rank", 1], ["--tag"]], ids=str)
def test_the_jobs_pythonhome_is_only_passed_on(tmp_path, options):
    link = tmp_path / "a link"
    link.symlink_to(COMMAND)
    variables = {"PYTHONHOME": "/another python", "BASH_FUNC_module%%": "() { :; }"}
    lines = run(link, "run", *options, "--", "env", env=variables).stdout.splitlines()
    found = {line.removeprefix("[0] ") for line in lines if "PYTHONHOME" in line or "module%%" in line}
    assert found == {f"{name}={value}" for name, value in variables.items()}


@is_installed
@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="needs a venv")
def test_the_jobs_startup_code_runs_only_in_the_job(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    variables = {"PYTHONPATH": tmp_path, "PYTHONVERBOSE": 1, "PYTHONPLATLIBDIR": "nowhere"}
    done = run(COMMAND, "run", "--", "printenv", *variables, env=variables)
    assert (done.stdout.split(), done.stderr) == (list(map(str, variables.values())), "")


def test_the_jobs_modules_are_not_imported(tmp_path):
    for name in ("numpy", "psutil", "threadpoolctl", "json", "dataclasses"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the job has its own')")
    for words in (
        ["check", "--json", os.getpid()],
        ["show", "--json"],
        ["tune", "--budget", 1, "--", "true"],
    ):
        done = run(*OMPPLACE, *words, env={"PYTHONPATH": tmp_path}, cwd=tmp_path, status=None)
        assert done.stdout and "its own" not in done.stderr, words
