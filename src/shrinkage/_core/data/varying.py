"""`Moments` without the products of columns that are constant over a block of rows.

Image borders and rare categories are like that, and the cost is quadratic in what remains.
"""

import numpy as np

from shrinkage._core.base.arrays import Host, spans
from shrinkage._core.base.linalg import gram
from shrinkage._core.base.resources import parallel_reduce
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import Moments, Totals

_BLOCK_ROWS = 2048
# With fewer columns, or more of them varying, finding the constant ones costs more than it saves.
_FEWEST_COLUMNS = 256
_MOST_VARYING = 0.9
_FEWEST_ROUGH_ROWS = 16_384


def moments_of(rows: Rows) -> Moments:
    if not _is_broad(rows) or len(_varying(rows.X[:_BLOCK_ROWS])) > _MOST_VARYING * rows.X.shape[1]:
        return Moments.of(rows)
    return _by_blocks(rows, np.float64)


def rough_moments_of(rows: Rows) -> Moments | None:
    """Of many float32 rows, in half the time and to about seven digits. None for other rows.

    Each block is centred before its products are taken, and the blocks are summed in float64.
    """
    if not _is_broad(rows) or rows.X.dtype != np.float32 or len(rows) < _FEWEST_ROUGH_ROWS:
        return None
    moments = _by_blocks(rows, np.float32)
    return moments if 1e-15 < moments.totals.x_squares.max() < 1e30 else None


def _is_broad(rows: Rows) -> bool:
    return isinstance(rows.X, np.ndarray) and rows.intercept and rows.X.shape[1] >= _FEWEST_COLUMNS


def _by_blocks(rows: Rows, dtype: type) -> Moments:
    blocks = spans(len(rows), max(_BLOCK_ROWS, 4 * rows.X.shape[1]))
    merge = np.errstate(over="ignore", invalid="ignore")(Moments.merge)
    return parallel_reduce(lambda block: _of_block(rows[block], dtype), merge, blocks)


def _varying(X: Host) -> Host:
    return np.flatnonzero((X[0] != X).any(axis=0))


@np.errstate(over="ignore", invalid="ignore")  # Callers look at the totals for overflow.
def _of_block(rows: Rows, dtype: type) -> Moments:
    X, used, width = rows.X, _varying(rows.X), rows.X.shape[1]
    Z: Host = X.take(used, axis=1).astype(dtype, copy=False)
    shares: Host = (rows.all_weights / rows.total_weight).astype(dtype)
    # Under a large offset the first mean is inexact, and `drift` is what it missed.
    shift = shares @ Z
    Z -= shift
    drift = (shares @ Z).astype(np.float64)
    if rows.weights is not None:
        Z *= rows.root_weights[:, None]
    Y, y_mean = rows.centre(rows.Y)
    mean, xx = X[0].astype(np.float64), np.zeros((width, width))
    xy = np.zeros((width, rows.Y.shape[1]))
    mean[used], xy[used] = shift + drift, Z.T @ Y.dense().astype(dtype, copy=False)
    xx[np.ix_(used, used)] = gram(Z) - np.outer(rows.total_weight * drift, drift)
    squares = np.maximum(np.diag(xx), 0), Y.column_squares()
    return Moments(Totals.of(rows, mean, y_mean, *squares), xx, xy)
