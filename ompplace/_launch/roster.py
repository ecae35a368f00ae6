"""The workers that a manager has started, and the ranks that it has handed out."""

from __future__ import annotations

import threading

from ompplace._errors import PlanError
from ompplace._process.descendants import stop_trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.process import BaseProcess
    from typing import Any, TypeGuard

    from ompplace._plan import Placement, Plan

    Worker = subprocess.Popen[Any] | BaseProcess

_GRACE_SECONDS = 5.0


class Roster:
    """Safe to use from many threads."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.RLock()
        self._used: set[int] = set()
        self._workers: list[tuple[Placement, Worker]] = []
        self._executors: list[ProcessPoolExecutor] = []

    def take(self, rank: int) -> None:
        with self._lock:
            self._used.add(rank)

    def take_next(self) -> int:
        with self._lock:
            rank = next((each.rank for each in self._plan if each.rank not in self._used), None)
            if rank is None:
                raise PlanError(
                    f"all {len(self._plan)} placements are in use; plan more workers, or use apply"
                )
            self._used.add(rank)
        return rank

    def give_back(self, rank: int) -> None:
        with self._lock:
            self._used.discard(rank)

    def add(self, placement: Placement, worker: Worker) -> None:
        with self._lock:
            self._used.add(placement.rank)
            self._workers = [*self._running(), (placement, worker)]

    def add_executor(self, pool: ProcessPoolExecutor) -> None:
        with self._lock:
            self._executors.append(pool)

    def placements(self) -> dict[int, Placement]:
        """Those of the running workers, by process id."""
        return {worker.pid: placement for placement, worker in self._running() if worker.pid}

    def stop_all(self) -> None:
        """Stop the workers and their descendants."""
        with self._lock:
            workers = [worker for _, worker in self._running()]
            executors, self._executors, self._workers = self._executors, [], []
        if workers:
            stop_trees([worker.pid for worker in workers if worker.pid], _GRACE_SECONDS)
        for pool in executors:
            pool.shutdown(cancel_futures=True)
        for worker in workers:
            _has_ended(worker)  # reaps it

    def _running(self) -> list[tuple[Placement, Worker]]:
        with self._lock:
            return [entry for entry in self._workers if not _has_ended(entry[1])]


def is_worker(candidate: object) -> TypeGuard[Worker]:
    return any(kind.__name__ in ("Popen", "BaseProcess") for kind in type(candidate).__mro__)


def _has_ended(worker: Any) -> bool:
    try:
        return (worker.poll() if hasattr(worker, "poll") else worker.exitcode) is not None
    except ValueError:
        return True  # A Process that was closed.
