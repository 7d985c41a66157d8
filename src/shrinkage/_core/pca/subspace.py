"""A fitted subspace as a Gaussian model: its own variance on each axis, and even noise off it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import (
    TINY,
    Array,
    Host,
    as_float64,
    identity,
    like,
    namespace,
    row_blocks,
    row_squares,
    spans,
    take,
    to_host,
)
from shrinkage._core.base.linalg import RESOLVABLE
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.data.rows import centre_on
from shrinkage._core.data.summaries import Totals


def _by_blocks(function: Callable[[Array], Array], X: Array, reference: Array) -> Array:
    """Apply a function of rows without ever holding a centred copy of all of X."""
    blocks = spans(X.shape[0], 2**14) if sparse.issparse(X) else row_blocks(*X.shape)
    return namespace(reference).concat(parallel_map(lambda b: function(take(X, b)), blocks))


def codes_of(X: Array, mean: Array, encoder: Array) -> Array:
    """(X − mean) encoder."""
    return _by_blocks(lambda part: centre_on(part, mean, None).times(encoder), X, mean)


def squared_misses(X: Array, mean: Array, units: Array, encoder: Array, decoder: Array) -> Array:
    """‖((x − mean) − (x − mean) encoder decoder) units‖² for each row x."""
    decoder = decoder * units

    def of_dense(part: Array) -> Array:
        centred = as_float64(part) - mean
        return row_squares(centred * units - (centred @ encoder) @ decoder)

    if not sparse.issparse(X):
        return _by_blocks(of_dense, X, mean)
    overlap = decoder @ decoder.T

    def of_sparse(part: Array) -> Array:
        Z = centre_on(part, mean, None)
        codes, scaled = Z.times(encoder), Z.scaled(units)
        lengths = scaled.row_squares()
        misses = lengths + (codes * (codes @ overlap - 2 * scaled.times(decoder.T))).sum(axis=1)
        cancelled = np.flatnonzero(misses < 1e-6 * lengths)
        for few in row_blocks(len(cancelled), X.shape[1], fewest=1):
            misses[cancelled[few]] = of_dense(part[cancelled[few]].toarray())
        return misses

    return _by_blocks(of_sparse, X, mean)


@dataclass(frozen=True)
class Subspace:
    """components (k × d) are orthonormal axes of (X − mean) units, with sums of squares `values`.

    A value of 0 marks an axis along which the data did not vary. `left` is what the others miss.
    """

    totals: Totals
    units: Array
    components: Array
    values: Host
    left: float

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.values))

    @property
    def _divisor(self) -> float:
        """n − 1, in units of weight."""
        repeats = self.totals.repeats
        return self.totals.weight * max(repeats - 1, 1) / repeats

    @property
    def variances(self) -> Host:
        return self.values / self._divisor

    @property
    def shares(self) -> Host:
        return self.values / max(self.values.sum() + self.left, TINY)

    @property
    def noise_variance(self) -> float:
        """The mean of the remaining min(n, d) − k variances, as scikit-learn defines it."""
        remaining = min(self.totals.repeats, self.units.shape[0]) - len(self.values)
        return self.left / self._divisor / remaining if remaining > 0 else 0.0

    def _spreads(self, whiten: bool) -> Host:
        return np.sqrt(self.variances) if whiten else np.ones(len(self.values))

    def transform(self, X: Array, whiten: bool = False) -> Array:
        """Whitening gives 0 on an axis that has no variance."""
        spreads = self._spreads(whiten)
        factors = like((spreads > 0) / np.where(spreads > 0, spreads, 1), self.units)
        return codes_of(X, self.totals.x_mean, self.components.T * self.units[:, None] * factors)

    def inverse_transform(self, codes: Array, whiten: bool = False) -> Array:
        codes = as_float64(codes) * like(self._spreads(whiten), self.units)
        return codes @ (self.components / self.units) + self.totals.x_mean

    def _misses(self, X: Array, count: int, units: Array) -> Array:
        axes = self.components[:count, :]
        encoder, decoder = (axes * self.units).T, axes / self.units
        return squared_misses(X, self.totals.x_mean, units, encoder, decoder)

    def reconstruction_error(self, X: Array, whiten: bool = False) -> Array:
        """In the units of X."""
        ones = namespace(self.units).ones_like(self.units)
        return self._misses(X, self.rank if whiten else len(self.values), ones)

    def _at_least_rounding(self, variance: float) -> float:
        """Data that lie exactly in the subspace still have their rounding for noise."""
        sizes = to_host(self.totals.x_magnitudes * self.units) * self.totals.precision
        rounding = float(sizes @ sizes + RESOLVABLE * self.values[0]) / self._divisor
        return max(variance, rounding) or 1.0

    def _squared_distances(self, X: Array, noise: float) -> Array:
        within = row_squares(self.transform(X, whiten=True))
        if self.rank == self.units.shape[0]:
            return within
        return within + self._misses(X, self.rank, self.units) / noise

    def outlier_score(self, X: Array) -> Array:
        """The Mahalanobis distance, with what was left shared among all other directions."""
        varying = int((to_host(self.totals.x_squares) > 0).sum())
        noise = self._at_least_rounding(self.left / self._divisor / max(varying - self.rank, 1))
        return namespace(self.units).sqrt(self._squared_distances(X, noise))

    def log_likelihood(self, X: Array) -> Array:
        noise, width = self._at_least_rounding(self.noise_variance), self.units.shape[0]
        volume = np.log(self.variances[: self.rank]).sum() + (width - self.rank) * math.log(noise)
        volume += width * math.log(2 * math.pi) - 2 * np.log(to_host(self.units)).sum()
        return -(self._squared_distances(X, noise) + float(volume)) / 2

    def covariance(self, power: int) -> Array:
        """The model's covariance (d × d) in the units of X or, with a power of −1, its inverse."""
        axes, width = self.components[: self.rank, :], self.units.shape[0]
        matrix = (axes.T * like(self.variances[: self.rank] ** power, axes)) @ axes
        if self.rank < width:
            noise = self._at_least_rounding(self.noise_variance)
            matrix += noise**power * (identity(width, axes) - axes.T @ axes)
        return matrix * (self.units * self.units[:, None]) ** -power
