"""Importing this registers a joblib backend, "ompplace": loky, with each worker in its own place.

joblib's public backend interface cannot say how a loky worker is started, so this builds on the internals of
joblib 1.6 and of the loky inside it. Each use says what it is for.
"""

import os
import threading
from typing import Any

from joblib import register_parallel_backend
from joblib._memmapping_reducer import TemporaryResourcesManager, get_memmapping_reducers
from joblib._parallel_backends import FallbackToBackend, LokyBackend, SequentialBackend
from joblib.executor import MemmappingExecutor
from joblib.externals.loky.backend.context import LokyContext
from joblib.externals.loky.backend.process import LokyProcess

from ompplace._errors import warn
from ompplace._keywords import errors_in_keywords
from ompplace._manager import OMPProcessManager
from ompplace._options import JOBLIB, keywords_of, parse_options
from ompplace._planning.planner import make_plan, usable_cpus
from ompplace._topology import Topology

__all__: list[str] = []

_lock = threading.RLock()
# As in loky, the last pool is kept for the next call with the same settings.
_kept: tuple[object, Any] | None = None


class _Worker(LokyProcess):  # type: ignore[misc]
    def start(self) -> None:
        # Popped first, since the process object is pickled for the child.
        manager, rank = self.__dict__.pop("place")
        with manager.apply(rank):
            super().start()


class _Context(LokyContext):  # type: ignore[misc]
    def __init__(self, manager: OMPProcessManager) -> None:
        self.manager = manager
        self.ranks: dict[_Worker, int] = {}
        self.pool: Any = None

    def Process(self, **keywords: Any) -> _Worker:
        """A worker on the emptiest rank: one that timed out is replaced in its own place."""
        # In joblib 1.6 only the pool's private table tells which workers loky has retired.
        alive = list(self.pool._processes.values())
        self.ranks = {worker: rank for worker, rank in self.ranks.items() if worker in alive}
        rank = min(range(len(self.manager.plan)), key=list(self.ranks.values()).count)
        worker = _Worker(**keywords)
        worker.place = self.manager, rank
        self.ranks[worker] = rank
        return worker


@errors_in_keywords()
def _make_manager(n_jobs: int, most_threads: int | None, given: dict[str, Any]) -> OMPProcessManager:
    topology, options = Topology.read(), parse_options(given)
    if options.reserve:
        options = options._replace(
            cpus=usable_cpus(topology, options) - make_plan(topology, options).reserved
        )
    workers = min(n_jobs, len(usable_cpus(topology, options)))
    if workers < n_jobs:
        warn(f"n_jobs={n_jobs} is more than the {workers} CPUs that may be used, so workers share them")
    manager = OMPProcessManager(workers, topology=topology, **given)
    if most_threads is None or "threads" in given:
        return manager
    threads = min(most_threads, *(placement.threads for placement in manager.plan))
    return OMPProcessManager(workers, topology=topology, **given, threads=threads)


def _make_pool(manager: OMPProcessManager, n_jobs: int, settings: dict[str, Any]) -> Any:
    # joblib 1.6's get_memmapping_executor does the same, but takes no context and shares its pool.
    folders = TemporaryResourcesManager(settings.pop("temp_folder", None))
    start = {name: settings.pop(name) for name in ("initializer", "initargs", "timeout") if name in settings}
    job_reducers, result_reducers = get_memmapping_reducers(
        unlink_on_gc_collect=True, temp_folder_resolver=folders.resolve_temp_folder_name, **settings
    )
    context = _Context(manager)
    context.pool = pool = MemmappingExecutor(
        threading.RLock(),
        n_jobs,
        context,
        job_reducers=job_reducers,
        result_reducers=result_reducers,
        **start,
    )
    pool._temp_folder_manager = folders
    return pool


class _Backend(LokyBackend):  # type: ignore[misc]
    def configure(self, n_jobs: int = 1, parallel: Any = None, **keywords: Any) -> int:
        global _kept
        n_jobs = int(self.effective_n_jobs(n_jobs))
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        # After an error joblib configures again, with no keywords.
        self._keywords: dict[str, Any] = keywords or getattr(self, "_keywords", {})
        settings = {**getattr(self, "backend_kwargs", {}), **self._keywords}
        for name in ("prefer", "require"):
            settings.pop(name, None)
        settings["timeout"] = settings.pop("idle_worker_timeout", None) or 300
        given = {name: settings.pop(name) for name in keywords_of(JOBLIB) if name in settings}
        manager = _make_manager(n_jobs, self.inner_max_num_threads, given)
        key = (os.getpid(), n_jobs, manager.plan, given, dict(settings))
        # joblib 1.6's LokyBackend submits to `_workers`. Only a pool's `_flags` tell whether it is usable,
        # and its `_temp_folder_manager` cleans up a call's memory maps by the call's `_id`.
        with _lock:
            if _kept is None or _kept[0] != key or _kept[1]._flags.broken or _kept[1]._flags.shutdown:
                if _kept:
                    _kept[1].shutdown(wait=True)
                _kept = key, _make_pool(manager, n_jobs, settings)
            self._workers = _kept[1]
        self._workers._temp_folder_manager.register_new_context(parallel._id)
        self.parallel = parallel
        return n_jobs


register_parallel_backend("ompplace", _Backend)
