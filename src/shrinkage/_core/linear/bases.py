"""The rows of U, from which every held-out residual follows.

In weighted coordinates the residual of a ridge fit is (P + U diag(α/(λ + α)) Uᵀ) Y, where P
projects on what neither U nor the intercept reaches. Written so, nothing cancels as α → 0.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from scipy import sparse

from shrinkage._core.base.arrays import (
    EPS,
    Array,
    Index,
    column_squares,
    identity,
    namespace,
    row_blocks,
    row_squares,
    take,
    to_host,
)
from shrinkage._core.base.linalg import eigh, require_finite
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import Totals
from shrinkage._core.linear.spectrum import Spectrum
from shrinkage._errors import InputError

# A kernel matrix may have been computed in float32, whatever its dtype is now.
_SINGLE_ROUNDING = 1e-6
# U takes half the time in float32. That is worth it past this many operations, and leaves the
# residuals six digits while the Gram matrix's condition is below 1,000 and no leverage is large.
_SINGLE_WORK = 2e9
_SINGLE_CONDITION = 1e3
_SINGLE_SLACK = 0.5


@dataclass(frozen=True)
class Block:
    """For m rows: U (m × r) and its squares, perhaps float32; PY (m × t); P's diagonal (m)."""

    vectors: Array
    squares: Array
    outside: Array
    slack: Array


@dataclass(frozen=True)
class Group:
    """For rows held out together: U, PY and their square part of P.

    With a `frame` (m × s, orthonormal), `vectors` and `projector` are in its coordinates, and
    the fit does not reach anything outside it. `rounding` is the absolute error of `projector`.
    """

    vectors: Array
    outside: Array
    projector: Array
    rounding: float
    frame: Array | None = None


@dataclass(frozen=True)
class TallBasis:
    """U = √w (X − mean) whitener, computed block by block and never stored.

    Scattered rows are left out of it: each piece puts its own in.
    """

    rows: Rows | None
    totals: Totals
    whitener: Array
    projected: Array
    rounding: float

    def _some(self, index: Index) -> Rows:
        assert self.rows is not None
        return self.rows[index]

    def _parts(self, index: Index) -> tuple[Array, Array, Array]:
        """U, PY and the intercept's unit vector on some rows."""
        rows, totals = self._some(index), self.totals
        vectors = totals.inputs(rows).times(self.whitener)
        outside = totals.targets(rows)
        outside -= vectors @ self.projected
        return vectors, outside, rows.root_weights * (rows.intercept / math.sqrt(totals.weight))

    @cached_property
    def _single(self) -> tuple[Array, Array] | None:
        """The whitener in float32 and the least-squares coefficients, if float32 will do."""
        xp, (width, rank) = namespace(self.whitener), self.whitener.shape
        y_squares = self.totals.y_squares
        if (
            sparse.issparse(self._some(slice(1)).X)
            or self.totals.count * width * rank < _SINGLE_WORK
            or self.rounding > 32 * EPS * _SINGLE_CONDITION
            or not 1e-25 < float(xp.max(xp.abs(self.whitener))) < 1e25
            or float(xp.max(self.totals.x_squares)) > 1e50
            or not bool(xp.all((y_squares < 1e50) & ((y_squares > 1e-40) | (y_squares == 0))))
        ):
            return None
        return xp.astype(self.whitener, xp.float32), self.whitener @ self.projected

    def _single_block(self, index: Index, whitener: Array, coef: Array) -> Block:
        rows, totals, xp = self._some(index), self.totals, namespace(coef)
        Z = totals.inputs(rows).dense()
        outside = totals.targets(rows)
        outside -= Z @ coef
        vectors = xp.astype(Z, xp.float32) @ whitener
        squares = vectors * vectors
        slack = 1 - rows.all_weights * (rows.intercept / totals.weight)
        return Block(vectors, squares, outside, slack - squares @ xp.ones_like(whitener[0, :]))

    def block(self, index: Index) -> Block:
        xp = namespace(self.whitener)
        if self._single is not None:
            block = self._single_block(index, *self._single)
            if float(xp.min(block.slack)) > _SINGLE_SLACK:
                return block
        vectors, outside, constant = self._parts(index)
        squares = vectors * vectors
        slack = 1 - constant**2 - squares @ xp.ones_like(self.whitener[0, :])
        # A row that alone supports some direction has no slack; what was computed is rounding.
        real = slack > self.rounding
        if not bool(xp.all(real)):
            outside, slack = xp.where(real[:, None], outside, 0.0), xp.where(real, slack, 0.0)
        return Block(vectors, squares, outside, slack)

    def group(self, index: Index) -> Group:
        vectors, outside, constant = self._parts(index)
        xp = namespace(vectors)
        reached, frame = xp.concat([constant[:, None], vectors], axis=1), None
        if reached.shape[0] > reached.shape[1]:
            frame, reached = xp.linalg.qr(reached)
        projector = identity(reached.shape[0], reached) - reached @ reached.T
        return Group(reached[:, 1:], outside, projector, self.rounding, frame)


@dataclass(frozen=True)
class StoredBasis:
    """U held in full, with P = null nullᵀ and `outside` = PY."""

    vectors: Array
    null: Array
    outside: Array

    @classmethod
    def of(cls, vectors: Array, null: Array, Y: Array) -> "StoredBasis":
        # Only rows that depend on other rows have a part in the null space; the rest is rounding.
        null = namespace(Y).where(row_squares(null)[:, None] > 1e-14, null, 0.0)
        return cls(vectors, null, null @ (null.T @ Y))

    def spectrum(self, values: Array, Y: Array, intercept: bool, floor: float = 0.0) -> Spectrum:
        projected, outside = self.vectors.T @ Y, column_squares(self.outside)
        return Spectrum(values, projected, outside, Y.shape[0] - intercept, floor)

    def block(self, index: Index) -> Block:
        vectors, slack = take(self.vectors, index), row_squares(take(self.null, index))
        return Block(vectors, vectors * vectors, take(self.outside, index), slack)

    def group(self, index: Index) -> Group:
        null = take(self.null, index)
        return Group(take(self.vectors, index), take(self.outside, index), null @ null.T, 0.0)


Basis = TallBasis | StoredBasis


def diagonalise(matrix: Array, Y: Array, constant: Array | None) -> tuple[Spectrum, StoredBasis]:
    """Factorise the n × n Gram matrix of weighted rows, which is overwritten.

    `constant` is √w if there is an intercept. Its direction is projected out and given a negative
    eigenvalue, so that it cannot mix with the null space.
    """
    xp = namespace(matrix)
    diagonal = xp.abs(xp.linalg.diagonal(matrix))
    require_finite(diagonal)
    trace, marker = float(xp.sum(diagonal)) or 1.0, float(xp.max(diagonal)) or 1.0
    if constant is not None:
        unit = constant / xp.linalg.vector_norm(constant)
        pull = matrix @ unit
        pull -= unit * (unit @ pull - marker) / 2
        for block in row_blocks(matrix.shape[0], matrix.shape[1], fewest=16):
            matrix[block, :] -= unit[block][:, None] * pull + pull[block][:, None] * unit
    values, vectors = eigh(matrix)
    first = int(constant is not None)
    host_values = to_host(values)[first:]
    most_negative = -float(host_values.min(initial=0.0))
    if most_negative > _SINGLE_ROUNDING * trace:
        raise InputError(
            "The kernel is not positive semi-definite: its matrix has the eigenvalue "
            f"{-most_negative:.3g}. Use a valid kernel."
        )
    rounding = max(8 * EPS * trace, 2 * most_negative)
    split = first + int((host_values <= rounding).sum())
    basis = StoredBasis.of(vectors[:, split:], vectors[:, first:split], Y)
    return basis.spectrum(values[split:], Y, constant is not None, 1e4 * rounding), basis
