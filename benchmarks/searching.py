"""How often `tune`'s search is right, on made-up machines and jobs whose true scores are known."""

import random
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from support.costs import MACHINES, Space, bounded_noise, job, normal_noise, simulate
from support.machines import write_machine
from threadpoolctl import threadpool_limits

from benchmarks.measure import Settings, verdict
from ompplace import Topology

SEEDS = range(10_000, 11_000)  # The search's constants were chosen on others.
NOISES = {"10% as a standard deviation": normal_noise, "up to 10% either way": bounded_noise}

Noise = Callable[[random.Random], float]


@cache
def _space(root: Path) -> Space:
    threadpool_limits(1)
    return Space(Topology.read(root))


def _search(roots: list[Path], noise: Noise, seed: int) -> tuple[float, int]:
    """The true score of the pick as a part of the best, and the number of trials."""
    space = _space(roots[seed % len(roots)])
    truth = job(space, seed)
    result, trials = simulate(space, truth, seed, noise)
    return truth[result.best.candidate] / max(truth.values()), len(trials)


def _claims_a_gain(roots: list[Path], noise: Noise, seed: int) -> bool:
    """By turns all plans are as good as the command alone, or only the best one is."""
    space = _space(roots[seed // 2 % len(roots)])
    truth = job(space, seed) if seed % 2 else dict.fromkeys(space.candidates, 1.0)
    truth[space.candidates[0]] = max(truth.values())
    return simulate(space, truth, seed, noise)[0].significant


def _measure(roots: list[Path], noise: Noise) -> None:
    with ProcessPoolExecutor() as pool:
        parts, trials = zip(*pool.map(partial(_search, roots, noise), SEEDS), strict=True)
        false = 100 * statistics.mean(pool.map(partial(_claims_a_gain, roots, noise), SEEDS[:400]))
    near, most = 100 * statistics.mean(part >= 0.95 for part in parts), max(trials)
    print(f"    within 5% of the best in {near:.1f} of 100 searches: {verdict(near, at_least=95)}")
    print(f"    the pick has {statistics.mean(parts):.1%} of the best on average, {min(parts):.1%} at worst")
    print(f"    {statistics.mean(trials):.0f} trials on average, at most {most}: {verdict(most, at_most=60)}")
    print(f"    a gain is claimed where there is none in {false:.1f} of 100: {verdict(false, at_most=5)}")


def run(settings: Settings) -> None:
    roots = [write_machine(settings.folder / f"search{at}", text) for at, text in enumerate(MACHINES)]
    for title, noise in NOISES.items():
        print(f"  with noise of {title}", flush=True)
        _measure(roots, noise)
