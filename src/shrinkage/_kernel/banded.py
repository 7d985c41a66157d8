"""Leave-one-out at many alphas, from one reduction of K to block-tridiagonal form (`band`)."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import HeldOut
from shrinkage._kernel.band import Band, trace_of
from shrinkage._linear.selection import (
    ALPHAS_PER_DECADE,
    AlphaChoice,
    AlphaSearch,
    best_of,
    best_positions,
)
from shrinkage._utils.arrays import (
    EPS,
    Array,
    column_squares,
    from_numpy,
    namespace,
    spans,
    to_numpy,
)
from shrinkage._utils.linalg import NotPositiveDefiniteError

# Rule of thumb that keeps temporaries small beside K: the alphas that are solved at once.
_MOST_AT_ONCE = 32
# An alpha this many decades above the trace leaves under 1e-4 degrees of freedom.
_DECADES_ABOVE = 4
# Rule of thumb: from this many rows, half the time is worth more than a residual's seventh digit.
_FLOAT32_ROWS = 2000
# Alphas stay this many times above a band's rounding, where in trials the loss kept four digits.
_ABOVE_ROUNDING = 1e3
# Refinement ends after a step this small beside the solution, which leaves an error of its square.
_REFINED, _MOST_REFINEMENTS = 1e-5, 4
# Rule of thumb: a loss that falls by a smaller share over a decade of alphas has levelled off.
_LEVEL = 1e-2


class _RoundedTooFarError(ArithmeticError):
    """The best alpha may be too small for float32."""


def search_band(
    strips: Callable[[], list[Array]],
    multiply: Callable[[Array], Array],
    rows: Dataset,
    search: AlphaSearch,
    least_share: float,
) -> tuple[AlphaChoice, Array, NDArray]:
    """The choice, its dual coefficients and its residual degrees of freedom.

    `strips` makes those of √w K √w, and `multiply` is the product with that matrix. Alphas stay
    above the `least_share` of its trace.
    """
    if len(rows) >= _FLOAT32_ROWS:
        with suppress(_RoundedTooFarError, NotPositiveDefiniteError):
            return _search(strips(), multiply, rows, search, least_share, rounds=True)
    return _search(strips(), multiply, rows, search, least_share, rounds=False)


def _search(
    strips: list[Array],
    multiply: Callable[[Array], Array],
    rows: Dataset,
    search: AlphaSearch,
    least_share: float,
    rounds: bool,
) -> tuple[AlphaChoice, Array, NDArray]:
    xp, Y, per_target = namespace(rows.Y), rows.centred_targets(), search.per_target
    trace = trace_of(strips)
    least, alphas = least_share * trace, search.alphas
    if least <= 0 or (alphas is not None and alphas.min() <= least):
        raise NotPositiveDefiniteError
    tolerance = math.inf if alphas is None else alphas.min() / _ABOVE_ROUNDING
    band = Band.of(strips, tolerance if rounds else 0.0)
    floor = max(least, _ABOVE_ROUNDING * band.rounding)
    if alphas is None:
        trials = _coarse_to_fine(band, rows, Y, floor, trace, per_target)
        alphas = np.array(sorted(trials))
    else:
        trials = _trials(band, rows, Y, alphas)

    loss = _losses(trials, alphas) / rows.total_weight
    residual_dof = alphas * [float(xp.sum(trials[alpha].diagonal)) for alpha in alphas]
    dof = np.maximum(len(rows) - rows.intercept - residual_dof, 0)
    norms = _squared_norms(trials, alphas, Y, EPS * trace + band.rounding)
    best, choice = best_of(alphas, loss, (dof, norms), per_target)
    if search.alphas is None and floor > least:
        own = loss if per_target else loss.mean(axis=1)
        if np.any(own[0] < (1 - _LEVEL) * own[np.searchsorted(alphas, 9 * alphas[0])]):
            raise _RoundedTooFarError
    chosen = [trials[alpha] for alpha in choice.alpha]
    dual = xp.stack([trial.dual[:, t] for t, trial in enumerate(chosen)], axis=1)
    if band.rounding:
        dual = _refined(band, multiply, rows, choice.alpha, dual)
    loo = dual / xp.stack([trial.diagonal * rows.root_weights for trial in chosen], axis=1)
    choice = AlphaChoice(choice.alpha, choice.path, loo, HeldOut(np.arange(len(rows)), loo))
    return choice, dual, residual_dof[best]


@dataclass(frozen=True)
class _Trial:
    """At one alpha, in weighted coordinates: G̃Y and the diagonal of G̃."""

    dual: Array
    diagonal: Array


def _trials(band: Band, rows: Dataset, Y: Array, alphas: NDArray) -> dict[float, _Trial]:
    right, trials = namespace(Y).concat([Y, rows.root_weights[:, None]], axis=1), {}
    for batch in spans(len(alphas), _MOST_AT_ONCE):
        products, diagonals = band.solve(alphas[batch], right)
        for k, alpha in enumerate(alphas[batch]):
            dual, correction = _with_intercept(products[k, ...], rows)
            trials[float(alpha)] = _Trial(dual, diagonals[k, :] - correction)
    return trials


def _with_intercept(products: Array, rows: Dataset) -> tuple[Array, Array]:
    """G̃Y and the diagonal of G − G̃, from G[Y √w]."""
    dual, constant, roots = products[:, :-1], products[:, -1], rows.root_weights
    share = constant * (float(rows.intercept) / (constant @ roots))
    return dual - share[:, None] * (roots @ dual), share * constant


def _refined(
    band: Band, multiply: Callable[[Array], Array], rows: Dataset, alpha: NDArray, dual: Array
) -> Array:
    """Iterative refinement of each target's solution, with residuals from K itself."""
    xp, (distinct, which) = namespace(dual), np.unique(alpha, return_inverse=True)
    Y, roots = rows.centred_targets(), rows.root_weights[:, None]
    for _ in range(_MOST_REFINEMENTS):
        residual = Y - multiply(dual) - from_numpy(alpha, dual) * dual
        residual -= roots * (roots.T @ residual * (rows.intercept / rows.total_weight))
        products = band.times_inverse(distinct, xp.concat([residual, roots], axis=1))
        steps = [_with_intercept(products[int(k), ...], rows)[0][:, t] for t, k in enumerate(which)]
        dual = dual + (step := xp.stack(steps, axis=1))
        if xp.all(column_squares(step) <= _REFINED**2 * column_squares(dual)):
            return dual
    raise _RoundedTooFarError


def _losses(trials: dict[float, _Trial], alphas: NDArray) -> NDArray:
    """The sums of squared leave-one-out residuals, k × t."""
    residuals = (trials[alpha].dual / trials[alpha].diagonal[:, None] for alpha in alphas)
    return np.stack([to_numpy(column_squares(each)) for each in residuals])


def _squared_norms(
    trials: dict[float, _Trial], alphas: NDArray, Y: Array, rounding: float
) -> NDArray:
    """AᵀKA = Aᵀ(Y − αA), less its rounding, which grows without bound if K is singular.

    The norm never falls as α does, so that at a larger α stands in where rounding swamps it.
    """
    norms, greatest = {}, np.zeros(Y.shape[1])
    for alpha in sorted(trials, reverse=True):
        dual = trials[alpha].dual
        products = dual * (Y - (alpha + rounding) * dual)
        norms[alpha] = greatest = np.maximum(greatest, to_numpy(namespace(Y).sum(products, axis=0)))
    return np.stack([norms[alpha] for alpha in alphas])


def _coarse_to_fine(
    band: Band, rows: Dataset, Y: Array, least: float, trace: float, per_target: bool
) -> dict[float, _Trial]:
    """One alpha to a decade, then the full grid within a decade of the best."""
    steps = ALPHAS_PER_DECADE
    lowest = math.floor(steps * math.log10(least / trace)) + 1
    grid = trace * 10 ** (np.arange(lowest, steps * _DECADES_ABOVE + 1) / steps)
    trials = _trials(band, rows, Y, grid[::steps])
    best = steps * best_positions(_losses(trials, grid[::steps]), per_target)
    distance = np.abs(np.arange(len(grid))[:, None] - best).min(axis=1)
    return trials | _trials(band, rows, Y, grid[(distance > 0) & (distance < steps)])
