"""Tall data reduced to summaries of size d × d, which merge in any order.

With Z and Yc the weighted, centred inputs and targets, `Moments` holds ZᵀZ, which is fast, and
`Triangle` a square root of it, which does not square the condition number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from scipy import sparse

from shrinkage._core.base.arrays import (
    Array,
    Host,
    column_squares,
    like,
    namespace,
    precision_of,
    reciprocal,
    row_blocks,
    spans,
    stretch,
)
from shrinkage._core.base.linalg import require_finite, triangular_factor
from shrinkage._core.base.resources import parallel_reduce
from shrinkage._core.data.rows import Centred, Rows, centre_on


@dataclass(frozen=True)
class Totals:
    """Counts, means and centred sums of squares for each column."""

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
        cls, rows: Rows, x_mean: Array, y_mean: Array, x_squares: Array, y_squares: Array
    ) -> "Totals":
        sizes, precision = (len(rows), rows.repeats, rows.total_weight), precision_of(rows.X)
        return cls(*sizes, x_mean, y_mean, x_squares, y_squares, rows.intercept, precision)

    def merge(self, other: "Totals") -> tuple["Totals", Array, Array]:
        """Also returns the one extra row of Z and of Yc that accounts for the means differing."""
        weight = self.weight + other.weight
        share = other.weight / weight
        x_step, y_step = other.x_mean - self.x_mean, other.y_mean - self.y_mean
        root = math.sqrt(self.weight * share)
        x_row, y_row = root * x_step, root * y_step
        merged = Totals(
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

    def inputs(self, rows: Rows) -> Centred:
        """Z on some of the rows."""
        return centre_on(rows.X, self.x_mean, rows.weights)

    def targets(self, rows: Rows) -> Array:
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

    def multipliers(self, scale: bool | Host) -> Array:
        """What each centred column is multiplied by: 0 if it varies by no more than rounding.

        `scale` says whether all the columns are standardised, or marks those that are.
        """
        xp = namespace(self.x_mean)
        require_finite(self.x_magnitudes)
        require_finite(self.y_squares)
        norms = xp.sqrt(self.x_squares)
        deviations = xp.where(like(scale, norms), norms / math.sqrt(self.weight), 1.0)
        return reciprocal(deviations, norms > self.precision * self.x_magnitudes)


def centred(rows: Rows) -> tuple[Totals, Centred, Array]:
    """The totals, Z and Yc of some rows."""
    Z, x_mean = rows.centre(rows.X)
    Y, y_mean = rows.centre(rows.Y)
    totals = Totals.of(rows, x_mean, y_mean, Z.column_squares(), Y.column_squares())
    return totals, Z, Y.dense()


@dataclass(frozen=True)
class Moments:
    """xx = ZᵀZ (d × d) and xy = ZᵀYc (d × t)."""

    totals: Totals
    xx: Array
    xy: Array

    @classmethod
    def of(cls, rows: Rows) -> "Moments":
        def of_block(block: slice) -> Moments:
            part = rows[block]
            Z, x_mean = part.centre(part.X)
            Y, y_mean = part.centre(part.Y)
            xx = Z.column_gram()  # Its diagonal saves a pass over Z.
            squares = abs(namespace(xx).linalg.diagonal(xx)), Y.column_squares()
            totals = Totals.of(part, x_mean, y_mean, *squares)
            return cls(totals, xx, Z.transposed_times(Y.dense()))

        width = rows.width + rows.Y.shape[1]
        if sparse.issparse(rows.X):
            blocks = spans(len(rows), 2**17)
        else:  # In cache if they can be, but tall enough that merging costs little.
            blocks = spans(len(rows), stretch() * max(2**18 // width, min(8 * width, 4096)))
        return parallel_reduce(of_block, cls.merge, blocks)

    def merge(self, other: Self) -> "Moments":
        totals, x_row, y_row = self.totals.merge(other.totals)
        xx, xy = x_row.T * x_row, x_row.T * y_row
        for part in (self, other):
            xx += part.xx
            xy += part.xy
        return Moments(totals, xx, xy)

    def misfit(self, coef: Array) -> tuple[Array, Array]:
        """‖R‖² for each target and ZᵀR, where R = Yc − Z coef."""
        xp = namespace(coef)
        gradient = self.xy - self.xx @ coef
        explained = xp.sum(coef * (self.xy + gradient), axis=0)
        return xp.clip(self.totals.y_squares - explained, min=0.0), gradient


@dataclass(frozen=True)
class Triangle:
    """Z = Q root with Q orthonormal, rotated = QᵀYc, and `outside` what Q misses of ‖Yc‖²."""

    totals: Totals
    root: Array
    rotated: Array
    outside: Array

    @classmethod
    def of(cls, rows: Rows) -> "Triangle":
        def of_block(block: slice) -> Triangle:
            totals, Z, Y = centred(rows[block])
            return cls._reduce(totals, Z.dense(), Y)

        width = rows.X.shape[1] + rows.Y.shape[1]
        return parallel_reduce(of_block, cls.merge, row_blocks(len(rows), width, 8 * width))

    @classmethod
    def _reduce(cls, totals: Totals, Z: Array, Y: Array, outside: Array = 0.0) -> "Triangle":
        require_finite(totals.x_squares)
        width = Z.shape[1]
        factor = triangular_factor(namespace(Y).concat([Z, Y], axis=1))
        top = min(width, factor.shape[0])
        outside = outside + column_squares(factor[top:, width:])
        return cls(totals, factor[:top, :width], factor[:top, width:], outside)

    def merge(self, other: Self) -> "Triangle":
        xp = namespace(self.root)
        totals, x_row, y_row = self.totals.merge(other.totals)
        Z = xp.concat([self.root, other.root, x_row])
        Y = xp.concat([self.rotated, other.rotated, y_row])
        return self._reduce(totals, Z, Y, self.outside + other.outside)

    def misfit(self, coef: Array) -> tuple[Array, Array]:
        """‖R‖² for each target and ZᵀR, where R = Yc − Z coef."""
        residual = self.rotated - self.root @ coef
        return column_squares(residual) + self.outside, self.root.T @ residual


def merge_totals(one: Totals, other: Totals) -> Totals:
    return one.merge(other)[0]


def side_by_side(strips: Sequence[Totals]) -> Totals:
    """From the totals of the same rows in consecutive strips of columns."""
    xp = namespace(strips[0].x_mean)
    means, squares = [s.x_mean for s in strips], [s.x_squares for s in strips]
    return replace(strips[0], x_mean=xp.concat(means), x_squares=xp.concat(squares))


def totals_of(rows: Rows) -> Totals:
    """Dense rows go a block at a time, so that they are never all copied."""
    if sparse.issparse(rows.X):
        return centred(rows)[0]
    blocks = row_blocks(len(rows), rows.width, 32)
    return parallel_reduce(lambda block: centred(rows[block])[0], merge_totals, blocks)
