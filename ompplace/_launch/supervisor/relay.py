"""The relay: the process that the user started. It passes signals on to a keeper, the workers' parent.

Each of the two covers for the other's sudden death: both adopt orphans, so whichever is left still has
every descendant below it, even after SIGKILL.
"""

from __future__ import annotations

import os
import signal
import sys

from ompplace._launch.command import exit_status
from ompplace._launch.supervisor.keeper import FROM_TERMINAL, Keeper
from ompplace._linux import adopt_orphans

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ompplace._launch.command import Worker

_RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80


def supervise(
    workers: Sequence[Worker],
    grace: float,
    tag: bool,
    say: Callable[[str], None],
    warn: Callable[[str], None],
    on_start: Callable[[int], None] | None = None,
) -> int:
    """Run the workers to their end, and return the exit status. `on_start` gets their parent's pid."""
    relayed = {number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN}  # as under nohup
    awaited = {*relayed, signal.SIGCHLD}
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    for number in awaited:
        signal.signal(number, signal.SIG_DFL)
    terminal = _Terminal()
    adopt_orphans()
    # A shell that execs ompplace hands over its own children, which are not ours to stop.
    inherited = _children()
    orders, to_keeper = os.pipe()
    group = os.getpgrp() if terminal.is_ours else None
    keeper = os.fork()
    if keeper == 0:
        status = 1
        try:
            os.close(to_keeper)
            status = Keeper(orders, grace, say, warn).run(workers, group, original_mask, tag)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    os.close(orders)
    if on_start:
        on_start(keeper)
    interrupted = False
    while True:
        event = signal.sigwaitinfo(awaited)
        if event.si_signo == signal.SIGCHLD:
            pid, status = os.waitpid(keeper, os.WNOHANG)
            if pid:
                break
            continue
        interrupted = True
        # Ctrl-C has reached the workers already. A hang-up goes to the session's leader alone.
        typed = terminal.is_ours and event.si_code == _SI_KERNEL and event.si_signo != signal.SIGHUP
        try:
            os.write(to_keeper, bytes([event.si_signo | FROM_TERMINAL * typed]))
        except BrokenPipeError:
            pass
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        from ompplace._process.descendants import stop_trees

        say("the workers' parent process was killed; stopping what is left of them")
        stop_trees(_children() - inherited, grace)
    # After a clean end, changed settings are meant, or belong to a pager further down the pipeline.
    if code or interrupted:
        terminal.restore()
    return exit_status(code)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    import psutil

    return {child.pid for child in psutil.Process().children()}


class _Terminal:
    """The controlling terminal, whose settings a killed worker may leave raw.

    If it `is_ours`, the workers join this process group, so that they can read it and Ctrl-Z stops them.
    """

    def __init__(self) -> None:
        self.is_ours = False
        self.settings: list[Any] | None = None
        try:
            self.descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
            in_front = os.tcgetpgrp(self.descriptor) == os.getpgrp()
        except OSError:
            return
        self.is_ours = in_front or os.isatty(0)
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
