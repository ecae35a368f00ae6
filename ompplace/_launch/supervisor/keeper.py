"""The workers' parent. It sleeps until one ends or the relay speaks. Only a success leaves descendants.

Both ways, what it and the relay say to each other is signal numbers, a byte each.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import time

from ompplace._errors import Error
from ompplace._launch.command import CommandError, describe_end, exit_status
from ompplace._launch.supervisor.start import start_all
from ompplace._linux import adopt_orphans
from ompplace._process import procfs
from ompplace._process.descendants import descendants_of, signal_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ompplace._launch.command import Worker
    from ompplace._launch.supervisor.start import Inheritance
    from ompplace._launch.supervisor.tags import Tagger

FROM_TERMINAL = 0x80  # added to a signal's number when the workers have had it already
SUCCESS = 0  # The relay may end, although the keeper stays to pass on output.
ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_MOMENT = 0.5  # seconds, for what needs next to none unless it is stuck


def _time_out(number: int, frame: object) -> None:
    raise TimeoutError


def _names(pids: list[int]) -> str:
    names = ", ".join(f"process {pid} ({procfs.name(pid)})" for pid in pids[:3])
    return f"{names} and {len(pids) - 3} more" if pids[3:] else names


class Keeper:
    def __init__(self, orders: int, news: int, grace: float, say: Callable[[str], None]) -> None:
        self.orders, self.news, self.grace, self._say = orders, news, grace, say
        self.relay = os.getppid()
        self.ranks: dict[int, int] = {}
        self.stopped: dict[int, int] = {}  # with the signal that did it
        self.tagger: Tagger | None = None
        self.status = 0
        self.is_alone = self.has_own_groups = False  # of the workers
        self.stopping = self.orphaned = self.has_named_victims = self.was_asked_to_stop = False
        self.deadline: float | None = None
        self.ending, self.ending_lapses = 0, -float("inf")  # the last of ENDINGS, and when its grace is over
        self.woken, self.wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.poller = select.poll()

    def run(
        self, workers: Sequence[Worker], given: Inheritance, tag: bool, warn: Callable[[str], None]
    ) -> int:
        os.setpgid(0, 0)  # out of reach of a SIGKILL to the relay's group
        adopt_orphans()
        self.is_alone, self.has_own_groups = len(workers) == 1, given.group is None
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(self.wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # this group writes from the background
        self.poller.register(self.woken, select.POLLIN)
        self.poller.register(self.orders, select.POLLIN)
        if tag:
            from ompplace._launch.supervisor.tags import Tagger

            self.tagger = Tagger()
        failure = None
        try:
            for pid, rank in start_all(workers, given, self.tagger, warn):
                self.ranks[pid] = rank
        except (Error, OSError) as error:
            failure = error
        if self.tagger:  # while the signals are blocked, so that its thread takes none
            self.tagger.start(on_change=lambda: os.write(self.wake, b"\0"))
        self._listen_to_signals()
        if failure:
            self._give_up(failure)
        # A Ctrl-C from before a worker was there has not reached it.
        if any(descriptor == self.orders for descriptor, _ in self.poller.poll(0)):
            self._obey(resend=True)
        while self._reap():
            self._sleep(self.deadline)
            if self.deadline is None or time.monotonic() < self.deadline:
                continue
            if not (self.stopping or self.status or self.ending):
                self._leave_the_rest()
                break
            if not self._escalate():
                break
        else:
            self._finish_output()
        return self.status

    def _listen_to_signals(self) -> None:
        signal.signal(signal.SIGALRM, _time_out)
        # In ps this process looks like the relay, so a kill may come here instead.
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, signal.SIGTERM])

    def say(self, message: str) -> None:
        """A stderr that nobody reads must not keep this process from its duties."""
        try:
            signal.setitimer(signal.ITIMER_REAL, _MOMENT, _MOMENT)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            self._say(message)
        except TimeoutError:
            pass
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])

    def _give_up(self, error: Exception) -> None:
        self.say(f"cannot start a worker: {error.strerror}" if isinstance(error, OSError) else str(error))
        self.status = error.status if isinstance(error, CommandError) else 2
        self._stop(signal.SIGTERM)

    def _sleep(self, deadline: float | None) -> None:
        wait = None if deadline is None else 1000 * min(3600, max(0, deadline - time.monotonic()))
        for descriptor, _ in self.poller.poll(wait):
            if descriptor != self.woken:
                self._obey()
            elif signal.SIGTERM in os.read(self.woken, 4096):
                self._pass_on(signal.SIGTERM, is_needed=not self.stopping)
        self._report_lost_output()

    def _report_lost_output(self) -> None:
        while self.tagger and self.tagger.failures:
            name, code = self.tagger.failures.pop()
            if code == errno.EPIPE:  # The reader has had enough. A bare command would end in silence.
                self.status = self.status or exit_status(-signal.SIGPIPE)
            else:
                self.say(f"error: cannot write the workers' {name}: {os.strerror(code)}")
                self.status = self.status or 1

    def _finish_output(self) -> None:
        """A slow reader gets all of it, unless a signal has told us to end."""
        ended = time.monotonic()
        while self.tagger and not self.tagger.finished and not self.orphaned:
            deadline = max(self.ending_lapses, ended + _MOMENT) if self.ending_lapses > ended - 2 else None
            if deadline is not None and time.monotonic() >= deadline:
                self.say("nobody reads the workers' output, so the rest of it is dropped")
                self.status = self.status or exit_status(-self.ending)
                return
            self._sleep(deadline)
        self._report_lost_output()

    def _reap(self) -> bool:
        """Collect what has ended. Returns whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if pid == 0:
                break
            if pid in self.ranks:
                self._note_job_control(pid, os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0)
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    self._note_end(self.ranks.pop(pid), os.waitstatus_to_exitcode(status))
        if not self.ranks and self.deadline is None:  # What they have left behind may still be writing.
            self.deadline = time.monotonic() + (max(self.grace, _MOMENT) if self.tagger else self.grace)
        return True

    def _leave_the_rest(self) -> None:
        """They would outlive the bare command too. If their output is tagged, it must still be passed on."""
        left = [each.pid for each in descendants_of([os.getpid()])]
        if left and self.grace:
            self.say(f"leaving {_names(left)} running after {self.grace:g} s; --grace 0 does not wait")
        if self.tagger:
            self._tell(SUCCESS, signal.SIGCHLD)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self.tagger.join()

    def _tell(self, number: int, bell: int) -> None:
        try:
            os.write(self.news, bytes([number]))
            os.kill(self.relay, bell)
        except OSError:
            pass  # The relay was killed.

    def _note_job_control(self, pid: int, stop: int) -> None:
        if stop:
            self.stopped[pid] = stop
            self._have_relay_stop()  # each time, since a new stop can overtake word of a continuation
        elif self.stopped.pop(pid, 0) and not self.stopped:
            self._tell(signal.SIGCONT, signal.SIGCONT)

    def _have_relay_stop(self) -> None:
        """The shell watches only the relay. A SIGSTOP counts only as an answer to Ctrl-Z, such as top's."""
        stops = [stop for stop in self.stopped.values() if stop in STOPS]
        if stops or (self.stopped and self.was_asked_to_stop):
            self._tell(stops[0] if stops else signal.SIGTSTP, signal.SIGCHLD)

    def _note_end(self, rank: int, code: int) -> None:
        self._report_lost_output()  # which may be the cause
        self.status = self.status or exit_status(code)
        if code == -signal.SIGINT:
            self._tell(signal.SIGINT, 0)
        if code and not self.stopping and (self.ranks or code < 0):
            self._hear_relay()  # A signal to the group can end a worker before the relay's word has come.
        if not code or self.stopping:
            return
        if self.ending == signal.SIGINT and (code == -signal.SIGINT or time.monotonic() < self.ending_lapses):
            if self.ranks:  # They have had it too, and may be cleaning up.
                self._stop(None)
            return
        is_as_bare = code == -signal.SIGPIPE or (self.is_alone and (code > 0 or code == -signal.SIGINT))
        if not is_as_bare:
            self.say(describe_end(rank, code) + ("; stopping the others" if self.ranks else ""))
        if self.ranks:
            signal_all(descendants_of(self.ranks, with_roots=True), signal.SIGTERM)
            self._stop(None)

    def _hear_relay(self) -> None:
        listener = select.poll()
        listener.register(self.orders, select.POLLIN)
        if not self.orphaned and listener.poll(50):
            self._obey()

    def _obey(self, resend: bool = False) -> None:
        orders = os.read(self.orders, 4096)
        if not orders and not self.orphaned:  # The relay was killed. Nobody waits for a graceful end now.
            self.poller.unregister(self.orders)
            self.orphaned = self.stopping = self.has_named_victims = True
            self.deadline = time.monotonic()
        for order in orders:
            self._pass_on(order & ~FROM_TERMINAL, is_needed=resend or not order & FROM_TERMINAL)

    def _pass_on(self, number: int, is_needed: bool) -> None:
        if number in ENDINGS:
            self.ending, self.ending_lapses = number, time.monotonic() + self.grace
        if number in (*STOPS, signal.SIGCONT):
            self.was_asked_to_stop = number in STOPS
        if number in STOPS and signal.SIGSTOP in self.stopped.values():
            self._have_relay_stop()
        if number == signal.SIGTERM:
            self._stop(number if is_needed else None)
        elif number in ENDINGS and not self.ranks:  # A shell's background jobs ignore Ctrl-C.
            self._stop(signal.SIGTERM)
        elif is_needed and number == signal.SIGINT:  # as a terminal would
            signal_all(descendants_of([os.getpid()]), number)
        elif is_needed:
            to_group = self.has_own_groups and number in (signal.SIGTSTP, signal.SIGCONT)
            for pid in self.ranks:
                try:
                    os.kill(-pid if to_group else pid, number)
                except OSError:
                    pass  # It has left its group, or become another user's.

    def _stop(self, number: int | None) -> None:
        if number:
            signal_all(descendants_of([os.getpid()]), number)
        if not self.stopping:
            self.stopping = True
            self.deadline = self.deadline or time.monotonic() + self.grace

    def _name_victims(self, left: list[int]) -> None:
        if self.ranks:
            ranks = ", ".join(map(str, self.ranks.values()))
            self.say(f"worker {ranks} did not stop within {self.grace:g} s; killing it")
        elif left:
            self.say(
                f"killing {_names(left)}, left behind by a worker and still running after "
                f"{self.grace:g} s; --grace gives more time"
            )
        self.has_named_victims = True

    def _escalate(self) -> bool:
        """The time is up. Returns False if what is left cannot be ended."""
        self._reap()
        left = descendants_of([os.getpid()])
        if not self.has_named_victims:
            self._name_victims([process.pid for process in left])
        if not self.stopping:
            self._stop(signal.SIGTERM)
            self.deadline = time.monotonic() + min(self.grace, 2 * _MOMENT)
            return True
        self.deadline = time.monotonic() + 0.1
        none_could_be_killed = bool(left) and signal_all(left, signal.SIGKILL) == 0
        if none_could_be_killed and self._reap():  # They may have ended by themselves meanwhile.
            self.say(f"process {left[0].pid} belongs to another user and cannot be stopped")
            return False
        return True
