"""Learning a `Cleaner` from dirty rows, starting from their convex low-rank part."""

import math
import operator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Array, Host, column_squares, on_cluster, row_squares
from shrinkage._core.base.devices import brought_home
from shrinkage._core.base.draws import uniform_from
from shrinkage._core.base.linalg import eigh, gram, smaller_gram
from shrinkage._core.data.cluster import pieces_of
from shrinkage._core.data.pieces import add_each
from shrinkage._core.gaps.conditional import MOST_COLUMNS, Covariance
from shrinkage._core.gaps.factors import FactorRows, Factors, Model
from shrinkage._core.pca.noise_floor import hard_threshold
from shrinkage._core.robust.cleaning import (
    CellJudge,
    Cleaner,
    roughness,
    row_distances,
    standardise,
)
from shrinkage._core.robust.replacement import fit_replacement
from shrinkage._core.robust.tails import FLAG, Margins, column_quantiles, tail_limits

# In squared deviations. The convex solver's tolerance cannot tell smaller noise from none.
_LEAST_NOISE = 1e-6
_ROUNDS = 4
_MOST_FETCHED_CELLS = 2**25


@dataclass(frozen=True)
class Cleaning:
    """In the data's units, clean rows lie near `origin` + the span of `directions` (d × rank).

    `recall` is the share of trial errors, of two deviations each, that the cleaner finds.
    """

    cleaner: Cleaner
    origin: Host
    directions: Host
    recall: float


class _Sample:
    """The rows to learn from, in standard units."""

    def __init__(self, X: Host, margins: Margins) -> None:
        self.Z, self.observed = standardise(X, margins)
        self.floors = margins.floors
        # In a column of mostly one value, only the other cells show how large valid errors get.
        varied = self.Z != 0
        counts = np.count_nonzero(varied, axis=0)
        common = (counts >= 5) & (2 * counts < np.count_nonzero(self.observed, axis=0))
        self.telling, self.mostly_one_value = self.observed & (varied | ~common), common

    def limits(self, sizes: Host) -> Host:
        return tail_limits(np.where(self.telling, sizes.astype(np.float32), np.float32("nan")))

    def row_limit(self, distances: Host) -> float:
        """Where the distances' tail ends. A column's rarer values do not make their rows odd."""
        middle = float(np.median(distances))
        above = distances[distances >= middle] - middle
        limit = max(middle + float(tail_limits(above[:, None])[0]), 1.0)
        rare = self.telling[:, self.mostly_one_value]
        rare = rare[:, np.count_nonzero(rare, axis=0) >= len(rare) / 200]
        return float(
            column_quantiles(np.where(rare, distances[:, None], np.nan), 0.9).max(initial=limit)
        )

    def near(self, fitted: Host, least: Host | float = 0.0) -> Host:
        errors = np.abs(self.Z - fitted)
        limits = np.maximum(self.limits(errors), np.maximum(self.floors, least))
        return self.observed & (errors <= np.maximum(limits, FLAG * math.sqrt(_LEAST_NOISE)))

    def judge(self, model: Model, trusted: Host, least: float) -> CellJudge:
        """A judge whose limits fit the errors that the model makes from the trusted cells."""
        judge = CellJudge(model, self.floors, self.floors)
        _, sizes, deviations = judge.errors(self.Z, self.observed, trusted)
        sizes /= deviations
        sizes /= roughness(sizes, self.observed)
        judge.limits = np.maximum(self.limits(sizes), least * (1 + 4 / len(sizes)))
        return judge


def _moments(filled: Host) -> tuple[Host, Host]:
    mean = filled.mean(axis=0)
    return mean, gram(filled - mean) / len(filled)


def _fit_covariance(sample: _Sample, fitted: Host) -> tuple[Covariance, Host, Host]:
    """The model, its limits and the trusted cells: flags and covariance are refitted in turn."""
    Z, share = sample.Z, sample.Z.shape[1] / len(sample.Z)
    trusted = sample.near(fitted)
    model = Covariance.of(*_moments(np.where(trusted, Z, fitted)), 0.01)
    for _ in range(2 * _ROUNDS):
        # A row that is still far off has bad cells that were missed.
        distances = row_distances(model, Z, trusted)
        usual, earlier = distances <= sample.row_limit(distances), model.noise
        for _ in range(2):
            shrinkage = max(share * float(np.median(model.noise)), _LEAST_NOISE)
            model = Covariance.of(*model.expected_moments(Z[usual], trusted[usual]), shrinkage)
        # Errors on new rows exceed those on the rows that were fitted.
        judge = sample.judge(model, trusted, FLAG / (1 - share))
        trusted = judge.trusted(Z, sample.observed)
        if np.median(np.abs(np.log(model.noise / earlier))) < 0.03:
            break
    return model, judge.limits, trusted


def _covariance_directions(model: Covariance, trusted: Host) -> Host:
    """The directions above the largest that noise, as large as each column's error, can make."""
    width, count = trusted.shape[1], len(trusted) * max(float(trusted.mean()), 0.01) ** 2
    share = min(width / count, 0.5)
    noise = np.sqrt(model.noise / (1 - share))
    values, vectors = eigh(model.loadings / np.outer(noise, noise))
    kept = np.flatnonzero(values > (1 + math.sqrt(share) + 2 / math.sqrt(count)) ** 2)[::-1]
    return noise[:, None] * vectors[:, kept] * np.sqrt(values[kept])


def _leading_rows(whitened: Host, least: float) -> Host:
    """The left singular vectors that stand above the noise."""
    rows, width = whitened.shape
    squares, vectors = eigh(smaller_gram(whitened))
    values, ratio = np.sqrt(np.maximum(squares, 0)), min(rows, width) / max(rows, width)
    threshold = hard_threshold(values, ratio)
    floor = max(least * (math.sqrt(rows) + math.sqrt(width)), 1e-6 * values[-1])
    kept = values > max(threshold, floor)
    return vectors[:, kept] if rows < width else whitened @ (vectors[:, kept] / values[kept])


def _factors_of(filled: Host, trusted: Host, noise: Host) -> Factors:
    """Principal components, of the columns weighed by an earlier estimate of their `noise`."""
    noise = np.maximum(noise, max(0.1 * float(np.median(noise)), _LEAST_NOISE))
    least = math.sqrt(float(np.mean(_LEAST_NOISE / noise)))
    for attempt in range(3):
        mean = filled.mean(axis=0)
        whitened = filled - mean
        whitened /= np.sqrt(noise)
        left = _leading_rows(whitened, least)
        # A row with a direction to itself would be fitted perfectly, however odd it is.
        alone = row_squares(left) > max(0.45, 4 * left.shape[1] / len(left))
        if attempt == 2 or not alone.any() or len(left) < 10:
            break
        filled, trusted = filled[~alone], trusted[~alone]
    right = whitened.T @ left
    whitened -= left @ right.T
    whitened *= trusted
    freedom = np.maximum(np.count_nonzero(trusted, axis=0) - left.shape[1] - 1, 1)
    leverage = np.minimum(row_squares(right / np.sqrt(column_squares(right))), 0.5)
    left_over = noise * column_squares(whitened) / freedom / (1 - leverage)
    # Two imagined cells of the usual noise steady the estimate from a few rows.
    left_over = (freedom * left_over + 2 * np.median(left_over)) / (freedom + 2)
    loadings = right * np.sqrt(noise / len(left))[:, None]
    return Factors(mean, loadings, np.maximum(left_over, _LEAST_NOISE))


def _fit_factors(sample: _Sample, fitted: Host) -> tuple[Factors, Model, Host, Host]:
    """The factors, the model to judge by, its limits and the trusted cells."""
    Z, observed = sample.Z, sample.observed
    trusted = sample.near(fitted)
    filled = np.where(trusted, Z, fitted)
    noise = column_squares(filled - fitted) / np.maximum(np.count_nonzero(trusted, axis=0), 1)
    for rounds_left in reversed(range(_ROUNDS if Z.size <= 2**20 else 1)):
        factors = _factors_of(filled, trusted, noise)
        model = factors.as_covariance() if Z.shape[1] <= MOST_COLUMNS else factors
        judge = sample.judge(model, trusted, FLAG)
        if rounds_left:
            trusted, noise = judge.trusted(Z, observed), factors.noise
            filled = np.where(trusted, Z, judge.errors(Z, observed, trusted)[0])
    return factors, model, judge.limits, trusted


def _trimmed_covariance(sample: _Sample, start: Covariance, trusted: Host) -> Covariance:
    """The shrunk covariance of the nearest three quarters of the rows, refitted as they change."""
    Z, observed, model = sample.Z, sample.observed, start
    variances = np.diag(start.matrix)
    # Shrinking stops short of blurring the relations that the rows obey closely.
    shrinkage = variances * min(0.25, 2 * float(np.median(start.noise / variances)))
    for _ in range(6):
        distances = row_distances(model, Z, observed)
        kept = distances <= np.quantile(distances, 0.75)
        mean, scatter = model.expected_moments(Z[kept], trusted[kept])
        # Trimming can remove every rare value of a column, and its variance with them.
        lost = np.where(sample.mostly_one_value, variances - np.diag(scatter), 0)
        model = Covariance.of(mean, scatter + np.diag(np.maximum(shrinkage, lost)), _LEAST_NOISE)
    return model


def _recall(cleaner: Cleaner, X: Host, deviations: Host, rng: np.random.Generator) -> float:
    """Plant errors in a few rows, and count those found."""
    width = X.shape[1]
    columns = np.flatnonzero(deviations > cleaner.margins.step)
    if not len(columns):
        return 0.0
    X = X[rng.integers(len(X), size=min(max(2**17 // width, 4), 500))].astype(np.float64)
    rows = np.repeat(np.arange(len(X)), 1 + width // 100)
    columns = rng.choice(columns, len(rows))
    X[rows, columns] += rng.choice([-2, 2], len(rows)) * deviations[columns]
    found = replace(cleaner, replacement=None).judge(X).cell_flags[rows, columns]
    return float(found.sum() / max(np.isfinite(X[rows, columns]).sum(), 1))


def _observed_counts(piece: tuple[int, Host, Host]) -> tuple[int, Host]:
    observed = ~np.isnan(piece[1])
    return int(np.count_nonzero(observed.any(axis=1))), observed.sum(axis=0)


def _drawn(
    share: float, chances: Host, seed: int, piece: tuple[int, Host, Host]
) -> list[tuple[Host, Host]]:
    start, X, low_rank = piece
    observed, draws = ~np.isnan(X), uniform_from(start, len(X), seed)
    chosen = observed.any(axis=1) & (draws < share)
    for column in np.flatnonzero(chances > share) if share < 1 else ():
        chosen |= observed[:, column] & (draws < chances[column])
    return [(X, low_rank) if chosen.all() else (X[chosen], low_rank[chosen])]


def _rows_to_learn_from(X: Array, low_rank: Array, seed: int) -> list[Host]:
    """A sample of a tall table, with extra rows for the columns that are nearly all gaps."""
    pieces, width = pieces_of(*brought_home((X, low_rank))), X.shape[1]
    count, seen = pieces.reduce(_observed_counts, add_each)
    wanted = max(20 * width, min(20_000, 2**20 // width))
    if on_cluster(X):
        wanted = min(wanted, max(_MOST_FETCHED_CELLS // width, 50))
    chances = min(200, wanted) / np.maximum(seen, 1)
    parts = pieces.reduce(partial(_drawn, wanted / count, chances, seed), operator.add)
    return list(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True)))


def fit_cleaning(X: Array, low_rank: Array, margins: Margins, seed: int) -> Cleaning:
    """X, wherever it is, has NaN in its gaps, and `low_rank` is in its units."""
    rng, (X, low_rank) = np.random.default_rng(seed), _rows_to_learn_from(X, low_rank, seed)
    sample, fitted = _Sample(X, margins), standardise(low_rank, margins)[0]
    (count, width), optimism = X.shape, 1.0
    model: Model
    if width <= MOST_COLUMNS and count >= 5 * width:
        model, limits, trusted = _fit_covariance(sample, fitted)
        directions, variances = _covariance_directions(model, trusted), np.diag(model.loadings)
        row_model: Model = _trimmed_covariance(sample, model, trusted)
    else:
        factors, model, limits, trusted = _fit_factors(sample, fitted)
        directions, row_model = factors.loadings, model
        variances = row_squares(directions) + factors.noise
        optimism = 1 / max(1 - (directions.shape[1] + 3) / count, 0.25)
    measure = FactorRows(row_model) if isinstance(row_model, Factors) else row_model
    row_limit = optimism * sample.row_limit(row_distances(measure, sample.Z, sample.observed))
    *_, residuals = CellJudge(model, limits, sample.floors).scores(
        sample.Z, sample.observed, trusted
    )
    totals = np.abs(np.nansum(X / margins.deviation, axis=0))
    replacement = fit_replacement(residuals, sample.telling, totals)
    cleaner = Cleaner(margins, model, limits, row_model, row_limit, replacement)
    deviations = np.where(margins.step > 0, np.sqrt(variances) * margins.deviation, 0)
    return Cleaning(
        cleaner,
        margins.median + margins.deviation * model.mean,
        margins.deviation[:, None] * directions,
        _recall(cleaner, X, deviations, rng),
    )
