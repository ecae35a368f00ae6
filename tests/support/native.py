"""Compiles real OpenMP code, and lays it out as wheels do."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.running import PROGRAMS

CC = os.environ.get("CC", "gcc").split()
# The same length as libgomp.so.1, so that a copy can be renamed in place, as auditwheel renames them.
RENAMED = {"old": "libgomp-a.so", "renamed": "libgomp-b.so", "third": "libgomp-c.so"}


def find_runtime(family):
    name = {"gnu": "libgomp.so.1", "llvm": "libomp.so.5", "intel": "libiomp5.so"}[family]
    if family == "intel":
        found = Path(sys.prefix, "lib", name)
    else:
        found = Path(subprocess.check_output([*CC, f"-print-file-name={name}"], text=True).strip())
    return found.resolve() if found.is_absolute() and found.exists() else None


class Native:
    """Each thing is built on first use, and kept in `root`, which a slow guest can share."""

    def __init__(self, root):
        self.root = Path(root)

    def _compile(self, target, *arguments):
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([*CC, "-O1", "-o", str(target), *map(str, arguments)], check=True)
        return target

    def runtime(self, family):
        """A runtime in a folder of its own. Those in RENAMED are libgomp as wheels ship it."""
        folder = self.root / family
        if not folder.exists():
            source = find_runtime("gnu" if family in RENAMED else family)
            if source is None:
                pytest.skip(f"the {family} OpenMP runtime is not installed")
            content, name = source.read_bytes(), {"gnu": "libgomp.so.1", "llvm": "libomp.so.5"}.get(family)
            if family in RENAMED:
                name = RENAMED[family]
                content = content.replace(b"libgomp.so.1\0", name.encode() + b"\0")
            if family == "old":  # without these versions it is GCC 8's, in effect
                content = content.replace(b"GOMP_5.", b"XOMP_5.").replace(b"GOMP_6.", b"XOMP_6.")
                content = content.replace(b"maybe_nonmonotonic", b"never_nonmonotonic")
            folder.mkdir(parents=True)
            (folder / (name or "libiomp5.so")).write_bytes(content)
        return next(folder.iterdir())

    def object(self, name):
        return self._compile(self.root / f"{name}.o", "-c", "-fPIC", "-fopenmp", PROGRAMS / f"{name}.c")

    def library(self, family):
        """team.c on one runtime; "gnu" is the system's."""
        runtime = self.runtime(family)
        link = ["-fopenmp"] if family == "gnu" else [runtime, f"-Wl,-rpath,$ORIGIN:$ORIGIN/{family}"]
        return self._compile(self.root / f"libteam-{family}.so", "-shared", self.object("team"), *link)

    def turns(self, family, flags=""):
        """turns.c on one copy of libgomp."""
        flags += " -DOLD" * (family == "old")
        name, runtime = re.sub(r"\W+", "-", f"turns {family} {flags}".strip()), self.runtime(family)
        code = ["-c", "-fPIC", "-fopenmp", *flags.split(), PROGRAMS / "turns.c"]
        link = ["-fopenmp"] if family == "gnu" else [runtime, f"-Wl,-rpath,$ORIGIN/{family}"]
        compiled = self._compile(self.root / f"{name}.o", *code)
        return self._compile(self.root / f"lib{name}.so", "-shared", compiled, *flags.split(), *link)

    def program(self, name="team_main", family="gnu"):
        link = ["-fopenmp"] if family == "gnu" else [self.runtime(family), f"-Wl,-rpath,$ORIGIN/{family}"]
        objects = [
            self.object(name),
            self.object("team"),
            *([self.move_counter()] if name == "regions" else []),
        ]
        return self._compile(self.root / f"{name}-{family}", *objects, *link, "-ldl", "-pthread")

    def constructor(self):
        return self._compile(
            self.root / "busy_constructor.so", "-shared", self.object("busy_constructor"), "-fopenmp"
        )

    def forgetful_mmap(self):
        return self._compile(self.root / "forgetful.so", "-shared", "-fPIC", PROGRAMS / "forgetful_mmap.c")

    def move_counter(self):
        return self._compile(self.root / "moves.so", "-shared", "-fPIC", PROGRAMS / "move_counter.c", "-ldl")

    def plain_program(self, name):
        """One that shows no OpenMP."""
        return self._compile(self.root / name, PROGRAMS / f"{name}.c", "-ldl", "-pthread")

    def python(self, *families):
        """The interpreter of a venv without ompplace, with a package `on_FAMILY` for each family."""
        folder = self.root / "-".join(("venv", *families))
        if not folder.exists():
            for family in families:
                self.library("gnu" if family == "old" else family)  # which may skip
            self.make_venv(folder, families)
        return folder / "bin/python"

    def make_venv(self, folder, families):
        venv.create(folder, symlinks=True)
        site = next(folder.glob("lib/python*/site-packages"))
        for family in families:
            files = {} if family == "old" else {f"on_{family}/libteam.so": self.library(family)}
            if family != "gnu":
                files[f"on_{family}/{self.runtime(family).name}"] = self.runtime(family)
            install(site, f"on_{family}", files)
        return site


def install(site, name, files):
    """As pip would leave it."""
    for target, source in files.items():
        (site / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, site / target)
    (site / f"{name}-1.0.dist-info").mkdir()
    (site / f"{name}-1.0.dist-info/RECORD").write_text("".join(f"{target},,\n" for target in files))


if __name__ == "__main__":  # builds ahead, for a guest
    native = Native(sys.argv[1])
    present = ["gnu", *(family for family in ("llvm", "intel") if find_runtime(family))]
    for family in present:
        native.program(family=family)
        native.program("tree", family)
        native.python(family)
        native.python(*dict.fromkeys([family, "gnu", "renamed"]))
    native.python("gnu", "old")
    native.python("renamed")
    for family in ("gnu", *RENAMED):
        native.turns(family)
    native.program("regions")
    native.program("earning")
    native.program("earning", "llvm")
    native.program("nests")
    native.program("member_starts")
    native.program("lawful")
    native.program("strides")
    native.program("temporaries")
    native.program("fork_beside_loader")
    native.plain_program("tree")
    native.plain_program("spinner")
    native.plain_program("hardened")
    native.constructor()
    native.forgetful_mmap()
