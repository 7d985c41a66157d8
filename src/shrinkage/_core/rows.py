"""Weighted training rows, and their centred form, dense or sparse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from shrinkage._core.arrays import (
    Array,
    Index,
    as_float64,
    column_squares,
    full,
    namespace,
    row_squares,
    take,
)
from shrinkage._core.linalg import gram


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


@dataclass(frozen=True)
class SparseCentred:
    """Z = matrix − root meanᵀ, never formed."""

    matrix: sparse.csr_array
    root: Array
    mean: Array

    def dense(self) -> Array:
        return self.matrix.toarray() - np.outer(self.root, self.mean)

    def scaled(self, multipliers: Array) -> "SparseCentred":
        matrix = self.matrix @ sparse.diags_array(multipliers)
        return SparseCentred(matrix, self.root, self.mean * multipliers)

    def times(self, other: Array) -> Array:
        return self.matrix @ other - np.outer(self.root, self.mean @ other)

    def transposed_times(self, other: Array) -> Array:
        return self.matrix.T @ other - np.outer(self.mean, self.root @ other)

    def column_gram(self) -> Array:
        product = (self.matrix.T @ self.matrix).toarray()
        product -= np.outer(self.matrix.T @ self.root, self.mean)
        product -= np.outer(self.mean, self.transposed_times(self.root[:, None]))
        return product

    def row_products(self, other: "Centred") -> Array:
        if isinstance(other, DenseCentred):
            return other.row_products(self).T
        product = (self.matrix @ other.matrix.T).toarray()
        product -= np.outer(self.matrix @ other.mean, other.root)
        product -= np.outer(self.root, other.times(self.mean[:, None]))
        return product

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
    matrix = sparse.csr_array(as_float64(X))
    count, width = matrix.shape
    mean = np.zeros(width) if mean is None else mean
    # A mostly filled column may carry a large offset, which would cancel in products. Centring it
    # outright at most doubles what is stored.
    filled = 2 * np.bincount(matrix.indices, minlength=width) > count
    offsets = sparse.csr_array(np.where(filled, mean, 0)[None, :])
    matrix = matrix - sparse.csr_array(np.ones((count, 1))) @ offsets
    root = np.ones(count) if weights is None else np.sqrt(weights)
    return SparseCentred(sparse.diags_array(root) @ matrix, root, np.where(filled, 0, mean))
