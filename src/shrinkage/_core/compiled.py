"""City-block loops, which BLAS cannot express. Importing this module imports Numba."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from shrinkage._core.arrays import Host

_VECTORISED: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}}


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, **_VECTORISED)(function)
    except RuntimeError:  # Nowhere writable to keep the cache: compile on each run.
        return numba.njit(**_VECTORISED)(function)


@compiled
def city_block(points: Host, columns: Host, out: Host) -> None:
    """outᵢₖ += Σⱼ |pointsᵢⱼ − columnsⱼₖ|."""
    for start in range(0, columns.shape[1], 1024):
        for i in range(points.shape[0]):
            row = out[i, start : start + 1024]
            for j in range(points.shape[1]):
                value, others = points[i, j], columns[j, start : start + 1024]
                for k in range(row.shape[0]):
                    row[k] += np.abs(value - others[k])


@compiled
def weighted_city_block(columns: Host, weights: Host, out: Host) -> None:
    """outⱼ += Σᵢₖ weightsᵢₖ |columnsⱼᵢ − columnsⱼₖ|, for symmetric weights."""
    for i in range(columns.shape[1]):
        for j in range(columns.shape[0]):
            value, total = columns[j, i], 0.0
            for k in range(i):
                total += weights[i, k] * np.abs(value - columns[j, k])
            out[j] += 2 * total
