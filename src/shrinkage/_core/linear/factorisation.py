"""Z = UΣVᵀ for the weighted, centred inputs of a linear model, by the cheapest accurate route."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import (
    EPS,
    Array,
    Host,
    column_squares,
    full,
    identity,
    like,
    namespace,
    reciprocal,
    take,
    to_host,
)
from shrinkage._core.base.linalg import LARGEST_EIGENPROBLEM, TRUSTED, eigh, graded_svd, svd
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.pieces import add_each
from shrinkage._core.data.rows import Centred, DenseCentred, Rows, centre_on
from shrinkage._core.data.scattered import AnyRows, Scattered, over_blocks
from shrinkage._core.data.summaries import Moments, Totals, Triangle, centred
from shrinkage._core.data.varying import moments_of
from shrinkage._core.linear.bases import Basis, StoredBasis, TallBasis, diagonalise
from shrinkage._core.linear.spectrum import Spectrum
from shrinkage._errors import InputError

# A Gram matrix with a larger condition number has lost digits that refinement wins back.
_LOSSY_CONDITION = 1e3
# Wide sparse data with no more cells than this may be made dense for the sake of accuracy.
_AFFORDABLE_CELLS = 2**24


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
    """The SVD of Z diag(multipliers). `basis` is absent when only a summary of the rows is known.

    `misfit(coef)` gives ‖R‖² and ZᵀR for R = Yc − Z coef from the unfactorised data, so that a
    certificate does not rest on the factorisation it checks. `lossy` says that a Gram matrix cost
    digits which a step of refinement with `misfit` wins back. `rounding` is a leverage's error.
    """

    totals: Totals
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

    def least_squares(self, kept: Host | float = 1.0) -> Array:
        """W = V diag(1/σ) UᵀY, on the directions marked in `kept`."""
        return self.solved((like(kept, self.spectrum.values) / self.spectrum.values)[:, None])

    def in_data_units(self, weights: Array) -> tuple[Array, Array]:
        """The coefficients (d × t) and the intercepts (t) of W."""
        coef = self.multipliers[:, None] * weights
        return coef, self.totals.y_mean - self.totals.x_mean @ coef

    def new_rows(self, rows: Rows) -> tuple[Centred, Array]:
        """Other rows' inputs and targets, centred and scaled as these were, but not weighted."""
        points = centre_on(rows.X, self.totals.x_mean, None).scaled(self.multipliers)
        return points, rows.Y - self.totals.y_mean

    def without_rows(self) -> "Factorisation":
        """For a fit that is never refined or certified, and need not keep its rows in memory."""
        return replace(self, misfit=_no_misfit, basis=None, lossy=False)


def _no_misfit(coef: Array) -> tuple[Array, Array]:
    raise AssertionError("This factorisation has let go of its rows.")


def factorise(
    rows: AnyRows, scale: bool | Host = False, multipliers: Array | None = None
) -> Factorisation:
    """`multipliers` imposes another fit's scaling of the columns."""
    here = rows if isinstance(rows, Rows) else None
    require_room(rows)
    if here and len(here) <= here.width:
        return _wide(here, scale, multipliers)
    if isinstance(rows, Scattered) and (summary := rows.summary):
        tall = from_triangle(summary, scaling(summary.totals, scale, multipliers))
    else:
        moments = rows.reduce(moments_of, Moments.merge)
        chosen = scaling(moments.totals, scale, multipliers)
        tall = _from_moments(moments, chosen, rows) or from_triangle(
            rows.reduce(Triangle.of, Triangle.merge), chosen
        )
    spectrum, xp = tall.spectrum, namespace(tall.multipliers)
    whitener = tall.multipliers[:, None] * tall.directions.mix / xp.sqrt(spectrum.values)
    basis = TallBasis(here, tall.totals, whitener, spectrum.projected, tall.rounding)
    return replace(tall, basis=basis)


def scaling(totals: Totals, scale: bool | Host, imposed: Array | None) -> Array:
    return totals.multipliers(scale) if imposed is None else totals.multipliers(False) * imposed


def from_triangle(triangle: Triangle, multipliers: Array) -> Factorisation:
    totals = triangle.totals
    left, _, values, right, condition = _reveal_rank(triangle.root, totals, multipliers)
    projected = left.T @ triangle.rotated
    outside = triangle.outside + column_squares(triangle.rotated - left @ projected)
    dimension = totals.count - totals.intercept
    if values.shape[0] >= dimension:
        outside = outside * 0
    spectrum = Spectrum(values**2, projected, outside, dimension)
    rounding = min(32 * EPS * condition, 1e-7)
    return Factorisation(
        totals, multipliers, spectrum, Directions(right), triangle.misfit, rounding=rounding
    )


def require_room(rows: AnyRows) -> None:
    count, width, copies = len(rows), rows.width, 0
    job, remedy = f"Factorising {count:,} rows × {width:,} columns", "Use fewer columns."
    order = width
    if isinstance(rows, Rows) and count <= width:
        order, copies = count, 0 if sparse.issparse(rows.X) else 2 * count * width
        remedy = "Use fewer rows."
    elif count <= width:
        remedy = "These rows take less room than their summary: bring them into memory."
    require_memory(7 * order**2 + copies, job, remedy)
    if order > LARGEST_EIGENPROBLEM:
        raise InputError(f"{job}: one side must be at most {LARGEST_EIGENPROBLEM:,}. {remedy}")


def _reveal_rank(
    root: Array, totals: Totals, multipliers: Array
) -> tuple[Array, Array, Array, Array, float]:
    """U, the left null vectors, σ, V and the equilibrated condition of root diag(multipliers).

    The rank is judged with every column scaled to its own rounding error, so that a column in
    small units is not taken for noise. That scaling decides nothing else: the solution keeps its
    least norm in the caller's units.
    """
    xp = namespace(root)
    width = root.shape[1]
    left, strengths, _ = svd(root * reciprocal(totals.x_magnitudes, multipliers > 0))
    host = to_host(strengths)
    in_data = totals.precision * (1 + (width / totals.count) ** 0.5)
    in_factorisation = 2 * EPS * max(min(root.shape), totals.count**0.5) * host[0]
    rank = min(int((host > in_data + in_factorisation).sum()), totals.count - totals.intercept)
    if rank == 0:
        return left[:, :0], left, strengths[:0], full((width, 0), 0, root), 1.0
    inner, values, right = graded_svd(left[:, :rank].T @ (root * multipliers))
    right = xp.where(multipliers[:, None] > 0, right, 0.0)
    return left[:, :rank] @ inner, left[:, rank:], values, right, float(host[0] / host[rank - 1])


def _from_moments(moments: Moments, multipliers: Array, rows: AnyRows) -> Factorisation | None:
    """None if the Gram matrix has lost digits that matter."""
    xp, totals = namespace(multipliers), moments.totals
    used = np.flatnonzero(to_host(multipliers))
    if used.size == 0:
        return None

    def eigenpairs(factors: Array) -> tuple[Array, Array, int]:
        """Of the columns in use, so scaled; also the number of untrustworthy eigenvalues."""
        scaled = moments.xx * factors * factors[:, None]
        if used.size == factors.shape[0]:
            values, vectors = eigh(scaled)
        else:
            values, vectors = eigh(take(take(scaled, used), used, axis=1))
            vectors = take(identity(factors.shape[0], factors), used, axis=1) @ vectors
        return values, vectors, int((to_host(values) <= TRUSTED * float(values[-1])).sum())

    values, right, weak = eigenpairs(multipliers)
    if weak == 0:
        condition = float(values[-1] / values[0])
        projected = right.T @ (multipliers[:, None] * moments.xy) / xp.sqrt(values)[:, None]
    else:
        # Mixed units and exact dependence (one-hot columns) are common, and cost no digits.
        norms = xp.sqrt(totals.x_squares)
        units = reciprocal(norms, multipliers > 0)
        values, vectors, weak = eigenpairs(units)
        if weak and not _is_null(units[:, None] * vectors[:, :weak], rows, totals):
            return None
        condition = float(values[-1] / values[weak])
        roots, vectors = xp.sqrt(values[weak:])[:, None], vectors[:, weak:]
        left, singular, right = graded_svd(roots * vectors.T * (norms * multipliers))
        values, right = singular**2, xp.where(multipliers[:, None] > 0, right, 0.0)
        projected = left.T @ (vectors.T @ (units[:, None] * moments.xy) / roots)
    outside = totals.y_squares - column_squares(projected)
    # `outside` is a difference: it keeps no digits when the fit is all but exact.
    outside = xp.maximum(outside, EPS * totals.y_squares)
    spectrum = Spectrum(values, projected, outside, totals.count - totals.intercept)
    lossy, rounding = condition > _LOSSY_CONDITION, 32 * EPS * condition
    misfit = partial(_row_misfit, rows, totals) if lossy else moments.misfit
    return Factorisation(
        totals, multipliers, spectrum, Directions(right), misfit, None, rounding, lossy
    )


def _row_misfit(rows: AnyRows, totals: Totals, coef: Array) -> tuple[Array, Array]:
    def of_block(part: Rows) -> tuple[Array, Array]:
        return _misfit(totals.inputs(part), totals.targets(part), coef)

    return over_blocks(rows, of_block, add_each, fewest=1024)


def _misfit(Z: Centred, Y: Array, coef: Array) -> tuple[Array, Array]:
    residual = Y - Z.times(coef)
    return column_squares(residual), Z.transposed_times(residual)


def _is_null(directions: Array, rows: AnyRows, totals: Totals) -> bool:
    """Whether the rows themselves confirm that Z directions is zero but for rounding."""

    def squares(part: Rows) -> Array:
        return column_squares(totals.inputs(part).times(directions))

    return float(to_host(over_blocks(rows, squares, operator.add, fewest=1024)).max()) < 1e-26


def _wide(rows: Rows, scale: bool | Host, imposed: Array | None) -> Factorisation:
    xp = namespace(rows.Y)
    totals, Z, Y = centred(rows)
    multipliers = scaling(totals, scale, imposed)
    constant = rows.root_weights if rows.intercept else None
    misfit = partial(_misfit, Z, Y)
    scaled = Z.scaled(multipliers)
    spectrum, basis = diagonalise(scaled.row_products(scaled), Y, constant)
    least, greatest = spectrum.extent
    trusted = spectrum.rank == spectrum.dimension and least > TRUSTED * greatest
    if trusted or (sparse.issparse(rows.X) and len(rows) * rows.X.shape[1] > _AFFORDABLE_CELLS):
        directions = Directions(basis.vectors / xp.sqrt(spectrum.values), scaled)
        spectrum = replace(spectrum, floor=0.0) if trusted else spectrum
        lossy = greatest > _LOSSY_CONDITION * least
        return Factorisation(totals, multipliers, spectrum, directions, misfit, basis, lossy=lossy)
    left, null, values, right, _ = _reveal_rank(Z.dense(), totals, multipliers)
    if constant is not None:
        unit = (constant / xp.linalg.vector_norm(constant))[:, None]
        null = null - unit @ (unit.T @ null)
    basis = StoredBasis.of(left, null, Y)
    spectrum = basis.spectrum(values**2, Y, rows.intercept)
    return Factorisation(totals, multipliers, spectrum, Directions(right), misfit, basis)
