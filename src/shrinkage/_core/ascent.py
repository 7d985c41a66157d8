"""Dual coordinate ascent on a kernel matrix: far quicker than Newton's method while it works."""

import numpy as np

from shrinkage._core.margin_problem import Point, Problem, Solution
from shrinkage._core.spaces import Gram

# Each round updates about as many rows as the support has.
_MOST_ROUNDS = 80
_SPRING = 0.05


def ascend(
    problem: Problem, start: Solution | None, tolerance: float, most_rounds: int
) -> Solution:
    """Gives up, with `stiff` set, once it has cost about what Newton's method would."""
    from shrinkage._core import row_loops

    space, loss, count = problem.space, problem.loss, len(problem.signs)
    assert isinstance(space, Gram)
    units = problem.weights * problem.signs / (2 * problem.alpha)
    pulls, intercept = np.zeros(count), 0.0
    if start is not None:
        pulls = start.pulls * min(problem.alpha / start.alpha, 1) * (problem.weights > 0)
        pulls, intercept = problem.balanced(pulls), start.point.intercept
    scores, offsets = space.scores(units * pulls), np.zeros(count) + problem.offset
    means = space.row_means * problem.intercept
    spring = problem.intercept * _SPRING * (space.diagonal.mean() - means.mean())
    rng, rows = np.random.default_rng(0), np.flatnonzero(problem.weights)
    for rounds in range(1, most_rounds + 1):
        support = max(np.count_nonzero(np.abs(pulls) > 1e-2 * np.abs(pulls).max()), 200)
        intercept = row_loops.ascend(
            space.matrix,
            space.diagonal,
            means,
            spring,
            row_loops.CODES[loss.name],
            rng.permutation(rows),
            units,
            offsets,
            pulls,
            scores,
            intercept,
            support,
        )
        running = problem.polished(Point(units * pulls, intercept, scores))
        objective = problem.objective(running)
        slack = objective - problem.bound(pulls, float((units * pulls) @ scores))
        slack += 2 * problem.alpha * running.intercept * float(units @ pulls)
        spent = rounds >= min(_MOST_ROUNDS, most_rounds)
        if slack <= tolerance * objective or spent:
            feasible = problem.balanced(pulls)
            point = problem.at(units * feasible, intercept)
            bound = problem.bound(feasible, problem.squared_norm(point))
            point = problem.polished(point)
            certificate = problem.certify(problem.objective(point), bound, tolerance, rounds)
            if certificate.converged or spent:
                break
    return Solution(point, feasible, problem.alpha, certificate, not certificate.converged)
