"""Shares whole nodes out among fewer workers, so that each worker's nodes are near each other."""

from __future__ import annotations

from ompplace._core import apportion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    Table = Sequence[Sequence[int]]


def group_by_distance(distance: Table, sizes: Sequence[int], workers: int) -> list[list[int]]:
    """Partition the positions of `sizes` into `workers` groups of about equal total size."""
    return sorted(sorted(group) for group in _group(distance, sizes, list(range(len(sizes))), workers))


def _group(distance: Table, sizes: Sequence[int], items: list[int], workers: int) -> list[list[int]]:
    if workers == 1:
        return [items]
    islands = _islands(distance, items)
    weights = [sum(sizes[item] for item in island) for island in islands]
    if workers >= len(islands):
        counts = apportion(workers, weights, [len(island) for island in islands])
        return [
            group
            for island, count in zip(islands, counts, strict=True)
            for group in _group(distance, sizes, island, count)
        ]
    apart = [[max(distance[a][b] for a in one for b in other) for other in islands] for one in islands]
    groups = _gather(apart, weights, workers)
    if len(islands) <= 32:
        _swap_nearer(apart, weights, groups)
    return [[item for island in group for item in islands[island]] for group in groups]


def _islands(distance: Table, items: list[int]) -> list[list[int]]:
    """The parts that the items first fall into as ever shorter links are cut: sockets, say."""
    for limit in sorted({distance[a][b] for a in items for b in items if a != b}, reverse=True):
        islands, rest = [], items
        while rest:
            island, rest = rest[:1], rest[1:]
            for member in island:
                island += [item for item in rest if distance[member][item] < limit]
                rest = [item for item in rest if distance[member][item] >= limit]
            islands.append(sorted(island))
        if len(islands) > 1:
            return islands
    return [[item] for item in items]


def _gather(distance: Table, sizes: list[int], workers: int) -> list[list[int]]:
    """Grow each group from the largest free item, nearest first, up to an even share."""
    groups, free = [], list(range(len(sizes)))
    for left in range(workers, 1, -1):
        total = sum(sizes[item] for item in free)
        group = [max(free, key=sizes.__getitem__)]
        free.remove(group[0])
        size, pull = sizes[group[0]], list(distance[group[0]])
        while len(free) >= left:
            fitting = [item for item in free if (2 * size + sizes[item]) * left <= 2 * total]
            if not fitting:
                break
            nearest = min(fitting, key=pull.__getitem__)
            free.remove(nearest)
            group.append(nearest)
            size += sizes[nearest]
            pull = [a + b for a, b in zip(pull, distance[nearest], strict=True)]
        groups.append(group)
    return [*groups, free]


def _swap_nearer(distance: Table, sizes: list[int], groups: list[list[int]]) -> None:
    """Greedy growth leaves the last group with the leftovers; trade items while that brings them nearer."""

    def pull(item: int, group: list[int], leaving: int) -> int:
        return sum(distance[item][other] for other in group if other != leaving)

    positions = [(group, at) for group in groups for at in range(len(group))]
    improved = True
    while improved:
        improved = False
        for one, first in positions:
            for other, second in positions:
                a, b = one[first], other[second]
                if (
                    one is not other
                    and abs(sizes[a] - sizes[b]) <= 1
                    and pull(b, one, a) + pull(a, other, b) < pull(a, one, a) + pull(b, other, b)
                ):
                    one[first], other[second], improved = b, a, True
