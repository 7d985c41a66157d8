"""Weighted training rows, and their centred form, dense or sparse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import (
    Array,
    Host,
    Index,
    as_float64,
    column_squares,
    full,
    namespace,
    row_blocks,
    row_squares,
    take,
)
from shrinkage._core.base.linalg import gram


@dataclass(frozen=True)
class Rows:
    """Inputs X (n × d, dense or CSR), float64 targets Y (n × t) and positive weights (n)."""

    X: Array
    Y: Array
    weights: Array | None = None
    intercept: bool = True

    def __len__(self) -> int:
        return int(self.Y.shape[0])

    def __getitem__(self, index: Index) -> Self:
        weights = None if self.weights is None else take(self.weights, index)
        return replace(self, X=take(self.X, index), Y=take(self.Y, index), weights=weights)

    def reduce(self, function: Callable[["Rows"], Any], merge: Callable[[Any, Any], Any]) -> Any:
        """Rows in memory are a single piece: see `scattered.Scattered`."""
        return function(self)

    @property
    def width(self) -> int:
        return int(self.X.shape[1])

    @property
    def all_weights(self) -> Array:
        return full(len(self), 1.0, self.Y) if self.weights is None else self.weights

    @property
    def root_weights(self) -> Array:
        return namespace(self.Y).sqrt(self.all_weights)

    @property
    def total_weight(self) -> float:
        xp = namespace(self.Y)
        return float(len(self) if self.weights is None else xp.sum(self.weights))

    @property
    def repeats(self) -> float:
        """How many observations the rows stand for: whole-number weights count as repeats."""
        xp = namespace(self.Y)
        whole = self.weights is None or bool(xp.all(self.weights == xp.round(self.weights)))
        return self.total_weight if whole else float(len(self))

    def centred_targets(self) -> Array:
        """√w (Y − mean)."""
        return self.centre(self.Y)[0].dense()

    def centre(self, values: Array) -> tuple["Centred", Array]:
        """√w (values − mean) and the weighted mean, which is 0 without an intercept."""
        values = as_float64(values)
        shares = self.all_weights / self.total_weight
        if not self.intercept:
            mean = full(values.shape[1], 0, self.Y)
        elif sparse.issparse(values):
            mean = values.T @ shares
            centred = centre_on(values, mean, None)
            mean = mean + centred.transposed_times(shares[:, None])[:, 0]
        else:
            # Differences from the first row are exact under any offset, and 0 in a constant column.
            shifted = values - values[:1, :]
            drift = shares @ shifted
            shifted -= drift
            return centre_on(shifted, None, self.weights), values[0, :] + drift
        return centre_on(values, mean, self.weights), mean


@dataclass(frozen=True)
class DenseCentred:
    """Z = √w (X − mean)."""

    matrix: Array

    def dense(self) -> Array:
        return self.matrix

    def scaled(self, multipliers: Array) -> "DenseCentred":
        return DenseCentred(self.matrix * multipliers)

    def times(self, other: Array) -> Array:
        return self.matrix @ other

    def transposed_times(self, other: Array) -> Array:
        return (other.T @ self.matrix).T  # Callers go on to work along the results' columns.

    def column_gram(self) -> Array:
        return gram(self.matrix)

    def row_products(self, other: "Centred") -> Array:
        if other is self:
            return gram(self.matrix.T)
        return other.times(self.matrix.T).T

    def column_squares(self) -> Array:
        return column_squares(self.matrix)

    def row_squares(self) -> Array:
        return row_squares(self.matrix)


def _less_outer(matrix: Host, left: Host, right: Host) -> Host:
    """matrix − left rightᵀ, in place and with no second array of its size."""
    for block in row_blocks(len(matrix), 4 * len(right)):
        matrix[block] -= np.einsum("i,j->ij", left[block], right)
    return matrix


@dataclass(frozen=True)
class SparseCentred:
    """Z = matrix − root meanᵀ, never formed."""

    matrix: sparse.csr_array
    root: Array
    mean: Array

    def dense(self) -> Array:
        return self.matrix.toarray() - np.outer(self.root, self.mean)

    def scaled(self, multipliers: Array) -> "SparseCentred":
        matrix = self.matrix.copy()
        matrix.data *= multipliers[matrix.indices]
        return SparseCentred(matrix, self.root, self.mean * multipliers)

    def times(self, other: Array) -> Array:
        return _less_outer(self.matrix @ other, self.root, self.mean @ other)

    def transposed_times(self, other: Array) -> Array:
        return _less_outer(self.matrix.T @ other, self.mean, self.root @ other)

    def column_gram(self) -> Array:
        product = (self.matrix.T @ self.matrix).toarray()
        product = _less_outer(product, self.matrix.T @ self.root, self.mean)
        return _less_outer(product, self.mean, self.transposed_times(self.root[:, None])[:, 0])

    def row_products(self, other: "Centred") -> Array:
        if isinstance(other, DenseCentred):
            return other.row_products(self).T
        product = (self.matrix @ other.matrix.T).toarray()
        product = _less_outer(product, self.matrix @ other.mean, other.root)
        return _less_outer(product, self.root, other.times(self.mean[:, None])[:, 0])

    def column_squares(self) -> Array:
        cross = self.mean * (self.root @ self.root) - 2 * (self.matrix.T @ self.root)
        return np.maximum(self.matrix.power(2).sum(axis=0) + self.mean * cross, 0)

    def row_squares(self) -> Array:
        cross = self.root * (self.mean @ self.mean) - 2 * (self.matrix @ self.mean)
        return np.maximum(self.matrix.power(2).sum(axis=1) + self.root * cross, 0)


Centred = DenseCentred | SparseCentred


def centre_on(X: Array, mean: Array | None, weights: Array | None) -> Centred:
    """√w (X − mean) for a known mean."""
    if not sparse.issparse(X):
        centred = as_float64(X) if mean is None else as_float64(X) - mean
        if weights is not None:
            centred = centred * namespace(X).sqrt(weights)[:, None]
        return DenseCentred(centred)
    matrix = sparse.csr_array(X, dtype=np.float64, copy=True)
    count, width = matrix.shape
    mean = np.zeros(width) if mean is None else mean
    filled = mostly_filled(matrix)
    if filled.any():
        matrix = less_offsets(matrix, np.where(filled, mean, 0))
    root = np.ones(count) if weights is None else np.sqrt(weights)
    if weights is not None:
        matrix.data *= np.repeat(root, np.diff(matrix.indptr))
    return SparseCentred(matrix, root, np.where(filled, 0, mean))


def mostly_filled(matrix: sparse.csr_array) -> Host:
    """The columns that may carry a large offset, which would cancel in products.

    Centring those outright at most doubles what is stored.
    """
    return 2 * np.bincount(matrix.indices, minlength=matrix.shape[1]) > matrix.shape[0]


def less_offsets(matrix: sparse.csr_array, offsets: Host) -> sparse.csr_array:
    """matrix − offsets, filled in only the columns that have one."""
    return matrix - sparse.csr_array(np.ones((matrix.shape[0], 1))) @ sparse.csr_array(
        offsets[None]
    )


def unlabelled(X: Array, weights: Array | None, intercept: bool = True) -> Rows:
    """Rows with no targets."""
    return Rows(X, full((X.shape[0], 0), 0, X), weights, intercept)
