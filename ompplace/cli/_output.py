"""Messages for stderr, and results for stdout."""

import os
import sys

from ompplace._text import printable

_said: set[str] = set()


def say(message: str) -> None:
    """One write, so that the messages of several ranks do not mix."""
    text = "\n".join(map(printable, f"ompplace: {message}".split("\n"))) + "\n"
    try:
        if sys.stderr:
            sys.stderr.write(text)
            sys.stderr.flush()
    except OSError:
        pass  # Nobody is listening, which is no reason to abandon the workers.


def warn(message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(f"warning: {printable(message)}")


def emit(text: str) -> None:
    """Print a result, even where the terminal's encoding lacks a letter of some file's name."""
    if sys.stdout:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def redraw(text: str) -> None:
    """Over what the terminal shows. What does not fit is cut from above the last line."""
    lines, height = text.split("\n"), os.get_terminal_size(1).lines
    if 3 < height <= len(lines):
        lines[height - 3 : -1] = [f"({len(lines) - height + 2} more lines do not fit)"]
    home, clear_line, clear_below = "\x1b[H", "\x1b[K", "\x1b[J"
    emit(home + "\n".join(clear_line + line for line in lines) + clear_below)
