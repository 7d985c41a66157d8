"""Nuclear-norm completion: minimise ½‖X − L‖² over the observed cells + α‖L‖_*.

The dual maximises ⟨V, X⟩ − ½‖V‖² with V zero in the gaps and σ_max(V) ≤ α. At the optimum V is the
residual, so a residual scaled down to that norm is a feasible point.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.base.linalg import eigh_descending, gram, spectral_norm
from shrinkage._core.gaps.observed import Cells, product_at, spread_out, with_values


@dataclass(frozen=True)
class LowRank:
    """L = left diag(values) rightᵀ, a thin SVD."""

    left: Host
    values: Host
    right: Host

    @classmethod
    def zero(cls, shape: tuple[int, int]) -> Self:
        return cls(np.zeros((shape[0], 0)), np.zeros(0), np.zeros((shape[1], 0)))

    @classmethod
    def of_product(cls, left: Host, right: Host) -> Self:
        """The SVD of left rightᵀ, without the directions that rounding would swamp."""
        basis, triangle = np.linalg.qr(right)
        left = left @ triangle.T
        squares, turn = eigh_descending(gram(left))
        kept = squares > 1e-14 * squares.max(initial=0)
        values, turn = np.sqrt(squares[kept]), turn[:, kept]
        return cls(left @ (turn / values), values, basis @ turn)

    @property
    def rank(self) -> int:
        return len(self.values)

    @property
    def turned(self) -> "LowRank":
        """Lᵀ."""
        return LowRank(self.right, self.values, self.left)

    @property
    def factors(self) -> Host:
        """At the optimum, a row of L is the ridge fit of that row's cells on these, with α."""
        return self.right * np.sqrt(self.values)

    def residual(self, cells: Cells) -> Cells:
        fitted = product_at(cells, self.left, self.right * self.values)
        return with_values(cells, np.subtract(cells.data, fitted, out=fitted))


@dataclass(frozen=True)
class Completion:
    """`dual_scale` times the residual is the dual point that gives the certificate's bound."""

    matrix: LowRank
    certificate: Certificate
    dual_scale: float


def certified(
    matrix: LowRank, x: Host, residual: Host, norm: float, alpha: float, tol: float, steps: int
) -> Completion:
    """`x` and `residual` list the cells, and `norm` is the residual's σ_max."""
    squares, overlap = float(np.vdot(residual, residual)), float(np.vdot(residual, x))
    scale = min(max(overlap, 0.0) / max(squares, TINY), alpha / norm if norm else 1.0)
    objective = squares / 2 + alpha * float(matrix.values.sum())
    bound = scale * overlap - scale**2 * squares / 2
    certificate = certify(objective, bound, float(np.vdot(x, x)) / 2, tol, steps)
    return Completion(matrix, certificate, scale)


def _norm_bound(matrix: Host) -> float:
    return spectral_norm(matrix) * (1 + 1e-12)


class DenseSolver:
    """Accelerated proximal gradient: fill the gaps, shrink the singular values, and repeat."""

    def __init__(self, cells: Cells) -> None:
        self.wide = cells.shape[0] < cells.shape[1]
        self.X, self.observed = spread_out(Cells(cells.T) if self.wide else cells)
        self.gaps = (~self.observed).astype(np.float64)

    def largest_alpha(self) -> float:
        """The least α at which L = 0."""
        return _norm_bound(self.X)

    def _turned(self, matrix: LowRank) -> LowRank:
        return matrix.turned if self.wide else matrix

    def solve(self, alpha: float, start: LowRank, tol: float, max_iter: int) -> Completion:
        start = self._turned(start)
        low_rank = start.left @ (start.right * start.values).T
        ahead, run = low_rank, 0
        for step in range(1, max_iter + 1):
            filled = ahead * self.gaps
            filled += self.X
            squares, right = eigh_descending(gram(filled))
            values = np.sqrt(squares[squares > max(alpha**2, 1e-14 * squares[0])])
            right = right[:, : len(values)]
            left = filled @ (right / values)
            earlier, low_rank = low_rank, np.matmul(left, (right * (values - alpha)).T, out=filled)
            if step % 4 == 0 or step == max_iter:
                residual = (self.X - low_rank) * self.observed
                matrix = self._turned(LowRank(left, values - alpha, right))
                norm = _norm_bound(residual)
                result = certified(matrix, self.X, residual, norm, alpha, tol, step)
                if result.certificate.converged:
                    break
            move = low_rank - earlier
            # Momentum restarts when it has carried the point uphill.
            run = 1 if np.vdot(ahead, move) > np.vdot(low_rank, move) else run + 1
            move *= (run - 1) / (run + 2)
            ahead = np.add(move, low_rank, out=move)
        return result
