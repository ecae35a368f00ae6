"""`ompplace completion`."""

import os

from ompplace._errors import Error
from ompplace._text import either, unquoted
from ompplace.cli._arguments import Arguments, unknown
from ompplace.cli._verbs import SHELLS
from ompplace.cli.render.completion import SCRIPTS


def main(arguments: Arguments) -> int:
    if len(arguments.operands) != 1:
        raise Error(f"completion needs one shell, {either(SHELLS)}, as in `ompplace completion bash`")
    shell = os.path.basename(unquoted(arguments.operands[0])).lower()  # $SHELL is a path
    if shell not in SHELLS:
        raise unknown("shell", arguments.operands[0], list(SHELLS), f"use {either(SHELLS)}")
    print(SCRIPTS[shell]())
    return 0
