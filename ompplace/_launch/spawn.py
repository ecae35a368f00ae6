"""Placed multiprocessing workers.

A runtime reads its variables only when a program starts. A forked child is no new program, so these workers
are always spawned.
"""

from __future__ import annotations

import io
import multiprocessing.context
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import popen_fork, popen_spawn_posix, reduction, resource_tracker, spawn, util
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from ompplace._errors import warn
from ompplace._launch.shared_environ import original_environment

if TYPE_CHECKING:
    from concurrent.futures import ProcessPoolExecutor

# Puts the calling thread in a worker's place, and gives that worker's environment.
Enter = Callable[[], AbstractContextManager[dict[str, str]]]


class _Popen(popen_spawn_posix.Popen):
    """The standard spawn protocol, with a private environment.

    multiprocessing has no way to pass one, so this replaces its private `_launch`. That method, `_fds` and
    `finalizer` are the same in CPython 3.10 to 3.14.
    """

    _fds: list[int]

    def _launch(self, process: PlacedProcess) -> None:
        # First, or the tracker would start in this worker's place.
        tracker = resource_tracker.getfd()
        self._fds.append(tracker)  # type: ignore[arg-type]
        payload = io.BytesIO()
        multiprocessing.context.set_spawning_popen(self)
        try:
            reduction.dump(spawn.get_preparation_data(process.name), payload)
            reduction.dump(process, payload)
        finally:
            multiprocessing.context.set_spawning_popen(None)
        self.sentinel, child_alive = os.pipe()
        child_input, to_child = os.pipe()
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, to_child))  # type: ignore[attr-defined]
        try:
            with process.enter() as environment:
                child = subprocess.Popen(
                    spawn.get_command_line(tracker_fd=tracker, pipe_handle=child_input),
                    env=environment,
                    pass_fds=(*self._fds, child_input, child_alive),
                )
        except BaseException:
            self.finalizer()
            raise
        finally:
            os.close(child_input)
            os.close(child_alive)
        self.pid = child.pid
        child.returncode = 0  # This object reaps the child; subprocess must not.
        with open(to_child, "wb", closefd=False) as pipe:
            pipe.write(payload.getbuffer())


class PlacedProcess(multiprocessing.context.SpawnProcess):
    enter: Enter

    # CPython 3.10 to 3.14 choose the way to start by this private method, and offer no public one.
    @staticmethod
    def _Popen(process: PlacedProcess) -> _Popen:  # type: ignore[override]
        return _Popen(process)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "enter"}


def placed_executor(
    ranks: list[int],
    make_process: Callable[..., BaseProcess],
    initializer: Callable[..., object] | None,
    initargs: tuple[Any, ...],
) -> ProcessPoolExecutor:
    """A pool with one worker for each rank, made by `make_process(rank, **keywords)`."""
    from concurrent.futures import ProcessPoolExecutor

    unused = iter(ranks)
    context = multiprocessing.context.SpawnContext()
    context.Process = lambda **keywords: make_process(next(unused), **keywords)  # type: ignore[assignment,misc]
    pool = ProcessPoolExecutor(len(ranks), context, initializer, initargs)
    # Start every rank with the first task, and not only when those before it are busy. CPython 3.10.5 to
    # 3.14 have this private switch, and no public one. Without it the ranks start on demand.
    pool._safe_to_dynamically_spawn_children = False  # type: ignore[attr-defined]
    return pool


@contextmanager
def watching_children() -> Iterator[None]:
    """For `apply`: warn of each forked child, and keep the resource tracker out of the worker's place.

    To be entered before the calling thread is moved.
    """
    start, start_helper = popen_fork.Popen.__init__, util.spawnv_passfds
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None

    def watched_start(self: popen_fork.Popen, process: Any) -> None:
        if self.method.startswith("fork"):
            warn(
                f"{process.name} is started by {self.method}, so it does not get this worker's places or "
                'preload; use multiprocessing.get_context("spawn") or OMPProcessManager.process'
            )
        start(self, process)

    def watched_helper(path: Any, args: Any, descriptors: Any) -> int:
        if "resource_tracker" not in str(args[-1]):
            return start_helper(path, args, descriptors)
        tracker = subprocess.Popen(args, executable=path, env=original_environment(), pass_fds=descriptors)
        tracker.returncode = 0  # multiprocessing reaps it
        if mask and mask != os.sched_getaffinity(0):
            os.sched_setaffinity(tracker.pid, mask)
        return tracker.pid

    # multiprocessing has no hook for a start. In CPython 3.10 to 3.14 every start method's Popen goes through
    # the first of these, and the tracker through the second.
    popen_fork.Popen.__init__ = watched_start  # type: ignore[method-assign,assignment]
    util.spawnv_passfds = watched_helper  # type: ignore[assignment]
    try:
        yield
    finally:
        popen_fork.Popen.__init__ = start  # type: ignore[method-assign]
        util.spawnv_passfds = start_helper
