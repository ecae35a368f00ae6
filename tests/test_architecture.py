"""The rules of docs/architecture.md."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from support.running import run

import ompplace
from ompplace import _protocol

PACKAGE = Path(ompplace.__file__).parent
SOURCES = {path.relative_to(PACKAGE).with_suffix("").as_posix(): path for path in PACKAGE.rglob("*.py")}
COMPILED = "_core _cores _cpuset _elf _linux _locks _mask _sysfs _tree"
VALUES = "_devices _errors _keywords _launchers _options _plan _protocol _record _text _topology"
LAYERS = [
    COMPILED,
    VALUES,
    "_machine _planning _runtime _process _native",
    "_situation",
    "_programs",
    "_launch _check",
    "_engines _render",
    "_dispatch _inspection",
    "_manager _place _tune",
    "_vllm",
    "cli joblib ray vllm __init__ __main__",
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts.split()}
# For Topology.read and Topology.devices, and for `python -m ompplace`.
EXCEPTIONS = {("_topology", "_machine"), ("__main__", "cli")}
# The worker library's files. Each may include only the headers of those before it.
NATIVE_ORDER = """
    common next mask kernel elf_objects protection variables activation own_imports locks cores host_load
    executables counts state report runtimes spinning stubs pools sharing consumers heap huge_pages
    allocations deferred_libgomp held_cpus members pinning team schedstat crowding watcher
    placements python environment lifecycle regions threads loading ompt hooks exec_hooks
"""

IMPORTED_BY_RUN = """
    _core _cpuset _elf _errors _linux _mask _options _plan _protocol _record _sysfs _text _topology _tree
    _dispatch _engines _engines.commands _programs _programs.known
    _launch _launch.command _launch.counts _launch.environment _launch.job
    _launch.launch _launch.preloads _launch.prepare _launch.shortfalls _launch.spin
    _situation _situation.grants _situation.launchers _situation.situation
    _launchers _machine _machine.cgroup _machine.host _machine.sysfs
    _planning _planning.cores _planning.divider _planning.draft _planning.memory _planning.planner
    _planning.shares _planning.teams _process _process.binding _process.procfs _process.signals
    _runtime _runtime.choice _runtime.program
    cli cli._arguments cli._output cli._planning cli._run cli._verbs
"""


def imports_of(name):
    """Lazy and type-only ones too. A module is named as in SOURCES, or by its stem if it is compiled."""
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *steps in ((base + alias.name).split(".") for alias in node.names):
                paths = ["/".join(steps), "/".join(steps[:-1]), "/".join([*steps[:-1], "__init__"])]
                if top == "ompplace" and steps != ["__version__"]:
                    yield next((path for path in paths if path in SOURCES and steps[0] in path), steps[0])


def test_imports_point_one_way():
    edges = {
        (name.partition("/")[0], other.partition("/")[0]) for name in SOURCES for other in imports_of(name)
    }
    wrong = {
        (source, target)
        for source, target in edges
        if source != target
        and LAYER_OF[target] >= LAYER_OF[source]
        and not {source, target} <= {*VALUES.split()}
    }
    assert wrong == EXCEPTIONS


def test_no_folder_has_a_circle_inside():
    def folder(name):
        return name.partition("/")[0] if "/" in name else ""

    graph = {name: {other for other in imports_of(name) if folder(other) == folder(name)} for name in SOURCES}
    graph["__init__"] = set()  # It only names the public values.
    assert len([*TopologicalSorter(graph).static_order()]) >= len(SOURCES)


def test_only_the_engines_own_folders_know_them():
    """Elsewhere they may be named in a variable's name, in help, and in a comment."""
    for name, path in SOURCES.items():
        if not name.startswith(("_engines/", "_vllm/", "vllm", "_protocol", "cli/_verbs")):
            texts = [
                each.value for each in ast.walk(ast.parse(path.read_text())) if isinstance(each, ast.Constant)
            ]
            assert not [text for text in texts if re.match("(?i)vllm|sglang", str(text))], name
    users = {name for name in SOURCES if any(other.startswith("_engines") for other in imports_of(name))}
    assert {name for name in users if not name.startswith(("_engines/", "_vllm/"))} == {"_dispatch"}


def test_the_preloaded_librarys_files_make_no_circle():
    order = NATIVE_ORDER.split()
    for path in PACKAGE.glob("_native/*.[ch]"):
        included = set(re.findall(r'#include "(\w+)\.h"', path.read_text())) - {"protocol"}
        assert included <= {*order[: order.index(path.stem) + 1]}, path


def test_each_c_file_begins_with_what_it_is_for():
    for path in PACKAGE.glob("_native/*.c"):
        opening = re.match(r"/\*(.*?)\*/", path.read_text(), re.DOTALL)
        assert opening and len(re.findall(r"\.\s", opening[1])) >= 2, path


def test_there_are_few_variables():
    """Whatever else a launch has to say is a field of OMPPLACE_LAUNCH."""
    names = {
        each for each in vars(_protocol).values() if isinstance(each, str) and each.startswith("OMPPLACE_")
    }
    assert len(names - {_protocol.PREFIX}) <= 24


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
        code = {
            name: re.sub(r"(?m)^ *(>>>|\.\.\.) .*", "", path.read_text()) for name, path in SOURCES.items()
        }
        return {name for name, text in code.items() if re.search(pattern, text)}

    variable = r"""["'](OMPPLACE|OMP|GOMP|KMP|MKL)_[A-Z_]+["']"""
    library = "|".join(map(re.escape, [*_protocol.RUNTIME_STEMS, _protocol.WORKER_LIBRARY]))
    library = f'"({library})[^ ]*"'
    assert sources_with(variable) == sources_with(library) == {"_protocol"}
    assert sources_with('"/proc') == {"_process/procfs"}
    assert not [name for name in sources_with(r"\b(procfs|os)\.") if name.startswith("_check/rules")]
    for path in PACKAGE.glob("_native/*.[ch]"):
        assert not re.search(f"{variable}|{library}", path.read_text().replace('"GOMP_PLUGIN"', "")), path
