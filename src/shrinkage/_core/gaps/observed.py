"""Matrices with gaps, as CSR arrays that store exactly the observed cells, zeros included."""

import operator
from typing import TypeAlias

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import Array, Host, spans
from shrinkage._core.base.resources import parallel_map, parallel_reduce

Cells: TypeAlias = sparse.csr_array


def cells_where(mask: Host, values: Host) -> Cells:
    index = np.int32 if mask.size < 2**31 else np.int64
    starts = np.concatenate([[0], np.cumsum(np.count_nonzero(mask, axis=1))]).astype(index)
    columns = np.broadcast_to(np.arange(mask.shape[1], dtype=index), mask.shape)[mask]
    return Cells((values[mask].astype(np.float64), columns, starts), shape=mask.shape)


def observed_cells(X: Array) -> Cells:
    """A copy without the gaps, which are NaN or, in a sparse matrix, not stored."""
    if not sparse.issparse(X):
        return cells_where(~np.isnan(X), X)
    cells = Cells(X, dtype=np.float64, copy=True)
    cells.sum_duplicates()
    gaps = np.isnan(cells.data)
    return subset(cells, ~gaps) if gaps.any() else cells


def with_values(cells: Cells, values: Host) -> Cells:
    return Cells((values, cells.indices, cells.indptr), shape=cells.shape)


def subset(cells: Cells, keep: Host) -> Cells:
    starts = cells.indptr - np.searchsorted(np.flatnonzero(~keep), cells.indptr)
    parts = cells.data[keep], cells.indices[keep], starts.astype(cells.indptr.dtype)
    return Cells(parts, shape=cells.shape)


def rows_of(cells: Cells) -> Host:
    """Each cell's row."""
    return np.repeat(np.arange(cells.shape[0], dtype=cells.indices.dtype), np.diff(cells.indptr))


def spread_out(cells: Cells) -> tuple[Host, Host]:
    """The dense values, 0 in the gaps, and the mask of observed cells."""
    return cells.toarray(), with_values(cells, np.ones(cells.nnz, bool)).toarray()


def column_sums(cells: Cells, values: Host | None = None) -> Host:
    """Of one value for each cell; by default, the number of cells."""
    return np.bincount(cells.indices, values, cells.shape[1])


def product_at(cells: Cells, left: Host, right: Host) -> Host:
    """left rightᵀ at the stored cells."""
    from shrinkage._core.gaps.cell_loops import sampled_product

    left, right, out = np.ascontiguousarray(left), np.ascontiguousarray(right), np.empty(cells.nnz)

    def work(rows: slice) -> None:
        starts = cells.indptr[rows.start : rows.stop + 1]
        sampled_product(starts, cells.indices, left[rows], right, out)

    parallel_map(work, spans(len(left), 8192))
    return out


def row_grams(cells: Cells, rows: slice, factors: Host) -> Host:
    """factorsᵀ factors over each row's stored columns: rows × k × k."""
    from shrinkage._core.gaps import cell_loops

    grams = np.zeros((rows.stop - rows.start, factors.shape[1], factors.shape[1]))
    if grams.size:
        starts = cells.indptr[rows.start : rows.stop + 1]
        cell_loops.row_grams(starts, cells.indices, np.ascontiguousarray(factors), grams)
    return grams


def gram_blocks(rows: int, rank: int) -> list[slice]:
    return spans(rows, min(2**19 // max(rank, 1) ** 2, max(rows // 4, 64)))


def overlaps(cells: Cells, left: Host, right: Host) -> Host:
    """The inner products, over the stored cells, of the k matrices leftₖ rightₖᵀ: k × k."""
    right = np.ascontiguousarray(right)

    def work(rows: slice) -> Host:
        return np.einsum("ik,il,ikl->kl", left[rows], left[rows], row_grams(cells, rows, right))

    return parallel_reduce(work, operator.add, gram_blocks(*left.shape))


def ridge_rows(cells: Cells, factors: Host, penalty: float) -> Host:
    """For each row x, the u that minimises ‖x − factors u‖² over its cells + penalty‖u‖²."""
    factors = np.ascontiguousarray(factors)
    ridge = penalty * np.eye(factors.shape[1])

    def work(rows: slice) -> Host:
        right = (cells[rows] @ factors)[..., None]
        return np.linalg.solve(row_grams(cells, rows, factors) + ridge, right)[..., 0]

    return np.concatenate(parallel_map(work, gram_blocks(cells.shape[0], factors.shape[1])))
