"""Signs that a held-out error is too good: a leaked target, or rows that depend on each other."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from shrinkage._core.base.arrays import Host
from shrinkage._estimators.screening import suggests_groups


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


def serial_correlation(positions: Host, residuals: Host, Y: Host) -> float:
    """The correlation of each row's residuals with the next row's, if beyond chance; else 0.

    The residuals and targets are those of the rows at the ascending `positions`.
    """
    pairs = np.flatnonzero(np.diff(positions) == 1)
    centred, targets = residuals - residuals.mean(axis=0), Y - Y.mean(axis=0)
    # Residuals rise with the target, which proves nothing in a table that is merely sorted by it.
    centred -= targets @ np.linalg.lstsq(targets, centred)[0]
    total = np.sum(centred**2)
    if total <= 1e-12 * np.sum(targets**2) or not len(pairs):
        return 0.0
    correlation = (
        float(np.sum(centred[pairs] * centred[pairs + 1]) / total) * len(Y) / (len(pairs) + 1)
    )
    return correlation if abs(correlation) > max(0.15, 3.5 / np.sqrt(len(pairs))) else 0.0


def _drifts(columns: Host) -> bool:
    """Whether any column wanders in small steps, rather than being shuffled or sorted."""
    steps = np.diff(columns, axis=0)
    small = np.mean(steps**2, axis=0) < 0.5 * columns.var(axis=0)
    both_ways = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0)) > 0.1
    return len(columns) >= 30 and bool((small & both_ways).any())


def dependence_notes(
    columns: Mapping[str, pd.Series], judged: Host, residuals: Host, X: Host, Y: Host
) -> list[str]:
    """Reasons to think that leaving out one row at a time flatters the model."""
    notes = [
        f"Column {name!r} looks like an identifier shared by several rows. If new rows will come "
        "with new values of it, name it with --group (groups= in Python) for an honest error."
        for name, values in columns.items()
        if suggests_groups(name, values)
    ]
    remedy = (
        "If the rows are ordered in time or come in groups, the expected error is too low: name "
        "the column with --time or --group (time= or groups= in Python)."
    )
    if correlation := serial_correlation(judged, residuals, Y[judged]):
        sign = f"Errors of neighbouring rows are correlated (autocorrelation {correlation:.2f})."
        notes.append(f"{sign} {remedy}")
    elif _drifts(Y) and _drifts(X):  # Copying its neighbours can leave a row's error uncorrelated.
        notes.append(f"The target and some inputs drift slowly from row to row. {remedy}")
    return notes
