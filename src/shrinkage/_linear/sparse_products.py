"""Products with the Gram matrix of sparse rows, which is never formed, on all the cores."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._data.dataset import ColumnStats, Dataset, less_offsets
from shrinkage._utils.resources import keeping_cores, kept_threads, on_kept_threads

# The most vectors in one product: a cache line of them. They took 1.5 times the time of four.
MOST_VECTORS = 8
# Rule of thumb: a product with fewer entries takes less time than handing it to a thread.
_ENTRIES_PER_THREAD = 2**17
# A column's mean may hold this many times its variance, which costs products two digits at most.
_MAX_OFFSET = 100
_CACHE_LINE = 64

# The values, columns and row starts of a CSR matrix, from some row on.
Cells: TypeAlias = tuple[NDArray, NDArray, NDArray]


@dataclass(frozen=True)
class SparseColumns:
    """The `used` columns of X less their large `offsets`, and the `counts` of their entries.

    `matrix` is X itself unless that has offsets or repeated cells, or has been `compacted`.
    """

    matrix: sparse.csr_array
    offsets: NDArray
    mean: NDArray  # of `matrix`: to take the offsets from that of X would lose its digits
    counts: NDArray
    used: NDArray | slice
    stats: ColumnStats

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # Callers check the statistics for overflow.
    def of(cls, rows: Dataset) -> Self:
        matrix, total = sparse.csr_array(rows.X), rows.total_weight
        counts, mean, squares, repeated = _column_sums(matrix, rows)
        if repeated:
            matrix = matrix.astype(np.float64, copy=True)
            matrix.sum_duplicates()
            counts, mean, squares, _ = _column_sums(matrix, rows)
        large = (2 * counts > len(rows)) & (total * mean**2 > _MAX_OFFSET * squares)
        offsets = np.where(large, mean, 0.0)
        if large.any():
            matrix = less_offsets(matrix, offsets)
            counts, mean, squares, _ = _column_sums(matrix, rows)
        Y, y_mean = rows.centre(rows.Y)
        stats = ColumnStats.of(rows, offsets + mean, y_mean, squares, Y.column_squares())
        return cls(matrix, offsets, mean, counts, slice(None), stats)

    def compacted(self) -> Self:
        """Without the empty columns if they are the most, as with hashed features."""
        used, X = np.flatnonzero(self.counts), self.matrix
        if not 0 < 2 * len(used) < X.shape[1]:
            return self
        numbers = np.cumsum(self.counts > 0, dtype=X.indices.dtype) - 1
        X = sparse.csr_array((X.data, numbers[X.indices], X.indptr), shape=(X.shape[0], len(used)))
        return type(self)(
            X, self.offsets[used], self.mean[used], self.counts[used], used, self.stats
        )

    @cached_property
    def rounded(self) -> tuple[sparse.csr_array, NDArray]:
        """The matrix in float32 with its rows sorted by length, and their order.

        The processor then foresees where each row ends, which saved a fifth of a product's time.
        """
        from shrinkage._linear.loops import copy_rows

        X, lengths = self.matrix, np.diff(self.matrix.indptr)
        order = np.argsort(np.minimum(lengths, 255).astype(np.uint8), kind="stable")
        values, columns = np.empty(X.nnz, np.float32), np.empty(X.nnz, X.indices.dtype)
        starts = np.r_[0, np.cumsum(lengths[order])].astype(X.indptr.dtype)
        result = sparse.csr_array((values, columns, starts), shape=X.shape)
        source = X.data, X.indices, X.indptr
        GramProducts.of(result, 0).each(
            lambda cells, rows, _: copy_rows(source, order[rows], cells)
        )
        return result, order

    def widened(self, values: NDArray) -> NDArray:
        """From a row for each used column to one for each column of X."""
        result = np.zeros((len(self.stats.x_mean), values.shape[1]))
        result[self.used] = values
        return result


def _column_sums(matrix: sparse.csr_array, rows: Dataset) -> tuple[NDArray, NDArray, NDArray, bool]:
    """Each column's entries, mean and centred sum of squares, and whether a cell is repeated."""
    from shrinkage._linear.loops import add_column_sums

    threads, weights = GramProducts.of(matrix, 4), np.ascontiguousarray(rows.all_weights)
    repeated = any(
        threads.each(lambda cells, some, sums: add_column_sums(*cells, weights[some], sums))
    )
    counts, sums, squares, _ = threads.total().T
    mean = sums * (rows.intercept / rows.total_weight)
    return counts, mean, np.maximum(squares - mean * sums, 0), repeated


def aligned_zeros(*shape: int, dtype: Any = np.float64) -> NDArray:
    """Zeros that start a cache line, so that no short row straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def padded(vectors: NDArray, least: int = 1) -> NDArray:
    """An aligned copy, with columns of zeros up to a power of two that is `least` or more."""
    count, size = vectors.shape
    result = aligned_zeros(count, 1 << (max(size, least) - 1).bit_length())
    result[:, :size] = vectors
    return result


def cores_for(matrix: sparse.csr_array) -> AbstractContextManager[None]:
    """Keeps the cores for a series of products, and BLAS's threads from spinning on them."""
    return keeping_cores(matrix.nnz // _ENTRIES_PER_THREAD)


@dataclass(frozen=True)
class GramProducts:
    """Each thread takes one of the `shares` of rows, and has one of the `images` to itself.

    Those are shares × d × k, for k vectors, where k is a power of two.
    """

    matrix: sparse.csr_array
    shares: list[slice]
    images: NDArray

    @classmethod
    def of(cls, matrix: sparse.csr_array, vectors: int, dtype: Any = np.float64) -> Self:
        """On the threads of `cores_for`, while each has more entries than its image has rows."""
        threads = max(min(kept_threads(), matrix.nnz // (2 * matrix.shape[1])), 1)
        entries = np.linspace(0, matrix.nnz, threads, endpoint=False, dtype=matrix.indptr.dtype)
        starts = np.searchsorted(matrix.indptr, entries).tolist()
        shares = list(map(slice, starts, [*starts[1:], matrix.shape[0]]))
        return cls(matrix, shares, aligned_zeros(threads, matrix.shape[1], vectors, dtype=dtype))

    def multiply(
        self, weights: NDArray, vectors: NDArray, shift: NDArray, targets: NDArray | None = None
    ) -> NDArray:
        """Leaves Xᵀ(wE) in the images and gives Σ wE², for E = X vectors − shift − targets.

        E overwrites `targets`. They and the weights are n × k, and all are as from `padded`.
        """
        from shrinkage._linear.loops import gram_product

        numbers = tuple(shift.astype(vectors.dtype))
        errors = vectors[:0] if targets is None else targets

        def of_share(cells: Cells, rows: slice, image: NDArray) -> NDArray:
            return gram_product(*cells, weights[rows], vectors, numbers, errors[rows], image)

        return reduce(np.add, self.each(of_share))

    def each(self, function: Callable[[Cells, slice, NDArray], Any]) -> list[Any]:
        """The results for each thread's cells, rows and image."""

        def of_share(position: int) -> Any:
            X, rows = self.matrix, self.shares[position]
            return function(
                (X.data, X.indices, X.indptr[rows.start :]), rows, self.images[position]
            )

        return on_kept_threads(of_share, len(self.shares))

    def total(self) -> NDArray:
        """The sum of the images."""
        return reduce(np.add, self.images)


def gram_operator(
    matrix: sparse.csr_array, weights: NDArray, mean: NDArray
) -> Callable[[NDArray], NDArray]:
    """V ↦ ZᵀZV for Z = √w (matrix − mean), where the mean is the weighted one, or 0."""
    repeated = padded(np.broadcast_to(weights[:, None], (len(weights), MOST_VECTORS)))
    products = GramProducts.of(matrix, MOST_VECTORS)

    def of_few(vectors: NDArray) -> NDArray:
        whole = padded(vectors, MOST_VECTORS)
        products.multiply(repeated, whole, mean @ whole)
        return products.total()[:, : vectors.shape[1]].copy()

    def apply(vectors: NDArray) -> NDArray:
        starts = range(0, vectors.shape[1], MOST_VECTORS)
        return np.hstack([of_few(vectors[:, start : start + MOST_VECTORS]) for start in starts])

    return apply
