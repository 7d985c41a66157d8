"""A factorised least-squares problem, and everything that follows from shrinking its spectrum."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from shrinkage._core.base.arrays import TINY, Array, Host, column_squares, like, to_host
from shrinkage._errors import InputError


@dataclass(frozen=True)
class Spectrum:
    """The weighted, centred Gram matrix is U diag(values) Uᵀ, with U (n × r) orthonormal.

    values: λ = σ², positive (r). projected: UᵀY (r × t). outside: what U misses of ‖Y‖² (t).
    dimension: the number of rows, less one for an intercept.
    floor: the strength below which rounding in the factorisation would show.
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
        values = to_host(self.values)
        return (float(values.min()), float(values.max())) if self.rank else (1.0, 1.0)

    def positive(self, alphas: Host) -> Host:
        """0 becomes a strength that changes no coefficient, yet resolves every 0/0 to its limit."""
        return np.where(alphas > 0, alphas, 1e-30 * self.extent[0])

    def inverse(self, alphas: Host) -> Array:
        """1/(λ + α), r × k."""
        return 1 / (self.values[:, None] + like(alphas, self.values))

    def removed(self, alphas: Host) -> Array:
        """α/(λ + α), the share of each direction that ridge leaves in the residual, r × k."""
        return self.inverse(alphas) * like(self.positive(alphas), self.values)

    def _sum(self, factors: Array) -> Host:
        """Σⱼ factorsⱼₖ projectedⱼₜ², k × t."""
        return to_host(factors.T @ self.projected**2)

    def degrees_of_freedom(self, alphas: Host) -> Host:
        return to_host(self.values @ self.inverse(alphas))

    def residual_freedom(self, alphas: Host) -> Host:
        """dimension − degrees of freedom, without the cancellation."""
        return max(self.dimension - self.rank, 0) + to_host(self.removed(alphas)).sum(axis=0)

    def residual_squares(self, alphas: Host) -> Host:
        return to_host(self.outside) + self._sum(self.removed(alphas) ** 2)

    def residual_squares_at(self, alpha: Host) -> Host:
        """With one strength for each target."""
        return to_host(self.outside + column_squares(self.removed(alpha) * self.projected))

    def squared_norms(self, alphas: Host) -> Host:
        """‖W‖², k × t."""
        inverse = self.inverse(alphas)
        return self._sum(self.values[:, None] * inverse * inverse)

    def gcv(self, alphas: Host, rows: int, weight: float) -> Host:
        """Generalised cross-validation: leave-one-out with every leverage at the mean, k × t."""
        spare = np.maximum(self.residual_freedom(alphas) / rows, 1e-150)
        return self.residual_squares(alphas) / weight / spare[:, None] ** 2

    def negative_log_evidence(self, alphas: Host) -> Host:
        """−log marginal likelihood per row, each target's noise variance at its best, k × t."""
        dimension = max(self.dimension, 1)
        removed = self.removed(alphas)
        variance = np.maximum((to_host(self.outside) + self._sum(removed)) / dimension, TINY)
        volume = -np.log(to_host(removed)).sum(axis=0) / dimension
        return (np.log(2 * math.pi * variance) + 1 + volume[:, None]) / 2

    def grid(self, per_decade: int) -> Host:
        """Strengths from negligible to overwhelming, sparse where little changes.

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

    def alpha_for_freedom(self, freedom: float) -> float:
        if freedom > self.rank:
            raise InputError(
                f"degrees_of_freedom={freedom} is more than the rank of the data, {self.rank}."
            )
        if freedom == self.rank:
            return 0.0
        return self._root(lambda alphas: self.degrees_of_freedom(alphas)[0] - freedom)

    def alpha_for_norm(self, bound: float, targets: slice) -> float:
        """The least strength at which the targets' coefficients have a norm of at most `bound`."""

        def excess(alphas: Host) -> float:
            return math.sqrt(self.squared_norms(alphas)[0, targets].sum()) - bound

        return 0.0 if excess(np.zeros(1)) <= 0 else self._root(excess)

    def _root(self, excess: Callable[[Host], float]) -> float:
        """Where a decreasing function of the strength crosses zero."""

        def at(log_alpha: float) -> float:
            return excess(np.array([math.exp(log_alpha)]))

        low, high = (math.log(value) for value in self.extent)
        if at(low - 40) <= 0:
            return math.exp(low - 40)
        while at(high) > 0:
            high += 10
        return math.exp(brentq(at, low - 40, high, xtol=1e-14))
