"""Parsing a CPU list and formatting it again, beside Python sets and hwloc's bitmap."""

import random
import timeit

from benchmarks.measure import Settings, Timer, compare, interleave, load_peers, skipped
from ompplace import parse_mask


def python_parse(text: str) -> set[int]:
    cpus: set[int] = set()
    for item in text.split(","):
        first, _, last = item.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def python_format(cpus: set[int]) -> str:
    ordered, items = sorted(cpus), []
    first = last = ordered[0]
    for cpu in [*ordered[1:], -1]:
        if cpu != last + 1:
            items.append(str(first) if first == last else f"{first}-{last}")
            first = cpu
        last = cpu
    return ",".join(items)


def _timer(statement: str, text: str, repeats: int) -> Timer:
    names = {
        "text": text,
        "parse_mask": parse_mask,
        "python_parse": python_parse,
        "python_format": python_format,
    }
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(repeats) / repeats


def run(settings: Settings) -> None:
    peers = load_peers(settings)
    if not peers:
        skipped("hwloc's bitmap", "gcc and libhwloc-dev")
    for size in (8, 768, 8192):
        shapes = {"dense": range(size), "scattered": random.Random(0).sample(range(size), size // 2)}
        for shape, cpus in shapes.items():
            text = python_format(set(cpus))
            assert str(parse_mask(text)) == text
            repeats = 200_000 // (len(text) + 20)
            timers = {
                "ours": _timer("str(parse_mask(text))", text, repeats),
                "python": _timer("python_format(python_parse(text))", text, 20_000 // size),
            }
            if peers and size > 8:
                timers["hwloc"] = lambda text=text, n=repeats: peers.time_hwloc_bitmap(text.encode(), n)
            times = interleave(timers, 25)
            compare(
                f"{size} {shape}: Python / ours",
                times["python"],
                times["ours"],
                at_least=20 if size > 8 else 1,
            )
            if "hwloc" in times:
                compare(f"{size} {shape}: hwloc / ours", times["hwloc"], times["ours"], at_least=1)
