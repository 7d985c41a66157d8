"""Where a model w·Φ(x) lives: among explicit features (primal), or in a kernel matrix (dual).

Either holds w as `coef`: w itself, or the β of w = Σ βᵢΦ(xᵢ). Solvers and learning rules see only
what the two have in common.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import EPS, TINY, Host, column_squares, row_blocks, row_squares
from shrinkage._core.base.cholesky import NotPositiveDefiniteError, invert_cholesky
from shrinkage._core.base.linalg import gram
from shrinkage._errors import InputError

# From a gradient in (w, b) to the step that the Hessian 2α‖w‖² + Σ Dᵢ(w·Φᵢ + b)² answers it with.
Inverse = Callable[[Host, float], tuple[Host, float]]
# The values, columns and row starts of a CSR matrix. A dense one has no columns.
Table = tuple[Host, Host, Host]

MOST_FACTORISED_COLUMNS = 3000
_HESSIAN_WORK = 4e9


def _root_of_inverse(matrix: Host) -> Host:
    """M with MᵀM = matrix⁻¹, its diagonal raised by as little as rounding needs."""
    for lift in len(matrix) * EPS * 1e3 ** np.arange(4):
        trial = matrix.copy()
        trial.flat[:: len(matrix) + 1] *= 1 + lift
        try:
            return invert_cholesky(trial)
        except NotPositiveDefiniteError:
            continue
    raise InputError("The kernel is not positive semi-definite.")


@dataclass(frozen=True)
class Space(ABC):
    matrix: Any

    @property
    def size(self) -> int:
        """The length of `coef`."""
        return int(self.matrix.shape[1])

    @cached_property
    def table(self) -> Table:
        matrix = self.matrix
        if sparse.issparse(matrix):
            return matrix.data, matrix.indices.astype(np.uint32), matrix.indptr.astype(np.int64)
        return matrix.ravel(), np.zeros(0, np.uint32), self.size * np.arange(len(matrix) + 1)

    @cached_property
    def row_means(self) -> Host:
        """Each row's product with the mean row."""
        return self.scores(self.lift(np.full(len(self.diagonal), 1 / len(self.diagonal))))

    @cached_property
    @abstractmethod
    def diagonal(self) -> Host:
        """‖Φᵢ‖²."""

    @property
    @abstractmethod
    def most_rows(self) -> float:
        """How many rows `inverse` can afford."""

    @property
    def factorises(self) -> bool:
        """Whether `inverse` is exact for the rows that it is given."""
        return True

    @abstractmethod
    def weakest(self, weights: Host) -> float:
        """The least strength that rounding allows."""

    @abstractmethod
    def scores(self, coef: Host) -> Host:
        """w·Φᵢ for each row."""

    @abstractmethod
    def lift(self, values: Host) -> Host:
        """The `coef` of Σ valuesᵢ Φᵢ."""

    @abstractmethod
    def inner(self, first: Host, second: Host, second_scores: Host | None = None) -> float:
        """The product of two models, by their `coef`."""

    @abstractmethod
    def inverse(self, rows: Host, curvature: Host, alpha: float, intercept: bool) -> Inverse:
        """Of the Hessian in which only these rows have curvature."""

    @abstractmethod
    def reach(self, curvature: Host, alpha: float, intercept: bool) -> Host:
        """How far a unit pull by each row moves its own score, against all the other rows."""


class Features(Space):
    """Φ (n × d), dense or CSR."""

    @cached_property
    def _squared(self) -> Any:
        return self.matrix.power(2) if sparse.issparse(self.matrix) else None

    @cached_property
    def diagonal(self) -> Host:
        return row_squares(self.matrix) if self._squared is None else self._squared.sum(axis=1)

    def _column_sums(self, weights: Host) -> Host:
        if self._squared is not None:
            return weights @ self._squared
        return np.einsum("i,ij,ij->j", weights, self.matrix, self.matrix)

    def weakest(self, weights: Host) -> float:
        sums = self._column_sums(weights)
        return max(1e-12 * sums[sums > 0].min(), 1e-22 * sums.max()) if sums.any() else 1.0

    @property
    def most_rows(self) -> float:
        if self.size > MOST_FACTORISED_COLUMNS or self._squared is not None:
            return np.inf
        return max(8 * self.size, _HESSIAN_WORK / self.size**2)

    @property
    def factorises(self) -> bool:
        return self.size <= MOST_FACTORISED_COLUMNS

    def scores(self, coef: Host) -> Host:
        return self.matrix @ coef

    def lift(self, values: Host) -> Host:
        return values @ self.matrix

    def inner(self, first: Host, second: Host, second_scores: Host | None = None) -> float:
        return float(first @ second)

    def _factor(
        self, rows: Host, curvature: Host, alpha: float, intercept: bool
    ) -> tuple[Host, Host]:
        """The features' mean under the curvature, and the root of their inverse Hessian."""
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
                centred = part[block] - mean
                centred *= roots[block]
                hessian += gram(centred)
        hessian.flat[:: self.size + 1] += 2 * alpha
        return mean, _root_of_inverse(hessian)

    def inverse(self, rows: Host, curvature: Host, alpha: float, intercept: bool) -> Inverse:
        total = max(curvature.sum(), TINY)
        if self.factorises:
            mean, root = self._factor(rows, curvature, alpha, intercept)
        else:
            spread = np.bincount(rows, curvature, self.matrix.shape[0])
            mean = intercept * self.lift(spread) / total
            diagonal = np.maximum(self._column_sums(spread) - total * mean**2, 0) + 2 * alpha

        def step(gradient: Host, level: float) -> tuple[Host, float]:
            along = gradient - level * mean
            coef = (root @ along) @ root if self.factorises else along / diagonal
            return coef, float(level / total - mean @ coef)

        return step

    def reach(self, curvature: Host, alpha: float, intercept: bool) -> Host:
        count = len(curvature)
        mean, root = self._factor(np.arange(count), curvature, alpha, intercept)
        blocks, shift = row_blocks(count, 4 * self.size), root @ mean
        own = np.concatenate([row_squares(self.matrix[b] @ root.T - shift) for b in blocks])
        own += intercept / curvature.sum()
        return own / np.maximum(1 - curvature * own, 1e-12)


class Gram(Space):
    """K = ΦΦᵀ (n × n)."""

    @cached_property
    def diagonal(self) -> Host:
        return self.matrix.diagonal().copy()

    @property
    def most_rows(self) -> float:
        """Factorising this many costs about ten passes over the matrix."""
        return max(1000, 8 * self.size ** (2 / 3))

    def weakest(self, weights: Host) -> float:
        return 1e-10 * float(weights @ self.diagonal) or 1.0

    def scores(self, coef: Host) -> Host:
        """Reads only the support's rows, where they are few."""
        if self.size < 1000 or 2 * np.count_nonzero(coef) > self.size:
            return self.matrix @ coef
        return (sparse.csr_array(coef[None, :]) @ self.matrix)[0]

    def lift(self, values: Host) -> Host:
        return values

    def inner(self, first: Host, second: Host, second_scores: Host | None = None) -> float:
        return float(first @ (self.scores(second) if second_scores is None else second_scores))

    def _factor(self, rows: Host, curvature: Host, alpha: float) -> Host:
        """The root of (K + 2α/D)⁻¹ on the rows."""
        system = self.matrix[np.ix_(rows, rows)]
        system.flat[:: len(rows) + 1] += 2 * alpha / curvature
        return _root_of_inverse(system)

    def inverse(self, rows: Host, curvature: Host, alpha: float, intercept: bool) -> Inverse:
        root = self._factor(rows, curvature, alpha)
        ones = root.sum(axis=1)

        def step(gradient: Host, level: float) -> tuple[Host, float]:
            coef, own, shift = gradient / (2 * alpha), gradient[rows], 0.0
            coef[rows] = 0
            half = root @ (own / curvature - self.scores(coef)[rows])
            if intercept:
                shift = (ones @ half - (own.sum() - level) / (2 * alpha)) / (ones @ ones)
            coef[rows] = (half - shift * ones) @ root
            return coef, shift

        return step

    def reach(self, curvature: Host, alpha: float, intercept: bool) -> Host:
        root = self._factor(np.arange(self.size), curvature, alpha)
        ones, diagonal = root.sum(axis=1), column_squares(root)
        diagonal -= intercept * (ones @ root) ** 2 / (ones @ ones)
        return np.maximum(1 / (2 * alpha * np.maximum(diagonal, TINY)) - 1 / curvature, 0)
