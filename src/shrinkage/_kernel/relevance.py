"""Automatic relevance determination: how much each column counts in a radial kernel, if at all.

Newton's method maximises the `evidence` of independent blocks of rows. A relevance can reach 0, and
a column that chance could have favoured is then dropped too. Where the residuals still depend on
columns that count for little, the search starts again with those to the fore.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shrinkage._data.dataset import Dataset
from shrinkage._kernel.evidence import Evidence
from shrinkage._kernel.kernels import Radial
from shrinkage._kernel.screening import screen_columns
from shrinkage._utils.arrays import TINY, to_numpy
from shrinkage._utils.linalg import NotPositiveDefiniteError, smaller_gram
from shrinkage._utils.resources import parallel_map

# Rules of thumb: alpha, beside the kernel's diagonal of 1, starts here and stays within these.
_FIRST_ALPHA, _LEAST_ALPHA, _MOST_ALPHA = 0.1, 1e-6, 1e3
# Steps end when they promise less log likelihood than one parameter gains by chance.
_CONVERGED, _MOST_STEPS = 0.5, 25
# Rules of thumb: the longest step in a logarithm, and the first and least damping.
_LONGEST_STEP, _FIRST_DAMPING, _LEAST_DAMPING = 1.5, 0.3, 0.1
# Rule of thumb: so many steps cut a relevance by two thirds at most. Columns that matter only
# together could not come back from 0.
_GENTLE_STEPS = 2
# In trials on public tables, heavy tails let noise gain up to this many times `least_gain`.
_DOUBTFUL = 6
# Rule of thumb: pruning ends when so many of the least relevant columns have been kept.
_MOST_DOUBTED = 3
# Rules of thumb: how often the search starts again, and the screened columns' first relevance.
_RESTARTS, _SCREENED_RELEVANCE = 3, 2.0
# Rule of thumb: so many blocks are enough to come near the maximum.
_FIRST_BLOCKS = 2
# A χ² that chance gives once in 600 columns.
_SIGNIFICANT_SLOPE = 10


@dataclass(frozen=True)
class _Point:
    """`variables` are alpha, then the relevances. `evidence` has an entry for each block."""

    blocks: Sequence[Dataset]
    radial: Radial
    variables: NDArray
    evidence: list[Evidence]
    loss: float

    @classmethod
    def of(cls, blocks: Sequence[Dataset], radial: Radial, variables: NDArray) -> "_Point":
        alpha, relevances = float(variables[0]), variables[1:]
        try:
            each = parallel_map(lambda rows: Evidence.of(rows, radial, relevances, alpha), blocks)
        except NotPositiveDefiniteError:
            return cls(blocks, radial, variables, [], math.inf)
        return cls(blocks, radial, variables, each, sum(evidence.loss for evidence in each))

    def moved(self, variables: NDArray) -> "_Point":
        return _Point.of(self.blocks, self.radial, variables)

    @property
    def relevances(self) -> NDArray:
        return self.variables[1:]

    @property
    def log_odds(self) -> float:
        """Against a column. The more that have been dropped, the more chance has had its pick."""
        return math.log1p(np.count_nonzero(self.relevances == 0))

    @cached_property
    def least_gain(self) -> float:
        """In log likelihood, to keep a column: Akaike's 1, and a rule of thumb for the odds.

        Targets whose errors are correlated, such as those of classes, repeat their evidence.
        """
        residuals = self.residuals()
        products = smaller_gram(residuals / (np.linalg.norm(residuals, axis=0) + TINY))
        repeats = residuals.shape[1] * np.sum(products**2) / (np.trace(products) ** 2 + TINY)
        return (1 + 1.5 * self.log_odds) * max(repeats, 1.0)

    def residuals(self) -> NDArray:
        """Leave-one-out within each block, n × t."""
        return np.vstack([evidence.residuals() for evidence in self.evidence])


def learn_relevances(blocks: Sequence[Dataset], radial: Radial) -> NDArray:
    """For blocks of standardised rows whose mean weight is 1."""
    first, width = blocks[:_FIRST_BLOCKS], blocks[0].width
    point = _fitted(_Point.of(first, radial, np.r_[_FIRST_ALPHA, np.full(width, 0.5 / width)]))
    X = np.vstack([to_numpy(rows.X) for rows in first])
    for _ in range(_RESTARTS if point.evidence else 0):
        residuals, weak = point.residuals(), point.relevances < _SCREENED_RELEVANCE / 4
        if not (columns := screen_columns(X, residuals[:, residuals.var(axis=0).argmax()], weak)):
            break
        kept = point.relevances > 0
        start = kept * np.maximum(point.relevances, 0.5 / (1 + kept.sum()))
        start[columns] = np.maximum(start[columns], _SCREENED_RELEVANCE)
        trial = _fitted(point.moved(np.r_[_FIRST_ALPHA, start]))
        if trial.loss > point.loss - _DOUBTFUL * point.least_gain:
            break
        point = trial
    if len(blocks) > len(first):
        point = _fitted(_Point.of(blocks, radial, point.variables), gentle_steps=0)
    return _with_weak_trends(point) if point.evidence else point.relevances


def _with_weak_trends(point: _Point) -> NDArray:
    """The relevances, with one for each dropped column along which the residuals have a slope.

    Blocks are independent, so the evidence misses a slope that shows only in all of them together.
    A slope with the statistic z² has about the prior variance that this relevance gives it.
    """
    X, residuals = np.vstack([to_numpy(rows.X) for rows in point.blocks]), point.residuals()
    squares = np.mean((X.T @ residuals) ** 2 / ((X * X).T @ residuals**2 + TINY), axis=1)
    weak = (squares * point.variables[0] / (2 * len(X))) ** (point.radial.power / 2)
    return np.where(
        (point.relevances == 0) & (squares > _SIGNIFICANT_SLOPE), weak, point.relevances
    )


def _fitted(point: _Point, gentle_steps: int = _GENTLE_STEPS) -> _Point:
    if not point.evidence:
        return point
    pruned = _pruned(point := _maximised(point, gentle_steps))
    return point if pruned is point else _maximised(pruned, gentle_steps=0)


def _maximised(point: _Point, gentle_steps: int) -> _Point:
    """By damped Newton steps in log α and in each log(relevance + its standard error).

    So a large relevance moves by factors, and a small one by amounts that can take it to 0.
    """
    damping, warm = _FIRST_DAMPING, not point.relevances.all()
    for number in range(_MOST_STEPS):
        parts = parallel_map(lambda each: (each.gradient(), each.curvature()), point.evidence)
        gradient, curvature = (np.sum(terms, axis=0) for terms in zip(*parts, strict=True))
        precisions = np.maximum(curvature.diagonal()[1:], TINY)
        offsets = np.r_[0, np.minimum(precisions**-0.5, point.relevances.mean() + 1e-12)]
        shifted = point.variables + offsets
        least = np.r_[_LEAST_ALPHA, point.relevances / 3 * (number < gentle_steps)]
        low, high = np.log((least + offsets) / shifted), np.full(len(least), _LONGEST_STEP)
        high[0] = min(high[0], math.log(_MOST_ALPHA / shifted[0]))
        if warm:  # A column that was pruned comes back only on a significant gradient.
            high[1:] *= (point.relevances > 0) | (
                gradient[1:] < -np.sqrt(precisions * point.least_gain)
            )
        units = np.r_[1, shifted[1:]]
        gradient, curvature = gradient * units, curvature * units * units[:, None]
        gain = 0.0
        while not gain > 0:
            damped = curvature + damping * np.eye(len(units))
            step = _bounded_step(damped, gradient, np.maximum(low, -_LONGEST_STEP), high)
            expected = -step @ (gradient + curvature @ step / 2)
            if not expected > _CONVERGED:
                return point
            trial = point.moved(
                np.where(step <= low, least, point.variables + shifted * np.expm1(step)).clip(least)
            )
            gain = point.loss - trial.loss
            if gain > 0.6 * expected:
                damping = max(damping / 3, _LEAST_DAMPING)
            elif not gain > 0.25 * expected:
                damping = 5 * damping + 1
        point = trial
    return point


def _bounded_step(curvature: NDArray, gradient: NDArray, low: NDArray, high: NDArray) -> NDArray:
    """Descend a quadratic from 0 to its minimum, holding each variable at any bound it meets."""
    step, free = np.zeros(len(gradient)), np.where(gradient > 0, low < 0, high > 0)
    while free.any():
        direction, slope = np.zeros(len(step)), gradient + curvature @ step
        direction[free] = -np.linalg.solve(curvature[np.ix_(free, free)], slope[free])
        bounds, room = np.where(direction < 0, low, high), np.full(len(step), np.inf)
        np.divide(bounds - step, direction, out=room, where=abs(direction) > TINY**0.5)
        if not (share := room.min()) < 1:
            return step + direction
        reached = room <= share
        step, free = np.where(reached, bounds, step + share * direction), free & ~reached
    return step


def _pruned(point: _Point) -> _Point:
    """Less the columns that add little to the evidence, or add to it on too few rows."""
    doubted, kept = 0, np.flatnonzero(point.relevances)
    for column in kept[np.argsort(point.relevances[kept])][:-1]:
        trial = point.moved(point.variables * (np.arange(-1, len(point.relevances)) != column))
        cost = (trial.loss - point.loss) / point.least_gain
        if cost < 1 or (cost < _DOUBTFUL and _within_chance(point, trial)):
            point = trial
        elif (doubted := doubted + 1) == _MOST_DOUBTED or cost > 2 * _DOUBTFUL:
            break
    return point


def _within_chance(point: _Point, without: _Point) -> bool:
    """Whether the rise in squared residuals fails a paired test, at the odds against a column."""
    rises = np.sum(without.residuals() ** 2 - point.residuals() ** 2, axis=1)
    return bool(rises.sum() < math.sqrt(2 * point.log_odds * len(rises)) * rises.std())
