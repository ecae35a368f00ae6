"""A machine's files from a tar archive, held in memory and never unpacked."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import posixpath
import tarfile
import zlib

from ompplace._errors import TopologyError
from ompplace._tree import MAX_FILE_SIZE, Tree

MAX_ARCHIVE = 32 << 20
MAX_UNPACKED = 256 << 20
MAX_ENTRIES = 250_000


class ArchiveTree(Tree):
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.folders: dict[str, set[str]] = {}
        self.top = ""

    def enter(self, path: str) -> None:
        """List `path` in its folder, and that in its own."""
        while path:
            path, _, name = path.rpartition("/")
            known = path in self.folders and self.folders[path]
            self.folders.setdefault(path, set()).add(name)
            if known:
                break

    def _resolve(self, path: str, follow_last: bool = True) -> str:
        done, steps, hops = self.top, path.split("/")[::-1], 0
        while steps and hops < 40:
            step = steps.pop()
            if step == "..":
                done = done if done == self.top else done.rpartition("/")[0]
            elif step not in ("", "."):
                inner = f"{done}/{step}" if done else step
                target = self.links.get(inner) if steps or follow_last else None
                if target is None:
                    done = inner
                else:
                    done, hops = self.top if target.startswith("/") else done, hops + 1
                    steps += target.split("/")[::-1]
        return done

    def read(self, path: str) -> bytes | None:
        found = self._resolve(path)
        content = self.files.get(found)
        if found in self.folders or (content and len(content) > MAX_FILE_SIZE and path[:5] != "proc/"):
            raise OSError(f"{path} is unreadable or oversized")
        return content

    def names(self, path: str) -> list[str] | None:
        names = self.folders.get(self._resolve(path))
        return None if names is None else sorted(names)

    def link(self, path: str) -> str | None:
        return self.links.get(self._resolve(path, follow_last=False))


def _unpack(path: str) -> bytes:
    """The plain tar. Reading to the very end makes the decompressor check its length and checksum."""
    with open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_ARCHIVE
        packed = b"" if too_large else file.read(MAX_ARCHIVE + 1)
    if too_large or len(packed) > MAX_ARCHIVE:
        raise TopologyError(f"{path!r} is past the limit of {MAX_ARCHIVE >> 20} MiB for an archive")
    for magic, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if packed.startswith(magic):
            with module.open(io.BytesIO(packed)) as stream:
                plain: bytes = stream.read(MAX_UNPACKED + 1)
            if len(plain) > MAX_UNPACKED:
                raise TopologyError(f"{path!r} unpacks to more than the limit of {MAX_UNPACKED >> 20} MiB")
            return plain
    return packed


def _index(plain: bytes, path: str) -> ArchiveTree:
    tree = ArchiveTree()
    with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as archive:
        for count, member in enumerate(archive):
            if count == MAX_ENTRIES:
                raise TopologyError(f"{path!r} holds more than the limit of {MAX_ENTRIES:,} files")
            name = posixpath.normpath("/" + member.name).lstrip("/")
            tree.enter(name)
            if member.issym():
                tree.links[name] = member.linkname
            elif member.isdir():
                tree.folders.setdefault(name, set())
            elif member.islnk():
                tree.files[name] = tree.files.get(posixpath.normpath("/" + member.linkname).lstrip("/"), b"")
            elif member.isreg():
                tree.files[name] = plain[member.offset_data : member.offset_data + member.size]
        # tarfile takes a cut between two members for the end.
        if plain[archive.offset : archive.offset + 512] != bytes(512):
            raise EOFError("it has no end marker")
    tops = [top for top in tree.folders.get("", ()) if f"{top}/sys" in tree.folders]
    if "sys" not in tree.folders and len(tops) == 1:
        tree.top = tops[0]
    return tree


def read_archive(path: str) -> ArchiveTree:
    if not os.path.exists(path):
        raise TopologyError(f"{path!r} does not exist; give a folder or an archive from `ompplace capture`")
    try:
        return _index(_unpack(path), path)
    except TopologyError:
        raise
    except PermissionError as error:
        raise TopologyError(f"cannot read {path!r}: {error.strerror}") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise TopologyError(
            f"{path!r} is cut off, damaged or no tar archive ({error}); copy or capture it again"
        ) from None
