"""Newton's method for Σ wᵢ d(yᵢ, offsetᵢ + b + f(xᵢ)) + α‖f‖², with any `RegressionLoss` d.

Each step is a weighted ridge fit (iteratively reweighted least squares). A `Space` says what f is:
linear in the columns, or a kernel expansion. All of it works in NumPy, on one target.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from shrinkage._base.certificate import EXACT_FIT, Certificate, certify
from shrinkage._base.losses import RegressionLoss
from shrinkage._data.dataset import Dataset
from shrinkage._utils.arrays import EPS, TINY

# Convergence is quadratic, so a step with this relative decrement leaves only rounding.
TOLERANCE = 1e-12
# Rule of thumb: ten steps are usual. Huber's loss with a tiny threshold may take a hundred.
_MOST_STEPS = 200
# Rule of thumb: a dual point's equations hold to rounding if they hold to this share of a score.
_FEASIBLE = 1e-9
# Where a mean tends to 0, each Newton step divides it by e, and e^−50 is below rounding.
_INVERSION_STEPS = 50


class WeightedRidge(Protocol):
    """A factorised weighted least-squares problem in a `Space`."""

    def step(self, scores: NDArray, coef: NDArray, alpha: float) -> NDArray:
        """Newton's change in `coef`, for weighted scores that leave nothing to the intercept."""

    def left_out(self, alpha: float) -> tuple[NDArray, float]:
        """The leave-one-out residuals (n) and the degrees of freedom."""


class Space(Protocol):
    """The functions f on the training rows, each given by a vector of `size` coefficients."""

    factors_serve_any_alpha: ClassVar[bool]

    @property
    def size(self) -> int: ...

    def __getitem__(self, index: NDArray) -> "Space":
        """On some of the rows."""

    def values(self, coef: NDArray) -> NDArray: ...

    def held_out_values(self, train: NDArray, test: NDArray, coef: NDArray) -> NDArray:
        """On the `test` rows, of a function in `self[train]`."""

    def inner(self, coef: NDArray, other: NDArray, other_values: NDArray) -> float:
        """⟨f, g⟩, whose norm is the one that is penalised."""

    def representer(self, scores: NDArray) -> NDArray:
        """The coefficients of Σ scoresᵢ k(xᵢ, ·)."""

    def factorise(self, working: Dataset) -> WeightedRidge:
        """For the targets, weights and intercept of `working`, whose X is not read."""

    def alpha_range(self, working: Dataset) -> tuple[float, float, float]:
        """The greatest alpha to search, the one to reach at least, and the least to try."""


@dataclass(frozen=True)
class Iterate:
    """`values` are f on the training rows, without the intercept."""

    coef: NDArray
    intercept: float
    values: NDArray


@dataclass(frozen=True)
class Linearisation:
    """The weighted ridge problem at some iterate. Its `response` includes the offset."""

    ridge: WeightedRidge
    response: NDArray
    weights: NDArray


@dataclass(frozen=True)
class Solution:
    """`last` is the problem that gave the last step."""

    point: Iterate
    last: Linearisation
    steps: int

    def left_out(self, alpha: float) -> tuple[NDArray, float]:
        """Each row's η by approximate leave-one-out, and the degrees of freedom.

        That is one Newton step towards the fit without the row.
        """
        residuals, dof = self.last.ridge.left_out(alpha)
        return self.last.response - residuals, dof


@dataclass(frozen=True)
class GlmProblem:
    space: Space
    y: NDArray
    weights: NDArray
    offset: NDArray
    intercept: bool
    loss: RegressionLoss

    @classmethod
    def of(cls, space: Space, rows: Dataset, loss: RegressionLoss, offset: NDArray | None) -> Self:
        offset = np.zeros(len(rows)) if offset is None else offset
        return cls(space, rows.Y[:, 0], rows.all_weights, offset, rows.intercept, loss)

    def __getitem__(self, index: NDArray) -> "GlmProblem":
        by_row = self.y[index], self.weights[index], self.offset[index]
        return GlmProblem(self.space[index], *by_row, self.intercept, self.loss)

    def eta(self, point: Iterate) -> NDArray:
        return self.offset + point.intercept + point.values

    def working(self, point: Iterate) -> Dataset:
        """The weighted least-squares problem for b + f whose solution is a Newton step."""
        response, curvature = self.loss.working(self.y, self.eta(point))
        targets = (response - self.offset)[:, None]
        return Dataset(None, targets, self.weights * curvature, self.intercept)

    def alpha_range(self) -> tuple[float, float, float]:
        """The space's, at weights that a few outliers or a small threshold cannot distort."""
        weights = self.weights * self.loss.stable_working(self.y, self.eta(self.constant()))[1]
        return self.space.alpha_range(Dataset(None, self.y[:, None], weights, self.intercept))

    def objective(self, point: Iterate, alpha: float) -> float:
        penalty = alpha * self.space.inner(point.coef, point.coef, point.values)
        return float(self.weights @ self.loss.deviance(self.y, self.eta(point))) + penalty

    def constant(self) -> Iterate:
        """The best model with f = 0."""
        start = self.loss.link(self.weights @ self.y / (self.weights @ self._exposure()))
        zero = np.zeros(self.space.size), float(start) * self.intercept, np.zeros(len(self.y))
        return self.with_best_intercept(Iterate(*zero))

    def _exposure(self) -> NDArray:
        return self.loss.mean(self.offset) if self.loss.log_link else np.ones(len(self.y))

    def with_best_intercept(self, point: Iterate) -> Iterate:
        """At which the weighted scores sum to 0."""
        if not self.intercept:
            return point
        eta = self.eta(point)

        def total(shift: float) -> float:
            return float(self.weights @ self.loss.derivatives(self.y, eta + shift)[0])

        first = total(0.0)
        if not (reach := first / (self.weights @ self.loss.derivatives(self.y, eta)[1])):
            return point
        while np.sign(total(reach)) == np.sign(first):
            reach *= 2
        shift = scipy.optimize.brentq(total, 0.0, reach, xtol=EPS * abs(reach) + TINY, disp=False)
        return replace(point, intercept=point.intercept + shift)

    def rounding(self, eta: NDArray, curvatures: NDArray) -> float:
        """A deviance so small beside the targets' size that the fit counts as exact."""
        return EXACT_FIT * float(curvatures @ (eta**2 + self.loss.log_link))


def minimise(
    problem: GlmProblem,
    alpha: float,
    point: Iterate,
    tolerance: float = TOLERANCE,
    earlier: Linearisation | None = None,
) -> Solution:
    """From `point`, until the Newton decrement is within `tolerance` of the squared scores.

    Unlike the objective, those are not dominated by a gross outlier. An `earlier` factorisation,
    from a nearby point, serves for the first step.
    """
    space, weights = problem.space, problem.weights
    for steps in range(1, _MOST_STEPS + 1):  # noqa: B007
        eta = problem.eta(point)
        scores = problem.loss.derivatives(problem.y, eta)[0]
        stale, local = earlier is not None, earlier or _linearise(problem, point)
        step = _newton_step(problem, local, point, weights * scores, alpha)
        change = step.intercept + step.values
        along = space.inner(step.coef, point.coef, point.values)
        square = space.inner(step.coef, step.coef, step.values)
        decrement = float(weights * scores @ change) - alpha * along
        length = _step_length(problem, eta, change, alpha * along, alpha * square, decrement)
        point = Iterate(
            point.coef + length * step.coef,
            point.intercept + length * step.intercept,
            point.values + length * step.values,
        )
        size = weights @ scores**2 * (weights.sum() / local.weights.sum())
        enough = tolerance * (size + problem.rounding(eta, local.weights))
        if not stale and (decrement <= enough or length == 0):
            break
        earlier = None
    return Solution(point, local, steps)


def _linearise(problem: GlmProblem, point: Iterate) -> Linearisation:
    working = problem.working(point)
    response = working.Y[:, 0] + problem.offset
    return Linearisation(problem.space.factorise(working), response, working.all_weights)


def _newton_step(
    problem: GlmProblem, local: Linearisation, point: Iterate, scores: NDArray, alpha: float
) -> Iterate:
    """Solved from the gradient, so that later steps correct the rounding of earlier ones."""
    shares = local.weights * (problem.intercept / local.weights.sum())
    coef = local.ridge.step(scores - shares * scores.sum(), point.coef, alpha)
    values = problem.space.values(coef)
    intercept = problem.intercept * scores.sum() / local.weights.sum() - shares @ values
    return Iterate(coef, float(intercept), values)


def _step_length(
    problem: GlmProblem,
    eta: NDArray,
    change: NDArray,
    along: float,
    square: float,
    decrement: float,
) -> float:
    """1 if that surely lowers the objective, and otherwise near the minimum along the step.

    Half the penalty has the slope `along` + length × `square`. Slopes keep their digits near the
    optimum, where differences of the objective do not.
    """

    def slope(length: float) -> float:
        scores = problem.loss.derivatives(problem.y, eta + length * change)[0]
        return along + length * square - float(problem.weights * scores @ change)

    if decrement <= 0:
        return 0.0
    # By convexity, the objective changes by at most the mean of these two slopes.
    if (last := slope(1.0)) <= 0 or (last <= decrement / 8 and slope(0.5) <= -decrement / 4):
        return 1.0
    return float(scipy.optimize.brentq(slope, 0.0, 1.0, xtol=TINY, rtol=1e-3, disp=False))


def certified(problem: GlmProblem, solution: Solution, alpha: float) -> tuple[Iterate, Certificate]:
    """The solution with its best intercept, evaluated afresh, and its duality gap.

    The weighted scores V then sum to 0, so they are a feasible dual point. Its value lies
    ‖Σ Vᵢk(xᵢ, ·) − αf‖²/α below the objective.
    """
    space, point = problem.space, solution.point
    point = problem.with_best_intercept(replace(point, values=space.values(point.coef)))
    eta, objective = problem.eta(point), problem.objective(point, alpha)
    if alpha > 0:
        scores = problem.weights * problem.loss.derivatives(problem.y, eta)[0]
        gradient = space.representer(scores) - alpha * point.coef
        gap = space.inner(gradient, gradient, space.values(gradient)) / alpha
    else:
        gap = _unpenalised_gap(problem, point)
    baseline = problem.objective(problem.constant(), 0.0)
    baseline += problem.rounding(eta, solution.last.weights) / EXACT_FIT**0.5
    return point, certify(objective, objective - gap, baseline, iterations=solution.steps)


def _unpenalised_gap(problem: GlmProblem, point: Iterate) -> float:
    """At α = 0 a dual point must be orthogonal to the columns, as a Newton step's scores v are.

    The conjugate at v is d(y, η′) + 2vη′, for the η′ whose score is v. With no such η′, v is
    infeasible and proves nothing.
    """
    y, loss, eta = problem.y, problem.loss, problem.eta(point)
    scores, curvatures = loss.derivatives(y, eta)
    step = _newton_step(problem, _linearise(problem, point), point, problem.weights * scores, 0.0)
    dual, other = scores - curvatures * (step.intercept + step.values), eta
    allowed = _FEASIBLE * max(np.abs(scores).max(), _FEASIBLE**0.5 * np.abs(curvatures * eta).max())
    for _ in range(_INVERSION_STEPS):
        reached, slopes = loss.derivatives(y, other)
        if not (unmet := np.abs(reached - dual) > allowed).any():
            excess = loss.deviance(y, eta) - loss.deviance(y, other) + 2 * dual * (eta - other)
            return float(problem.weights @ excess)
        other = other + unmet * (reached - dual) / slopes
    return np.inf
