"""Weighted training rows, their centred form, and their d × d summaries.

With Z and Yc the weighted, centred inputs and targets, `Moments` holds ZᵀZ, which is fast, and
`QRFactor` a square root of it, which does not square the condition number. Summaries of disjoint
rows merge exactly, so threads, `partial_fit` and a cluster all build them the same way.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._data.products import MANY_ROWS, products_about, rare_columns
from shrinkage._utils.arrays import (
    TINY,
    Array,
    Index,
    as_float64,
    column_squares,
    from_numpy,
    full,
    namespace,
    precision_of,
    reciprocal,
    row_blocks,
    row_squares,
    spans,
    take,
)
from shrinkage._utils.linalg import gram, require_finite, triangular_factor
from shrinkage._utils.resources import parallel_reduce, require_memory

# Rule of thumb: rows enough to show which columns have offsets, and which are mostly zero.
_SAMPLE_ROWS = 512
# A column is multiplied uncentred if its squared mean is within this many variances, as a uniform
# variable's is. That costs under one digit, and often saves a copy of the rows.
_MAX_OFFSET = 4
# Rule of thumb: sparse rows are cheap, so it takes this many to outweigh merging d × d results.
_SPARSE_BLOCK_ROWS = 2**17
# Rule of thumb: on less data, float32 products save too little time to be worth their digits.
_MIN_FLOAT32_ROWS, _MIN_FLOAT32_COLUMNS = 16_384, 256
# float32 spans 1e-38 to 3e38. These sums of squares leave room for weaker columns, and for sums.
_FLOAT32_RANGE = 1e-15, 1e30


@dataclass(frozen=True)
class Dataset:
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

    def reduce(self, function: Callable[["Dataset"], Any], merge: Callable[[Any, Any], Any]) -> Any:
        """As `DistributedDataset.reduce`, for rows that are a single partition."""
        return function(self)

    @property
    def width(self) -> int:
        return int(self.X.shape[1])

    @property
    def all_weights(self) -> Array:
        """The weights, or ones if there are none."""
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

    @property
    def counting_weights(self) -> Array:
        """The weights, scaled to add up to the number of observations."""
        return self.all_weights * (self.repeats / self.total_weight)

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


def _less_outer(matrix: NDArray, left: NDArray, right: NDArray) -> NDArray:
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


def mostly_filled(matrix: sparse.csr_array) -> NDArray:
    """Marks the columns that are over half non-zero.

    Only those can have a mean so large that it cancels in products, and centring them explicitly
    at most doubles what is stored.
    """
    return 2 * np.bincount(matrix.indices, minlength=matrix.shape[1]) > matrix.shape[0]


def less_offsets(matrix: sparse.csr_array, offsets: NDArray) -> sparse.csr_array:
    """matrix − offsets, which stays sparse in the columns whose offset is 0."""
    ones = sparse.csr_array(np.ones((matrix.shape[0], 1)))
    return matrix - ones @ sparse.csr_array(offsets[None])


def unlabelled(X: Array, weights: Array | None, intercept: bool = True) -> Dataset:
    """Rows with no targets."""
    return Dataset(X, full((X.shape[0], 0), 0, X), weights, intercept)


@dataclass(frozen=True)
class ColumnStats:
    """Counts, means and centred sums of squares for each column.

    `count` is the number of rows, `weight` their total weight, and `repeats` as in `Dataset`.
    `precision` is the machine epsilon of the type that X came in.
    """

    count: int
    repeats: float
    weight: float
    x_mean: Array
    y_mean: Array
    x_squares: Array
    y_squares: Array
    intercept: bool
    precision: float

    @classmethod
    def of(
        cls, rows: Dataset, x_mean: Array, y_mean: Array, x_squares: Array, y_squares: Array
    ) -> "ColumnStats":
        sizes, precision = (len(rows), rows.repeats, rows.total_weight), precision_of(rows.X)
        return cls(*sizes, x_mean, y_mean, x_squares, y_squares, rows.intercept, precision)

    def merge(self, other: "ColumnStats") -> tuple["ColumnStats", Array, Array]:
        """The joint statistics, and an extra row of Z and of Yc that corrects for the means."""
        weight = self.weight + other.weight
        share = other.weight / weight
        x_step, y_step = other.x_mean - self.x_mean, other.y_mean - self.y_mean
        root = math.sqrt(self.weight * share)
        x_row, y_row = root * x_step, root * y_step
        merged = ColumnStats(
            self.count + other.count,
            weight if self.counts_repeats and other.counts_repeats else self.count + other.count,
            weight,
            self.x_mean + share * x_step,
            self.y_mean + share * y_step,
            self.x_squares + other.x_squares + x_row**2,
            self.y_squares + other.y_squares + y_row**2,
            self.intercept,
            max(self.precision, other.precision),
        )
        return merged, x_row[None, :], y_row[None, :]

    def inputs(self, rows: Dataset) -> Centred:
        """Z on some of the rows."""
        return centre_on(rows.X, self.x_mean, rows.weights)

    def targets(self, rows: Dataset) -> Array:
        """Yc on some of the rows."""
        return centre_on(rows.Y, self.y_mean, rows.weights).dense()

    @property
    def is_wide(self) -> bool:
        """Whether the rows are so few that a factorisation of them spans just those rows."""
        return self.count <= self.x_mean.shape[0]

    @property
    def counts_repeats(self) -> bool:
        return self.repeats == self.weight

    @property
    def x_magnitudes(self) -> Array:
        """Column norms before centring, to which rounding errors in the data are proportional."""
        return namespace(self.x_mean).sqrt(self.x_squares + self.weight * self.x_mean**2)

    @property
    def has_offsets(self) -> bool:
        """Whether centring a product with X, instead of X itself, would cost a digit or more."""
        large = self.x_magnitudes**2 > 16 * self.x_squares
        return bool(namespace(large).any(large))

    def multipliers(self, scale: bool | NDArray) -> Array:
        """What each centred column is multiplied by: 0 if it varies by no more than rounding.

        `scale` says whether all the columns are standardised, or marks those that are.
        """
        xp = namespace(self.x_mean)
        require_finite(self.x_magnitudes)
        require_finite(self.y_squares)
        norms = xp.sqrt(self.x_squares)
        std = xp.where(from_numpy(scale, norms), norms / math.sqrt(self.weight), 1.0)
        return reciprocal(std, norms > self.precision * self.x_magnitudes)


def centred(rows: Dataset) -> tuple[ColumnStats, Centred, Array]:
    """The column statistics, Z and Yc of some rows."""
    Z, x_mean = rows.centre(rows.X)
    Y, y_mean = rows.centre(rows.Y)
    stats = ColumnStats.of(rows, x_mean, y_mean, Z.column_squares(), Y.column_squares())
    return stats, Z, Y.dense()


def column_stats(rows: Dataset) -> ColumnStats:
    """The column statistics. Dense rows go a block at a time, and so are never all copied."""
    if sparse.issparse(rows.X):
        return centred(rows)[0]
    blocks = row_blocks(len(rows), rows.width, 32)
    return parallel_reduce(lambda block: centred(rows[block])[0], merge_stats, blocks)


def merge_stats(one: ColumnStats, other: ColumnStats) -> ColumnStats:
    return one.merge(other)[0]


def concatenate_stats(strips: Sequence[ColumnStats]) -> ColumnStats:
    """Join the statistics of consecutive strips of columns of the same rows."""
    xp = namespace(strips[0].x_mean)
    means, squares = [s.x_mean for s in strips], [s.x_squares for s in strips]
    return replace(strips[0], x_mean=xp.concat(means), x_squares=xp.concat(squares))


@dataclass(frozen=True)
class Moments:
    """xx = ZᵀZ (d × d) and xy = ZᵀYc (d × t)."""

    stats: ColumnStats
    xx: Array
    xy: Array

    @classmethod
    def of(cls, rows: Dataset, dtype: Any = None) -> "Moments":
        """`dtype` is that of the products within a block, by default float64."""
        if sparse.issparse(rows.X):
            blocks = spans(len(rows), _SPARSE_BLOCK_ROWS)
            return parallel_reduce(lambda block: cls._of_sparse(rows[block]), cls.merge, blocks)
        xp, (Y, y_mean) = namespace(rows.Y), rows.centre(rows.Y)
        weights, Yc = rows.weights, Y.dense()
        sample = rows[slice(0, len(rows), max(len(rows) // _SAMPLE_ROWS, 1) | 1)]
        with np.errstate(over="ignore", invalid="ignore"):  # Callers check the statistics.
            origin, rare = _origin(sample, len(rows)), rare_columns(sample.X, len(rows))
            for _ in range(2):
                if dtype is not None:
                    origin = as_float64(origin.astype(dtype))
                xx, xy, sums = products_about(rows.X, origin, weights, Yc, rare, dtype)
                drift = sums * (rows.intercept / rows.total_weight)
                xx -= (rows.total_weight * drift)[:, None] * drift
                origin, squares = origin + drift, xp.abs(xp.linalg.diagonal(xx))
                if not bool(xp.any(rows.total_weight * drift**2 > 4 * _MAX_OFFSET * squares)):
                    break
                rare = rare[:0]  # The sample misled, so start again from the mean itself.
            xy -= drift[:, None] * (rows.root_weights @ Yc)
        return cls(ColumnStats.of(rows, origin, y_mean, squares, Y.column_squares()), xx, xy)

    @classmethod
    def _of_sparse(cls, rows: Dataset) -> "Moments":
        Z, x_mean = rows.centre(rows.X)
        Y, y_mean = rows.centre(rows.Y)
        xx = Z.column_gram()  # Its diagonal saves a pass over Z.
        stats = ColumnStats.of(rows, x_mean, y_mean, np.abs(np.diagonal(xx)), Y.column_squares())
        return cls(stats, xx, Z.transposed_times(Y.dense()))

    def merge(self, other: Self) -> "Moments":
        stats, x_row, y_row = self.stats.merge(other.stats)
        xx, xy = x_row.T * x_row, x_row.T * y_row
        for part in (self, other):
            xx += part.xx
            xy += part.xy
        return Moments(stats, xx, xy)

    def misfit(self, coef: Array) -> tuple[Array, Array]:
        """‖R‖² for each target and ZᵀR, where R = Yc − Z coef."""
        xp = namespace(coef)
        gradient = self.xy - self.xx @ coef
        explained = xp.sum(coef * (self.xy + gradient), axis=0)
        return xp.clip(self.stats.y_squares - explained, min=0.0), gradient


def rough_moments_of(rows: Dataset) -> Moments | None:
    """The moments of many float32 rows, in half the time and to about seven digits, or else None.

    Large offsets are removed before the products are taken, and the blocks are summed in float64.
    """
    large = len(rows) >= _MIN_FLOAT32_ROWS and rows.width >= _MIN_FLOAT32_COLUMNS
    if not (large and isinstance(rows.X, np.ndarray) and rows.X.dtype == np.float32):
        return None
    moments, (low, high) = Moments.of(rows, np.float32), _FLOAT32_RANGE
    return moments if low < moments.stats.x_squares.max() < high else None


def _origin(sample: Dataset, count: int) -> Array:
    """The mean of a sample of `count` rows. If those are many, 0 in the columns with no offset."""
    Z, mean = sample.centre(sample.X)
    large = sample.total_weight * mean**2 > _MAX_OFFSET * Z.column_squares()
    return mean if count < MANY_ROWS else namespace(mean).where(large, mean, 0.0)


@dataclass(frozen=True)
class QRFactor:
    """Z = Q root with Q orthonormal, rotated = QᵀYc, and outside = ‖Yc‖² − ‖rotated‖²."""

    stats: ColumnStats
    root: Array
    rotated: Array
    outside: Array

    @classmethod
    def of(cls, rows: Dataset) -> "QRFactor":
        def of_block(block: slice) -> QRFactor:
            stats, Z, Y = centred(rows[block])
            return cls._reduce(stats, Z.dense(), Y)

        width = rows.width + rows.Y.shape[1]
        return parallel_reduce(of_block, cls.merge, row_blocks(len(rows), width, 8 * width))

    @classmethod
    def _reduce(cls, stats: ColumnStats, Z: Array, Y: Array, outside: Array = 0.0) -> "QRFactor":
        require_finite(stats.x_squares)
        width = Z.shape[1]
        factor = triangular_factor(namespace(Y).concat([Z, Y], axis=1))
        top = min(width, factor.shape[0])
        outside = outside + column_squares(factor[top:, width:])
        return cls(stats, factor[:top, :width], factor[:top, width:], outside)

    def merge(self, other: Self) -> "QRFactor":
        xp = namespace(self.root)
        stats, x_row, y_row = self.stats.merge(other.stats)
        Z = xp.concat([self.root, other.root, x_row])
        Y = xp.concat([self.rotated, other.rotated, y_row])
        return self._reduce(stats, Z, Y, self.outside + other.outside)

    def misfit(self, coef: Array) -> tuple[Array, Array]:
        """‖R‖² for each target and ZᵀR, where R = Yc − Z coef."""
        residual = self.rotated - self.root @ coef
        return column_squares(residual) + self.outside, self.root.T @ residual


def update_qr_factor(earlier: QRFactor | None, batch: Dataset) -> QRFactor:
    """The QR factor that `partial_fit` keeps of all the rows so far."""
    count, width = len(batch) + (earlier.stats.count if earlier else 0), batch.width
    job = f"A summary of {count:,} rows × {width:,} columns"
    require_memory(8 * min(count, width) * width, job, "Use fit, or fewer columns.")
    return earlier.merge(QRFactor.of(batch)) if earlier else QRFactor.of(batch)


def correlations(rows: Dataset, classes: bool) -> NDArray:
    """The root of the share of each column's variance that the targets explain.

    For quantities it is the root mean square of the column's correlations with them. For class
    indicators it is the correlation ratio, which for two classes is the same.
    """
    stats, Z, Y = centred(Dataset(rows.X, rows.Y, rows.weights))
    products = Z.transposed_times(Y) * stats.multipliers(scale=True)[:, None]
    if classes:
        sizes = stats.weight * stats.y_mean
    else:
        sizes = stats.y_squares * max(np.count_nonzero(stats.y_squares), 1)
    return np.sqrt(np.minimum(products**2 @ reciprocal(sizes, sizes > TINY) / stats.weight, 1))


def best_first(scores: NDArray) -> NDArray:
    """Columns that tie, to rounding, keep their order."""
    return np.argsort(-scores.round(12), kind="stable")
