"""How a table's rows depend on each other: as duplicates, in groups, or along time.

Cross-validation that ignores such dependence leaks, so the table model looks for all three.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import fdtrc

from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import duplicate_labels, row_hashes
from shrinkage._linear.ridge_solver import fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._parsing.columns import Column, parse_column
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular import screening
from shrinkage._tabular.features import MANY_CATEGORIES, group_sums, numeric
from shrinkage._utils.arrays import evenly_spaced, spans

# A rule of thumb: replicates change the folds if this share of the rows have one.
_MANY_REPLICATES = 0.2
# With fewer repeated rows, the variance among duplicates is known only to a third: √(2 / 20).
_FEWEST_REPEATED = 20

# Rules of thumb that keep an additive model's fit to a fraction of a second: its rows and terms,
# its columns, and the levels of a category.
ADDITIVE_ROWS, ADDITIVE_TERMS, _ADDITIVE_COLUMNS, _ADDITIVE_LEVELS = 5000, 200, 60, 10
# Rules of thumb that trade its flexibility for its variance.
_MOST_SEGMENTS, _ROWS_PER_TERM = 8, 6

# A rule of thumb: fewer values than these are categories or settings, which new rows will share.
_FEWEST_NAMED_GROUPS, _FEWEST_NUMBERED_GROUPS = 4, 15
# The intraclass correlation that makes a column's values groups, and its p-value. It raises the
# error on a new group by 5% or, for numbers that no name marks as identifiers, by 20%.
_NAMED_SHARE, _NUMBERED_SHARE, _GROUP_P_VALUE = 0.1, 0.3, 1e-3
# A rule of thumb: a column with more distinct values than this share of the rows has no groups.
_MOST_GROUPS = 0.8
# A rule of thumb: a feature with this intraclass correlation describes the group, not the row.
_DESCRIBES_GROUP = 0.8
# A rule of thumb that bounds the time: each candidate column costs an additive fit.
_MOST_CANDIDATES = 6

# A rule of thumb: fewer rows or distinct times cannot be split into past and future.
_FEWEST_ROWS, _FEWEST_TIMES = 20, 5
# A rule of thumb: rows are in order of time if under this share of their steps go the other way.
_MOST_REVERSALS = 0.05
# Rules of thumb: an autocorrelation matters above this size and this many standard errors.
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.15, 3.5


# Duplicates


def row_codes(columns: Mapping[str, Column], others: list[NDArray]) -> NDArray | None:
    """A matrix whose rows are equal where the table's inputs are. None if no row can repeat."""
    numbers = list(others)
    for name, column in columns.items():
        codes, distinct = pd.factorize(column.values)
        if len(distinct) < screening.NEARLY_ALL * len(codes) or not screening.identifies_rows(
            name, column
        ):
            if len(distinct) == len(codes):
                return None
            numbers.append(codes)
    return np.array(numbers, np.float64).T if numbers else None


def replicate_labels(X: NDArray) -> NDArray | None:
    """Labels for rows that measure the same inputs again, if many do and chance is no cause."""
    labels = duplicate_labels(X, X[:, :0])
    if labels is None or np.mean(np.bincount(labels)[labels] > 1) < _MANY_REPLICATES:
        return None
    # Where no column varies freely, new rows repeat the settings as these do.
    return labels if 2 * (X.max() + 1) > labels.max() else None


@dataclass(frozen=True)
class DuplicateRows:
    """Pulls the prediction for a row that repeats a training row towards that row's target.

    Tuning and the reported error never see a row's duplicate. But where duplicates are common, a
    new row with the very same inputs is likely to be one more. This has the sorted `hashes` of the
    distinct rows, their mean `targets`, and the `weight` that those get.
    """

    hashes: NDArray
    targets: NDArray
    weight: float

    @classmethod
    def of(cls, X: NDArray, Y: NDArray, counts: NDArray, noise: float) -> "DuplicateRows | None":
        """Each row came `counts` times. `noise` is the model's own squared error on a row."""
        hashes, labels, sizes, means = _distinct_rows(X, Y, counts)
        if np.count_nonzero(sizes > 1) < _FEWEST_REPEATED:
            return None
        # The prior is one pair of duplicates that are no more alike than any two rows.
        within = counts @ np.sum((Y - means[labels]) ** 2, axis=1) + noise
        weight = 1 - within / (sizes.sum() - len(sizes) + 1) / noise if noise else 0.0
        return cls(hashes, means, float(weight)) if weight > 0.5 else None

    def among(self, X: NDArray, Y: NDArray, counts: NDArray) -> "DuplicateRows":
        """For other training rows, with the same weight."""
        hashes, _, _, means = _distinct_rows(X, Y, counts)
        return DuplicateRows(hashes, means, self.weight)

    def adjusted(self, X: NDArray, scores: NDArray) -> NDArray:
        own = _hashes(X)
        at = np.minimum(np.searchsorted(self.hashes, own), len(self.hashes) - 1)
        shares = self.weight * (self.hashes[at] == own)
        return scores + shares[:, None] * (self.targets[at] - scores)


def _distinct_rows(X: NDArray, Y: NDArray, counts: NDArray) -> tuple[NDArray, ...]:
    """Their sorted hashes, each row's position among them, and their counts and mean targets."""
    hashes, labels = np.unique(_hashes(X), return_inverse=True)
    sizes = np.bincount(labels, counts)
    return hashes, labels, sizes, group_sums(labels, counts[:, None] * Y) / sizes[:, None]


def _hashes(X: NDArray) -> NDArray:
    """Single precision hides the last digits, in which two readings of one cell may differ."""
    with np.errstate(over="ignore"):
        return row_hashes(X.astype(np.float32))


# An additive model: a quick way to take off what the other columns explain


def additive_features(columns: Mapping[str, Column]) -> NDArray:
    """Numbers, dates and small categories: enough of the table for an additive model."""
    names, features = list(columns), []
    for column in (columns[names[j]] for j in evenly_spaced(len(names), _ADDITIVE_COLUMNS)):
        if column.format.kind != "text":
            if not np.isnan(values := numeric(column.values)).all():
                features.append(np.where(np.isnan(values), np.nanmedian(values), values))
        elif (codes := pd.factorize(column.values)[0]).max() < _ADDITIVE_LEVELS:
            features += [codes == level for level in range(codes.max() + 1)]
    count = len(next(iter(columns.values())).values)
    return np.array(features, np.float64).reshape(-1, count).T


def ramps(values: NDArray, knots: NDArray) -> NDArray:
    """A column for each segment between the knots, which rises across it from 0 to 1."""
    return np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1)


def knots_for(X: NDArray) -> list[NDArray]:
    """Quantiles of each column."""
    affordable = min(ADDITIVE_TERMS, len(X) // _ROWS_PER_TERM) // max(X.shape[1], 1)
    shares = np.linspace(0, 1, np.clip(affordable, 1, _MOST_SEGMENTS) + 1)
    return [np.unique(np.quantile(column, shares)) for column in X.T]


def spline_basis(X: NDArray, knots: list[NDArray]) -> NDArray:
    """Piecewise linear in each column. The column of zeros is there for an X with none."""
    terms = [ramps(column, own) for column, own in zip(X.T, knots, strict=True)]
    return np.hstack([np.zeros((len(X), 1)), *terms])


def additive_residuals(X: NDArray, Y: NDArray) -> NDArray:
    """Each row's out-of-sample residual under ridge regression on linear splines."""
    some = np.sort(np.random.default_rng(0).permutation(len(X))[:ADDITIVE_ROWS])
    knots = knots_for(X[some])
    fit = fit_ridge(Dataset(spline_basis(X[some], knots), Y[some]), AlphaSearch())
    blocks = spans(len(X), ADDITIVE_ROWS)
    predictions = [spline_basis(X[block], knots) @ fit.coef for block in blocks]
    residuals = Y - np.vstack(predictions) - fit.intercept
    residuals[some] = fit.choice.loo_residuals
    return residuals


# Groups


def intraclass_correlation(values: NDArray, labels: NDArray) -> tuple[float, float]:
    """The share of the variance of the values (n × t) that lies between groups, and its p-value."""
    sizes, centred = np.bincount(labels), values - values.mean(axis=0)
    count, groups = len(labels), np.count_nonzero(sizes)
    if not 1 < groups < count:
        return 0.0, 1.0
    explained = np.sum(group_sums(labels, centred) ** 2 / np.maximum(sizes, 1)[:, None])
    between = explained / (groups - 1)
    within = max(np.sum(centred**2) - explained, 1e-12 * explained, 1e-300) / (count - groups)
    size = (count - sizes @ sizes / count) / (groups - 1)
    share = max(between - within, 0) / (between + (size - 1) * within)
    return float(share), float(fdtrc(groups - 1, count - groups, between / within))


def group_labels(values: pd.Series) -> NDArray:
    """In the order of the values. A row with no value is a group by itself."""
    labels = pd.factorize(values, sort=values.dtype.kind in "iuf")[0]
    labels[labels < 0] = labels.max() + 1 + np.arange(np.count_nonzero(labels < 0))
    return labels


def _may_group(name: str, column: Column, Y: NDArray) -> tuple[bool, float] | None:
    """Whether the values are known to be names, and the targets' intraclass correlation."""
    kind, named = column.format.kind, screening.names_groups(name)
    if kind == "date" or (kind == "number" and not named and screening.is_axis(name)):
        return None
    if kind == "number" and np.nansum(numeric(column.values) % 1):
        return None
    labels, is_name = group_labels(column.values), named or kind == "text"
    sizes = np.bincount(labels)
    fewest = MANY_CATEGORIES + 1 if kind == "text" else _FEWEST_NUMBERED_GROUPS
    if len(sizes) < (_FEWEST_NAMED_GROUPS if named else fewest) or len(sizes) > _MOST_GROUPS * len(
        Y
    ):
        return None
    if not is_name:
        # A count or a measurement has rare values, and neighbouring values have similar targets.
        means = group_sums(labels, Y) / sizes[:, None]
        smooth = np.mean(np.diff(means, axis=0) ** 2) < 1.2 * np.mean(means.var(axis=0))
        if smooth or sizes.max() > 5 * sizes.mean() or np.median(sizes) < 2:
            return None
    return is_name, intraclass_correlation(Y, labels)[0]


def group_share(columns: Mapping[str, Column], labels: NDArray, Y: NDArray, is_name: bool) -> float:
    """The intraclass correlation of what the other `columns` leave, or 0 if it is negligible."""
    X = additive_features(columns)
    # What describes a group, such as a patient's age, could stand in for its name.
    shares = np.array([intraclass_correlation(x[:, None], labels)[0] for x in X.T])
    X = X[:, shares < _DESCRIBES_GROUP]
    residuals = additive_residuals(X if is_name else np.column_stack([X, labels]), Y)
    share, p_value = intraclass_correlation(residuals, labels)
    matters = p_value < _GROUP_P_VALUE and share > (_NAMED_SHARE if is_name else _NUMBERED_SHARE)
    return share if matters else 0.0


def find_groups(columns: Mapping[str, Column], Y: NDArray) -> tuple[str, ...]:
    """The columns whose values name groups that differ in their targets, the strongest first."""
    possible = {n: found for n, c in columns.items() if (found := _may_group(n, c, Y))}
    shares = {}
    for name in sorted(possible, key=possible.__getitem__)[-_MOST_CANDIDATES:]:
        others = {own: column for own, column in columns.items() if own != name} or columns
        labels = group_labels(columns[name].values)
        shares[name] = group_share(others, labels, Y, possible[name][0])
    return tuple(sorted(filter(shares.get, shares), key=lambda name: -shares[name]))


# Time


@dataclass(frozen=True)
class TimeRange:
    """A date or a counter that training saw from `start` to `end`.

    `in_order`: the table was in order of time, so the rows to come are later ones.
    """

    name: str
    format: ColumnFormat
    start: float
    end: float
    in_order: bool

    @classmethod
    def of(cls, name: str, column: Column) -> "TimeRange":
        """A date such as 1900-01-01 or 9999-12-31 is no part of the period."""
        times = numeric(column.values)
        low, high = np.nanquantile(times, [0.02, 0.98])
        margin = 3 * (high - low) or np.inf
        times = times[(times >= low - margin) & (times <= high + margin)]
        steps = np.diff(times)
        # Panel data have one run for each of its series.
        in_order = min(np.mean(steps < 0), np.mean(steps > 0)) < _MOST_REVERSALS
        return cls(name, column.format, float(times.min()), float(times.max()), bool(in_order))

    def contains(self, times: NDArray) -> NDArray:
        return (times >= self.start) & (times <= self.end)

    def horizons(self, frame: pd.DataFrame) -> NDArray:
        """How far each row lies outside the period, in periods: 0 if the frame does not say."""
        if not (names := ColumnNames(frame.columns).matches(self.name)):
            return np.zeros(len(frame))
        times = numeric(parse_column(self.name, frame[names[0]], known=self.format).values)
        beyond = np.maximum(times - self.end, self.start - times)
        return np.fmax(beyond, 0) / (self.end - self.start)


def find_time_range(columns: Mapping[str, Column], sampling_factor: float) -> TimeRange | None:
    """The date or counter that the rows follow. One named as a time, or in order, is best."""
    found = {}
    for name, column in columns.items():
        if column.format.kind == "text" or column.values.count() < _FEWEST_ROWS:
            continue
        is_date = column.format.kind == "date"
        if not is_date and not screening.is_time_index(name, column.values, sampling_factor):
            continue
        if (distinct := column.values.nunique()) >= _FEWEST_TIMES:
            period = TimeRange.of(name, column)
            found[period] = screening.is_axis(name) or is_date, period.in_order, is_date, distinct
    return max(found, key=found.__getitem__, default=None)


def time_range_following(
    columns: Mapping[str, Column], time_steps: NDArray, name: object
) -> TimeRange | None:
    """The column that the `time_steps` came from or, failing that, one that rises with them."""
    order, found = np.argsort(time_steps, kind="stable"), {}
    for own, column in columns.items():
        if column.format.kind != "text":
            steps = np.diff(numeric(column.values)[order])
            if own == name or (
                (steps >= 0).all() and 2 * np.count_nonzero(steps) > time_steps.max()
            ):
                found[own] = own == name, np.count_nonzero(steps > 0)
    best = max(found, key=found.__getitem__, default=None)
    return TimeRange.of(best, columns[best]) if best is not None and found[best][1] > 1 else None


def follows_time(X: NDArray, time_steps: NDArray | None) -> NDArray:
    """Marks the features that only rise or fall, so that later rows have no neighbours in them."""
    if time_steps is None:
        return np.zeros(X.shape[1], bool)
    steps = np.diff(X[np.argsort(time_steps, kind="stable")], axis=0)
    return _monotone(steps) & (np.count_nonzero(steps, axis=0) > 1)


def is_sorted(Y: NDArray) -> bool:
    """Whether the rows are in the order of their target, or each class is in one run."""
    steps = np.diff(Y, axis=0)
    return bool(_monotone(steps).any() and np.count_nonzero(steps.any(axis=1)) < len(Y) - 1)


def _monotone(steps: NDArray) -> Any:
    return (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)


def autocorrelation(positions: NDArray, values: NDArray) -> float:
    """At lag 1, of the values at ascending `positions`. It is 0 unless it is significant."""
    pairs, centred = np.flatnonzero(np.diff(positions) == 1), values - values.mean(axis=0)
    if not (total := np.sum(centred**2)) or not len(pairs):
        return 0.0
    products = np.sum(centred[pairs] * centred[pairs + 1])
    correlation = float(products / total) * len(values) / (len(pairs) + 1)
    least = max(_LEAST_CORRELATION, _STANDARD_ERRORS / np.sqrt(len(pairs)))
    return correlation if abs(correlation) > least else 0.0


def order_notes(positions: NDArray, residuals: NDArray, rows: Dataset) -> list[str]:
    """A note if the rows depend on their neighbours. `residuals` are those at the `positions`."""
    remedy = (
        "No column says when or in which group a row was taken, so the expected error may be too "
        "low for later rows or new groups. If you will predict those, add that column."
    )
    Y = rows.Y[positions]
    centred, targets = residuals - residuals.mean(axis=0), Y - Y.mean(axis=0)
    # Residuals rise with the target, which proves nothing in a table that is merely sorted by it.
    centred -= targets @ np.linalg.lstsq(targets, centred)[0]
    matters = np.sum(centred**2) > 1e-12 * np.sum(targets**2)
    if matters and (lag_one := autocorrelation(positions, centred)):
        return [f"Neighbouring rows have related errors (autocorrelation {lag_one:.2f}). {remedy}"]
    # Copying its neighbours can leave a row's error uncorrelated.
    drifting = _drifts(rows.Y) and _drifts(rows.X)
    return [f"The target and some inputs drift slowly from row to row. {remedy}"] * drifting


def _drifts(columns: NDArray) -> bool:
    """Whether any column wanders in small steps, rather than being shuffled or sorted."""
    steps = np.diff(columns, axis=0)
    small = np.mean(steps**2, axis=0) < 0.5 * columns.var(axis=0)
    both_ways = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0)) > 0.1
    return len(columns) >= 30 and bool((small & both_ways).any())
