"""Whether new rows are distributed as the training rows were, from a summary of each column.

A column has drifted if the change in it is both significant and large. A test alone would name
every column of a large file, and an effect size alone every column of a small one.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray
from scipy.special import chdtrc

from shrinkage._parsing.columns import Column
from shrinkage._tabular.dependence import TimeRange, group_labels, intraclass_correlation
from shrinkage._tabular.features import OneHotEncoding, numeric
from shrinkage._tabular.training_table import TrainingTable

# The chance allowed that a fresh sample names any column: once in 80 years of monthly files.
SIGNIFICANCE = 1e-3
# A rule of thumb: the share of rows that must move. A normal column shifted by 0.25 sd moves this.
LEAST_CHANGE = 0.1
# Twenty quantiles resolve half of that change. Ten rows to a bin keep single values out of a file.
_MOST_BINS, _ROWS_PER_BIN = 20, 10
# A rule of thumb that keeps a file small: the categories that get a share of their own.
_MOST_CATEGORIES = 100
# So many rows give each share to within 0.01, which is a tenth of the least change.
_MOST_ROWS = 20_000
# Cochran's rule: the χ² approximation needs this expected count in a cell.
_LEAST_EXPECTED = 5
# A rule of thumb: more copies of a row than this are the same values coming up by chance.
_MOST_COPIES = 4


class Change(NamedTuple):
    """`size` is the share of the rows that moved, and `p_value` allows for all the tests made.

    `values` says in words which changed most, and `before` and `now` are their shares of the rows.
    """

    column: str
    size: float
    p_value: float
    values: str
    before: float
    now: float

    @property
    def drifted(self) -> bool:
        return self.size >= LEAST_CHANGE and self.p_value < SIGNIFICANCE


@dataclass(frozen=True)
class CategoryCounts:
    """The `counts` of the frequent `categories`, and last that of all the others."""

    categories: OneHotEncoding
    counts: NDArray

    @classmethod
    def of(cls, values: pd.Series) -> "CategoryCounts":
        """The values are in a random order, and none is missing."""
        sizes, chosen_by = values.value_counts().to_numpy(), values
        rare = sizes[sizes < _ROWS_PER_BIN].sum() / len(values)
        if np.count_nonzero(sizes) > _MOST_CATEGORIES or rare > LEAST_CHANGE / 2:
            # The most frequent of many rare categories are so by luck, and would seem to fade in
            # any new sample. So half of the rows choose them, and the other half count them.
            chosen_by, values = values.iloc[1::2], values.iloc[::2]
        categories = OneHotEncoding.of(chosen_by, _MOST_CATEGORIES)
        return cls(categories, _category_counts(categories, values))


@dataclass(frozen=True)
class ColumnSummaries:
    """What is kept of d columns of so many `rows`: each one's `missing` share, and its counts.

    Numbers and dates have `counts` (d × k) between `edges` (d × k − 1), which are near quantiles
    and padded with infinity. Text has its `categories`. Of a column's rows, it takes as many as its
    `design_effects` to say as much as one independent row.
    """

    names: tuple[str, ...]
    rows: int
    missing: NDArray
    edges: NDArray
    counts: NDArray
    categories: dict[str, CategoryCounts]
    design_effects: NDArray

    @classmethod
    def of(
        cls, table: TrainingTable, names: list[str], clocks: Collection[str]
    ) -> "ColumnSummaries":
        """`clocks` are the columns that order the rows."""
        rows = np.repeat(np.arange(len(table)), 1 if table.counts is None else table.counts)
        rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        bins = int(np.clip(len(rows) // _ROWS_PER_BIN, 2, _MOST_BINS))
        edges = np.full((len(names), bins - 1), np.inf)
        counts, categories = np.zeros((len(names), bins), np.int32), {}
        missing, effects = np.zeros(len(names)), np.full(len(names), _copies(table))
        groups = table.groups
        if groups is None and table.identifiers:
            groups = group_labels(table.columns[table.identifiers[0]].values)
        for j, name in enumerate(names):
            column = table.columns[name]
            absent = pd.isna(column.values.to_numpy())[rows]
            missing[j], present = absent.mean(), rows[~absent]
            # New rows are expected to have later times and new groups.
            moves_on = name in clocks or name in table.identifiers or _is_log(name, column)
            if moves_on or not len(present):
                continue
            if column.format.kind == "text":
                categories[name] = own = CategoryCounts.of(column.values.iloc[present])
            else:
                values = numeric(column.values)[present]
                found = _edges(values, bins)
                edges[j, : len(found)] = found
                counts[j] = _bin_counts(edges[j], values)
            if groups is not None:
                if column.format.kind == "text":
                    scores = 1.0 * own.categories.features(column.values.iloc[present])
                else:
                    scores = scipy.stats.rankdata(values)[:, None]
                clustered = (scores, groups[present]), (1.0 * absent[:, None], groups[rows])
                effects[j] = max(effects[j], *(_design_effect(*pair) for pair in clustered))
        return cls(tuple(names), len(rows), missing, edges, counts, categories, effects)

    def compare(self, columns: Mapping[str, Column]) -> list[Change]:
        """Each column's most telling change: those that have drifted first, and then by size."""

        def order(change: Change) -> tuple[bool, float]:
            return change.drifted, change.size

        changes = []
        for j, name in enumerate(self.names):
            found = [
                own._replace(p_value=min(2 * len(self.names) * own.p_value, 1.0))
                for own in self._changes(j, columns[name])
            ]
            changes.append(max(found, key=order))
        return sorted(changes, key=order, reverse=True)

    def _changes(self, j: int, column: Column) -> list[Change]:
        """In the values, and in how many are missing. Their p-values are each of one test."""
        name, effect, values = self.names[j], self.design_effects[j], column.values.dropna()
        shares = float(self.missing[j]), 1 - len(values) / len(column.values)
        p_value = _fisher(*shares, self.rows / effect, len(column.values) / effect)
        missing = Change(name, abs(shares[1] - shares[0]), p_value, "missing values", *shares)
        if len(values) and name in self.categories:
            return [_category_change(name, self.categories[name], values, effect), missing]
        if len(values) and np.isfinite(self.edges[j, 0]):
            edges = self.edges[j][np.isfinite(self.edges[j])]
            counts = self.counts[j, : len(edges) + 1]
            return [_range_change(name, edges, counts, values, effect), missing]
        return [missing]


# The summaries


def _is_log(name: str, column: Column) -> bool:
    """Whether it holds dates by which the rows are in order."""
    return column.format.kind == "date" and TimeRange.of(name, column).in_order


def _copies(table: TrainingTable) -> float:
    """The design effect of duplicate rows. Where no column varies freely, they are no copies."""
    if table.counts is None:
        return 1.0
    if all(2 * column.values.nunique() < len(table) for column in table.columns.values()):
        return 1.0
    return float(min(table.counts @ table.counts / table.counts.sum(), _MOST_COPIES))


def _design_effect(scores: NDArray, groups: NDArray) -> float:
    """Kish's. A patient's age is one observation, however many visits repeat it."""
    if not scores.size or not np.ptp(scores):
        return 1.0
    sizes = np.bincount(groups)
    return 1 + (sizes @ sizes / len(groups) - 1) * intraclass_correlation(scores, groups)[0]


def _edges(values: NDArray, bins: int) -> NDArray:
    """Halfway between two values, so that neither ties nor rounding can move a row across."""
    distinct, sizes = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return distinct[:0]
    below = sizes.cumsum()[:-1] / len(values)
    nearest = np.interp(np.arange(1, bins) / bins, below, np.arange(len(below)))
    chosen = np.unique(nearest.round().astype(int))
    return distinct[chosen] / 2 + distinct[chosen + 1] / 2


def _bin_counts(edges: NDArray, values: NDArray) -> NDArray:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


def _category_counts(categories: OneHotEncoding, values: pd.Series) -> NDArray:
    counts = categories.features(values).sum(axis=0)
    return np.r_[counts, len(values) - counts.sum()]


# The comparisons


def _range_change(
    name: str, edges: NDArray, counts: NDArray, values: pd.Series, effect: float
) -> Change:
    """The range of values whose share has changed most. That change is Kuiper's statistic."""
    both = counts, _bin_counts(edges, numeric(values))
    before, now = (np.r_[0, own.cumsum()] / own.sum() for own in both)
    low, high = sorted(int(at) for at in ((now - before).argmin(), (now - before).argmax()))
    high = max(high, low + 1)
    shares = float(before[high] - before[low]), float(now[high] - now[low])
    p_value = math.comb(len(counts), 2) * _fisher(*shares, *(own.sum() / effect for own in both))
    end = _bound(edges, high - 1, values)
    words = f"from {_bound(edges, low - 1, values)} to {end}" if low else f"below {end}"
    return Change(name, abs(shares[1] - shares[0]), p_value, f"values {words}", *shares)


def _bound(edges: NDArray, at: int, values: pd.Series) -> str:
    """With enough digits to tell it from the other edges."""
    if values.dtype.kind == "M":
        time = np.datetime64(round(edges[at] * 86_400), "s")
        return str(time.astype("M8[D]") if np.ptp(edges) > len(edges) else time)
    size = abs(edges[at])
    digits = 3 + int(np.log10(max(size / (np.ptp(edges) or size or 1), 1)))
    return f"{float(f'{edges[at]:.{digits}g}'):,.15g}"


def _category_change(name: str, known: CategoryCounts, values: pd.Series, effect: float) -> Change:
    """Its size is the total variation distance. One category may have changed, or many a little."""
    both = np.array([known.counts, _category_counts(known.categories, values)])
    before, now = both / both.sum(axis=1, keepdims=True)
    # Of two categories that have traded places, the one that rose is in the rows to be named.
    at = int((np.abs(now - before) + 1e-9 * (now > before)).argmax())
    shares = float(before[at]), float(now[at])
    single = len(now) * _fisher(*shares, *both.sum(axis=1) / effect)
    if at == len(now) - 1:
        words = "new or rare categories"
    elif now[at]:
        words = repr(str(values.iloc[known.categories.features(values)[:, at].argmax()])[:40])
    else:
        words = "a category that is gone"
    p_value = 2 * min(single, _homogeneity(both / effect))
    return Change(name, float(np.abs(now - before).sum() / 2), p_value, words, *shares)


def _fisher(before: float, now: float, n: float, m: float) -> float:
    """The two-sided p-value of Fisher's exact test, for these shares of n and of m rows."""
    n, m = max(round(n), 1), max(round(m), 1)
    found = round(now * m)
    law = n + m, round(before * n) + found, m
    tail = (
        scipy.stats.hypergeom.cdf(found, *law)
        if now < before
        else scipy.stats.hypergeom.sf(found - 1, *law)
    )
    return min(2 * float(tail), 1.0)


def _homogeneity(counts: NDArray) -> float:
    """The p-value of Pearson's χ² test on 2 × k counts, with the sparse cells pooled."""
    shares = counts.sum(axis=1, keepdims=True) / counts.sum()
    cells, pooled = [], np.zeros(2)
    for cell in counts.T[np.argsort(counts.sum(axis=0), kind="stable")]:
        if (pooled := pooled + cell).sum() * shares.min() >= _LEAST_EXPECTED:
            cells.append(pooled)
            pooled = np.zeros(2)
    if len(cells) < 2:
        return 1.0
    observed = np.array([*cells[:-1], cells[-1] + pooled]).T
    expected = shares * observed.sum(axis=0)
    return float(chdtrc(len(cells) - 1, np.sum((observed - expected) ** 2 / expected)))
