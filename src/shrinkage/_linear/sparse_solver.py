"""Ridge on sparse rows by preconditioned conjugate gradients, in memory linear in the entries.

With Z the weighted, centred and scaled inputs, it solves (ZᵀZ + αI)W = ZᵀYc. The residuals are a
dual point that lies ‖g‖²/α below the objective, where g is what W leaves of that equation.
Dense columns in large units get a closer bound, from `SparseDesign.block_root`.

Start at `SparseProblem`. Several fits share each pass over the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import EXACT_FIT, Certificate, certify
from shrinkage._data.dataset import Dataset, Moments, unlabelled
from shrinkage._linear.sparse_products import (
    MOST_VECTORS,
    GramProducts,
    SparseColumns,
    aligned_zeros,
    padded,
)
from shrinkage._utils.arrays import column_squares, reciprocal, spans
from shrinkage._utils.linalg import invert_cholesky
from shrinkage._utils.resources import kept_threads, parallel_map, require_memory

# The preconditioner leaves alone the columns below this many times `_wide_bulk`. Of 0, 3, 10 and
# 30, it took the fewest steps on random, TF-IDF and count matrices at small alphas.
_FLOOR = 10
# Rules of thumb: with entries in this share of the rows, and up to this many columns, their block
# costs a few dozen steps at most. For 100 correlated ones it saved over a thousand.
_DENSE, _MOST_DENSE = 0.25, 1024
# Far above the block's rounding, which would otherwise make it indefinite if columns repeat.
_JITTER = 1e-10
# Rule of thumb: a gap that this many fresh starts leave is rounding.
_MOST_RUNS = 4
# Rule of thumb: a gap this far within its tolerance is enough, whatever its share of the first.
_ROUNDING = 1e-8
# Products in float32 keep twice the vectors in cache. Rules of thumb: they serve for this many
# steps, or until gᵀM⁻¹g has fallen this far, if the sums of squares lie in this range.
_FLOAT32_STEPS, _FLOAT32_FALL, _FLOAT32_RANGE = 60, 1e-11, (1e-12, 1e12)


@dataclass(frozen=True)
class SparseDesign:
    """The inputs, each column's multiplier, and `squares`, the diagonal of ZᵀZ on those in use.

    The solver works in the units of X, so scaling a column only changes its penalty. The
    preconditioner M is diagonal, in a `table` for `loops.take_step`, but for the `dense` columns.
    Those are often correlated, so it has their `block` of the Gram matrix.
    """

    columns: SparseColumns
    multipliers: NDArray
    squares: NDArray
    table: NDArray
    dense: NDArray
    block: NDArray

    @classmethod
    def of(cls, rows: Dataset, scale: bool = False) -> Self:
        columns = SparseColumns.of(rows).compacted()
        multipliers = columns.stats.multipliers(scale)
        priors = multipliers[columns.used] ** 2
        squares, varies = columns.stats.x_squares[columns.used] * priors, priors > 0
        penalties, floor = reciprocal(priors, varies), _FLOOR * _wide_bulk(squares, len(rows))
        diagonal = np.where(varies, np.maximum(squares, floor) * penalties, np.inf)
        dense = np.flatnonzero(varies & (columns.counts > _DENSE * len(rows)))
        dense = dense[np.argsort(-squares[dense], kind="stable")[:_MOST_DENSE]]
        block = np.zeros((0, 0))
        if len(dense):
            X = columns.matrix[:, dense].toarray()
            block = Moments.of(unlabelled(X, rows.weights, rows.intercept)).xx
            diagonal[dense], priors[dense] = np.inf, 0  # The loops leave these columns out.
        table = np.array([penalties, priors, diagonal])
        return cls(columns, multipliers, squares, table, dense, block)

    def block_root(self, alpha: float) -> tuple[NDArray, float]:
        """R such that RᵀR is M⁻¹ on the dense columns, and c such that cRᵀR ⪰ (ZᵀZ + αI)⁻¹ there.

        With T the other columns' sum of squares, the Schur complement is at least α/(T + α) of the
        block. c is 0 where the jitter is too much of M for that to give a bound.
        """
        block = self.block + np.diag(alpha * self.penalties[self.dense])
        units = np.diagonal(block) ** -0.5
        root = invert_cholesky(block * units * units[:, None] + _JITTER * np.eye(len(units)))
        others, jitter = np.delete(self.squares, self.dense).sum(), _JITTER * np.sum(root**2)
        return root * units, 2 * (1 + others / alpha) if jitter < 0.5 else 0.0

    @property
    def penalties(self) -> NDArray:
        return self.table[0]

    def in_data_units(self, fit: "Solution") -> tuple[NDArray, NDArray]:
        """The coefficients (d × t) and intercepts (t) for X itself, under one row of weights."""
        return self.columns.widened(fit.coef.T), fit.intercept - fit.coef @ self.columns.offsets


def _wide_bulk(squares: NDArray, count: int) -> float:
    """What the columns beyond the `count` largest add to each eigenvalue of ZZᵀ, on average.

    It keeps those eigenvalues away from 0 at any alpha, which scaling such columns would undo.
    """
    if (beyond := len(squares) - count) <= 0:
        return 0.0
    return float(np.partition(squares, beyond)[:beyond].sum() / count)


class Accuracy(NamedTuple):
    """Stop at this relative duality `gap`, once it is also this `share` of the first one."""

    gap: float
    share: float = 1.0
    max_iter: int = 1000


@dataclass(frozen=True)
class Solution:
    """Each array has the shape of the fits, f × t, along its first axes.

    `coef` (f × t × d) is on the columns in use, in the units of X. `residuals` (f × t × n) include
    the rows of weight 0. `gap` is absolute, and `baseline` is the constant model's objective.
    With dense columns, the gap is a proof only under the design's own weights.
    """

    coef: NDArray
    intercept: NDArray
    residuals: NDArray
    objective: NDArray
    gap: NDArray
    baseline: NDArray
    steps: NDArray

    def __getitem__(self, index: int | slice) -> "Solution":
        return Solution(*(array[index] for array in vars(self).values()))

    def certificate(self, tolerance: float) -> Certificate:
        """Of all the fits together."""
        objective, steps = self.objective.sum(), int(self.steps.max())
        return certify(objective, objective - self.gap.sum(), self.baseline.sum(), tolerance, steps)


@dataclass(frozen=True)
class SparseProblem:
    """A fit for each of the centred `targets` (t × n) under each row of `weights` (f × n).

    A fold is a row of weights with zeros. `means` (f × d) and `y_means` (f × t) are under each.
    """

    design: SparseDesign
    targets: NDArray
    weights: NDArray
    means: NDArray
    y_means: NDArray

    @classmethod
    def of(cls, design: SparseDesign, rows: Dataset, weights: NDArray) -> Self:
        """For the rows of the design. Under weights that are all 0, the fit is 0."""
        columns, targets = design.columns, rows.Y.shape[1]
        job = f"Fitting {targets:,} targets to {len(rows):,} rows × {rows.width:,} columns"
        numbers = len(weights) * targets * (3 * len(rows) + 6 * columns.matrix.shape[1])
        require_memory(numbers, job, "Fit fewer targets at a time, or use fewer folds.")
        totals, Y = weights.sum(axis=1, keepdims=True), rows.Y - columns.stats.y_mean
        inverse = reciprocal(totals, totals > 0) * rows.intercept

        def sums(own: NDArray) -> NDArray:
            if not rows.total_weight / 2 < own.sum():
                return columns.matrix.T @ own
            # Only the rows that differ from the design's, which weigh too little to cost digits.
            others = np.flatnonzero(change := own - rows.all_weights)
            return rows.total_weight * columns.mean + columns.matrix[others].T @ change[others]

        means = inverse * np.array([sums(own) for own in weights])
        y_means = np.where(totals > 0, inverse * (weights @ Y), -columns.stats.y_mean)
        return cls(design, np.ascontiguousarray(Y.T), weights, means, y_means)

    def __getitem__(self, index: slice) -> Self:
        return type(self)(
            self.design, self.targets, self.weights[index], self.means[index], self.y_means[index]
        )

    def solve(
        self, alpha: NDArray, accuracy: Sequence[Accuracy], start: NDArray | None = None
    ) -> Solution:
        """With a positive alpha for each target, and an accuracy for each row of weights.

        `start` is like the `coef` of a `Solution`.
        """
        shape = len(self.weights), len(self.targets)
        folds, targets = np.indices(shape).reshape(2, -1)

        def of_batch(batch: slice) -> tuple[NDArray, ...]:
            some = folds[batch], targets[batch]
            first = None if start is None else start[some]
            return _Batch(self, *some, alpha[some[1]]).solve([accuracy[f] for f in some[0]], first)

        batches = spans(len(folds), MOST_VECTORS)
        together = len(batches) >= kept_threads()  # Otherwise the threads share each batch's rows.
        parts = zip(*parallel_map(of_batch, batches, together), strict=True)
        joined = (np.concatenate(part) for part in parts)
        return Solution(*(array.reshape(*shape, *array.shape[1:]) for array in joined))


class _Batch:
    """A few fits that share each pass over the rows, as the columns of `padded` arrays.

    The state is `coef`, and `descent`, which is g. For each fit it has the `objective`, the `gap`,
    and gᵀM⁻¹g, which is `remaining`. `dense_step` is M⁻¹g on the dense columns.
    """

    def __init__(
        self, problem: SparseProblem, folds: NDArray, targets: NDArray, alpha: NDArray
    ) -> None:
        self.design, self.count = problem.design, len(folds)
        weights, Y = padded(problem.weights[folds].T), problem.targets[targets]
        y_mean = problem.y_means[folds, targets]
        self.y_mean = y_mean + self.design.columns.stats.y_mean[targets]
        self.weights, self.Y = weights, padded((Y - y_mean[:, None]).T)
        self.means = padded(problem.means[folds].T)
        self.size = size = weights.shape[1]
        self.baseline = _column_products(weights * self.Y, self.Y)
        self.alpha, self.steps = np.resize(alpha, size), np.zeros(size, int)
        self.products = GramProducts.of(self.design.columns.matrix, size)
        distinct = np.unique(alpha) if len(self.design.dense) else ()
        self.roots = [(self.alpha == each, *self.design.block_root(each)) for each in distinct]

    def solve(self, accuracy: Sequence[Accuracy], start: NDArray | None) -> tuple[NDArray, ...]:
        """The fields of a `Solution`."""
        self.coef = aligned_zeros(*self.means.shape) if start is None else padded(start.T)
        self.tolerance, share, max_iter = np.resize(np.array(accuracy), (self.size, 3)).T
        errors, shift = self._measure()
        most, rough = share * self.gap, self._suits_float32()
        # Rounding parts the updated g from the true one, so each run ends by measuring that.
        for run in range(_MOST_RUNS):
            if not (self._is_short(most) & (self.steps < max_iter)).any():
                break
            if rough and run == 0:
                matrix, order = self.design.columns.rounded
                rounded = GramProducts.of(matrix, self.size, np.float32)
                weights = self.weights.astype(np.float32).take(order, axis=0)
                limit = np.minimum(max_iter, _FLOAT32_STEPS)
                self._iterate(rounded, weights, most, limit, _FLOAT32_FALL * self.remaining)
            else:
                self._iterate(self.products, self.weights, most, max_iter, 0.0)
            errors, shift = self._measure()
        intercept = self.y_mean - shift[: self.count]
        totals = self.objective, self.gap, self.baseline, self.steps
        return tuple(array[: self.count] for array in (self.coef.T, intercept, -errors.T, *totals))

    def _suits_float32(self) -> bool:
        columns, (low, high) = self.design.columns, _FLOAT32_RANGE
        sizes = np.r_[columns.stats.x_squares, self.baseline, self.alpha, self.weights.max()]
        return bool(sizes.max() < high and sizes[sizes > 0].min() > low)

    def _is_short(self, most: NDArray) -> NDArray:
        allowed = self.tolerance * np.maximum(self.objective, EXACT_FIT * self.baseline)
        return self.gap > np.minimum(allowed, np.maximum(most, _ROUNDING * allowed))

    def _measure(self) -> tuple[NDArray, NDArray]:
        """Sets the state from `coef` and the rows. Gives the errors, and meansᵀcoef."""
        errors, shift = self.Y.copy(), _column_products(self.means, self.coef)
        squares = self.products.multiply(self.weights, self.coef, shift, errors)
        self.objective = squares + self.alpha * (self.design.penalties @ self.coef**2)
        # g is what a whole step along `coef` leaves of 0.
        self.descent = aligned_zeros(*self.coef.shape)
        self._step(self.products, np.ones(self.size), self.coef, np.zeros_like(self.coef))
        return errors, shift

    def _step(self, by: GramProducts, lengths: NDArray, direction: NDArray, coef: NDArray) -> None:
        from shrinkage._linear.loops import take_step

        numbers, table = (tuple(lengths), tuple(self.alpha)), self.design.table
        self.remaining, squares = take_step(
            *numbers, table, by.images, direction, coef, self.descent
        )
        self.gap = squares / self.alpha
        self.dense_step = self.descent[self.design.dense]
        for fits, root, factor in self.roots:
            descent, others = self.dense_step[:, fits], self.gap[fits]
            half, priors = root @ descent, 1 / self.design.penalties[self.design.dense]
            self.remaining[fits] += (within := column_squares(half))
            self.gap[fits] = others + priors @ descent**2 / self.alpha[fits]
            if factor:  # By the triangle inequality, in the norm of (ZᵀZ + αI)⁻¹.
                closer = (np.sqrt(others) + np.sqrt(factor * within)) ** 2
                self.gap[fits] = np.minimum(self.gap[fits], closer)
            self.dense_step[:, fits] = root.T @ half

    def _turn(self, ratios: NDArray, direction: NDArray) -> tuple[NDArray, NDArray]:
        """`loops.next_direction`, with the dense columns' part of M⁻¹g."""
        from shrinkage._linear.loops import next_direction

        numbers, table = (tuple(ratios), tuple(self.alpha)), self.design.table
        shift, penalty = next_direction(*numbers, table, self.means, self.descent, direction)
        if len(dense := self.design.dense):
            before = direction[dense].astype(np.float64)
            direction[dense] += self.dense_step
            after = direction[dense].astype(np.float64)
            shift += np.sum(self.means[dense] * (after - before), axis=0)
            penalty += self.alpha * (self.design.penalties[dense] @ (after**2 - before**2))
        return shift, penalty

    def _iterate(
        self,
        by: GramProducts,
        weights: NDArray,
        most: NDArray,
        max_iter: NDArray,
        floor: NDArray | float,
    ) -> None:
        """Conjugate gradients. A fit stays still once it is done, or is down to the `floor`."""
        direction = aligned_zeros(*self.coef.shape, dtype=weights.dtype)
        ratios, active = np.zeros(self.size), np.ones(self.size, bool)
        while True:
            active &= self._is_short(most) & (self.steps < max_iter) & (self.remaining > floor)
            if not active.any():
                return
            (shift, penalty), previous = self._turn(ratios, direction), self.remaining
            curvature = by.multiply(weights, direction, shift) + penalty
            active &= curvature > 0
            lengths = previous * reciprocal(curvature, active)
            self._step(by, lengths, direction, self.coef)
            self.objective = self.objective - lengths * previous
            ratios = self.remaining * reciprocal(previous, active)
            self.steps += active


def _column_products(left: NDArray, right: NDArray) -> NDArray:
    """Σᵢ leftᵢⱼ rightᵢⱼ. For a few columns, BLAS is several times faster than `einsum`."""
    return np.diagonal(left.T @ right).copy()
