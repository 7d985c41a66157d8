"""Choosing a margin model's alpha by its validation loss, along a warm-started path."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.losses import SQUARE, Loss
from shrinkage._base.path import RegularisationPath
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold, held_out_positions, restrict_folds
from shrinkage._kernel.exact import KernelProblem, search_by_eigh
from shrinkage._kernel.kernels import Kernel
from shrinkage._linear.ridge_solver import fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._margin.problem import MarginSolution, OneVsRest, decisions
from shrinkage._margin.solvers import VALIDATION_TOL, solve_all

# Rules of thumb: two alphas to a decade, for up to twelve decades. Finer steps cost more fits.
_STEP, _MAX_STEPS = math.sqrt(10), 24
# Rule of thumb: the search turns back after this many steps without a gain.
_PATIENCE = 2
# Rules of thumb. Random folds are used only until they hold this many rows. With so many, the loss
# is smooth along the path, and one rise by the share `_CLEAR_RISE` turns the search back.
ENOUGH_VALIDATION_ROWS, _CLEAR_RISE = 4000, 0.02
# Rule of thumb: losses within this share tie. Validation rows miss a weak penalty's outliers.
_TIE = 0.005
# Rule of thumb: a rough solution's dual below this share of its bound would not reach the bound.
_CLEAR_OF_BOUND = 0.9
# Rule of thumb: this much of an imagined mislabelled row keeps alpha off 0 on separable classes.
_LABEL_NOISE = 0.05
# Rules of thumb: ridge picks the first alpha on so many rows, or so many multiplications' worth.
_PILOT_ROWS, _PILOT_BUDGET = 500, 2e9
# Rule of thumb: columns share a scale if their entries are within this factor, as word counts are.
_SAME_SCALE = 100


@dataclass(frozen=True)
class PathStep:
    """Each fold's solutions at one alpha, and the out-of-fold decisions at `positions`."""

    alpha: NDArray
    solutions: list[list[MarginSolution]]
    positions: NDArray
    decisions: NDArray
    loss: float
    norm: float
    path: RegularisationPath | None = None


@dataclass(frozen=True)
class FoldProblems:
    """The problems of each fold or, without `folds`, of all rows, for approximate leave-one-out."""

    problems: Sequence[OneVsRest]
    weights: NDArray
    folds: Sequence[Fold] | None = None

    @classmethod
    def of(cls, whole: OneVsRest, folds: Sequence[Fold] | None) -> "FoldProblems":
        problems = [whole.trained_on(fold) for fold in folds] if folds else [whole]
        return cls(problems, whole.weights, folds)

    @property
    def positions(self) -> NDArray:
        return held_out_positions(self.folds) if self.folds else np.arange(len(self.weights))

    def solve(
        self, alpha: NDArray, starts: Sequence[Sequence[MarginSolution]] | None = None
    ) -> PathStep:
        first, positions = self.problems[0], self.positions
        tol = VALIDATION_TOL if self.folds else VALIDATION_TOL / 100
        solutions = solve_all(self.problems, alpha, starts, tol, to_validate=True)
        if self.folds:
            pairs = zip(solutions, self.folds, strict=True)
            held_out = np.vstack([decisions(own)[fold.test] for own, fold in pairs])
        else:
            shifts = first.map(lambda k: _leave_one_out_shift(first, k, solutions[0][k]))
            held_out = decisions(solutions[0]) - np.column_stack(shifts)
        margins = first.signs[positions] * held_out
        loss = validation_loss(first.loss, margins, self.weights[positions])
        points = [solution.point for solution in solutions[0]]
        squares = sum(first.space.inner(point.coef, point.coef, point.scores) for point in points)
        return PathStep(alpha, solutions, positions, held_out, loss, math.sqrt(max(squares, 0)))


def choose_alpha(validation: FoldProblems, alphas: NDArray | None) -> PathStep:
    """Among `alphas`, or else by stepping downhill from where ridge does well."""
    steps, first = list[PathStep](), validation.problems[0]
    is_smooth = len(validation.positions) >= ENOUGH_VALIDATION_ROWS

    def follow(path: NDArray, step: PathStep | None, patience: float = math.inf) -> None:
        idle = 0
        for alpha in path:
            starts = step.solutions if step else None
            step = validation.solve(np.full(first.n_columns, alpha), starts)
            gained = all(step.loss < (1 - _TIE / 2) * earlier.loss for earlier in steps)
            steps.append(step)
            if is_smooth and step.loss > (1 + _CLEAR_RISE) * min(each.loss for each in steps):
                idle += 1
            if (idle := 0 if gained else idle + 1) >= patience:
                return
            if patience < math.inf and path[-1] < alpha and _has_hard_margin(validation, step):
                return

    if alphas is not None:
        follow(np.unique(first.positive_alphas(alphas))[::-1], None)
    else:
        least, factors = first.space.min_alpha(validation.weights), _STEP ** np.arange(_MAX_STEPS)
        start = max(_pilot_alpha(validation), least)
        follow((start / factors)[start / factors >= least], None, _PATIENCE)
        if _best_step(steps) is steps[0]:
            follow(start * factors[1:], steps[0], _PATIENCE)
        if not validation.folds:  # Without the folds' noise, finer steps mean something.
            best = _best_step(steps)
            for factor in _STEP**0.5, _STEP**-0.5:
                follow(factor * best.alpha[:1], best)
    tried = sorted((step.alpha[0], step.loss, step.norm) for step in steps)
    return replace(_best_step(steps), path=RegularisationPath(*np.transpose(tried)))


def _has_hard_margin(validation: FoldProblems, step: PathStep) -> bool:
    """Whether no row pays a hinge's loss, so that every smaller alpha gives the same models."""
    loss = validation.problems[0].loss
    if not (loss.is_hinge_like and loss.is_monotone):
        return False
    return all(
        solution.certificate.converged
        and solution.duals[problem.weights > 0].max() < _CLEAR_OF_BOUND * loss.dual_range[1]
        for problem, solutions in zip(validation.problems, step.solutions, strict=True)
        for solution in solutions
    )


def validation_loss(loss: Loss, margins: NDArray, weights: NDArray) -> float:
    noise = _LABEL_NOISE / max(weights.sum(), len(weights)) * np.abs(margins)
    losses = (loss.validation_value or loss.value)(margins) + noise
    return float(np.average(losses.mean(axis=1), weights=weights))


def suits_leave_one_out(whole: OneVsRest) -> bool:
    """Whether the loss is smooth and the Hessian of all the rows is affordable."""
    affordable = whole.space.factorises and len(whole.signs) <= whole.space.max_hessian_rows
    return whole.loss.curvature is not None and affordable


def _leave_one_out_shift(whole: OneVsRest, column: int, solution: MarginSolution) -> NDArray:
    """What each row adds to its own decision, as one Newton step without that row would undo it."""
    assert whole.loss.curvature is not None
    curvature = whole.weights * np.maximum(whole.loss.curvature(solution.duals), 1e-30)
    influence = whole.space.self_influence(curvature, solution.alpha, whole.intercept)
    return whole.weights * whole.signs[:, column] * solution.duals * influence


def _pilot_alpha(validation: FoldProblems) -> float:
    """The largest alpha at which ridge, on a sample, gains nearly all it can, on this loss's scale.

    One factorisation shows ridge the whole spectrum, so it copes with columns of any scale. But a
    sample says little of many sparse columns. If those share a scale, a row's length stands in.
    """
    first = validation.problems[0]
    space, count = first.space, len(first.signs)
    size = _PILOT_ROWS if space.is_dual else max(int(_PILOT_BUDGET / space.size**2), _PILOT_ROWS)
    sample = np.sort(np.random.default_rng(0).permutation(count)[:size])
    to_loss_scale = first.loss.curvature_at_zero / SQUARE.curvature_at_zero
    X, weights = space.restricted(sample).matrix, validation.weights[sample]
    if sparse.issparse(X) and not space.factorises and (length := _squared_length(X)):
        return length * float(validation.weights.mean()) * to_loss_scale
    options = AlphaSearch(folds=restrict_folds(validation.folds or [], sample, count) or None)
    rows = Dataset(X, first.signs[sample], weights, first.intercept)
    if space.is_dual:
        path = search_by_eigh(KernelProblem.of(rows, Kernel("precomputed")), options)[0].path
    else:
        path = fit_ridge(rows, options).choice.path
    assert path is not None
    good = path.loss <= path.loss.min() + 0.02 * (path.loss[-1] - path.loss.min())
    return float(path.alphas[good].max()) * to_loss_scale


def _squared_length(X: sparse.csr_array) -> float | None:
    """That of a typical row, unless some column's entries dwarf those of most columns."""
    sums, counts = np.bincount(X.indices, X.data**2), np.bincount(X.indices)
    squares = sums[sums > 0] / counts[sums > 0]
    if not len(squares) or squares.max() > _SAME_SCALE**2 * np.median(squares):
        return None
    return float(min(sums.sum(), X.nnz * np.median(squares)) / X.shape[0])


def _best_step(steps: Sequence[PathStep]) -> PathStep:
    """The largest alpha among those that tie with the best."""
    enough = (1 + _TIE) * min(step.loss for step in steps)
    return max((step for step in steps if step.loss <= enough), key=lambda step: step.alpha[0])
