"""`ompplace activate`."""

import os
import sys

from ompplace._errors import Error
from ompplace._launch.activation import activation
from ompplace._launch.environment import Changes
from ompplace._process import procfs
from ompplace._text import either
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, say, warn
from ompplace.cli._planning import given_environment
from ompplace.cli._verbs import SYSTEMD, VERBS
from ompplace.cli.render.variables import for_fish, for_posix_shell, for_systemd


def reader_of(verb: str, arguments: Arguments) -> str:
    """The shell that is to read the lines. It may be given by its path, as $SHELL has it."""
    usual = "fish" if procfs.name(os.getppid()) == "fish" else "sh"
    typed, known = " ".join(arguments.operands) or usual, VERBS[verb].words
    reader = os.path.basename(typed).strip().lower()
    if reader not in (*known, "sh", "dash", "ksh"):
        raise Error(f"{verb} {typed!r:.40}: name one of {either(known)}")
    return reader


def print_lines(verb: str, reader: str, changes: Changes) -> None:
    if lines := {"fish": for_fish, SYSTEMD: for_systemd}.get(reader, for_posix_shell)(changes):
        emit("\n".join(lines))
    if os.isatty(1) and reader != SYSTEMD:
        how = f"ompplace {verb} fish | source" if reader == "fish" else f'eval "$(ompplace {verb})"'
        say(f"nothing has changed yet; your shell must read those lines, so type: {how}")


def main(arguments: Arguments) -> int:
    reader = reader_of("activate", arguments)
    if sys.platform != "linux":
        raise Error("activate needs Linux; put `ompplace run --` in front of each command")
    # A service has none of the variables of whoever writes its file.
    changes, warnings = activation({} if reader == SYSTEMD else given_environment(), reader != SYSTEMD)
    for message in warnings:
        warn(message)
    print_lines("activate", reader, changes)
    return 0
