"""Real jobs under ompplace and under what people do instead, in both import orders.

Only ompplace's workers and one peer's are alive at a time, which bounds the memory.
"""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks import chart
from benchmarks.measure import Settings, has, interleave, machine, report, skipped
from benchmarks.recipes import PEERS, Crew, busy_process
from ompplace import OMPProcessManager

JOBS = ("torch matmul", "small ops", "boosting", "numpy matmul", "first token", "next token")
SITUATIONS = {"one job": (1, False), "two jobs": (2, False), "beside a busy process": (1, True)}
ORDERS = {"torch first": "torch", "sklearn first": "sklearn.ensemble"}
# A cell has as many rounds as fit its time, so that a peer which crawls cannot stretch the run.
CELL_SECONDS, FEWEST_ROUNDS = 3.2, 3
TARGET = 1.1
MOST_GB, MOST_MINUTES = 4, 15

Table = dict[str, dict[str, float]]  # for each job and peer, ompplace's speed as a multiple of the peer's


def _slowest_worker(crew: Crew, job: str) -> float:
    return max(statistics.mean(times) for times in crew.run(job))


def _gain(ours: Crew, theirs: Crew, job: str) -> float:
    timers = {"ours": partial(_slowest_worker, ours, job), "theirs": partial(_slowest_worker, theirs, job)}
    interleave(timers, 1, warm_up=False)  # to warm up
    gains, end = [], time.monotonic() + CELL_SECONDS
    while len(gains) < FEWEST_ROUNDS or time.monotonic() < end:
        timers = dict(reversed(timers.items()))
        seconds = {name: timer() for name, timer in timers.items()}
        gains.append(seconds["theirs"] / seconds["ours"])
    return statistics.median(gains)


def _gigabytes_in_use() -> float:
    us = psutil.Process()
    return sum(process.memory_full_info().pss for process in (us, *us.children())) / 1e9


def _measure(situation: str, order: str, jobs: list[str], memory: list[float]) -> Table:
    workers, beside_busy = SITUATIONS[situation]
    table: Table = {job: {} for job in jobs}
    with Crew("ompplace", workers, ORDERS[order]) as ours:
        for peer in PEERS:
            with Crew(peer, workers, ORDERS[order]) as theirs, ExitStack() as rivals:
                if beside_busy:
                    rivals.enter_context(busy_process())
                for job in jobs:
                    table[job][peer] = _gain(ours, theirs, job)
                    memory.append(_gigabytes_in_use())
    return table


def _print(title: str, table: Table) -> None:
    print(f"\n  {title:<38}" + "".join(f"{peer:>16}" for peer in PEERS))
    for job, gains in table.items():
        row = "".join(f"{gain:>16.2f}" for gain in gains.values())
        print(f"  {job:<38}{row}" + "  MISSED" * (min(gains.values()) < 1 / TARGET), flush=True)


def _summarize(rows: list[dict[str, float]]) -> None:
    print()
    for peer in PEERS:
        gains = [row[peer] for row in rows]
        mean = statistics.geometric_mean(gains)
        report(f"against {peer}", f"geometric mean {mean:.2f}, from {min(gains):.2f} to {max(gains):.2f}")
    within = sum(min(row.values()) >= 1 / TARGET for row in rows)
    report(f"within {TARGET} times the best peer's time", f"{within} of {len(rows)} rows")


def run(settings: Settings) -> None:
    if not has("torch", "sklearn") or OMPProcessManager(smt=1).plan[0].threads < 2:
        return skipped("all of it", "torch, scikit-learn and two cores")
    print("  Each figure is ompplace's speed as a multiple of the peer's, so more is better.")
    tables, memory, begun = {}, [], time.monotonic()
    for situation in SITUATIONS:
        for order in ORDERS:
            title = f"{situation}, {order}"
            if jobs := [job for job in JOBS if settings.only in f"{title}, {job}"]:
                tables[title] = _measure(situation, order, jobs, memory)
                _print(title, tables[title])
    if not tables:
        return skipped("all of it", f"a job or a situation with {settings.only!r} in its name")
    _summarize([row for table in tables.values() for row in table.values()])
    minutes = (time.monotonic() - begun) / 60
    report("memory", f"{max(memory):.1f} GB at most", max(memory), at_most=MOST_GB)
    report("time", f"{minutes:.1f} minutes", minutes, at_most=MOST_MINUTES)
    target = settings.chart or Path("work.svg")
    target.write_text(chart.panels(tables, TARGET, machine()))
    print(f"\n  The chart is in {target}.")
