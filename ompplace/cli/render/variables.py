"""Changes to an environment, as lines for a shell or for systemd."""

import os
import string

from ompplace._errors import Error
from ompplace._launch.environment import Changes
from ompplace._text import shell_word

_PLAIN_IN_FISH = f"{string.ascii_letters}{string.digits}_-+=:,./".encode()


def for_posix_shell(changes: Changes) -> list[str]:
    """With semicolons they also survive an eval without quotes."""
    return [f"unset {n};" if v is None else f"export {n}={shell_word(v)};" for n, v in changes.items()]


def for_fish(changes: Changes) -> list[str]:
    return [f"set -e {n};" if v is None else f"set -gx {n} {_fish_word(v)};" for n, v in changes.items()]


def _fish_word(text: str) -> str:
    letters = (chr(byte) if byte in _PLAIN_IN_FISH else f"\\X{byte:02x}" for byte in os.fsencode(text))
    return "".join(letters) or "''"


def for_systemd(changes: Changes) -> list[str]:
    """In an EnvironmentFile all between single quotes is text: systemd.exec(5)."""
    values = {name: value for name, value in changes.items() if value is not None}
    for name, value in values.items():
        if "'" in value or not value.isprintable():
            raise Error(f"{name}={value!r:.80} cannot be written in an EnvironmentFile; use `ompplace run`")
    return [f"{n}='{v}'" if set(v) & set(' "\\$`#;') else f"{n}={v}" for n, v in values.items()]
