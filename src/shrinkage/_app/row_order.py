"""Whether a table's rows are a log, or independent samples that happen to be sorted.

Sorting makes neighbours alike too. But what is left of a sample, once its neighbours are
subtracted, is still a sample, whose columns go together. A log leaves each sensor's own noise.
"""

import numpy as np
import pandas as pd

from shrinkage._cells.numbers import CLOCK_UNIT
from shrinkage._core.base.arrays import Host, evenly
from shrinkage._estimators import screening
from shrinkage._io.table_reader import Table

_FEWEST_ROWS, _MOST_COMPARED = 16, 100
# The steps of white noise have an autocorrelation of −1/2 at lag 1, and 0 at lag 2.
_WHITE = -0.33, 0.15
# Correlations of columns that go together, and of one that is another in other units.
_TOGETHER, _SAME = 0.15, 0.995
# A table that is sorted by class is a log only with this autocorrelation inside its classes.
_WITHIN_CLASSES, _SHORTEST_RUN = 0.25, 5
# The mean absolute step over the root mean square: 0.8 for Gaussian noise, 0.7 for Laplacian.
_SPIKY = 0.55


def runs_down(table: Table, inputs: pd.DataFrame, wide: bool) -> bool:
    """Whether each row of the `inputs` follows on from those before."""
    count, width = inputs.shape
    runs = None if (timed := _has_clock(table)) else _sorted_classes(table)
    if (width <= 1 and runs is None) or not width or count < (4 * width if wide else _FEWEST_ROWS):
        return width <= 1 and not wide
    if runs is not None:
        inputs = inputs - inputs.groupby(runs).transform("mean")
    Z = ((inputs - inputs.mean()) / inputs.std()).fillna(0).to_numpy()
    if runs is not None and _autocorrelation(Z, 1).mean() < _WITHIN_CLASSES:
        return False
    # A fast vibration may be unrelated at one lag, or opposite.
    down = np.abs([_autocorrelation(Z, lag) for lag in (1, 2)]).max(axis=0).mean()
    across = np.mean(Z[:, 1:] * Z[:, :-1]) if wide else 0
    return bool(down > max(0.05, 3 / count**0.5, across)) and (timed or not _are_samples(Z))


def _autocorrelation(Z: Host, lag: int) -> Host:
    return np.mean(Z[lag:] * Z[:-lag], axis=0)


def _has_clock(table: Table) -> bool:
    for name, spelling in table.spellings.items():
        if (
            spelling.kind == "date"
            or spelling.unit == CLOCK_UNIT
            or (spelling.kind == "number" and screening.is_axis(name))
        ):
            values = table.frame[name].dropna()
            ordered = values.is_monotonic_increasing or values.is_monotonic_decreasing
            if ordered and values.nunique() > 0.9 * len(table.frame):
                return True
    return False


def _sorted_classes(table: Table) -> Host | None:
    """A label for each run of rows that share their categories, if any categories are sorted."""
    starts = np.zeros(len(table.frame), bool)
    for name, spelling in table.spellings.items():
        if spelling.kind == "text":
            codes = pd.factorize(table.frame[name])[0]
            changes = np.diff(codes, prepend=codes[0]) != 0
            if changes.sum() == codes.max() < len(codes) / _SHORTEST_RUN:
                starts |= changes
    return np.cumsum(starts) if starts.any() else None


def _are_samples(Z: Host) -> bool:
    """Whether the steps from row to row are white, yet spiky or related in most columns."""
    steps = np.diff(Z[:, evenly(Z.shape[1], _MOST_COMPARED)], axis=0)
    steps /= np.maximum(steps.std(axis=0), 1e-12)
    first, second = (np.median(_autocorrelation(steps, lag)) for lag in (1, 2))
    links = np.abs(steps.T @ steps) / len(steps)
    closest = np.max(links, axis=0, where=links < _SAME, initial=0)
    together = np.median(closest) > _TOGETHER + 3 / len(steps) ** 0.5
    spiky = Z.shape[1] > 2 and np.median(np.abs(steps).mean(axis=0)) < _SPIKY
    return bool((together or spiky) and first < _WHITE[0] and abs(second) < _WHITE[1])
