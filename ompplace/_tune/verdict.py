"""Says which plan has won, and whether that is more than noise."""

import math
import statistics
from collections.abc import Sequence

from ompplace._record import Record
from ompplace._tune.values import FINISHED, Candidate, Goal, Trial

_SURE = 2.33  # standard deviations, for one chance in a hundred
LEAST_GAIN = 0.02
LEAST_ROUNDS = 2


class Result(Record):
    """All the runs of one candidate. `spread` is two standard errors of its score, as a part of that."""

    candidate: Candidate
    scores: tuple[float, ...]
    spread: float | None
    mishap: Trial | None

    @property
    def score(self) -> float | None:
        return statistics.geometric_mean(self.scores) if self.scores else None


class Verdict(Record):
    """`challenger` won the search. `gain` is how many times as good as the command alone it was, in `rounds`
    fresh ones, and `interval` bounds that. It is the `best` unless that is a tie.

    `results` has the best first.
    """

    best: Result
    baseline: Result
    challenger: Result | None
    significant: bool
    gain: float | None
    interval: tuple[float, float] | None
    rounds: int
    results: tuple[Result, ...]


def merit(score: float, goal: Goal) -> float:
    """More is better, and noise has about the same size everywhere."""
    return -math.log(score) if goal.minimizes else math.log(score)


def _merits(trials: Sequence[Trial], goal: Goal) -> dict[Candidate, list[float]]:
    merits: dict[Candidate, list[float]] = {}
    for trial in trials:
        if trial.outcome == FINISHED:
            merits.setdefault(trial.candidate, []).append(merit(trial.score, goal))
    return merits


def _noise(trials: Sequence[Trial], goal: Goal) -> tuple[float, int]:
    """The variance among runs of the same candidate, and its degrees of freedom."""
    groups = [values for values in _merits(trials, goal).values() if len(values) > 1]
    freedom = sum(len(values) - 1 for values in groups)
    squares = sum(statistics.pvariance(values) * len(values) for values in groups)
    return squares / max(1, freedom), freedom


def _variance_of_mean(values: Sequence[float], pooled: float) -> float:
    """A crowded plan can be far noisier than the rest."""
    own = statistics.variance(values) if len(values) > 1 else 0.0
    return max(pooled, (pooled + own) / 2) / len(values)


class Gain(Record):
    """In merit, over the command alone. `error` is its standard error, and `margin` what noise explains."""

    size: float
    error: float
    margin: float
    rounds: int

    @property
    def is_significant(self) -> bool:
        return self.size > self.margin

    @property
    def interval(self) -> tuple[float, float] | None:
        """As a factor."""
        if self.rounds < LEAST_ROUNDS:
            return None
        return math.exp(self.size - self.margin), math.exp(self.size + self.margin)


def fresh_gain(trials: Sequence[Trial], challenger: Candidate, goal: Goal) -> Gain | None:
    """The runs that chose the challenger do not count, since it was chosen for their luck too."""
    merits = _merits([trial for trial in trials if trial.is_fresh], goal)
    ours, alone = merits.get(challenger), merits.get(trials[0].candidate)
    if not ours or not alone:
        return None
    pooled, freedom = _noise(trials, goal)
    error = math.sqrt(_variance_of_mean(ours, pooled) + _variance_of_mean(alone, pooled))
    rounds = min(len(ours), len(alone))
    return Gain(
        size=statistics.fmean(ours) - statistics.fmean(alone),
        error=error,
        margin=max(LEAST_GAIN, _students_t(freedom) * error) if rounds >= LEAST_ROUNDS else math.inf,
        rounds=rounds,
    )


def _students_t(freedom: int) -> float:
    """By its series around the normal distribution."""
    z = _SURE
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def judge(trials: Sequence[Trial], challenger: Candidate | None, is_likely: bool, goal: Goal) -> Verdict:
    """The first of the `trials` is of the command alone, which a challenger beats if its gain is significant,
    or if it `is_likely` and the fresh rounds show one too."""
    merits, (pooled, freedom) = _merits(trials, goal), _noise(trials, goal)
    results = {}
    for candidate in dict.fromkeys(trial.candidate for trial in trials):
        own = [trial for trial in trials if trial.candidate == candidate]
        is_known = freedom and candidate in merits
        results[candidate] = Result(
            candidate=candidate,
            scores=tuple(trial.score for trial in own if trial.outcome == FINISHED),
            spread=2 * math.sqrt(_variance_of_mean(merits[candidate], pooled)) if is_known else None,
            mishap=next((trial for trial in own if trial.outcome != FINISHED), None),
        )
    measured = fresh_gain(trials, challenger, goal) if challenger else None
    baseline = results[trials[0].candidate]
    is_ahead = measured and measured.rounds >= LEAST_ROUNDS and measured.size > LEAST_GAIN
    wins = measured and (measured.is_significant or (is_likely and is_ahead))
    best = results[challenger] if challenger and wins else baseline

    def rank(result: Result) -> tuple[bool, bool, float]:
        return result is not best, bool(result.mishap), -merit(result.score, goal) if result.score else 0

    return Verdict(
        best=best,
        baseline=baseline,
        challenger=results.get(challenger) if challenger else None,
        significant=bool(measured and measured.is_significant),
        gain=math.exp(measured.size) if measured else None,
        interval=measured.interval if measured else None,
        rounds=measured.rounds if measured else 0,
        results=tuple(sorted(results.values(), key=rank)),
    )


def ties(result: Result, verdict: Verdict, goal: Goal) -> bool:
    """Whether noise explains how far it is behind the best. One run says too little for that."""
    best = verdict.best
    if result is best or result.mishap or len(result.scores) < LEAST_ROUNDS:
        return False
    if not (result.score and best.score and result.spread and best.spread):
        return False
    return merit(best.score, goal) - merit(result.score, goal) < math.hypot(result.spread, best.spread)
