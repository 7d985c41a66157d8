"""Newton's method for every margin loss, in either space.

The hinge is smoothed around its current dual point, which is then moved: the augmented Lagrangian
method. Only rows near the margin have curvature, so the systems are small.
"""

from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.margin.problem import Point, Problem, Solution

_MOST_CONJUGATE_STEPS = 300
_NARROWEST = 1e-6
_PATIENCE = 8


@dataclass(frozen=True)
class _Smooth:
    """The problem's loss or, for the hinge, max a(1 − z) − width (a − centre)²/2 over [0, 1]."""

    problem: Problem
    centre: Host
    width: float

    def derivatives(self, margins: Host) -> tuple[Host, Host]:
        """−ℓ′ and ℓ″."""
        loss = self.problem.loss
        if loss.curvature is not None:
            pulls = loss.pull(margins)
            return pulls, loss.curvature(pulls)
        wanted = self.centre + (1 - margins) / self.width
        pulls = np.minimum(np.maximum(wanted, 0), 1)
        return pulls, (pulls == wanted) / self.width


def newton(problem: Problem, start: Solution | None, tolerance: float, most_steps: int) -> Solution:
    point = problem.origin()
    smooth = _Smooth(problem, np.zeros(len(problem.signs)), 1.0)
    if start is not None and problem.objective(start.point) < problem.objective(point):
        centre = np.where(start.pulls > 0.999, 1, problem.pulls_from(start))
        point, smooth = start.point, _Smooth(problem, centre, 0.3)
    margins = problem.margins(point)
    pulls, curvature = smooth.derivatives(margins)
    best, least, dual, bound = point, problem.objective(point), np.zeros_like(pulls), 0.0
    kinked, gap, stalls, steps = problem.loss.curvature is None, np.inf, 0, 0
    while steps < most_steps and stalls < _PATIENCE:
        steps += 1
        step, decrement = _direction(problem, point, pulls, curvature)
        length = _line_search(smooth, point, step, margins, decrement)
        point = _moved(point, step, length)
        margins, before = problem.margins(point), curvature
        pulls, curvature = smooth.derivatives(margins)
        if kinked:
            moved = smooth.width * (problem.weights @ (pulls - smooth.centre) ** 2)
            exact = length == 1 and np.array_equal(before, curvature)
            settled = exact or decrement <= max(0.1 * moved, 1e-14 * least)
        else:
            settled = decrement <= 0.03 * problem.objective(point)
        if not (settled or steps == most_steps):
            continue

        point = problem.at(point.coef, point.intercept)  # The running scores drift.
        trial, feasible = problem.polished(point), problem.balanced(pulls)
        objective, value = problem.objective(trial), problem.bound(feasible)
        progress = (
            objective < least * (1 - 1e-3 * tolerance) or value > bound + 1e-3 * tolerance * least
        )
        stalls = 0 if progress else stalls + 1
        if objective <= least * (1 + 1e-12):
            best, least = trial, objective
        if value > bound:
            dual, bound = feasible, value
        if problem.certify(least, bound, tolerance, steps).converged:
            break
        if kinked:
            slow = objective - value > 0.1 * gap
            width = max(smooth.width / 4, _NARROWEST) if slow else smooth.width
            smooth, gap = replace(smooth, centre=pulls, width=width), objective - value
        margins = problem.margins(point)
        pulls, curvature = smooth.derivatives(margins)
    return Solution(best, dual, problem.alpha, problem.certify(least, bound, tolerance, steps))


def _moved(point: Point, step: Point, length: float) -> Point:
    coef = point.coef + length * step.coef
    coef[np.abs(coef) <= 1e-14 * np.abs(point.coef)] = 0  # A row that leaves the support.
    return Point(
        coef, point.intercept + length * step.intercept, point.scores + length * step.scores
    )


def _curved_rows(problem: Problem, curvature: Host) -> tuple[Host, Host, bool]:
    """Rows and curvatures that stand for all in a factorisation, and whether they are all."""
    space, total = problem.space, curvature.sum()
    if not total:  # Any row lends the intercept some curvature, and the line search does the rest.
        faint = problem.alpha / (space.diagonal.max() + problem.alpha)
        return np.zeros(1, int), np.array([1e-3 * faint]), True
    stiffness = curvature * (space.diagonal / (2 * problem.alpha) + 1 / total)
    rows = np.flatnonzero(stiffness > 1e-4 / len(curvature))
    if len(rows) <= space.most_rows:
        return rows, curvature[rows], space.factorises
    chances = stiffness[rows]
    for _ in range(4):
        chances = np.minimum(chances * (space.most_rows / chances.sum()), 1)
    drawn = np.random.default_rng(0).random(len(rows)) < chances
    return rows[drawn], (curvature[rows] / chances)[drawn], False


def _direction(problem: Problem, point: Point, pulls: Host, curvature: Host) -> tuple[Point, float]:
    """The Newton step and the slope down it, by conjugate gradients if the Hessian is sampled."""
    space, alpha, curvature = problem.space, problem.alpha, problem.weights * curvature
    forces = problem.weights * problem.signs * pulls
    rows, sampled, exact = _curved_rows(problem, curvature)
    inverse = space.inverse(rows, sampled, alpha, problem.intercept)

    def answer(descent: Host, level: float) -> tuple[Point, float]:
        step = problem.at(*inverse(descent, level))
        return step, space.inner(descent, step.coef, step.scores) + level * step.intercept

    descent, level = space.lift(forces) - 2 * alpha * point.coef, problem.intercept * forces.sum()
    direction, energy = answer(descent, level)
    if exact:
        return direction, energy
    step, decrement = problem.origin(), 0.0
    for _ in range(_MOST_CONJUGATE_STEPS):
        shift = direction.scores + direction.intercept
        pushed = curvature * shift
        bend = float(pushed @ shift) + 2 * alpha * problem.squared_norm(direction)
        if not (bend > 0 and energy > 0):
            break
        length = energy / bend
        step, decrement = _moved(step, direction, length), decrement + length * energy
        descent = descent - length * (space.lift(pushed) + 2 * alpha * direction.coef)
        level -= problem.intercept * length * pushed.sum()
        previous, (fresh, energy) = energy, answer(descent, level)
        if energy <= 1e-3 * decrement:
            break
        direction = _moved(fresh, direction, energy / previous)
    return step, decrement


def _line_search(smooth: _Smooth, point: Point, step: Point, margins: Host, slope: float) -> float:
    """Near the least objective along the step, by Newton's method within a bracket."""
    problem = smooth.problem
    shift = problem.signs * (step.scores + step.intercept)
    weighted = problem.weights * shift
    along = 2 * problem.alpha * problem.space.inner(point.coef, step.coef, step.scores)
    bend = 2 * problem.alpha * problem.squared_norm(step)
    low, high, length, stride = 0.0, np.inf, 1.0, np.inf
    for _ in range(60 if slope > 0 else 0):
        pulls, curvature = smooth.derivatives(margins + length * shift)
        rise = along + length * bend - float(weighted @ pulls)
        if abs(rise) <= 0.05 * slope:
            return length
        low, high = (low, length) if rise > 0 else (length, high)
        if high - low <= 1e-3 * low:
            break
        guess = length - rise / max(
            bend + float((weighted * shift) @ curvature), 1e-9 * abs(rise), TINY
        )
        if high == np.inf:
            guess = min(guess, 8 * length)
        elif not low < guess < high or abs(guess - length) > stride / 2:
            guess = (low + high) / 2 if low else high / 8
        length, stride = guess, abs(guess - length)
    return low
