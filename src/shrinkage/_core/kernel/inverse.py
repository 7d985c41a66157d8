"""Kernel ridge at one strength, from a Cholesky factor: a tenth the cost of diagonalising."""

import math
from dataclasses import dataclass

from shrinkage._core.base.arrays import (
    Array,
    Host,
    as_float64,
    column_squares,
    namespace,
    spans,
    take,
)
from shrinkage._core.base.cholesky import invert_cholesky, triangular_gram
from shrinkage._core.base.linalg import add_to_diagonal, gram


@dataclass(frozen=True)
class KernelInverse:
    """G̃ = rootᵀroot − pull pullᵀ: the inverse G of K + αI, less G11ᵀG/(1ᵀG1) for an intercept.

    `unit` is root·1 normalised and `mass` is 1ᵀG1. For weighted rows, √w stands for 1.
    """

    root: Array
    unit: Array
    pull: Array
    mass: float

    @classmethod
    def of(cls, matrix: Array, alpha: float, constant: Array | None) -> "KernelInverse":
        """Overwrites `matrix`."""
        add_to_diagonal(matrix, alpha)
        root = invert_cholesky(matrix)
        if constant is None:
            zeros = namespace(root).zeros_like(root[0, :])
            return cls(root, zeros, zeros, 1.0)
        image = root @ constant
        mass = float(image @ image)
        unit = image / mass**0.5
        return cls(root, unit, unit @ root, mass)

    def half(self, Y: Array) -> Array:
        """H with HᵀH = YᵀG̃Y."""
        image = self.root @ Y
        return image - self.unit[:, None] * (self.unit @ image)

    def times(self, Y: Array) -> Array:
        return self.root.T @ self.half(Y)

    def diagonal(self) -> Array:
        return column_squares(self.root) - self.pull**2

    def dense(self) -> Array:
        product = triangular_gram(self.root)
        for block in spans(product.shape[0], 64):
            product[block, :] -= self.pull[block][:, None] * self.pull
        return product

    def log_determinant(self) -> float:
        """log det(K + αI) + log 1ᵀG1: the determinant on the vectors that sum to zero."""
        xp = namespace(self.root)
        logs = xp.sum(xp.log(as_float64(xp.linalg.diagonal(self.root))))
        return math.log(self.mass) - 2 * float(logs)

    def left_out(self, positions: Host, dual: Array) -> Array:
        """The residuals G̃_gg⁻¹ A_g of a group of rows held out together, where A = G̃Y."""
        pull = take(self.pull, positions)
        columns = take(self.root[int(positions.min()) :, :], positions, axis=1)
        inverse_root = invert_cholesky(gram(columns) - pull[:, None] * pull)
        return inverse_root.T @ (inverse_root @ take(dual, positions))
