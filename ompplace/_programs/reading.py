"""Reads a known program's command as that program would."""

from __future__ import annotations

from ompplace._programs.known import Known
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

_MOST_WORKERS = 65536


class Reading(Record):
    """`workers` is 0 if the program works in its own process. It is None if the number is not certain."""

    workers: int | None = 0
    has_one_a_gpu: bool = False
    tasks: int | None = 1  # threads of one worker that compute at once; None for one a CPU


def read_command(row: Known, words: Sequence[str], environ: Mapping[str, str]) -> Reading:
    if not row.flags:
        return Reading()
    given = dict(
        [*_options_in(row, environ.get(row.argument_variable, "").split()), *_options_in(row, words)]
    )
    tasks = (_number(given.get(row.tasks_flag, "")) or None) if row.tasks_flag else 1
    doubts = row.doubts.split()
    is_abbreviated = any(name.startswith(option) for name in doubts for option in given if len(option) > 3)
    if is_abbreviated or any(name in given or environ.get(name) for name in doubts):
        return Reading(workers=None, tasks=tasks)
    text = given.get(row.flags.split()[0], next(filter(None, map(environ.get, row.variables.split())), None))
    workers = row.default if text is None else _number(text) or None
    if workers == 1 and row.is_alone_with_one:
        workers = 0
    return Reading(workers=workers, tasks=tasks, has_one_a_gpu=text in row.gpu_words.split())


def _number(text: str) -> int | None:
    text = text.strip("'\" ").removeprefix("+")
    return min(int(text), _MOST_WORKERS) if text.isdecimal() and len(text) < 20 else None


def _options_in(row: Known, words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option with its value. Any spelling of the number of workers comes as the row's first."""
    flags, rest = row.flags.split(), list(words)
    ends_at_operand = row.valued_words is not None or row.switch_words is not None
    while rest and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            option, equals, value = word.partition("=")
            is_count = _is_one_of(option, row.flags)
            has_value = is_count or _long_has_value(row, option)
        elif word.startswith("-"):
            option, value = _short_option(row, word)
            is_count, equals = option in flags, value
            has_value = is_count or (len(option) == 2 and option[1] in row.valued_letters)
        elif ends_at_operand:
            return
        else:
            continue
        if has_value and not equals and rest:
            value = rest.pop(0)
        yield flags[0] if is_count else option, value


def _short_option(row: Known, word: str) -> tuple[str, str]:
    """The option that ends a group such as -rP4, and the rest of the word."""
    for at, letter in enumerate(word[1:], 1):
        if letter in row.valued_letters + row.attached_letters or f"-{letter}" in row.flags.split():
            return f"-{letter}", word[at + 1 :].removeprefix("=")
    return word, ""


def _is_one_of(option: str, names: str) -> bool:
    """getopt and argparse take any prefix that is unique. These programs' prefixes are from five letters."""
    return any(name == option or (len(option) >= 7 and name.startswith(option)) for name in names.split())


def _long_has_value(row: Known, option: str) -> bool:
    if row.switch_words is not None:
        return not _is_one_of(option.replace("_", "-"), row.switch_words)
    return _is_one_of(option, f"{row.valued_words or ''} {row.tasks_flag}")
