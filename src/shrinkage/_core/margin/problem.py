"""Minimise Σ wᵢ ℓ(yᵢ f(xᵢ)) + α‖w‖² for one class against the rest, and prove it."""

from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import EPS, Host
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.margin.losses import HINGE, Loss, hinge_intercept
from shrinkage._core.margin.spaces import Gram, Space


@dataclass(frozen=True)
class Point:
    """A model: its `coef` in a space, its intercept, and each row's w·Φ(x)."""

    coef: Host
    intercept: float
    scores: Host

    def scaled(self, factor: float) -> "Point":
        return Point(factor * self.coef, factor * self.intercept, factor * self.scores)


@dataclass(frozen=True)
class Solution:
    """`pulls` is the dual point a. `stiff` says that coordinate ascent was too slow."""

    point: Point
    pulls: Host
    alpha: float
    certificate: Certificate
    stiff: bool = False


@dataclass(frozen=True)
class Problem:
    """f = w·Φ + b + offset. A row of weight 0 is held out, but still gets its score."""

    space: Space
    loss: Loss
    signs: Host
    weights: Host
    alpha: float
    intercept: bool
    offset: Host | float = 0.0

    def at(self, coef: Host, intercept: float = 0.0) -> Point:
        return Point(coef, intercept, self.space.scores(coef))

    def origin(self) -> Point:
        return Point(np.zeros(self.space.size), 0.0, np.zeros(len(self.signs)))

    def pulls_from(self, start: Solution) -> Host:
        """A guess from another strength: as near as may be, the pulls of the same model."""
        ratio = self.alpha / start.alpha
        if self.loss is HINGE:
            return np.minimum(start.pulls * ratio, 1)
        return start.pulls * min(ratio, 1)

    def margins(self, point: Point) -> Host:
        return self.signs * (point.scores + (point.intercept + self.offset))

    def squared_norm(self, point: Point) -> float:
        return max(self.space.inner(point.coef, point.coef, point.scores), 0.0)

    def objective(self, point: Point) -> float:
        losses = self.weights @ self.loss.value(self.margins(point))
        return float(losses) + self.alpha * self.squared_norm(point)

    def balanced(self, pulls: Host) -> Host:
        """A feasible dual point: an intercept needs Σ wᵢaᵢyᵢ = 0, so the heavier side shrinks."""
        forces = self.weights * self.signs * pulls
        excess = forces.sum()
        if not (self.intercept and excess):
            return pulls
        heavier = forces * excess > 0
        return np.where(heavier, max(1 - excess / forces[heavier].sum(), 0) * pulls, pulls)

    def bound(self, pulls: Host, squared_norm: float | None = None) -> float:
        """The dual's value at feasible pulls, whose model has the `squared_norm` if it is known."""
        assert self.loss.conjugate is not None
        beta = self.weights * self.signs * pulls / (2 * self.alpha)
        if squared_norm is None:
            coef = self.space.lift(beta)
            squared_norm = self.space.inner(coef, coef)
        if isinstance(self.space, Gram):  # βᵀKβ is a difference of far larger numbers.
            squared_norm = abs(squared_norm) + EPS * float(beta**2 @ self.space.diagonal)
        gains = self.loss.conjugate(pulls) - pulls * self.signs * self.offset
        return float(self.weights @ gains) - self.alpha * squared_norm

    def certify(self, objective: float, bound: float, tolerance: float, steps: int) -> Certificate:
        return certify(objective, bound, float(self.weights.sum()), tolerance, steps)

    def polished(self, point: Point) -> Point:
        """The hinge's best intercept, and a model that all but separates stretched until it does.

        Under a weak penalty, margins that fall short of 1 by rounding would dwarf the objective.
        """
        if self.loss is not HINGE:
            return point
        if self.intercept:
            best = hinge_intercept(point.scores + self.offset, self.signs, self.weights)
            point = replace(point, intercept=best)
        least = self.margins(point)[self.weights > 0].min()
        if 0.9 < least < 1:
            return min(point, point.scaled((1 + 1e-14) / least), key=self.objective)
        return point
