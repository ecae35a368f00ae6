"""Draws the `work` suite's ratios as a table of coloured cells, in SVG."""

from collections.abc import Mapping, Sequence
from html import escape

_SHADES = ((1.1, "#d9f0d3"), (1.5, "#fdf3c4"), (3, "#fcc98a"), (float("inf"), "#ef8a7a"))
_LABEL, _CELL, _ROW, _HEAD, _GAP = 90, 52, 19, 52, 24


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'


def draw(tables: Mapping[str, Mapping[str, Mapping[str, float]]], recipes: Sequence[str]) -> str:
    """A panel for each table, two abreast, with a row a job and a column a recipe."""
    width = _LABEL + _CELL * len(recipes) + _GAP
    height = _HEAD + _ROW * max(map(len, tables.values())) + _GAP
    parts = [_text(10, 20, "Time as a multiple of the best peer's. Green is within 1.1; lower is better.")]
    for number, (title, table) in enumerate(tables.items()):
        left, top = 10 + number % 2 * width, 36 + number // 2 * height
        parts.append(_text(left, top + 14, title, 'font-weight="bold" font-size="13"'))
        for column, recipe in enumerate(recipes):
            x = left + _LABEL + _CELL * column
            centred = 'text-anchor="middle"' + ' font-weight="bold"' * (recipe == "ompplace")
            for line, word in enumerate(reversed(recipe.replace("+", " +").split())):
                parts.append(
                    _text(x + _CELL / 2, top + _HEAD - 5 - 12 * line, word, f'font-size="10" {centred}')
                )
            for row, ratios in enumerate(table.values()):
                y, ratio = top + _HEAD + _ROW * row, ratios[recipe]
                shade = next(colour for limit, colour in _SHADES if ratio <= limit)
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{_CELL - 2}" height="{_ROW - 2}" fill="{shade}"/>'
                )
                parts.append(_text(x + _CELL / 2, y + 13, f"{ratio:.{2 if ratio < 10 else 0}f}", centred))
        parts += [_text(left, top + _HEAD + _ROW * row + 13, job) for row, job in enumerate(table)]
    size = f'width="{2 * width}" height="{30 + height * ((len(tables) + 1) // 2)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
