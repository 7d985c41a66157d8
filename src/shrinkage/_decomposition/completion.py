"""Nuclear-norm matrix completion: minimise ½‖X − L‖² over the observed cells + α‖L‖_*.

The dual maximises ⟨V, X⟩ − ½‖V‖² with V zero in the missing cells and σ_max(V) ≤ α. At the optimum
V is the residual, so a residual scaled down to that norm is a feasible point.

X is given as `Cells`: a CSR array that stores exactly the observed cells, zeros included. The
operations on those come first, then `DenseSolver` and `SparseSolver`.
"""

import math
import operator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import eigvalsh_tridiagonal
from scipy.optimize import nnls

from shrinkage._base.certificate import Certificate, certify
from shrinkage._utils.arrays import TINY, Array, column_squares, spans
from shrinkage._utils.linalg import (
    NotPositiveDefiniteError,
    TiledCholesky,
    add_to_diagonal,
    eigh,
    eigh_descending,
    gram,
    orthonormalise_against,
    spectral_norm,
    svd,
)
from shrinkage._utils.resources import parallel_map, parallel_reduce

Cells: TypeAlias = sparse.csr_array

# Rule of thumb: more new directions in a step mean fewer steps, but dearer ones.
_NEW_DIRECTIONS = 12
# Rule of thumb: the dense solver's certificate costs about a step, so it skips some.
_CHECK_EVERY = 4
# Rule of thumb: up to this shorter side, a full eigendecomposition is a small part of a dense step.
_SMALL_SIDE = 256
# The chance that `norm_bound` is too low, as the manual states it.
_FAILURE_RATE = 1e-6
# The relative excesses that `norm_bound` tries: from rounding level to 100%, in steps of 15%.
_TRIAL_EXCESSES = np.geomspace(1e-12, 1, 200)
# Rule of thumb that bounds the memory of the Lanczos basis.
_MAX_LANCZOS_STEPS = 300


def cells_where(mask: NDArray, values: NDArray) -> Cells:
    index = np.int32 if mask.size < 2**31 else np.int64
    starts = np.concatenate([[0], np.cumsum(np.count_nonzero(mask, axis=1))]).astype(index)
    columns = np.broadcast_to(np.arange(mask.shape[1], dtype=index), mask.shape)[mask]
    return Cells((values[mask].astype(np.float64), columns, starts), shape=mask.shape)


def observed_cells(X: Array) -> Cells:
    """A copy without the missing values, which are NaN or, in a sparse matrix, not stored."""
    if not sparse.issparse(X):
        return cells_where(~np.isnan(X), X)
    cells = Cells(X, dtype=np.float64, copy=True)
    cells.sum_duplicates()
    missing = np.isnan(cells.data)
    return select(cells, ~missing) if missing.any() else cells


def with_values(cells: Cells, values: NDArray) -> Cells:
    return Cells((values, cells.indices, cells.indptr), shape=cells.shape)


def select(cells: Cells, keep: NDArray) -> Cells:
    starts = cells.indptr - np.searchsorted(np.flatnonzero(~keep), cells.indptr)
    parts = cells.data[keep], cells.indices[keep], starts.astype(cells.indptr.dtype)
    return Cells(parts, shape=cells.shape)


def rows_of(cells: Cells) -> NDArray:
    """Each cell's row."""
    return np.repeat(np.arange(cells.shape[0], dtype=cells.indices.dtype), np.diff(cells.indptr))


def to_dense(cells: Cells) -> tuple[NDArray, NDArray]:
    """The dense values, 0 where missing, and the mask of observed cells."""
    return cells.toarray(), with_values(cells, np.ones(cells.nnz, bool)).toarray()


def column_sums(cells: Cells, values: NDArray | None = None) -> NDArray:
    """Of one value for each cell; by default, the number of cells."""
    return np.bincount(cells.indices, values, cells.shape[1])


def product_at(cells: Cells, left: NDArray, right: NDArray) -> NDArray:
    """left rightᵀ at the stored cells."""
    from shrinkage._decomposition import loops

    left, right, out = np.ascontiguousarray(left), np.ascontiguousarray(right), np.empty(cells.nnz)

    def work(rows: slice) -> None:
        starts = cells.indptr[rows.start : rows.stop + 1]
        loops.sampled_product(starts, cells.indices, left[rows], right, out)

    parallel_map(work, spans(len(left), 8192))
    return out


def row_grams(cells: Cells, rows: slice, factors: NDArray) -> NDArray:
    """factorsᵀ factors over each row's stored columns: rows × k × k."""
    from shrinkage._decomposition import loops

    grams = np.zeros((rows.stop - rows.start, factors.shape[1], factors.shape[1]))
    if grams.size:
        starts = cells.indptr[rows.start : rows.stop + 1]
        loops.row_grams(starts, cells.indices, np.ascontiguousarray(factors), grams)
    return grams


def gram_blocks(rows: int, rank: int) -> list[slice]:
    """Blocks of rows whose `row_grams` take little memory."""
    return spans(rows, min(2**19 // max(rank, 1) ** 2, max(rows // 4, 64)))


def _overlaps(cells: Cells, left: NDArray, right: NDArray) -> NDArray:
    """The inner products, over the stored cells, of the k matrices leftₖ rightₖᵀ: k × k."""
    right = np.ascontiguousarray(right)

    def work(rows: slice) -> NDArray:
        return np.einsum("ik,il,ikl->kl", left[rows], left[rows], row_grams(cells, rows, right))

    return parallel_reduce(work, operator.add, gram_blocks(*left.shape))


def ridge_rows(cells: Cells, factors: NDArray, penalty: float) -> NDArray:
    """For each row x, the u that minimises ‖x − factors u‖² over its cells + penalty‖u‖²."""
    factors = np.ascontiguousarray(factors)
    ridge = penalty * np.eye(factors.shape[1])

    def work(rows: slice) -> NDArray:
        right = (cells[rows] @ factors)[..., None]
        return np.linalg.solve(row_grams(cells, rows, factors) + ridge, right)[..., 0]

    return np.concatenate(parallel_map(work, gram_blocks(cells.shape[0], factors.shape[1])))


def jittered_cholesky(matrix: NDArray) -> NDArray:
    """Of a Gram matrix that may be singular."""
    return np.linalg.cholesky(matrix + (1e-12 * np.trace(matrix) + TINY) * np.eye(len(matrix)))


@dataclass(frozen=True)
class ThinSVD:
    """L = left diag(values) rightᵀ."""

    left: NDArray
    values: NDArray
    right: NDArray

    @classmethod
    def zero(cls, shape: tuple[int, int]) -> Self:
        return cls(np.zeros((shape[0], 0)), np.zeros(0), np.zeros((shape[1], 0)))

    @classmethod
    def of_product(cls, left: NDArray, right: NDArray) -> Self:
        """The SVD of left rightᵀ, without the directions that rounding would swamp."""
        basis, r = np.linalg.qr(right)
        left = left @ r.T
        squares, rotation = eigh_descending(gram(left))
        kept = squares > 1e-14 * squares.max(initial=0)
        values, rotation = np.sqrt(squares[kept]), rotation[:, kept]
        return cls(left @ (rotation / values), values, basis @ rotation)

    @property
    def rank(self) -> int:
        return len(self.values)

    @property
    def transposed(self) -> "ThinSVD":
        """Lᵀ."""
        return ThinSVD(self.right, self.values, self.left)

    @property
    def factors(self) -> NDArray:
        """At the optimum, a row of L is the ridge fit of that row's cells on these, with α."""
        return self.right * np.sqrt(self.values)

    def dense(self) -> NDArray:
        return self.left @ (self.right * self.values).T

    def residual(self, cells: Cells) -> Cells:
        fitted = product_at(cells, self.left, self.right * self.values)
        return with_values(cells, np.subtract(cells.data, fitted, out=fitted))


@dataclass(frozen=True)
class Completion:
    """`dual_scale` times the residual is the dual point that gives the certificate's bound."""

    matrix: ThinSVD
    certificate: Certificate
    dual_scale: float


def _certified(
    matrix: ThinSVD,
    x: NDArray,
    residual: NDArray,
    norm: float,
    alpha: float,
    tol: float,
    steps: int,
) -> Completion:
    """`x` and `residual` list the cells, and `norm` is the residual's σ_max."""
    squares, overlap = float(np.vdot(residual, residual)), float(np.vdot(residual, x))
    scale = min(max(overlap, 0.0) / max(squares, TINY), alpha / norm if norm else 1.0)
    objective = squares / 2 + alpha * float(matrix.values.sum())
    bound = scale * overlap - scale**2 * squares / 2
    certificate = certify(objective, bound, float(np.vdot(x, x)) / 2, tol, steps)
    return Completion(matrix, certificate, scale)


def _dense_norm_bound(matrix: NDArray, guess: float | None = None) -> float:
    """An upper bound on σ_max. Proving a `guess`, by Cholesky, is far quicker than finding one."""
    if guess:
        shifted = gram(matrix)
        shifted /= -(guess**2)
        add_to_diagonal(shifted, 1.0)
        with suppress(NotPositiveDefiniteError):
            TiledCholesky.of(shifted)
            return guess * (1 + 1e-12)
    return spectral_norm(matrix) * (1 + 1e-12)


def _krylov_space(
    matrix: NDArray, start: NDArray, depth: int, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """An orthonormal basis of [V, AV, ...] for A = matrixᵀ matrix, and the matrix times it."""
    basis, images = start, [matrix @ start]
    for _ in range(depth):
        block = (images[-1].T @ matrix).T
        block /= np.abs(block).max() + TINY  # Its squares are fourth powers of the data.
        # A vector that has converged adds no direction, so noise of rounding's size gives it one.
        block = block / np.sqrt(column_squares(block) + TINY) + rng.normal(0, 1e-14, block.shape)
        block = orthonormalise_against(basis, block)
        basis = np.hstack([basis, block])
        images.append(matrix @ block)
    return basis, np.hstack(images)


class DenseSolver:
    """Accelerated proximal gradient: fill the missing cells, shrink the spectrum, and repeat.

    In a large matrix of low rank, a step shrinks the spectrum only within a block Krylov space,
    which starts from the last step's leading directions. The certificate is of the whole matrix.
    """

    def __init__(self, cells: Cells, seed: int = 0) -> None:
        self.wide, self.rng = cells.shape[0] < cells.shape[1], np.random.default_rng(seed)
        self.X, self.observed = to_dense(Cells(cells.T) if self.wide else cells)
        self.missing = ~self.observed

    def largest_alpha(self) -> float:
        """The least α at which L = 0."""
        if self.X.shape[1] <= _SMALL_SIDE:
            return _dense_norm_bound(self.X)
        unit = float(np.abs(self.X).max()) or 1.0
        return unit * norm_bound(self.X / unit, self.rng, 1e-6)

    def _transposed(self, matrix: ThinSVD) -> ThinSVD:
        return matrix.transposed if self.wide else matrix

    def _depth(self, count: int) -> int:
        """Of the Krylov space from `count` vectors, or 0 if the whole space is cheaper.

        Its products take about 15·count operations a cell, and an eigendecomposition 8·side³.
        """
        rows, side = self.X.shape
        if side <= _SMALL_SIDE or 3 * count > side or rows * (15 * count - side) > 8 * side**2:
            return 0
        return 2 if 16 * count < side else 1

    def _shrunk(self, filled: NDArray, alpha: float, guesses: NDArray) -> tuple[ThinSVD, NDArray]:
        """The proximal step from guessed right singular vectors, and the guesses for the next."""
        while True:
            basis, image = None, filled
            if depth := self._depth(guesses.shape[1]):
                basis, image = _krylov_space(filled, guesses, depth, self.rng)
            squares, rotation = eigh_descending(gram(image))
            values = np.sqrt(squares[squares > max(alpha**2, 1e-14 * squares[0])])
            rank, tried = len(values), guesses.shape[1]
            rotation = rotation[:, : rank + max(_NEW_DIRECTIONS, rank // 8)]
            guesses = np.ascontiguousarray(rotation) if basis is None else basis @ rotation
            if basis is None or rank < tried:
                left = image @ (rotation[:, :rank] / values)
                return ThinSVD(left, values - alpha, guesses[:, :rank]), guesses

    def _likely_norm(self, residual: NDArray, guesses: NDArray, tol: float) -> float | None:
        """A likely bound on the residual's σ_max, if there is a cheap one."""
        if not (depth := self._depth(guesses.shape[1])):
            return None
        return spectral_norm(_krylov_space(residual, guesses, depth, self.rng)[1]) * (1 + tol / 8)

    def solve(self, alpha: float, start: ThinSVD, tol: float, max_iter: int) -> Completion:
        start = self._transposed(start)
        low_rank, streak = start.dense(), 0
        extrapolated, filled = low_rank.copy(), np.empty_like(low_rank)
        extra = self.rng.standard_normal((len(start.right), _NEW_DIRECTIONS))
        guesses = np.linalg.qr(np.hstack([start.right, extra]))[0]
        for step in range(1, max_iter + 1):
            np.multiply(extrapolated, self.missing, out=filled)
            filled += self.X
            matrix, guesses = self._shrunk(filled, alpha, guesses)
            np.matmul(matrix.left, (matrix.right * matrix.values).T, out=filled)
            low_rank, move = filled, np.subtract(filled, low_rank, out=low_rank)
            # Momentum restarts when it has carried the point uphill.
            streak = 1 if np.vdot(extrapolated, move) > np.vdot(low_rank, move) else streak + 1
            move *= (streak - 1) / (streak + 2)
            filled, extrapolated = extrapolated, np.add(move, low_rank, out=move)
            if step % _CHECK_EVERY == 0 or step == max_iter or not matrix.rank:
                residual = np.subtract(self.X, low_rank, out=filled)
                residual *= self.observed
                given = partial(_certified, self._transposed(matrix), self.X, residual)
                guess = self._likely_norm(residual, guesses, tol)
                # The proof is costly, so it waits until the guess allows success.
                hopeful = not guess or given(guess, alpha, tol, step).certificate.converged
                if hopeful or step == max_iter:
                    result = given(_dense_norm_bound(residual, guess), alpha, tol, step)
                    if result.certificate.converged:
                        break
        return result


def norm_bound(matrix: Cells | NDArray, rng: np.random.Generator, accuracy: float) -> float:
    """An upper bound on σ_max, by Lanczos on A = matrixᵀ matrix from a random start v.

    Near the optimum the top singular values crowd together, and a small Ritz residual proves only
    that one of them is close. But the next Lanczos vector p(A)v has length 1, so p(σ²_max) is at
    most 1/|γ|, with γ the part of v along the top direction. Only a tiny γ can defeat the bound.
    """
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    basis = np.zeros((min(tall.shape[1], _MAX_LANCZOS_STEPS), tall.shape[1]))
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
        level = np.log(lengths[1:]).sum() + math.log(math.sqrt(len(vector)) / _FAILURE_RATE)
        bounds = top * (1 + _TRIAL_EXCESSES)
        bound = bounds[np.log(bounds[:, None] - roots).sum(axis=1) >= level].min(initial=np.inf)
        if bound <= top * (1 + accuracy):
            break
    return math.sqrt(bound)


def _extrapolated(factors: NDArray, earlier: NDArray, momentum: float) -> NDArray:
    """Factors B extrapolated from the earlier ones along BBᵀ, in which the problem is convex."""
    if not (momentum and factors.size):
        return factors
    both, rank = np.hstack([factors, earlier]), factors.shape[1]
    basis, r = np.linalg.qr(both)
    weights = np.where(np.arange(both.shape[1]) < rank, 1 + momentum, -momentum)
    values, rotation = (part[..., -rank:] for part in eigh((r * weights) @ r.T))
    return basis @ (rotation[:, values > 0] * np.sqrt(values[values > 0]))


def _leading_triplets(residual: Cells, guesses: NDArray, count: int) -> ThinSVD:
    """The residual's leading triplets, by one block Krylov step from guessed right vectors.

    They mix L's directions with others, and it is the mixtures that ridge steps are slow to find.
    """
    basis = np.linalg.qr(np.hstack([guesses, residual.T @ (residual @ guesses)]))[0]
    right = basis @ eigh(gram(residual @ basis))[1][:, -count:]
    return ThinSVD.of_product(residual @ right, right)


class SparseSolver:
    """Alternating ridge regressions, which touch only the observed cells.

    α‖L‖_* is the least (α/2)(‖A‖² + ‖B‖²) with L = ABᵀ, so ridge fits of A and of B alternate. A
    direction joins L if the residual's singular value there exceeds α, and leaves once unused.

    The solver stops early if α seems to need more than `max_rank` directions. The first steps
    overstate that need, so it is believed only after `patience` of them.
    """

    def __init__(self, cells: Cells, max_rank: int, seed: int, patience: int = 5) -> None:
        self.cells, self.columns = cells, Cells(cells.T)
        self.max_rank, self.patience, self.rng = max_rank, patience, np.random.default_rng(seed)
        self.probes = np.zeros((cells.shape[1], 0))

    def largest_alpha(self) -> float:
        return norm_bound(self.cells, self.rng, 1e-6)

    def _sweep(self, factors: NDArray, alpha: float) -> ThinSVD:
        if not factors.shape[1]:
            return ThinSVD.zero(self.cells.shape)
        left = ridge_rows(self.cells, factors, alpha)
        return ThinSVD.of_product(left, ridge_rows(self.columns, left, alpha))

    def _new_triplets(self, residual: Cells, matrix: ThinSVD, count: int) -> ThinSVD:
        """The residual's leading triplets beyond L's directions, continuing from the last ones."""
        right = self.rng.standard_normal((residual.shape[1], count))
        right /= math.sqrt(len(right))
        right[:, : self.probes.shape[1]] *= 0.1
        right[:, : self.probes.shape[1]] += self.probes[:, :count]
        for _ in range(3):
            right -= matrix.right @ (matrix.right.T @ right)
            left = residual @ right
            left -= matrix.left @ (matrix.left.T @ left)
            triplets = ThinSVD.of_product(left, np.eye(left.shape[1]))
            right = residual.T @ triplets.left
        right -= matrix.right @ (matrix.right.T @ right)
        self.probes, values, rotation = svd(right)
        return ThinSVD(triplets.left @ rotation, values, self.probes)

    def _resized(self, matrix: ThinSVD, residual: Cells, new: ThinSVD, alpha: float) -> ThinSVD:
        """The best sizes for the old directions, which ridge steps barely resize, and the new.

        The new ones all fit the same few large residuals, so sized one by one they overshoot.
        """
        left, right = np.hstack([matrix.left, new.left]), np.hstack([matrix.right, new.right])
        descent = np.einsum("ik,ik->k", left, residual @ right) - alpha
        root = jittered_cholesky(_overlaps(self.columns, right, left))
        target = matrix.values @ root[: matrix.rank] + np.linalg.solve(root, descent)
        values = nnls(root.T, target, maxiter=30 * len(descent))[0]
        kept = np.argsort(-values)[: min(np.count_nonzero(values), self.max_rank)]
        return ThinSVD(left[:, kept], values[kept], right[:, kept])

    def solve(self, alpha: float, start: ThinSVD, tol: float, max_iter: int) -> Completion:
        x, side = self.cells.data, min(self.cells.shape)
        factors = earlier = start.factors
        streak, previous = 0, math.inf
        for step in range(1, max_iter + 1):
            matrix = self._sweep(
                _extrapolated(factors, earlier, max(streak - 1, 0) / (streak + 2)), alpha
            )
            residual, room = matrix.residual(self.cells), self.max_rank - matrix.rank
            new = self._new_triplets(residual, matrix, min(_NEW_DIRECTIONS, side - matrix.rank))
            if room > _NEW_DIRECTIONS and np.count_nonzero(new.values > alpha) == _NEW_DIRECTIONS:
                new = self._new_triplets(residual, matrix, min(room + 1, side - matrix.rank))
            over_limit = np.count_nonzero(new.values > alpha) > room
            last = step == max_iter or (over_limit and step > self.patience)
            count = max(int(np.count_nonzero(new.values > alpha)), _NEW_DIRECTIONS)
            mixed = _leading_triplets(residual, np.hstack([matrix.right, new.right]), count)
            if count <= room:  # Otherwise L's own directions would be dropped for the mixtures.
                new = mixed
            # Lanczos is costly, so it waits until a cheap lower bound on the norm allows success.
            norm = float(mixed.values.max(initial=0))
            result = _certified(matrix, x, residual.data, norm, alpha, tol, step)
            if result.certificate.converged or last:
                norm = max(norm, norm_bound(residual, self.rng, tol / 4))
                result = _certified(matrix, x, residual.data, norm, alpha, tol, step)
                if result.certificate.converged or last:
                    break
            # Momentum restarts when it has carried the point uphill.
            streak = streak + 1 if result.certificate.objective < previous else 0
            previous, earlier = result.certificate.objective, factors
            factors = self._resized(matrix, residual, new, alpha).factors
        return result
