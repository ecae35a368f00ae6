"""`ompplace deactivate`."""

from ompplace._launch.activation import deactivation
from ompplace.cli._activate import print_lines, reader_of
from ompplace.cli._arguments import Arguments
from ompplace.cli._planning import given_environment


def main(arguments: Arguments) -> int:
    print_lines("deactivate", reader_of("deactivate", arguments), deactivation(given_environment()))
    return 0
