"""Exact solutions for a hinge, from rough ones on a rounded kernel matrix.

A working set has the support vectors and the rows near the margin. Any dual point of its problem is
one of the whole problem, and any row beyond the margin adds nothing to the objective. So its exact
solution, with its certificate, is that of the whole problem once the other rows are proved to lie
beyond the margin. Those that do not lie there join the set.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._margin.problem import MarginProblem, MarginSolution, Point
from shrinkage._margin.rounded import RoundedSpace
from shrinkage._utils.resources import parallel_map

Solver = Callable[[MarginProblem, MarginSolution, float, int], MarginSolution]

# Rule of thumb: a row this far beyond the margin of a rough solution seldom supports the exact one.
_CLEARANCE = 0.05
# Rule of thumb: if the working sets' matrices add up to this share of the whole one, computing that
# once is quicker than computing them at each step.
_MAX_SHARE = 0.5


@dataclass(frozen=True)
class _WorkingSet:
    """`members` marks its rows. `spent` counts the iterations on it so far."""

    problem: MarginProblem
    solution: MarginSolution
    members: NDArray
    spent: int = 0

    @classmethod
    def around(cls, problem: MarginProblem, solution: MarginSolution) -> "_WorkingSet":
        """It has some row to train on, even if the solution is that of other rows."""
        margins = np.where(problem.weights > 0, problem.margins(solution.point), np.inf)
        near = margins <= max(1 + _CLEARANCE, margins.min())
        return cls(problem, solution, near | (solution.point.coef != 0))

    @property
    def space(self) -> RoundedSpace:
        assert isinstance(self.problem.space, RoundedSpace)
        return self.problem.space

    def solved(self, solver: Solver, tol: float, max_iter: int) -> tuple["_WorkingSet", bool]:
        """With its exact solution and any rows that this calls for, and whether that is the end."""
        problem, start, rows = self.problem, self.solution, np.flatnonzero(self.members)
        part = problem.restricted(rows)
        point = part.at(start.point.coef[rows], start.point.intercept)
        start = replace(start, point=point, duals=start.duals[rows])
        found = solver(part, start, tol, max_iter - self.spent)

        point, duals = self._extended(found.point), np.zeros(len(self.members))
        duals[rows], spent = found.duals, self.spent + found.certificate.iterations
        bound = found.certificate.lower_bound
        certificate = problem.certify(problem.objective(point), bound, tol, spent)
        solution = replace(found, point=point, duals=duals, certificate=certificate)
        members = self.members | self.around(problem, solution).members
        violated = (problem.margins(point) < 1) & members & ~self.members
        done = certificate.converged or spent >= max_iter or not violated.any()
        return _WorkingSet(problem, solution, members, spent), done

    def _extended(self, part: Point) -> Point:
        """To all the rows. Only a score that is proved to be beyond the margin stays rounded."""
        problem, space, coef = self.problem, self.space, np.zeros(len(self.members))
        coef[self.members] = part.coef
        point = problem.at(coef, part.intercept)
        beyond = (problem.margins(point) - space.error_bound(coef) >= 1) & (problem.weights > 0)
        doubtful = np.flatnonzero(~beyond & ~self.members)
        point.scores[doubtful] = space.exact_scores(coef, doubtful)
        point.scores[self.members] = part.scores
        return point


def refine(
    problems: Sequence[MarginProblem],
    rough: Sequence[MarginSolution],
    solver: Solver,
    tol: float,
    max_iter: int,
) -> list[MarginSolution]:
    """The exact solution of each problem, by a `solver` that works on exact kernel values."""
    sets = list(map(_WorkingSet.around, problems, rough))
    pending = list(range(len(sets)))
    while pending:
        share = sum(sets[k].members.mean() ** 2 for k in pending)
        for k in pending:
            if share > _MAX_SHARE or sets[k].space.holds_exact:
                sets[k].space.hold_exact()
                sets[k] = replace(sets[k], members=np.ones_like(sets[k].members))
        results = parallel_map(lambda k: sets[k].solved(solver, tol, max_iter), pending)
        for k, (each, _) in zip(pending, results, strict=True):
            sets[k] = each
        pending = [k for k, (_, done) in zip(pending, results, strict=True) if not done]
    return [each.solution for each in sets]
