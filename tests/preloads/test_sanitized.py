"""The preloaded library's own code under ASan, UBSan and TSan, with its lock rules checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.native import CC
from support.running import PROGRAMS, ROOT, need_cores, run

from ompplace import OMPProcessManager, _protocol

pytestmark = pytest.mark.slow
NATIVE = ROOT / "ompplace/_native"
SANITIZERS = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
# Scripts for programs/tree.c, and cases of programs/lawful.c.
TREES = ["0t(0)t(1)t(0)t(1)w0", "t(0)wt(2)w2t(2)w1", "0s(0)wh(0)i(0)wc(0)1e(0)", "0t(m0)w"]
# ThreadSanitizer does not support new threads in a fork of a process that has threads.
FORKS = "0f(0f(1)w)w1g(1)w"
CASES = ["pause_before_fork", "under_a_cancel", "mask_after_vfork", "setenv_while_placements_free_up"]
CASES += ["crowded_for_a_while"]


@pytest.fixture(scope="module", params=SANITIZERS)
def sanitized(request, tmp_path_factory):
    """A folder with the library, and the sanitizer's own."""
    runtime = subprocess.check_output(
        [*CC, f"-print-file-name={SANITIZERS[request.param]}"], text=True
    ).strip()
    if not NATIVE.exists() or not Path(runtime).is_absolute():
        pytest.skip(f"needs the sources and {SANITIZERS[request.param]}")
    folder = tmp_path_factory.mktemp("sanitized")
    run(sys.executable, NATIVE / "write_header.py", folder)
    flags = [f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-DOMPPLACE_CHECKED", f"-I{folder}"]
    flags += ["-g", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror"]
    run(*CC, *flags, *NATIVE.glob("*.c"), "-o", folder / _protocol.WORKER_LIBRARY)
    # Its constructor starts the sanitizer before any library calls a hook of ours.
    run(*CC, *flags, "-Wl,-z,initfirst", "-nostartfiles", PROGRAMS / "hello.c", "-o", folder / "starter.so")
    return folder, f"{runtime}:{folder}/starter.so"


@pytest.mark.parametrize("children", [0, 1])
def test_no_report(native, sanitized, tmp_path, children):
    need_cores(2)
    folder, runtime = sanitized
    scripts = TREES if "libtsan" in runtime else [*TREES, FORKS]
    commands = [[native.program("tree"), script] for script in scripts] + [[native.program("nests")]]
    commands += [[native.program("lawful"), case] for case in CASES]
    turns = [native.turns(family) for family in ("renamed", "gnu", "third")]
    commands += [[native.python("gnu"), PROGRAMS / "turns.py", "1", *turns]]
    for command in commands:
        variables = OMPProcessManager(children=children).env(0, command)
        env = {
            name: re.sub(r"[^:]+(?=/ompplace-\w+\.so)", str(folder), text) for name, text in variables.items()
        }
        # Behind ours, so that our pthread_create still sees the runtime's own start routine.
        env["LD_PRELOAD"] += f":{runtime}"
        env |= {
            f"TREE_LIBRARY_{at}": native.library(name) for at, name in enumerate(["gnu", "renamed", "llvm"])
        }
        env |= {
            "ASAN_OPTIONS": "detect_leaks=0",
            "OMPPLACE_DEBUG": tmp_path / "log",
            "OMP_MAX_ACTIVE_LEVELS": 2,
        }
        env["TSAN_OPTIONS"] = "die_after_fork=0 report_thread_leaks=0 report_signal_unsafe=0"
        env["TSAN_OPTIONS"] += " ignore_noninstrumented_modules=1"
        assignments = [f"{name}={value}" for name, value in env.items()]
        # The sanitizer cannot start where the kernel scatters mappings widely.
        done = run("setarch", "-R", "env", *assignments, *command, stdin=subprocess.DEVNULL, status=None)
        assert (done.returncode, done.stderr) == (0, ""), f"{command}\n{done.stderr}"
    log = (tmp_path / "log").read_text()
    assert "is pinned to CPU" in log and "give way" in log and "shares a pool" in log
