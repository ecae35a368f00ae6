"""Declares what is compiled. The metadata is in pyproject.toml."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# isort: split
# setuptools supplies these.
from distutils.ccompiler import new_compiler
from distutils.command.build_scripts import build_scripts
from distutils.sysconfig import customize_compiler

CYTHON_MODULES = ["_cpuset", "_mask", "_tree", "_sysfs", "_core", "_cores", "_elf", "_linux", "_locks"]
PROTOCOL = runpy.run_path("ompplace/_protocol.py")
NATIVE = Path("ompplace/_native")
NATIVE_FILES = sorted(map(str, NATIVE.glob("*.[ch]")))
USE_NATIVE_FILES = ["_cores", "_linux", "_locks"]
PRELOAD = PROTOCOL["WORKER_LIBRARY"].removesuffix(".so")


class BuildExt(build_ext):
    """Builds the preload as a plain shared library: any program loads it, not only Python."""

    def get_ext_filename(self, fullname: str) -> str:
        parts = fullname.split(".")
        if parts[-1] == PRELOAD:
            return os.path.join(*parts) + ".so"
        return super().get_ext_filename(fullname)

    def get_libraries(self, ext: Extension) -> list[str]:
        return ext.libraries if ext.name.split(".")[-1] == PRELOAD else super().get_libraries(ext)

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()  # an editable install drops it from `options`
        if sys.platform == "linux":
            # The builder's Python adds its own folder as a run path, which must not reach a wheel.
            self.compiler.linker_so = [word for word in self.compiler.linker_so if "-rpath" not in word]
        super().build_extensions()


class BuildCommand(build_scripts):
    """Compiles the `ompplace` command, where a script would be copied."""

    def run(self) -> None:
        compiler = new_compiler()
        customize_compiler(compiler)
        compiler.linker_exe = compiler.compiler_so  # The link needs the user's CFLAGS too.
        folder = self.get_finalized_command("build").build_temp
        objects = compiler.compile(self.scripts, folder, include_dirs=["build/protocol"])
        compiler.link_executable(objects, "ompplace", self.build_dir, extra_postargs=["-s"])


# Level 0 is for debuggers and sanitizers, and compiles in a third of the time.
level = os.environ.get("OMPPLACE_OPTIMIZE", "2")
flags = [] if sys.platform == "win32" else [f"-O{level}", "-g0"]
extensions = cythonize(
    [
        Extension(
            f"ompplace.{name}",
            [f"ompplace/{name}.pyx"],
            include_dirs=["ompplace", "build/protocol"],
            depends=["ompplace/_platform.h", *(NATIVE_FILES if name in USE_NATIVE_FILES else ())],
            extra_compile_args=flags,
        )
        for name in CYTHON_MODULES
    ],
    build_dir="build/cython",
    compiler_directives={
        "language_level": 3,
        "cdivision": True,
        "auto_pickle": False,
        "freethreading_compatible": True,
    },
)
if sys.platform == "linux":
    subprocess.run([sys.executable, "ompplace/_native/write_header.py", "build/protocol"], check=True)
    extensions.append(
        Extension(
            f"ompplace.{PRELOAD}",
            sorted(map(str, NATIVE.glob("*.c"))),
            include_dirs=["build/protocol"],
            depends=["ompplace/_protocol.py", *map(str, NATIVE.glob("*.h"))],
            extra_link_args=[
                f"-Wl,-soname,{PRELOAD}.so",
                "-Wl,-z,now",  # Binding a symbol late takes kilobytes of stack, which may be a signal's.
                "-Wl,-z,noseparate-code",  # Two mappings fewer, for every program of an activated shell.
            ],
            libraries=["dl", "pthread"],
            extra_compile_args=[
                *flags,
                *(["-g"] if level == "0" else []),
                "-fvisibility=hidden",
                "-Wall",
                "-Wextra",
            ],
        )
    )

script = PROTOCOL["PYTHON_COMMAND"] if sys.platform == "linux" else "ompplace"
setup(
    ext_modules=extensions,
    scripts=["ompplace/cli/command.c"] if sys.platform == "linux" else [],
    entry_points={
        "console_scripts": [f"{script} = ompplace.cli:main"],
        "vllm.general_plugins": ["ompplace = ompplace._vllm:register"],
    },
    cmdclass={"build_ext": BuildExt, "build_scripts": BuildCommand},
)
