"""A trial's input, which must be the same each time, and its output, of which only the end is kept."""

import fcntl
import os
import re
import signal
import stat
import termios
import threading
from typing import IO

from ompplace._errors import Error
from ompplace._process import procfs

_KEPT_BYTES = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def open_input() -> IO[bytes]:
    """Our own input from where it stands, if that is a file, and otherwise nothing."""
    if not stat.S_ISREG(_input_mode()):
        return open(os.devnull, "rb")
    file = open(procfs.path_of_descriptor(0), "rb", buffering=0)  # noqa: SIM115
    file.seek(os.lseek(0, 0, os.SEEK_CUR))
    return file


def refuse_piped_input() -> None:
    """An empty pipe is what ssh and CI systems give any command."""
    mode = _input_mode()
    if (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
        raise Error(
            "the input is a pipe with data, which only one trial could read; "
            "save it to a file and add `< FILE`, or add `< /dev/null`"
        )


def _input_mode() -> int:
    try:
        return os.fstat(0).st_mode
    except OSError:
        return 0  # It is closed.


class Tail:
    """Drains a pipe from a thread."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._end = bytearray()
        self._thread = threading.Thread(target=self._drain, args=(pipe,), daemon=True)
        # The thread inherits this mask, and so takes no signal.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _drain(self, pipe: IO[bytes] | None) -> None:
        if pipe:
            with pipe:
                while data := os.read(pipe.fileno(), _KEPT_BYTES):
                    self._end += data
                    del self._end[:-_KEPT_BYTES]

    def text(self) -> str:
        """For when the writers have been stopped. One that has become another user's may live on."""
        self._thread.join(1)
        return _COLOUR.sub("", "\n".join(bytes(self._end).decode(errors="replace").splitlines()))
