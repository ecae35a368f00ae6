"""Estimates every plan's score from a few noisy trials, by Gaussian process regression on their logarithms.

Plans that have a choice in common share what was learnt about it, so one trial can test a layout, a runtime
and an allocator at once. That is how some fifty trials can rank hundreds of plans.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from ompplace._tune.values import Candidate

Array = NDArray[numpy.float64]
Indices = NDArray[numpy.intp]

# How far logarithms of scores are expected to differ, before anything is measured.
_LAYOUT = 0.8  # between very different numbers of workers and of cores in use
_NEARBY_LAYOUT = 0.08
_CHOICE = 0.1  # between two values of any other option
_CHOICE_BY_LAYOUT = 0.05  # how much that depends on the layout
_OWN = 0.015
_ALONE = 1.0
_LAYOUT_FLAGS = ("--workers", "--threads")

_NOISES = (0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.3)
_USUAL_NOISE = 0.07
_DRIFTS = (0.0, 1.0)  # of the whole machine's speed, as a multiple of the noise
_DRIFT_TRIALS = 6
_DISTRUST = 0.08  # What makes a plan far worse than the best says little about its choices near the best.
_CONTENDERS = 120
_QUANTILES = numpy.array([-2.15, -1.35, -0.85, -0.47, -0.15, 0.15, 0.47, 0.85, 1.35, 2.15])


class Prior:
    """How alike the candidates are."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        layouts = numpy.log2([(each.workers, each.filled) for each in candidates])
        points, self._layout = numpy.unique(layouts, axis=0, return_inverse=True)
        squares = ((points[:, None] - points[None]) ** 2).sum(axis=2)
        self._near = numpy.exp(-squares / (2 * 2.0**2))
        self._by_layout = (
            1 + _LAYOUT**2 * numpy.exp(-squares / (2 * 2.5**2)) + _NEARBY_LAYOUT**2 * numpy.exp(-squares)
        )
        choices = [dict(each.choices) for each in candidates]
        flags = sorted({flag for each in choices for flag in each} - {*_LAYOUT_FLAGS})
        values = [numpy.array([each.get(flag, "") for each in choices]) for flag in flags]
        marks = [column == value for column in values for value in numpy.unique(column)]
        self._marks = numpy.array(marks, dtype=float).reshape(len(marks), len(candidates)).T
        self._layout = self._layout.reshape(-1)
        self._is_alone = numpy.array([each.is_alone for each in candidates])
        self.everyone = numpy.arange(len(candidates))
        own = self._by_layout[0, 0] + len(flags) * (_CHOICE**2 + _CHOICE_BY_LAYOUT**2) + _OWN**2
        self.variances = own + _ALONE**2 * self._is_alone

    def between(self, rows: Indices, columns: Indices) -> Array:
        layouts = numpy.ix_(self._layout[rows], self._layout[columns])
        shared = self._marks[rows] @ self._marks[columns].T
        own = (rows[:, None] == columns) * (_OWN**2 + _ALONE**2 * self._is_alone[rows, None])
        choices = shared * (_CHOICE**2 + _CHOICE_BY_LAYOUT**2 * self._near[layouts])
        return numpy.asarray(self._by_layout[layouts] + choices + own)


class Estimate:
    """After trials of the candidates at `tried`, in that order, which gave `values`. More is better."""

    def __init__(self, prior: Prior, tried: Sequence[int], values: Sequence[float]) -> None:
        self._prior = prior
        at, observed = numpy.array(tried), numpy.array(values)
        centred = observed - observed.mean()
        steps = numpy.arange(len(at))
        drift = numpy.exp(-abs(steps[:, None] - steps) / _DRIFT_TRIALS)
        behind = numpy.maximum(0, observed.max() - observed - 0.3)
        signal = prior.between(at, at) + numpy.diag((_DISTRUST * behind) ** 2)
        settings = [(noise, part) for noise in _NOISES for part in _DRIFTS]
        factors = numpy.linalg.cholesky(
            numpy.array([signal + noise**2 * (numpy.eye(len(at)) + part * drift) for noise, part in settings])
        )
        whitened = numpy.linalg.solve(
            factors, numpy.broadcast_to(centred[:, None], (len(settings), len(at), 1))
        )
        misfit = (whitened**2).sum(axis=(1, 2)) / 2 + numpy.log(factors.diagonal(axis1=1, axis2=2)).sum(
            axis=1
        )
        misfit += [numpy.log(noise / _USUAL_NOISE) ** 2 + 2 * part for noise, part in settings]
        likeliest = int(misfit.argmin())
        self.noise = settings[likeliest][0]
        self._weights = numpy.linalg.inv(factors[likeliest]) @ prior.between(at, prior.everyone)
        self.means: Array = observed.mean() + whitened[likeliest, :, 0] @ self._weights
        self.spreads: Array = numpy.sqrt(
            numpy.maximum(prior.variances - (self._weights**2).sum(axis=0), 1e-12)
        )

    def _covariance(self, rows: Indices, columns: Indices) -> Array:
        return self._prior.between(rows, columns) - self._weights[:, rows].T @ self._weights[:, columns]

    def doubts(self, leader: int, others: Indices) -> Array:
        """The standard deviation of the difference between the leader and each of the others."""
        together = self._covariance(others, numpy.array([leader]))[:, 0]
        variances = self.spreads[leader] ** 2 + self.spreads[others] ** 2 - 2 * together
        return numpy.asarray(numpy.sqrt(numpy.maximum(variances, 1e-12)))

    def contenders(self, among: Indices) -> Indices:
        """Those that may yet turn out best. Clear losers drop out here."""
        leader = int(among[self.means[among].argmax()])
        hopes = self.means[among] - self.means[leader] + 2.5 * self.doubts(leader, among)
        likely = among[numpy.argsort(-self.means[among], kind="stable")[: _CONTENDERS // 3]]
        order = numpy.argsort(-hopes, kind="stable")[:_CONTENDERS]
        return numpy.union1d(numpy.intersect1d(likely, among[hopes >= 0]), among[order[hopes[order] >= 0]])

    def worths(self, contenders: Indices) -> Array:
        """For each, by how much one more trial of it is expected to raise the best estimate."""
        means = self.means[contenders]
        slopes = self._covariance(contenders, contenders) / numpy.hypot(self.spreads[contenders], self.noise)
        outcomes = means[None, :, None] + _QUANTILES[:, None, None] * slopes[None]
        return numpy.asarray(outcomes.max(axis=1).mean(axis=0) - means.max())
