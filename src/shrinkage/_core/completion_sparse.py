"""Nuclear-norm completion that touches only the observed cells.

α‖L‖_* is the least (α/2)(‖A‖² + ‖B‖²) with L = ABᵀ, so ridge regressions for A and for B alternate.
Directions in which the residual's singular value exceeds α join L, and spent ones leave it.
"""

import math

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from shrinkage._core.arrays import TINY, Host
from shrinkage._core.completion import Completion, LowRank, certified
from shrinkage._core.linalg import svd
from shrinkage._core.observed import Cells, ridge_rows, with_values

_NEW_DIRECTIONS = 12
_RISK = 1e-6
_MARGINS = np.geomspace(1e-12, 1, 200)


def spectral_norm(matrix: Cells, rng: np.random.Generator, accuracy: float) -> float:
    """An upper bound on σ_max, by Lanczos on A = matrixᵀ matrix from a random start v.

    Near the optimum the top singular values crowd together, and a small Ritz residual proves only
    that one of them is close. But the next Lanczos vector p(A)v has length 1, so p(σ²_max) is at
    most 1/|γ|, with γ the part of v along the top direction. Only a tiny γ can defeat the bound.
    """
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    basis = np.zeros((min(tall.shape[1], 300), tall.shape[1]))
    vector = rng.standard_normal(tall.shape[1])
    diagonal: list[float] = []
    lengths = [float(np.linalg.norm(vector))]
    for step in range(len(basis)):
        basis[step] = vector / lengths[-1]
        vector = tall.T @ (tall @ basis[step])
        diagonal.append(float(basis[step] @ vector))
        for _ in range(2):
            vector -= (basis[: step + 1] @ vector) @ basis[: step + 1]
        lengths.append(float(np.linalg.norm(vector)))
        roots = eigvalsh_tridiagonal(diagonal, lengths[1:-1])
        top = float(roots[-1])
        if lengths[-1] <= 1e-13 * top:
            return math.sqrt(top) * (1 + 1e-12)
        # p(t) = Π(t − roots) / Π lengths, and |γ| < risk/√size has a chance below the risk.
        level = np.log(lengths[1:]).sum() + math.log(math.sqrt(len(vector)) / _RISK)
        bounds = top * (1 + _MARGINS)
        bound = bounds[np.log(bounds[:, None] - roots).sum(axis=1) >= level].min(initial=np.inf)
        if bound <= top * (1 + accuracy):
            break
    return math.sqrt(bound)


class SparseSolver:
    """Holds at most `most` directions, and stops short if α needs more."""

    def __init__(self, cells: Cells, most: int, seed: int) -> None:
        self.cells, self.columns = cells, Cells(cells.T)
        self.pattern = with_values(cells, np.ones(cells.nnz))
        self.most, self.rng = most, np.random.default_rng(seed)
        self.probes = np.zeros((cells.shape[1], 0))

    def largest_alpha(self) -> float:
        return spectral_norm(self.cells, self.rng, 1e-6)

    def _sweep(self, matrix: LowRank, alpha: float) -> LowRank:
        if not matrix.rank:
            return matrix
        left = ridge_rows(self.cells, matrix.factors, alpha)
        return LowRank.of_product(left, ridge_rows(self.columns, left, alpha))

    def _best_moves(self, left: Host, right: Host, slopes: Host, alpha: float) -> Host:
        """The exact line search along each uvᵀ, whose slope is uᵀ residual v."""
        curvatures = np.einsum("ik,ik->k", left**2, self.pattern @ right**2)
        return (slopes - alpha) / np.maximum(curvatures, math.sqrt(TINY))

    def _outside(self, residual: Cells, matrix: LowRank, count: int) -> LowRank:
        """The residual's leading triplets beyond L's directions, continuing from the last ones."""
        right = self.rng.standard_normal((residual.shape[1], count))
        right /= math.sqrt(len(right))
        right[:, : self.probes.shape[1]] *= 0.1
        right[:, : self.probes.shape[1]] += self.probes[:, :count]
        for _ in range(3):
            right -= matrix.right @ (matrix.right.T @ right)
            left = residual @ right
            left -= matrix.left @ (matrix.left.T @ left)
            triplets = LowRank.of_product(left, np.eye(left.shape[1]))
            right = residual.T @ triplets.left
        right -= matrix.right @ (matrix.right.T @ right)
        self.probes, values, turn = svd(right)
        return LowRank(triplets.left @ turn, values, self.probes)

    def _adjusted(self, matrix: LowRank, residual: Cells, new: LowRank, alpha: float) -> LowRank:
        """Resize the weakest directions, which ridge steps barely move, and add the new ones."""
        slopes = np.einsum("ik,ik->k", matrix.left, residual @ matrix.right)
        left, right = np.hstack([matrix.left, new.left]), np.hstack([matrix.right, new.right])
        moves = self._best_moves(left, right, np.concatenate([slopes, new.values]), alpha)
        values = np.concatenate([matrix.values, np.zeros(new.rank)]) + moves
        kept = np.flatnonzero(values > 0)[: self.most]
        return LowRank(left[:, kept], values[kept], right[:, kept])

    def solve(self, alpha: float, start: LowRank, tol: float, max_iter: int) -> Completion:
        matrix, x, side = start, self.cells.data, min(self.cells.shape)
        for step in range(1, max_iter + 1):
            matrix = self._sweep(matrix, alpha)
            residual, room = matrix.residual(self.cells), self.most - matrix.rank
            new = self._outside(residual, matrix, min(_NEW_DIRECTIONS, side - matrix.rank))
            if room > _NEW_DIRECTIONS and np.count_nonzero(new.values > alpha) == _NEW_DIRECTIONS:
                new = self._outside(residual, matrix, min(room + 1, side - matrix.rank))
            last = step == max_iter or np.count_nonzero(new.values > alpha) > room
            # Lanczos is dear, so it waits until a cheap lower bound on the norm allows success.
            inside = svd(residual @ matrix.right)[1] if matrix.rank else np.zeros(0)
            norm = float(np.concatenate([inside, new.values]).max(initial=0))
            result = certified(matrix, x, residual.data, norm, alpha, tol, step)
            if result.certificate.converged or last:
                norm = max(norm, spectral_norm(residual, self.rng, tol / 4))
                result = certified(matrix, x, residual.data, norm, alpha, tol, step)
                if result.certificate.converged or last:
                    break
            matrix = self._adjusted(matrix, residual, new, alpha)
        return result
