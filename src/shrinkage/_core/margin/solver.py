"""Each class against the rest, by whichever method is quicker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.margin.ascent import ascend, suits_ascent
from shrinkage._core.margin.losses import SQUARE, Loss
from shrinkage._core.margin.newton import newton
from shrinkage._core.margin.problem import Point, Problem, Solution
from shrinkage._core.margin.spaces import Space

Result = TypeVar("Result")

# Held-out scores need less than the model itself.
TRIAL_TOLERANCE = 3e-3
MOST_STEPS = 1000
# Smaller problems, side by side, would only queue for the interpreter.
_FEWEST_PARALLEL_CELLS = 500_000


@dataclass(frozen=True)
class Contest:
    """A problem for each column of `signs` (n × c), all in one space."""

    space: Space
    loss: Loss
    signs: Host
    weights: Host
    intercept: bool
    offsets: Host | None = None

    @classmethod
    def of(cls, space: Space, loss: Loss, rows: Rows) -> "Contest":
        return cls(space, loss, rows.Y, rows.all_weights, rows.intercept)

    @property
    def columns(self) -> int:
        return int(self.signs.shape[1])

    def trained_on(self, fold: Fold) -> "Contest":
        counts = np.bincount(fold.training_rows(len(self.signs)), minlength=len(self.signs))
        return replace(self, weights=self.weights * counts)

    def problem(self, column: int, alpha: float) -> Problem:
        offset = 0.0 if self.offsets is None else self.offsets[:, column].copy()
        signs = self.signs[:, column].copy()
        return Problem(self.space, self.loss, signs, self.weights, alpha, self.intercept, offset)

    def strengths(self, alpha: Host) -> Host:
        """0 stands for the weakest strength that rounding allows."""
        return alpha if alpha.all() else np.where(alpha, alpha, self.space.weakest(self.weights))

    def each(self, function: Callable[[int], Result], count: int) -> list[Result]:
        large = len(self.signs) * self.space.size >= _FEWEST_PARALLEL_CELLS
        return parallel_map(function, range(count), together=large)


def solve_all(
    contests: Sequence[Contest],
    alpha: Host,
    starts: Sequence[Sequence[Solution]] | None = None,
    tolerance: float = TRIAL_TOLERANCE,
    most_steps: int = MOST_STEPS,
) -> list[list[Solution]]:
    """For each contest and column, at that column's strength."""
    columns = contests[0].columns

    def job(number: int) -> Solution:
        k, column = divmod(number, columns)
        start = None if starts is None else starts[k][column]
        return solve(contests[k].problem(column, alpha[column]), start, tolerance, most_steps)

    solutions = contests[0].each(job, len(contests) * columns)
    return [solutions[k : k + columns] for k in range(0, len(solutions), columns)]


# A trial step may overflow. It is then never the best, and the certificate says so.
@np.errstate(over="ignore", invalid="ignore")
def solve(problem: Problem, start: Solution | None, tolerance: float, most_steps: int) -> Solution:
    seen = problem.signs[problem.weights > 0]
    if problem.intercept and seen.min() == seen.max() and problem.loss is not SQUARE:
        # A fold with one class has no finite optimum under most losses. These odds are Laplace's.
        level = seen[0] * max(np.log1p(problem.weights.sum()), 1)
        point = replace(problem.origin(), intercept=level)
        proof = problem.certify(problem.objective(point), 0, tolerance, 0)
        return Solution(point, np.zeros(len(problem.signs)), problem.alpha, proof)
    stiff = start is not None and start.stiff and problem.alpha <= start.alpha
    rounds = 0
    if suits_ascent(problem) and not stiff:
        found = ascend(problem, start, tolerance, most_steps)
        rounds, stiff = found.certificate.iterations, found.stiff
        if not stiff or rounds == most_steps:
            return found
        # A fair dual point can stand for a wild model.
        start = min(found, start or found, key=lambda each: problem.objective(each.point))
    found = newton(problem, start, tolerance, most_steps - rounds)
    proof = replace(found.certificate, iterations=rounds + found.certificate.iterations)
    return replace(found, certificate=proof, stiff=stiff)


def decisions(points: Sequence[Point]) -> Host:
    """w·Φ + b for each row and column."""
    return np.column_stack([point.scores + point.intercept for point in points])


def stacked(points: Sequence[Point]) -> tuple[Host, Host]:
    """The coefficients (size × c) and the intercepts."""
    return np.column_stack([p.coef for p in points]), np.array([p.intercept for p in points])
