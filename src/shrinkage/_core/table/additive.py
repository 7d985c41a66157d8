"""A quick additive model, whose residuals show what kind of rows a table has."""

import numpy as np

from shrinkage._core.base.arrays import Host, evenly, spans
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Request

# These keep a fit to a small fraction of a second.
MOST_ROWS, _MOST_TERMS = 5000, 200
_MOST_SEGMENTS, _ROWS_PER_TERM = 8, 6
# A slip is this many times the root mean square of the other errors, and twice the largest.
_SLIP_ERRORS = 8
_FEWEST_ROWS, _MOST_SLIPS = 30, 0.01


def ramps(values: Host, knots: Host) -> Host:
    """A column for each segment between the knots, which rises across it from 0 to 1."""
    return np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1)


def knots_for(X: Host) -> list[Host]:
    """Quantiles of each column."""
    affordable = min(_MOST_TERMS, len(X) // _ROWS_PER_TERM) // max(X.shape[1], 1)
    shares = np.linspace(0, 1, np.clip(affordable, 1, _MOST_SEGMENTS) + 1)
    return [np.unique(np.quantile(column, shares)) for column in X.T]


def basis(X: Host, knots: list[Host]) -> Host:
    """Piecewise linear in each column. The column of zeros is there for an X with none."""
    terms = [ramps(column, own) for column, own in zip(X.T, knots, strict=True)]
    return np.hstack([np.zeros((len(X), 1)), *terms])


def additive_residuals(X: Host, Y: Host) -> Host:
    """Each row's error under a model that did not learn from it."""
    some = np.sort(np.random.default_rng(0).permutation(len(X))[:MOST_ROWS])
    knots = knots_for(X[some])
    fit = fit_ridge(Rows(basis(X[some], knots), Y[some]), Request())
    predictions = [basis(X[block], knots) @ fit.coef for block in spans(len(X), MOST_ROWS)]
    residuals = Y - np.vstack(predictions) - fit.intercept
    residuals[some] = fit.choice.loo_residuals
    return residuals


def slipped_targets(X: Host, Y: Host) -> Host:
    """Targets that are far from their prediction, and fit it once the decimal point is moved."""
    slipped = np.zeros(Y.shape, bool)
    if len(Y) < _FEWEST_ROWS:
        return slipped
    residuals = additive_residuals(X[:, evenly(X.shape[1], _MOST_TERMS)], Y)
    most = max(int(_MOST_SLIPS * len(Y)), 2)
    for j, (y, errors) in enumerate(zip(Y.T, residuals.T, strict=True)):
        order = np.argsort(-np.abs(errors))
        sizes = np.abs(errors[order])
        if not len(gaps := np.flatnonzero(sizes[:most] > 2 * sizes[1 : most + 1])):
            continue
        far, rest = np.split(order, [gaps[-1] + 1])
        usual = np.sqrt(np.mean(errors[rest] ** 2))
        # A heavy tail, or a target that the columns say little of, has far values by nature.
        if np.abs(errors[rest]).max() > 6 * usual or usual > 0.7 * y[rest].std():
            continue
        moved = y[far, None] * [0.001, 0.01, 0.1, 10, 100, 1000]
        fits = np.abs(moved - (y - errors)[far, None]).min(axis=1) < 4 * usual
        beyond = (y[far] > y[rest].max()) | (y[far] < y[rest].min())
        slipped[far, j] = fits & beyond & (y[far] != 0) & (sizes[: len(far)] > _SLIP_ERRORS * usual)
    return slipped
