"""A library's calls never split between two runtimes, whoever has made another one global."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.native import CC, install
from support.running import OMPPLACE, PROGRAMS, need_cores, ompplace, run, under_manager


@pytest.fixture
def old_python(native, tmp_path):
    """An installation whose only OpenMP code is content with an old libgomp."""
    site = native.make_venv(tmp_path / "venv", ["old"])
    source = tmp_path / "content.c"
    source.write_text('void idle(void) {\n#pragma omp parallel\n__asm__ volatile("");\n}\n')
    subprocess.run([*CC, "-c", "-fPIC", "-fopenmp", "-o", tmp_path / "content.o", source], check=True)
    link = [native.runtime("old"), f"-Wl,-rpath,{native.runtime('old').parent}"]
    subprocess.run([*CC, "-shared", "-o", tmp_path / "content.so", tmp_path / "content.o", *link], check=True)
    install(site, "content", {"content/content.so": tmp_path / "content.so"})
    return tmp_path / "venv/bin/python"


def under_old_preload(native, python, code):
    """What it prints, which must be the same whether we preload the old copy or the user does."""
    old = native.runtime("old")
    ours = ompplace("run", "--runtime", old, "--", python, "-I", "-c", code)
    users = ompplace("run", "--runtime", "none", "--", python, "-I", "-c", code, env={"LD_PRELOAD": old})
    assert (ours.stdout, users.stderr) == (users.stdout, "")
    return ours.stdout


LOAD = """
import ctypes, os
dlopen = ctypes.CDLL(None).dlopen
dlopen.restype = ctypes.c_void_p
def load(path, flags):
    return ctypes.CDLL(path, handle=dlopen(path.encode(), flags))
def count(library):
    print(library.team_count(ctypes.c_long(1000)))
"""


@pytest.mark.parametrize("binding", ["os.RTLD_NOW", "os.RTLD_LAZY"])
@pytest.mark.parametrize("is_its_copy_loaded", [False, True])
def test_code_that_needs_a_newer_runtime(native, old_python, binding, is_its_copy_loaded):
    code = LOAD + f"ctypes.CDLL({str(native.runtime('renamed'))!r})\n" * is_its_copy_loaded
    code += f"count(load({str(native.library('renamed'))!r}, {binding}))"
    assert run(old_python, "-c", code, env={"LD_PRELOAD": native.runtime("old")}).stdout == "2000\n"
    assert under_old_preload(native, old_python, code) == "1000\n"


def test_a_copy_that_becomes_global_halfway_through_lazy_binding(native):
    code = LOAD + f"library = load({str(native.library('renamed'))!r}, os.RTLD_LAZY)\nlibrary.team_masks()\n"
    code += f"load({str(native.runtime('third'))!r}, os.RTLD_NOW | os.RTLD_GLOBAL)\ncount(library)"
    assert run(sys.executable, "-c", code).stdout == "2000\n"
    assert ompplace("run", "--", sys.executable, "-c", code).stdout == "1000\n"


def test_code_at_the_address_of_a_closed_library(native, old_python, tmp_path):
    """The two differ only in how their loop is scheduled, so the loader puts them in the same place."""
    source, runtime = tmp_path / "loop.c", native.runtime("renamed")
    source.write_text(
        "int count(int steps) { int n = 0;\n#pragma omp parallel num_threads(2) reduction(+:n)\n{\n"
        '#pragma omp for schedule(KIND)\nfor (int i = 0; i < steps; i++) n++;\n__asm__ volatile(""); }\n'
        "return n; }"
    )
    for kind in ("static", "runtime"):
        run(*CC, "-c", "-fPIC", "-fopenmp", f"-DKIND={kind}", "-o", tmp_path / "loop.o", source)
        run(*CC, "-shared", "-o", tmp_path / f"{kind}.so", tmp_path / "loop.o", runtime)
    code = f"""
import ctypes, _ctypes
ctypes.CDLL({str(runtime)!r})
for kind in ("static", "runtime"):
    library = ctypes.CDLL({str(tmp_path)!r} + f"/{{kind}}.so")
    print(library.count(1000), flush=True)
    _ctypes.dlclose(library._handle)
"""
    assert under_old_preload(native, old_python, code) == "1000\n1000\n"


@pytest.mark.parametrize("is_its_copy_loaded", [False, True])
def test_a_library_that_it_needs_moves_with_it(native, old_python, tmp_path, is_its_copy_loaded):
    """The helper by itself is content with the old copy, but it is called inside the other's region."""
    runtime = native.runtime("renamed")
    sources = {
        "helper": "#include <omp.h>\nint number(void) { return omp_get_thread_num(); }",
        "caller": """int number(void);
            int sum(void) { int n = 0;
                _Pragma("omp parallel num_threads(2) reduction(+:n)") { n += 1000 * number();
                    _Pragma("omp for schedule(runtime)") for (int i = 0; i < 9; i++) n++; }
                return n; }""",
    }
    for name, source in sources.items():
        run(*CC, "-c", "-fPIC", "-fopenmp", "-xc", "-", "-o", tmp_path / "code.o", input=source)
        needs = [*tmp_path.glob("*.so"), runtime, f"-Wl,-rpath,{runtime.parent}"]
        run(*CC, "-shared", "-o", tmp_path / f"{name}.so", tmp_path / "code.o", *needs)
    code = "import ctypes\n" + f"ctypes.CDLL({str(runtime)!r})\n" * is_its_copy_loaded
    code += f"print(ctypes.CDLL({str(tmp_path / 'caller.so')!r}).sum())"
    assert under_old_preload(native, old_python, code) == "1009\n"


@pytest.mark.parametrize("family", ["gnu", "renamed", "llvm", "intel"])
def test_code_that_is_not_split_runs(native, family):
    code = (
        f"import ctypes; print(ctypes.CDLL({str(native.library(family))!r}).team_count(ctypes.c_long(1000)))"
    )
    assert under_manager(native.python("gnu", "renamed"), "-I", "-c", code) == "1000\n"


def test_code_that_keeps_to_its_own_runtime_runs(native, old_python):
    late = f"ctypes.CDLL({str(native.library('renamed'))!r}, os.RTLD_DEEPBIND)"
    code = f"import ctypes, os; print({late}.team_count(ctypes.c_long(1000)))"
    assert under_old_preload(native, old_python, code) == "1000\n"


class TestMkl:
    """Left alone, MKL loads libiomp5 and calls it by names that a preloaded libgomp captures."""

    @pytest.fixture
    def mkl(self):
        need_cores(2)
        if "OMPPLACE_TEST_MKL" not in os.environ:
            pytest.skip("OMPPLACE_TEST_MKL does not name a prefix with mkl 2021.1.1")
        return Path(os.environ["OMPPLACE_TEST_MKL"], "lib")

    @pytest.fixture
    def product(self, mkl, tmp_path):
        """Code that is out of any survey's sight, and finds MKL by its own run path."""
        path = tmp_path / "unseen/product.so"
        path.parent.mkdir()
        link = [f"-L{mkl}", "-l:libmkl_rt.so.1", f"-Wl,--disable-new-dtags,-rpath,{mkl}"]
        subprocess.run([*CC, "-shared", "-fPIC", "-o", path, PROGRAMS / "mkl_mean.c", *link], check=True)
        return f"import ctypes; print(ctypes.CDLL({str(path)!r}, ctypes.RTLD_GLOBAL).mean(600))"

    def test_outside_the_installation(self, native, mkl, product):
        command = [native.python("gnu", "renamed"), "-I", "-c", product]
        assert run(*command, env={"LD_PRELOAD": native.runtime("gnu")}).stdout != "600\n"
        for env in ({}, {"LD_LIBRARY_PATH": mkl}, {"MKL_THREADING_LAYER": "INTEL"}):
            assert (
                ompplace("run", "--", *command, env=env).stdout == under_manager(*command, env=env) == "600\n"
            )

    def test_a_program_that_chooses_intels_layer_as_it_runs(self, native, product):
        code = f"import os; os.environ['MKL_THREADING_LAYER'] = 'INTEL'; {product}"
        command = [native.python("gnu", "renamed"), "-I", "-c", code]
        users = ompplace("run", "--", *command, env={"LD_PRELOAD": native.runtime("gnu")})
        assert under_manager(*command) == users.stdout == "600\n"

    def test_in_a_project_under_uv(self, native, mkl, product, tmp_path):
        uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if not uv:
            pytest.skip("needs uv")
        site = native.make_venv(tmp_path / ".venv", ["gnu"])
        (site / "mkl-1.dist-info").mkdir()
        (site / "mkl-1.dist-info/METADATA").write_text("Name: mkl\nVersion: 1\n")
        (site / "on_gnu-1.0.dist-info/METADATA").write_text("Name: on_gnu\nVersion: 1.0\n")
        (site / "mkl-1.dist-info/RECORD").write_text(
            "".join(f"{os.path.relpath(p, site)},,\n" for p in mkl.glob("*.so*"))
        )
        with_six = [uv, "run", "--quiet", "--no-project", "--with", "six", "--", *OMPPLACE]
        assert (
            run(
                *with_six,
                "run",
                "--",
                "python",
                "-c",
                product,
                cwd=tmp_path,
                env={"VIRTUAL_ENV": tmp_path / ".venv"},
            ).stdout
            == "600\n"
        )
        shown = run(
            *with_six, "show", "--json", "--", "python", cwd=tmp_path, env={"VIRTUAL_ENV": tmp_path / ".venv"}
        )
        found = json.loads(shown.stdout)["runtime"]["found"]
        assert not any(each["chosen"] for each in found)
        assert any("libmkl_intel_thread" in each["reason"] for each in found)
