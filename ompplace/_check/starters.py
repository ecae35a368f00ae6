"""Whose each thread is, by the file that has the function with which it was started.

glibc keeps that function's address in the thread's descriptor, which also holds the list that the
kernel knows for robust locks. Reading it takes the rights of a debugger, but does not stop the thread.
"""

import os
from bisect import bisect

from ompplace import _protocol as protocol
from ompplace._check.process import BLAS, OPENMP, PROGRAM, Process, Thread
from ompplace._linux import robust_list_of
from ompplace._process import procfs

_SEARCHED_BYTES = 1024  # The address is 850 or so after the list.


def read_starters(process: Process, folder: str, threads: list[Thread]) -> None:
    """Where the system hides them, or a thread has ended, its kind stays as it was."""
    ranges = sorted((*_bounds(addresses), path) for path, addresses in process.files.items())
    runtimes = {copy.path for copy in process.runtimes.copies}
    for thread in threads:
        try:
            if thread.tid != process.pid:
                memory = procfs.memory(folder, robust_list_of(thread.tid), _SEARCHED_BYTES)
                files = (_file_at(address, ranges) for address in memoryview(memory).cast("P"))
                thread.starter = next(filter(None, files), "")
        except (OSError, TypeError):  # The latter is for a read that came short.
            continue
        name = os.path.basename(thread.starter)
        if thread.starter in runtimes or name == protocol.WORKER_LIBRARY:  # which starts a runtime's threads
            thread.kind = OPENMP
        elif "openblas" in name:
            thread.kind = BLAS
        elif name or thread.tid == process.pid:
            thread.kind = PROGRAM


def _bounds(addresses: str) -> tuple[int, int]:
    start, _, end = addresses.partition("-")
    return int(start, 16), int(end, 16)


def _file_at(address: int, ranges: list[tuple[int, int, str]]) -> str:
    at = bisect(ranges, (address + 1,)) - 1
    return ranges[at][2] if at >= 0 and address < ranges[at][1] else ""
