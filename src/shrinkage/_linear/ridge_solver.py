"""Ridge regression: minimise Σ wᵢ‖yᵢ − b − xᵢW‖² + α‖W‖².

`fit_ridge` factorises the rows once, chooses alpha from that factorisation, and shrinks its
spectrum. The fit comes with a duality certificate and with the posterior of W.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import Certificate, certify
from shrinkage._data.dataset import ColumnStats, Dataset, QRFactor, centre_on
from shrinkage._linear.factorisation import (
    Directions,
    Factorisation,
    Spectrum,
    cores_for_passes,
    factorise,
    from_qr_factor,
)
from shrinkage._linear.selection import (
    REFIT_OVERHEAD,
    AlphaChoice,
    AlphaSearch,
    CrossValidation,
    FoldPath,
    choose,
    choose_from_spectrum,
    refit_path,
)
from shrinkage._utils.arrays import (
    TINY,
    Array,
    column_squares,
    from_numpy,
    namespace,
    reciprocal,
    row_blocks,
    take,
)
from shrinkage._utils.errors import InputError


@dataclass(frozen=True)
class RidgeFit:
    """coef (d × t) and intercept (t) are in the units of X."""

    coef: Array
    intercept: Array
    choice: AlphaChoice
    certificate: Certificate
    posterior: "LinearPosterior | IsotropicPosterior"


def fit_ridge(rows: Dataset, search: AlphaSearch, scale: bool = False) -> RidgeFit:
    # Folds take large products of their own, which are quicker on all of BLAS's threads.
    with nullcontext() if search.folds else cores_for_passes(rows):
        return _fit_ridge(rows, search, scale)


def _fit_ridge(rows: Dataset, search: AlphaSearch, scale: bool) -> RidgeFit:
    factors = factorise(rows, scale)
    assert factors.basis is not None

    def refit(train: NDArray, test: NDArray) -> FoldPath:
        part = factorise(rows[train], multipliers=factors.multipliers)
        points, targets = part.new_rows(rows[test])
        singular = namespace(rows.Y).sqrt(part.spectrum.values)
        products = part.directions.coordinates(points) * singular
        return refit_path(part.spectrum, products, targets)

    # Operations for a Gram matrix and its eigendecomposition, and overheads for each row and fit.
    order = min(rows.X.shape)
    cost = order**2 * (max(rows.X.shape) + 10 * order) + 500 * len(rows) + REFIT_OVERHEAD
    cv = CrossValidation(rows, factors.spectrum, factors.basis, search.folds, refit, cost)
    return solve(factors, choose(cv, search))


def fit_summary(summary: QRFactor, search: AlphaSearch, scale: bool = False) -> RidgeFit:
    """The same fit from the QR factor of the rows, which gives no held-out residuals."""
    stats = summary.stats
    factors = from_qr_factor(summary, stats.multipliers(scale))
    if search.degrees_of_freedom is not None:  # Later rows may yet raise the rank.
        dof = min(search.degrees_of_freedom, factors.spectrum.rank)
        search = replace(search, degrees_of_freedom=dof)
    return solve(factors, choose_from_spectrum(factors.spectrum, search, stats.count, stats.weight))


def shrunk_weights(factors: Factorisation, alpha: NDArray) -> Array:
    """W = V diag(σ/(σ² + α)) UᵀY."""
    return factors.shrunk(factors.spectrum.inverse(alpha))


def solve(factors: Factorisation, choice: AlphaChoice) -> RidgeFit:
    spectrum, alpha = factors.spectrum, choice.alpha
    weights = factors.solved(spectrum.inverse(alpha), from_numpy(alpha, spectrum.values))
    posterior = LinearPosterior(
        factors.stats, factors.multipliers, factors.directions, spectrum, alpha
    )
    certificate = _certificate(factors, weights, alpha)
    return RidgeFit(*factors.in_data_units(weights), choice, certificate, posterior)


def _certificate(factors: Factorisation, weights: Array, alpha: NDArray) -> Certificate:
    """The dual point R/α lies ‖g‖²/α below the objective, for residuals R and g = ZᵀR − αW.

    Where α is 0, or too small for that to survive rounding, the dual point is taken from the
    residuals after a Newton step, which lies gᵀ(ZᵀZ + αI)⁻¹g below.
    """
    xp, penalty = namespace(weights), from_numpy(alpha, weights)
    squares, gradient = factors.descent(weights, penalty)
    objective = float(xp.sum(squares + penalty * column_squares(weights)))
    baseline = float(xp.sum(factors.stats.y_squares))
    if np.all(alpha > 0):
        gap = float(xp.sum(column_squares(gradient) / penalty))
        plain = certify(objective, objective - gap, baseline, tolerance=1e-12)
        if plain.converged:
            return plain
    along = factors.directions.along(gradient)
    gap = float(xp.sum(along**2 * factors.spectrum.inverse(alpha)))
    if factors.spectrum.floor:  # Directions too weak to resolve were dropped, not shown to be null.
        across = column_squares(gradient - factors.directions.combine(along))
        gap += float(xp.sum(across / xp.clip(penalty, min=1e-4 * factors.spectrum.floor)))
    return certify(objective, objective - gap, baseline)


@dataclass(frozen=True)
class LinearPosterior:
    """What a fit keeps of its factorisation: enough for standard deviations, and to add rows."""

    stats: ColumnStats
    multipliers: Array
    directions: Directions
    spectrum: Spectrum
    alpha: NDArray

    @property
    def residual_dof(self) -> NDArray:
        return self.spectrum.residual_dof(self.alpha) + self.stats.repeats - self.stats.count

    def std(self, X: Array) -> Array:
        """√(noise · (1 + 1/n + zᵀ(ZᵀZ + αI)⁻¹z)) for each row and target."""
        spectrum, stats, alpha = self.spectrum, self.stats, self.alpha
        xp, inverse = namespace(spectrum.values), spectrum.inverse(alpha)
        noise = spectrum.residual_squares_at(alpha) / np.maximum(self.residual_dof, TINY)
        constant = (stats.repeats + stats.intercept) / stats.weight
        # Along directions in which no training row varies, the variance is the prior's, noise/α.
        # At α = 0 that has a finite limit only if the fit interpolates.
        finite = (alpha > 0) | (spectrum.rank >= spectrum.dimension)
        prior = from_numpy(finite / spectrum.positive(alpha), inverse)

        def variance(block: slice) -> Array:
            points = centre_on(take(X, block), stats.x_mean, None).scaled(self.multipliers)
            squares, length = self.directions.coordinates(points) ** 2, points.row_squares()
            beyond = length - xp.sum(squares, axis=1)
            beyond = xp.where(beyond > 1e-8 * length, beyond, 0.0)[:, None]
            return from_numpy(noise, inverse) * (constant + squares @ inverse + prior * beyond)

        return xp.sqrt(xp.concat([variance(block) for block in row_blocks(*X.shape)]))

    def summary(self) -> QRFactor:
        spectrum = self.spectrum
        units = reciprocal(self.multipliers, self.multipliers > 0)
        root = self.directions.root(spectrum.values).T * units
        return QRFactor(self.stats, root, spectrum.projected, spectrum.outside)

    def without_rows(self) -> "LinearPosterior | IsotropicPosterior":
        """For a model file. The directions of wide data would reveal its rows."""
        stats, spectrum = self.stats, self.spectrum
        if not stats.is_wide:
            return self
        squares = spectrum.residual_squares_at(self.alpha)
        dof = spectrum.residual_dof(self.alpha)
        noise = squares / np.maximum(self.residual_dof, TINY) * stats.repeats / stats.weight
        # Generalised cross-validation estimates the error on a row of the usual length.
        error = squares / stats.weight / np.maximum(dof / stats.count, 1e-150) ** 2
        length = float(stats.x_squares @ self.multipliers**2) / stats.weight or 1.0
        growth = np.maximum(error - noise, 0) / length
        return IsotropicPosterior(stats.x_mean, self.multipliers, noise, growth, self.residual_dof)


@dataclass(frozen=True)
class IsotropicPosterior:
    """A row's predictive variance is `noise` + `growth` ‖z‖², whatever its direction."""

    mean: Array
    multipliers: Array
    noise: NDArray
    growth: NDArray
    residual_dof: NDArray

    def std(self, X: Array) -> Array:
        def lengths(block: slice) -> Array:
            return centre_on(take(X, block), self.mean, None).scaled(self.multipliers).row_squares()

        squares = np.concatenate([lengths(block) for block in row_blocks(*X.shape)])
        return np.sqrt(self.noise + np.outer(squares, self.growth))

    def summary(self) -> QRFactor:
        raise InputError(
            "partial_fit cannot continue this model, which has no QR factor. The iterative solver "
            "makes none: fit with solver='exact'. A file omits that of a model with more columns "
            "than rows, since it would reveal those rows: keep such a model with pickle."
        )

    def without_rows(self) -> "IsotropicPosterior":
        return self
