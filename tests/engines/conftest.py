import os
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest
import threadpoolctl
from support.running import OMPPLACE, PROGRAMS, json_lines, run

import ompplace

SCRIPT = "import vllm_skeleton\nif __name__ == '__main__':\n    vllm_skeleton.main()\n"


@pytest.fixture(scope="session")
def source():
    folder = os.environ.get("OMPPLACE_TEST_VLLM_SOURCE")
    if not folder:
        pytest.skip("OMPPLACE_TEST_VLLM_SOURCE does not name a folder with vLLM's wheel unpacked")
    return Path(folder)


class Site:
    """A Python with a `vllm` command, and ompplace beside it as pip leaves it."""

    def __init__(self, folder, native):
        self.folder, self.python = folder, native.python("gnu", "renamed")
        (folder / "vllm-0.35.0.dist-info").mkdir(parents=True)
        self.plugin = folder / "ompplace-1.dist-info"
        self.plugin.mkdir()
        for name in ("entry_points.txt", "METADATA"):
            installed = distribution("ompplace")
            (self.plugin / name).write_text(installed.read_text(name) or installed.read_text("PKG-INFO"))
        (folder / "ompplace").symlink_to(Path(ompplace.__file__).parent)
        (folder / "threadpoolctl.py").symlink_to(threadpoolctl.__file__)
        (folder / "torch/lib").mkdir(parents=True)
        self.torchs_runtime = shutil.copy(native.runtime("old"), folder / "torch/lib")
        (folder / "bin").mkdir()
        self.command, self.script = folder / "bin/vllm", folder / "bin/offline.py"
        self.command.write_text(f"#!{self.python}\n{SCRIPT}")
        self.command.chmod(0o755)
        self.script.write_text(SCRIPT)
        self.env = {
            "PYTHONPATH": f"{folder}:{PROGRAMS}",
            "VLLM_TARGET_DEVICE": "cpu",
            "OMP_WAIT_POLICY": "passive",
            "TEST_TORCHS_RUNTIME": self.torchs_runtime,
        }

    def remove_plugin(self):
        shutil.rmtree(self.plugin)


@pytest.fixture
def site(tmp_path, native):
    return Site(tmp_path / "site", native)


class Tree:
    def __init__(self, done):
        reports = json_lines(done.stdout)
        self.workers = sorted((each for each in reports if each["kind"] == "worker"), key=lambda w: w["rank"])
        self.engines = [each for each in reports if each["kind"] == "engine"]
        self.front = next(each for each in reports if each["kind"] == "front")
        self.log = done.stderr


@pytest.fixture
def serve(site, source):
    """Runs the skeleton: with `ours` as the options of `run`, or alone if that is None."""

    def serve(ours, *theirs, command=None, env=None):
        prefix = [] if ours is None else [*OMPPLACE, "run", *ours, "--"]
        variables = {**site.env, "TEST_VLLM_SOURCE": source, **(env or {})}
        return Tree(run(*prefix, *(command or [site.command, "serve"]), *theirs, env=variables))

    return serve
