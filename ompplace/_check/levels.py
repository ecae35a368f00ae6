"""How crowded a fair scheduler leaves threads with given masks."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from ompplace._cpuset import CpuSet

_MOST_UNIONS = 500  # Real masks mostly lie inside each other, and give none.


def levels(masks: Iterable[CpuSet]) -> dict[CpuSet, Fraction]:
    """For each mask, how many busy threads there are for each CPU where its threads run. It is at least 1.

    The most crowded CPUs go to the threads that have no others, and so on for the rest.
    """
    threads = Counter(masks)
    found = dict.fromkeys(threads, Fraction(1))
    left = {mask: mask for mask in threads if mask}
    while left:
        densities = {
            area: Fraction(sum(threads[mask] for mask, cpus in left.items() if cpus <= area), len(area))
            for area in _areas(set(left.values()))
        }
        worst = max(densities.values())
        if worst <= 1:
            break
        full = CpuSet().union(*(area for area, density in densities.items() if density == worst))
        found |= {mask: worst for mask, cpus in left.items() if cpus <= full}
        left = {mask: cpus - full for mask, cpus in left.items() if not cpus <= full}
    return found


def _areas(masks: set[CpuSet]) -> set[CpuSet]:
    """Each mask, and each union of masks that overlap in part."""
    areas, wide = set(masks), [mask for mask in masks if len(mask) > 1]
    newest = set(wide)
    while newest and len(areas) < len(masks) + _MOST_UNIONS:
        newest = {area | mask for area in newest for mask in wide if area & mask} - areas
        areas |= newest
    return areas
