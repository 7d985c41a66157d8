"""Held-out errors of scattered rows: in total from summaries, or row by row where the rows are."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import Folding, Piece, Scattered, joined
from shrinkage._core.data.summaries import Triangle
from shrinkage._core.linear.factorisation import Factorisation, from_triangle, scaling
from shrinkage._core.linear.predictors import LinearMember, Predictor
from shrinkage._core.linear.selection import Choice

# The held-out residuals of a piece's rows (m × t), with NaN for a row that is never held out.
Residuals: TypeAlias = Callable[[Piece], Host]

# Intervals from this many residuals hold their coverage to about a seventh of a percent.
MOST_JUDGED = 50_000


@dataclass(frozen=True)
class Outcome:
    """`held_out` is by the folds of `rows` if they have any, and otherwise repeats `left_out`.

    `judged` is `judged_rows`, if the search met them on its way.
    """

    choice: Choice
    rows: Scattered
    left_out: Residuals
    held_out: Residuals
    judged: Rows | None = None


@dataclass(frozen=True)
class FoldFits:
    """`models` predicts every target under each fold's fit in turn."""

    models: Predictor
    folding: Folding

    def each(self, rows: Rows) -> Host:
        """Residuals, m × folds × t."""
        predicted = self.models.predict(rows.X).reshape(len(rows), -1, rows.Y.shape[1])
        return rows.Y[:, None, :] - predicted

    def __call__(self, piece: Piece) -> Host:
        tests = self.folding.tests[piece.cells]
        own = self.each(piece.rows)[np.arange(len(tests)), tests.argmax(axis=1)]
        return np.where(tests.any(axis=1, keepdims=True), own, np.nan)


@dataclass(frozen=True)
class LinearFolds:
    """The factorisation of each fold's training rows, and the summary of its held-out rows."""

    folding: Folding
    parts: list[Factorisation]
    tests: list[Triangle]

    @classmethod
    def of(cls, rows: Scattered, multipliers: Host) -> Self:
        folding, sides = rows.fold_summaries()
        parts = [from_triangle(side, scaling(side.totals, False, multipliers)) for side, _ in sides]
        return cls(folding, parts, [side for _, side in sides])

    def _members(self, weights: Sequence[Host]) -> list[LinearMember]:
        pairs = zip(self.parts, weights, strict=True)
        return [LinearMember(*part.in_data_units(W)) for part, W in pairs]

    def loss(self, weights: Sequence[Host]) -> Host:
        """Each target's mean squared held-out error, given each fold's W."""
        squares = 0
        for part, member, test in zip(self.parts, self._members(weights), self.tests, strict=True):
            here, there = test.totals, part.totals
            bias = here.y_mean - there.y_mean - (here.x_mean - there.x_mean) @ member.coef
            squares = squares + test.misfit(member.coef)[0] + here.weight * bias**2
        return np.asarray(squares) / sum(test.totals.weight for test in self.tests)

    def fits(self, weights: Sequence[Host]) -> FoldFits:
        members = self._members(weights)
        coef, intercept = [m.coef for m in members], [m.intercept for m in members]
        return FoldFits(LinearMember(np.hstack(coef), np.concatenate(intercept)), self.folding)


def sample_of(function: Residuals, count: int, piece: Piece) -> list[Rows]:
    """The piece's share of about `MOST_JUDGED` of `count` rows, with the function's values as X."""
    draws = np.random.default_rng([piece.start, len(piece.rows)]).random(len(piece.rows))
    some = piece[np.flatnonzero(draws < MOST_JUDGED / count)]
    return [replace(some.rows, X=function(some))] if len(some.rows) else []


def judged_rows(rows: Scattered, residuals: Residuals) -> Rows:
    """A sample of the held-out rows, with their residuals in place of their inputs."""
    sample = joined(rows.pieces.reduce(partial(sample_of, residuals, len(rows)), operator.add))
    return sample[np.flatnonzero(~np.isnan(sample.X[:, 0]))]
