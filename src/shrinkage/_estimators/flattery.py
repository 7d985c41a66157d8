"""Signs that a held-out error is too good: a leaked target, or rows that depend on each other."""

import numpy as np

from shrinkage._core.base.arrays import Host


def copies_target(features: Host, Y: Host, classes: bool) -> bool:
    """Whether a column's features give a target away exactly: up to units, or by renaming."""
    if len(Y) < 10:
        return False
    if classes:
        keys = features @ np.arange(1.0, features.shape[1] + 1)
        levels = len(np.unique(keys))
        return levels == Y.shape[1] and len(np.unique(keys + 1j * Y.argmax(axis=1))) == levels
    x, targets = features[:, 0] - features[:, 0].mean(), Y - Y.mean(axis=0)
    return bool(((x @ targets) ** 2 > (1 - 1e-6) * (x @ x) * (targets**2).sum(axis=0)).any())


def serial_correlation(positions: Host, values: Host) -> float:
    """The correlation of the values at ascending `positions` with the next, if beyond chance."""
    pairs, centred = np.flatnonzero(np.diff(positions) == 1), values - values.mean(axis=0)
    if not (total := np.sum(centred**2)) or not len(pairs):
        return 0.0
    products = np.sum(centred[pairs] * centred[pairs + 1])
    correlation = float(products / total) * len(values) / (len(pairs) + 1)
    return correlation if abs(correlation) > max(0.15, 3.5 / np.sqrt(len(pairs))) else 0.0


def is_sorted(Y: Host) -> bool:
    """Whether the rows are in the order of their target, or each class is in one run."""
    steps = np.diff(Y, axis=0)
    one_way = ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any()
    return bool(one_way and np.count_nonzero(steps.any(axis=1)) < len(Y) - 1)


def _drifts(columns: Host) -> bool:
    """Whether any column wanders in small steps, rather than being shuffled or sorted."""
    steps = np.diff(columns, axis=0)
    small = np.mean(steps**2, axis=0) < 0.5 * columns.var(axis=0)
    both_ways = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0)) > 0.1
    return len(columns) >= 30 and bool((small & both_ways).any())


def order_notes(judged: Host, residuals: Host, X: Host, Y: Host) -> list[str]:
    """For rows that depend on their neighbours, with no column to say where a new row belongs."""
    remedy = (
        "No column says when or in which group a row was taken, so the expected error holds only "
        "for rows from among these. For later rows or new groups, add that column."
    )
    centred, targets = residuals - residuals.mean(axis=0), Y[judged] - Y[judged].mean(axis=0)
    # Residuals rise with the target, which proves nothing in a table that is merely sorted by it.
    centred -= targets @ np.linalg.lstsq(targets, centred)[0]
    matters = np.sum(centred**2) > 1e-12 * np.sum(targets**2)
    if matters and (correlation := serial_correlation(judged, centred)):
        return [f"Neighbouring rows have like errors (autocorrelation {correlation:.2f}). {remedy}"]
    # Copying its neighbours can leave a row's error uncorrelated.
    drifting = _drifts(Y) and _drifts(X)
    return [f"The target and some inputs drift slowly from row to row. {remedy}"] * drifting
