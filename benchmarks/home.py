"""Sending the first thread home: what it saves beside a busy process."""

import statistics
from contextlib import ExitStack

from benchmarks.measure import Settings, duration, has, interleave, skipped, verdict
from benchmarks.recipes import Crew, busy_process
from ompplace import OMPProcessManager


def run(settings: Settings) -> None:
    if OMPProcessManager().plan[0].threads < 2:
        return skipped("all of it", "two cores")
    if not has("torch", "sklearn"):
        return skipped("the busy neighbour", "torch and scikit-learn")
    with ExitStack() as stack:
        names = ("strict+preload", "ompplace", "--no-home")
        crews = {name: stack.enter_context(Crew(name, 1, "torch")) for name in names}
        stack.enter_context(busy_process())
        samples: dict[str, list[float]] = {name: [] for name in names}

        def timer(name: str) -> float:
            # The same number from each turn: a stalled one has few repeats, and must not count for less.
            (times,) = crews[name].run("small ops")
            samples[name] += [times[at * len(times) // 20] for at in range(20)]
            return 0

        interleave({name: lambda name=name: timer(name) for name in names}, 100)
    cuts = {name: statistics.quantiles(times, n=20) for name, times in samples.items()}
    for name in names[1:]:
        for title, at, limit in (("median", 9, 1.2), ("95th percentile", 18, 2)):
            ours, strict = cuts[name][at], cuts["strict+preload"][at]
            target = verdict(ours / strict, at_most=limit) if name == "ompplace" else ""
            times = f"{duration(ours)} / {duration(strict)}"
            print(f"  100 small ops, {title}, {name} / strict: {times} = {ours / strict:.2f} {target}")
