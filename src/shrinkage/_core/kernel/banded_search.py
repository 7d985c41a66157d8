"""Choosing a kernel's strength by exact leave-one-out, without diagonalising the kernel."""

import math
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import EPS, Array, Host, column_squares, namespace, spans, to_host
from shrinkage._core.data.folds import HeldOut
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.banded import Band
from shrinkage._core.linear.selection import Choice, Path, Request, best_positions

_PER_DECADE = 5
# Strengths this many decades above the trace leave only the intercept.
_DECADES_ABOVE = 4
_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class Trial:
    """At one strength, in weighted coordinates: G̃Y and the diagonal of G̃."""

    dual: Array
    diagonal: Array

    def squares(self) -> Host:
        return to_host(column_squares(self.dual / self.diagonal[:, None]))


def _trials(band: Band, rows: Rows, Y: Array, alphas: Host) -> dict[float, Trial]:
    xp, roots, trials = namespace(Y), rows.root_weights, {}
    right = xp.concat([Y, roots[:, None]], axis=1)
    for batch in spans(len(alphas), _MOST_AT_ONCE):
        products, diagonals = band.solve(alphas[batch], right)
        for k, alpha in enumerate(alphas[batch]):
            dual, pull, diagonal = products[k, :, :-1], products[k, :, -1], diagonals[k, :]
            if rows.intercept:
                share = pull / (pull @ roots)
                dual, diagonal = dual - share[:, None] * (roots @ dual), diagonal - share * pull
            trials[float(alpha)] = Trial(dual, diagonal)
    return trials


def _losses(trials: dict[float, Trial], alphas: Host) -> Host:
    return np.stack([trials[alpha].squares() for alpha in alphas])


def _squared_norms(trials: dict[float, Trial], alphas: Host, Y: Array, trace: float) -> Host:
    """AᵀKA = Aᵀ(Y − αA), less its rounding, which grows without bound if K is singular.

    The norm never falls as α does, so a stronger fit's norm stands in where rounding swamps it.
    """
    norms, greatest = {}, np.zeros(Y.shape[1])
    for alpha in sorted(trials, reverse=True):
        dual = trials[alpha].dual
        products = dual * (Y - (alpha + EPS * trace) * dual)
        norms[alpha] = greatest = np.maximum(greatest, to_host(namespace(Y).sum(products, axis=0)))
    return np.stack([norms[alpha] for alpha in alphas])


def _own_grid(
    band: Band, rows: Rows, Y: Array, weakest: float, trace: float, per_target: bool
) -> dict[float, Trial]:
    """Every decade, then `_PER_DECADE` steps to each decade beside the best."""
    lowest = math.floor(_PER_DECADE * math.log10(weakest / trace)) + 1
    grid = trace * 10 ** (np.arange(lowest, _PER_DECADE * _DECADES_ABOVE + 1) / _PER_DECADE)
    trials = _trials(band, rows, Y, grid[::_PER_DECADE])
    best = _PER_DECADE * best_positions(_losses(trials, grid[::_PER_DECADE]), per_target)
    distance = np.abs(np.arange(len(grid))[:, None] - best).min(axis=1)
    return trials | _trials(band, rows, Y, grid[(distance > 0) & (distance < _PER_DECADE)])


def search_band(
    matrix: Array, rows: Rows, Y: Array, request: Request, weakest: float, trace: float
) -> tuple[Choice, Array, Host]:
    """The choice, its dual coefficients and its residual degrees of freedom.

    `matrix` is √w K √w, and is overwritten. Y is weighted and centred.
    """
    xp, per_target = namespace(Y), request.per_target
    band = Band.of(matrix)
    if request.alphas is None:
        trials = _own_grid(band, rows, Y, weakest, trace, per_target)
        alphas = np.array(sorted(trials))
    else:
        alphas = request.alphas
        trials = _trials(band, rows, Y, alphas)

    loss = _losses(trials, alphas) / rows.total_weight
    spare = alphas * [float(xp.sum(trials[alpha].diagonal)) for alpha in alphas]
    norms = _squared_norms(trials, alphas, Y, trace)
    freedom = np.maximum(len(rows) - rows.intercept - spare, 0)
    path = Path.of(alphas, loss, freedom, norms, per_target)

    best = best_positions(loss, per_target)
    chosen = [trials[alpha] for alpha in alphas[best]]
    dual = xp.stack([trial.dual[:, t] for t, trial in enumerate(chosen)], axis=1)
    loo = dual / xp.stack([trial.diagonal * rows.root_weights for trial in chosen], axis=1)
    return Choice(alphas[best], path, loo, HeldOut(np.arange(len(rows)), loo)), dual, spare[best]
