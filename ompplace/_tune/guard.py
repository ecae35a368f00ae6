"""Splits `tune` in two, so that one process is left to stop the trial if the other is killed."""

import os
import signal
import sys
from collections.abc import Callable

from ompplace._linux import adopt_orphans, die_with_parent
from ompplace._process.descendants import descendants_of, signal_all, stop_trees

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run_in_guarded_child(work: Callable[[], int]) -> int:
    """Does the work in a child, and passes signals on to it. Returns its status, or minus a signal."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans()
    inherited = descendants_of([os.getpid()])  # from a shell that exec'd us
    relayed = [each for each in (*ENDINGS, signal.SIGTSTP) if signal.getsignal(each) != signal.SIG_IGN]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [*relayed, signal.SIGCHLD])
    child = os.fork()
    if child == 0:
        try:
            os.setsid()  # out of reach of a SIGKILL to the parent's group
            die_with_parent(signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            os._exit(work())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        number = signal.sigwait([*relayed, signal.SIGCHLD])
        if number == signal.SIGTSTP:
            os.kill(child, signal.SIGSTOP)
            signal_all(descendants_of([child]), signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            signal_all(descendants_of([child], with_roots=True), signal.SIGCONT)
        elif number != signal.SIGCHLD:
            os.kill(child, number)
    stop_trees([each.pid for each in descendants_of([os.getpid()]) if each not in inherited], 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return os.waitstatus_to_exitcode(ended[1])


class Pauses:
    """After Ctrl-Z a trial's time means nothing."""

    def __init__(self) -> None:
        self._has_paused = False
        signal.signal(signal.SIGCONT, self._note)

    def _note(self, number: int, frame: object) -> None:
        self._has_paused = True

    def take(self) -> bool:
        """Whether there has been one since the last call."""
        has_paused, self._has_paused = self._has_paused, False
        return has_paused
