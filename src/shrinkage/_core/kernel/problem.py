"""The kernel matrix of some rows, in the forms that its solvers need."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import EPS, Array, Host, namespace, take
from shrinkage._core.base.cholesky import NotPositiveDefiniteError
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.inverse import KernelInverse
from shrinkage._core.kernel.kernels import Anchors, Kernel
from shrinkage._core.linear.bases import StoredBasis, diagonalise
from shrinkage._core.linear.fold_scores import FoldPath, refit_path
from shrinkage._core.linear.spectrum import Spectrum

# Below this share of K's trace, a strength is too weak for Cholesky to keep enough digits.
_WEAKEST_CHOLESKY = 1e5 * EPS


def cholesky_floor(trace: float) -> float:
    return _WEAKEST_CHOLESKY * trace


def weakest_quick_strength(rows: Rows) -> float:
    """A strength that Cholesky still takes with a radial kernel, whose diagonal is 1."""
    return 2 * cholesky_floor(rows.total_weight)


@dataclass(frozen=True)
class KernelProblem:
    """Training rows and the anchors made from them."""

    rows: Rows
    anchors: Anchors

    @classmethod
    def of(cls, rows: Rows, kernel: Kernel, columns: Host | None = None) -> "KernelProblem":
        """`columns` says which column of a precomputed kernel belongs to each row."""
        if kernel.function == "precomputed":
            return cls(rows, Anchors(kernel, np.arange(len(rows)) if columns is None else columns))
        return cls(rows, Anchors(kernel, kernel.prepare(rows.X)))

    def __getitem__(self, index: Host) -> "KernelProblem":
        return KernelProblem(self.rows[index], self.anchors[index])

    @property
    def constant(self) -> Array | None:
        return self.rows.root_weights if self.rows.intercept else None

    @property
    def shares(self) -> Array:
        """Each row's part in the mean, or 0 without an intercept."""
        return self.rows.all_weights * (self.rows.intercept / self.rows.total_weight)

    def weighted_matrix(self) -> Array:
        """√w K √w."""
        given = self.anchors.kernel.function == "precomputed"
        matrix = self.anchors.matrix(self.rows.X) if given else self.anchors.square()
        require_finite(namespace(matrix).sum(matrix, axis=0))
        if self.rows.weights is not None:
            matrix *= self.rows.root_weights
            matrix *= self.rows.root_weights[:, None]
        return matrix

    def diagonalise(self) -> tuple[Spectrum, StoredBasis]:
        matrix, Y = self.weighted_matrix(), self.rows.centred_targets()
        return diagonalise(matrix, Y, self.constant)

    def invert(self, alpha: float) -> KernelInverse:
        matrix = self.weighted_matrix()
        xp = namespace(matrix)
        if alpha <= cholesky_floor(float(xp.sum(xp.linalg.diagonal(matrix)))):
            raise NotPositiveDefiniteError
        return KernelInverse.of(matrix, alpha, self.constant)

    def mean_row(self) -> Array:
        """The weighted mean of K's rows, or 0 without an intercept."""
        return self.anchors.expand(self.rows.X, self.shares[:, None])[:, 0]

    def refit(self, train: Host, test: Host) -> FoldPath:
        part = self[train]
        spectrum, basis = part.diagonalise()
        coef = part.rows.root_weights[:, None] * basis.vectors
        products = part.anchors.expand(take(self.rows.X, test), coef) - part.mean_row() @ coef
        targets = take(self.rows.Y, test) - part.rows.centre(part.rows.Y)[1]
        return refit_path(spectrum, products, targets)

    def refit_residuals(self, fold: Fold, alpha: float) -> Array:
        """Of the fold's rows, at one strength, from a fit on its training rows alone."""
        train, test = fold.training_rows(len(self.rows)), self.rows[fold.test]
        part = self[train]
        try:
            dual = part.invert(alpha).times(part.rows.centred_targets())
        except NotPositiveDefiniteError:
            return self.refit(train, fold.test)(np.array([alpha]))[0, ...]
        coef = dual * part.rows.root_weights[:, None]
        offset = part.rows.centre(part.rows.Y)[1] - part.mean_row() @ coef
        return test.Y - offset - part.anchors.expand(test.X, coef)
