"""Reads live processes in /proc. Any process may end while it is being read.

This is for a launch, which cannot afford to import psutil, and for `check`, which needs each thread's files.

A function gives an empty result for a process that has gone. Where it says so, it raises PermissionError for
another user's. A `folder` is a process id, or a thread's `PID/task/TID`.
"""

from __future__ import annotations

import os

from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SHELLS = ("sh", "ash", "dash", "bash", "ksh", "zsh", "busybox", "csh", "tcsh", "fish")
_FORKED_WITHOUT_EXEC, _KERNEL_THREAD = 0x40, 0x200000


def _read(path: str) -> bytes:
    """A file that the kernel gives in one piece."""
    try:
        descriptor = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _names(path: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{path}")
    except OSError:
        return []


def _read_whole(path: str) -> str:
    """A file of any size. Raises PermissionError."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, ProcessLookupError):
        return ""


class Stat:
    """A process's or a thread's `stat` file. A sample reads thousands, so fields are parsed on demand."""

    def __init__(self, fields: list[bytes]) -> None:
        self._fields = fields  # those after the name

    @property
    def is_runnable(self) -> bool:
        return self._fields[0] == b"R"

    @property
    def parent(self) -> int:
        return int(self._fields[1])

    @property
    def group(self) -> int:
        return int(self._fields[2])

    @property
    def is_fork(self) -> bool:
        """Whether it has run no program of its own since."""
        return bool(int(self._fields[6]) & _FORKED_WITHOUT_EXEC)

    @property
    def is_kernel_thread(self) -> bool:
        return bool(int(self._fields[6]) & _KERNEL_THREAD)

    @property
    def cpu_seconds(self) -> float:
        return (int(self._fields[11]) + int(self._fields[12])) / os.sysconf("SC_CLK_TCK")

    @property
    def kernel_seconds(self) -> float:
        return int(self._fields[12]) / os.sysconf("SC_CLK_TCK")

    @property
    def minor_faults(self) -> int:
        return int(self._fields[7])

    @property
    def started(self) -> int:
        return int(self._fields[19])

    @property
    def resident_bytes(self) -> int:
        return int(self._fields[21]) * os.sysconf("SC_PAGE_SIZE")

    @property
    def last_cpu(self) -> int:
        return int(self._fields[36])


def stat(folder: str | int) -> Stat | None:
    fields = _read(f"{folder}/stat").rpartition(b") ")[2].split()  # The name may hold spaces and brackets.
    return Stat(fields) if len(fields) > 36 else None


def status(folder: str | int, *names: str) -> list[str]:
    """These fields of the `status` file."""
    content = b"\n" + _read(f"{folder}/status")
    return [
        os.fsdecode(content.partition(b"\n%b:\t" % name.encode())[2].partition(b"\n")[0]) for name in names
    ]


def scheduler_times(folder: str) -> tuple[float, float, int] | None:
    """A thread's seconds on a CPU and in a queue for one, and how many turns it has had."""
    words = _read(f"{folder}/schedstat").split()
    if len(words) == 3 and words[0] != b"0":
        return int(words[0]) / 1e9, int(words[1]) / 1e9, int(words[2])
    found = stat(folder)  # for a kernel without scheduler statistics
    return (found.cpu_seconds, 0.0, 0) if found else None


def exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def thread_ids(pid: int | str) -> list[int]:
    return [int(name) for name in _names(f"{pid}/task")]


def thread_stats(pid: int) -> dict[int, Stat]:
    return {tid: found for tid in thread_ids(pid) if (found := stat(f"{pid}/task/{tid}"))}


def process_table() -> dict[int, Stat]:
    pids = sorted(int(name) for name in _names("") if name.isdecimal())
    return {pid: found for pid in pids if (found := stat(pid))}


def own_id() -> int:
    """In the numbers of /proc, which a PID namespace may not have mounted afresh."""
    return int(_read("self/stat").partition(b" ")[0] or 0)


def ancestors(pid: int | str = "self") -> list[int]:
    """The nearest first, as far as they can be seen."""
    pids, found = [], stat(pid)
    while found and found.parent:
        pids.append(found.parent)
        found = stat(found.parent)
    return pids


def children(pid: int) -> list[int]:
    return [int(word) for tid in thread_ids(pid) for word in _read(f"{pid}/task/{tid}/children").split()]


def with_descendants(
    roots: list[int], children_of: Callable[[int], list[int] | None] = children
) -> list[int]:
    """Each root and then its descendants, depth first."""
    found: dict[int, None] = {}
    stack = roots[::-1]
    while stack:
        if (pid := stack.pop()) not in found:
            found[pid] = None
            stack += (children_of(pid) or [])[::-1]
    return list(found)


def name(pid: int) -> str:
    return os.fsdecode(_read(f"{pid}/comm").removesuffix(b"\n"))


def command(folder: str) -> list[str]:
    return _read_whole(f"{folder}/cmdline").removesuffix("\0").split("\0")


def link(folder: str, name: str) -> str:
    """Where `cwd`, `exe` or `fd/N` leads."""
    try:
        return os.readlink(f"/proc/{folder}/{name}")
    except OSError:
        return ""


def environment_entries(folder: str | int) -> list[str]:
    """Those that a process was started with, unless it has written over them. Raises PermissionError."""
    return _read_whole(f"{folder}/environ").split("\0")[:-1]


def variables_in(entries: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in filter(None, entries):
        variable, _, value = entry.partition("=")
        found.setdefault(variable, value)
    return found


def environment(folder: str | int) -> dict[str, str]:
    """Raises PermissionError."""
    return variables_in(environment_entries(folder))


def blocked_call(folder: str) -> tuple[int, int] | None:
    """The system call that a thread sleeps in, and the address of its code. Raises PermissionError."""
    words = _read_whole(f"{folder}/syscall").split()
    return (int(words[0]), int(words[-1], 16)) if len(words) > 3 else None


def memory(folder: str, address: int, size: int) -> bytes:
    """Raises OSError."""
    with open(f"/proc/{folder}/mem", "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, address)


def sleeps_on_futex(folder: str) -> bool:
    return b"futex" in _read(f"{folder}/wchan")


def mapped_code(folder: str) -> dict[str, str]:
    """The files with mapped code, and the addresses of one mapping each. Raises PermissionError."""
    files: dict[str, str] = {}
    for line in _read_whole(f"{folder}/maps").split("\n"):
        if " r-xp " in line and " /" in line:
            files.setdefault("/" + line.partition(" /")[2], line.partition(" ")[0])
    return files


class FileMapping(Record):
    path: str
    start: int
    end: int
    offset: int
    is_private: bool


def file_mappings(folder: str) -> list[FileMapping]:
    """In the order of their addresses. Raises PermissionError."""
    found = []
    for line in _read_whole(f"{folder}/maps").split("\n"):
        if " /" in line:
            addresses, rights, offset = line.split()[:3]
            start, end = (int(each, 16) for each in addresses.split("-"))
            path, is_private = "/" + line.partition(" /")[2], rights.endswith("p")
            found.append(
                FileMapping(path=path, start=start, end=end, offset=int(offset, 16), is_private=is_private)
            )
    return found


def numa_maps(folder: str) -> list[str]:
    """The kernel walks the page tables for these lines, so they are slow to get."""
    try:
        return _read_whole(f"{folder}/numa_maps").split("\n")
    except OSError:
        return []


def path_in(folder: str, path: str) -> str:
    """A way to the file that a process knows by `path`. Its mount namespace may not be ours."""
    return f"/proc/{folder}/{'root' if path.startswith('/') else 'cwd/'}{path}"


def path_of_descriptor(descriptor: int) -> str:
    """A way to open its file anew, with an offset of its own."""
    return f"/proc/self/fd/{descriptor}"


def path_of_mapping(pid: int, addresses: str) -> str:
    """A way to a mapped file that has been deleted."""
    return f"/proc/{pid}/map_files/{addresses}"


def cpu_ticks() -> dict[int, tuple[int, int]]:
    """Each CPU's idle and total ticks."""
    rows = [
        line.split() for line in _read_whole("stat").split("\n") if line[:3] == "cpu" and line[3:4].isdigit()
    ]
    return {int(row[0][3:]): (int(row[4]) + int(row[5]), sum(map(int, row[1:9]))) for row in rows}
