"""The OpenMP runtimes that a process has mapped, the files that call them, and which copies serve."""

import os
import re
from collections.abc import Mapping, Sequence

from ompplace import _protocol as protocol
from ompplace._check.bindings import Bindings
from ompplace._check.process import NO_FILE, PASSED_OVER, SPLIT, Copy, Process, Runtimes
from ompplace._elf import Elf, read_elf
from ompplace._process import procfs
from ompplace._runtime.installation import distribution_name
from ompplace._runtime.rule import CLASH, LACKING, objection, version_of
from ompplace._runtime.survey import SYSTEM, Library, as_consumer, as_copy

_DELETED = " (deleted)"
_HUGE_PAGE = 2 << 20
_LEFT_BESIDE_LIBC = 256 << 10  # of a gap of one huge page


class Libraries:
    """Reads each file once, however many processes map it."""

    def __init__(self) -> None:
        self._elves: dict[tuple[int, int], Elf | None] = {}
        self._owners: dict[str, str] = {}

    def of(self, process: Process, folder: str, inherited: Sequence[str]) -> Runtimes:
        """`inherited` is the LD_PRELOAD of an ancestor, for a process that has wiped its own."""
        root = procfs.path_in(folder, "/").rstrip("/")
        copies, consumers, libraries = [], [], {}
        for path, addresses in process.files.items():
            deleted = path.endswith(_DELETED)
            elf = self._read(procfs.path_of_mapping(process.pid, addresses) if deleted else root + path)
            name = os.path.basename(path.removesuffix(_DELETED))
            if family := protocol.family_of(elf.soname if elf else name):
                copy = Copy(path, family, self._owner(root, path), names=(name,))
                if elf and (library := as_copy(elf, copy.owner)):
                    copy.version, copy.names = version_of(library), (name, elf.soname or name)
                    libraries[path] = library
                copies.append(copy)
            elif elf and (consumer := as_consumer(elf, "")):
                consumer.owner, consumer.path, consumer.name = self._owner(root, path), path, name
                consumers.append(consumer)
        runtimes = Runtimes(
            copies=copies,
            callers={each.path: list(filter(protocol.family_of, each.elf.needed)) for each in consumers},
            unloaded=_unloaded(process.variables, copies, folder),
            is_guess=process.is_wiped and protocol.LD_PRELOAD not in process.variables,
        )
        needed = _named(copies, [name for each in consumers for name in each.elf.needed])
        linked = _named(
            copies, [name for each in consumers if each.elf.interpreter for name in each.elf.needed]
        )
        entries = inherited if runtimes.is_guess else protocol.preloads_in(process.variables)
        preloaded = [found for entry in entries if (found := _find(entry, copies, folder))]
        if runtimes.is_guess:
            early = [copy for copy in _loaded_first(copies, process.files) if copy not in linked]
            # A large file is aligned, and a copy that a library needs later may fill the gap beside it.
            preloaded = [copy for copy in early if copy not in needed] or early or preloaded
        # A preload, or the program's own copy, comes first in every lookup and so serves all.
        first = (preloaded or linked)[:1]
        in_use = [copy for copy in copies if copy in needed or copy.path not in libraries]
        if first and consumers:
            in_use = first + [copy for copy in in_use if copy.family not in (protocol.GNU, first[0].family)]
        elif not consumers and len(process.threads) > 1:
            in_use = first or copies[:1]  # called through dlsym, as by MKL or ctypes
        for copy in copies:
            copy.is_preloaded, copy.is_in_use = copy in preloaded, copy in in_use
        copies.sort(key=lambda copy: copy not in first)
        _find_pools(runtimes, process, folder, consumers, needed)
        if preloaded and preloaded[0].path in libraries:
            unsafe = objection(libraries[preloaded[0].path], consumers)
            # Our library mends calls that would split. Once a process has ended, its files seem damaged.
            if unsafe and unsafe.cause in (CLASH, *([] if process.has_our_library else [LACKING])):
                runtimes.objection = str(unsafe)
        return runtimes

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


def _find_pools(
    runtimes: Runtimes, process: Process, folder: str, consumers: list[Library], needed: list[Copy]
) -> None:
    """Where the process's memory can be read, that corrects what its files suggest."""
    shared: dict[str, int] = {}
    if len(runtimes.copies) > 1:
        bindings, paths = Bindings(folder), [copy.path for copy in runtimes.copies]
        shared = bindings.shared_pools()
        try:
            reached = {each.path: bindings.runtimes_of(each.path, each.elf, paths) for each in consumers}
        except (OSError, ValueError):
            reached = {}
        runtimes.splits = {path: calls for path, calls in reached.items() if len(calls) > 1}
        is_known = bool(reached) and all(reached.values())  # Not if a file is unbound, or calls our stubs.
        for copy in runtimes.copies:
            if is_known and copy.family == protocol.GNU:
                copy.is_in_use = any(copy.path in calls for calls in reached.values())
            elif (
                process.has_our_library and runtimes.preloaded and copy in needed and copy.path not in shared
            ):
                copy.is_in_use = True
    pools: dict[int | str, int] = {}
    for copy in runtimes.copies:
        if copy.is_in_use or (copy in needed and copy.path in shared):
            copy.pool = pools.setdefault(shared.get(copy.path, copy.path), len(pools))


def _named(copies: list[Copy], names: list[str]) -> list[Copy]:
    return [copy for copy in copies if any(name in names for name in copy.names)]


def _unloaded(variables: Mapping[str, str], copies: list[Copy], folder: str) -> dict[str, str]:
    unloaded = {}
    for path in map(str.strip, re.split(r":| +(?=/)", variables.get(protocol.LD_PRELOAD, ""))):
        pieces = path.split()
        if pieces[1:] and "/" in pieces[0] and not os.path.isfile(procfs.path_in(folder, pieces[0])):
            unloaded[path] = SPLIT
            continue
        for entry in filter(protocol.family_of, pieces):
            if not _find(entry, copies, folder):
                exists = "/" in entry and os.path.exists(procfs.path_in(folder, entry))
                unloaded[entry] = PASSED_OVER if exists else NO_FILE
    return unloaded


def _loaded_first(copies: list[Copy], files: Mapping[str, str]) -> list[Copy]:
    """The loader maps preloads before libc, so they lie between itself and that."""

    def address(path: str) -> int:
        return int(files[path].partition("-")[0], 16)

    ends = [address(path) for path in files if re.search(r"/(ld|libc)(64)?[-.][^/]*so[^/]*$", path)]
    if not ends:
        return []
    below = [start for start in map(address, files) if start < min(ends) - _LEFT_BESIDE_LIBC]
    # A large file is aligned, and libc itself may fill the gap above it.
    aligned = [start for start in sorted(below)[-1:] if start % _HUGE_PAGE == 0]
    lowest = min(ends + aligned)
    return [copy for copy in copies if lowest <= address(copy.path) < max(ends)]


def _find(entry: str, copies: list[Copy], folder: str) -> Copy | None:
    """The mapped copy that an entry of LD_PRELOAD gave."""
    if "/" not in entry:
        return next((copy for copy in copies if entry in copy.names), None)
    path = procfs.path_in(folder, entry)
    for copy in copies:
        try:
            if os.path.samefile(path, procfs.path_in(folder, copy.path)):
                return copy
        except OSError:
            # Deleted, or named from a folder that the process has left, or through a link that only it sees.
            if os.path.basename(entry) in copy.names and (copy.path.endswith(_DELETED) or entry[0] != "/"):
                return copy
    # A link with an absolute target resolves in our mount namespace, and a link's name may be any.
    target = os.path.basename(os.readlink(path)) if os.path.islink(path) else None
    return next((copy for copy in copies if target in copy.names), None)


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
