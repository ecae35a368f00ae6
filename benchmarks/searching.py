"""How often `tune`'s search is right, on made-up machines and jobs whose true scores are known."""

import math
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
from ompplace._tune.values import Candidate

SEEDS = range(10_000, 11_000)  # The search's constants were chosen on others.
PEERS_TRIALS, PEERS_REPEATS = 52, 10  # The rest of tune's 60 go to the command alone and the default.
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


def _search_plainly(roots: list[Path], noise: Noise, seed: int) -> float:
    """The peer, which has no model. It varies one option at a time, and then repeats the likeliest plans."""
    space, rng = _space(roots[seed % len(roots)]), random.Random(seed)
    truth, plans = job(space, seed), {frozenset(each.choices): each for each in space.candidates[1:]}
    choices = sorted({choice for each in plans for choice in each})
    flags = sorted({flag for flag, _ in choices}, key=lambda f: (f != "--workers", f != "--threads", f))
    runs: list[tuple[Candidate, float]] = []

    def run(plan: Candidate) -> None:
        runs.append((plan, math.log(truth[plan] / noise(rng))))

    def estimate(plan: Candidate, optimism: float) -> float:
        scores = [score for each, score in runs if each == plan]
        return statistics.fmean(scores) + optimism / math.sqrt(len(scores))

    def best(optimism: float) -> Candidate:
        return max(dict(runs), key=lambda plan: estimate(plan, optimism))

    run(space.candidates[1])
    for flag in flags * 4:
        others = {choice for choice in best(-0.05).choices if choice[0] != flag}
        line = [others, *(others | {choice} for choice in choices if choice[0] == flag)]
        for plan in filter(None, (plans.get(frozenset(each)) for each in line)):
            if plan not in dict(runs) and len(runs) < PEERS_TRIALS - PEERS_REPEATS:
                run(plan)
    while len(runs) < PEERS_TRIALS:
        run(best(0.15))
    return truth[best(-0.1)] / max(truth.values())


def _claims_a_gain(roots: list[Path], noise: Noise, seed: int) -> bool:
    """By turns all plans are as good as the command alone, or only the best one is."""
    space = _space(roots[seed // 2 % len(roots)])
    truth = job(space, seed) if seed % 2 else dict.fromkeys(space.candidates, 1.0)
    truth[space.candidates[0]] = max(truth.values())
    return simulate(space, truth, seed, noise)[0].significant


def _measure(roots: list[Path], noise: Noise) -> None:
    with ProcessPoolExecutor() as pool:
        parts, trials = zip(*pool.map(partial(_search, roots, noise), SEEDS), strict=True)
        peers = list(pool.map(partial(_search_plainly, roots, noise), SEEDS))
        false = 100 * statistics.mean(pool.map(partial(_claims_a_gain, roots, noise), SEEDS[:400]))
    near, most = 100 * statistics.mean(part >= 0.95 for part in parts), max(trials)
    print(f"    within 5% of the best in {near:.1f} of 100 searches: {verdict(near, at_least=95)}")
    print(
        f"    a search without a model, in {100 * statistics.mean(part >= 0.95 for part in peers):.1f} of 100"
    )
    print(f"    the pick has {statistics.mean(parts):.1%} of the best on average, {min(parts):.1%} at worst")
    print(f"    {statistics.mean(trials):.0f} trials on average, at most {most}: {verdict(most, at_most=60)}")
    print(f"    a gain is claimed where there is none in {false:.1f} of 100: {verdict(false, at_most=5)}")


def run(settings: Settings) -> None:
    roots = [write_machine(settings.folder / f"search{at}", text) for at, text in enumerate(MACHINES)]
    for title, noise in NOISES.items():
        print(f"  with noise of {title}", flush=True)
        _measure(roots, noise)
