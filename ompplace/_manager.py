"""The library's front door: starts workers in their places."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ompplace._dispatch import prepare
from ompplace._errors import Error, PlanError, warn
from ompplace._keywords import errors_in_keywords, in_keywords
from ompplace._launch.environment import changed
from ompplace._launch.job import Job, make_job
from ompplace._launch.roster import Roster, is_worker
from ompplace._launch.shared_environ import installed, original_environment
from ompplace._options import parse_options
from ompplace._process.binding import Bound
from ompplace._process.threads import MovedThreads
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.process import BaseProcess
    from typing import Any, ParamSpec, TypeVar

    from typing_extensions import Self

    from ompplace._check.report import Report
    from ompplace._cpuset import CpuSet
    from ompplace._launch.environment import Changes
    from ompplace._plan import Placement, Plan

    Arguments = ParamSpec("Arguments")
    Result = TypeVar("Result")
    Word = str | bytes | os.PathLike[str]


class Manager:
    """Starts each worker of a job with its mask, memory policy, variables and preload."""

    def __init__(self, job: Job, warn: Callable[[str], None] = warn) -> None:
        self._job, self._warn = job._replace(sets_counts=True, preloads_runtime=True, is_plain=False), warn
        self.topology: Topology = job.topology
        self.plan: Plan = job.plan
        self._roster = Roster(job.plan)
        self._moved = MovedThreads()
        self._said: set[str] = set()
        if self.topology.is_this_machine:
            for message in self.topology.warnings:
                self._report(message)
        elif job.options.claim:
            self._report("the topology is a stored one, so the claim holds no core; leave out topology=")

    def _report(self, message: str) -> None:
        with self._roster.lock:
            if message in self._said:
                return
            self._said.add(message)
        self._warn(message)

    def _prepare(
        self,
        rank: int,
        command: Sequence[str] | None,
        base: dict[str, str],
        cwd: str = "",
        as_variables: bool = False,
    ) -> tuple[Placement, Changes]:
        """The placement differs from the plan's if the command is a known program."""
        self._roster.refuse_if_closed()
        launch = prepare(self._job, command, base, cwd)
        placement = launch.plan.for_rank(rank)
        for message in launch.warnings:
            if message not in self.plan.warnings:
                self._report(message)
        return placement, launch.changes(placement, as_variables)

    def _bound(self, placement: Placement) -> Bound:
        """A worker that is not bound must still not inherit the reserved cores from this process."""
        leaves_reserved = placement.bind == "none" and self._moved.is_moved
        return Bound(placement._replace(bind="worker") if leaves_reserved else placement, self._report)

    def env(self, rank: int, command: Sequence[Word] | None = None) -> dict[str, str]:
        """Return the whole environment for worker `rank`, with a preload that is safe for `command`.

        Without a command it is for this interpreter. The mask is not in it, so start the worker on
        `plan.for_rank(rank).cpus`. Raises PlanError and PreloadError as `popen` does.

        >>> OMPProcessManager(workers=2, threads=1).env(1)["OMP_NUM_THREADS"]
        '1'
        """
        base = original_environment()
        return changed(base, self._prepare(rank, _words(command), base, as_variables=True)[1])

    def popen(self, rank: int, args: Word | Sequence[Word], **keywords: Any) -> subprocess.Popen[Any]:
        """Start the command `args` as worker `rank`, and return its `subprocess.Popen`.

        The keywords are Popen's. `env` replaces os.environ as the base of the worker's variables. Raises
        PlanError if the plan has no such rank, PreloadError if a runtime or allocator that was asked for is
        missing or unsafe, and Error after `close`.

        >>> OMPProcessManager().popen(0, ["true"]).wait()
        0
        """
        import subprocess

        own = original_environment()
        given = keywords.pop("env", None)
        base = own if given is None else {os.fsdecode(k): os.fsdecode(v) for k, v in given.items()}
        command = ["/bin/sh"] if keywords.get("shell") else _words(args) or []
        if keywords.get("executable"):
            command = [os.fsdecode(keywords["executable"]), *command[1:]]
        placement, changes = self._prepare(rank, command, base, os.fsdecode(keywords.get("cwd") or ""))
        with self._roster.lock, self._bound(placement):
            self._roster.refuse_if_closed()
            worker = subprocess.Popen(args, env=changed(base, changes) | self._roster.marked(own), **keywords)
            self._roster.add(placement, worker)
        return worker

    def process(self, rank: int, target: Callable[..., object] | None = None, **keywords: Any) -> BaseProcess:
        """Return a `multiprocessing.Process` that will call `target` as worker `rank`. It is not started yet.

        The keywords are Process's. It is always spawned, so `target` must be importable, and a script needs
        `if __name__ == "__main__"`. Raises PlanError if the plan has no such rank.

        >>> worker = OMPProcessManager().process(0, target=abs, args=(-1,))
        >>> worker.start(); worker.join(); worker.exitcode
        0
        """
        placement = self.plan.for_rank(rank)
        if sys.platform == "win32":
            raise Error("process() needs a POSIX system; use `with manager.apply(rank): process.start()`")
        from ompplace._launch.spawn import PlacedProcess

        @contextmanager
        def enter() -> Iterator[dict[str, str]]:
            base = original_environment()
            environment = changed(base, self._prepare(rank, None, base)[1])
            with self._roster.lock, self._bound(placement):
                self._roster.refuse_if_closed()
                yield environment | self._roster.marked(environment)
                self._roster.add(placement, worker)

        worker = PlacedProcess(target=target, **keywords)
        worker.enter = enter
        self._roster.take(placement.rank)
        return worker

    def executor(
        self, initializer: Callable[..., object] | None = None, initargs: tuple[Any, ...] = ()
    ) -> ProcessPoolExecutor:
        """Return a ProcessPoolExecutor with a worker for each rank, spawned as by `process`.

        The workers start with the first task, and each first calls `initializer(*initargs)`.

        >>> with OMPProcessManager(workers=2) as manager:
        ...     list(manager.executor().map(abs, [-1, -2]))
        [1, 2]
        """
        from ompplace._launch.spawn import placed_executor

        pool = placed_executor(
            [placement.rank for placement in self.plan], self.process, initializer, initargs
        )
        self._roster.add_executor(pool)
        return pool

    @contextmanager
    def apply(self, rank: int, command: Sequence[Word] | None = None) -> Iterator[Placement]:
        """Put os.environ and the calling thread in the place of worker `rank`, for a `with` block.

        It yields the Placement. What the block spawns is that worker, with a preload that is safe for
        `command` or this interpreter. A mere fork is not, and gives a PlacementWarning. Other threads'
        `apply` waits meanwhile. Raises as `popen` does.

        >>> with OMPProcessManager(workers=2).apply(1):
        ...     os.environ["OMPPLACE_RANK"]
        '1'
        """
        with self._applied(rank, _words(command), {}) as placement:
            yield placement

    @contextmanager
    def _applied(self, rank: int, command: list[str] | None, more: dict[str, str]) -> Iterator[Placement]:
        placement, changes = self._prepare(rank, command, original_environment(), as_variables=True)
        with ExitStack() as stack:
            stack.enter_context(installed(changes | more))
            if sys.platform != "win32":
                from ompplace._launch.spawn import watching_children

                stack.enter_context(watching_children())
            try:
                stack.enter_context(self._bound(placement))
            except PlanError:
                if self.topology.is_this_machine:
                    raise
                self._report("this plan is for another machine, so apply sets its variables but no mask")
            self._roster.take(placement.rank)
            yield placement

    def run(
        self, start: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Call `start(*args, **kwargs)` as under `apply` of the next unused rank, and return its result.

        Raises PlanError once every rank is in use.

        >>> import subprocess
        >>> OMPProcessManager().run(subprocess.Popen, ["true"]).wait()
        0
        """
        rank = self._roster.take_next()
        try:
            with self._applied(rank, None, self._roster.marked(original_environment())) as placement:
                result = start(*args, **kwargs)
        except BaseException:
            self._roster.give_back(rank)
            raise
        for worker in (result, getattr(start, "__self__", None)):  # Popen(...), or process.start
            if is_worker(worker):
                self._roster.add(placement, worker)
        return result

    def move_to_reserved(self) -> CpuSet:
        """Move every thread of this process onto the reserved cores until `close`, and return their CPUs.

        Raises PlanError if the plan reserves none.

        >>> with OMPProcessManager(reserve=1) as manager:
        ...     manager.move_to_reserved() == os.sched_getaffinity(0)
        True
        """
        if not self.plan.reserved:
            raise PlanError("the plan reserves no core; pass reserve=1 or more")
        if not self.topology.can_pin or "sched_setaffinity" in self.topology.forbidden_calls:
            self._report("this system cannot pin, so the process stays where it is")
            return self.plan.reserved
        with self._roster.lock:
            self._moved.move(self.plan.reserved)
        return self.plan.reserved

    def verify(self, interval: float = 0.25) -> Report:
        """Watch the running workers for `interval` seconds, and return a Report on them and their placements.

        Raises Error if none is running.

        >>> with OMPProcessManager() as manager:
        ...     worker = manager.popen(0, ["sleep", "60"])
        ...     manager.verify(0.05).ok
        True
        """
        from ompplace._check import examine
        from ompplace._inspection import readable

        live = self._roster.placements()
        if not live:
            raise Error("no worker of this manager is running; start one with popen, process or executor")
        return readable(examine(list(live), interval, live))

    def close(self) -> None:
        """Stop the workers and the processes below them, end the claim, leave the reserved cores."""
        self._roster.close()
        if self._job.claim:
            self._job.claim.release()
        with self._roster.lock:
            self._moved.restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class OMPProcessManager(Manager):
    """Divides the CPUs among workers, and starts each with its mask, memory policy, variables and preload.

    Start workers with `popen`, `process` or `executor`. `apply`, `run` and `env` are for code that starts
    them by itself. As a context manager it calls `close` at the end, which stops those that still run.

    Args:
        workers: How many there are. By default one, or under a launcher such as mpirun, just this rank.
        topology: A Topology, or a folder or archive to read one from. By default this machine.
        cpus: The CPUs to divide, such as "0-15,32-47". By default all that this process may use.
        threads: The size of each team, or "keep" to set no count. By default a thread for each core.
        smt: Threads for each core, or "all".
        strategy: Whole "sockets", "nodes", "books", "l3" groups or "cores" for each worker.
        map: Each worker's exact CPUs, such as "0-3|4-7".
        near: A device for each worker to be near, such as "cuda:0,cuda:1", or "gpu" for each one's own.
        kind: Only "performance" or "efficiency" cores.
        l3: "spread" puts a small team on many L3 caches, and "packed" on few.
        equal: Trim every team to the smallest.
        reserve: Cores to leave free, as for `move_to_reserved`.
        claim: Take this many cores, which no other job has claimed, until `close`.
        wait: With `claim`, wait for cores in place of failing.
        rank: Plan for all the workers, but keep only this one's placement.
        children: Divide each worker's CPUs among this many processes that it starts.
        bind: "threads" pins each thread, "strict" the first too, "worker" only the process, or "none".
        spin: Whether idle threads spin: "always", "never", or by default "auto", unless they are crowded.
        memory: The memory policy: "bind", "prefer", "interleave" or "none". By default it prefers local.
        runtime: What to preload: "gnu", "llvm", "intel", a path or "none". By default a safe one.
        allocator: "tcmalloc", "jemalloc", "mimalloc", a path, or "system" to leave malloc as it is.
        home: False lets a team's first thread drift from its own CPU.
        inherit: Give a worker's preload and pins to the programs that it starts.

    Attributes:
        plan: The Plan, with a Placement for each worker.
        topology: The machine that it is for.

    Raises:
        PlanError: An option is wrong, or cannot be met on this machine.
        TopologyError: `topology` describes no machine.

    >>> import sys
    >>> with OMPProcessManager(workers=2) as manager:
    ...     workers = [manager.popen(rank, [sys.executable, "-c", "pass"]) for rank in range(2)]
    ...     [worker.wait() for worker in workers]
    [0, 0]
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        topology: Topology | str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        with errors_in_keywords():
            parsed = parse_options({"workers": workers, **options})
            machine = topology if isinstance(topology, Topology) else Topology.read(topology)
            job = make_job(machine, parsed, original_environment())
        super().__init__(job, lambda message: warn(in_keywords(message)))

    def _prepare(self, *arguments: Any, **keywords: Any) -> tuple[Placement, Changes]:
        with errors_in_keywords():
            return super()._prepare(*arguments, **keywords)


def _words(command: Word | Sequence[Word] | None) -> list[str] | None:
    if command is None:
        return None
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    if not words:
        raise Error("the command is empty; give a program and its arguments")
    return [os.fsdecode(word) for word in words]
