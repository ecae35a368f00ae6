"""Where the OpenMP calls of a live process's libraries really go, and which of its runtimes share a pool."""

import mmap
import sys
from collections.abc import Iterator, Sequence

from ompplace import _protocol as protocol
from ompplace._elf import Elf
from ompplace._process import procfs

_WORD = 8 if sys.maxsize > 2**32 else 4
# These give the same in any runtime, or are only ever paired with each other.
_WITHOUT_A_TEAM = ("omp_get_wt", "omp_get_num_procs", "GOMP_atomic", "GOMP_critical")


class Bindings:
    """Reads one process's mappings once."""

    def __init__(self, folder: str) -> None:
        self._folder, self._mappings = folder, procfs.file_mappings(folder)
        self._starts = {each.path: each.start for each in reversed(self._mappings) if each.is_private}

    def shared_pools(self) -> dict[str, int]:
        """A number for each copy that shares a pool, by path. The worker library's sharing.c marks them."""
        path_at = {start: path for path, start in self._starts.items()}
        return {
            path_at[each.offset]: (each.end - each.start) // mmap.PAGESIZE
            for each in self._mappings
            if not each.is_private and protocol.is_our_library(each.path) and each.offset in path_at
        }

    def runtimes_of(self, path: str, elf: Elf, runtimes: Sequence[str]) -> dict[str, str]:
        """Those that the file's calls are bound to, each with one such call. Raises OSError or ValueError."""
        return {runtime: name for name, runtime in self._targets(path, elf) if runtime in runtimes}

    def _targets(self, path: str, elf: Elf) -> Iterator[tuple[str, str]]:
        for name, offset in elf.slots():
            if path in self._starts and not name.startswith(_WITHOUT_A_TEAM):
                slot = procfs.memory(self._folder, self._starts[path] + offset, _WORD)
                target = int.from_bytes(slot, sys.byteorder)
                yield from ((name, each.path) for each in self._mappings if each.start <= target < each.end)
