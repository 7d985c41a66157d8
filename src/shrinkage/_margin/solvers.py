"""The exact solvers, which stop on the duality gap. `solve_all` picks the quicker of the two.

Newton's method serves every loss in either space. Dual coordinate ascent is far quicker on large
Hessians, unless the problem is ill-conditioned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.losses import Loss
from shrinkage._margin.ascent import coordinate_ascent
from shrinkage._margin.problem import MarginProblem, MarginSolution, OneVsRest, Point
from shrinkage._margin.rounded import RoundedSpace
from shrinkage._margin.working_sets import refine
from shrinkage._utils.arrays import TINY
from shrinkage._utils.krylov import conjugate_gradients

# Rule of thumb: a gap that is enough for held-out scores, which need less than the model itself.
VALIDATION_TOL = 3e-3
# Rule of thumb: a safety net, well above what a problem that can be solved takes.
MAX_ITER = 1000
# Rule of thumb: on a rounded kernel, a gap that is enough to show which rows are near the margin.
_ROUNDED_TOL = 1e-3

# Rule of thumb: Newton's method gives up after so many checks of the gap without progress.
_PATIENCE = 8
# Rules of thumb. A narrower smoothing of the hinge takes fewer outer steps, but harder inner ones.
_COLD_WIDTH, _WARM_WIDTH, _MIN_WIDTH = 1.0, 0.3, 1e-6
# Rules of thumb: an inexact Newton step may leave this share of its decrement, after so many steps.
_CG_TOL, _MAX_CG_STEPS = 1e-3, 300
# Rules of thumb: a line search ends once the slope is this share of its first, or after so long.
_SLOPE_TOL, _MAX_LINE_STEPS = 0.05, 60

# Rules of thumb: on fewer rows, or fewer explicit features, a Hessian is cheap.
_MIN_ASCENT_ROWS, _MIN_ASCENT_COLUMNS = 100, 200


def solve_all(
    problems: Sequence[OneVsRest],
    alpha: NDArray,
    starts: Sequence[Sequence[MarginSolution]] | None = None,
    tol: float = VALIDATION_TOL,
    max_iter: int = MAX_ITER,
    to_validate: bool = False,
) -> list[list[MarginSolution]]:
    """For each of the problems and each of its columns, at that column's alpha.

    Solutions that are only `to_validate` may rest on a rounded kernel, if it moves their scores by
    less than `tol`.
    """
    count, is_rounded = len(problems), isinstance(problems[0].space, RoundedSpace)
    # The folds of one column go together, since they read mostly the same rows of a kernel.
    columns = range(problems[0].n_columns)
    each = [whole.problem(column, alpha[column]) for column in columns for whole in problems]

    def job(k: int) -> MarginSolution:
        start = None if starts is None else starts[k % count][k // count]
        return _solve(each[k], start, max(tol, is_rounded * _ROUNDED_TOL), max_iter)

    solutions = problems[0].map(job, len(each))
    rough = [
        k
        for k, (problem, found) in enumerate(zip(each, solutions, strict=True))
        if isinstance(space := problem.space, RoundedSpace)
        and (found.ill_conditioned or space.typical_error(found.point.coef) > to_validate * tol)
    ]
    exact = refine([each[k] for k in rough], [solutions[k] for k in rough], _solve, tol, max_iter)
    for k, solution in zip(rough, exact, strict=True):
        solutions[k] = solution
    return [solutions[k::count] for k in range(count)]


# A trial step may overflow. It is then never the best, and the certificate says so.
@np.errstate(over="ignore", invalid="ignore")
def _solve(
    problem: MarginProblem, start: MarginSolution | None, tol: float, max_iter: int
) -> MarginSolution:
    seen = problem.signs[problem.weights > 0]
    if problem.intercept and seen.min() == seen.max() and problem.loss.is_monotone:
        # A fold with one class need have no finite optimum. These log odds are Laplace's.
        log_odds = seen[0] * max(np.log1p(problem.weights.sum()), 1)
        point = replace(problem.origin(), intercept=log_odds)
        certificate = problem.certify(problem.objective(point), 0, tol, 0)
        return MarginSolution(point, np.zeros(len(problem.signs)), problem.alpha, certificate)
    ill_conditioned = start is not None and start.ill_conditioned and problem.alpha <= start.alpha
    rounds = 0
    if _suits_ascent(problem) and not ill_conditioned:
        found = coordinate_ascent(problem, start, tol, max_iter)
        rounds, ill_conditioned = found.certificate.iterations, found.ill_conditioned
        if not ill_conditioned or rounds == max_iter:
            return found
        # A good dual point can still give a poor primal one.
        start = min(found, start or found, key=lambda each: problem.objective(each.point))
    if start is not None and isinstance(problem.space, RoundedSpace):
        return replace(start, ill_conditioned=True)  # Rounding leaves no Hessian to factorise.
    found = newton(problem, start, tol, max_iter - rounds)
    certificate = replace(found.certificate, iterations=rounds + found.certificate.iterations)
    return replace(found, certificate=certificate, ill_conditioned=ill_conditioned)


def _suits_ascent(problem: MarginProblem) -> bool:
    """In primal form, Newton's method is the quicker for a smooth loss or a small Hessian."""
    if isinstance(problem.space, RoundedSpace):
        return True  # Newton's method cannot take it.
    wide = problem.loss.is_hinge_like and problem.space.size >= _MIN_ASCENT_COLUMNS
    return len(problem.signs) >= _MIN_ASCENT_ROWS and (wide or problem.space.is_dual)


@dataclass(frozen=True)
class _SmoothedLoss:
    """A smooth loss itself or, for a hinge, the max of a(1 − z) − width (a − centre)²/2 over a."""

    loss: Loss
    centre: NDArray
    width: float

    def derivatives(self, margins: NDArray) -> tuple[NDArray, NDArray]:
        """The duals −ℓ′, and the curvature ℓ″."""
        if self.loss.curvature is not None:
            duals = self.loss.dual(margins)
            return duals, self.loss.curvature(duals)
        lowest, highest = self.loss.dual_range
        unclipped = self.centre + (1 - margins) / self.width
        duals = np.minimum(np.maximum(unclipped, lowest), highest)
        return duals, (duals == unclipped) / self.width


def newton(
    problem: MarginProblem, start: MarginSolution | None, tol: float, max_iter: int
) -> MarginSolution:
    """Newton's method with a line search. For a hinge, inside the augmented Lagrangian method.

    That smooths the hinge around its current dual point, solves, and moves the point. Only rows
    near the margin have curvature, so the systems are small.
    """
    loss, point = problem.loss, problem.origin()
    smoothed = _SmoothedLoss(loss, np.zeros(len(problem.signs)), _COLD_WIDTH)
    if start is not None and problem.objective(start.point) < problem.objective(point):
        highest = loss.dual_range[1]
        centre = np.where(start.duals > 0.999 * highest, highest, problem.warm_start_duals(start))
        point, smoothed = start.point, _SmoothedLoss(loss, centre, _WARM_WIDTH)
    margins = problem.margins(point)
    duals, curvature = smoothed.derivatives(margins)
    best, least, best_duals, bound = point, problem.objective(point), np.zeros_like(duals), 0.0
    gap, stalls, n_iter = np.inf, 0, 0
    while n_iter < max_iter and stalls < _PATIENCE:
        n_iter += 1
        step, decrement = _newton_step(problem, point, duals, curvature)
        length = _line_search(problem, smoothed, point, step, margins, decrement)
        point = point + step * length
        margins, earlier_curvature = problem.margins(point), curvature
        duals, curvature = smoothed.derivatives(margins)
        if loss.is_hinge_like:
            moved = smoothed.width * (problem.weights @ (duals - smoothed.centre) ** 2)
            exact = length == 1 and np.array_equal(earlier_curvature, curvature)
            settled = exact or decrement <= max(0.1 * moved, 1e-14 * least)
        else:
            settled = decrement <= 0.03 * problem.objective(point)
        if not (settled or n_iter == max_iter):
            continue

        point = problem.at(point.coef, point.intercept)  # The running scores drift.
        trial, feasible = problem.polished(point), problem.feasible(duals)
        objective, lower = problem.objective(trial), problem.dual_objective(feasible)
        improved = objective < least * (1 - 1e-3 * tol) or lower > bound + 1e-3 * tol * least
        stalls = 0 if improved else stalls + 1
        if objective <= least * (1 + 1e-12):
            best, least = trial, objective
        if lower > bound:
            best_duals, bound = feasible, lower
        if problem.certify(least, bound, tol, n_iter).converged:
            break
        if loss.is_hinge_like:
            slow, gap = objective - lower > 0.1 * gap, objective - lower
            width = max(smoothed.width / 4, _MIN_WIDTH) if slow else smoothed.width
            smoothed = _SmoothedLoss(loss, duals, width)
        margins = problem.margins(point)
        duals, curvature = smoothed.derivatives(margins)
    certificate = problem.certify(least, bound, tol, n_iter)
    return MarginSolution(best, best_duals, problem.alpha, certificate)


def _newton_step(
    problem: MarginProblem, point: Point, duals: NDArray, curvature: NDArray
) -> tuple[Point, float]:
    """The step and its Newton decrement. An inexact Hessian preconditions conjugate gradients.

    Gradients are arrays, with the part in w and then that in b.
    """
    space, alpha, curvature = problem.space, problem.alpha, problem.weights * curvature
    rows, sampled, exact = _hessian_rows(problem, curvature)
    solve = space.hessian_solver(rows, sampled, alpha, problem.intercept)

    def gradient(by_row: NDArray, penalty: NDArray) -> NDArray:
        return np.concatenate([space.combine(by_row) + penalty, [problem.intercept * by_row.sum()]])

    def precondition(residual: NDArray) -> tuple[Point, float]:
        in_w, in_b = residual[:-1], residual[-1]
        step = problem.at(*solve(in_w, in_b))
        return step, space.inner(in_w, step.coef, step.scores) + in_b * step.intercept

    def multiply(direction: Point) -> tuple[NDArray, float]:
        shift = direction.scores + direction.intercept
        weighted = curvature * shift
        quadratic = weighted @ shift + 2 * alpha * problem.squared_norm(direction)
        return gradient(weighted, 2 * alpha * direction.coef), quadratic

    def converged(remaining: float, decrement: float) -> bool:
        return remaining <= _CG_TOL * decrement

    descent = gradient(problem.weights * problem.signs * duals, -2 * alpha * point.coef)
    if exact:
        return precondition(descent)
    zero = problem.origin()
    return conjugate_gradients(multiply, precondition, descent, zero, converged, _MAX_CG_STEPS)[:2]


def _hessian_rows(problem: MarginProblem, curvature: NDArray) -> tuple[NDArray, NDArray, bool]:
    """The rows to factorise, their curvatures, and whether that gives the exact Hessian.

    Too many rows are sampled in proportion to their importance, and reweighted.
    """
    space, total = problem.space, curvature.sum()
    if not total:  # Any row lends the intercept some curvature, and the line search does the rest.
        faint = problem.alpha / (space.diagonal.max() + problem.alpha)
        return np.zeros(1, int), np.array([1e-3 * faint]), True
    importance = curvature * (space.diagonal / (2 * problem.alpha) + 1 / total)
    rows = np.flatnonzero(importance > 1e-4 / len(curvature))
    if len(rows) <= space.max_hessian_rows:
        return rows, curvature[rows], space.factorises
    probabilities = importance[rows]
    for _ in range(4):
        probabilities *= space.max_hessian_rows / probabilities.sum()
        probabilities = np.minimum(probabilities, 1)
    drawn = np.random.default_rng(0).random(len(rows)) < probabilities
    return rows[drawn], (curvature[rows] / probabilities)[drawn], False


def _line_search(
    problem: MarginProblem,
    smoothed: _SmoothedLoss,
    point: Point,
    step: Point,
    margins: NDArray,
    decrement: float,
) -> float:
    """A length near the least objective along the step, by Newton's method within a bracket."""
    shift = problem.signs * (step.scores + step.intercept)
    weighted = problem.weights * shift
    penalty_slope = 2 * problem.alpha * problem.space.inner(point.coef, step.coef, step.scores)
    penalty_curvature = 2 * problem.alpha * problem.squared_norm(step)
    low, high, length, last_change = 0.0, np.inf, 1.0, np.inf
    for _ in range(_MAX_LINE_STEPS if decrement > 0 else 0):
        duals, curvatures = smoothed.derivatives(margins + length * shift)
        slope = penalty_slope + length * penalty_curvature - float(weighted @ duals)
        if abs(slope) <= _SLOPE_TOL * decrement:
            return length
        low, high = (low, length) if slope > 0 else (length, high)
        if high - low <= 1e-3 * low:
            break
        curvature = penalty_curvature + float((weighted * shift) @ curvatures)
        guess = length - slope / max(curvature, 1e-9 * abs(slope), TINY)
        if high == np.inf:
            guess = min(guess, 8 * length)
        elif not low < guess < high or abs(guess - length) > last_change / 2:
            guess = (low + high) / 2 if low else high / 8
        length, last_change = guess, abs(guess - length)
    return low
