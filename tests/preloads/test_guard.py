"""Code that is loaded after the launch gives the right number, or is stopped before it computes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.native import CC, install
from support.running import OMPPLACE, PROGRAMS, need_cores, ompplace, run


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


def under_old_preload(native, python, code, **keywords):
    return ompplace("run", "--runtime", native.runtime("old"), "--", python, "-I", "-c", code, **keywords)


@pytest.mark.parametrize("binding", ["os.RTLD_NOW", "os.RTLD_LAZY"])
def test_code_that_needs_a_newer_runtime_is_stopped(native, old_python, binding):
    late = native.library("renamed")
    code = f"""
import ctypes, os
dlopen = ctypes.CDLL(None).dlopen
dlopen.restype = ctypes.c_void_p
late = ctypes.CDLL({str(late)!r}, handle=dlopen({bytes(late)!r}, {binding}))
print("loaded", flush=True)
print(late.team_count(ctypes.c_long(1000)))
"""
    assert run(old_python, "-c", code, env={"LD_PRELOAD": native.runtime("old")}).stdout == "loaded\n2000\n"
    done = under_old_preload(native, old_python, code, status=125)
    assert done.stdout == "loaded\n" and str(late) in done.stderr and "--runtime none" in done.stderr
    assert ompplace("run", "--runtime", "none", "--", old_python, "-c", code).stdout == "loaded\n1000\n"


def test_code_at_the_address_of_a_closed_library_is_checked(native, old_python, tmp_path):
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
    done = under_old_preload(native, old_python, code, status=125)
    assert done.stdout == "1000\n" and "runtime.so" in done.stderr


def test_code_that_only_joins_anothers_region_is_stopped(native, old_python, tmp_path):
    late, runtime = tmp_path / "orphan.so", native.runtime("renamed")
    words = ["-shared", "-o", late, native.object("orphan"), runtime, f"-Wl,-rpath,{runtime.parent}"]
    subprocess.run([*CC, *words], check=True)
    code = f"import ctypes as c; c.CDLL(None).GOMP_parallel(c.CDLL({str(late)!r}).orphan_loop, 0, 2, 0)"
    opener = f"import ctypes as c; c.CDLL({str(late)!r}); c.CDLL({str(tmp_path / 'content.so')!r}).idle()"
    for each in (code, opener):
        assert str(late) in under_old_preload(native, old_python, each, status=125).stderr


@pytest.mark.parametrize("family", ["gnu", "renamed", "llvm", "intel"])
def test_code_that_is_not_split_runs(native, family):
    code = (
        f"import ctypes; print(ctypes.CDLL({str(native.library(family))!r}).team_count(ctypes.c_long(1000)))"
    )
    done = ompplace("run", "--", native.python("gnu", "renamed"), "-I", "-c", code)
    assert (done.stdout, done.stderr) == ("1000\n", "")


def test_code_that_keeps_to_its_own_runtime_runs(native, old_python):
    late = f"ctypes.CDLL({str(native.library('renamed'))!r}, os.RTLD_DEEPBIND)"
    code = f"import ctypes, os; print({late}.team_count(ctypes.c_long(1000)))"
    assert under_old_preload(native, old_python, code).stdout == "1000\n"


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
            assert ompplace("run", "--", *command, env=env).stdout == "600\n"

    def test_a_program_that_chooses_intels_layer_as_it_runs_is_stopped(self, native, product):
        code = f"import os; os.environ['MKL_THREADING_LAYER'] = 'INTEL'; {product}"
        done = ompplace("run", "--", native.python("gnu", "renamed"), "-I", "-c", code, status=125)
        assert not done.stdout and "libmkl_intel_thread" in done.stderr and "--runtime none" in done.stderr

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
        runtime = json.loads(shown.stdout)["runtime"]
        assert runtime["preload"] is None and "libmkl_intel_thread" in runtime["reason"]
