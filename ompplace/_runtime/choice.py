"""Which runtime a launch preloads, and whether it can preload anything. `chooser.py` picks one."""

from __future__ import annotations

import os
import sys

from ompplace._linux import HAS_OTHER_ARCHITECTURE, HAS_OTHER_LIBC, IS_STATIC, linkage_of
from ompplace._protocol import OMP_PLACES, PRELOAD, preloads_in
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from ompplace._runtime.program import Program


class Found(Record):
    path: str
    family: str | None
    owner: str | None
    version: str | None
    chosen: bool
    reason: str


class Choice(Record):
    """`preload` is the runtime that will serve the worker, which the user may have preloaded already."""

    reason: str
    program: str = ""
    preload: str | None = None
    family: str | None = None
    is_users: bool = False
    accepts_preloads: bool = True
    found: tuple[Found, ...] = ()
    packages: tuple[str, ...] = ()  # a Python's .dist-info folders
    warnings: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "preload": self.preload,
            "reason": self.reason,
            "program": self.program,
            "found": [found._asdict() for found in self.found],
            "warnings": list(self.warnings),
        }


def users_preloads(environ: Mapping[str, str]) -> list[str]:
    """The entries of LD_PRELOAD that no ompplace further up has added."""
    ours = preloads_in(environ, PRELOAD)
    return [entry for entry in preloads_in(environ) if entry not in ours]


def without_runtime(program: Program, reason: str) -> Choice:
    """Reads no package."""
    obstacle = obstacle_to_preloads(program)
    return Choice(reason=obstacle or reason, program=program.path, accepts_preloads=not obstacle)


def obstacle_to_preloads(program: Program) -> str | None:
    """Why nothing at all can be preloaded, our own libraries included."""
    if sys.platform != "linux":
        return "preloading works only on Linux"
    for elf in program.elves:
        name, linkage = os.path.basename(elf.path), linkage_of(elf.path)
        if linkage == HAS_OTHER_ARCHITECTURE:
            return f"{name} is built for another architecture"
        if linkage == HAS_OTHER_LIBC:
            return f"{name} uses another C library"
        if any(needed.startswith(("libasan", "libtsan")) for needed in elf.needed):
            return f"{name} uses a sanitizer, which must be loaded first"
        if linkage == IS_STATIC and _has_a_runtime_inside(elf.path):
            return f"{name} is linked statically"
    return None


def _has_a_runtime_inside(path: str) -> bool:
    """A static program without one, such as many a wrapper, passes our libraries on to what it starts."""
    import mmap

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(OMP_PLACES.encode()) >= 0


def runs_on_musl() -> bool:
    # CPython 3.10 to 3.14 name their platform here. `sysconfig` says the same, but is slow to import.
    return "musl" in getattr(sys.implementation, "_multiarch", "")
