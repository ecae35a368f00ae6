"""Tells when freshly started workers have got to work, at almost no cost to them."""

import threading
import time

from ompplace._process import procfs

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 30.0  # of one busy thread: by then it is no import, but the finding itself
_SETTLING_SECONDS = 2.0  # for workers of one thread, which show no team


def _thread_times(pids: list[int]) -> dict[int, float]:
    return {tid: stat.cpu_seconds for pid in pids for tid, stat in procfs.thread_stats(pid).items()}


def wait_until_busy(parent: int, has_teams: bool, stop: threading.Event) -> list[int]:
    """The children of `parent`, once each runs several threads or has long run one; none after `stop`."""
    before: dict[int, float] = {}
    streak, busy_since = 0, None
    while not stop.wait(_POLL_SECONDS):
        workers = procfs.children(parent)
        times = [_thread_times(procfs.with_descendants([worker])) for worker in workers]
        active = [sum(used > before.get(tid, used) for tid, used in own.items()) for own in times]
        before = {tid: used for own in times for tid, used in own.items()}
        busy_since = (busy_since or time.monotonic()) if any(active) else None
        # Twice over, since a BLAS pool spins for a moment as it is imported.
        streak = streak + 1 if active and min(active) > 1 else 0
        patience = _PATIENCE_SECONDS if has_teams else _SETTLING_SECONDS
        if streak >= 3 or (busy_since and time.monotonic() - busy_since >= patience):
            return workers
    return []
