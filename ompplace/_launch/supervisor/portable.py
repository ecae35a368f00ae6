"""A plain supervisor for systems without Linux's process controls. SIGKILL leaves its workers running."""

from __future__ import annotations

import queue
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence

from ompplace._launch.command import Worker, describe_end, exec_failure, exit_status
from ompplace._process.descendants import stop_trees


def supervise_plainly(workers: Sequence[Worker], grace: float, say: Callable[[str], None]) -> int:
    ended: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    running: dict[int, subprocess.Popen[bytes]] = {}

    def wait(rank: int, process: subprocess.Popen[bytes]) -> None:
        ended.put((rank, process.wait()))

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: ended.put((None, -number)))
    try:
        for worker in workers:
            try:
                process = subprocess.Popen(worker.argv, executable=worker.path, env=worker.env)
            except OSError as error:
                raise exec_failure(worker.argv[0], error.errno or 0) from None
            running[worker.placement.rank] = process
            threading.Thread(target=wait, args=(worker.placement.rank, process), daemon=True).start()
        while running:
            rank, code = ended.get()
            if rank is not None:
                del running[rank]
                if code:
                    say(describe_end(rank, code) + ("; stopping the others" if running else ""))
            if code:
                return exit_status(code)
        return 0
    finally:
        stop_trees([process.pid for process in running.values()], grace)
