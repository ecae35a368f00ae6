"""Reads a `Process` from /proc."""

import re
from functools import lru_cache

from ompplace import _protocol as protocol
from ompplace._check.mapped import Libraries
from ompplace._check.process import Copy, Process, Thread
from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._machine.cgroup import read_cpuset, read_quota
from ompplace._mask import parse_mask
from ompplace._options import options_from_text
from ompplace._process import owners, procfs
from ompplace._programs.known import known_program
from ompplace._runtime.program import identify
from ompplace._tree import Folder

ROOT = Folder("/")
# Only these are kept, by exact name: an environment holds secrets.
_PLACEMENT_VARIABLES = {
    *protocol.BINDING_VARIABLES,
    *protocol.COUNT_VARIABLES,
    *protocol.WAITING_VARIABLES,
    protocol.OPENBLAS_THREAD_TIMEOUT,
    *(protocol.RANK, protocol.WORKERS, protocol.CHILDREN, protocol.CPUS),
    *(protocol.HOME, protocol.SPIN, protocol.ROLE),
    *(protocol.LD_PRELOAD, protocol.OMP_DYNAMIC, protocol.OMP_THREAD_LIMIT),
    *(protocol.MKL_DYNAMIC, protocol.MKL_THREADING_LAYER, protocol.VLLM_BIND, protocol.SGLANG_BIND),
}


@lru_cache(maxsize=1024)
def online_mask(text: str, online: CpuSet) -> CpuSet:
    return parse_mask(text) & online if text else online


def title_in(command: list[str], is_wiped: bool = False) -> str:
    """What a program has written over its command, or nothing. setproctitle pads that with empty words."""
    first = command[0]
    is_sentence = len(command) == 1 and " " in first and not first.startswith(("/", "."))
    return (
        " ".join(command).strip()
        if is_wiped or is_sentence or "::" in first or command[-2:] == ["", ""]
        else ""
    )


def public(name: str, title: str) -> str:
    """A title may go on with the program's arguments, and the kernel's name for a thread may be its start."""
    word = re.match(r"[\w./-]*(::[\w.-]*)?", name)
    return word[0][:60] if word and title.startswith(name) else name


def public_name(pid: int) -> str:
    try:
        title = title_in(procfs.command(str(pid)))
    except PermissionError:
        title = ""
    return public(procfs.name(pid), title)


class ProcessReader:
    """Reads each process once."""

    def __init__(self, table: dict[int, procfs.Stat], online: CpuSet) -> None:
        self._table, self._online, self._libraries = table, online, Libraries()
        self._read: dict[int, Process | None] = {}

    def look_up(self, pid: int) -> Process | None:
        """None if it has gone or is another user's."""
        if pid not in self._read:
            try:
                self._read[pid] = self._process(pid, self._table[pid]) if pid in self._table else None
            except PermissionError:
                self._read[pid] = None
        return self._read[pid]

    def outline(self, pid: int) -> Process:
        """What every user may see of it."""
        process = self._threads_and_kin(pid, self._table[pid])
        process.name = public_name(pid)
        return process

    def _threads_and_kin(self, pid: int, stat: procfs.Stat) -> Process:
        return Process(
            pid=pid,
            threads=threads_of(pid, self._online),
            cpuset=self._online,
            parent=stat.parent,
            group=stat.group,
            started=stat.started,
            is_fork=stat.is_fork,
            user=owners.user_name(pid),
        )

    def _process(self, pid: int, stat: procfs.Stat) -> Process:
        process = self._threads_and_kin(pid, stat)
        process.cpuset = read_cpuset(ROOT, self._online, str(pid))
        process.quota = read_quota(ROOT, [], str(pid))
        folder = folder_of(process)
        process.command, process.executable = procfs.command(folder), procfs.link(folder, "exe")
        if process.threads:
            process.files = procfs.mapped_code(folder)
            _read_variables(process, procfs.environment_entries(folder))
        title = title_in(process.command, process.is_wiped)
        process.title, process.name = public(title, title), public(procfs.name(pid), title)
        for thread in process.threads:
            thread.name = public(thread.name, title)
        words = [procfs.path_in(folder, process.executable), *process.command[1:]]
        process.known = known_program((process.title,) if title else identify(words, {}).words)
        # One that has wiped its variables probably has its parent's preload.
        above = process
        while above.is_wiped and (parent := self.look_up(above.parent)):
            above = parent
        process.runtimes = self._libraries.of(process, folder, protocol.preloads_in(above.variables))
        return process


def threads_of(pid: int, online: CpuSet) -> list[Thread]:
    threads = []
    for tid in procfs.thread_ids(pid):
        name, state, cpus = procfs.status(f"{pid}/task/{tid}", "Name", "State", "Cpus_allowed_list")
        if state and not state.startswith(("Z", "X")):
            threads.append(
                Thread(pid, tid, online_mask(cpus, online), name, is_runnable=state.startswith("R"))
            )
    return threads


def folder_of(process: Process) -> str:
    """A main thread that has exited takes the process's own files with it."""
    first = process.threads[0].tid if process.threads else process.pid
    return str(first) if first == process.pid else f"{process.pid}/task/{first}"


def _read_variables(process: Process, entries: list[str]) -> None:
    found = procfs.variables_in(entries)
    process.is_wiped = "" in entries
    process.variables = {name: value for name, value in found.items() if name in _PLACEMENT_VARIABLES}
    process.launch = protocol.launch_in(found)
    tunables = found.get(protocol.GLIBC_TUNABLES, "")
    process.has_malloc_settings = any(name.startswith(protocol.MALLOC_PREFIX) for name in found)
    process.has_malloc_settings |= any(each in tunables for each in protocol.MALLOC_TUNABLES)
    process.keeps_counts = protocol.GIVEN in found and protocol.OMP_NUM_THREADS not in found[protocol.GIVEN]
    if process.is_planned:
        process.job = process.launch.get(protocol.JOB_FIELD, "")
        try:
            process.options = options_from_text(process.launch.get(protocol.OPTIONS_FIELD, ""))
        except (Error, TypeError):
            pass  # Another release has written them.


def read_memory(process: Process) -> None:
    """By node. The kernel walks the page tables for this, so it is only for several nodes."""
    for line in procfs.numa_maps(folder_of(process)):
        if page := re.search(r" kernelpagesize_kB=(\d+)", line):
            process.interleaves |= line.split()[1].startswith("interleave")
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                for totals in (process.memory,) if " file=" in line else (process.memory, process.anonymous):
                    totals[int(node)] = totals.get(int(node), 0) + int(pages) * int(page[1]) * 1024


def runtime_it_waits_in(process: Process) -> Copy | None:
    """A live member would be working, or sleeping in another call than its leader. Raises PermissionError."""
    leader, *others = (procfs.blocked_call(f"{process.pid}/task/{thread.tid}") for thread in process.threads)
    for copy in process.runtimes.copies:
        start, _, end = process.files[copy.path].partition("-")
        if leader and copy.family == protocol.GNU and int(start, 16) <= leader[1] < int(end, 16):
            return copy if all(call and call[0] == leader[0] for call in others) else None
    return None
