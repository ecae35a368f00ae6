"""Messages name the command line's options. The library's callers get them with its keywords instead."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ompplace._errors import Error
from ompplace._options import DECLARED

_KEYWORDS = {flag: name for name, each in DECLARED.items() for flag in (each.flag, each.short) if flag}
_FLAG = "|".join(sorted(map(re.escape, _KEYWORDS), key=len, reverse=True))
# What stands between backticks is a command to type, and what stands between quotes is the user's own text.
_QUOTED = "'[^']*'|\"[^\"]*\""
_MENTION = re.compile(rf"`[^`]*`|(?<!\w)(?:{_QUOTED})|(?<![\w-])({_FLAG})(?![\w-])( (?:{_QUOTED}|\S*[\w>]))?")


def in_keywords(message: str) -> str:
    return _MENTION.sub(_keyword_for, message)


def _keyword_for(mention: re.Match[str]) -> str:
    if not mention[1]:
        return mention[0]
    name, after = _KEYWORDS[mention[1]], mention[2] or ""
    option, word = DECLARED[name], after.strip()
    if not option.value:
        return f"{name}={not option.default}{in_keywords(after)}"
    if word.lstrip("-").isdecimal() or word.isupper() or word.startswith(("'", '"')):
        return f"{name}={word}"
    is_value = word in option.words or (word[:1] not in "-(" and not word.isalpha())
    return f"{name}={word!r}" if is_value else f"{name}={in_keywords(after)}"


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except Error as error:
        error.args = (in_keywords(str(error)),)
        raise
