"""Rows with weights. A weight of 0 deletes a row, and a whole number repeats it."""

from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Array, Host, cast, like, moved, to_host
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import Triangle
from shrinkage._estimators import settings


def rows_beside(X: Array, Y: Host, weights: Host | None, intercept: bool) -> Rows:
    """With the targets and weights on the device of X."""
    return Rows(X, moved(Y, X), None if weights is None else moved(weights, X), intercept)


def counted_positions(weights: Host | None, count: int) -> Host:
    return np.arange(count) if weights is None else settings.weighted_positions(weights)


def counted(rows: Rows) -> Rows:
    """Without those of weight 0."""
    kept = counted_positions(None if rows.weights is None else to_host(rows.weights), len(rows))
    return rows if len(kept) == len(rows) else rows[kept]


def every_row(values: Array, kept: Host, count: int, dtype: Any) -> Array:
    """With zeros for the rows of weight 0."""
    if len(kept) == count:
        return cast(values, dtype)
    result = np.zeros((count, values.shape[1]))
    result[kept] = to_host(values)
    return cast(like(result, values), dtype)


def counting_weights(rows: Rows) -> Host:
    """The weights, scaled to add up to the number of observations."""
    return rows.all_weights * (rows.repeats / rows.total_weight)


def with_batch(earlier: Triangle | None, batch: Rows) -> Triangle:
    """The summary that `partial_fit` keeps of all the rows so far."""
    count, width = len(batch) + (earlier.totals.count if earlier else 0), batch.width
    job = f"A summary of {count:,} rows × {width:,} columns"
    require_memory(8 * min(count, width) * width, job, "Use fit, or fewer columns.")
    return earlier.merge(Triangle.of(batch)) if earlier else Triangle.of(batch)
