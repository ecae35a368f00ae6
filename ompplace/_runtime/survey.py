"""Gathers every runtime copy and every consumer within a program's reach."""

from __future__ import annotations

import os
import sys

from ompplace._protocol import (
    ACCESSORIES,
    FAMILIES,
    GNU,
    INTEL,
    KMP_FAMILIES,
    MKL_INTEL_LAYER,
    MKL_PREFIX,
    family_of,
)
from ompplace._runtime.loader import DAMAGED, Loader, Skip, own_folders
from ompplace._runtime.program import own_identity, resolved

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._elf import Elf
    from ompplace._runtime.program import Program

SYSTEM = "the system"
_EITHER_KMP = "llvm or intel"  # the family of code that calls one of the two without naming it
# Needed by nearly everything, and never a way to OpenMP: following them would only cost time.
_BASE_LIBRARIES = (
    "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libgcc_s.so.1 libstdc++.so.6 "
    "libz.so.1 ld-linux-x86-64.so.2 ld-linux-aarch64.so.1"
)


class Library:
    """A runtime copy or a consumer. `family` is the copy's own, or the one that the consumer needs."""

    def __init__(self, elf: Elf, owner: str, family: str) -> None:
        self.elf, self.owner, self.family = elf, owner, family
        self.path = elf.path
        self.name = os.path.basename(elf.path)
        self.needs = {v for name, versions in elf.version_needs.items() if family_of(name) for v in versions}
        self.highest: dict[str, str] = {}  # by prefix, once the rule has worked it out
        self._symbols: set[tuple[str, str | None]] | None = None

    def symbols(self) -> set[tuple[str, str | None]]:
        """The OpenMP symbols that a copy defines or a consumer needs. Raises ValueError or OSError."""
        if self._symbols is None:
            self._symbols = self.elf.symbols(family_of(self.elf.soname) is not None)
        return self._symbols

    def __str__(self) -> str:
        return f"{self.name} ({self.owner})"


def as_copy(elf: Elf, owner: str) -> Library | None:
    # By DT_SONAME: conda's libgomp.so.1 and Debian's libiomp5.so are links to libomp.
    family = family_of(elf.soname)
    return Library(elf, owner, family) if family else None


def as_consumer(elf: Elf, owner: str) -> Library | None:
    for name in elf.needed:
        family = family_of(name)
        if family and not os.path.basename(elf.path).startswith(ACCESSORIES):
            return Library(elf, owner, family)
    return None


class Survey:
    """`blind_spot` says why there may be consumers that are not listed.

    `stand_in` is a runtime of another family that the program finds under libgomp's name, as in conda.
    """

    def __init__(self, program: Program, wanted_family: str | None) -> None:
        self.copies: list[Library] = []
        self.consumers: list[Library] = []
        self.blind_spot: str | None = None
        self.packages: list[str] = []
        self.stand_in: Library | None = None
        self.loader = Loader(program.elves[-1].identity if program.elves else own_identity(), program.environ)
        self._others: list[tuple[Elf, str]] = []
        self._real_paths: set[str] = set()
        self._known = set(_BASE_LIBRARIES.split())
        if program.kind == "python":
            self._add_installation(program)
        elif program.kind == "native":
            self._add([program.elves[-1]], "the program")
            self._add(self.loader.follow([program.elves[-1]], self._known), "needed by the program")
        if program.kind != "python" and not self.consumers:
            self.blind_spot = f"{os.path.basename(program.path)} shows no OpenMP and may start any program"
        # Only then can there be code that calls libomp or libiomp5 without naming it, as MKL does.
        if wanted_family in KMP_FAMILIES or any(copy.family != GNU for copy in self.copies):
            self._add_unlinked_consumers()
        if any(consumer.family == GNU for consumer in self.consumers):
            self._add_mkl_on_the_library_path()
        self._judge_needs_by_the_file()
        for family in sorted({wanted_family or GNU, *(consumer.family for consumer in self.consumers)}):
            self._add_system(family, program, look_further=wanted_family is not None)

    def _add(self, elves: list[Elf], owner: str, offer_copies: bool = True) -> None:
        for elf in elves:
            copy = as_copy(elf, owner)
            if copy is None:
                consumer = as_consumer(elf, owner)
                if consumer:
                    self.consumers.append(consumer)
                else:
                    self._others.append((elf, owner))
                continue
            if offer_copies and copy.family != GNU and family_of(elf.path) == GNU:
                self.stand_in = copy
            if offer_copies and (real := resolved(elf.path)) not in self._real_paths:
                self._real_paths.add(real)
                if real.startswith(("/usr/lib", "/lib")) and "-packages/" not in real:
                    copy.owner = SYSTEM
                if ".." in copy.path:
                    copy.path = real
                self.copies.append(copy)

    def _add_installation(self, program: Program) -> None:
        from ompplace._runtime.installation import Installation

        installation = Installation(program)
        self.blind_spot, self.packages = installation.blind_spot, installation.distributions
        interpreter = program.elves[-1]
        inherited = [] if interpreter.runpath else own_folders(interpreter, interpreter.rpath)
        # Anyone may have put a file beside a script in /tmp. It must be served, but is never preloaded.
        for files, trusted in ((installation.installed, True), (installation.loose, False)):
            roots = [elf for elf in map(self.loader.read, files) if elf]
            self._known.update([elf.path.rpartition("/")[2] for elf in roots])
            self._others += [(elf, files[elf.path]) for elf in roots if not elf.mentions_openmp]
            for elf in roots:
                if elf.mentions_openmp:
                    self._add([elf], files[elf.path], trusted)
            self._add(self.loader.follow(roots, self._known, inherited), "needed by a package", trusted)

    def _judge_needs_by_the_file(self) -> None:
        """Under conda, and on Debian, the name of libiomp5 is a link to libomp."""
        for consumer in (each for each in self.consumers if each.family in KMP_FAMILIES):
            elf, folder = consumer.elf, os.path.dirname(consumer.path)
            names = [name for name in elf.needed if family_of(name)]
            runpath = own_folders(elf, elf.runpath) if names else [folder]  # MKL looks beside itself.
            name = (names or FAMILIES[consumer.family].sonames)[0]
            found = self.loader.find(name, () if elf.runpath else own_folders(elf, elf.rpath), runpath)
            consumer.family = (found and family_of(found.soname)) or consumer.family

    def wrapper_of_regions(self) -> str | None:
        """A library that defines a runtime's entry points in order to pass them on, as profilers do."""
        for elf in [elf for elf, _ in self._others] + [each.elf for each in self.consumers]:
            try:
                if any(name.startswith(("GOMP_parallel", "__kmpc_fork")) for name, _ in elf.symbols(True)):
                    return os.path.basename(elf.path)
            except (OSError, ValueError):
                continue
        return None

    def _add_unlinked_consumers(self) -> None:
        for elf, owner in self._others:
            library = Library(elf, owner, INTEL if MKL_PREFIX in elf.path else _EITHER_KMP)
            try:
                calls = not library.name.startswith(ACCESSORIES) and library.symbols()
            except (OSError, ValueError) as error:
                self.loader.skipped[elf.path] = Skip(cause=DAMAGED, detail=str(error))
                continue
            if calls and any(name == "__kmpc_fork_call" for name, _ in calls):
                self.consumers.append(library)

    def _add_mkl_on_the_library_path(self) -> None:
        """As after `module load mkl`. No file names this layer: MKL loads it as it runs."""
        for folder in self.loader.library_path:
            try:
                names = [name for name in os.listdir(folder) if name.startswith(MKL_INTEL_LAYER)]
            except OSError:
                continue
            elves = filter(None, (self.loader.read(f"{folder}/{name}") for name in names))
            self.consumers += [Library(elf, "LD_LIBRARY_PATH", INTEL) for elf in elves]

    def _add_system(self, family: str, program: Program, look_further: bool) -> None:
        for name in FAMILIES[family].sonames if family in FAMILIES else ():
            found = {SYSTEM: self.loader.find_in_system(name), "LD_LIBRARY_PATH": self.loader.find(name)}
            if look_further and program.kind != "python":
                # A native program has no packages, so the runtime asked for may be the launcher's.
                for prefix in (sys.prefix, *map(program.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
                    if prefix:
                        found[prefix] = self.loader.read(f"{prefix}/lib/{name}")
            for owner, elf in found.items():
                if elf:
                    self._add([elf], owner)
