"""The workers that a manager has started, and the ranks that it has handed out."""

from __future__ import annotations

import os
import threading
import weakref

from ompplace import _protocol as protocol
from ompplace._errors import Error, PlanError
from ompplace._process import procfs
from ompplace._process.descendants import stop_trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Mapping
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.process import BaseProcess
    from typing import Any, TypeGuard

    from ompplace._plan import Placement, Plan

    Worker = subprocess.Popen[Any] | BaseProcess

_GRACE_SECONDS = 5.0
_rosters: weakref.WeakSet[Roster] = weakref.WeakSet()


class Roster:
    """Safe to use from many threads. Hold `lock` from `refuse_if_closed` until the new worker is added."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._used: set[int] = set()
        self._closed = False
        self._start_afresh()
        _rosters.add(self)

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        self._mark: str | None = None
        self._workers: list[tuple[Placement, Worker]] = []
        self._executors: list[ProcessPoolExecutor] = []

    def refuse_if_closed(self) -> None:
        if self._closed:
            raise Error("this manager is closed; make a new one")

    def marked(self, base: Mapping[str, str]) -> dict[str, str]:
        """A variable by which a worker's descendants can be found after it has ended."""
        with self.lock:
            self._mark = self._mark or os.urandom(6).hex()
            return {protocol.MANAGERS: ":".join(filter(None, [base.get(protocol.MANAGERS), self._mark]))}

    def take(self, rank: int) -> None:
        with self.lock:
            self._used.add(rank)

    def take_next(self) -> int:
        with self.lock:
            rank = next((each.rank for each in self._plan if each.rank not in self._used), None)
            if rank is None:
                raise PlanError(
                    f"all {len(self._plan)} placements are in use; plan more workers, or use apply"
                )
            self._used.add(rank)
        return rank

    def give_back(self, rank: int) -> None:
        with self.lock:
            self._used.discard(rank)

    def add(self, placement: Placement, worker: Worker) -> None:
        """One that comes after `close` is stopped."""
        with self.lock:
            self._used.add(placement.rank)
            self._workers = [*self._running(), (placement, worker)]
            is_late = self._closed
        if is_late:
            self.close()
            self.refuse_if_closed()

    def add_executor(self, pool: ProcessPoolExecutor) -> None:
        with self.lock:
            self._executors.append(pool)

    def placements(self) -> dict[int, Placement]:
        """Those of the running workers, by process id."""
        return {worker.pid: placement for placement, worker in self._running() if worker.pid}

    def close(self) -> None:
        """Stop the workers and their descendants, and admit no more."""
        with self.lock:
            self._closed = True
            workers = [worker for _, worker in self._running()]
            executors, self._executors, self._workers = self._executors, [], []
        pids = [worker.pid for worker in workers if worker.pid]
        for grace in (_GRACE_SECONDS, 0.5):  # A worker may start another process as it ends.
            if pids := [*pids, *self._marked_processes()]:
                stop_trees(pids, grace)
            pids = []
        for pool in executors:
            pool.shutdown(cancel_futures=True)
        for worker in workers:
            _has_ended(worker)  # reaps it

    def _marked_processes(self) -> list[int]:
        """psutil would miss one that has written a title over its first variables."""
        found = []
        for pid in procfs.process_table() if self._mark else ():
            try:
                if self._mark in procfs.environment(pid).get(protocol.MANAGERS, "").split(":"):
                    found.append(pid)
            except OSError:
                pass  # Another user's.
        return found

    def _running(self) -> list[tuple[Placement, Worker]]:
        with self.lock:
            return [entry for entry in self._workers if not _has_ended(entry[1])]


def _forget_in_child() -> None:
    """The workers so far are the parent's."""
    for roster in _rosters:
        roster._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def is_worker(candidate: object) -> TypeGuard[Worker]:
    return any(kind.__name__ in ("Popen", "BaseProcess") for kind in type(candidate).__mro__)


def _has_ended(worker: Any) -> bool:
    try:
        return (worker.poll() if hasattr(worker, "poll") else worker.exitcode) is not None
    except ValueError:
        return True  # A Process that was closed.
