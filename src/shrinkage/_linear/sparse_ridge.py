"""`fit_ridge` for sparse rows that are too many and too wide to factorise.

Leave-one-out needs a factorisation, so folds choose alpha and give the held-out residuals. Their
fits follow the path from large alphas, which take few steps, and stop once the loss has turned.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from shrinkage._base.certificate import EXACT_FIT
from shrinkage._base.path import RegularisationPath
from shrinkage._data.dataset import Dataset, centre_on
from shrinkage._data.folds import Fold, HeldOut, held_out_positions, merge_folds
from shrinkage._linear.ridge_solver import IsotropicPosterior, RidgeFit
from shrinkage._linear.selection import AlphaChoice, AlphaSearch, best_positions
from shrinkage._linear.sparse_products import cores_for
from shrinkage._linear.sparse_solver import Accuracy, Solution, SparseDesign, SparseProblem
from shrinkage._utils.arrays import evenly_spaced, reciprocal, spans

# The gap that a direct solver must reach, and half the relative residual that scikit-learn allows.
_FINAL = Accuracy(gap=1e-6, share=5e-5**2, max_iter=20_000)
# On random, text and one-hot data, a gap of 1e-3 moved the held-out loss by under 0.1%. A search
# needs a little better than that, and intervals less.
_SEARCH, _HELD_OUT = Accuracy(gap=1e-4, max_iter=2000), Accuracy(gap=3e-3, max_iter=20_000)
# The rows to hold out. With the first, a 90% interval's coverage has a standard error of 1%. The
# second, for a search, is a rule of thumb.
_INTERVAL_ROWS, _SEARCH_ROWS = 1000, 5000
# Rule of thumb: a fit without an eighth of the rows is close to the fit with them.
_FOLDS = 8
# Rule of thumb: between alphas this close, the least loss is a few thousandths lower at most.
_PER_DECADE = 3
# Rules of thumb: the path starts this far above the largest column's sum of squares. It takes whole
# decades until it is this far above `_PathSearch.bulk`, and ends this far below the least at most.
_ABOVE_COLUMNS, _ABOVE_BULK, _BELOW_COLUMNS = 100, 10, 1e-8
# Rules of thumb: a relative change in the loss that counts, and one worth a much longer search.
_CHANGE, _LARGE_GAIN = 1e-3, 1e-2


def enough_folds(search: AlphaSearch, count: int) -> list[Fold]:
    """As many of eight random folds as hold out enough rows. They keep the search's own whole."""
    if (folds := search.folds) is None:
        order = np.random.default_rng(0).permutation(count)
        folds = [Fold(order[part]) for part in spans(count, -(-count // _FOLDS))]
    folds = merge_folds(folds, _FOLDS)
    held = np.cumsum([len(fold.test) for fold in folds])
    return folds[: np.searchsorted(held, _SEARCH_ROWS if search.is_search else _INTERVAL_ROWS) + 1]


def fit_sparse_ridge(rows: Dataset, search: AlphaSearch, scale: bool = False) -> RidgeFit:
    """Of `search` it reads `alpha` and `alphas`, which are positive, `per_target` and `folds`.

    There are no `loo_residuals` in the result.
    """
    folds = search.folds
    assert folds
    count, positions, path = len(rows), held_out_positions(folds), None
    trains = [np.bincount(fold.training_rows(count), minlength=count) for fold in folds]
    with cores_for(rows.X):
        design = SparseDesign.of(rows, scale)
        problem = SparseProblem.of(design, rows, rows.all_weights * [np.ones(count), *trains])
        if (alpha := search.alpha) is None:
            shares = rows.all_weights[positions] / rows.all_weights[positions].sum()
            searcher = _PathSearch(problem[1:], folds, shares, search.per_target)
            alpha, path, residuals = searcher.run(search.alphas)
            whole = problem[:1].solve(alpha, [_FINAL])[0]
        else:
            fits = problem.solve(alpha, [_FINAL] + [_HELD_OUT] * len(folds))
            whole, residuals = fits[0], _held_out(fits[1:], folds)
        coef, intercept = design.in_data_units(whole)
        held_out = HeldOut(positions, residuals)
        posterior = _posterior(design, rows, held_out)
    choice = AlphaChoice(alpha, path, None, held_out)
    return RidgeFit(coef, intercept, choice, whole.certificate(_FINAL.gap), posterior)


def _held_out(fits: Solution, folds: Sequence[Fold]) -> NDArray:
    """The residuals (m × t) of each fold's validation rows under its own fit."""
    pairs = zip(fits.residuals, folds, strict=True)
    return np.concatenate([each.T[fold.test] for each, fold in pairs])


@dataclass
class _PathSearch:
    """The `loss` and ‖W‖² (t each) at every alpha so far, and each target's `best` residuals.

    `problem` has the weights of the `folds`. `shares` weight their validation rows, and add to 1.
    """

    problem: SparseProblem
    folds: Sequence[Fold]
    shares: NDArray
    per_target: bool
    alphas: list[float] = field(default_factory=list)
    loss: list[NDArray] = field(default_factory=list)
    squares: list[NDArray] = field(default_factory=list)
    best: NDArray | float = 0.0

    def run(self, alphas: NDArray | None) -> tuple[NDArray, RegularisationPath, NDArray]:
        """Each target's alpha, the path, and the held-out residuals (m × t) at those alphas."""
        if alphas is None:
            self._descend()
            alphas = np.sort(self.alphas)
        else:
            start = None
            for alpha in np.unique(alphas)[::-1]:
                start = self._visit(alpha, start).coef
        order = [self.alphas.index(alpha) for alpha in alphas]
        loss, squares = np.array(self.loss)[order], np.array(self.squares)[order]
        path = RegularisationPath.of_targets(alphas, loss, None, squares, self.per_target)
        return np.array(self.alphas)[self._best_positions()], path, np.asarray(self.best)

    def _best_positions(self) -> NDArray:
        return best_positions(np.array(self.loss), self.per_target)

    def _visit(self, alpha: float, start: NDArray | None) -> Solution:
        problem = self.problem
        fits = problem.solve(
            np.full(len(problem.targets), alpha), [_SEARCH] * len(self.folds), start
        )
        residuals = _held_out(fits, self.folds)
        self.alphas.append(alpha)
        self.loss.append(self.shares @ residuals**2)
        self.squares.append(np.mean(fits.coef**2 @ problem.design.penalties, axis=0))
        self.best = np.where(self._best_positions() == len(self.loss) - 1, residuals, self.best)
        return fits

    def _descend(self) -> None:
        """Visit alphas top × 10^(−step/3), and then any that were skipped beside the best."""
        squares = self.problem.design.squares
        sizes = np.sort(squares[squares > 0])[::-1] if squares.any() else np.ones(1)
        top, lowest = _ABOVE_COLUMNS * sizes[0], _BELOW_COLUMNS * sizes[-1]
        # Above the first, most of the model is yet to come. Below the second, little is.
        order = min(len(sizes), self.problem.weights.shape[1])
        bulk, tail = sizes[order // 10], sizes[9 * order // 10]
        steps, start, earlier = [0], None, None
        while True:
            alpha = top * 10 ** (-steps[-1] / _PER_DECADE)
            fits = self._visit(alpha, start)
            if alpha < lowest or fits.steps.max() >= _SEARCH.max_iter:
                break
            if alpha < bulk and self._has_turned(fits, alpha < tail):
                break
            steps.append(steps[-1] + (_PER_DECADE if alpha > _ABOVE_BULK * bulk else 1))
            start = fits.coef
            if earlier is not None:
                ratio = (steps[-1] - steps[-2]) / (steps[-2] - steps[-3])
                start = start + ratio * (start - earlier)
            earlier = fits.coef
        for _ in range(_PER_DECADE - 1):
            near = {steps[best] + side for best in self._best_positions() for side in (-1, 1)}
            for step in sorted(near.intersection(range(max(steps))).difference(steps)):
                steps.append(step)
                self._visit(top * 10 ** (-step / _PER_DECADE), None)

    def _has_turned(self, fits: Solution, level_will_do: bool) -> bool:
        """Whether every target's loss has risen, or has levelled, with no large gain in sight."""
        loss = np.array(self.loss)
        loss = loss if self.per_target else loss.mean(axis=1, keepdims=True)
        risen = loss[-1] > (1 + _CHANGE) * loss.min(axis=0)
        level = loss[-1] >= (1 - _CHANGE) * loss[-2] - EXACT_FIT * loss[0]
        turned = (risen & (loss[-1] > loss[-2])) | (level & level_will_do)
        return bool(turned.all()) and not self._small_columns_matter(fits)

    def _small_columns_matter(self, fits: Solution) -> bool:
        """Whether columns in units so small that alpha still hides them explain the residuals.

        At the optimum zᵀr = αw, so freeing one column would take (αw)²/‖z‖² from ‖r‖². Noise gives
        up to 2 log(columns) variances of that, and anything at all in a column of a few entries.
        """
        problem, alpha = self.problem, self.alphas[-1]
        design, weights = problem.design, problem.weights[0]
        small = (design.squares > 0) & (design.squares < alpha)
        hidden = small & (design.columns.counts > 30)
        factors = alpha**2 * design.penalties[hidden] / design.squares[hidden]
        left = (fits.residuals[0] ** 2 @ weights)[:, None]
        noise = 2 * math.log(len(hidden) + 1) * left / np.count_nonzero(weights)
        gains = np.maximum(factors * fits.coef[0][:, hidden] ** 2 - noise, 0)
        if np.any(gains.sum(axis=1) > _LARGE_GAIN * left[:, 0]):
            return True
        # Columns of a few entries are judged together, by how they would move held-out rows.
        steps = fits.coef * reciprocal(design.squares, small)
        each = zip(self.folds, steps, problem.means, strict=True)
        X, rest = design.columns.matrix, _held_out(fits, self.folds)
        moves = np.concatenate([X[fold.test] @ own.T - mean @ own.T for fold, own, mean in each])
        along = np.maximum(self.shares @ (moves * rest), 0)
        sizes = (self.shares @ moves**2) * (self.shares @ rest**2)
        return bool(np.any(along**2 > _LARGE_GAIN * sizes))


def _posterior(design: SparseDesign, rows: Dataset, held_out: HeldOut) -> IsotropicPosterior:
    """The line in a row's squared length that best fits the squared held-out residuals."""
    sample = evenly_spaced(len(held_out.positions), _INTERVAL_ROWS)
    stats, some = design.columns.stats, rows[held_out.positions[sample]]
    Z = centre_on(some.X, stats.x_mean, None).scaled(design.multipliers)
    lengths, roots = Z.row_squares(), some.root_weights[:, None]
    unit = lengths.mean() or 1.0
    terms = roots * np.column_stack([np.ones(len(some)), lengths / unit])
    squares = roots * held_out.residuals[sample] ** 2
    noise, growth = np.transpose([nnls(terms, each)[0] for each in squares.T])
    freedom = np.full(len(noise), float(len(held_out.positions)))
    return IsotropicPosterior(stats.x_mean, design.multipliers, noise, growth / unit, freedom)
