"""Finds a needed library where the dynamic loader would."""

from __future__ import annotations

import os

from ompplace._elf import Elf, read_elf
from ompplace._protocol import family_of
from ompplace._record import Record
from ompplace._runtime.program import absolute, resolved

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
NOT_ELF, FOREIGN, UNREADABLE, DAMAGED = "not ELF", "foreign", "unreadable", "damaged"
_WORDING = {
    NOT_ELF: "it is not an ELF file",
    FOREIGN: "it is built for another architecture",
    UNREADABLE: "it cannot be read: {}",
    DAMAGED: "it is damaged: {}",
}


class Skip(Record):
    """Why a file was passed over. `detail` is the error's own text."""

    cause: str
    detail: str = ""

    def __str__(self) -> str:
        return _WORDING[self.cause].format(self.detail)


def own_folders(elf: Elf, search_path: str | None) -> list[str]:
    """The folders of one of a file's run paths."""
    if not search_path:
        return []
    # A program's $ORIGIN is where it really is; a library's, where it was found.
    origin = os.path.dirname(resolved(elf.path) if elf.interpreter else elf.path)
    folders = []
    for folder in search_path.split(":"):
        if "${" in folder:
            for token in ("ORIGIN", "LIB", "PLATFORM"):
                folder = folder.replace(f"${{{token}}}", f"${token}")
        if "$LIB" in folder or "$PLATFORM" in folder:
            machine = os.uname().machine
            folder = folder.replace("$PLATFORM", machine)
            folders += [folder.replace("$LIB", lib) for lib in (f"lib/{machine}-linux-gnu", "lib64", "lib")]
        else:
            folders.append(folder)
    return [folder.replace("$ORIGIN", origin) or "." for folder in folders]


class Loader:
    """Searches for one architecture. `skipped` says why a file that it met was passed over."""

    def __init__(self, identity: tuple[int, int, int], environ: Mapping[str, str]) -> None:
        self.identity = identity
        library_path = environ.get("LD_LIBRARY_PATH", "").replace(";", ":")
        self.library_path = [folder or "." for folder in library_path.split(":")] if library_path else []
        self.skipped: dict[str, Skip] = {}
        self._files: dict[str, Elf | None] = {}
        self._cache: bytes | None = None

    def read(self, path: str) -> Elf | None:
        if path in self._files:
            return self._files[path]
        try:
            elf = read_elf(path)
            if elf is None:
                if family_of(path):
                    self.skipped[path] = Skip(cause=NOT_ELF)
            elif elf.identity != self.identity:
                self.skipped[path], elf = Skip(cause=FOREIGN), None
        except (FileNotFoundError, NotADirectoryError):
            elf = None
        except OSError as error:
            self.skipped[path], elf = Skip(cause=UNREADABLE, detail=str(error.strerror)), None
        except ValueError as error:
            self.skipped[path], elf = Skip(cause=DAMAGED, detail=str(error)), None
        self._files[path] = elf
        return elf

    def find(self, name: str, rpath: Sequence[str] = (), runpath: Sequence[str] = ()) -> Elf | None:
        if "/" in name:
            return self.read(absolute(name))
        for folder in (*rpath, *self.library_path, *runpath):
            elf = self.read(f"{folder}/{name}")
            if elf:
                return elf
        return self.find_in_system(name)

    def find_in_system(self, name: str) -> Elf | None:
        for path in self._system_paths(name):
            elf = self.read(path)
            if elf:
                return elf
        return None

    def _system_paths(self, name: str) -> Iterator[str]:
        if self._cache is None:
            try:
                with open("/etc/ld.so.cache", "rb", buffering=0) as file:
                    self._cache = file.read()
            except OSError:
                self._cache = b""
        # Every format of the cache holds whole paths as C strings, in the order of ldconfig's search.
        tail = os.fsencode(f"/{name}\0")
        at = self._cache.find(tail)
        while at >= 0:
            path = os.fsdecode(self._cache[self._cache.rfind(b"\0", 0, at) + 1 : at + len(tail) - 1])
            if path.startswith("/") and "/glibc-hwcaps/" not in path:
                yield path
            at = self._cache.find(tail, at + 1)
        for folder in (f"/usr/lib/{os.uname().machine}-linux-gnu", *_DEFAULT_FOLDERS):
            yield f"{folder}/{name}"

    def follow(self, roots: Sequence[Elf], known: set[str], inherited: Sequence[str] = ()) -> list[Elf]:
        """All that the roots need, breadth first, leaving out the names in `known`, which grows."""
        queue, found = [(elf, inherited) for elf in roots], []
        for elf, above in queue:
            if known.issuperset(elf.needed):
                continue
            # RPATH serves everything loaded below it. RUNPATH serves only its file, and turns RPATH off.
            chain = above if elf.runpath else [*own_folders(elf, elf.rpath), *above]
            runpath = own_folders(elf, elf.runpath)
            for name in elf.needed:
                library = None if name in known else self.find(name, () if elf.runpath else chain, runpath)
                if library:
                    known.add(name)
                    found.append(library)
                    queue.append((library, chain))
        return found
