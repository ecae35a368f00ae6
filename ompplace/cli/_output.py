"""Messages for stderr, and colour and wrapping for stdout."""

import os
import sys

from ompplace._text import printable

WIDTH = 80
BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "1;31", "32", "33"
COLOURS = ("1;36", "1;33", "1;32", "1;35", "1;34", "1;31")  # for telling workers or jobs apart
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


class Painter:
    def __init__(self, descriptor: int = 1) -> None:
        wanted = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        forced = os.environ.get("FORCE_COLOR", "0") not in ("", "0")
        self.enabled = (wanted or forced) and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.enabled and style else text


def wrapped(text: str, first: str = "", indent: int | None = None, break_words: bool = True) -> list[str]:
    """`text` after the prefix `first`, within the width."""
    import textwrap

    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * (len(first) if indent is None else indent),
        break_on_hyphens=False,
        break_long_words=break_words,
    )


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
