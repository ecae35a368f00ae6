"""The relay: the process that the user started. It passes signals on to a keeper, the workers' parent.

Each of the two covers for the other's sudden death: both adopt orphans, so whichever is left still has
every descendant below it, even after SIGKILL.
"""

from __future__ import annotations

import os
import signal
import sys

from ompplace._errors import Error
from ompplace._launch.command import exit_status
from ompplace._launch.supervisor.keeper import ENDINGS, FROM_TERMINAL, STOPS, SUCCESS, Keeper
from ompplace._launch.supervisor.start import Inheritance, descriptors_needed
from ompplace._linux import adopt_orphans
from ompplace._process.signals import was_sigpipe_ignored
from ompplace._text import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ompplace._launch.command import Worker

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS)
_NOT_RELAYED = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, *_FAULTS)
# A terminal sends these to the whole group. A hang-up goes to the session's leader alone.
_TYPED = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *STOPS)
_SI_KERNEL = 0x80


def supervise(
    workers: Sequence[Worker],
    grace: float,
    tag: bool,
    say: Callable[[str], None],
    warn: Callable[[str], None],
    on_start: Callable[[int], None] | None = None,
) -> int:
    """Run the workers to their end. `on_start` gets their parent's pid.

    Returns the exit status, or -SIGINT if that signal came to this process and ended a worker.
    """
    relay = _Relay(len(workers), tag)
    given = relay.take_over_signals()
    adopt_orphans()
    # A shell that execs ompplace hands over its own children, which are not ours to stop.
    inherited = _children()
    keeper = os.fork()
    if keeper == 0:
        status = 1
        try:
            os.close(relay.to_keeper)
            os.close(relay.from_keeper)
            status = Keeper(relay.orders, relay.news, grace, say).run(workers, given, tag, warn)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    os.close(relay.orders)
    os.close(relay.news)
    if on_start:
        on_start(keeper)
    code = relay.wait_for(keeper)
    if code < 0:
        from ompplace._process.descendants import stop_trees

        say("the workers' parent process was killed; stopping what is left of them")
        stop_trees(_children() - inherited, grace)
    # After a clean end, changed settings are meant, or belong to a pager further down the pipeline.
    if code or not relay.received.isdisjoint(ENDINGS):
        relay.terminal.restore()
    return -signal.SIGINT if signal.SIGINT in relay.received & {*relay.heard} else exit_status(code)


class _Relay:
    def __init__(self, workers: int, tag: bool) -> None:
        self.received: set[int] = set()
        self.heard = b""
        self.has_news = False  # that it has yet to act on
        # What the caller ignores, as under nohup, the workers go on ignoring.
        numbers = signal.valid_signals() - {*_NOT_RELAYED}
        self.awaited = {
            signal.SIGCHLD,
            *(each for each in numbers if signal.getsignal(each) != signal.SIG_IGN),
        }
        try:
            # None of our pipes may take the place of a closed stdout. Writing to these still fails.
            while (filler := os.open(os.devnull, os.O_RDONLY)) <= 2:
                pass
            os.close(filler)
            self.terminal = _Terminal()
            self.orders, self.to_keeper = os.pipe()
            self.from_keeper, self.news = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            for spare in [os.dup(self.orders) for _ in range(descriptors_needed(workers, tag))]:
                os.close(spare)
        except OSError as error:
            needed = descriptors_needed(workers, tag) + 8
            raise Error(
                f"{error.strerror}: it takes {needed} to supervise {counted(workers, 'worker')}; "
                f"raise `ulimit -n`{', or drop --tag' if tag else ''}"
            ) from None

    def take_over_signals(self) -> Inheritance:
        given = Inheritance(
            group=os.getpgrp() if self.terminal.exists else None,
            blocked=frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, self.awaited)),
            ignores_children=signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN,
            ignores_sigpipe=was_sigpipe_ignored(),
        )
        for number in self.awaited & {signal.SIGINT, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_DFL)
        return given

    def wait_for(self, keeper: int) -> int:
        while SUCCESS not in self.heard:
            event = signal.sigwaitinfo(self.awaited)
            if event.si_signo == signal.SIGCHLD:
                pid, status = os.waitpid(keeper, os.WNOHANG)
                if pid:
                    self._listen()
                    self.received |= signal.sigpending()
                    return os.waitstatus_to_exitcode(status)
                self._stop_with_the_workers()
            elif event.si_pid == keeper:  # Its SIGCONT may be older than its word of a stop.
                self._stop_with_the_workers()
            else:
                if event.si_signo == signal.SIGCONT:
                    self.has_news = False
                self.received.add(event.si_signo)
                typed = self.terminal.exists and event.si_code == _SI_KERNEL and event.si_signo in _TYPED
                try:
                    os.write(self.to_keeper, bytes([event.si_signo | (FROM_TERMINAL if typed else 0)]))
                except BrokenPipeError:
                    pass
        return 0

    def _listen(self) -> bool:
        """Returns whether the keeper has said more."""
        try:
            more = os.read(self.from_keeper, 1 << 16)
        except BlockingIOError:
            return False
        self.heard += more
        return bool(more)

    def _stop_with_the_workers(self) -> None:
        self.has_news |= self._listen()
        while self.has_news and self.heard[-1] in STOPS and signal.SIGCONT not in signal.sigpending():
            number = self.heard[-1]
            # The signal stays pending, so any SIGCONT from after this last look for news cancels it.
            os.kill(os.getpid(), number)
            self.has_news = self._listen()
            if self.has_news:
                signal.sigtimedwait([number], 0)
            else:
                blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    import psutil

    return {child.pid for child in psutil.Process().children()}


class _Terminal:
    """The controlling terminal, whose settings a killed worker may leave raw.

    If it `exists`, the workers join this process group, so that they can read it and Ctrl-Z stops them.
    """

    def __init__(self) -> None:
        self.exists = False
        self.settings: list[Any] | None = None
        try:
            self.descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
            in_front = os.tcgetpgrp(self.descriptor) == os.getpgrp()
        except OSError:
            return
        self.exists = True
        if in_front:
            import termios

            self.settings = termios.tcgetattr(self.descriptor)

    def restore(self) -> None:
        if self.settings is None:
            return
        import termios

        try:
            if os.tcgetpgrp(self.descriptor) == os.getpgrp():
                termios.tcsetattr(self.descriptor, termios.TCSANOW, self.settings)
        except (OSError, termios.error):
            pass  # It has hung up.
