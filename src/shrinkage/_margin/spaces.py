"""The space of a model w·Φ(x): explicit features (primal), or a kernel matrix (dual).

Either holds w as `coef`: w itself, or the β of w = Σ βᵢΦ(xᵢ). Solvers and learning rules see only
what the two have in common. An `Embedding` leads from rows to a space, and back to a predictor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.predictors import LinearFunction, Standardiser
from shrinkage._data.dataset import Dataset, centred, mostly_filled
from shrinkage._kernel.exact import KernelProblem
from shrinkage._kernel.kernels import Anchors, Expansion
from shrinkage._kernel.landmarks import LandmarkBasis
from shrinkage._kernel.large import LandmarksWithLocalModels
from shrinkage._utils.arrays import EPS, TINY, column_squares, row_blocks, row_squares
from shrinkage._utils.errors import InputError
from shrinkage._utils.linalg import NotPositiveDefiniteError, gram, invert_cholesky, require_finite
from shrinkage._utils.resources import require_memory

# Applies the inverse Hessian to a gradient in w and one in b, and gives the steps in w and in b.
HessianSolver = Callable[[NDArray, float], tuple[NDArray, float]]

# Rule of thumb: a Hessian of this order takes 72 MB. For more columns only its diagonal is used.
_MAX_FACTORISED_COLUMNS = 3000
# Rule of thumb: the multiplications for one Hessian. Fewer cost more conjugate-gradient steps.
_HESSIAN_BUDGET = 4e9
# Rule of thumb: sparse input of up to this many cells (8 MB) is made dense, for speed.
_MAX_DENSIFIED_CELLS = 2**20
# A column with no more than this share filled has a mean of at most ten standard deviations.
_MAX_UNCENTRED_FILL = 0.99
# Rule of thumb: a sample cheap enough to check for negative eigenvalues on every fit.
_CHECKED_ROWS = 400


@dataclass(frozen=True)
class Space(ABC):
    matrix: Any
    is_dual: ClassVar[bool]
    # What an entry of 1 in the matrix stands for.
    unit: ClassVar[float] = 1.0

    @property
    def size(self) -> int:
        """The length of `coef`."""
        return int(self.matrix.shape[1])

    @cached_property
    def flat_matrix(self) -> tuple[NDArray, NDArray, NDArray]:
        """As the compiled loops take it."""
        matrix = self.matrix
        if sparse.issparse(matrix):
            columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
            return matrix.data, columns, matrix.indptr.astype(np.uint64)
        starts = self.size * np.arange(len(matrix) + 1, dtype=np.uint64)
        return matrix.ravel(), np.zeros(0, np.uint32), starts

    @cached_property
    def row_means(self) -> NDArray:
        """Each row's product with the mean row."""
        return self.scores(self.combine(np.full(len(self.diagonal), 1 / len(self.diagonal))))

    @property
    def factorises(self) -> bool:
        """Whether `hessian_solver` is exact for the rows that it is given."""
        return self.is_dual or self.size <= _MAX_FACTORISED_COLUMNS

    @cached_property
    @abstractmethod
    def diagonal(self) -> NDArray:
        """‖Φᵢ‖²."""

    @property
    @abstractmethod
    def max_hessian_rows(self) -> float:
        """How many rows `hessian_solver` can afford."""

    @abstractmethod
    def restricted(self, rows: NDArray) -> "Space":
        """The space of only these rows."""

    @abstractmethod
    def min_alpha(self, weights: NDArray) -> float:
        """The least alpha that rounding allows."""

    @abstractmethod
    def scores(self, coef: NDArray) -> NDArray:
        """w·Φᵢ for each row."""

    @abstractmethod
    def combine(self, values: NDArray) -> NDArray:
        """The `coef` of Σ valuesᵢ Φᵢ."""

    @abstractmethod
    def inner(self, first: NDArray, second: NDArray, second_scores: NDArray | None = None) -> float:
        """The inner product of two models, from their `coef`."""

    @abstractmethod
    def hessian_solver(
        self, rows: NDArray, curvature: NDArray, alpha: float, intercept: bool
    ) -> HessianSolver:
        """For the Hessian of α‖w‖² + ½ Σ curvatureᵢ (w·Φᵢ + b)², summed over these rows."""

    @abstractmethod
    def self_influence(self, curvature: NDArray, alpha: float, intercept: bool) -> NDArray:
        """How far a unit gradient at each row moves its score, under the other rows' Hessian."""


class PrimalSpace(Space):
    """Φ (n × d), dense or CSR."""

    is_dual = False

    @cached_property
    def _transposed(self) -> Any:
        """SciPy would build this afresh for each product from the left."""
        return self.matrix.T

    @cached_property
    def _sparse_squares(self) -> Any:
        if not sparse.issparse(matrix := self.matrix):
            return None
        return sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)

    @cached_property
    def diagonal(self) -> NDArray:
        squares = self._sparse_squares
        return row_squares(self.matrix) if squares is None else squares.sum(axis=1)

    def _column_squares(self, weights: NDArray) -> NDArray:
        if self._sparse_squares is not None:
            return weights @ self._sparse_squares
        return np.einsum("i,ij,ij->j", weights, self.matrix, self.matrix)

    @property
    def max_hessian_rows(self) -> float:
        if not self.factorises or sparse.issparse(self.matrix):
            return np.inf
        return max(8 * self.size, _HESSIAN_BUDGET / self.size**2)

    def restricted(self, rows: NDArray) -> Space:
        return PrimalSpace(self.matrix[rows])

    def min_alpha(self, weights: NDArray) -> float:
        sums = self._column_squares(weights)
        return max(1e-12 * sums[sums > 0].min(), 1e-22 * sums.max()) if sums.any() else 1.0

    def scores(self, coef: NDArray) -> NDArray:
        return self.matrix @ coef

    def combine(self, values: NDArray) -> NDArray:
        return self._transposed @ values

    def inner(self, first: NDArray, second: NDArray, second_scores: NDArray | None = None) -> float:
        return float(first @ second)

    def _factorise(
        self, rows: NDArray, curvature: NDArray, alpha: float, intercept: bool
    ) -> tuple[NDArray, NDArray]:
        """The features' mean, weighted by the curvature, and the Hessian's inverse root."""
        part = self.matrix if len(rows) == self.matrix.shape[0] else self.matrix[rows]
        total = curvature.sum()
        mean = curvature @ part / total if intercept and total else np.zeros(self.size)
        if sparse.issparse(part):
            hessian = (part.T @ (sparse.diags_array(curvature) @ part)).toarray()
            hessian.flat[:: self.size + 1] *= 1 + 1e-13
            hessian -= total * np.outer(mean, mean)
        else:
            hessian, roots = np.zeros((self.size, self.size)), np.sqrt(curvature)[:, None]
            for block in row_blocks(len(rows), 4 * self.size, fewest=4 * self.size):
                weighted = part[block] - mean
                weighted *= roots[block]
                hessian += gram(weighted)
        hessian.flat[:: self.size + 1] += 2 * alpha
        return mean, _inverse_root(hessian)

    def hessian_solver(
        self, rows: NDArray, curvature: NDArray, alpha: float, intercept: bool
    ) -> HessianSolver:
        total = max(curvature.sum(), TINY)
        if self.factorises:
            mean, root = self._factorise(rows, curvature, alpha, intercept)
        else:
            by_row = np.bincount(rows, curvature, self.matrix.shape[0])
            mean = intercept * self.combine(by_row) / total
            diagonal = np.maximum(self._column_squares(by_row) - total * mean**2, 0) + 2 * alpha

        def solve(gradient: NDArray, intercept_gradient: float) -> tuple[NDArray, float]:
            gradient = gradient - intercept_gradient * mean
            coef = (root @ gradient) @ root if self.factorises else gradient / diagonal
            return coef, float(intercept_gradient / total - mean @ coef)

        return solve

    def self_influence(self, curvature: NDArray, alpha: float, intercept: bool) -> NDArray:
        count = len(curvature)
        mean, root = self._factorise(np.arange(count), curvature, alpha, intercept)
        blocks, shift = row_blocks(count, 4 * self.size), root @ mean
        influence = np.concatenate([row_squares(self.matrix[b] @ root.T - shift) for b in blocks])
        influence += intercept / curvature.sum()
        return influence / np.maximum(1 - curvature * influence, 1e-12)


class DualSpace(Space):
    """K = ΦΦᵀ (n × n)."""

    is_dual = True

    @cached_property
    def diagonal(self) -> NDArray:
        return self.matrix.diagonal().copy()

    @property
    def max_hessian_rows(self) -> float:
        """Factorising this many costs about ten passes over the matrix."""
        return max(1000, 8 * self.size ** (2 / 3))

    def restricted(self, rows: NDArray) -> Space:
        return DualSpace(self.matrix[np.ix_(rows, rows)])

    def min_alpha(self, weights: NDArray) -> float:
        return 1e-10 * float(weights @ self.diagonal) or 1.0

    def scores(self, coef: NDArray) -> NDArray:
        """Reads only the support vectors' rows, where they are few."""
        if self.size < 1000 or 2 * np.count_nonzero(coef) > self.size:
            return self.matrix @ coef
        return (sparse.csr_array(coef[None, :]) @ self.matrix)[0]

    def combine(self, values: NDArray) -> NDArray:
        return values

    def inner(self, first: NDArray, second: NDArray, second_scores: NDArray | None = None) -> float:
        return float(first @ (self.scores(second) if second_scores is None else second_scores))

    def _factorise(self, rows: NDArray, curvature: NDArray, alpha: float) -> NDArray:
        """The inverse root of K + diag(2α/curvature), on these rows."""
        system = self.matrix[np.ix_(rows, rows)]
        system.flat[:: len(rows) + 1] += 2 * alpha / curvature
        return _inverse_root(system)

    def hessian_solver(
        self, rows: NDArray, curvature: NDArray, alpha: float, intercept: bool
    ) -> HessianSolver:
        root = self._factorise(rows, curvature, alpha)
        ones = root.sum(axis=1)

        def solve(gradient: NDArray, intercept_gradient: float) -> tuple[NDArray, float]:
            coef, at_rows, shift = gradient / (2 * alpha), gradient[rows], 0.0
            coef[rows] = 0
            half = root @ (at_rows / curvature - self.scores(coef)[rows])
            if intercept:
                imbalance = (at_rows.sum() - intercept_gradient) / (2 * alpha)
                shift = (ones @ half - imbalance) / (ones @ ones)
            coef[rows] = (half - shift * ones) @ root
            return coef, shift

        return solve

    def self_influence(self, curvature: NDArray, alpha: float, intercept: bool) -> NDArray:
        root = self._factorise(np.arange(self.size), curvature, alpha)
        ones, diagonal = root.sum(axis=1), column_squares(root)
        diagonal -= intercept * (ones @ root) ** 2 / (ones @ ones)
        return np.maximum(1 / (2 * alpha * np.maximum(diagonal, TINY)) - 1 / curvature, 0)


def _inverse_root(matrix: NDArray) -> NDArray:
    """M with MᵀM = matrix⁻¹, after as little jitter on the diagonal as rounding needs."""
    for jitter in len(matrix) * EPS * 1e3 ** np.arange(4):
        trial = matrix.copy()
        trial.flat[:: len(matrix) + 1] *= 1 + jitter
        try:
            return invert_cholesky(trial)
        except NotPositiveDefiniteError:
            continue
    raise InputError("The kernel is not positive semi-definite.")


@dataclass(frozen=True)
class MarginModel:
    """`dual_coef` (n × c) has a coefficient for each training row, if it is known."""

    predictor: LinearFunction | Expansion | LandmarksWithLocalModels
    intercept: NDArray
    dual_coef: NDArray | None = None


@dataclass(frozen=True)
class Embedding:
    """`to_model` takes coefficients in the space (size × c) and intercepts (c)."""

    space: Space
    to_model: Callable[[NDArray, NDArray], MarginModel]


def fit_standardiser(rows: Dataset, scale: bool, centre: bool) -> Standardiser:
    if not (scale or centre):
        return Standardiser.identity(rows.width)
    stats = centred(rows)[0]
    means = stats.x_mean * mostly_filled(rows.X) if _stays_sparse(rows.X) else stats.x_mean
    with np.errstate(divide="ignore"):
        return Standardiser(means, 1 / stats.multipliers(scale))


def needs_centring(X: Any) -> bool:
    """Whether a column's mean may be so far beyond its spread as to cost digits."""
    if not _stays_sparse(X):
        return True
    return bool(np.bincount(X.indices, minlength=1).max() > _MAX_UNCENTRED_FILL * X.shape[0])


def _standardised(X: Any, standardiser: Standardiser) -> Any:
    """A sparse X that needs no change is not copied. A sparse result has each cell at most once."""
    if not sparse.issparse(X) or standardiser.center.any() or (standardiser.scale != 1).any():
        return standardiser.apply(X)
    matrix = sparse.csr_array(X, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def linear_embedding(rows: Dataset, standardiser: Standardiser, form: str = "auto") -> Embedding:
    """In "primal" or "dual" form. "auto" rotates features that outnumber the rows into as many."""
    X = rows.X.toarray() if sparse.issparse(rows.X) and not _stays_sparse(rows.X) else rows.X
    space, rotation, is_dual = PrimalSpace(_standardised(X, standardiser)), None, form == "dual"
    require_finite(space.diagonal.sum())
    matrix = space.matrix
    dense, (count, width) = not sparse.issparse(matrix), matrix.shape
    if dense and form == "auto" and count < min(width, _MAX_FACTORISED_COLUMNS):
        rotation, r_factor = np.linalg.qr(matrix.T)
        space = PrimalSpace(matrix := np.ascontiguousarray(r_factor.T))

    def to_model(coef: NDArray, intercept: NDArray) -> MarginModel:
        w = matrix.T @ coef if is_dual else coef if rotation is None else rotation @ coef
        predictor = standardiser.of_inputs(w, intercept)
        return MarginModel(predictor, predictor.intercept, coef if is_dual else None)

    if not is_dual:
        return Embedding(space, to_model)
    require_kernel_memory(count, 'Use form="primal".')
    products = gram(matrix.T) if dense else (matrix @ matrix.T).toarray()
    return Embedding(DualSpace(products), to_model)


def kernel_embedding(problem: KernelProblem, centre: bool = False) -> Embedding:
    """With `centre`, the features have their mean taken off, which speeds up a learning rule."""
    rows = problem.rows
    require_kernel_memory(len(rows))
    matrix = replace(problem, rows=replace(rows, weights=None)).weighted_matrix()
    if problem.anchors.kernel.radial is None:  # No solver need factorise it all, and so find out.
        stride = -(-len(rows) // _CHECKED_ROWS)
        values = np.linalg.eigvalsh(matrix[::stride, ::stride])
        if min(values[0], matrix.diagonal().min()) < -1e-5 * abs(values[-1]):
            raise InputError("The kernel is not positive semi-definite.")
    shares, means = np.zeros((2, len(rows)))
    # Nothing but rounding would be left of features that barely differ.
    if centre and matrix.mean() < (1 - 1e-8) * matrix.diagonal().mean():
        shares = rows.all_weights / rows.total_weight
        means = matrix @ shares
        for block in row_blocks(*matrix.shape):
            matrix[block] -= means[block, None] + (means - means @ shares)

    def to_model(coef: NDArray, intercept: NDArray) -> MarginModel:
        coef = coef - np.outer(shares, coef.sum(axis=0))
        intercept = intercept - means @ coef
        return MarginModel(support_expansion(problem.anchors, coef, intercept), intercept, coef)

    return Embedding(DualSpace(matrix), to_model)


def landmark_embedding(problem: KernelProblem, count: int, rng: np.random.Generator) -> Embedding:
    """The Nyström features of every row, on `count` landmarks."""
    rows = problem.rows
    job = f"A kernel fit on {len(rows):,} rows and {count:,} landmarks"
    require_memory(1.2 * len(rows) * min(count, len(rows)), job, "Use a smaller n_landmarks.")
    basis = LandmarkBasis.of(rows, problem.anchors.kernel, count, rng, every_row=True)

    def to_model(coef: NDArray, intercept: NDArray) -> MarginModel:
        dual_coef = np.zeros((len(rows), coef.shape[1]))
        dual_coef[basis.positions] = at_landmarks = basis.whitener @ coef
        return MarginModel(Expansion(basis.anchors, at_landmarks, intercept), intercept, dual_coef)

    return Embedding(PrimalSpace(basis.features), to_model)


def support_rows(dual_coef: NDArray) -> NDArray:
    """The positions of the support vectors, or of one row if there is none."""
    return np.flatnonzero(dual_coef.any(axis=1)) if dual_coef.any() else np.arange(1)


def support_expansion(anchors: Anchors, dual_coef: NDArray, intercept: NDArray) -> Expansion:
    support = support_rows(dual_coef)
    return Expansion(anchors[support], dual_coef[support], intercept)


def _stays_sparse(X: Any) -> bool:
    cells = X.shape[0] * X.shape[1]
    return sparse.issparse(X) and cells > max(_MAX_DENSIFIED_CELLS, 3 * X.nnz)


def require_kernel_memory(
    count: int, remedy: str = 'Use fewer rows, or MarginClassifier with solver="auto".'
) -> None:
    require_memory(1.2 * count**2, f"The kernel matrix of {count:,} rows", remedy)
