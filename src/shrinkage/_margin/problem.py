"""The problem, min Σ wᵢ ℓ(yᵢ f(xᵢ)) + α‖w‖² for each class against the rest, and its dual.

The dual is max Σ wᵢ g(aᵢ) − α‖w‖², with w = Σ wᵢaᵢyᵢΦ(xᵢ)/2α and g the loss's conjugate. An
intercept adds the constraint Σ wᵢaᵢyᵢ = 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import Certificate, certify
from shrinkage._base.losses import Loss
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold
from shrinkage._margin.spaces import Space
from shrinkage._utils.arrays import EPS
from shrinkage._utils.resources import parallel_map

Result = TypeVar("Result")

# Rule of thumb: on smaller matrices, threads would only queue for the interpreter.
_MIN_PARALLEL_CELLS = 500_000
# Rule of thumb: a solver's intercept is mostly this near the best, so few rows need be sorted.
_INTERCEPT_WINDOW = 0.03


@dataclass(frozen=True)
class Point:
    """A model, or a step between two: its `coef` in a space, its intercept, and each w·Φ(xᵢ)."""

    coef: NDArray
    intercept: float
    scores: NDArray

    def __mul__(self, factor: float) -> "Point":
        return Point(factor * self.coef, factor * self.intercept, factor * self.scores)

    def __add__(self, step: "Point") -> "Point":
        coef = self.coef + step.coef
        coef[np.abs(coef) <= 1e-14 * np.abs(self.coef)] = 0  # A row that leaves the support.
        return Point(coef, self.intercept + step.intercept, self.scores + step.scores)


@dataclass(frozen=True)
class MarginSolution:
    """`duals` is the dual point a. `ill_conditioned` says that coordinate ascent was too slow."""

    point: Point
    duals: NDArray
    alpha: float
    certificate: Certificate
    ill_conditioned: bool = False


@dataclass(frozen=True)
class MarginProblem:
    """f = w·Φ + b + offset. A row of weight 0 is held out, but still gets its score."""

    space: Space
    loss: Loss
    signs: NDArray
    weights: NDArray
    alpha: float
    intercept: bool
    offset: NDArray | float = 0.0

    def restricted(self, rows: NDArray) -> "MarginProblem":
        """The problem of only these rows."""
        offset = self.offset[rows] if isinstance(self.offset, np.ndarray) else self.offset
        space, signs, weights = self.space.restricted(rows), self.signs[rows], self.weights[rows]
        return replace(self, space=space, signs=signs, weights=weights, offset=offset)

    def at(self, coef: NDArray, intercept: float = 0.0) -> Point:
        return Point(coef, intercept, self.space.scores(coef))

    def origin(self) -> Point:
        return Point(np.zeros(self.space.size), 0.0, np.zeros(len(self.signs)))

    def margins(self, point: Point) -> NDArray:
        return self.signs * (point.scores + (point.intercept + self.offset))

    def squared_norm(self, point: Point) -> float:
        return max(self.space.inner(point.coef, point.coef, point.scores), 0.0)

    def objective(self, point: Point) -> float:
        losses = self.weights @ self.loss.value(self.margins(point))
        return float(losses) + self.alpha * self.squared_norm(point)

    def dual_objective(self, duals: NDArray, squared_norm: float | None = None) -> float:
        """A lower bound, if the duals are feasible. `squared_norm` is that of their w, if known."""
        assert self.loss.conjugate is not None
        beta = self.weights * self.signs * duals / (2 * self.alpha)
        if squared_norm is None:
            coef = self.space.combine(beta)
            squared_norm = self.space.inner(coef, coef)
        if self.space.is_dual:  # βᵀKβ is a difference of far larger numbers.
            squared_norm = abs(squared_norm) + EPS * float(beta**2 @ self.space.diagonal)
        gains = self.loss.conjugate(duals) - duals * self.signs * self.offset
        return float(self.weights @ gains) - self.alpha * squared_norm

    def certify(self, objective: float, bound: float, tol: float, n_iter: int) -> Certificate:
        return certify(objective, bound, float(self.weights.sum()), tol, n_iter)

    def feasible(self, duals: NDArray) -> NDArray:
        """Meets the intercept's constraint, by shrinking the duals of the heavier side."""
        terms = self.weights * self.signs * duals
        excess = terms.sum()
        if not (self.intercept and excess):
            return duals
        heavier = terms * excess > 0
        return np.where(heavier, max(1 - excess / terms[heavier].sum(), 0) * duals, duals)

    def warm_start_duals(self, start: MarginSolution) -> NDArray:
        """From a solution at another alpha: as nearly as may be, the duals of the same model."""
        ratio = self.alpha / start.alpha
        if self.loss.is_hinge_like:
            return np.clip(start.duals * ratio, *self.loss.dual_range)
        return start.duals * min(ratio, 1)

    def polished(self, point: Point) -> Point:
        """For a hinge: with the best intercept, and scaled up if that brings every margin to 1.

        Under a weak penalty, margins that fall short of 1 by rounding would dwarf the objective.
        """
        if not self.loss.is_hinge_like:
            return point
        if self.intercept:
            point = replace(point, intercept=self._hinge_intercept(point))
        least = self.margins(point)[self.weights > 0].min()
        if 0.9 < least < 1:
            return min(point, point * ((1 + 1e-14) / least), key=self.objective)
        return point

    def _hinge_intercept(self, point: Point) -> float:
        """The best b, a weighted quantile of the rows' kinks. Where a range ties, its middle."""
        kinks, (lowest, highest) = self.signs - (point.scores + self.offset), self.loss.dual_range
        total, positive = self.weights.sum(), self.weights @ (self.signs > 0)
        wanted = (highest * positive - lowest * (total - positive)) / (highest - lowest)
        wanted += 1e-12 * total * np.array([-1, 1])
        low, high = point.intercept - _INTERCEPT_WINDOW, point.intercept + _INTERCEPT_WINDOW
        below, near = self.weights @ (kinks < low), np.flatnonzero((kinks >= low) & (kinks <= high))
        if not below < wanted[0] < wanted[1] < below + self.weights[near].sum():
            below, near = 0.0, np.arange(len(kinks))
        order = near[np.argsort(kinks[near])]
        ends = np.searchsorted(below + np.cumsum(self.weights[order]), wanted)
        return float(kinks[order[np.minimum(ends, len(order) - 1)]].mean())


@dataclass(frozen=True)
class OneVsRest:
    """A problem for each column of `signs` (n × c), all in one space."""

    space: Space
    loss: Loss
    signs: NDArray
    weights: NDArray
    intercept: bool
    offsets: NDArray | None = None

    @classmethod
    def of(cls, space: Space, loss: Loss, rows: Dataset) -> "OneVsRest":
        return cls(space, loss, rows.Y, rows.all_weights, rows.intercept)

    @property
    def n_columns(self) -> int:
        return int(self.signs.shape[1])

    def trained_on(self, fold: Fold) -> "OneVsRest":
        counts = np.bincount(fold.training_rows(len(self.signs)), minlength=len(self.signs))
        return replace(self, weights=self.weights * counts)

    def problem(self, column: int, alpha: float) -> MarginProblem:
        offset = 0.0 if self.offsets is None else self.offsets[:, column].copy()
        signs = self.signs[:, column].copy()
        return MarginProblem(
            self.space, self.loss, signs, self.weights, alpha, self.intercept, offset
        )

    def positive_alphas(self, alpha: NDArray) -> NDArray:
        """0 stands for the least alpha that rounding allows."""
        return alpha if alpha.all() else np.where(alpha, alpha, self.space.min_alpha(self.weights))

    def map(self, function: Callable[[int], Result], count: int | None = None) -> list[Result]:
        """Over the columns or else over range(count), in parallel where that pays."""
        large = len(self.signs) * self.space.size >= _MIN_PARALLEL_CELLS
        return parallel_map(function, range(count or self.n_columns), together=large)


def decisions(results: Sequence[Any]) -> NDArray:
    """w·Φ + b for each row (n × c), from the `point` of each column's result."""
    return np.column_stack([each.point.scores + each.point.intercept for each in results])


def coefficients(results: Sequence[Any]) -> tuple[NDArray, NDArray]:
    """The coefficients (size × c) and the intercepts, from the `point` of each column's result."""
    points = [each.point for each in results]
    return np.column_stack([p.coef for p in points]), np.array([p.intercept for p in points])
