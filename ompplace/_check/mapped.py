"""The OpenMP runtimes that a process has mapped, the files that call them, and which copies serve."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ompplace import _protocol as protocol
from ompplace._check.process import Process
from ompplace._elf import Elf, read_elf
from ompplace._process import procfs
from ompplace._record import Record
from ompplace._runtime.installation import distribution_name
from ompplace._runtime.rule import version_of
from ompplace._runtime.survey import SYSTEM, Library, as_consumer, as_copy

_DELETED = " (deleted)"
_HUGE_PAGE = 2 << 20
_LEFT_BESIDE_LIBC = 256 << 10  # of a gap of one huge page


class Copy(Record):
    """`path` is as the process sees it. `library` is None if the file can no longer be read."""

    path: str
    family: str
    owner: str
    version: str | None
    library: Library | None

    @property
    def names(self) -> set[str | None]:
        soname = self.library.elf.soname if self.library else None
        return {os.path.basename(self.path.removesuffix(_DELETED)), soname}

    def __str__(self) -> str:
        return f"{self.path} ({self.owner})"


class Mapped(Record):
    copies: list[Copy]
    consumers: list[Library]
    preloaded: list[Copy]
    unloaded: list[str]  # the runtimes in LD_PRELOAD that are not mapped
    in_use: list[Copy]
    is_guess: bool  # `preloaded` is, since LD_PRELOAD cannot be seen


class Libraries:
    """Reads each file once, however many processes map it."""

    def __init__(self) -> None:
        self._elves: dict[tuple[int, int], Elf | None] = {}
        self._owners: dict[str, str] = {}

    def of(self, process: Process, inherited: Sequence[str] = ()) -> Mapped:
        """`inherited` is the LD_PRELOAD of an ancestor, for a process that has wiped its own."""
        root = procfs.path_in(process.folder, "/").rstrip("/")
        copies, consumers, linked = [], [], []
        for path, addresses in process.files.items():
            deleted = path.endswith(_DELETED)
            elf = self._read(procfs.path_of_mapping(process.pid, addresses) if deleted else root + path)
            family = protocol.family_of(elf.soname if elf else path.removesuffix(_DELETED))
            if family:
                owner = self._owner(root, path)
                library = as_copy(elf, owner) if elf else None
                version = version_of(library) if library else None
                copies.append(Copy(path=path, family=family, owner=owner, version=version, library=library))
            elif elf and (consumer := as_consumer(elf, "")):
                consumer.owner, consumer.path = self._owner(root, path), path
                consumer.name = os.path.basename(path)
                consumers.append(consumer)
                linked += elf.needed if elf.interpreter else []
        preloaded, unloaded = [], []
        pieces = [piece for path in split_preloads(process) for piece in path.split()]
        for entry in process.preloads:
            if entry in pieces:
                continue
            if copy := _find(entry, copies, process):
                preloaded.append(copy)
            elif protocol.family_of(entry):
                unloaded.append(entry)
        needed = {name for consumer in consumers for name in consumer.elf.needed}
        is_guess = process.is_wiped and protocol.LD_PRELOAD not in process.variables
        if is_guess:
            named = [copy for entry in inherited if (copy := _find(entry, copies, process))]
            early = [copy for copy in _loaded_first(copies, process) if copy.names.isdisjoint(linked)]
            # A large file is aligned, and a copy that a library needs later may fill the gap beside it.
            preloaded = [copy for copy in early if copy.names.isdisjoint(needed)] or early or named
        # A preload, or the program's own copy, comes first in every lookup and so serves all.
        first = preloaded[:1] or [copy for copy in copies if not copy.names.isdisjoint(linked)][:1]
        in_use = [copy for copy in copies if not copy.names.isdisjoint(needed) or not copy.library]
        if first and consumers:
            in_use = first + [
                c for c in in_use if c is not first[0] and c.family not in (protocol.GNU, first[0].family)
            ]
        elif not consumers and len(process.threads) > 1:
            in_use = first or copies[:1]  # called through dlsym, as by MKL or ctypes
        return Mapped(
            copies=copies,
            consumers=consumers,
            preloaded=preloaded,
            unloaded=unloaded,
            in_use=in_use,
            is_guess=is_guess,
        )

    def _read(self, path: str) -> Elf | None:
        try:
            status = os.stat(path)
            key = (status.st_dev, status.st_ino)
            if key not in self._elves:
                self._elves[key] = read_elf(path)
            return self._elves[key]
        except (OSError, ValueError):
            return None

    def _owner(self, root: str, path: str) -> str:
        site, found, inside = path.removesuffix(_DELETED).rpartition("-packages/")
        if not found and os.path.isdir(f"{root}{path.rpartition('/lib/')[0]}/conda-meta"):
            return "conda"
        if not found:
            return SYSTEM if path.startswith(("/usr/lib", "/lib")) else "no package"
        key = f"{site}-packages/{inside.partition('/')[0]}"
        if key not in self._owners:
            self._owners[key] = _distribution(f"{root}{site}-packages", inside)
        return self._owners[key]


def split_preloads(process: Process) -> list[str]:
    """The paths in LD_PRELOAD that have a space, at which the loader cuts them."""
    entries = re.split(r":| +(?=/)", process.variables.get(protocol.LD_PRELOAD, ""))
    return [
        entry
        for entry in map(str.strip, entries)
        if " " in entry
        and "/" in entry.split()[0]
        and not os.path.isfile(procfs.path_in(process.folder, entry.split()[0]))
    ]


def _loaded_first(copies: list[Copy], process: Process) -> list[Copy]:
    """The loader maps preloads before libc, so they lie between itself and that."""

    def address(path: str) -> int:
        return int(process.files[path].partition("-")[0], 16)

    ends = [address(path) for path in process.files if re.search(r"/(ld|libc)(64)?[-.][^/]*so[^/]*$", path)]
    if not ends:
        return []
    below = [start for start in map(address, process.files) if start < min(ends) - _LEFT_BESIDE_LIBC]
    # A large file is aligned, and libc itself may fill the gap above it.
    aligned = [start for start in sorted(below)[-1:] if start % _HUGE_PAGE == 0]
    lowest = min(ends + aligned)
    return [copy for copy in copies if lowest <= address(copy.path) < max(ends)]


def _find(entry: str, copies: list[Copy], process: Process) -> Copy | None:
    """The mapped copy that an entry of LD_PRELOAD gave."""
    if "/" not in entry:
        return next((copy for copy in copies if entry in copy.names), None)
    for copy in copies:
        try:
            if os.path.samefile(
                procfs.path_in(process.folder, entry), procfs.path_in(process.folder, copy.path)
            ):
                return copy
        except OSError:
            # Deleted, or named from a folder that the process has left, or through a link that only it sees.
            if os.path.basename(entry) in copy.names and (copy.path.endswith(_DELETED) or entry[0] != "/"):
                return copy
    # A link with an absolute target resolves in our mount namespace, and a link's name may be any.
    links = os.path.islink(procfs.path_in(process.folder, entry)) and os.path.basename(
        os.readlink(procfs.path_in(process.folder, entry))
    )
    return next((copy for copy in copies if links and links in copy.names), None)


def _distribution(site: str, inside: str) -> str:
    top = inside.partition("/")[0].removesuffix(".libs")
    try:
        names = [name for name in os.listdir(site) if name.endswith(".dist-info")]
        for name in sorted(names, key=lambda name: not name.lower().startswith(f"{top.lower()}-")):
            with open(f"{site}/{name}/RECORD", "rb") as file:
                if os.fsencode(f"\n{inside},") in b"\n" + file.read():
                    return distribution_name(name)
    except OSError:
        pass
    return top
