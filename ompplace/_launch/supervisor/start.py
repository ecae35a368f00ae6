"""Forks the workers, each in its place and with the signal state that the caller left."""

from __future__ import annotations

import os
import signal

from ompplace._launch.command import become, exec_failure
from ompplace._linux import die_with_parent
from ompplace._process.binding import Bound
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from ompplace._launch.command import Worker
    from ompplace._launch.supervisor.tags import Tagger


class Inheritance(Record):
    """`group` is the workers' process group, or None for one each."""

    group: int | None
    blocked: frozenset[int]
    ignores_children: bool
    ignores_sigpipe: bool


def descriptors_needed(workers: int, tag: bool) -> int:
    """At the most, beyond those that the relay has open."""
    return 2 * workers + 4 if tag else 2


def start_all(
    workers: Sequence[Worker], given: Inheritance, tagger: Tagger | None, warn: Callable[[str], None]
) -> Iterator[tuple[int, int]]:
    """Yields each one's process id and rank."""
    for worker in workers:  # Try every mask before the first worker starts.
        with Bound(worker.placement, warn):
            pass
    for worker in workers:
        outputs: list[int] = []
        try:
            if tagger:
                outputs.append(tagger.pipe(worker.placement.rank, 1))
                outputs.append(tagger.pipe(worker.placement.rank, 2))
            with Bound(worker.placement, warn):
                pid = _start(worker, given, outputs)
        finally:
            for descriptor in outputs:
                os.close(descriptor)
        yield pid, worker.placement.rank


def _start(worker: Worker, given: Inheritance, outputs: list[int]) -> int:
    failure, report = os.pipe()
    keeper = os.getpid()
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, given.group or 0)
            die_with_parent(signal.SIGKILL)
            for target, descriptor in enumerate(outputs, 1):
                os.dup2(descriptor, target)
            if given.ignores_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, given.blocked)
            if os.getppid() == keeper:
                become(worker, given.ignores_sigpipe)
        except OSError as error:
            os.write(report, bytes([error.errno or 255]))
        finally:
            os._exit(126)
    os.close(report)
    code = os.read(failure, 1)
    os.close(failure)
    if code:
        raise exec_failure(worker.argv[0], code[0])
    return pid
