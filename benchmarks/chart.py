"""Draws results as SVG."""

from collections.abc import Mapping
from html import escape

_FASTER, _LEVEL, _SLOWER = "#b7e0ae", "#eeeeee", "#f5b5a6"
_WITHOUT, _WITH = "#a6a6a6", "#2b7bba"
_CENTRED, _BOLD = 'text-anchor="middle"', 'font-weight="bold" font-size="13"'
_FAINT = 'fill="#555555"'
_LABEL, _CELL, _ROW, _HEAD, _GAP = 110, 64, 19, 52, 24
_BAR_LABEL, _FULL_BAR = 150, 440


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:.1f}" height="{_ROW - 2}" fill="{colour}"/>'


def _document(width: float, height: float, parts: list[str]) -> str:
    size = f'width="{width:g}" height="{height:g}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _panel(left: float, top: float, table: Mapping[str, Mapping[str, float]], level: float) -> list[str]:
    parts = []
    for column, peer in enumerate(next(iter(table.values()))):
        middle = left + _LABEL + _CELL * (column + 0.5)
        for line, words in enumerate(reversed(peer.rsplit(" ", 1))):
            parts.append(_text(middle, top - 5 - 12 * line, words, _CENTRED))
    for row, (job, gains) in enumerate(table.items()):
        y = top + _ROW * row
        parts.append(_text(left, y + 13, job))
        for column, gain in enumerate(gains.values()):
            x = left + _LABEL + _CELL * column
            colour = _FASTER if gain > level else _SLOWER if gain < 1 / level else _LEVEL
            parts.append(_box(x, y, _CELL - 2, colour))
            parts.append(_text(x + _CELL / 2, y + 13, f"{gain:.{2 if gain < 10 else 0}f}", _CENTRED))
    return parts


def panels(tables: Mapping[str, Mapping[str, Mapping[str, float]]], level: float, machine: str) -> str:
    """A panel for each table, two abreast, with a row a job and a column a peer. Within `level` is a tie."""
    width = _LABEL + _CELL * max(len(row) for table in tables.values() for row in table.values()) + _GAP
    height = _HEAD + _ROW * max(map(len, tables.values())) + _GAP
    heading = "ompplace's speed as a multiple of each other way's. Green is faster, and red is slower."
    parts = [_text(10, 20, heading, _BOLD), _text(10, 38, machine, _FAINT)]
    for number, (title, table) in enumerate(tables.items()):
        left, top = 10 + number % 2 * width, 54 + number // 2 * height
        parts += [_text(left, top + 14, title, _BOLD), *_panel(left, top + _HEAD, table, level)]
    return _document(2 * width, 48 + height * ((len(tables) + 1) // 2), parts)


def bars(speeds: Mapping[str, tuple[float, float]], heading: str, note: str, style: str = ".0%") -> str:
    """For each job, its speed without ompplace and with it. `style` is their format."""
    parts, top = [_text(10, 20, heading, _BOLD)], 34
    longest = max(1, *map(max, speeds.values()))
    for job, pair in speeds.items():
        parts.append(_text(10, top + _ROW + 3, job))
        for speed, label, colour in zip(pair, ("without", "with ompplace"), (_WITHOUT, _WITH), strict=True):
            length = _FULL_BAR * speed / longest
            parts.append(_box(_BAR_LABEL, top, length, colour))
            parts.append(_text(_BAR_LABEL + length + 5, top + 13, f"{speed:{style}} {label}"))
            top += _ROW
        top += _ROW // 2
    return _document(_BAR_LABEL + _FULL_BAR + 2 * _CELL, top + 18, [*parts, _text(10, top + 8, note, _FAINT)])
