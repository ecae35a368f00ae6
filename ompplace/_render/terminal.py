"""Colour, wrapping and tables."""

import os

from ompplace._text import printable

WIDTH = 80
BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "1;31", "32", "33"
COLOURS = ("1;36", "1;33", "1;32", "1;35", "1;34", "1;31")  # for telling workers or jobs apart


class Painter:
    def __init__(self, descriptor: int | None = 1) -> None:
        """With no descriptor it never paints."""
        wanted = descriptor is not None and os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        forced = descriptor is not None and os.environ.get("FORCE_COLOR", "0") not in ("", "0")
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
