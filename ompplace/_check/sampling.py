"""Watches some trees of processes, and the rest of the machine, for a moment."""

import os
import sys
import threading
import time
from dataclasses import replace

from ompplace import _protocol as protocol
from ompplace._check.origins import origin_of
from ompplace._check.process import GIVEN_WAY, Paging, Process, Thread, cpus_of
from ompplace._check.reading import (
    ROOT,
    ProcessReader,
    folder_of,
    public_name,
    read_memory,
    runtime_it_waits_in,
    threads_of,
)
from ompplace._check.rules.contention import rivals_of
from ompplace._check.sample import Neighbour, Sample
from ompplace._check.short_lived import short_lived_threads
from ompplace._check.starters import read_starters
from ompplace._cpuset import CpuSet
from ompplace._errors import Error
from ompplace._machine.sysfs import read_tree
from ompplace._process import locks, owners, procfs
from ompplace._process.procfs import with_descendants

_BUSY = 0.35  # of the time on a CPU or waiting for one; crowded threads sleep at barriers for the rest
_LONG_TURN = 0.0005  # seconds on a CPU at a stretch; a poller needs a tenth of that
_LEAST_LOAD = 0.05  # of a thread that works, unless a crowd leaves them all less
_BUSY_PROCESS = 0.15  # of a CPU. In a long queue it gets less, but is seen waiting both times.
_SURVEY_SECONDS = 0.2
_TO_THE_COMMAND = 3  # processes from a claim's holder, past the supervisor's two
_RETURN_SECONDS = 1.0  # A team is back this long after its rival has gone.


def take_sample(pids: list[int] | None, interval: float, all_users: bool = False) -> Sample:
    """Without `pids`, of all the busy commands of this user, or of `all_users`."""
    topology = read_tree(ROOT, CpuSet(range(65536)), False) if sys.platform == "linux" else None
    if topology is None:
        raise Error("check and fix need Linux, with /proc and /sys mounted")
    busy = _busy_processes() if pids is None else []
    table = procfs.process_table()
    children = _children_in(table)
    reader, callers = ProcessReader(table, topology.online), {os.getpid(), *procfs.ancestors()}
    busy, look_up = [pid for pid in busy if pid in table and not table[pid].is_kernel_thread], reader.look_up
    empty = Sample(topology, [], is_survey=pids is None, children=children, callers=callers, look_up=look_up)
    judged = [pid for pid in busy if all_users or owners.is_own(pid)]
    sample = replace(
        empty, roots=_commands_of(judged, empty) if pids is None else list(map(_process_of, pids))
    )
    processes = []
    for pid in with_descendants(sample.roots, children.get):
        if process := look_up(pid):
            processes.append(process)
        elif pid in table and pid in sample.roots and not sample.is_survey:
            raise _foreign(pid)
        elif pid in table:
            sample.notes.append(f"process {pid} belongs to another user, and is left out")
    if sample.is_survey:
        sample.claims, sample.pinned = locks.claims(), locks.pinned()
        sample.queued = set(map(locks.pid_of, locks.waits()))
        holders = [
            pid for each in sample.claims for pid in with_descendants([each], children.get)[:_TO_THE_COMMAND]
        ]
        if sample.pinned:
            holders += [
                pid for pid, stat in table.items() if not stat.is_kernel_thread and _may_hold_pins(pid)
            ]
        others = {*busy, *holders, *sample.queued} & table.keys() - {process.pid for process in processes}
        sample.others = [reader.outline(pid) for pid in sorted(others)]
    _measure(sample, processes, interval)
    for process in sample.others:
        _settle_masks(process, sample)
    for process in sample.processes:
        _settle_masks(process, sample)
        if process.busy:
            have_worked = [each for each in process.threads if (each.load or each.busy) and not each.kind]
            read_starters(process, folder_of(process), have_worked)
        stocked = [node.id for node in topology.nodes if node.memory] or [0]
        if len(stocked) > 1:
            read_memory(process)
        else:
            process.memory = {stocked[0]: table[process.pid].resident_bytes}
    _look_for_dead_teams(sample)
    ended = [pid for pid in sample.roots if pid not in sample.by_pid and not sample.is_survey]
    sample.notes += [f"process {pid} ended during the check" for pid in ended]
    return sample


def _may_hold_pins(pid: int) -> bool:
    """Any user may ask for a thread's mask, which is far quicker than reading its status."""
    try:
        sizes = {len(os.sched_getaffinity(thread)) for thread in procfs.thread_ids(pid)}
    except OSError:
        return False
    return 1 in sizes and len(sizes) > 1


def _children_in(table: dict[int, procfs.Stat]) -> dict[int, list[int]]:
    """This process is nobody's child, since checking is not work."""
    children: dict[int, list[int]] = {}
    for pid, stat in table.items():
        if pid != os.getpid():
            children.setdefault(stat.parent, []).append(pid)
    return children


def _busy_processes() -> list[int]:
    before, spent = procfs.process_table(), time.process_time()
    time.sleep(_SURVEY_SECONDS)
    least = _BUSY_PROCESS * _SURVEY_SECONDS
    own = [os.getpid()] if time.process_time() - spent >= least else []  # That was its other threads.
    now = procfs.process_table()
    return own + [
        pid
        for pid in sorted(now.keys() & before.keys() - {os.getpid()})
        if now[pid].cpu_seconds - before[pid].cpu_seconds >= least
        or (now[pid].is_runnable and before[pid].is_runnable)
    ]


def _commands_of(busy: list[int], sample: Sample) -> list[int]:
    programs = filter(None, map(sample.look_up, busy))
    roots = list(dict.fromkeys(origin_of(each, sample).pid for each in programs))
    below = {pid for root in roots for pid in with_descendants([root], sample.children.get)[1:]}
    return [pid for pid in roots if pid not in below]


def _process_of(pid: int) -> int:
    """`top -H` shows thread ids, so those are taken too."""
    (group,) = procfs.status(pid, "Tgid")
    if group.isdigit():
        return int(group)
    try:
        os.kill(pid, 0)  # sends nothing; tells a process that hidepid conceals from none at all
    except PermissionError:
        raise _foreign(pid) from None
    except OSError:
        pass
    raise Error(f"there is no process {pid}; find the right id with ps or pgrep")


def _foreign(pid: int) -> Error:
    return Error(
        f"process {pid} belongs to another user, or hides its details; check it as that user or root"
    )


class _Stopwatch:
    """Times one thread."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self._folder = thread, f"{thread.pid}/task/{thread.tid}"
        self._times = procfs.scheduler_times(self._folder)
        self.has_long_turns = False

    def stop(self, seconds: float) -> bool:
        """Returns whether the thread is still there."""
        thread, times = self.thread, procfs.scheduler_times(self._folder)
        if times and times == self._times and not thread.is_runnable:
            return True  # It slept throughout, as most of a thousand threads do.
        stat = procfs.stat(self._folder)
        if not stat or not times or not self._times:
            return False
        ran, waited, turns = (max(0.0, now - then) for now, then in zip(times, self._times, strict=True))
        thread.cpu = stat.last_cpu
        thread.load = min(1.0, ran / seconds)
        thread.waiting = min(1.0 - thread.load, waited / seconds)
        self.has_long_turns = ran >= _LONG_TURN * turns
        # A wait is counted only when it ends, which in a long queue can be after the sample.
        was_queued = thread.is_runnable and stat.is_runnable and self.has_long_turns
        if was_queued and thread.load + thread.waiting < _BUSY:
            thread.waiting = 1.0 - thread.load
        return True


def _stop(process: Process, watches: list[_Stopwatch], seconds: float) -> None:
    """A poller can wait for a CPU all the time, and then has nothing to do on it."""
    watches = [watch for watch in watches if watch.stop(seconds)]
    process.threads = [watch.thread for watch in watches]
    loads = [thread.load for thread in process.threads]
    least = _LEAST_LOAD * (max(loads) if sum(loads) >= 2 * _LEAST_LOAD else 1)
    for watch, thread in zip(watches, process.threads, strict=True):
        works = thread.load >= least or watch.has_long_turns
        is_sampler = thread.tid == threading.get_native_id()  # runnable whenever it looks
        thread.busy = works and thread.load + thread.waiting >= _BUSY and not is_sampler


def _periods(folder: str) -> tuple[int, int]:
    words = ROOT.text(f"{folder}/cpu.stat").split()
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get("nr_throttled", 0)), int(counts.get("nr_periods", 0))


def _measure(sample: Sample, processes: list[Process], interval: float) -> None:
    periods = {each.quota.folder: _periods(each.quota.folder) for each in processes if each.quota}
    table, cpus, begun = procfs.process_table(), procfs.cpu_ticks(), time.monotonic()
    watches = {process: list(map(_Stopwatch, process.threads)) for process in (*processes, *sample.others)}
    time.sleep(max(0.0, begun + interval - time.monotonic()))
    sample.seconds = seconds = time.monotonic() - begun
    for cpu, (idle, total) in procfs.cpu_ticks().items():
        if cpu in cpus and total > cpus[cpu][1]:
            sample.cpu_load[cpu] = 1 - (idle - cpus[cpu][0]) / (total - cpus[cpu][1])
    for process in watches:
        _stop(process, watches[process], seconds)
    for folder, (cut, total) in periods.items():
        cut_now, total_now = _periods(folder)
        sample.throttled[folder] = (cut_now - cut) / max(1, total_now - total)
    later = procfs.process_table()
    sample.processes = [p for p in processes if p.pid in later and later[p.pid].started == p.started]
    for process in (each for each in sample.processes if each.pid in table):
        process.paging = _paging(table[process.pid], later[process.pid])
        load = (later[process.pid].cpu_seconds - table[process.pid].cpu_seconds) / seconds
        process.threads += short_lived_threads(process, load, sample.topology.online)
    for pid in (later.keys() & table.keys()) - {os.getpid(), *sample.by_pid}:
        load = (later[pid].cpu_seconds - table[pid].cpu_seconds) / seconds
        if load >= _BUSY_PROCESS:
            sample.neighbours.append(_neighbour(pid, load, sample.topology.online))


def _paging(before: procfs.Stat, after: procfs.Stat) -> Paging:
    seconds = after.cpu_seconds - before.cpu_seconds
    return Paging(
        faults=after.minor_faults - before.minor_faults,
        grown_pages=(after.resident_bytes - before.resident_bytes) // os.sysconf("SC_PAGE_SIZE"),
        kernel_part=(after.kernel_seconds - before.kernel_seconds) / seconds if seconds else 0.0,
    )


def _neighbour(pid: int, load: float, online: CpuSet) -> Neighbour:
    running = {tid: stat.last_cpu for tid, stat in procfs.thread_stats(pid).items() if stat.is_runnable}
    cpus = cpus_of([thread for thread in threads_of(pid, online) if thread.tid in running])
    return Neighbour(pid, public_name(pid), load, CpuSet(running.values()), cpus)


def _settle_masks(process: Process, sample: Sample) -> None:
    """Two states pass, and must not be reported.

    On its way home a worker's first thread has one CPU for a moment. And where a team has every CPU, it gives
    way to the start of `check` itself.
    """
    is_homing = process.variables.get(protocol.HOME) == protocol.ON and len(process.planned) != 1
    has_no_rival = process.teams == GIVEN_WAY and not rivals_of(process, sample)
    deadline = time.monotonic() + (_RETURN_SECONDS if has_no_rival else _RETURN_SECONDS / 50)
    while (has_no_rival and process.teams == GIVEN_WAY) or (is_homing and len(process.mask) == 1):
        if time.monotonic() > deadline:
            break
        time.sleep(0.03 if has_no_rival else 0.003)
        now = {thread.tid: thread for thread in threads_of(process.pid, sample.topology.online)}
        for thread in (each for each in process.threads if each.tid in now):
            thread.mask = now[thread.tid].mask
            if thread.name in protocol.WATCHER_NAMES:
                thread.name = now[thread.tid].name


def _look_for_dead_teams(sample: Sample) -> None:
    hidden = []
    for process in sample.processes:
        slept = process.threads and not any(thread.load or thread.is_runnable for thread in process.threads)
        if process.is_fork and slept and process.uses_openmp and not process.has_our_library:
            try:
                process.waits_for_team_in = runtime_it_waits_in(process)
            except PermissionError:
                if procfs.sleeps_on_futex(folder_of(process)):
                    hidden.append(process.pid)
    if hidden and not any(process.busy for process in sample.processes):
        sample.notes.append(
            f"the system hides what fork {hidden[0]} waits for; to rule out a hang, check it as root"
        )
