"""Least squares with a penalty that removes whole directions or groups: path, search and proof."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.arrays import EPS, Array, Host, namespace, row_squares, take, to_host
from shrinkage._core.certificate import Certificate, certify
from shrinkage._core.factorisation import Factorisation, factorise
from shrinkage._core.folds import Fold, HeldOut, held_out_positions
from shrinkage._core.reduced import Problem, Solution, along_axes, inner
from shrinkage._core.resources import require_memory
from shrinkage._core.rows import Rows, centre_on
from shrinkage._core.search import Follower, Settings, SizedPath, search_path, strengths

Penalty = Callable[[Factorisation], Problem]

_RISES = 4


@dataclass(frozen=True)
class PenalisedFit:
    """coef (d × t) = diag(multipliers) solution.weights. dual: V (n × t), for unweighted rows."""

    coef: Array
    intercept: Array
    multipliers: Array
    alpha: float
    solution: Solution
    dual: Array
    certificate: Certificate
    path: SizedPath | None


class _Trials:
    """The fits that hold out each fold. They advance together, so that a search can stop early."""

    def __init__(
        self,
        rows: Rows,
        folds: Sequence[Fold],
        multipliers: Array,
        penalty: Penalty,
        settings: Settings,
    ) -> None:
        count, width = rows.X.shape
        job = f"Fitting {len(folds):,} folds side by side"
        require_memory(3 * len(folds) * min(count, width) * width, job, "Use fewer folds.")
        self.fits = []
        for fold in folds:
            part = factorise(rows[fold.training_rows(count)], multipliers=multipliers)
            part, test = part.without_rows(), rows[fold.test]
            points = centre_on(test.X, part.totals.x_mean, None).scaled(part.multipliers)
            targets = test.Y - part.totals.y_mean
            self.fits.append((Follower(penalty(part), settings), points, targets))

    def residuals(self, alpha: float) -> Array:
        parts = [Y - Z.times(fit.at(alpha, search=True).weights) for fit, Z, Y in self.fits]
        return namespace(parts[0]).concat(parts)


def fit_penalised(
    rows: Rows, penalty: Penalty, settings: Settings, folds: Sequence[Fold], scale: bool = False
) -> PenalisedFit:
    whole = factorise(rows, scale)
    follower, alpha, path = Follower(penalty(whole), settings), settings.alpha, None
    if alpha is None and not folds:  # A single row: nothing can be held out.
        alpha = follower.top if settings.alphas is None else float(settings.alphas.max())
    elif alpha is None:
        alpha, path = _search(rows, folds, whole, follower, penalty)
        follower = Follower(penalty(whole), settings)
    solution = follower.at(alpha)
    coef, totals = whole.multipliers[:, None] * solution.weights, whole.totals
    dual, certificate = _prove(rows, whole, follower, alpha, solution)
    intercept = totals.y_mean - totals.x_mean @ coef
    return PenalisedFit(
        coef, intercept, whole.multipliers, alpha, solution, dual, certificate, path
    )


def held_out(rows: Rows, penalty: Penalty, fit: PenalisedFit, folds: Sequence[Fold]) -> HeldOut:
    """The residuals of each fold under the fit's strength and scaling."""
    trials = _Trials(rows, folds, fit.multipliers, penalty, Settings())
    return HeldOut(held_out_positions(folds), trials.residuals(fit.alpha))


def _search(
    rows: Rows, folds: Sequence[Fold], whole: Factorisation, follower: Follower, penalty: Penalty
) -> tuple[float, SizedPath]:
    spectrum, totals = whole.spectrum, whole.totals
    trials = _Trials(rows, folds, whole.multipliers, penalty, follower.settings)
    weights = to_host(take(rows.all_weights, held_out_positions(folds)))

    def losses(alpha: float) -> Host:
        return to_host(row_squares(trials.residuals(alpha))) / spectrum.targets

    def enough(loss: list[float], solution: Solution) -> bool:
        # What a weaker penalty could still fit, in units of one row's held-out error.
        one_row = min(loss) * spectrum.targets * totals.weight / totals.repeats
        left = inner(solution.dual, solution.dual)
        rising = len(loss) > _RISES and np.all(np.diff(loss[-_RISES - 1 :]) > 0)
        return left <= one_row * (spectrum.rank / 2 if rising else 1e-2)

    return search_path(follower, strengths(follower.top), losses, weights, enough)


def _prove(
    rows: Rows, whole: Factorisation, follower: Follower, alpha: float, solution: Solution
) -> tuple[Array, Certificate]:
    """The objective and a feasible dual point, both evaluated on the rows themselves."""
    totals = whole.totals
    Z = centre_on(rows.X, totals.x_mean, rows.weights).scaled(whole.multipliers)
    Y = centre_on(rows.Y, totals.y_mean, rows.weights).dense()
    dual = Y - Z.times(solution.weights)
    objective = inner(dual, dual) / 2 + alpha * solution.norm
    # V is the residual outside the span of U, and the solver's dual point within it.
    singular = namespace(Y).sqrt(whole.spectrum.values)[:, None]
    for _ in range(2):  # The second pass removes the rounding of the first.
        excess = along_axes(whole, Z.transposed_times(dual)) / singular - solution.dual
        dual -= Z.times(whole.directions.combine(excess / singular))
    roots = rows.root_weights[:, None]
    if rows.intercept:
        dual -= roots * (roots.T @ dual) / totals.weight
    rounding = 8 * EPS * (whole.spectrum.extent[1] * inner(dual, dual)) ** 0.5
    reach = follower.problem.dual_norm(Z.transposed_times(dual))
    if alpha > 0 and reach > alpha + rounding:
        dual *= alpha / reach
    bound, baseline = inner(dual, Y - dual / 2), inner(Y, Y) / 2
    if bound < 0:
        dual *= 0.0
    certificate = certify(objective, bound, baseline, follower.settings.tol, solution.iterations)
    return roots * dual, under_cap(certificate, solution.size) if solution.capped else certificate


def under_cap(certificate: Certificate, rank: int) -> Certificate:
    problem = f"rank capped at {rank}, which is not convex: the bound is that for any rank"
    return replace(certificate, problem=problem)
