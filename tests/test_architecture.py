"""The rules of docs/architecture.md."""

import ast
import re
import sys
from pathlib import Path

from support.running import run

import ompplace
from ompplace import _protocol

PACKAGE = Path(ompplace.__file__).parent
SOURCES = {path.relative_to(PACKAGE).with_suffix("").as_posix(): path for path in PACKAGE.rglob("*.py")}
COMPILED = "_core _cpuset _elf _linux _mask _sysfs _tree"
VALUES = "_devices _errors _launchers _options _plan _protocol _record _text _topology"
LAYERS = [
    COMPILED,
    VALUES,
    "_machine _planning _runtime _process _native",
    "_launch _check",
    "_manager _place _tune",
]
LAYERS += ["_vllm", "cli joblib ray vllm __init__ __main__"]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts.split()}
# For Topology.read and Topology.devices, and for `python -m ompplace`.
EXCEPTIONS = {("_topology", "_machine"), ("__main__", "cli")}
# The worker library's files. Each may include only the headers of those before it.
NATIVE_ORDER = """
    common next kernel objects variables locks programs counts state
    runtimes spinning team delays crowding placements python environment guard late_count
    lifecycle hooks exec_hooks regions
"""

IMPORTED_BY_RUN = """
    _core _cpuset _elf _errors _linux _mask _options _plan _protocol _record _sysfs _text _topology _tree
    _launch _launch.environment _launch.grants _launch.job _launch.launch _launch.launchers _launch.overrides
    _known _launch.command _launch.counts _launch.preloads _launch.spin
    _launchers _machine _machine.cgroup _machine.host _machine.sysfs
    _planning _planning.divider _planning.draft _planning.memory _planning.planner _planning.shares
    _planning.teams _process _process.binding
    _runtime _runtime.choice _runtime.installation _runtime.loader _runtime.program _runtime.rule
    _runtime.survey cli cli._arguments cli._output cli._planning cli._run cli._verbs
"""


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(base + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "ompplace" and name[1] != "__version__")


def test_imports_point_one_way():
    edges = {
        (name.partition("/")[0], part) for name, path in SOURCES.items() for part in imported_parts(path)
    }
    wrong = {
        (source, target)
        for source, target in edges
        if source != target
        and LAYER_OF[target] >= LAYER_OF[source]
        and not {source, target} <= {*VALUES.split()}
    }
    assert wrong == EXCEPTIONS


def test_the_preloaded_librarys_files_make_no_circle():
    order = NATIVE_ORDER.split()
    for path in PACKAGE.glob("_native/*.[ch]"):
        included = set(re.findall(r'#include "(\w+)\.h"', path.read_text())) - {"protocol"}
        assert included <= {*order[: order.index(path.stem) + 1]}, path


def test_what_run_imports():
    """Each module is paid for at every launch. Add one here only after weighing that."""
    code = """
import os, sys
before = set(sys.modules)
os.execve = lambda *_: sys.exit(" ".join(set(sys.modules) - before))
from ompplace.cli import main
main(["run", "--", sys.executable, "-c", ""])
"""
    # Without site, since a package's .pth file may import anything.
    done = run(
        sys.executable,
        "-S",
        "-c",
        code,
        env={"PYTHONPATH": PACKAGE.parent, "LC_CTYPE": "en_US.UTF-8", "LC_ALL": "C"},
        status=1,
    )
    loaded = set(done.stderr.split())
    ours = {name.removeprefix("ompplace.") for name in loaded if name.startswith("ompplace.")}
    assert ours == set(IMPORTED_BY_RUN.split())
    others = {name for name in loaded if not name.startswith(("ompplace", "_cython", "cython"))}
    assert others - set(sys.builtin_module_names) == {"__future__"}


def test_each_fact_has_one_owner():
    def sources_with(pattern):
        return {name for name, path in SOURCES.items() if re.search(pattern, path.read_text())}

    variable = r"""["'](OMPPLACE|OMP|GOMP|KMP|MKL)_[A-Z_]+["']"""
    library = "|".join(map(re.escape, [*_protocol.RUNTIME_STEMS, *_protocol.OUR_LIBRARIES]))
    library = f'"({library})[^ ]*"'
    assert sources_with(variable) == sources_with(library) == {"_protocol"}
    assert sources_with('"/proc') == {"_process/procfs"}
    for path in PACKAGE.glob("_native/*.[ch]"):
        assert not re.search(f"{variable}|{library}", path.read_text()), path
