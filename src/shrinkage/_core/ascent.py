"""Dual coordinate ascent: far quicker than Newton's method, unless the problem is stiff."""

import numpy as np

from shrinkage._core.losses import HINGE
from shrinkage._core.margin_problem import Point, Problem, Solution
from shrinkage._core.spaces import Gram

_FEWEST_ROWS, _FEWEST_COLUMNS = 100, 200
_SPRING = 0.05


def suits_ascent(problem: Problem) -> bool:
    """Among features, Newton's method is the quicker for a smooth loss or a small Hessian."""
    wide = problem.loss is HINGE and problem.space.size >= _FEWEST_COLUMNS
    return len(problem.signs) >= _FEWEST_ROWS and (wide or isinstance(problem.space, Gram))


def ascend(
    problem: Problem, start: Solution | None, tolerance: float, most_rounds: int
) -> Solution:
    """Gives up, with `stiff` set, once it has cost about what Newton's method would."""
    from shrinkage._core import row_loops

    space, count, dual = problem.space, len(problem.signs), isinstance(problem.space, Gram)
    most_rounds = min(most_rounds, 80 if space.factorises else 300)
    units = problem.weights * problem.signs / (2 * problem.alpha)
    pulls, intercept = np.zeros(count), 0.0
    if start is not None:
        pulls = problem.balanced(start.pulls_at(problem.alpha) * (problem.weights > 0))
        intercept = start.point.intercept
    point = problem.at(space.lift(units * pulls), intercept)
    state, offsets = point.scores if dual else point.coef, np.zeros(count) + problem.offset
    means = space.row_means * problem.intercept
    spring = problem.intercept * _SPRING * (space.diagonal.mean() - means.mean())
    rng, rows = np.random.default_rng(0), np.flatnonzero(problem.weights)
    for rounds in range(1, most_rounds + 1):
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
            intercept,
            support if dual else 4 * max(support, len(rows) // 2),
        )
        point = Point(units * pulls, intercept, state) if dual else problem.at(state, intercept)
        if not dual:  # Rows that are well clear of the margin sit the next round out.
            clear = (1 - problem.margins(point)) * (2 * pulls - 1) * (pulls % 1 == 0) > 0.1
            rows = np.flatnonzero(problem.weights * ~clear)
        running = problem.polished(point)
        objective = problem.objective(running)
        slack = objective - problem.bound(pulls, problem.squared_norm(point))
        slack += 2 * problem.alpha * running.intercept * float(units @ pulls)
        if slack <= tolerance * objective or rounds == most_rounds:
            feasible = problem.balanced(pulls)
            found = problem.at(space.lift(units * feasible), intercept)
            bound = problem.bound(feasible, problem.squared_norm(found))
            found = problem.polished(found)
            certificate = problem.certify(problem.objective(found), bound, tolerance, rounds)
            if certificate.converged:
                break
    return Solution(found, feasible, problem.alpha, certificate, not certificate.converged)
