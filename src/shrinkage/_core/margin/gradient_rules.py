"""Plain gradient descent with weight decay, on all the rows at once or on one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.data.rows import Rows
from shrinkage._core.margin.losses import SQUARE
from shrinkage._core.margin.problem import Point, Problem, Solution
from shrinkage._core.margin.rules import Learner, LearningCurve, Run, Schedule, affordable_passes
from shrinkage._core.margin.solver import Contest, solve_all
from shrinkage._core.margin.spaces import Space


@dataclass(frozen=True)
class Descent:
    """`advance` makes one pass at a rate, and `rate` is a safe one to begin with."""

    advance: Callable[[Point, float], Point]
    rate: float
    updates: int


def _bias(problem: Problem) -> float:
    """The square of a constant feature as long as the others, so that their units do not matter."""
    squares = np.average(problem.space.diagonal, weights=problem.weights)
    return problem.intercept * (float(squares) or 1.0)


def batch(problem: Problem) -> Descent:
    space, weights = problem.space, problem.weights
    # A few power iterations find the greatest curvature, from a start that either space can make.
    values, greatest = problem.signs * (1 - problem.offset) + np.cos(np.arange(len(weights))), 0.0
    for _ in range(12):
        values = space.scores(space.lift(weights * values))
        greatest = math.sqrt(weights @ values**2)
        values /= greatest or 1.0
    bias = problem.intercept * (greatest or 1.0) / weights.sum()

    def advance(point: Point, rate: float) -> Point:
        forces = rate * weights * problem.signs * problem.loss.pull(problem.margins(point))
        coef = (1 - 2 * problem.alpha * rate) * point.coef + space.lift(forces)
        return problem.at(coef, point.intercept + bias * forces.sum())

    return Descent(advance, 1 / (problem.loss.steepness * (greatest or 1.0) + 2 * problem.alpha), 1)


def stochastic(problem: Problem, schedule: Schedule) -> Descent:
    order = schedule.orders(problem.weights)
    bias, weights = _bias(problem), problem.weights
    learner = Learner(problem.space, problem.loss, problem.signs - problem.offset, bias)
    count = int(np.count_nonzero(weights))
    decay = 2 * problem.alpha / count

    def advance(point: Point, rate: float) -> Point:
        rows = order()
        learner.move_to(point)
        learner.learn(rows, rate * weights[rows], rate * decay)
        return learner.point

    longest = float(np.max(weights * (problem.space.diagonal + bias)))
    return Descent(advance, 1 / max(problem.loss.steepness * longest + decay, TINY), count)


def descend(problem: Problem, rule: Descent, bound: float, schedule: Schedule) -> Run:
    """The best model met, until it is within the tolerance of the dual `bound`.

    The rate is halved when the objective jitters more than it falls, so that the noise of single
    rows or of a kink dies away, and it is raised while the objective only falls.
    """
    best = point = problem.origin()
    least = first = problem.objective(point)
    rate, objectives, judged = schedule.rate or rule.rate, list[float](), 0
    most_passes = schedule.most_steps or affordable_passes(problem.space)
    while True:
        with np.errstate(over="ignore", invalid="ignore"):
            point = rule.advance(point, rate)
            objective = problem.objective(point)
        if not objective <= 10 * first:
            point, objective, rate = best, least, rate / 4
        elif objective < least:
            best, least = point, objective
        objectives.append(objective)
        passes = len(objectives)
        if passes - judged >= 6 + judged // 8:
            rate, judged = rate * _adjustment(np.array(objectives[judged:])), passes
        proof = problem.certify(least, bound, schedule.tolerance, passes)
        if proof.converged or passes >= most_passes:
            curve = LearningCurve(rule.updates * np.arange(1, passes + 1), np.array(objectives))
            return Run(best, curve, most_passes, schedule.rate or rule.rate, proof)


def descend_all(
    contest: Contest, optima: Sequence[Solution], schedule: Schedule, solver: str
) -> list[Run]:
    """Each column by "gradient" or "sgd", measured against the dual bound of its optimum."""

    def run(column: int) -> Run:
        problem = contest.problem(column, optima[column].alpha)
        rule = batch(problem) if solver == "gradient" else stochastic(problem, schedule)
        return descend(problem, rule, optima[column].certificate.lower_bound, schedule)

    return contest.each(run, contest.columns)


def least_mean_squares(space: Space, rows: Rows, alpha: Host, schedule: Schedule) -> list[Run]:
    """With every sign 1 and the offset 1 − y, the square loss of the margin is (y − f)²."""
    centred, means = rows.centre(rows.Y)
    spreads = np.sqrt(centred.column_squares() / rows.total_weight)
    require_finite(spreads)
    spreads[spreads == 0] = 1
    offsets = 1 - (rows.Y - means) / spreads
    contest = Contest(
        space, SQUARE, np.ones_like(rows.Y), rows.all_weights, rows.intercept, offsets
    )
    optima = solve_all([contest], contest.strengths(alpha), None, schedule.tolerance / 100)[0]

    def restored(run: Run, mean: float, spread: float) -> Run:
        point, proof, squared = run.point.scaled(spread), run.certificate, float(spread**2)
        assert proof is not None
        curve = replace(run.curve, loss=squared * run.curve.loss)
        point = replace(point, intercept=point.intercept + mean)
        return replace(run, point=point, curve=curve, certificate=proof.times(squared))

    return list(map(restored, descend_all(contest, optima, schedule, "sgd"), means, spreads))


def _adjustment(objectives: Host) -> float:
    changes = np.diff(objectives)
    if (changes < 0).all():
        return 1.25
    earlier, later = (half.mean() for half in np.array_split(objectives, 2))
    return 0.5 if earlier - later <= 0.3 * np.abs(changes).mean() else 1.0
