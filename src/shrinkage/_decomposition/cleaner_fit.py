"""Learning a `Cleaner`: Gaussian models of the clean rows, which start from their low-rank part."""

import math
import operator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkage._decomposition.cleaning import (
    CellScorer,
    Cleaner,
    Residuals,
    blocks_of_rows,
    row_distances,
    scaled_errors,
    standardise,
)
from shrinkage._decomposition.gaussian import (
    MAX_FULL_COLUMNS,
    CovarianceModel,
    FactorConditionals,
    FactorModel,
    GaussianModel,
    conditionals,
    sample_moments,
)
from shrinkage._decomposition.replacement import fit_replacement
from shrinkage._decomposition.robust_statistics import (
    OUTLIER_Z,
    Marginals,
    by_columns,
    column_counts,
    column_quantiles,
    tail_thresholds,
)
from shrinkage._decomposition.subspace import hard_threshold
from shrinkage._utils.arrays import column_squares, row_blocks, row_squares
from shrinkage._utils.linalg import SMALL_EIGENPROBLEM, eigh, gram
from shrinkage._utils.resources import keeping_cores, parallel_map, parallel_reduce

# A variance. The convex solver's default tolerance, 1e-3, cannot tell smaller noise from none.
_MIN_NOISE = 1e-6
# Rules of thumb for refitting: the rounds, the most cells that get more than one of a factor
# model, and the change in the log noise at which a full covariance has converged.
_ROUNDS, _MAX_REFITTED_CELLS, _CONVERGED = 4, 2**20, 0.03
# Rule of thumb: with fewer rows for each column, a full covariance overfits, and factors are used.
_ROWS_PER_COLUMN = 5
# Rules of thumb: a column is mostly one value if it has at least so many other cells. Those say
# how far out rows may lie if they are at least one row in so many.
_MIN_RARE_CELLS, _RARE_ONE_IN = 5, 200
# Rule of thumb: a row with more leverage than this has a factor to itself, and is left out.
_MAX_LEVERAGE = 0.45
# Rules of thumb: the most rows and cells in which errors are planted to measure the recall.
_RECALL_ROWS, _RECALL_CELLS = 500, 2**17
# Rules of thumb: the row model is refitted so often to this share of the rows, the nearest.
_TRIM_ROUNDS, _KEPT_SHARE = 6, 0.75


@dataclass(frozen=True)
class CleanerFit:
    """In the data's units, clean rows lie near `origin` + the span of `directions` (d × rank).

    `recall` is the share of planted errors, of two standard deviations each, that are found.
    """

    cleaner: Cleaner
    origin: NDArray
    directions: NDArray
    recall: float


def fit_cleaner(X: NDArray, low_rank: NDArray, marginals: Marginals, seed: int) -> CleanerFit:
    """From rows X, with NaN where missing, and their `low_rank` part in the same units."""
    wide = len(X) <= SMALL_EIGENPROBLEM and X.shape[1] > MAX_FULL_COLUMNS
    with keeping_cores(len(blocks_of_rows(X)) if wide else 1):
        return _fit(_TrainingCells(X, marginals), low_rank, seed)


def _fit(training: "_TrainingCells", low_rank: NDArray, seed: int) -> CleanerFit:
    marginals, (count, width), inflation = training.marginals, training.Z.shape, 1.0
    fitted = _standardised(low_rank, marginals)[0]
    model: GaussianModel
    if width <= MAX_FULL_COLUMNS and count >= _ROWS_PER_COLUMN * width:
        model, scorer, inliers = _fit_covariance(training, fitted)
        directions, variances = _covariance_directions(model, inliers), np.diag(model.loadings)
        trimmed = _trimmed_covariance(training, model, inliers)
        row_model: GaussianModel = trimmed
        distances, errors = training.distances(trimmed), training.errors(model, inliers)
    else:
        factors, model, scorer, errors = _fit_factors(training, fitted)
        directions, row_model, distances = factors.loadings, model, training.distances(scorer.model)
        variances = row_squares(directions) + factors.noise
        # New rows lie further from the factors than the rows that were fitted.
        inflation = 1 / max(1 - (directions.shape[1] + 3) / count, 0.25)
    del fitted
    row_threshold = inflation * training.row_threshold(distances)
    flags = by_columns(_flags, *errors, scorer.thresholds, scorer.min_errors)
    totals = np.abs(training.Z.sum(axis=0) + training.counts * (marginals.median / marginals.std))
    replacement = fit_replacement(
        Residuals(training.Z, *errors, flags), training.informative, totals
    )
    stds = np.where(marginals.step > 0, np.sqrt(variances), 0)
    return CleanerFit(
        Cleaner(marginals, model, scorer.thresholds, row_model, row_threshold, replacement),
        marginals.median + marginals.std * model.mean,
        marginals.std[:, None] * directions,
        _recall(scorer, training, stds, np.random.default_rng(seed)),
    )


def _standardised(X: NDArray, marginals: Marginals) -> tuple[NDArray, NDArray]:
    Z = np.empty(X.shape)
    masks = parallel_map(lambda b: standardise(X[b], marginals, Z[b])[1], blocks_of_rows(X))
    return Z, np.concatenate(masks)


def _thresholds(errors: NDArray, informative: NDArray) -> NDArray:
    sizes = np.abs(errors, dtype=np.float32)
    sizes[~informative] = np.nan
    return tail_thresholds(sizes)


def _flags(errors: NDArray, studentised: NDArray, thresholds: NDArray, least: NDArray) -> NDArray:
    return (np.abs(studentised) > thresholds) & (np.abs(errors) > least)


class _TrainingCells:
    """The standardised training rows. Thresholds are learned from their `informative` cells."""

    def __init__(self, X: NDArray, marginals: Marginals) -> None:
        self.Z, self.observed = _standardised(X, marginals)
        self.marginals, self.counts = marginals, column_counts(self.observed)
        # In a column of mostly one value, only the other cells show how large valid errors get.
        varied = self.Z != 0
        counts = column_counts(varied)
        common = (counts >= _MIN_RARE_CELLS) & (2 * counts < self.counts)
        self.informative, self.mostly_one_value = self.observed & (varied | ~common), common

    def row_threshold(self, distances: NDArray) -> float:
        """Where the distances' tail ends. A column's rarer values do not make rows outliers."""
        middle = float(np.median(distances))
        above = distances[distances >= middle] - middle
        limit = max(middle + float(tail_thresholds(above[:, None])[0]), 1.0)
        rare = self.informative[:, self.mostly_one_value]
        rare = rare[:, np.count_nonzero(rare, axis=0) >= len(rare) / _RARE_ONE_IN]
        of_rare_rows = column_quantiles(np.where(rare, distances[:, None], np.nan), 0.9)
        return float(of_rare_rows.max(initial=limit))

    def distances(self, model: CovarianceModel | FactorConditionals) -> NDArray:
        def work(block: slice) -> NDArray:
            return row_distances(model, self.Z[block], self.observed[block])

        return np.concatenate(parallel_map(work, blocks_of_rows(self.Z)))

    def inliers_of(self, fitted: NDArray) -> NDArray:
        """The observed cells that lie near a first fit."""

        def near(Z: NDArray, fitted: NDArray, informative: NDArray, least: NDArray) -> NDArray:
            errors = Z - fitted
            return np.abs(errors, out=errors) <= np.maximum(_thresholds(errors, informative), least)

        least = np.maximum(self.marginals.min_errors, OUTLIER_Z * math.sqrt(_MIN_NOISE))
        return self.observed & by_columns(near, self.Z, fitted, self.informative, least)

    def errors(
        self, model: CovarianceModel | FactorConditionals, inliers: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Plain and studentised. Only their quantiles matter, so float32 is enough."""
        plain, studentised = (np.empty(self.Z.shape, np.float32) for _ in range(2))

        def work(block: slice) -> None:
            _, errors, stds = scaled_errors(
                model, self.Z[block], self.observed[block], inliers[block]
            )
            plain[block], studentised[block] = errors, np.divide(errors, stds, out=stds)

        parallel_map(work, blocks_of_rows(self.Z))
        return plain, studentised

    def scorer(
        self, model: CovarianceModel | FactorConditionals, studentised: NDArray, least: float
    ) -> CellScorer:
        """With thresholds, no lower than `least`, that fit the model's errors on these rows."""
        thresholds = by_columns(_thresholds, studentised, self.informative)
        thresholds = np.maximum(thresholds, least * (1 + 4 / len(studentised)))
        return CellScorer(model, thresholds, self.marginals.min_errors)


def _fit_covariance(
    training: _TrainingCells, fitted: NDArray
) -> tuple[CovarianceModel, CellScorer, NDArray]:
    """The model, its scorer and the inliers, each refitted in turn."""
    Z, share = training.Z, training.Z.shape[1] / len(training.Z)
    inliers = training.inliers_of(fitted)
    model = CovarianceModel.of(*sample_moments(np.where(inliers, Z, fitted)), shrinkage=0.01)
    for _ in range(2 * _ROUNDS):
        # A row that is still far off has outliers that were missed.
        distances = row_distances(model, Z, inliers)
        usual, earlier = distances <= training.row_threshold(distances), model.noise
        for _ in range(2):
            shrinkage = max(share * float(np.median(model.noise)), _MIN_NOISE)
            model = CovarianceModel.of(*model.expected_moments(Z[usual], inliers[usual]), shrinkage)
        # Errors on new rows exceed those on the rows that were fitted.
        scorer = training.scorer(model, training.errors(model, inliers)[1], OUTLIER_Z / (1 - share))
        inliers = scorer.inliers(Z, training.observed)
        if np.median(np.abs(np.log(model.noise / earlier))) < _CONVERGED:
            break
    return model, scorer, inliers


def _covariance_directions(model: CovarianceModel, inliers: NDArray) -> NDArray:
    """The directions that exceed any that noise, as large as each column's error, could make."""
    width, count = inliers.shape[1], len(inliers) * max(float(inliers.mean()), 0.01) ** 2
    share = min(width / count, 0.5)
    noise = np.sqrt(model.noise / (1 - share))
    values, vectors = eigh(model.loadings / np.outer(noise, noise))
    kept = np.flatnonzero(values > (1 + math.sqrt(share) + 2 / math.sqrt(count)) ** 2)[::-1]
    return noise[:, None] * vectors[:, kept] * np.sqrt(values[kept])


def _trimmed_covariance(
    training: _TrainingCells, start: CovarianceModel, inliers: NDArray
) -> CovarianceModel:
    """The shrunk covariance of the nearest three quarters of the rows, refitted as they change."""
    Z, observed, model = training.Z, training.observed, start
    variances = np.diag(start.matrix)
    # Shrinking stops short of blurring the relations that the rows obey closely.
    shrinkage = variances * min(0.25, 2 * float(np.median(start.noise / variances)))
    for _ in range(_TRIM_ROUNDS):
        distances = row_distances(model, Z, observed)
        kept = distances <= np.quantile(distances, _KEPT_SHARE)
        mean, scatter = model.expected_moments(Z[kept], inliers[kept])
        # Trimming can remove every rare value of a column, and its variance with them.
        lost = np.where(training.mostly_one_value, variances - np.diag(scatter), 0)
        model = CovarianceModel.of(mean, scatter + np.diag(np.maximum(shrinkage, lost)), _MIN_NOISE)
    return model


def _fit_factors(
    training: _TrainingCells, fitted: NDArray
) -> tuple[FactorModel, GaussianModel, CellScorer, tuple[NDArray, NDArray]]:
    """The factors, the model that scores cells, its scorer and its errors. Overwrites `fitted`."""
    Z, inliers = training.Z, training.inliers_of(fitted)

    def fill(Z: NDArray, fitted: NDArray, inliers: NDArray) -> NDArray:
        changes = Z - fitted
        changes *= inliers
        fitted += changes
        return column_squares(changes) / np.maximum(column_counts(inliers), 1)

    noise, filled = by_columns(fill, Z, fitted, inliers), fitted
    for rounds_left in reversed(range(_ROUNDS if Z.size <= _MAX_REFITTED_CELLS else 1)):
        factors = _factors_of(filled, inliers, noise)
        model = factors.as_covariance() if Z.shape[1] <= MAX_FULL_COLUMNS else factors
        errors = training.errors(form := conditionals(model), inliers)
        scorer = training.scorer(form, errors[1], OUTLIER_Z)
        if rounds_left:
            inliers, noise = scorer.inliers(Z, training.observed), factors.noise
            filled = np.where(inliers, Z, form.leave_cells_out(Z, inliers)[0])
    return factors, model, scorer, errors


def _factors_of(filled: NDArray, inliers: NDArray, noise: NDArray) -> FactorModel:
    """Principal components of the columns, weighted by an earlier estimate of their `noise`.

    `filled` is overwritten.
    """
    noise = np.maximum(noise, max(0.1 * float(np.median(noise)), _MIN_NOISE))
    least = math.sqrt(float(np.mean(_MIN_NOISE / noise)))

    def whiten(columns: NDArray, stds: NDArray) -> NDArray:
        columns -= (mean := columns.mean(axis=0))
        columns /= stds
        return mean

    whitened, mean = filled, by_columns(whiten, filled, np.sqrt(noise))
    for attempt in range(3):
        left = _leading_rows(whitened, least)
        # A row with a direction to itself would be fitted perfectly, however unusual it is.
        alone = row_squares(left) > max(_MAX_LEVERAGE, 4 * left.shape[1] / len(left))
        if attempt == 2 or not alone.any() or len(left) < 10:
            break
        whitened, inliers = whitened[~alone], inliers[~alone]
        mean += np.sqrt(noise) * by_columns(whiten, whitened, np.ones(len(noise)))

    def project(columns: NDArray, inliers: NDArray) -> NDArray:
        """The coordinates along `left`, and below them the squares that are left over."""
        rest = left @ (coordinates := left.T @ columns)
        rest -= columns
        rest *= inliers
        return np.vstack([coordinates, column_squares(rest)])

    projected = by_columns(project, whitened, inliers)
    right, squares = projected[:-1].T, projected[-1]
    degrees = np.maximum(column_counts(inliers) - left.shape[1] - 1, 1)
    leverage = np.minimum(np.einsum("jk,jk,k->j", right, right, 1 / column_squares(right)), 0.5)
    left_over = noise * squares / degrees / (1 - leverage)
    # A prior of two cells of the median noise steadies the estimate from a few rows.
    left_over = (degrees * left_over + 2 * np.median(left_over)) / (degrees + 2)
    loadings = np.multiply(right, np.sqrt(noise / len(left))[:, None], order="C")
    return FactorModel(mean, loadings, np.maximum(left_over, _MIN_NOISE))


def _leading_rows(whitened: NDArray, least: float) -> NDArray:
    """The left singular vectors that stand above the noise."""
    rows, width = whitened.shape
    tall = whitened.T if rows < width else whitened
    blocks = row_blocks(len(tall), tall.shape[1], fewest=8 * tall.shape[1])
    squares, vectors = eigh(parallel_reduce(lambda b: gram(tall[b]), operator.add, blocks))
    values, ratio = np.sqrt(np.maximum(squares, 0)), min(rows, width) / max(rows, width)
    threshold = hard_threshold(values, ratio)
    floor = max(least * (math.sqrt(rows) + math.sqrt(width)), 1e-6 * values[-1])
    kept = values > max(threshold, floor)
    return vectors[:, kept] if rows < width else whitened @ (vectors[:, kept] / values[kept])


def _recall(
    scorer: CellScorer, training: _TrainingCells, stds: NDArray, rng: np.random.Generator
) -> float:
    """Plant errors in a few rows, and count those found. `stds` are of the standardised columns."""
    marginals, (total, width) = training.marginals, training.Z.shape
    columns = np.flatnonzero(stds * marginals.std > marginals.step)
    if not len(columns):
        return 0.0
    drawn = rng.integers(total, size=min(max(_RECALL_CELLS // width, 4), _RECALL_ROWS))
    Z, observed = training.Z[drawn], training.observed[drawn]
    rows = np.repeat(np.arange(len(Z)), 1 + width // 100)
    columns = rng.choice(columns, len(rows))
    Z[rows, columns] += rng.choice([-2, 2], len(rows)) * stds[columns] * observed[rows, columns]
    found = scorer.scores(Z, observed, scorer.inliers(Z, observed))[2].flags[rows, columns]
    return float(found.sum() / max(observed[rows, columns].sum(), 1))
