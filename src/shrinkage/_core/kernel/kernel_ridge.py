"""Kernel ridge regression: ridge with K for XXᵀ, and an intercept that is not penalised."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import (
    TINY,
    Array,
    Host,
    column_squares,
    like,
    namespace,
    reciprocal,
    take,
    to_host,
)
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.base.cholesky import NotPositiveDefiniteError
from shrinkage._core.base.linalg import LARGEST_EIGENPROBLEM
from shrinkage._core.base.resources import require_memory, spare_numbers
from shrinkage._core.data.folds import Fold, HeldOut, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.banded_search import search_band
from shrinkage._core.kernel.kernels import Expansion
from shrinkage._core.kernel.posterior import KernelPosterior
from shrinkage._core.kernel.problem import KernelProblem, cholesky_floor
from shrinkage._core.linear.bases import StoredBasis
from shrinkage._core.linear.selection import Choice, Request, choose
from shrinkage._core.linear.spectrum import Spectrum
from shrinkage._errors import InputError

# With fewer rows or more targets, diagonalising is as quick as the band.
_FEWEST_BAND_ROWS = 2000
_MOST_BAND_TARGETS = 32
_DIAGONALISED_SHARE = 0.7


@dataclass(frozen=True)
class KernelFit:
    """Predicts intercept + K(X, anchors) dual."""

    dual: Array
    intercept: Array
    choice: Choice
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
    choice: Choice
    residual_freedom: Host


def fit_kernel_ridge(problem: KernelProblem, request: Request) -> KernelFit:
    rows, solution = problem.rows, None
    require_room(rows, request)
    try:
        if _one_strength(request) and len(rows) > 1:
            assert request.alpha is not None
            solution = _at_one_strength(problem, request.alpha, request)
        elif _suits_band(rows, request):
            solution = _along_the_band(problem, request)
    except NotPositiveDefiniteError:
        _require_room(len(rows), request, in_place=False)
    return _finish(problem, solution or _along_the_path(problem, request))


def search(problem: KernelProblem, request: Request) -> tuple[Choice, Spectrum, StoredBasis]:
    spectrum, basis = problem.diagonalise()
    cost = 10 * len(problem.rows) ** 3 + 2e7
    return choose(problem.rows, spectrum, basis, request, problem.refit, cost), spectrum, basis


def _one_strength(request: Request) -> bool:
    return request.alpha is not None and request.alpha.min() == request.alpha.max() > 0


def _suits_band(rows: Rows, request: Request) -> bool:
    plain = request.is_search and request.criterion == "loo" and not request.folds
    return plain and len(rows) >= _FEWEST_BAND_ROWS and rows.Y.shape[1] <= _MOST_BAND_TARGETS


def _in_place(rows: Rows, request: Request) -> bool:
    return _one_strength(request) or _suits_band(rows, request)


def _numbers(count: int, request: Request, in_place: bool) -> float:
    """Cholesky and the band work within K. Diagonalising it takes four more arrays of its size."""
    return ((1.15 if in_place else 5) + bool(request.folds)) * count**2


def suits_exact(rows: Rows, request: Request, most_rows: int) -> bool:
    """Whether an exact fit has memory enough, and takes no longer than on `most_rows` in place."""
    in_place = _in_place(rows, request)
    quick = len(rows) <= most_rows * (1 if in_place else _DIAGONALISED_SHARE)
    return quick and _numbers(len(rows), request, in_place) < 0.8 * spare_numbers()


def require_room(rows: Rows, request: Request) -> None:
    _require_room(len(rows), request, _in_place(rows, request))


def _require_room(count: int, request: Request, in_place: bool) -> None:
    remedy = 'Use solver="auto", which never holds the matrix of a large table.'
    require_memory(
        _numbers(count, request, in_place), f"An exact kernel fit on {count:,} rows", remedy
    )
    if count > LARGEST_EIGENPROBLEM and not in_place:
        raise InputError(
            f"This search takes at most {LARGEST_EIGENPROBLEM:,} rows, not {count:,}. {remedy}"
        )


def _along_the_path(problem: KernelProblem, request: Request) -> _Solution:
    choice, spectrum, basis = search(problem, request)
    alpha, strength = choice.alpha, like(choice.alpha, problem.rows.Y)
    dual = basis.vectors @ (spectrum.inverse(alpha) * spectrum.projected)
    residual = strength * dual + basis.outside
    # K takes the null space to zero, so this part of the exact dual solution changes no
    # prediction. At negligible strengths it would only amplify rounding.
    dual += basis.outside * reciprocal(strength, strength >= spectrum.floor / 2)
    return _Solution(dual, residual, choice, spectrum.residual_freedom(alpha))


def _along_the_band(problem: KernelProblem, request: Request) -> _Solution:
    matrix = problem.weighted_matrix()
    xp = namespace(matrix)
    trace = float(xp.sum(xp.linalg.diagonal(matrix)))
    weakest = cholesky_floor(trace)
    if weakest <= 0 or (request.alphas is not None and request.alphas.min() <= weakest):
        raise NotPositiveDefiniteError
    Y = problem.rows.centred_targets()
    choice, dual, freedom = search_band(matrix, problem.rows, Y, request, weakest, trace)
    return _Solution(dual, like(choice.alpha, Y) * dual, choice, freedom)


def _at_one_strength(problem: KernelProblem, alpha: Host, request: Request) -> _Solution:
    rows, strength = problem.rows, float(alpha[0])
    xp, roots = namespace(rows.Y), rows.root_weights[:, None]
    inverse = problem.invert(strength)
    dual, diagonal = inverse.times(problem.rows.centred_targets()), inverse.diagonal()
    loo = dual / diagonal[:, None] / roots

    def held_out(fold: Fold) -> Array:
        if fold.train is None:
            return inverse.left_out(fold.test, dual) / take(roots, fold.test)
        return problem.refit_residuals(fold, strength)

    if folds := request.folds:
        held = HeldOut(held_out_positions(folds), xp.concat([held_out(fold) for fold in folds]))
    else:
        held = HeldOut(np.arange(len(rows)), loo)
    freedom = alpha * float(xp.sum(diagonal))
    return _Solution(dual, strength * dual, Choice(alpha, None, loo, held), freedom)


def _finish(problem: KernelProblem, solution: _Solution) -> KernelFit:
    """Evaluate the fit with the kernel itself, and certify it.

    The lower bound is 2⟨V,Y⟩ − ‖V‖² − VᵀKV/α at V = the residuals that the solver expects.
    """
    rows, alpha = problem.rows, solution.choice.alpha
    xp, roots = namespace(rows.Y), rows.root_weights[:, None]
    dual, expected, Y = solution.dual * roots, solution.residual, problem.rows.centred_targets()
    fitted = problem.anchors.expand(rows.X, dual)
    centred, intercept = rows.centre(rows.Y - fitted)
    squares = column_squares(centred.dense())
    penalty = float(xp.sum(like(alpha, dual) * dual * fitted))
    objective = float(xp.sum(squares)) + penalty
    bound = float(xp.sum(expected * (2 * Y - expected))) - penalty
    certificate = certify(objective, bound, float(xp.sum(column_squares(Y))))

    freedom = np.maximum(solution.residual_freedom + rows.repeats - len(rows), TINY)
    noise = to_host(column_squares(expected)) / freedom
    # noise/α, which at α = 0 is replaced by the variance that makes the fit likeliest.
    likeliest = to_host(xp.sum(dual * fitted, axis=0)) / len(rows)
    prior = np.where(alpha > 0, noise / np.maximum(alpha, TINY), likeliest)
    posterior = KernelPosterior(problem, alpha, prior, noise)
    return KernelFit(dual, intercept, solution.choice, certificate, posterior)
