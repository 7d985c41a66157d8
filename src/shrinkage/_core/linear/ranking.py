"""How much each column, taken alone, says of the targets."""

import numpy as np

from shrinkage._core.base.arrays import TINY, Host, reciprocal
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import centred


def correlations(rows: Rows, classes: bool) -> Host:
    """The root of the share of each column's variance that the targets explain.

    For quantities it is the root mean square of the column's correlations with them. For class
    indicators it is the correlation ratio, which for two classes is the same.
    """
    totals, Z, Y = centred(Rows(rows.X, rows.Y, rows.weights))
    products = Z.transposed_times(Y) * totals.multipliers(scale=True)[:, None]
    if classes:
        sizes = totals.weight * totals.y_mean
    else:
        sizes = totals.y_squares * max(np.count_nonzero(totals.y_squares), 1)
    return np.sqrt(np.minimum(products**2 @ reciprocal(sizes, sizes > TINY) / totals.weight, 1))


def best_first(scores: Host) -> Host:
    """Columns that tie, to rounding, keep their order."""
    return np.argsort(-scores.round(12), kind="stable")
