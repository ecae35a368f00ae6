"""Reads the number that `--metric` points at: all of it, or not at all."""

import re
from collections.abc import Iterator

from ompplace._errors import Error
from ompplace._record import Record

_GROUPING = "_'\u2019\u00a0\u202f\u2009"
# Digits, and whatever joins them to more digits.
_FIGURE = re.compile(rf"(?:(?<![\w.])\.)?\d+(?:(?:[.,:{_GROUPING}]| ?(?:h|m|min) ?|\.?[eE][-+]?)\d+)*")
# "0,950" and "12,5" have a decimal comma, which could not be told from a thousands' comma in "1,234".
_NUMBER = re.compile(rf"(?:[1-9]\d{{0,2}}(?:[,{_GROUPING}]\d{{3}})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?")
_DURATIONS = (
    re.compile(r"(?:(\d+) ?h ?)?(\d+) ?m(?:in)? ?(\d+(?:\.\d+)?)(?= ?s)"),
    re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)(?![.,:]?\d)"),
)
_MINUS = re.compile(r"(?<![\w-])[-\u2212]")
# Those that a program changes as its number grows.
_UNIT = re.compile(r" ?([kKMGT]i?B?|B|[nu\u00b5\u03bcm]?s|min|m|h|it)\b")


class MetricError(Error):
    pass


class Reading(Record):
    value: float
    unit: str
    line: str


def compile_metric(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError) as error:
        raise Error(f"--metric {pattern!r:.80}: {error}; write it as in 'tokens/s: ([0-9.]+)'") from None


def last_reading(metric: re.Pattern[str], text: str) -> Reading | None:
    """From the pattern's first group that has a number, or else the last in its whole match."""
    for match in reversed([*metric.finditer(text)]):
        for group in range(1, metric.groups + 1) or [0]:
            figures = [*_figures_at(match, group)]
            if group and len(figures) > 1:
                raise MetricError(
                    f"--metric's group has several numbers in {_line_of(figures[0])!r}; narrow it to one"
                )
            if figures:
                return _read(figures[-1])
    return None


def _figures_at(match: re.Match[str], group: int) -> Iterator[re.Match[str]]:
    """A group such as [0-9.]+ finds only a part of 1,234.5, so it is widened, but not over a comma or a colon
    that the pattern names."""
    text, (start, end) = match.string, match.span(group)
    if start == end:
        return
    named = tuple(mark for mark in ",:" if mark in match.re.pattern)
    first = start if text.endswith(named, match.start(), start) else text.rfind("\n", 0, start) + 1
    last = end if text.startswith(named, end, match.end()) else len(text)
    for figure in _FIGURE.finditer(text, first, last):
        if figure.start() >= end:
            return
        if figure.end() > start:
            yield figure


def _line_of(figure: re.Match[str]) -> str:
    text, start = figure.string, figure.start()
    return (text[:start].rpartition("\n")[2][-60:] + text[start : start + 80].partition("\n")[0]).strip()


def _read(figure: re.Match[str]) -> Reading:
    text, (start, end), line = figure.string, figure.span(), _line_of(figure)
    for form in _DURATIONS:
        if (duration := form.match(text, start)) and duration.end() == end:
            hours, minutes, seconds = map(float, duration.groups("0"))
            return Reading(value=3600 * hours + 60 * minutes + seconds, unit="s", line=line)
    if not _NUMBER.fullmatch(figure[0]):
        raise MetricError(
            f"--metric cannot be sure what {figure[0]!r:.40} means in the line {line!r}; "
            "have the program print a number such as 1234.5, as it may with LC_ALL=C"
        )
    value = float(re.sub(f"[,{_GROUPING}]", "", figure[0]))
    sign = -1 if start and _MINUS.match(text, start - 1) else 1
    unit = _UNIT.match(text, end)
    return Reading(value=sign * value, unit=unit[1] if unit else "", line=line)


def refuse_other_unit(first: Reading, later: Reading) -> None:
    if later.unit != first.unit:
        raise MetricError(
            f"--metric cannot compare {first.line!r} with {later.line!r}, since the unit has changed; "
            "have the program print its number in one unit"
        )
