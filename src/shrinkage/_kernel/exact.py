"""Exact kernel ridge: ridge with K for XXᵀ, and an intercept that is not penalised.

`fit_kernel_ridge` takes the cheapest of three routes: a Cholesky factor for one alpha, a band
reduction for a leave-one-out search on many rows, or else an eigendecomposition.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import Certificate, certify
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold, HeldOut, held_out_positions
from shrinkage._kernel.band import strip_rows
from shrinkage._kernel.banded import search_band
from shrinkage._kernel.kernels import Anchors, Expansion, Kernel
from shrinkage._linear.factorisation import Spectrum, StoredBasis, diagonalise
from shrinkage._linear.selection import (
    REFIT_OVERHEAD,
    AlphaChoice,
    AlphaSearch,
    CrossValidation,
    FoldPath,
    choose,
    refit_path,
)
from shrinkage._utils.arrays import (
    EPS,
    TINY,
    Array,
    as_float64,
    column_squares,
    from_numpy,
    namespace,
    reciprocal,
    spans,
    take,
    to_numpy,
)
from shrinkage._utils.errors import InputError
from shrinkage._utils.linalg import (
    LARGEST_EIGENPROBLEM,
    NotPositiveDefiniteError,
    TiledCholesky,
    add_to_diagonal,
    gram,
    invert_cholesky,
    require_finite,
    triangular_gram,
)
from shrinkage._utils.resources import available_floats, require_memory

# Below this share of K's trace, alpha is so small that Cholesky may keep fewer than five digits.
_LEAST_CHOLESKY_ALPHA = 1e5 * EPS
# Rule of thumb: with fewer rows or more targets, diagonalising is as quick as the band.
_FEWEST_BAND_ROWS, _MOST_BAND_TARGETS = 2000, 32
# Rule of thumb: diagonalising takes up to twice as long as the band, and time goes as rows³.
_DIAGONALISED_SHARE = 0.7


@dataclass(frozen=True)
class KernelInverse:
    """G̃: the inverse G = rootᵀroot of K + αI, less G11ᵀG/(1ᵀG1) for an intercept.

    That last term is `correction` correctionᵀ. `unit` is root·1 normalised and `constant_norm` is
    1ᵀG1. For weighted rows, √w stands for 1.
    """

    root: Array
    unit: Array
    correction: Array
    constant_norm: float

    @classmethod
    def of(cls, matrix: Array, alpha: float, constant: Array | None) -> "KernelInverse":
        """Overwrites `matrix`."""
        add_to_diagonal(matrix, alpha)
        root = invert_cholesky(matrix)
        if constant is None:
            zeros = namespace(root).zeros_like(root[0, :])
            return cls(root, zeros, zeros, 1.0)
        image = root @ constant
        constant_norm = float(image @ image)
        unit = image / constant_norm**0.5
        return cls(root, unit, unit @ root, constant_norm)

    def whiten(self, Y: Array) -> Array:
        """Z such that ZᵀZ = YᵀG̃Y."""
        image = self.root @ Y
        return image - self.unit[:, None] * (self.unit @ image)

    def times(self, Y: Array) -> Array:
        return self.root.T @ self.whiten(Y)

    def diagonal(self) -> Array:
        return column_squares(self.root) - self.correction**2

    def dense(self) -> Array:
        product = triangular_gram(self.root)
        for block in spans(product.shape[0], 64):
            product[block, :] -= self.correction[block][:, None] * self.correction
        return product

    def log_determinant(self) -> float:
        """log det(K + αI) + log 1ᵀG1: the determinant on the vectors that sum to zero."""
        xp = namespace(self.root)
        logs = xp.sum(xp.log(as_float64(xp.linalg.diagonal(self.root))))
        return math.log(self.constant_norm) - 2 * float(logs)

    def left_out(self, positions: NDArray, dual: Array) -> Array:
        """The residuals G̃_gg⁻¹ A_g of a group of rows held out together, where A = G̃Y."""
        correction = take(self.correction, positions)
        columns = take(self.root[int(positions.min()) :, :], positions, axis=1)
        inverse_root = invert_cholesky(gram(columns) - correction[:, None] * correction)
        return inverse_root.T @ (inverse_root @ take(dual, positions))


def smallest_cholesky_alpha(rows: Dataset) -> float:
    """An alpha that Cholesky still accepts with a radial kernel, whose diagonal is 1."""
    return 2 * _LEAST_CHOLESKY_ALPHA * rows.total_weight


@dataclass(frozen=True)
class KernelProblem:
    """Training rows and the anchors made from them."""

    rows: Dataset
    anchors: Anchors

    @classmethod
    def of(cls, rows: Dataset, kernel: Kernel, columns: NDArray | None = None) -> "KernelProblem":
        """`columns` says which column of a precomputed kernel belongs to each row."""
        if kernel.is_precomputed:
            return cls(rows, Anchors(kernel, np.arange(len(rows)) if columns is None else columns))
        return cls(rows, Anchors(kernel, kernel.prepare(rows.X)))

    def __getitem__(self, index: NDArray) -> "KernelProblem":
        return KernelProblem(self.rows[index], self.anchors[index])

    @property
    def constant(self) -> Array | None:
        """The intercept's column, in weighted coordinates."""
        return self.rows.root_weights if self.rows.intercept else None

    @property
    def shares(self) -> Array:
        """Each row's weight in the mean, or 0 without an intercept."""
        return self.rows.all_weights * (self.rows.intercept / self.rows.total_weight)

    def weighted_matrix(self) -> Array:
        """√w K √w."""
        precomputed = self.anchors.kernel.is_precomputed
        matrix = self.anchors.matrix(self.rows.X) if precomputed else self.anchors.square()
        require_finite(namespace(matrix).sum(matrix, axis=0))
        if self.rows.weights is not None:
            matrix *= self.rows.root_weights
            matrix *= self.rows.root_weights[:, None]
        return matrix

    def weighted_strips(self) -> list[Array]:
        """√w K √w, as a `Band` takes it."""
        count, roots, strips = len(self.rows), self.rows.root_weights, []
        for rows in strip_rows(count):
            strips.append(strip := self.anchors[rows.start : count].matrix(self.rows.X[rows, :]))
            require_finite(namespace(strip).sum(strip, axis=0))
            if self.rows.weights is not None:
                strip *= roots[rows.start :]
                strip *= roots[rows][:, None]
        return strips

    def times(self, columns: Array) -> Array:
        """√w K √w columns."""
        roots = self.rows.root_weights[:, None]
        return roots * self.anchors.expand(self.rows.X, roots * columns)

    def diagonalise(self) -> tuple[Spectrum, StoredBasis]:
        return diagonalise(self.weighted_matrix(), self.rows.centred_targets(), self.constant)

    def invert(self, alpha: float) -> KernelInverse:
        matrix = self.weighted_matrix()
        xp = namespace(matrix)
        if alpha <= _LEAST_CHOLESKY_ALPHA * float(xp.sum(xp.linalg.diagonal(matrix))):
            raise NotPositiveDefiniteError
        return KernelInverse.of(matrix, alpha, self.constant)

    def mean_row(self) -> Array:
        """The weighted mean of K's rows, or 0 without an intercept."""
        return self.anchors.expand(self.rows.X, self.shares[:, None])[:, 0]

    def refit(self, train: NDArray, test: NDArray) -> FoldPath:
        part = self[train]
        spectrum, basis = part.diagonalise()
        coef = part.rows.root_weights[:, None] * basis.vectors
        products = part.anchors.expand(take(self.rows.X, test), coef) - part.mean_row() @ coef
        targets = take(self.rows.Y, test) - part.rows.centre(part.rows.Y)[1]
        return refit_path(spectrum, products, targets)

    def refit_residuals(self, fold: Fold, alpha: float) -> Array:
        """Of the fold's rows, at one alpha, from a fit on its training rows alone."""
        train, test = fold.training_rows(len(self.rows)), self.rows[fold.test]
        part = self[train]
        try:
            dual = part.invert(alpha).times(part.rows.centred_targets())
        except NotPositiveDefiniteError:
            return self.refit(train, fold.test)(np.array([alpha]))[0, ...]
        coef = dual * part.rows.root_weights[:, None]
        offset = part.rows.centre(part.rows.Y)[1] - part.mean_row() @ coef
        return test.Y - offset - part.anchors.expand(test.X, coef)


@dataclass(frozen=True)
class KernelPosterior:
    """The predictive variance of the Gaussian process whose mean is the fit.

    Its n × n factor is rebuilt when first needed, so that a saved model stays small.
    """

    problem: KernelProblem
    alpha: NDArray
    prior: NDArray
    noise: NDArray

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_diagonalised"}

    @cached_property
    def _diagonalised(self) -> tuple[Spectrum, Array, Array]:
        spectrum, basis = self.problem.diagonalise()
        coef = self.problem.rows.root_weights[:, None] * basis.vectors
        return spectrum, coef, self.problem.mean_row()

    def std(self, X: Array) -> Array:
        rows, anchors, shares = self.problem.rows, self.problem.anchors, self.problem.shares
        kernel, xp = anchors.kernel, namespace(X)
        spectrum, coef, mean_row = self._diagonalised
        constant = from_numpy(self.noise * (rows.repeats + rows.intercept) / rows.total_weight, X)

        def variance(block: slice) -> Array:
            points = kernel.prepare(X[block, :])
            across = kernel.between(points, anchors.points)
            own = xp.linalg.diagonal(kernel.between(points, points))
            own = own - 2 * (across @ shares) + mean_row @ shares
            explained = ((across - mean_row) @ coef) ** 2 @ spectrum.inverse(self.alpha)
            return constant + from_numpy(self.prior, X) * xp.clip(own[:, None] - explained, min=0.0)

        return xp.sqrt(xp.concat([variance(block) for block in spans(X.shape[0], 256)]))


@dataclass(frozen=True)
class KernelFit:
    """Predicts intercept + K(X, anchors) dual."""

    dual: Array
    intercept: Array
    choice: AlphaChoice
    certificate: Certificate
    posterior: KernelPosterior

    @property
    def expansion(self) -> Expansion:
        return Expansion(self.posterior.problem.anchors, self.dual, self.intercept)


@dataclass(frozen=True)
class _Solution:
    """In weighted coordinates: the dual coefficients, and the residuals they should leave."""

    dual: Array
    residual: Array
    choice: AlphaChoice
    residual_dof: NDArray


def fit_kernel_ridge(problem: KernelProblem, options: AlphaSearch) -> KernelFit:
    rows, solution = problem.rows, None
    require_room(rows, options)
    try:
        if _has_one_alpha(options) and len(rows) > 1:
            solution = _by_cholesky(problem, options)
        elif _suits_band(rows, options):
            solution = _by_band(problem, options)
    except NotPositiveDefiniteError:
        require_room(rows, options, must_diagonalise=True)
    return _certified(problem, solution or _by_eigh(problem, options))


def fit_validating_some(
    problem: KernelProblem, options: AlphaSearch, marked: NDArray
) -> tuple[KernelFit, Array]:
    """A fit with one alpha and an intercept, and the leave-one-out residuals of the `marked` rows.

    With those rows last, their residuals need only the last corner of the inverse Cholesky factor,
    which halves the work. The fit's noise is estimated from them alone.
    """
    assert options.alpha is not None
    alpha, first = float(options.alpha[0]), int(np.count_nonzero(~marked))
    problem = problem[np.argsort(marked, kind="stable")]
    rows, xp = problem.rows, namespace(problem.rows.Y)
    matrix, roots = problem.weighted_matrix(), rows.root_weights[:, None]
    add_to_diagonal(matrix, alpha)
    cholesky = TiledCholesky.of(matrix)
    solved = cholesky.solve(xp.concat([roots, rows.centred_targets()], axis=1))
    products = roots.T @ solved
    dual = solved[:, 1:] - solved[:, :1] * products[:, 1:] / products[:, :1]
    diagonal = column_squares(cholesky.inverse_from(first))
    diagonal -= solved[first:, 0] ** 2 / products[0, 0]
    del matrix, cholesky
    dof = options.alpha * float(xp.mean(diagonal)) * len(rows)
    fit = _certified(problem, _Solution(dual, alpha * dual, AlphaChoice(options.alpha), dof))
    return fit, dual[first:, :] / diagonal[:, None] / roots[first:, :]


def search_by_eigh(
    problem: KernelProblem, options: AlphaSearch
) -> tuple[AlphaChoice, Spectrum, StoredBasis]:
    """Choose alpha from an eigendecomposition of K, which is returned too."""
    spectrum, basis = problem.diagonalise()
    cost = 10 * len(problem.rows) ** 3 + REFIT_OVERHEAD
    cv = CrossValidation(problem.rows, spectrum, basis, options.folds, problem.refit, cost)
    return choose(cv, options), spectrum, basis


def _has_one_alpha(options: AlphaSearch) -> bool:
    return options.alpha is not None and options.alpha.min() == options.alpha.max() > 0


def _suits_band(rows: Dataset, options: AlphaSearch) -> bool:
    plain = options.is_search and options.criterion == "loo" and not options.folds
    return plain and len(rows) >= _FEWEST_BAND_ROWS and rows.Y.shape[1] <= _MOST_BAND_TARGETS


def _in_place(rows: Dataset, options: AlphaSearch) -> bool:
    return _has_one_alpha(options) or _suits_band(rows, options)


def _numbers(count: int, options: AlphaSearch, in_place: bool) -> float:
    """Cholesky and the band work within K. Diagonalising it takes four more arrays of its size."""
    return ((1.15 if in_place else 5) + bool(options.folds)) * count**2


def suits_exact(rows: Dataset, options: AlphaSearch, most_rows: int) -> bool:
    """Whether an exact fit has enough memory, and is as quick as the band on `most_rows`."""
    in_place = _in_place(rows, options)
    quick = len(rows) <= most_rows * (1 if in_place else _DIAGONALISED_SHARE)
    return quick and _numbers(len(rows), options, in_place) < 0.8 * available_floats()


def require_room(rows: Dataset, options: AlphaSearch, must_diagonalise: bool = False) -> None:
    count, in_place = len(rows), _in_place(rows, options) and not must_diagonalise
    remedy = 'Use solver="auto", which never holds the matrix of a large table.'
    job = f"An exact kernel fit on {count:,} rows"
    require_memory(_numbers(count, options, in_place), job, remedy)
    if count > LARGEST_EIGENPROBLEM and not in_place:
        raise InputError(
            f"This search takes at most {LARGEST_EIGENPROBLEM:,} rows, not {count:,}. {remedy}"
        )


def _by_eigh(problem: KernelProblem, options: AlphaSearch) -> _Solution:
    choice, spectrum, basis = search_by_eigh(problem, options)
    alpha, penalty = choice.alpha, from_numpy(choice.alpha, problem.rows.Y)
    dual = basis.vectors @ (spectrum.inverse(alpha) * spectrum.projected)
    residual = penalty * dual + basis.outside
    # K takes the null space to zero, so this part of the exact dual solution changes no
    # prediction. At a negligible alpha it would only amplify rounding.
    # Dividing by alpha also amplifies any part of it that K does not take to zero.
    outside = basis.outside - basis.vectors @ (basis.vectors.T @ basis.outside)
    roots = problem.rows.root_weights[:, None]
    outside -= roots * (problem.shares @ (outside / roots))
    dual += outside * reciprocal(penalty, penalty >= spectrum.floor / 2)
    return _Solution(dual, residual, choice, spectrum.residual_dof(alpha))


def _by_band(problem: KernelProblem, options: AlphaSearch) -> _Solution:
    choice, dual, dof = search_band(
        problem.weighted_strips, problem.times, problem.rows, options, _LEAST_CHOLESKY_ALPHA
    )
    return _Solution(dual, from_numpy(choice.alpha, dual) * dual, choice, dof)


def _by_cholesky(problem: KernelProblem, options: AlphaSearch) -> _Solution:
    assert options.alpha is not None
    rows, alpha = problem.rows, float(options.alpha[0])
    xp, roots = namespace(rows.Y), rows.root_weights[:, None]
    inverse = problem.invert(alpha)
    dual, diagonal = inverse.times(rows.centred_targets()), inverse.diagonal()
    loo = dual / diagonal[:, None] / roots

    def held_out(fold: Fold) -> Array:
        if fold.train is None:
            return inverse.left_out(fold.test, dual) / take(roots, fold.test)
        return problem.refit_residuals(fold, alpha)

    if folds := options.folds:
        held = HeldOut(held_out_positions(folds), xp.concat([held_out(fold) for fold in folds]))
    else:
        held = HeldOut(np.arange(len(rows)), loo)
    dof = options.alpha * float(xp.sum(diagonal))
    return _Solution(dual, alpha * dual, AlphaChoice(options.alpha, None, loo, held), dof)


def _certified(problem: KernelProblem, solution: _Solution) -> KernelFit:
    """Evaluate the fit with the kernel itself, and certify it.

    The lower bound is 2⟨V,Y⟩ − ‖V‖² − VᵀKV/α at V = the residuals that the solver expects.
    """
    rows, alpha = problem.rows, solution.choice.alpha
    xp, roots = namespace(rows.Y), rows.root_weights[:, None]
    dual, expected, Y = solution.dual * roots, solution.residual, rows.centred_targets()
    fitted = problem.anchors.expand(rows.X, dual)
    centred, intercept = rows.centre(rows.Y - fitted)
    squares = column_squares(centred.dense())
    penalty = float(xp.sum(from_numpy(alpha, dual) * dual * fitted))
    objective = float(xp.sum(squares)) + penalty
    bound = float(xp.sum(expected * (2 * Y - expected))) - penalty
    certificate = certify(objective, bound, float(xp.sum(column_squares(Y))))

    dof = np.maximum(solution.residual_dof + rows.repeats - len(rows), TINY)
    noise = to_numpy(column_squares(expected)) / dof
    # noise/α, which at α = 0 is replaced by the variance that makes the fit likeliest.
    likeliest = to_numpy(xp.sum(dual * fitted, axis=0)) / len(rows)
    prior = np.where(alpha > 0, noise / np.maximum(alpha, TINY), likeliest)
    posterior = KernelPosterior(problem, alpha, prior, noise)
    return KernelFit(dual, intercept, solution.choice, certificate, posterior)
