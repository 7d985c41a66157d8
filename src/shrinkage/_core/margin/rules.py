"""The classical learning rules, w ← (1 − decay)w + η cᵢΦ(xᵢ), in either space."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.margin.losses import PERCEPTRON, Loss
from shrinkage._core.margin.problem import Point, Problem
from shrinkage._core.margin.spaces import Gram, Space

# A rule gives up on separating once no margin can be wider than this share of the rows' radius.
_NARROWEST = 1e-3
# About how many multiplications a rule may spend, unless it is given a limit.
_WORK = 5e9


@dataclass(frozen=True)
class LearningCurve:
    """After each pass or round: the `updates` so far, and the `loss` that the rule works on.

    That is the objective for a gradient rule, and otherwise the share of rows misclassified.
    """

    updates: Host
    loss: Host

    def __len__(self) -> int:
        return len(self.loss)

    @classmethod
    def of(cls, records: Sequence[tuple[int, float]]) -> "LearningCurve":
        return cls(np.array([r[0] for r in records], int), np.array([r[1] for r in records]))

    def then(self, updates: int, loss: float) -> "LearningCurve":
        total = self.updates.max(initial=0) + updates
        return LearningCurve(np.r_[self.updates, total], np.r_[self.loss, loss])

    @classmethod
    def merged(cls, curves: Sequence["LearningCurve"]) -> "LearningCurve":
        """Of several columns: their total updates and mean loss. One that is done stays put."""
        places = [np.minimum(np.arange(max(map(len, curves))), len(c) - 1) for c in curves]
        pairs = list(zip(curves, places, strict=True))
        updates = np.sum([curve.updates[own] for curve, own in pairs], axis=0)
        return cls(updates, np.mean([curve.loss[own] for curve, own in pairs], axis=0))


@dataclass(frozen=True)
class Schedule:
    """Without a `seed`, rows keep their order. None leaves a limit or a rate to the rule."""

    tolerance: float = 0.0
    most_steps: int | None = None
    seed: int | None = None
    rate: float | None = None

    def orders(self, weights: Host) -> Callable[[], Host]:
        """The rows that count, for each pass in turn."""
        rows, rng = np.flatnonzero(weights), np.random.default_rng(self.seed)
        return lambda: rows if self.seed is None else rng.permutation(rows)


@dataclass(frozen=True)
class Run:
    """If the rule set out to separate, no margin exceeds `widest`, and `used` marks its rows.

    It was allowed `most_steps`, and began at `rate` if it has one.
    """

    point: Point
    curve: LearningCurve
    most_steps: int
    rate: float | None
    certificate: Certificate | None = None
    widest: float = math.inf
    used: Host | None = None


class Learner:
    """One model as the compiled engine holds it. `bias` is the square of a constant feature."""

    def __init__(self, space: Space, loss: Loss, targets: Host, bias: float) -> None:
        self.space, self.loss, self.bias, self.updates = space, loss, float(bias), 0
        self.targets, self.dual = np.ascontiguousarray(targets, float), isinstance(space, Gram)
        self.state, self.coef = np.zeros(space.size + 1), np.zeros(len(targets))

    def learn(self, order: Host, rates: Host, decays: Host | float = 0.0) -> float:
        """Returns what is left of the earlier w."""
        from shrinkage._core.margin import row_loops

        code, decays = row_loops.CODES[self.loss.name], np.zeros(len(order)) + decays
        left, updates = row_loops.learn(
            self.space.table,
            self.dual,
            code,
            self.targets,
            order,
            rates,
            decays,
            self.bias,
            self.state,
            self.coef,
        )
        self.updates += updates
        return left

    def learn_at_once(self, rates: Host, decay: float) -> None:
        """Every row's update, all from the same model."""
        point = self.point
        forces = (
            rates * self.targets * self.loss.pull(self.targets * (point.scores + point.intercept))
        )
        step = self.space.scores(forces) if self.dual else self.space.lift(forces)
        self.state[:-1] = (1 - decay) * self.state[:-1] + step
        self.state[-1] += self.bias * forces.sum()
        self.coef = (1 - decay) * self.coef + forces
        self.updates += 1

    @property
    def point(self) -> Point:
        own, intercept = self.state[:-1].copy(), float(self.state[-1])
        if self.dual:
            return Point(self.coef.copy(), intercept, own)
        return Point(own, intercept, self.space.scores(own))

    def move_to(self, point: Point) -> None:
        self.state[:-1], self.state[-1] = point.scores if self.dual else point.coef, point.intercept
        if self.dual:
            self.coef[:] = point.coef


def affordable_passes(space: Space) -> int:
    """A few seconds' worth."""
    return int(np.clip(_WORK / space.matrix.size if space.matrix.size else 0, 50, 3000))


def used_rows(runs: Sequence[Run]) -> Host:
    return np.flatnonzero(np.any([run.used for run in runs if run.used is not None], axis=0))


def error_rate(problem: Problem, point: Point) -> float:
    return float(problem.weights @ (problem.margins(point) <= 0) / problem.weights.sum())


def margin(problem: Problem, point: Point) -> float:
    """The least distance of a row from the boundary, negative on the wrong side."""
    least = problem.margins(point)[problem.weights > 0].min()
    return float(least / math.sqrt(problem.squared_norm(point) or math.inf))


def perceptron(problem: Problem, schedule: Schedule, at_once: bool = False) -> Run:
    """Until a pass leaves no mistake. Failing that, the model that left the fewest.

    Each update raises u·w by at least its weight times the margin of any unit vector u, so
    ‖w‖ over the updates' weight bounds that margin.
    """
    learner = Learner(problem.space, PERCEPTRON, problem.signs, problem.intercept)
    rate, order = schedule.rate or 1.0, schedule.orders(problem.weights)
    most_passes = schedule.most_steps or affordable_passes(problem.space)
    rates, decay = rate * problem.weights, 2 * problem.alpha * rate
    radius = math.sqrt(problem.space.diagonal.max())
    best, fewest, widest = learner.point, math.inf, math.inf
    records: list[tuple[int, float]] = []
    while len(records) < most_passes and fewest > 0 and widest > _NARROWEST * radius:
        rows = order()
        if at_once:
            learner.learn_at_once(rates, decay / (1 + decay))
        else:
            learner.learn(rows, rates[rows], decay / (len(rows) + decay))
        point = learner.point
        records.append((learner.updates, error_rate(problem, point)))
        if records[-1][1] < fewest:
            best, fewest = point, records[-1][1]
        # The best hyperplane's intercept is no longer than the radius.
        offset = problem.intercept * radius * abs(learner.coef.sum())
        length = math.sqrt(problem.squared_norm(point)) + offset
        widest = min(widest, length / max(np.abs(learner.coef).sum(), TINY))
    return Run(best, LearningCurve.of(records), most_passes, rate, None, widest, learner.coef != 0)


def minover(problem: Problem, schedule: Schedule) -> Run:
    """Until the margin is within the tolerance of ‖w‖/updates, which no margin can exceed."""
    learner = Learner(problem.space, PERCEPTRON, problem.signs, problem.intercept)
    radius, sides = math.sqrt(problem.space.diagonal.max()), problem.signs > 0
    best, merit, widest, records = learner.point, (-math.inf, 0.0), math.inf, []
    scan = len(sides) if learner.dual else max(problem.space.matrix.size, len(sides))
    most_updates = schedule.most_steps or int(np.clip(_WORK / scan, 2000, 1e7))
    while True:
        steps = min(16 + learner.updates // 16, most_updates - learner.updates)
        steps = -(-steps // (1 + problem.intercept))
        learner.learn(np.full(steps, -1), np.ones(steps))
        point = learner.point
        if problem.intercept:
            middle = (point.scores[sides].min() + point.scores[~sides].max()) / 2
            point = replace(point, intercept=-middle)
        records.append((learner.updates, error_rate(problem, point)))
        if (own := (-records[-1][1], margin(problem, point))) > merit:
            best, merit = point, own
        widest = min(widest, math.sqrt(problem.squared_norm(point)) / learner.updates)
        proof = certify(widest, merit[1], 0, schedule.tolerance, learner.updates)
        hopeless = merit[1] <= 0 and widest <= _NARROWEST / 10 * radius
        if hopeless or proof.converged or learner.updates >= most_updates:
            break
    if merit[1] <= 0:
        proof = replace(proof, gap=1.0, converged=False)
    margins = problem.margins(best)
    size = margins.min() if merit[1] > 0 else np.abs(margins).mean()
    best, curve = best.scaled(1 / (size or 1.0)), LearningCurve.of(records)
    return Run(best, curve, most_updates, None, proof, widest, learner.coef != 0)
