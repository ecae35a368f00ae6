"""`ompplace capture`: saves the machine for `--sysroot`."""

from ompplace._errors import Error
from ompplace._machine.capture import capture
from ompplace.cli._arguments import Arguments


def main(arguments: Arguments) -> int:
    if len(arguments.operands) != 1 or arguments.operands[0] in ("", "-"):
        raise Error("capture needs one file to write, as in `ompplace capture machine.tar.gz`")
    capture(arguments.operands[0], arguments.values.get("sysroot"))
    return 0
