"""A preload that any program of an activated shell can bear, also after an upgrade of ompplace.

The shell itself has not loaded our library, so nothing takes it out of LD_PRELOAD for a program that cannot
load it. glibc's loader fills in $PLATFORM, by which a 32-bit program finds an empty library. musl's does not,
finds no such file, and goes on in silence.
"""

import ctypes
import hashlib
import os
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ompplace._errors import Error
from ompplace._protocol import WORKER_LIBRARY
from ompplace._runtime.alias import UNSAFE_IN_PRELOAD
from ompplace._runtime.choice import runs_on_musl

_AT_PLATFORM = 15
# glibc renames some Intel processors: init_cpu_features in sysdeps/x86/cpu-features.c.
_X86_64_PLATFORMS = ("x86_64", "haswell", "xeon_phi")
_I386_PLATFORMS = ("i586", "i686")

# ELF's numbers.
_SHARED_OBJECT, _I386, _READ_WRITE = 3, 3, 6
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE = 5, 6, 10, 11


def lasting_preload(library: str, environ: Mapping[str, str]) -> str:
    """Copies the library into the user's folder of data, once for each build, and gives its entry."""
    content, data = Path(library).read_bytes(), environ.get("XDG_DATA_HOME", "")
    parent = Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "ompplace")
    folder, platform = parent / hashlib.sha256(content).hexdigest()[:16], _own_platform()
    files = {platform: content}
    if platform in _X86_64_PLATFORMS:
        files = dict.fromkeys(_X86_64_PLATFORMS, content) | dict.fromkeys(
            _I386_PLATFORMS, _empty_i386_library()
        )
    try:
        if not parent.is_absolute() or not UNSAFE_IN_PRELOAD.isdisjoint(str(parent)):
            raise OSError("LD_PRELOAD cannot hold that name")
        for name, each in files.items():
            _write_once(folder / name / WORKER_LIBRARY, each)
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise OSError("it is mounted noexec")
    except OSError as error:
        raise Error(
            f"cannot keep a copy of ompplace's library in {parent}: {error.strerror or error}; "
            "set XDG_DATA_HOME to another folder of yours"
        ) from None
    return f"{folder}/{platform if runs_on_musl() else '$PLATFORM'}/{WORKER_LIBRARY}"


def _own_platform() -> str:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_char_p
    return os.fsdecode(getauxval(_AT_PLATFORM) or os.uname().machine)


def _write_once(path: Path, content: bytes) -> None:
    """Many shells may start at once, and none may load half a file."""
    if path.exists():
        return
    path.parent.mkdir(0o755, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)


def _empty_i386_library() -> bytes:
    """A header, three segments, and a dynamic section whose tables are the zeros at the end: elf(5)."""
    dynamic_at, tables_at, size = 148, 188, 204
    header = struct.pack(
        "<16s2H5I6H", b"\x7fELF\1\1\1", _SHARED_OBJECT, _I386, 1, 0, 52, 0, 0, 52, 32, 3, 0, 0, 0
    )
    segments = [
        (_LOAD, 0, 0, 0, size, size, _READ_WRITE, 4096),
        (_DYNAMIC, dynamic_at, dynamic_at, dynamic_at, 40, 40, _READ_WRITE, 4),
        (_STACK, 0, 0, 0, 0, 0, _READ_WRITE, 16),  # Without it the program's stack would become executable.
    ]
    dynamic = struct.pack(
        "<10I", _STRINGS, tables_at, _SYMBOLS, tables_at, _STRINGS_SIZE, 1, _SYMBOL_SIZE, 16, 0, 0
    )
    return b"".join([header, *(struct.pack("<8I", *each) for each in segments), dynamic]).ljust(size, b"\0")
