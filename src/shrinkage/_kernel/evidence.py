"""The marginal likelihood of a radial kernel's Gaussian process, and its derivatives.

The distance is Σⱼ relevanceⱼ |sⱼ − tⱼ|^power, so a column's relevance is its bandwidth^−power, and
0 drops it.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkage._data.dataset import Dataset
from shrinkage._kernel.exact import KernelInverse
from shrinkage._kernel.kernels import FLOAT32_FLOOR, Radial, pairwise, weighted_column_sums
from shrinkage._utils.arrays import (
    Array,
    as_float64,
    as_type_of,
    evenly_spaced,
    from_numpy,
    namespace,
    reciprocal,
    row_blocks,
    to_numpy,
)

# From this many rows float32 halves the time, and from this alpha it has digits enough.
_FLOAT32_ROWS, _FLOAT32_ALPHA = 400, 3e-3
# Rule of thumb: the curvature only scales a step, so this many of the targets stand for them all.
_CURVATURE_TARGETS = 3


@dataclass(frozen=True)
class Evidence:
    """A block of rows under one kernel and alpha, with the signal's variance at its best.

    `loss` is (t log det + t m log ⟨Y, G̃Y⟩)/2, for m = n − 1. `dual` is A = G̃Y, and `fit` is ⟨Y, A⟩.
    """

    rows: Dataset
    power: int
    alpha: float
    loss: float
    fit: float
    dual: Array
    inverse: KernelInverse
    decay: Array

    @classmethod
    def of(cls, rows: Dataset, radial: Radial, relevance: NDArray, alpha: float) -> "Evidence":
        xp, (count, targets) = namespace(rows.Y), rows.Y.shape
        points, Y = (
            rows.X * from_numpy(relevance ** (1 / radial.power), rows.X),
            rows.centred_targets(),
        )
        # Units would shift the loss by a constant, and could overflow float32.
        max_weight = float(xp.max(rows.all_weights))
        alpha, Y = alpha / max_weight, Y / (float(xp.max(xp.abs(Y))) or 1.0)
        in_float32 = count >= _FLOAT32_ROWS and alpha >= _FLOAT32_ALPHA
        in_float32 = in_float32 and float(xp.max(abs(points))) < 1e12
        matrix = pairwise(points, points, radial.power)
        matrix = xp.astype(matrix, xp.float32) if in_float32 else matrix
        roots, Y = as_type_of(rows.root_weights / max_weight**0.5, matrix), as_type_of(Y, matrix)
        decay = xp.empty_like(matrix)
        for block in row_blocks(count, 4 * count, fewest=16):
            values = radial.value(matrix[block, :])
            rates = radial.decay(matrix[block, :], values)
            if in_float32:
                values = xp.maximum(values, FLOAT32_FLOOR)
            if rows.weights is not None:
                products = roots[block][:, None] * roots
                values, rates = values * products, rates * products
            matrix[block, :], decay[block, :] = values, rates
        inverse = KernelInverse.of(matrix, alpha, roots if rows.intercept else None)
        dual = inverse.times(Y)
        fit, dimension = float(xp.sum(Y * dual)), count - rows.intercept
        loss = inverse.log_determinant() + dimension * math.log(fit) if fit > 0 else 0.0
        return cls(rows, radial.power, alpha, targets * loss / 2, fit, dual, inverse, decay)

    @property
    def _precision(self) -> float:
        """One over the signal's variance."""
        return (len(self.rows) - self.rows.intercept) / self.fit

    def residuals(self) -> NDArray:
        """Leave-one-out, weighted, and in units of the largest target."""
        diagonal = self.inverse.diagonal()[:, None]
        return to_numpy(as_float64(self.dual * reciprocal(diagonal, diagonal > 0)))

    def gradient(self) -> NDArray:
        """By log α, then by each relevance: ⟨t G̃ − t m AAᵀ/⟨Y, A⟩, dK⟩/2."""
        xp, (count, targets), dual = namespace(self.dual), self.dual.shape, self.dual
        if self.fit <= 0:
            return np.zeros(1 + self.rows.width)
        weights, scaled = self.inverse.dense(), dual * self._precision
        by_alpha = self.alpha * float(xp.sum(xp.linalg.diagonal(weights)) - xp.sum(scaled * dual))
        for block in row_blocks(count, 4 * count, fewest=16):
            weights[block, :] -= xp.tensordot(scaled[block, :], dual.T, axes=1)
            weights[block, :] *= self.decay[block, :]
        sums = weighted_column_sums(self.rows.X, as_float64(weights), self.power)
        return targets / 2 * np.r_[by_alpha, -to_numpy(sums)]

    def curvature(self) -> NDArray:
        """The average of the observed and expected information, in the order of `gradient`.

        It is the Gram matrix of the vectors dK·A under G̃, so unlike either it needs no n³ product.
        """
        xp, targets, size = namespace(self.dual), self.dual.shape[1], 1 + self.rows.width
        total, along = np.zeros((size, size)), np.zeros(size)
        if self.fit <= 0:
            return total
        some = evenly_spaced(targets, _CURVATURE_TARGETS)
        for target in some:
            dual = self.dual[:, target : target + 1]
            changes = xp.concat([self.alpha * dual, -self._changes(dual)], axis=1)
            image = as_float64(self.inverse.whiten(changes))
            total += to_numpy(image.T @ image)
            along += to_numpy(dual.T @ changes)[0]
        total -= np.outer(along, along) * targets / len(some) / self.fit
        return total * self._precision * targets**2 / (2 * len(some))

    def _changes(self, dual: Array) -> Array:
        """Σₖ decayᵢₖ |Xᵢⱼ − Xₖⱼ|^power dualₖ, n × d."""
        xp, X = namespace(dual), as_type_of(self.rows.X, dual)
        if self.power == 2:
            sums, width = self.decay @ xp.concat([dual, X * dual, X * X * dual], axis=1), X.shape[1]
            return X * (X * sums[:, :1] - 2 * sums[:, 1 : 1 + width]) + sums[:, 1 + width :]
        columns = xp.unstack(X, axis=1)
        return xp.concat([(abs(x[:, None] - x) * self.decay) @ dual for x in columns], axis=1)
