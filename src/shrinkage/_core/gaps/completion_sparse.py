"""Nuclear-norm completion that touches only the observed cells.

α‖L‖_* is the least (α/2)(‖A‖² + ‖B‖²) with L = ABᵀ, so ridge regressions for A and for B alternate.
Directions in which the residual's singular value exceeds α join L, and spent ones leave it.
"""

import math

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal
from scipy.optimize import nnls

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.base.linalg import eigh, gram, svd
from shrinkage._core.gaps.completion import Completion, LowRank, certified
from shrinkage._core.gaps.observed import Cells, overlaps, ridge_rows

_NEW_DIRECTIONS = 12
_RISK = 1e-6
_MARGINS = np.geomspace(1e-12, 1, 200)


def norm_bound(matrix: Cells, rng: np.random.Generator, accuracy: float) -> float:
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


def _ahead(factors: Host, earlier: Host, momentum: float) -> Host:
    """Factors B carried on from the earlier ones along BBᵀ, in which the problem is convex."""
    if not (momentum and factors.size):
        return factors
    both, rank = np.hstack([factors, earlier]), factors.shape[1]
    basis, triangle = np.linalg.qr(both)
    weights = np.where(np.arange(both.shape[1]) < rank, 1 + momentum, -momentum)
    values, turn = (part[..., -rank:] for part in eigh((triangle * weights) @ triangle.T))
    return basis @ (turn[:, values > 0] * np.sqrt(values[values > 0]))


def _leading(residual: Cells, guesses: Host, count: int) -> LowRank:
    """The residual's leading triplets, by one block Krylov step from guessed right vectors.

    They mix L's directions with others, and it is the mixtures that ridge steps are slow to find.
    """
    basis = np.linalg.qr(np.hstack([guesses, residual.T @ (residual @ guesses)]))[0]
    right = basis @ eigh(gram(residual @ basis))[1][:, -count:]
    return LowRank.of_product(residual @ right, right)


class SparseSolver:
    """Holds at most `most` directions, and stops short if α seems to need more.

    The first steps overstate that need, so it is believed only after `patience` of them.
    """

    def __init__(self, cells: Cells, most: int, seed: int, patience: int = 5) -> None:
        self.cells, self.columns = cells, Cells(cells.T)
        self.most, self.patience, self.rng = most, patience, np.random.default_rng(seed)
        self.probes = np.zeros((cells.shape[1], 0))

    def largest_alpha(self) -> float:
        return norm_bound(self.cells, self.rng, 1e-6)

    def _sweep(self, factors: Host, alpha: float) -> LowRank:
        if not factors.shape[1]:
            return LowRank.zero(self.cells.shape)
        left = ridge_rows(self.cells, factors, alpha)
        return LowRank.of_product(left, ridge_rows(self.columns, left, alpha))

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
        """The best sizes for the old directions, which ridge steps barely resize, and the new.

        The new ones all chase the same few large residuals, so sized one by one they overshoot.
        """
        left, right = np.hstack([matrix.left, new.left]), np.hstack([matrix.right, new.right])
        slopes = np.einsum("ik,ik->k", left, residual @ right) - alpha
        curvature = overlaps(self.columns, right, left)
        curvature += (1e-12 * np.trace(curvature) + TINY) * np.eye(len(slopes))
        root = np.linalg.cholesky(curvature)
        target = matrix.values @ root[: matrix.rank] + np.linalg.solve(root, slopes)
        values = nnls(root.T, target, maxiter=30 * len(slopes))[0]
        kept = np.argsort(-values)[: min(np.count_nonzero(values), self.most)]
        return LowRank(left[:, kept], values[kept], right[:, kept])

    def solve(self, alpha: float, start: LowRank, tol: float, max_iter: int) -> Completion:
        x, side = self.cells.data, min(self.cells.shape)
        factors = earlier = start.factors
        run, previous = 0, math.inf
        for step in range(1, max_iter + 1):
            matrix = self._sweep(_ahead(factors, earlier, max(run - 1, 0) / (run + 2)), alpha)
            residual, room = matrix.residual(self.cells), self.most - matrix.rank
            new = self._outside(residual, matrix, min(_NEW_DIRECTIONS, side - matrix.rank))
            if room > _NEW_DIRECTIONS and np.count_nonzero(new.values > alpha) == _NEW_DIRECTIONS:
                new = self._outside(residual, matrix, min(room + 1, side - matrix.rank))
            crowded = np.count_nonzero(new.values > alpha) > room
            last = step == max_iter or (crowded and step > self.patience)
            count = max(int(np.count_nonzero(new.values > alpha)), _NEW_DIRECTIONS)
            mixed = _leading(residual, np.hstack([matrix.right, new.right]), count)
            if count <= room:  # Otherwise L's own directions would be dropped for the mixtures.
                new = mixed
            # Lanczos is dear, so it waits until a cheap lower bound on the norm allows success.
            norm = float(mixed.values.max(initial=0))
            result = certified(matrix, x, residual.data, norm, alpha, tol, step)
            if result.certificate.converged or last:
                norm = max(norm, norm_bound(residual, self.rng, tol / 4))
                result = certified(matrix, x, residual.data, norm, alpha, tol, step)
                if result.certificate.converged or last:
                    break
            # Momentum restarts when it has carried the point uphill.
            run = run + 1 if result.certificate.objective < previous else 0
            previous, earlier = result.certificate.objective, factors
            factors = self._adjusted(matrix, residual, new, alpha).factors
        return result
