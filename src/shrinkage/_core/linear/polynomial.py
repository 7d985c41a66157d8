"""Ridge on a Legendre basis, with the degree chosen by held-out loss."""

import math
from dataclasses import replace

import numpy as np

from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.legendre import LegendreBasis, term_count
from shrinkage._core.linear.ridge import RidgeFit, fit_ridge
from shrinkage._core.linear.selection import Request

_HIGHEST_DEGREE = 20
_MOST_TERMS = 1000
# Odd and even functions gain nothing from every second degree, so one setback proves little.
_PATIENCE = 4


def _fit_degree(
    rows: Rows, request: Request, degree: int, scale: bool
) -> tuple[LegendreBasis, RidgeFit]:
    count, inputs = rows.X.shape
    terms = term_count(inputs, degree)
    job = f"A polynomial of degree {degree} in {inputs} columns has {terms:,} terms, and"
    require_memory(terms * (2 * count + inputs), job, 'Use KernelRidge(kernel="polynomial").')
    basis = LegendreBasis.of(rows.X, degree)
    return basis, fit_ridge(replace(rows, X=basis.features(rows.X)), request, scale)


def fit_polynomial(
    rows: Rows, request: Request, degree: int | None, scale: bool = False
) -> tuple[LegendreBasis, RidgeFit]:
    if degree is not None:
        return _fit_degree(rows, request, degree, scale)
    exact = 1e-16 * rows.centre(rows.Y)[0].column_squares().sum() / rows.total_weight + 1e-300

    def score(fit: RidgeFit, degree: int) -> float:
        """Log held-out loss, plus a charge for each degree so that chance gains do not win."""
        if (held := fit.choice.held_out) is None:
            return 0.0
        weights = rows.all_weights[held.positions]
        loss = np.average((held.residuals**2).sum(axis=1), weights=weights)
        return math.log(loss + exact) + degree * math.log(rows.repeats) / rows.repeats

    best, best_degree = _fit_degree(rows, request, 1, scale), 1
    for trial in range(2, _HIGHEST_DEGREE + 1):
        if trial > best_degree + _PATIENCE or term_count(rows.X.shape[1], trial) > _MOST_TERMS:
            break
        candidate = _fit_degree(rows, request, trial, scale)
        if score(candidate[1], trial) < score(best[1], best_degree):
            best, best_degree = candidate, trial
    return best
