"""The SVD Z = UΣVᵀ of the weighted, centred inputs, which every linear solver starts from.

`factorise` takes the cheapest accurate route: the smaller Gram matrix or, where that loses digits,
a QR factor. `Spectrum` holds Σ² and UᵀY, `Directions` V, and a `Basis` gives the rows of U.

The residual of a ridge fit is (P + U diag(α/(λ + α)) Uᵀ) Y, where λ = σ² and P projects on the
complement of U and the intercept. Written so, nothing cancels as α → 0.
"""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._data.dataset import (
    Centred,
    ColumnStats,
    Dataset,
    DenseCentred,
    Moments,
    QRFactor,
    centre_on,
    centred,
)
from shrinkage._data.partitions import AnyDataset, DistributedDataset, add_each, over_blocks
from shrinkage._utils.arrays import (
    EPS,
    TINY,
    Array,
    Index,
    as_float64,
    column_squares,
    from_numpy,
    full,
    identity,
    namespace,
    reciprocal,
    row_blocks,
    row_squares,
    take,
    to_numpy,
)
from shrinkage._utils.errors import InputError
from shrinkage._utils.linalg import (
    ACCURATE_RATIO,
    LARGEST_EIGENPROBLEM,
    SMALL_EIGENPROBLEM,
    eigh,
    graded_svd,
    require_finite,
    svd,
)
from shrinkage._utils.resources import keeping_cores, require_memory

# About 8 float32 epsilons: a kernel matrix may have been computed in float32, whatever its dtype.
_FLOAT32_ROUNDING = 1e-6
# Rule of thumb: U takes half the time in float32, which is worth it past this many operations.
_FLOAT32_WORK = 2e9
# float32 leaves the residuals six digits below this Gram condition number, if 1 − hᵢ is above this.
_FLOAT32_CONDITION, _FLOAT32_DIAGONAL = 1e3, 0.5
# A Gram matrix with this condition number has lost three digits, which refinement wins back.
_LOSSY_CONDITION = 1e3
# Rule of thumb: the rounding error of a leverage, for each unit of condition number.
_LEVERAGE_ROUNDING = 32 * EPS
# 128 MB of float64. Wide sparse data no larger than this may be made dense, for accuracy.
_MOST_DENSE_CELLS = 2**24
# Rule of thumb: a thread needs this many cells, to have several blocks of rows.
_CELLS_PER_THREAD = 2**22


@dataclass(frozen=True)
class Spectrum:
    """The weighted, centred Gram matrix is U diag(values) Uᵀ, with U (n × r) orthonormal.

    values: λ = σ², positive (r). projected: UᵀY (r × t). outside: what U misses of ‖Y‖² (t).
    dimension: the number of rows, less one for an intercept.
    floor: the alpha below which rounding in the factorisation would show.
    """

    values: Array
    projected: Array
    outside: Array
    dimension: int
    floor: float = 0.0

    @property
    def rank(self) -> int:
        return int(self.values.shape[0])

    @property
    def targets(self) -> int:
        return int(self.projected.shape[1])

    @property
    def extent(self) -> tuple[float, float]:
        """The least and greatest eigenvalue."""
        values = to_numpy(self.values)
        return (float(values.min()), float(values.max())) if self.rank else (1.0, 1.0)

    def positive(self, alphas: NDArray) -> NDArray:
        """0 becomes an alpha too small to change a coefficient, which takes 0/0 to its limit."""
        return np.where(alphas > 0, alphas, 1e-30 * self.extent[0])

    def inverse(self, alphas: NDArray) -> Array:
        """1/(λ + α), r × k."""
        return 1 / (self.values[:, None] + from_numpy(alphas, self.values))

    def shrinkage(self, alphas: NDArray) -> Array:
        """α/(λ + α), the share of each direction that ridge leaves in the residual, r × k."""
        return self.inverse(alphas) * from_numpy(self.positive(alphas), self.values)

    def _sum(self, factors: Array) -> NDArray:
        """Σⱼ factorsⱼₖ projectedⱼₜ², k × t."""
        return to_numpy(factors.T @ self.projected**2)

    def degrees_of_freedom(self, alphas: NDArray) -> NDArray:
        return to_numpy(self.values @ self.inverse(alphas))

    def residual_dof(self, alphas: NDArray) -> NDArray:
        """dimension − degrees of freedom, without the cancellation."""
        return max(self.dimension - self.rank, 0) + to_numpy(self.shrinkage(alphas)).sum(axis=0)

    def residual_squares(self, alphas: NDArray) -> NDArray:
        return to_numpy(self.outside) + self._sum(self.shrinkage(alphas) ** 2)

    def residual_squares_at(self, alpha: NDArray) -> NDArray:
        """With one alpha for each target."""
        return to_numpy(self.outside + column_squares(self.shrinkage(alpha) * self.projected))

    def squared_norms(self, alphas: NDArray) -> NDArray:
        """‖W‖², k × t."""
        inverse = self.inverse(alphas)
        return self._sum(self.values[:, None] * inverse * inverse)

    def complexity(self, alphas: NDArray) -> tuple[NDArray, NDArray]:
        """The degrees of freedom (k) and ‖W‖² (k × t), as a path reports them."""
        return self.degrees_of_freedom(alphas), self.squared_norms(alphas)

    def gcv(self, alphas: NDArray, rows: int, weight: float) -> NDArray:
        """Generalised cross-validation: leave-one-out with every leverage at the mean, k × t."""
        mean_dof = np.maximum(self.residual_dof(alphas) / rows, 1e-150)
        return self.residual_squares(alphas) / weight / mean_dof[:, None] ** 2

    def negative_log_evidence(self, alphas: NDArray) -> NDArray:
        """−log marginal likelihood per row, each target's noise variance at its best, k × t."""
        dimension = max(self.dimension, 1)
        shrinkage = self.shrinkage(alphas)
        variance = np.maximum((to_numpy(self.outside) + self._sum(shrinkage)) / dimension, TINY)
        volume = -np.log(to_numpy(shrinkage)).sum(axis=0) / dimension
        return (np.log(2 * math.pi * variance) + 1 + volume[:, None]) / 2

    def grid(self, per_decade: int) -> NDArray:
        """Alphas from far below the spectrum to far above it, one to a decade at the ends.

        They are multiples of the greatest eigenvalue, so that the data's units do not matter.
        """
        least, greatest = self.extent
        bottom = math.floor(math.log10(least / greatest) + 1e-6) - 2
        powers = np.concatenate(
            [
                np.arange(bottom - 6, bottom, 1.0),
                np.arange(bottom * per_decade, per_decade) / per_decade,
                np.arange(1.0, 5.0),
            ]
        )
        alphas = greatest * 10**powers
        return alphas[alphas >= min(self.floor, alphas[-1])]

    def alpha_for_dof(self, dof: float) -> float:
        if dof > self.rank:
            raise InputError(
                f"degrees_of_freedom={dof} is more than the rank of the data, {self.rank}."
            )
        if dof == self.rank:
            return 0.0
        return self._root(lambda alphas: self.degrees_of_freedom(alphas)[0] - dof)

    def alpha_for_norm(self, bound: float, targets: slice) -> float:
        """The least alpha at which the targets' coefficients have a norm of at most `bound`."""

        def excess(alphas: NDArray) -> float:
            return math.sqrt(self.squared_norms(alphas)[0, targets].sum()) - bound

        return 0.0 if excess(np.zeros(1)) <= 0 else self._root(excess)

    def _root(self, excess: Callable[[NDArray], float]) -> float:
        """Where a decreasing function of alpha crosses zero."""

        def at(log_alpha: float) -> float:
            return excess(np.array([math.exp(log_alpha)]))

        low, high = (math.log(value) for value in self.extent)
        if at(low - 40) <= 0:
            return math.exp(low - 40)
        while at(high) > 0:
            high += 10
        return math.exp(scipy.optimize.brentq(at, low - 40, high, xtol=1e-14))


@dataclass(frozen=True)
class RowBlock:
    """For m rows: U (m × r) and its squares, perhaps float32; PY (m × t); P's diagonal (m)."""

    vectors: Array
    squares: Array
    outside: Array
    diagonal: Array


@dataclass(frozen=True)
class RowGroup:
    """For rows held out together: U, PY and their square part of P.

    With a `frame` (m × s, orthonormal), `vectors` and `projector` are in its coordinates, and
    the fit changes nothing outside it. `rounding` is the absolute error of `projector`.
    """

    vectors: Array
    outside: Array
    projector: Array
    rounding: float
    frame: Array | None = None


@dataclass(frozen=True)
class TallBasis:
    """U = √w (X − mean) whitener, computed block by block and never stored.

    For a distributed dataset `rows` is None, and each partition puts in its own.
    """

    rows: Dataset | None
    stats: ColumnStats
    whitener: Array
    projected: Array
    rounding: float

    def _some(self, index: Index) -> Dataset:
        assert self.rows is not None
        return self.rows[index]

    def _parts(self, index: Index) -> tuple[Array, Array, Array]:
        """U, PY and the intercept's unit vector on some rows."""
        rows, stats = self._some(index), self.stats
        vectors = stats.inputs(rows).times(self.whitener)
        outside = stats.targets(rows)
        outside -= vectors @ self.projected
        return vectors, outside, rows.root_weights * (rows.intercept / math.sqrt(stats.weight))

    @cached_property
    def _float32_factors(self) -> tuple[Array, Array] | None:
        """The whitener in float32 and the least-squares coefficients, if float32 will do."""
        xp, (width, rank) = namespace(self.whitener), self.whitener.shape
        y_squares = self.stats.y_squares
        if (
            sparse.issparse(self._some(slice(1)).X)
            or self.stats.count * width * rank < _FLOAT32_WORK
            or self.rounding > _LEVERAGE_ROUNDING * _FLOAT32_CONDITION
            # The rest would overflow or underflow in float32.
            or not 1e-25 < float(xp.max(xp.abs(self.whitener))) < 1e25
            or float(xp.max(self.stats.x_squares)) > 1e50
            or not bool(xp.all((y_squares < 1e50) & ((y_squares > 1e-40) | (y_squares == 0))))
        ):
            return None
        return xp.astype(self.whitener, xp.float32), self.whitener @ self.projected

    def _float32_block(self, index: Index, whitener: Array, coef: Array) -> RowBlock:
        rows, stats, xp = self._some(index), self.stats, namespace(coef)
        outside = stats.targets(rows)
        if rows.weights is not None or stats.has_offsets:
            Z = stats.inputs(rows).dense()
            outside -= Z @ coef
            Z = xp.astype(Z, xp.float32)
        else:  # This saves a copy in float64.
            Z = xp.astype(rows.X, xp.float32)
            outside -= as_float64(rows.X) @ coef - stats.x_mean @ coef
            Z -= xp.astype(stats.x_mean, xp.float32)
        vectors = Z @ whitener
        squares = vectors * vectors
        diagonal = 1 - rows.all_weights * (rows.intercept / stats.weight)
        return RowBlock(
            vectors, squares, outside, diagonal - squares @ xp.ones_like(whitener[0, :])
        )

    def block(self, index: Index) -> RowBlock:
        xp = namespace(self.whitener)
        if self._float32_factors is not None:
            block = self._float32_block(index, *self._float32_factors)
            if float(xp.min(block.diagonal)) > _FLOAT32_DIAGONAL:
                return block
        vectors, outside, constant = self._parts(index)
        squares = vectors * vectors
        diagonal = 1 - constant**2 - squares @ xp.ones_like(self.whitener[0, :])
        # A row that alone supports some direction has leverage 1: what was computed is rounding.
        nonzero = diagonal > self.rounding
        if not bool(xp.all(nonzero)):
            outside, diagonal = (
                xp.where(nonzero[:, None], outside, 0.0),
                xp.where(nonzero, diagonal, 0.0),
            )
        return RowBlock(vectors, squares, outside, diagonal)

    def group(self, index: Index) -> RowGroup:
        vectors, outside, constant = self._parts(index)
        xp = namespace(vectors)
        reached, frame = xp.concat([constant[:, None], vectors], axis=1), None
        if reached.shape[0] > reached.shape[1]:
            frame, reached = xp.linalg.qr(reached)
        projector = identity(reached.shape[0], reached) - reached @ reached.T
        return RowGroup(reached[:, 1:], outside, projector, self.rounding, frame)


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

    def block(self, index: Index) -> RowBlock:
        vectors, diagonal = take(self.vectors, index), row_squares(take(self.null, index))
        return RowBlock(vectors, vectors * vectors, take(self.outside, index), diagonal)

    def group(self, index: Index) -> RowGroup:
        null = take(self.null, index)
        return RowGroup(take(self.vectors, index), take(self.outside, index), null @ null.T, 0.0)


Basis = TallBasis | StoredBasis


@dataclass(frozen=True)
class Directions:
    """V (d × r): `mix` itself or, for wide data, rowsᵀ mix, which is never formed."""

    mix: Array
    rows: Centred | None = None

    def combine(self, amounts: Array) -> Array:
        """V amounts."""
        mixed = self.mix @ amounts
        return mixed if self.rows is None else self.rows.transposed_times(mixed)

    def coordinates(self, points: Centred) -> Array:
        """points V."""
        if self.rows is None:
            return points.times(self.mix)
        return points.row_products(self.rows) @ self.mix

    def along(self, matrix: Array) -> Array:
        """Vᵀ matrix."""
        return self.coordinates(DenseCentred(matrix.T)).T

    def root(self, values: Array) -> Array:
        """V diag(√values), d × r."""
        return self.combine(identity(values.shape[0], values) * values**0.5)


@dataclass(frozen=True)
class Factorisation:
    """The SVD of Z diag(multipliers). `basis` is absent when only a QR factor of the rows is known.

    `misfit(coef)` gives ‖R‖² and ZᵀR for R = Yc − Z coef from the unfactorised data, so that a
    certificate does not rest on the factorisation it checks. `lossy` says that a Gram matrix cost
    digits which a step of refinement with `misfit` wins back. `rounding` is a leverage's error.
    """

    stats: ColumnStats
    multipliers: Array
    spectrum: Spectrum
    directions: Directions
    misfit: Callable[[Array], tuple[Array, Array]]
    basis: Basis | None = None
    rounding: float = EPS
    lossy: bool = False

    def shrunk(self, gains: Array) -> Array:
        """W = V diag(σ gains) UᵀY (d × t), for gains r × t or r × 1.

        Ridge's gains are 1/(σ² + α). Those of least squares are 1/σ², or 0 where it is cut.
        """
        singular = namespace(gains).sqrt(self.spectrum.values)[:, None]
        return self.directions.combine(singular * gains * self.spectrum.projected)

    def descent(self, weights: Array, alpha: Array | float = 0.0) -> tuple[Array, Array]:
        """‖R‖² for each target and ZᵀR − αW, with R the residuals of W on the scaled columns."""
        multipliers = self.multipliers[:, None]
        squares, gradient = self.misfit(multipliers * weights)
        return squares, multipliers * gradient - alpha * weights

    def solved(self, gains: Array, alpha: Array | float = 0.0) -> Array:
        """`shrunk`, with a step of refinement if it is `lossy`."""
        weights = self.shrunk(gains)
        if not self.lossy:
            return weights
        along = self.directions.along(self.descent(weights, alpha)[1])
        return weights + self.directions.combine(gains * along)

    def least_squares(self, kept: NDArray | float = 1.0) -> Array:
        """W = V diag(1/σ) UᵀY, on the directions marked in `kept`."""
        return self.solved((from_numpy(kept, self.spectrum.values) / self.spectrum.values)[:, None])

    def in_data_units(self, weights: Array) -> tuple[Array, Array]:
        """The coefficients (d × t) and the intercepts (t) of W."""
        coef = self.multipliers[:, None] * weights
        return coef, self.stats.y_mean - self.stats.x_mean @ coef

    def new_rows(self, rows: Dataset) -> tuple[Centred, Array]:
        """Other rows' inputs and targets, centred and scaled as these were, but not weighted."""
        points = centre_on(rows.X, self.stats.x_mean, None).scaled(self.multipliers)
        return points, rows.Y - self.stats.y_mean

    def without_rows(self) -> "Factorisation":
        """For a fit that is never refined or certified, so that its rows can be freed."""
        return replace(self, misfit=_no_misfit, basis=None, lossy=False)


def _no_misfit(coef: Array) -> tuple[Array, Array]:
    raise AssertionError("This factorisation no longer holds its rows.")


def factorise(
    rows: AnyDataset, scale: bool | NDArray = False, multipliers: Array | None = None
) -> Factorisation:
    """`scale` standardises all the columns or those marked. `multipliers` scales them instead."""
    in_memory = rows if isinstance(rows, Dataset) else None
    require_room(rows)
    if in_memory and len(in_memory) <= in_memory.width:
        return _factorise_wide(in_memory, scale, multipliers)
    if isinstance(rows, DistributedDataset) and (summary := rows.summary):
        tall = from_qr_factor(summary, column_multipliers(summary.stats, scale, multipliers))
    else:
        moments = rows.reduce(Moments.of, Moments.merge)
        chosen = column_multipliers(moments.stats, scale, multipliers)
        from_gram = _from_moments(moments, chosen, rows)
        tall = from_gram or from_qr_factor(rows.reduce(QRFactor.of, QRFactor.merge), chosen)
    spectrum, xp = tall.spectrum, namespace(tall.multipliers)
    whitener = tall.multipliers[:, None] * tall.directions.mix / xp.sqrt(spectrum.values)
    basis = TallBasis(in_memory, tall.stats, whitener, spectrum.projected, tall.rounding)
    return replace(tall, basis=basis)


def column_multipliers(stats: ColumnStats, scale: bool | NDArray, imposed: Array | None) -> Array:
    """The multiplier of each column, which is 0 for a constant one."""
    return stats.multipliers(scale) if imposed is None else stats.multipliers(False) * imposed


def _from_moments(moments: Moments, multipliers: Array, rows: AnyDataset) -> Factorisation | None:
    """None if the Gram matrix has lost digits that matter."""
    xp, stats = namespace(multipliers), moments.stats
    used = np.flatnonzero(to_numpy(multipliers))
    if used.size == 0:
        return None

    def eigenpairs(factors: Array) -> tuple[Array, Array, int]:
        """Of the columns in use, so scaled; also how many eigenvalues are too small to trust."""
        scaled = moments.xx * factors * factors[:, None]
        if used.size == factors.shape[0]:
            values, vectors = eigh(scaled)
        else:
            values, vectors = eigh(take(take(scaled, used), used, axis=1))
            vectors = take(identity(factors.shape[0], factors), used, axis=1) @ vectors
        return values, vectors, int((to_numpy(values) <= ACCURATE_RATIO * float(values[-1])).sum())

    values, right, n_small = eigenpairs(multipliers)
    if n_small == 0:
        condition = float(values[-1] / values[0])
        projected = right.T @ (multipliers[:, None] * moments.xy) / xp.sqrt(values)[:, None]
    else:
        # Mixed units and exact dependence (one-hot columns) are common, and cost no digits.
        norms = xp.sqrt(stats.x_squares)
        units = reciprocal(norms, multipliers > 0)
        values, vectors, n_small = eigenpairs(units)
        if n_small and not _is_null(units[:, None] * vectors[:, :n_small], rows, stats):
            return None
        condition = float(values[-1] / values[n_small])
        roots, vectors = xp.sqrt(values[n_small:])[:, None], vectors[:, n_small:]
        left, singular, right = graded_svd(roots * vectors.T * (norms * multipliers))
        values, right = singular**2, xp.where(multipliers[:, None] > 0, right, 0.0)
        projected = left.T @ (vectors.T @ (units[:, None] * moments.xy) / roots)
    outside = stats.y_squares - column_squares(projected)
    # `outside` is a difference: it keeps no digits when the fit is all but exact.
    outside = xp.maximum(outside, EPS * stats.y_squares)
    spectrum = Spectrum(values, projected, outside, stats.count - stats.intercept)
    lossy, rounding = condition > _LOSSY_CONDITION, _LEVERAGE_ROUNDING * condition
    misfit = partial(_row_misfit, rows, stats) if lossy else moments.misfit
    return Factorisation(
        stats, multipliers, spectrum, Directions(right), misfit, None, rounding, lossy
    )


def _row_misfit(rows: AnyDataset, stats: ColumnStats, coef: Array) -> tuple[Array, Array]:
    def of_block(part: Dataset) -> tuple[Array, Array]:
        return _misfit(stats.inputs(part), stats.targets(part), coef)

    return over_blocks(rows, of_block, add_each, fewest=1024)


def _misfit(Z: Centred, Y: Array, coef: Array) -> tuple[Array, Array]:
    residual = Y - Z.times(coef)
    return column_squares(residual), Z.transposed_times(residual)


def _is_null(directions: Array, rows: AnyDataset, stats: ColumnStats) -> bool:
    """Whether the rows themselves confirm that Z directions is zero but for rounding."""

    def squares(part: Dataset) -> Array:
        return column_squares(stats.inputs(part).times(directions))

    return float(to_numpy(over_blocks(rows, squares, operator.add, fewest=1024)).max()) < 1e-26


def from_qr_factor(qr: QRFactor, multipliers: Array) -> Factorisation:
    stats = qr.stats
    left, _, values, right, condition = _reveal_rank(qr.root, stats, multipliers)
    projected = left.T @ qr.rotated
    outside = qr.outside + column_squares(qr.rotated - left @ projected)
    dimension = stats.count - stats.intercept
    if values.shape[0] >= dimension:
        outside = outside * 0
    spectrum = Spectrum(values**2, projected, outside, dimension)
    rounding = min(_LEVERAGE_ROUNDING * condition, 1e-7)
    return Factorisation(stats, multipliers, spectrum, Directions(right), qr.misfit, None, rounding)


def _factorise_wide(rows: Dataset, scale: bool | NDArray, imposed: Array | None) -> Factorisation:
    xp = namespace(rows.Y)
    stats, Z, Y = centred(rows)
    multipliers = column_multipliers(stats, scale, imposed)
    constant = rows.root_weights if rows.intercept else None
    misfit = partial(_misfit, Z, Y)
    scaled = Z.scaled(multipliers)
    spectrum, basis = diagonalise(scaled.row_products(scaled), Y, constant)
    least, greatest = spectrum.extent
    trusted = spectrum.rank == spectrum.dimension and least > ACCURATE_RATIO * greatest
    if trusted or (sparse.issparse(rows.X) and len(rows) * rows.X.shape[1] > _MOST_DENSE_CELLS):
        directions = Directions(basis.vectors / xp.sqrt(spectrum.values), scaled)
        spectrum = replace(spectrum, floor=0.0) if trusted else spectrum
        lossy = greatest > _LOSSY_CONDITION * least
        return Factorisation(stats, multipliers, spectrum, directions, misfit, basis, lossy=lossy)
    left, null, values, right, _ = _reveal_rank(Z.dense(), stats, multipliers)
    if constant is not None:
        unit = (constant / xp.linalg.vector_norm(constant))[:, None]
        null = null - unit @ (unit.T @ null)
    basis = StoredBasis.of(left, null, Y)
    spectrum = basis.spectrum(values**2, Y, rows.intercept)
    return Factorisation(stats, multipliers, spectrum, Directions(right), misfit, basis)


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
        update = matrix @ unit
        update -= unit * (unit @ update - marker) / 2
        for block in row_blocks(matrix.shape[0], matrix.shape[1], fewest=16):
            matrix[block, :] -= unit[block][:, None] * update + update[block][:, None] * unit
    values, vectors = eigh(matrix)
    first = int(constant is not None)
    eigenvalues = to_numpy(values)[first:]
    most_negative = -float(eigenvalues.min(initial=0.0))
    if most_negative > _FLOAT32_ROUNDING * trace:
        raise InputError(
            "The kernel is not positive semi-definite: its matrix has the eigenvalue "
            f"{-most_negative:.3g}. Use a valid kernel."
        )
    rounding = max(8 * EPS * trace, 2 * most_negative)
    split = first + int((eigenvalues <= rounding).sum())
    basis = StoredBasis.of(vectors[:, split:], vectors[:, first:split], Y)
    return basis.spectrum(values[split:], Y, constant is not None, 1e4 * rounding), basis


def _reveal_rank(
    root: Array, stats: ColumnStats, multipliers: Array
) -> tuple[Array, Array, Array, Array, float]:
    """U, the left null vectors, σ, V and the equilibrated condition of root diag(multipliers).

    The rank is decided with every column scaled to its own rounding error, so that a column in
    small units is not taken for noise. That scaling decides nothing else: the solution keeps its
    least norm in the caller's units.
    """
    xp = namespace(root)
    width = root.shape[1]
    left, singular, _ = svd(root * reciprocal(stats.x_magnitudes, multipliers > 0))
    sizes = to_numpy(singular)
    in_data = stats.precision * (1 + (width / stats.count) ** 0.5)
    in_factorisation = 2 * EPS * max(min(root.shape), stats.count**0.5) * sizes[0]
    rank = min(int((sizes > in_data + in_factorisation).sum()), stats.count - stats.intercept)
    if rank == 0:
        return left[:, :0], left, singular[:0], full((width, 0), 0, root), 1.0
    inner, values, right = graded_svd(left[:, :rank].T @ (root * multipliers))
    right = xp.where(multipliers[:, None] > 0, right, 0.0)
    return left[:, :rank] @ inner, left[:, rank:], values, right, float(sizes[0] / sizes[rank - 1])


def require_room(rows: AnyDataset) -> None:
    count, width, workspace = len(rows), rows.width, 0
    job, remedy = f"Factorising {count:,} rows × {width:,} columns", "Use fewer columns."
    order = width
    if isinstance(rows, Dataset) and count <= width:
        order, workspace = count, 0 if sparse.issparse(rows.X) else 2 * count * width
        remedy = "Use fewer rows."
    elif count <= width:
        remedy = "The rows are smaller than their Gram matrix: load them into memory."
    if isinstance(rows, Dataset) and sparse.issparse(rows.X):
        remedy += " Or use Ridge with its default loss and solver, which takes any sparse size."
    require_memory(7 * order**2 + workspace, job, remedy)
    if order > LARGEST_EIGENPROBLEM:
        raise InputError(f"{job}: one side must be at most {LARGEST_EIGENPROBLEM:,}. {remedy}")


def has_room(rows: AnyDataset) -> bool:
    try:
        require_room(rows)
    except InputError:
        return False
    return True


def cores_for_passes(rows: AnyDataset) -> AbstractContextManager[None]:
    """For passes over many dense rows, with only a small eigenproblem between them."""
    dense = isinstance(rows, Dataset) and not sparse.issparse(rows.X)
    worth = dense and rows.width <= SMALL_EIGENPROBLEM
    return keeping_cores(len(rows) * rows.width // _CELLS_PER_THREAD if worth else 1)
