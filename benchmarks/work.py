"""Real jobs under every recipe: one worker, several, and one beside a busy process, in both import orders."""

import statistics
from contextlib import ExitStack
from functools import partial

from benchmarks.chart import draw
from benchmarks.measure import Settings, compare, duration, has, interleave, skipped
from benchmarks.recipes import PEERS, Crew, busy_process
from ompplace import OMPProcessManager, Topology

JOBS = ("torch matmul", "small ops", "boosting", "numpy matmul", "joblib pool", "first token", "next token")
RECIPES = (*PEERS, "ompplace", "--bind worker")
ORDERS = {"torch first": "torch", "sklearn first": "sklearn.ensemble"}
ROUNDS = 7
TARGET = 1.1

Cell = dict[str, list[float]]  # each recipe's seconds, a round each


def _slowest_worker(crew: Crew, job: str) -> float:
    return max(statistics.mean(times) for times in crew.run(job))


def _measure(workers: int, beside_busy: bool, first_import: str, cells: dict[str, Cell]) -> None:
    with ExitStack() as stack:
        crews = {recipe: stack.enter_context(Crew(recipe, workers, first_import)) for recipe in RECIPES}
        if beside_busy:
            stack.enter_context(busy_process())
        for job, cell in cells.items():
            timers = {recipe: partial(_slowest_worker, crew, job) for recipe, crew in crews.items()}
            for recipe, times in interleave(timers, ROUNDS).items():
                cell.setdefault(recipe, []).extend(times)


def _by_round(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def _best_peer(cell: Cell) -> str:
    typical = [statistics.median(times) for times in zip(*cell.values(), strict=True)]
    return min(PEERS, key=lambda peer: statistics.median(_by_round(cell[peer], typical)))


def _print(title: str, cells: dict[str, Cell]) -> dict[str, dict[str, float]]:
    print(f"\n  {title}: time / the best peer's")
    print(f"  {'':<13}{'best':>8}" + "".join(f"{recipe:>{max(9, len(recipe) + 2)}}" for recipe in RECIPES))
    table = {}
    for job, cell in cells.items():
        best = _best_peer(cell)
        rounds = {recipe: _by_round(cell[recipe], cell[best]) for recipe in RECIPES}
        table[job] = ratios = {recipe: statistics.median(rounds[recipe]) for recipe in RECIPES}
        low, _, high = statistics.quantiles(rounds["ompplace"], n=4)
        row = "".join(f"{ratios[recipe]:>{max(9, len(recipe) + 2)}.2f}" for recipe in RECIPES)
        note = f"   ompplace [{low:.2f}, {high:.2f}]" + " MISSED" * (ratios["ompplace"] > TARGET)
        print(f"  {job:<13}{duration(statistics.median(cell[best])):>8}{row}{note}", flush=True)
    return table


def run(settings: Settings) -> None:
    cores = OMPProcessManager(smt=1).plan[0].threads
    if not has("torch", "sklearn") or cores < 2:
        return skipped("all of it", "torch, scikit-learn and two cores")
    several = max(2, sum(bool(node.cpus) for node in Topology.read().nodes))
    situations = {
        "one worker": (1, False),
        f"{several} workers": (several, False),
        "busy neighbour": (1, True),
    }
    tables = {}
    for situation, (workers, beside_busy) in situations.items():
        for order, first_import in ORDERS.items():
            title = f"{situation}, {order}"
            cells: dict[str, Cell] = {job: {} for job in JOBS if settings.only in f"{title}, {job}"}
            for _ in range(settings.launches if cells else 0):
                _measure(workers, beside_busy, first_import, cells)
            if cells:
                tables[title] = _print(title, cells)
            if situation == "one worker" and "joblib pool" in cells:
                pool = cells["joblib pool"]
                compare("joblib pool, ompplace / nothing set", pool["ompplace"], pool["nothing"], at_most=1.2)
    rows = [ratios for table in tables.values() for ratios in table.values()]
    print(f"\n  of {len(rows)} cells, within {TARGET} times the best peer (geometric mean, worst):")
    for recipe in RECIPES if rows else ():
        ratios = [row[recipe] for row in rows]
        within = sum(ratio <= TARGET for ratio in ratios)
        print(f"  {recipe:<16}{within:>3} ({statistics.geometric_mean(ratios):.2f}, {max(ratios):.2f})")
    if settings.chart and rows:
        settings.chart.write_text(draw(tables, RECIPES))
