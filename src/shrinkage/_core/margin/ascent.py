"""Dual coordinate ascent: far quicker than Newton's method, unless the problem is stiff."""

from dataclasses import replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.margin.losses import HINGE
from shrinkage._core.margin.problem import Point, Problem, Solution
from shrinkage._core.margin.spaces import Gram

_FEWEST_ROWS, _FEWEST_COLUMNS = 100, 200
# The pull towards Σβ = 0, as a share of the features' variance.
_SPRING = 0.05
# A hinge's row this far on its own side of the margin sits the next round out.
_CLEARANCE = 0.1


def suits_ascent(problem: Problem) -> bool:
    """Among features, Newton's method is the quicker for a smooth loss or a small Hessian."""
    wide = problem.loss is HINGE and problem.space.size >= _FEWEST_COLUMNS
    return len(problem.signs) >= _FEWEST_ROWS and (wide or isinstance(problem.space, Gram))


def ascend(
    problem: Problem, start: Solution | None, tolerance: float, most_rounds: int
) -> Solution:
    """Gives up, with `stiff` set, once it has cost about what Newton's method would."""
    from shrinkage._core.margin import row_loops

    space, count, dual = problem.space, len(problem.signs), isinstance(problem.space, Gram)
    most_rounds = min(most_rounds, 80 if space.factorises else 300)
    units = problem.weights * problem.signs / (2 * problem.alpha)

    def settle(pulls: Host, intercept: float, rounds: int) -> tuple[Point, Solution]:
        """The model of the nearest feasible pulls, scored afresh, and its proof."""
        feasible = problem.balanced(pulls)
        point = problem.at(space.lift(units * feasible), intercept)
        bound, found = problem.bound(feasible, problem.squared_norm(point)), problem.polished(point)
        proof = problem.certify(problem.objective(found), bound, tolerance, rounds)
        return point, Solution(found, feasible, problem.alpha, proof)

    point, pulls = problem.origin(), np.zeros(count)
    if start is not None:
        guess = problem.pulls_from(start) * (problem.weights > 0)
        point, solution = settle(guess, start.point.intercept, 0)
        if solution.certificate.converged:
            return solution
        pulls = solution.pulls
    state, offsets = point.scores if dual else point.coef, np.zeros(count) + problem.offset
    means = space.row_means * problem.intercept
    spring = problem.intercept * _SPRING * (space.diagonal.mean() - means.mean())
    rng = np.random.default_rng(0)
    for rounds in range(1, most_rounds + 1):
        rows = _unsettled(problem, point, pulls)
        # A round updates about as many rows as the support has; among features, a few times more.
        support = max(int(np.sum(np.abs(pulls) > 1e-2 * np.abs(pulls).max())), 200)
        intercept = row_loops.ascend(
            space.table,
            dual,
            space.diagonal,
            means,
            spring,
            row_loops.CODES[problem.loss.name],
            rng.permutation(rows),
            units,
            offsets,
            pulls,
            state,
            point.intercept,
            support if dual else 4 * max(support, len(rows) // 2),
        )
        point = Point(units * pulls, intercept, state) if dual else problem.at(state, intercept)
        running = problem.polished(point)
        objective = problem.objective(running)
        slack = objective - problem.bound(pulls, problem.squared_norm(point))
        slack += 2 * problem.alpha * running.intercept * float(units @ pulls)
        if slack <= tolerance * objective or rounds == most_rounds:
            solution = settle(pulls, intercept, rounds)[1]
            if solution.certificate.converged:
                return solution
    return replace(solution, stiff=True)


def _unsettled(problem: Problem, point: Point, pulls: Host) -> Host:
    if problem.loss is not HINGE:
        return np.flatnonzero(problem.weights)
    clear = (1 - problem.margins(point)) * (2 * pulls - 1) * (pulls % 1 == 0) > _CLEARANCE
    return np.flatnonzero(problem.weights * ~clear)
