"""Signals and stops whole process trees."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    import psutil


def descendants_of(pids: Iterable[int], with_roots: bool = False) -> list[psutil.Process]:
    """Parents before children, so that none is left to start a child again."""
    import psutil

    found: dict[int, psutil.Process] = {}
    for pid in pids:
        try:
            if pid not in found:
                root = psutil.Process(pid)
                below = root.children(recursive=True)
                found |= {each.pid: each for each in ([root, *below] if with_roots else below)}
        except psutil.Error:
            pass
    return list(found.values())


def signal_all(processes: Iterable[psutil.Process], number: int) -> int:
    """Returns how many could be signalled. psutil checks that each pid still is the same process."""
    import psutil

    reached = 0
    for process in processes:
        try:
            process.send_signal(number)
            reached += 1
        except psutil.Error:
            pass
    return reached


def stop_trees(pids: Iterable[int], grace: float) -> None:
    """SIGTERM, then SIGKILL for what is left after `grace` seconds. Reaping is left to the owners."""
    import signal

    import psutil

    def running(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    processes = descendants_of(pids, with_roots=True)
    for number, seconds in ((signal.SIGTERM, grace), (getattr(signal, "SIGKILL", signal.SIGTERM), 2.0)):
        signal_all(processes, number)
        deadline = time.monotonic() + seconds
        while (processes := [p for p in processes if running(p)]) and time.monotonic() < deadline:
            time.sleep(0.005)
        processes = descendants_of([process.pid for process in processes], with_roots=True)
