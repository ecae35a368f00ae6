"""Draws the CPU map: a column a core, a row for each of its siblings, and a bar between L3 groups."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

from ompplace._cpuset import CpuSet
from ompplace._render.terminal import BOLD, DIM, WIDTH, Painter, wrapped
from ompplace._text import brief, byte_size, counted
from ompplace._topology import Topology

Mark = Callable[[int], tuple[str, str]]  # a CPU's letter and its style
Row = list[list[CpuSet]]  # cores, by L3 group
Labels = dict[int | None, list[str]]  # devices, by the id of their node

_LABEL = 15
_ROOM = WIDTH - _LABEL - 3


def summary(topology: Topology) -> str:
    counts = [
        (len(topology.packages), "socket"),
        (len(topology.books) if len(topology.books) > 1 else 0, "book"),
        (len(topology.nodes), "node"),
        (len(topology.l3), "L3 group"),
        (len(topology.cores), "core"),
        (len(topology.online), "CPU"),
    ]
    return ", ".join(counted(number, noun) for number, noun in counts if number)


def draw(
    topology: Topology,
    mark: Mark,
    legend: Iterable[str],
    paint: Painter,
    devices: Labels | None = None,
    flags: Mapping[str, CpuSet] = {},  # letters, each with the cores that it stands under
) -> list[str]:
    cache_of = _positions(topology.l3)
    sections = []
    for node, title, cores in _sections(topology):
        groups: dict[int, list[CpuSet]] = {}
        for core in cores:
            groups.setdefault(cache_of.get(core._lowest(), -1), []).append(core)
        sections.append((node, title, list(groups.values())))
    roomy = all(2 * _width(groups) <= _ROOM for *_, groups in sections)
    rows = [list(_rows(groups)) for *_, groups in sections]
    lines, devices = [], dict(devices or {})
    for (node, title, _), section in zip(sections, rows, strict=True):
        lines.append(paint(title, BOLD))
        for row in section:
            lines += _draw_row(row, mark, {**flags, "e": topology.efficiency}, " " if roomy else "", paint)
        lines += _draw_devices("devices", devices.pop(node, []) if node is not None else [])
    bare = [node for node in topology.nodes if not node.cpus]
    if bare:
        memory = sum(node.memory or 0 for node in bare)
        title = f"node{'s' if bare[1:] else ''} {brief(CpuSet(node.id for node in bare), 40)}"
        lines.append(paint(f"{title}: no CPUs, {byte_size(memory) if memory else 'no memory'}", BOLD))
    for node, labels in devices.items():
        lines += _draw_devices("node unknown" if node is None else f"on node {node}", labels)
    notes = ["each column is one core"] if len(topology.cores) < len(topology.online) else []
    notes += ["| separates L3 groups"] if any(len(row) > 1 for section in rows for row in section) else []
    notes += ["e marks an efficiency core"] if topology.efficiency else []
    # Wrap between the entries only.
    text = "   ".join(entry.replace(" ", "_") for entry in (*legend, *notes))
    return [*lines, *(paint(line.replace("_", " "), DIM) for line in wrapped(text))]


def _draw_devices(heading: str, labels: list[str]) -> list[str]:
    return wrapped(", ".join(labels), f"  {heading:>{_LABEL}} ")


def _positions(groups: Iterable[CpuSet]) -> dict[int, int]:
    return {cpu: position for position, group in enumerate(groups) for cpu in group}


def _sections(topology: Topology) -> Iterator[tuple[int | None, str, list[CpuSet]]]:
    """A section a node, with its id, split where it holds several sockets or books."""
    node_of = _positions(node.cpus for node in topology.nodes)
    levels = {"socket": _positions(topology.packages), "book": _positions(topology.books)}
    by_node: dict[int, list[CpuSet]] = {}
    for core in topology.cores:
        by_node.setdefault(node_of.get(core._lowest(), len(topology.nodes)), []).append(core)
    for position, cores in sorted(by_node.items()):
        node_id, title, memory = None, "in no node", ""
        if position < len(topology.nodes):
            node = topology.nodes[position]
            node_id, title = node.id, f"node {node.id}"
            memory = (
                "" if node.memory is None else f": {byte_size(node.memory) if node.memory else 'no memory'}"
            )
        level = "book" if len(topology.books) > 1 else "socket"
        parts: dict[int, list[CpuSet]] = {}
        for core in cores:
            parts.setdefault(levels[level].get(core._lowest(), 0), []).append(core)
        # Many virtual machines call each core a socket.
        if max(len(topology.packages), len(topology.books)) == 1 or len(parts) > min(8, len(cores) / 2):
            yield node_id, title + memory, cores
            continue
        for at, (number, part) in enumerate(sorted(parts.items())):
            yield node_id, f"{title}, {level} {number}{'' if at else memory}", part


def _width(row: Row) -> int:
    return sum(map(len, row)) + len(row) - 1


def _rows(groups: Row) -> Iterator[Row]:
    """As few rows as fit, of about equal length, breaking an L3 group only if it alone is too long."""
    if len(groups) > 1 and _width(groups) > _ROOM and max(map(len, groups)) <= _ROOM:
        half = (len(groups) + 1) // 2
        yield from _rows(groups[:half])
        yield from _rows(groups[half:])
    elif _width(groups) > _ROOM:
        for group in groups:
            pieces = math.ceil(len(group) / _ROOM)
            size = math.ceil(len(group) / pieces)
            yield from ([group[at : at + size]] for at in range(0, len(group), size))
    elif groups:
        yield groups


def _label(cpus: list[int]) -> str:
    """The CPUs of a row, in the row's order."""
    items = []
    while cpus:
        step = cpus[1] - cpus[0] if cpus[1:] else 0
        length = next((at for at, cpu in enumerate(cpus) if cpu != cpus[0] + at * step), len(cpus))
        is_worth_a_range = step == 1 or (step > 1 and length >= 3)
        if not is_worth_a_range:
            length = 1
        stride = f":{step}" if step > 1 else ""
        items.append(f"{cpus[0]}-{cpus[length - 1]}{stride}" if length > 1 else str(cpus[0]))
        cpus = cpus[length:]
    return brief(",".join(items), _LABEL)


def _draw_row(row: Row, mark: Mark, flags: Mapping[str, CpuSet], gap: str, paint: Painter) -> Iterator[str]:
    def line(label: str, cells: dict[CpuSet, tuple[str, str]]) -> str:
        drawn = [
            gap.join(
                paint(gap.join(letter for letter, _ in run), style)
                for style, run in groupby(
                    (cells.get(core, (" ", "")) for core in group), lambda pair: pair[1]
                )
            )
            for group in row
        ]
        return f"  {label:>{_LABEL}} {paint(f'{gap}|{gap}', DIM).join(drawn)}".rstrip()

    siblings = {core: list(core) for group in row for core in group}
    for depth in range(max(map(len, siblings))):
        cpus = {core: members[depth] for core, members in siblings.items() if depth < len(members)}
        yield line(_label(list(cpus.values())), {core: mark(cpu) for core, cpu in cpus.items()})
    for letter, flagged in flags.items():
        if cells := {core: (letter, DIM) for core in siblings if core <= flagged}:
            yield line("", cells)
