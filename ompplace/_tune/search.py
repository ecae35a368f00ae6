"""Chooses the next trial from those so far. It keeps no state, and reads no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy

from ompplace._tune.model import Estimate, Indices, Prior
from ompplace._tune.values import BEHIND, CUT, FAILED, FINISHED, Candidate, Goal, Order, Trial, hang_limit
from ompplace._tune.verdict import LEAST_GAIN, LEAST_ROUNDS, Verdict, fresh_gain, judge, merit

MOST_TRIALS = 60
_MOST_ROUNDS = 8  # of fresh runs, each of the challenger and of the command alone
_FAR_BEHIND = 2.5  # times the time that the best plan would take for as many runs
_LEAST_FIRST_RUN = 10  # seconds that the command alone may take, however small the budget
_SETTLED = 0.01  # No plan can be expected to beat the leader by more.
_LONGEST = 0.25  # of the budget, for one trial
_TIE = 0.01
_LIKELY = 1.0  # standard deviations
_AHEAD_OF_DEFAULT, _BEYOND_DOUBT = 2.0, 3.0
_DEFAULTS_RUNS = 4  # that it gets before a plan that is not far ahead may beat it


class Search:
    """The first of the `candidates` is the command alone, and the second the default plan."""

    def __init__(self, candidates: Sequence[Candidate], goal: Goal) -> None:
        self.candidates, self.goal = candidates, goal
        self._prior = Prior(candidates)
        self._number = {candidate: at for at, candidate in enumerate(candidates)}
        self._workers = numpy.array([each.workers for each in candidates])
        self._shares = numpy.array([each.share for each in candidates])

    def next(self, trials: Sequence[Trial]) -> Order | None:
        """None once it is done. It orders only what should fit, since a cut run may leave half a file."""
        left = self.goal.budget - sum(trial.seconds for trial in trials)
        if not trials:
            return Order(candidate=self.candidates[0], limit=max(left, _LEAST_FIRST_RUN), late=CUT)
        if left <= 0 or len(trials) >= MOST_TRIALS:
            return None
        if len(trials) == 1:
            default = Order(candidate=self.candidates[1], limit=hang_limit(trials[0].seconds))
            return default if trials[0].seconds <= left else None
        order = None if trials[-1].is_fresh else self._explore(trials, left)
        return order or self._confirm(trials, left) or self._try_default_again(trials, left)

    def verdict(self, trials: Sequence[Trial]) -> Verdict:
        tried = numpy.array([self._number[trial.candidate] for trial in trials], dtype=numpy.intp)
        challenger = self._challenger(trials, numpy.intersect1d(self._eligible(trials), tried))
        is_likely = bool(challenger and self._leads(trials, challenger, self.candidates[0], _LIKELY))
        verdict = judge(trials, challenger, is_likely, self.goal)
        default = self.candidates[1]
        own = next((result for result in verdict.results if result.candidate == default), None)
        if not own or own.mishap or len(own.scores) < LEAST_ROUNDS or verdict.best in (own, verdict.baseline):
            return verdict
        if self._leads(trials, verdict.best.candidate, default, _AHEAD_OF_DEFAULT):
            return verdict
        # A tie goes to the default. That was not chosen for its luck, so all of its runs count.
        counted = [each._replace(is_fresh=True) if each.candidate == default else each for each in trials]
        tied = judge(counted, default, True, self.goal)
        return tied._replace(significant=tied.significant and verdict.significant)

    def _try_default_again(self, trials: Sequence[Trial], left: float) -> Order | None:
        default, eligible = self.candidates[1], self._eligible(trials)
        challenger = self._challenger(trials, eligible)
        runs = [each.seconds for each in trials if each.candidate == default]
        if not challenger or challenger == default or self._number[default] not in eligible:
            return None
        has_had_enough = len(runs) >= _DEFAULTS_RUNS or runs[-1] > left
        if has_had_enough or self._leads(trials, challenger, default, _BEYOND_DOUBT):
            return None
        return Order(candidate=default, limit=hang_limit(max(runs)), is_fresh=True)

    def _leads(self, trials: Sequence[Trial], one: Candidate, other: Candidate, deviations: float) -> bool:
        """Whether all the trials together put `one` that many standard deviations ahead."""
        estimate, ones, others = self._estimate(trials), self._number[one], self._number[other]
        doubt = estimate.doubts(ones, numpy.array([others]))[0]
        return bool(estimate.means[ones] - estimate.means[others] > max(LEAST_GAIN, deviations * doubt))

    def _estimate(self, trials: Sequence[Trial]) -> Estimate:
        scored = [trial for trial in trials if trial.outcome != FAILED]
        # One that was stopped is worse than its score says, by an unknown amount.
        values = [merit(trial.score, self.goal) - 0.3 * (trial.outcome == BEHIND) for trial in scored]
        return Estimate(self._prior, [self._number[trial.candidate] for trial in scored], values)

    def _eligible(self, trials: Sequence[Trial]) -> Indices:
        """The plans that fit in memory, have had no mishap, and have no choice that always fails."""
        allowed = self._workers * (trials[0].memory / self._workers[0]) <= self.goal.memory
        allowed[[0, *(self._number[each.candidate] for each in trials if each.outcome != FINISHED)]] = False
        failed = [trial.candidate for trial in trials if trial.outcome == FAILED]
        if len(failed) > 1:
            ran = [trial.candidate for trial in trials if trial.outcome == FINISHED]
            most = max(each.workers for each in ran)
            too_many = [each.workers for each in failed if each.workers > most]
            if len(too_many) > 1:  # as when the copies need the same port, or all the memory
                allowed &= self._workers < min(too_many)
            failures = Counter(choice for each in failed for choice in each.choices)
            works = {choice for each in ran for choice in each.choices}
            broken = {choice for choice, count in failures.items() if count > 1} - works
            allowed &= [broken.isdisjoint(each.choices) for each in self.candidates]
        return numpy.flatnonzero(allowed)

    def _seconds(self, trials: Sequence[Trial], among: Indices) -> numpy.typing.NDArray[numpy.float64]:
        """A cautious guess from the plan with the nearest share: fewer cores are slower in proportion."""
        ran = [trial for trial in trials if trial.outcome == FINISHED]
        last = {trial.candidate.share: trial.seconds for trial in ran}
        ratios = numpy.array(list(last))[None] / self._shares[among, None]
        nearest = abs(numpy.log(ratios)).argmin(axis=1)
        slowdowns = numpy.maximum(1, ratios[numpy.arange(len(among)), nearest])
        return numpy.asarray(numpy.array(list(last.values()))[nearest] * slowdowns)

    def _explore(self, trials: Sequence[Trial], left: float) -> Order | None:
        eligible = self._eligible(trials)
        if not len(eligible):
            return None
        estimate = self._estimate(trials)
        leader = int(eligible[estimate.means[eligible].argmax()])
        rounds = self._rounds_needed(estimate, leader)
        each_round = trials[0].seconds + float(self._seconds(trials, numpy.array([leader]))[0])
        spare = left - min(rounds * each_round * 1.1, self.goal.budget / 2)
        longest = min(spare, _LONGEST * self.goal.budget)
        affordable = eligible[self._seconds(trials, eligible) <= longest]
        room = MOST_TRIALS - 2 * rounds - (_DEFAULTS_RUNS - 1) - len(trials)
        if room <= 0 or not len(affordable):
            return None
        contenders = estimate.contenders(numpy.union1d(affordable, [leader]))
        hopes = estimate.means[contenders] - estimate.means[leader] + 2 * estimate.doubts(leader, contenders)
        if hopes.max() < _SETTLED:
            return None
        costs = self._seconds(trials, contenders)
        # Time matters only where it would run out before the trials do.
        prices = numpy.maximum(costs, spare / room)
        values = (estimate.worths(contenders) + 1e-6 * numpy.maximum(hopes, 0)) / prices
        chosen = int(numpy.where(costs <= longest, values, -1).argmax())
        candidate = self.candidates[contenders[chosen]]
        if self.goal.has_metric:
            return Order(candidate=candidate, limit=hang_limit(costs[chosen]))
        best = max(trial.score for trial in trials if trial.outcome == FINISHED)
        return Order(candidate=candidate, limit=_FAR_BEHIND * candidate.workers / best + 0.5, late=BEHIND)

    def _rounds_needed(self, estimate: Estimate, leader: int) -> int:
        gain = estimate.means[leader] - estimate.means[0] - estimate.doubts(leader, numpy.array([0]))[0]
        needed = 2 * (3.5 * estimate.noise / max(gain, 0.01)) ** 2
        return min(_MOST_ROUNDS, max(LEAST_ROUNDS, math.ceil(needed)))

    def _challenger(self, trials: Sequence[Trial], eligible: Indices) -> Candidate | None:
        """The best plan as the search ended, or the simplest that ties with it."""
        searched = [trial for trial in trials if not trial.is_fresh]
        if len(searched) < 2 or not len(eligible):
            return None
        confirmed = [each.candidate for each in trials if each.is_fresh and not each.candidate.is_alone]
        confirmed = [each for each in confirmed if each != self.candidates[1]] or confirmed
        if confirmed and self._number[confirmed[-1]] in eligible:
            return confirmed[-1]
        estimate = self._estimate(searched)
        # A plan that has never run may be right on paper only, so its doubt counts against it.
        cautious = estimate.means[eligible] - 0.25 * estimate.spreads[eligible]
        leader = int(eligible[cautious.argmax()])
        losses = estimate.means[leader] - estimate.means[eligible]
        is_tie = (losses <= _TIE) & (cautious >= cautious.max() - _TIE)
        tied = eligible[is_tie][numpy.argsort(losses[is_tie], kind="stable")]
        return min((self.candidates[int(at)] for at in tied), key=lambda candidate: len(candidate.choices))

    def _confirm(self, trials: Sequence[Trial], left: float) -> Order | None:
        eligible = self._eligible(trials)
        if not trials[-1].is_fresh:
            fits = LEAST_ROUNDS * (self._seconds(trials, eligible) + trials[0].seconds) <= left
            eligible = eligible[fits] if fits.any() else eligible
        challenger, alone = self._challenger(trials, eligible), self.candidates[0]
        if challenger is None:
            return None
        runs = Counter(trial.candidate for trial in trials if trial.is_fresh)
        rounds, measured = min(runs[challenger], runs[alone]), fresh_gain(trials, challenger, self.goal)
        if runs[challenger] == runs[alone] and measured and rounds >= LEAST_ROUNDS:
            is_hopeless = measured.size + measured.margin < 0.05
            if measured.is_significant or is_hopeless or len(trials) + 2 > MOST_TRIALS - (_DEFAULTS_RUNS - 1):
                return None
        # The two take turns at going first, so that a drift of the machine's speed favours neither.
        pair = [challenger, alone] if rounds % 2 == 0 else [alone, challenger]
        candidate = min(pair, key=runs.__getitem__)
        own = [each.seconds for each in trials if each.candidate == candidate and each.outcome == FINISHED]
        seconds = own[-1] if own else float(self._seconds(trials, numpy.array([self._number[candidate]]))[0])
        if seconds > left or sum(each.outcome == FAILED and each.is_fresh for each in trials) > 2:
            return None
        return Order(candidate=candidate, limit=hang_limit(max(own, default=seconds)), is_fresh=True)
