"""Finding and replacing the wrong cells of a table: `Cleaner`.

1. A Gaussian model of the clean rows comes from `cleaner_fit`.
2. Each cell is compared with its prediction from the inliers of its row. Its error is scored
   against the prediction's standard deviation, its column's tail and its row's scale.
3. Real columns have long tails, so a high score only flags a cell. It is replaced if it passes the
   thresholds from `replacement`, and no change in the rows' distribution explains it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from shrinkage._decomposition.gaussian import (
    CovarianceModel,
    FactorConditionals,
    GaussianModel,
    conditionals,
)
from shrinkage._decomposition.robust_statistics import (
    OUTLIER_Z,
    Marginals,
    column_quantiles,
    tail_thresholds,
)
from shrinkage._utils.arrays import spans
from shrinkage._utils.resources import parallel_map

# The median of a standard Gaussian's absolute value.
_MAD = 0.6745
# Rule of thumb: a row's scale is averaged with a prior of this many cells of the usual size.
_PRIOR_CELLS = 6
# Rule of thumb: a cell more standard deviations out is no more wrong, and would only cost digits.
_MAX_Z = 1e8
# Rules of thumb for wide rows: the z-score past which a cell starts as an outlier, the most passes
# of the search, and the most cells that estimate a row's spread.
_GROSS_Z, _MAX_PASSES, _SPREAD_CELLS = 30, 8, 1000
# Rules of thumb for a block: cells that stay in cache, and rows enough for efficient products.
_BLOCK_CELLS, _BLOCK_ROWS = 2**18, 25

# The next three lines were chosen with the constants of `replacement`.
# Errors as shares of their column's range. One below the first does little harm, and is often the
# model's own. One above the second is in a tail, or gross.
_MIN_ERROR, FAR = 0.3, 8.0
# A row with an unflagged cell past this multiple of its column's range is extreme.
_EXTREME = 1.2
# An error stands clear of others if it is so many times as large.
SEPARATION = 2.0
# Rule of thumb: cells agree if, with all of them known, at most this share of an error is left.
_AGREEING = 0.25
# Rules of thumb: a column has shifted if, at this p-value, more than this share of its cells score
# over half of what flags one. Of Gaussian errors, 5% do.
_SHIFT_P, _SHIFTED_SHARE = 0.01, 0.25
# Rule of thumb: an error that lasts for several rows is gross past this multiple of its column's
# range, which for a Gaussian column is six standard deviations.
_GROSS_RUN = 3.0


class Residuals(NamedTuple):
    """Of n × d standardised rows. `studentised` is each error over its standard deviation."""

    values: NDArray
    errors: NDArray
    studentised: NDArray
    flags: NDArray

    def discounts(self, ranges: NDArray) -> NDArray:
        """What each row's studentised errors are divided by: an extreme row is noisier."""
        sizes = np.abs(self.values)
        sizes *= 1 / (_EXTREME * ranges)
        np.copyto(sizes, 0, where=self.flags)
        return sizes.max(axis=1, initial=1)


def most_flags(width: int) -> float:
    """A row with more is of another kind, and predicts badly."""
    return max(2, width / 3)


class Candidates(NamedTuple):
    """Some flagged cells, their errors and their test statistics."""

    rows: NDArray
    columns: NDArray
    errors: NDArray
    statistics: NDArray

    @classmethod
    def of(cls, residuals: Residuals, discounts: NDArray) -> Self:
        """Those outside the rows that have many."""
        width = residuals.flags.shape[1]
        rows, columns = np.divmod(np.flatnonzero(residuals.flags), width)
        few = np.bincount(rows)[rows] <= most_flags(width)
        at = rows[few], columns[few]
        return cls(*at, residuals.errors[at], residuals.studentised[at] / discounts[at[0]])

    def large(self, ranges: NDArray) -> NDArray:
        return np.abs(self.errors) > _MIN_ERROR * ranges[self.columns]

    def past(self, thresholds: NDArray) -> NDArray:
        """`thresholds` are each column's below and above zero (2 × d)."""
        low, high = thresholds.take(self.columns, axis=1)
        return (self.statistics < -low) | (self.statistics > high)


@dataclass(frozen=True)
class Replacement:
    """Which flagged cells to replace: thresholds on their test statistics, low and high (2 × d).

    Past `for_any_error` a cell is replaced. Past `for_large_errors` it is replaced if its error is
    large for its column, 95% of whose values lie within `ranges` of the median.
    """

    for_large_errors: NDArray
    for_any_error: NDArray
    ranges: NDArray

    def chosen(self, residuals: Residuals) -> NDArray:
        cells = Candidates.of(residuals, residuals.discounts(self.ranges))
        wrong = cells.past(self.for_large_errors) & cells.large(self.ranges)
        chosen = np.zeros_like(residuals.flags)
        chosen[cells.rows, cells.columns] = wrong | cells.past(self.for_any_error)
        return chosen


@dataclass(frozen=True)
class CellScores:
    """Of n × d rows. A missing value scores 0.

    `expected` is each cell's prediction, in the rows' units. `wrong` marks the flagged cells that
    should be replaced.
    """

    expected: NDArray
    cell_scores: NDArray
    wrong: NDArray

    def cleaned(self, X: NDArray) -> NDArray:
        """The scored rows, with their missing and wrong cells replaced. Overwrites `expected`."""

        def work(block: slice) -> None:
            kept = ~(self.wrong[block] | np.isnan(X[block]))
            np.copyto(self.expected[block], X[block], where=kept)

        parallel_map(work, blocks_of_rows(X))
        return self.expected

    @property
    def cell_flags(self) -> NDArray:
        return self.cell_scores > OUTLIER_Z


@dataclass(frozen=True)
class OutlierScores(CellScores):
    """With each row's score, which is 0 for an empty row."""

    row_scores: NDArray

    @property
    def row_flags(self) -> NDArray:
        return self.row_scores > OUTLIER_Z


@dataclass(frozen=True)
class Cleaner:
    """Scores cells and rows. Both models describe rows standardised by the `marginals`.

    With no `replacement`, as in a file of format 1, every flagged cell is wrong.
    """

    marginals: Marginals
    cell_model: GaussianModel
    thresholds: NDArray
    row_model: GaussianModel
    row_threshold: float
    replacement: Replacement | None

    def score_cells(self, X: NDArray, later: bool = False) -> CellScores:
        """Score each row by itself, in X's dtype. NaN is a missing value.

        In rows `later` than the fit, related columns may have moved together, and are not wrong.
        """
        marginals, rule = self.marginals, self.replacement
        cells = CellScorer(conditionals(self.cell_model), self.thresholds, marginals.min_errors)
        result = CellScores(*(np.empty(X.shape, dtype) for dtype in (X.dtype, X.dtype, bool)))

        def work(block: slice) -> None:
            Z, observed = standardise(X[block], marginals)
            inliers = cells.inliers(Z, observed)
            expected, result.cell_scores[block], residuals = cells.scores(Z, observed, inliers)
            wrong = rule.chosen(residuals) if rule else residuals.flags
            if later and rule and isinstance(cells.model, CovarianceModel):
                wrong &= ~cells.agreeing(residuals, observed, inliers, FAR * rule.ranges)
            expected *= marginals.std
            np.add(expected, marginals.median, out=result.expected[block])
            result.wrong[block] = wrong

        parallel_map(work, blocks_of_rows(X))
        return result

    def score_together(self, X: NDArray) -> CellScores:
        """`score_cells` for later rows: a cell is not wrong for sharing in a shift of its column.

        One row cannot tell a changed relation from an error. But errors are rare and isolated.
        """
        scores = self.score_cells(X, later=True)
        if self.replacement is None or not scores.wrong.any():
            return scores
        ranges = self.replacement.ranges * self.marginals.std
        isolated = _beyond_shifts(X, scores) & ~_in_runs(X, scores, _GROSS_RUN * ranges)
        # No shift explains these, however many there are.
        absurd = scores.wrong & (np.abs(X - scores.expected) > FAR * ranges)
        return replace(scores, wrong=isolated | absurd)

    def score_rows(self, X: NDArray) -> NDArray:
        model = conditionals(self.row_model)

        def work(block: slice) -> NDArray:
            return row_distances(model, *standardise(X[block], self.marginals))

        distances = np.concatenate(parallel_map(work, blocks_of_rows(X)))
        return (OUTLIER_Z * distances / self.row_threshold).astype(X.dtype, copy=False)


def _beyond_shifts(X: NDArray, scores: CellScores) -> NDArray:
    """The wrong cells, less those of a shifted column that do not stand clear of its errors."""
    usual = np.count_nonzero(scores.cell_flags, axis=1) <= most_flags(X.shape[1])
    judged, wrong = ~np.isnan(X) & usual[:, None], scores.wrong.copy()
    high = np.count_nonzero(judged & (scores.cell_scores > OUTLIER_Z / 2), axis=0)
    chance = bdtrc(high - 1, np.count_nonzero(judged, axis=0), _SHIFTED_SHARE)
    if (shifted := (chance < _SHIFT_P) & wrong.any(axis=0)).any():
        errors = np.where(judged[:, shifted], X[:, shifted] - scores.expected[:, shifted], np.nan)
        sizes = np.abs(errors - column_quantiles(errors, 0.5))
        wrong[:, shifted] &= sizes > SEPARATION * tail_thresholds(sizes)
    return wrong


def _in_runs(X: NDArray, scores: CellScores, gross: NDArray) -> NDArray:
    """The wrong cells, unless `gross`, whose error is shared by two of the four nearest rows.

    Where isolated errors are so many that chance could give that, more of the four must share it.
    """
    rows, columns = np.divmod(np.flatnonzero(scores.wrong), X.shape[1])
    near = rows + np.array([[0], [-2], [-1], [1], [2]])
    at = np.clip(near, 0, len(X) - 1), columns
    own, *others = np.where(near == at[0], X[at] - scores.expected[at], 0)
    shared = np.count_nonzero(np.sign(own) * others > np.abs(own) / SEPARATION, axis=0)
    isolated = np.count_nonzero(shared == 0)
    chances = isolated * bdtrc([1, 2], 4, isolated / X.size)
    marks = np.zeros_like(scores.wrong)
    marks[rows, columns] = shared >= 2 + np.count_nonzero(chances > _SHIFT_P)
    # The ends of a run have only two rows of it beside them.
    marks[rows, columns] = marks[at].any(axis=0) & (shared >= 2) & (np.abs(own) < gross[columns])
    return marks


def blocks_of_rows(X: NDArray) -> list[slice]:
    return spans(len(X), max(_BLOCK_ROWS, _BLOCK_CELLS // X.shape[1]))


def standardise(
    X: NDArray, marginals: Marginals, out: NDArray | None = None
) -> tuple[NDArray, NDArray]:
    """The rows as robust z-scores, with 0 where missing, and the mask of observed cells."""
    with np.errstate(over="ignore"):
        Z = np.subtract(X, marginals.median, out=out)
        Z /= marginals.std
    observed = ~np.isnan(Z) & np.isfinite(marginals.step)
    if not observed.all():
        Z[~observed] = 0
    return np.clip(Z, -_MAX_Z, _MAX_Z, out=Z), observed


def _errors(
    model: CovarianceModel | FactorConditionals, Z: NDArray, observed: NDArray, inliers: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """The expected values, the errors (0 if missing) and their standard deviations."""
    expected, variances = model.leave_cells_out(Z, inliers)
    errors = Z - expected
    if not observed.all():
        errors *= observed
    return expected, errors, np.sqrt(variances)


def scaled_errors(
    model: CovarianceModel | FactorConditionals, Z: NDArray, observed: NDArray, inliers: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """`_errors`, with each standard deviation multiplied by the scale of the cell's row.

    That is the root mean square of the row's other studentised errors, each clipped.
    """
    expected, errors, stds = _errors(model, Z, observed, inliers)
    squares = errors / stds
    np.clip(np.square(squares, out=squares), 0, OUTLIER_Z**2, out=squares)
    np.subtract(_PRIOR_CELLS + squares.sum(axis=1, keepdims=True), squares, out=squares)
    squares /= _PRIOR_CELLS - 1 + np.count_nonzero(observed, axis=1, keepdims=True)
    return expected, errors, np.multiply(np.sqrt(squares, out=squares), stds, out=squares)


def row_distances(
    model: CovarianceModel | FactorConditionals, Z: NDArray, observed: NDArray
) -> NDArray:
    """The Mahalanobis distance per cell. Rows with fewer cells vary more, and are shrunk to 1."""
    counts = np.count_nonzero(observed, axis=1)
    distances = np.sqrt(model.squared_distances(Z, observed) / np.maximum(counts, 1))
    return np.where(counts > 0, 1 + (distances - 1) * np.sqrt(counts / Z.shape[1]), 0.0)


@dataclass(frozen=True)
class CellScorer:
    """Scores standardised cells.

    An error is flagged if it exceeds both `thresholds` standard deviations and `min_errors`.
    """

    model: CovarianceModel | FactorConditionals
    thresholds: NDArray
    min_errors: NDArray

    def scores(
        self, Z: NDArray, observed: NDArray, inliers: NDArray
    ) -> tuple[NDArray, NDArray, Residuals]:
        """The expected values, the scores, and the residuals behind them."""
        expected, errors, stds = scaled_errors(self.model, Z, observed, inliers)
        scores = stds * (self.thresholds / OUTLIER_Z)
        np.maximum(scores, self.min_errors / OUTLIER_Z, out=scores)
        np.abs(np.divide(errors, scores, out=scores), out=scores)
        studentised = np.divide(errors, stds, out=stds)
        return expected, scores, Residuals(Z, errors, studentised, scores > OUTLIER_Z)

    def agreeing(
        self, residuals: Residuals, observed: NDArray, inliers: NDArray, gross: NDArray
    ) -> NDArray:
        """The outliers that their row's other outliers predict, unless their errors are `gross`.

        Independent errors seldom agree. Related columns that have moved together do.
        """
        rows = np.flatnonzero(np.count_nonzero(observed & ~inliers, axis=1) > 1)
        left = _errors(self.model, residuals.values[rows], observed[rows], observed[rows])[1]
        agreeing, sizes = np.zeros_like(observed), np.abs(residuals.errors[rows])
        agreeing[rows] = (np.abs(left) < _AGREEING * sizes) & (sizes < gross)
        return agreeing

    def _excess(self, Z: NDArray, known: NDArray, inliers: NDArray) -> NDArray:
        """Errors as multiples of what is allowed in a row of the usual scale."""
        _, errors, stds = _errors(self.model, Z, known, inliers)
        errors /= np.maximum(stds * self.thresholds, self.min_errors)
        return np.abs(errors, out=errors)

    def _worst_first(self, Z: NDArray, observed: NDArray) -> NDArray:
        """One outlier makes its row's other cells look wrong, so a few are removed at a time."""
        inliers, active, aside = observed.copy(), np.arange(len(Z)), 0
        spare = np.count_nonzero(observed, axis=1) // 2
        while len(active := active[spare[active] > aside]):
            excess = self._excess(Z[active], inliers[active], inliers[active])
            suspect = excess.max(axis=1) > 1
            active, excess, quota = active[suspect], excess[suspect], 1 + aside // 4
            worst = np.argsort(-excess, axis=1, kind="stable")[:, :quota]
            inliers[active[:, None], worst] &= np.take_along_axis(excess, worst, 1) <= 1
            aside += quota
        again = np.flatnonzero((inliers != observed).any(axis=1))
        inliers[again] |= self.scores(Z[again], observed[again], inliers[again])[1] <= OUTLIER_Z
        return inliers & observed

    def _all_at_once(self, Z: NDArray, observed: NDArray) -> NDArray:
        """In a wide row outliers spoil all predictions alike: the median error shows how much."""
        inliers, active = observed & (Z < _GROSS_Z) & (Z > -_GROSS_Z), np.arange(len(Z))
        earlier, stride = np.full(len(Z), np.inf), -(-Z.shape[1] // _SPREAD_CELLS)
        for _ in range(_MAX_PASSES):
            seen = observed[active]
            excess = self._excess(Z if len(active) == len(Z) else Z[active], seen, inliers[active])
            ordered = np.sort(excess[:, ::stride], axis=1)
            middle = -1 - np.count_nonzero(seen[:, ::stride], axis=1) // 2
            spread = np.maximum(ordered[np.arange(len(active)), middle] * OUTLIER_Z / _MAD, 1)
            inliers[active] = seen & (excess <= spread[:, None])
            settling = (spread > 1.2) & (spread < 0.9 * earlier[active])
            earlier[active] = spread
            if not len(active := active[settling]):
                break
        return inliers

    def inliers(self, Z: NDArray, observed: NDArray) -> NDArray:
        """The observed cells from which the others are predicted."""
        search = self._worst_first if isinstance(self.model, CovarianceModel) else self._all_at_once
        return search(Z, observed)
