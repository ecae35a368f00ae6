"""A machine's files from a tar archive, held in memory and never unpacked."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import tarfile
import zlib
from typing import IO

from ompplace._errors import TopologyError
from ompplace._tree import MAX_FILE_SIZE, Tree

MAX_ARCHIVE = 32 << 20
MAX_UNPACKED = 256 << 20
MAX_ENTRIES = 250_000
MAX_PATH, MAX_DEPTH = 1024, 64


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


def _read_up_to(file: IO[bytes] | io.BufferedIOBase, limit: int) -> io.BytesIO | None:
    """None past the limit. One large read would reserve the whole limit at once."""
    content = io.BytesIO()
    while piece := file.read(1 << 18):
        if content.tell() + len(piece) > limit:
            return None
        content.write(piece)
    content.seek(0)
    return content


def _unpack(path: str) -> io.BytesIO:
    """The plain tar. Reading to the very end makes the decompressor check its length and checksum."""
    with open(path, "rb") as file:
        packed = _read_up_to(file, MAX_ARCHIVE) if os.fstat(file.fileno()).st_size <= MAX_ARCHIVE else None
    if packed is None:
        raise TopologyError(f"{path!r} is past the limit of {MAX_ARCHIVE >> 20} MiB for an archive")
    head = bytes(packed.getbuffer()[:8])
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        raise TopologyError(f"{path!r} is a zip file; unzip it, and give the folder or the capture inside")
    for magic, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if head.startswith(magic):
            with module.open(packed) as stream:
                plain = _read_up_to(stream, MAX_UNPACKED)
            if plain is None:
                raise TopologyError(f"{path!r} unpacks to more than the limit of {MAX_UNPACKED >> 20} MiB")
            return plain
    return packed


def _index(plain: io.BytesIO, path: str) -> ArchiveTree:
    tree, content = ArchiveTree(), plain.getbuffer()
    with tarfile.open(fileobj=plain, mode="r:") as archive:
        for count, member in enumerate(archive):
            if max(count, len(tree.folders)) >= MAX_ENTRIES:
                raise TopologyError(f"{path!r} holds more than the limit of {MAX_ENTRIES:,} files")
            if any(
                len(each) > MAX_PATH or each.count("/") > MAX_DEPTH for each in (member.name, member.linkname)
            ):
                raise TopologyError(
                    f"{path!r} holds a path past the limit of {MAX_PATH:,} characters or {MAX_DEPTH} folders"
                )
            name = posixpath.normpath("/" + member.name).lstrip("/")
            tree.enter(name)
            if member.issym():
                tree.links[name] = member.linkname
            elif member.isdir():
                tree.folders.setdefault(name, set())
            elif member.islnk():
                tree.files[name] = tree.files.get(posixpath.normpath("/" + member.linkname).lstrip("/"), b"")
            elif member.isreg() and not member.issparse():
                tree.files[name] = bytes(content[member.offset_data : member.offset_data + member.size])
        # tarfile takes a cut between two members for the end.
        if content[archive.offset : archive.offset + 512] != bytes(512):
            raise EOFError("it has no end marker")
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
    except MemoryError:
        raise TopologyError(
            f"there is too little memory to open {path!r}; unpack it, and give the folder"
        ) from None
    except (
        OSError,
        EOFError,
        ValueError,
        RecursionError,
        zlib.error,
        lzma.LZMAError,
        tarfile.TarError,
    ) as error:
        raise TopologyError(
            f"{path!r} is cut off, damaged or no tar archive ({error}); copy or capture it again"
        ) from None
