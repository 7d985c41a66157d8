"""What chance explains: differences between groups, a model's skill, and a column's effect."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri, fdtrc, ndtri, stdtr, stdtrit

from shrinkage._core.base.arrays import TINY, Host, reciprocal

# The gain in log-likelihood that chance gives one column on held-out rows in under 1 table in 100,
# and what it gains for each column by tuning on those rows. Both are from simulations on noise.
_LEAST_GAIN, _TUNED_GAIN = 3.5, 3.0
# The chance that any of a table's useless columns is taken to matter.
_FALSE_ALARM = 0.02
# A kernel machine fits up to this share of the noise's variance on a useless column.
_FITTED_NOISE = 0.02


def _sums(values: Host, labels: Host) -> Host:
    return np.column_stack([np.bincount(labels, column) for column in values.T])


def intraclass_correlation(values: Host, labels: Host) -> tuple[float, float]:
    """The share of the variance of the values (n × t) that lies between groups, and its p-value."""
    sizes, centred = np.bincount(labels), values - values.mean(axis=0)
    count, groups = len(labels), np.count_nonzero(sizes)
    if not 1 < groups < count:
        return 0.0, 1.0
    explained = np.sum(_sums(centred, labels) ** 2 / np.maximum(sizes, 1)[:, None])
    between = explained / (groups - 1)
    within = max(np.sum(centred**2) - explained, 1e-12 * explained, 1e-300) / (count - groups)
    size = (count - sizes @ sizes / count) / (groups - 1)
    share = max(between - within, 0) / (between + (size - 1) * within)
    return float(share), float(fdtrc(groups - 1, count - groups, between / within))


def few_draws_factor(count: int) -> float:
    """How much wider than Gaussian a 90% interval is made when so few draws show the spread.

    Student's t covers on average, and one standard error of the deviation makes it cover as a rule.
    """
    return float(stdtrit(max(count - 1, 1), 0.95) / ndtri(0.95) * (1 + (2 * count) ** -0.5))


def shared_errors(residuals: Host, folds: Host) -> Host:
    """For each target, the share of the mean squared error that a fold's rows have in common."""
    sizes, squares = np.bincount(folds), np.sum(residuals**2, axis=0)
    products = np.sum(_sums(residuals, folds) ** 2, axis=0) - squares
    common = products / max(sizes @ (sizes - 1), 1)
    return np.clip(common * len(folds) / np.maximum(squares, TINY), 0, 1)


def least_gain(columns: int, rows: int, tuned: bool) -> float:
    """What a model must gain over a constant. It may be `tuned` on the rows that judge it."""
    return float(_LEAST_GAIN + np.log(columns) + tuned * _TUNED_GAIN * min(columns, rows - 1))


def linear_fit_is_real(X: Host, Y: Host) -> bool:
    """By the F-test, which is exact however few the rows."""
    X, Y = X - X.mean(axis=0), Y - Y.mean(axis=0)
    coef, _, rank, _ = np.linalg.lstsq(X, Y)
    if not 0 < rank < len(X) - 1:
        return False
    freedom, left = len(X) - 1 - rank, np.sum((Y - X @ coef) ** 2)
    ratio = np.sum((X @ coef) ** 2) / rank / (left / freedom + 1e-100)
    return bool(fdtrc(rank, freedom, ratio) < _FALSE_ALARM / 2)


def beyond_chance(
    gains: Host, savings: Host, count: float, folds: Host | None, least: float
) -> bool:
    """Whether a model beats a constant on any target, by the `least` gain that counts.

    `gains` are in log-likelihood per row, over `count` rows. `savings` (m × t) are each row's
    loss under the constant less that under the model.
    """
    best, least = gains.argmax(), least + np.log(len(gains))
    if count * gains[best] <= least:
        return False
    if folds is None or np.ptp(folds) == 0:
        return True
    own, sizes = savings[:, [best]], np.bincount(folds)
    design_effect = 1 + (sizes @ sizes / len(folds) - 1) * intraclass_correlation(own, folds)[0]
    means = _sums(own, folds)[sizes > 0, 0] / sizes[sizes > 0]
    score = means.mean() * len(means) ** 0.5 / max(means.std(ddof=1), TINY)
    steady = stdtr(len(means) - 1, -score) < _FALSE_ALARM or (len(means) >= 5 and means.min() > 0)
    return bool(steady or count / design_effect * gains[best] > least)


def real_effects(variances: Host, noise: float, X: Host, Y: Host, groups: Sequence[Host]) -> Host:
    """Marks the groups of features that matter, from the `variances` of their fitted effects.

    Related columns share an effect, so one also counts if it follows a target by itself.
    """
    count, widths = len(X), np.array([len(group) for group in groups])
    chance = chdtri(widths + 2, _FALSE_ALARM / len(groups)) / count
    targets = Y - Y.mean(axis=0)
    spreads = np.outer(np.einsum("ij,ij->j", X, X) / count - X.mean(axis=0) ** 2, Y.var(axis=0))
    scores = (X.T @ targets) ** 2 / count * reciprocal(spreads, spreads > 0)
    alone = scores.max(axis=1) > chdtri(1, _FALSE_ALARM / scores.size)
    follows = np.array([alone[group].any() for group in groups])
    return follows | (variances > noise * np.maximum(chance, _FITTED_NOISE))
