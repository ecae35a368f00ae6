"""The workers' parent. It sleeps until one ends or the relay speaks, and leaves no descendant behind."""

from __future__ import annotations

import os
import select
import signal
import time

from ompplace._errors import Error
from ompplace._launch.command import CommandError, become, describe_end, exec_failure, exit_status
from ompplace._linux import adopt_orphans, die_with_parent
from ompplace._process.binding import Bound
from ompplace._process.descendants import descendants_of, signal_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from ompplace._launch.command import Worker
    from ompplace._launch.supervisor.tags import Tagger

FROM_TERMINAL = 0x80  # added to a signal's number when the workers have had it already
_LINGER_SECONDS = 0.5  # for a finished worker's helpers, such as a tee, to end by themselves


class Keeper:
    def __init__(
        self, orders: int, grace: float, say: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.orders, self.grace, self.say, self.warn = orders, grace, say, warn
        self.ranks: dict[int, int] = {}
        self.status = 0
        self.stopping = self.orphaned = self.has_announced_kill = False
        self.deadline: float | None = None
        self.poller = select.poll()

    def run(self, workers: Sequence[Worker], group: int | None, mask: Iterable[int], tag: bool) -> int:
        """`group` is the process group for the workers, or None for one each; `mask`, their signal mask."""
        os.setpgid(0, 0)  # out of reach of a SIGKILL to the relay's group
        adopt_orphans()
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # this group writes from the background
        self.poller.register(woken, select.POLLIN)
        self.poller.register(self.orders, select.POLLIN)
        tagger = None
        if tag:
            from ompplace._launch.supervisor.tags import Tagger

            tagger = Tagger()
        self._start_all(workers, group, mask, tagger)
        # In ps this process looks like the relay, so a kill may come here instead.
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, lambda number, frame: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if tagger:
            tagger.start(on_end=lambda: os.write(wake, b"\0"))
        # A Ctrl-C from before a worker was there has not reached it.
        if any(descriptor == self.orders for descriptor, _ in self.poller.poll(0)):
            self._obey(resend=True)
        while self._reap() or (tagger and not tagger.finished and not self.orphaned):
            wait = None if self.deadline is None else min(3600, max(0, self.deadline - time.monotonic()))
            for descriptor, _ in self.poller.poll(None if wait is None else wait * 1000):
                if descriptor != woken:
                    self._obey()
                elif signal.SIGTERM in os.read(woken, 4096) and not self.stopping:
                    self._stop(signal.SIGTERM)
            if self.deadline is not None and time.monotonic() >= self.deadline and not self._escalate():
                break
        return self.status

    def _start_all(
        self, workers: Sequence[Worker], group: int | None, mask: Iterable[int], tagger: Tagger | None
    ) -> None:
        try:
            for worker in workers:  # Try every mask before the first worker starts.
                with Bound(worker.placement, self.warn):
                    pass
            for worker in workers:
                outputs = tagger.pipes(worker.placement.rank) if tagger else []
                try:
                    with Bound(worker.placement, self.warn):
                        self._start(worker, group, mask, outputs)
                finally:
                    for descriptor in outputs:
                        os.close(descriptor)
        except (Error, OSError) as error:
            self.say(f"cannot start a worker: {error.strerror}" if isinstance(error, OSError) else str(error))
            self.status = error.status if isinstance(error, CommandError) else 2
            self._stop(signal.SIGTERM)

    def _start(self, worker: Worker, group: int | None, mask: Iterable[int], outputs: list[int]) -> None:
        failure, report = os.pipe()
        keeper = os.getpid()
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, group or 0)
                die_with_parent(signal.SIGKILL)
                for target, descriptor in enumerate(outputs, 1):
                    os.dup2(descriptor, target)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                if os.getppid() == keeper:
                    become(worker)
            except OSError as error:
                os.write(report, bytes([error.errno or 255]))
            finally:
                os._exit(126)
        os.close(report)
        code = os.read(failure, 1)
        os.close(failure)
        if code:
            raise exec_failure(worker.argv[0], code[0])
        self.ranks[pid] = worker.placement.rank

    def _reap(self) -> bool:
        """Collect what has ended. Returns whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                break
            if pid not in self.ranks:
                continue
            rank, code = self.ranks.pop(pid), os.waitstatus_to_exitcode(status)
            self.status = self.status or exit_status(code)
            # A Ctrl-C can end a worker before the relay's word of it has come.
            if code and not self.stopping and self.ranks and not self.orphaned:
                self._hear_relay()
            if code and not self.stopping:
                self.say(describe_end(rank, code) + ("; stopping the others" if self.ranks else ""))
                self._stop(signal.SIGTERM)
        if not self.ranks and self.deadline is None:
            self.deadline = time.monotonic() + _LINGER_SECONDS
        return True

    def _hear_relay(self) -> None:
        listener = select.poll()
        listener.register(self.orders, select.POLLIN)
        if listener.poll(50):
            self._obey()

    def _obey(self, resend: bool = False) -> None:
        orders = os.read(self.orders, 4096)
        if not orders and not self.orphaned:  # The relay was killed. Nobody waits for a graceful end now.
            self.poller.unregister(self.orders)
            self.orphaned = self.stopping = True
            self.deadline = time.monotonic()
        for order in orders:
            number = None if order & FROM_TERMINAL and not resend else order & ~FROM_TERMINAL
            if order & ~FROM_TERMINAL in (signal.SIGINT, signal.SIGTERM):
                self._stop(number)
            elif number:
                for pid in self.ranks:
                    os.kill(pid, number)

    def _stop(self, number: int | None) -> None:
        if number:
            signal_all(descendants_of([os.getpid()]), number)
        if not self.stopping:
            self.stopping = True
            self.deadline = time.monotonic() + self.grace

    def _escalate(self) -> bool:
        """The time is up. Returns False if what is left cannot be ended."""
        if not self.stopping:
            self._stop(signal.SIGTERM)
            return True
        self._reap()
        if self.ranks and not self.orphaned and not self.has_announced_kill:
            ranks = ", ".join(map(str, self.ranks.values()))
            self.say(f"worker {ranks} did not stop within {self.grace:g} s; killing it")
            self.has_announced_kill = True
        left = descendants_of([os.getpid()])
        self.deadline = time.monotonic() + 0.1
        none_could_be_killed = bool(left) and signal_all(left, signal.SIGKILL) == 0
        if none_could_be_killed and self._reap():  # They may have ended by themselves meanwhile.
            self.say(f"process {left[0].pid} belongs to another user and cannot be stopped")
            return False
        if not left:
            self.deadline = None  # Only tagged output is left to pass on.
        return True
