"""`Moments` without the products of columns that are constant over a block of rows.

Image borders and rare categories are like that, and the cost is quadratic in what remains.
"""

from dataclasses import replace

import numpy as np

from shrinkage._core.arrays import Host, spans
from shrinkage._core.resources import parallel_reduce
from shrinkage._core.rows import Rows
from shrinkage._core.summaries import Moments

_BLOCK_ROWS = 2048
# With fewer columns, or more of them varying, finding the constant ones costs more than it saves.
_FEWEST_COLUMNS = 256
_MOST_VARYING = 0.9


def moments_of(rows: Rows) -> Moments:
    X, width = rows.X, rows.X.shape[1]
    plain = not (isinstance(X, np.ndarray) and rows.intercept and width >= _FEWEST_COLUMNS)
    if plain or len(_varying(X[:_BLOCK_ROWS])) > _MOST_VARYING * width:
        return Moments.of(rows)
    blocks = spans(len(rows), max(_BLOCK_ROWS, 4 * width))
    return parallel_reduce(lambda block: _of_block(rows[block]), Moments.merge, blocks)


def _varying(X: Host) -> Host:
    return np.flatnonzero((X[0] != X).any(axis=0))


def _of_block(rows: Rows) -> Moments:
    used, width = _varying(rows.X), rows.X.shape[1]
    if len(used) == 0:
        return Moments.of(rows)
    part = Moments.of(replace(rows, X=rows.X.take(used, axis=1)))
    mean, squares = rows.X[0].astype(np.float64), np.zeros(width)
    xx, xy = np.zeros((width, width)), np.zeros((width, rows.Y.shape[1]))
    mean[used], squares[used] = part.totals.x_mean, part.totals.x_squares
    xx[np.ix_(used, used)], xy[used] = part.xx, part.xy
    return Moments(replace(part.totals, x_mean=mean, x_squares=squares), xx, xy)
