"""Dual coordinate ascent: rounds of compiled sweeps, with a check of the duality gap after each."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._margin.problem import MarginProblem, MarginSolution, Point

# Rules of thumb: the rounds of ascent that cost about as much as Newton's method, with a factorised
# Hessian and without one.
_MAX_ROUNDS, _MAX_ROUNDS_UNFACTORISED = 80, 300
# Rule of thumb: a gap that has not halved in so many rounds will not close within those.
_PATIENCE = 30
# Rule of thumb: the penalty on Σβ, as a share of the features' variance. More shortens the steps.
_CONSTRAINT_PENALTY = 0.05
# Rule of thumb: a row whose dual is at a bound, and this far from the kink, skips the next round.
_CLEARANCE = 0.1
# In dual form a round updates as many rows as the support has, and so many more: about what the
# check after it costs.
_EXTRA_UPDATES = 500
# Rule of thumb: sweeps only estimate the gap, so they aim for this share of what is allowed.
_GAP_SHARE = 0.8


def coordinate_ascent(
    problem: MarginProblem, start: MarginSolution | None, tol: float, max_iter: int
) -> MarginSolution:
    """Gives up, as `ill_conditioned`, once it stalls or has cost what Newton's method would.

    In primal form, the loss must be a hinge.
    """
    from shrinkage._margin import loops

    space, count = problem.space, len(problem.signs)
    max_iter = min(max_iter, _MAX_ROUNDS if space.factorises else _MAX_ROUNDS_UNFACTORISED)
    factors = problem.weights * problem.signs / (2 * problem.alpha)

    def certified(duals: NDArray, intercept: float, n_iter: int) -> tuple[Point, MarginSolution]:
        """The model of the nearest feasible duals, scored afresh, and its polished solution."""
        feasible = problem.feasible(duals)
        point = problem.at(space.combine(factors * feasible), intercept)
        bound = problem.dual_objective(feasible, problem.squared_norm(point))
        polished = problem.polished(point)
        certificate = problem.certify(problem.objective(polished), bound, tol, n_iter)
        return point, MarginSolution(polished, feasible, problem.alpha, certificate)

    point, duals, bound = problem.origin(), np.zeros(count), 0.0
    if start is not None:
        guess = problem.warm_start_duals(start) * (problem.weights > 0)
        point, solution = certified(guess, start.point.intercept, 0)
        if solution.certificate.converged:
            return solution
        duals, bound = solution.duals, solution.certificate.lower_bound
    means, offsets = space.row_means * problem.intercept, np.zeros(count) + problem.offset
    penalty = problem.intercept * _CONSTRAINT_PENALTY * (space.diagonal.mean() - means.mean())
    centring, rng = (space.diagonal, means, penalty), np.random.default_rng(0)

    def dual_round(point: Point) -> Point:
        rows, scores = rng.permutation(_active_rows(problem, point, duals)), point.scores
        updates = int(np.sum(np.abs(duals) > 1e-2 * np.abs(duals).max())) + _EXTRA_UPDATES
        model = factors, offsets, duals, scores, point.intercept
        loss = loops.compile_loss(problem.loss)
        intercept = loops.dual_sweeps(
            space.matrix, space.unit, *centring, loss, rows, *model, updates
        )
        return Point(factors * duals, intercept, scores)

    def primal_round(point: Point, is_first: bool, enough_gap: float) -> Point:
        rows = np.flatnonzero(factors) if is_first else _active_rows(problem, point, duals)
        model = factors, offsets, duals, point.coef, point.intercept
        limits = tuple(map(float, problem.loss.dual_range))
        intercept = loops.primal_sweeps(
            space.flat_matrix, *centring, limits, rows, *model, enough_gap / (2 * problem.alpha)
        )
        return problem.at(point.coef, intercept)

    gaps: list[float] = []
    for n_iter in range(1, max_iter + 1):
        if space.is_dual:
            point = dual_round(point)
        else:
            point = primal_round(point, n_iter == 1, _GAP_SHARE * tol * bound)
        polished = problem.polished(point)
        objective = problem.objective(polished)
        bound = problem.dual_objective(duals, problem.squared_norm(point))
        bound -= 2 * problem.alpha * polished.intercept * float(factors @ duals)
        gaps.append(abs(objective - bound))
        stalled = n_iter > _PATIENCE and not min(gaps) < min(gaps[:-_PATIENCE]) / 2
        if objective - bound <= tol * objective or stalled or n_iter == max_iter:
            solution = certified(duals, point.intercept, n_iter)[1]
            if solution.certificate.converged:
                return solution
        if stalled:
            break
    return replace(solution, ill_conditioned=True)


def _active_rows(problem: MarginProblem, point: Point, duals: NDArray) -> NDArray:
    """The rows whose duals may still move."""
    if not problem.loss.is_hinge_like:
        return np.flatnonzero(problem.weights)
    excess, (lowest, highest) = problem.margins(point) - 1, problem.loss.dual_range
    idle = (duals == lowest) & (excess > _CLEARANCE) | (duals == highest) & (excess < -_CLEARANCE)
    return np.flatnonzero((problem.weights > 0) & ~idle)
