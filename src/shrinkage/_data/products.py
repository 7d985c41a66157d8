"""The one pass over dense rows that gives their Gram matrix, about a chosen origin."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._utils.arrays import Array, block_scale, cast, full, is_numpy, namespace, spans
from shrinkage._utils.linalg import gram
from shrinkage._utils.resources import parallel_reduce

# Rule of thumb: in blocks this tall, the products cost far more than adding up their results.
_BLOCK_ROWS = 2048
# Rule of thumb: 2 MiB of float64, which stays in cache between centring and multiplying.
_BLOCK_SIZE = 2**18
# Rule of thumb: a column with a smaller share of entries is multiplied faster as a sparse one.
_RARE = 0.04
# Rule of thumb: on fewer rows, no shortcut saves time that anyone would notice.
MANY_ROWS = 2048
# Rules of thumb: with fewer columns, or a smaller share of rare ones, they save no time.
_MIN_COLUMNS, _MIN_RARE = 256, 0.2


def rare_columns(sample: Array, count: int) -> NDArray:
    """Those that are nearly all 0 in a sample of `count` rows, if there are enough to save time.

    Image borders and rare categories are like that, and the cost is quadratic in the other columns.
    """
    if is_numpy(sample) and count >= MANY_ROWS and sample.shape[1] >= _MIN_COLUMNS:
        rare = np.flatnonzero(np.count_nonzero(sample, axis=0) < _RARE * len(sample))
        if len(rare) >= _MIN_RARE * sample.shape[1]:
            return rare
    return np.zeros(0, int)


def products_about(
    X: Array, origin: Array, weights: Array | None, Y: Array, rare: NDArray, dtype: Any = None
) -> tuple[Array, Array, Array]:
    """ZᵀZ, ZᵀY and Zᵀ√w in float64, for Z = √w (X − origin) in `dtype`, or else in float64.

    The `rare` columns of Z are multiplied as a sparse matrix.
    """
    xp, (count, width) = namespace(Y), X.shape
    dtype, moved = dtype or xp.float64, bool(xp.any(origin != 0))
    roots = full(count, 1.0, Y) if weights is None else xp.sqrt(weights)
    origin, roots, Y = (cast(array, dtype) for array in (origin, roots, Y))
    is_rare = np.isin(np.arange(width), rare)
    usual = np.flatnonzero(~is_rare)

    @np.errstate(over="ignore", invalid="ignore")
    def of_block(block: slice) -> list[Array]:
        Z = X[block, :]
        if moved:
            Z = Z - origin if is_numpy(Z) else cast(Z, dtype) - origin
        Z = for_blas(cast(Z, dtype))
        if weights is not None:
            Z = Z * roots[block][:, None]
        parts = [Y[block, :].T @ Z, roots[block] @ Z]
        if len(rare):
            parts += [gram(Z[:, usual]), _rare_products(Z, is_rare)]
        else:
            parts.append(gram(Z))
        return [cast(part, xp.float64) for part in parts]

    @np.errstate(over="ignore", invalid="ignore")
    def add(totals: list[Array], parts: list[Array]) -> list[Array]:
        for total, part in zip(totals, parts, strict=True):
            total += part
        return totals

    # In cache if they can be, but tall enough that adding costs little.
    height = max(_BLOCK_SIZE // (width + Y.shape[1]), min(8 * width, _BLOCK_ROWS))
    yx, sums, xx, *others = parallel_reduce(of_block, add, spans(count, block_scale() * height))
    if others:
        inner, xx = xx, np.empty((width, width))
        xx[np.ix_(usual, usual)], xx[rare], xx[:, rare] = inner, others[0], others[0].T
    return xx, yx.T, sums


def for_blas(matrix: Array) -> Array:
    """The matrix, or a copy if it is a view with strides that BLAS cannot take."""
    if is_numpy(matrix) and min(matrix.strides) != matrix.itemsize:
        return np.ascontiguousarray(matrix)
    return matrix


def _rare_products(Z: NDArray, is_rare: NDArray) -> NDArray:
    """The rows of ZᵀZ for the marked columns."""
    Z = np.ascontiguousarray(Z)
    marked = Z != 0
    marked &= is_rare
    rows, columns = np.divmod(np.flatnonzero(marked), Z.shape[1])
    numbers, starts = np.cumsum(is_rare) - 1, np.searchsorted(rows, np.arange(len(Z) + 1))
    cells = Z[rows, columns], numbers[columns], starts
    return sparse.csc_array(cells, shape=(numbers[-1] + 1, len(Z))) @ Z
