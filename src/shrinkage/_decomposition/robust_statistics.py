"""Robust statistics of columns that may be skewed, heavy-tailed, discrete or partly missing.

The medians and standard deviations are exact wherever the data are: in memory, on a device or on a
cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from shrinkage._data.cluster import partitions_of
from shrinkage._data.partitions import Partitions
from shrinkage._utils.arrays import (
    Array,
    from_numpy,
    namespace,
    on_cluster,
    on_device,
    spans,
    to_numpy,
)
from shrinkage._utils.resources import parallel_map

# Scores above this are outliers. Gaussian errors pass 4 standard deviations once in 16,000 cells.
OUTLIER_Z = 4.0
# Two thirds of a standard Gaussian lie within this distance of its median.
_TWO_THIRDS = 0.967
# Rule of thumb: an error within this many steps of a discrete column is a neighbouring value.
_NEIGHBOUR_STEPS = 1.5
# A Gaussian's |z| has the 75% and 95% quantiles 1.15 and 1.96. So many such spans further is 4.
_TAIL_SPANS = 2.5
# No tail is taken to have more degrees of freedom than the first or, with few rows, the second.
# These were chosen with the constants of `replacement`.
_LIGHTEST, _LIGHTEST_IF_SHORT, _ROWS_PER_DEGREE = 5.0, 3.0, 15
# A table for inverting the ratio of two quantiles of Student's t, from nearly Gaussian tails on.
_DEGREES = np.geomspace(50, 0.3, 200)
# The 95% quantile of |t| over its median.
_RATIOS = stdtrit(_DEGREES, 0.975) / stdtrit(_DEGREES, 0.75)

# Rules of thumb for a block of columns: cells that stay in cache, and columns to fill its lines.
_BLOCK_CELLS, _BLOCK_COLUMNS = 2**19, 64
# Rule of thumb: the cells, 8 MiB, that are fetched from a cluster to estimate the columns' steps.
_STEP_CELLS = 2**20
# The values of a byte.
_DIGITS = np.arange(256, dtype=np.uint64)
_INFINITY = int(np.float64(np.inf).view(np.int64))


def by_columns(function: Callable[..., NDArray], *arrays: NDArray) -> NDArray:
    """`function` on blocks of the arrays' columns, in parallel. Columns are the last axis."""
    rows, width = arrays[0].shape
    blocks = spans(width, max(_BLOCK_COLUMNS, _BLOCK_CELLS // max(rows, 1)))
    results = parallel_map(lambda block: function(*(a[..., block] for a in arrays)), blocks)
    return np.concatenate(results, axis=-1)


def column_counts(marks: NDArray) -> NDArray:
    """As `np.count_nonzero` along the rows. Narrow integers add several times faster."""
    return marks.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(len(marks))).astype(int)


def _sorted_columns(values: NDArray) -> tuple[NDArray, NDArray]:
    """One row for each column, with NaN last, and how many numbers each has."""
    ordered = np.array(values.T, order="C")
    ordered.sort(axis=1)
    return ordered, len(values) - column_counts(np.isnan(values))


def _quantile_by(
    pick: Callable[[NDArray], NDArray], counts: NDArray, share: float, skipped: NDArray | int = 0
) -> NDArray:
    """Of each column's `counts` values after the least `skipped`; 0 if there are none.

    `pick` gives each column's values at two ranks (d × 2).
    """
    position = np.where(counts > 0, skipped + share * (counts - 1), 0)
    ranks = np.column_stack([np.floor(position), np.ceil(position)]).astype(int)
    low, high = np.where(counts > 0, pick(ranks).T.astype(np.float64), 0.0)
    return low + (position % 1) * (high - low)


def _quantile(ordered: NDArray, counts: NDArray, share: float) -> NDArray:
    """`_quantile_by` for the rows of `ordered`."""
    position, starts = share * np.maximum(counts - 1, 0), ordered.shape[1] * np.arange(len(counts))
    below, above = (starts + rank.astype(int) for rank in (position, np.ceil(position)))
    low, high = (np.where(counts > 0, ordered.take(at), np.float64(0)) for at in (below, above))
    return low + (position - (below - starts)) * (high - low)


def _column_summaries(X: NDArray) -> NDArray:
    """The fields of `Marginals`, with a standard deviation of 0 where a column does not vary."""
    ordered, counts = _sorted_columns(X)
    median = _quantile(ordered, counts, 0.5)
    steps = np.diff(ordered, axis=1)
    steps.sort(axis=1)
    distinct, step = column_counts((steps > 0).T), np.where(counts > 0, 0.0, np.inf)
    varies = np.flatnonzero(distinct)
    step[varies] = steps[varies, (counts - 2 - distinct // 2)[varies]]
    ordered -= median[:, None].astype(ordered.dtype)
    np.abs(ordered, out=ordered).sort(axis=1)
    ties = column_counts((ordered == 0).T)
    std = _std_by(partial(np.take_along_axis, ordered, axis=1), counts, ties)
    return np.array([median, std, step])


def _std_by(pick: Callable[[NDArray], NDArray], counts: NDArray, ties: NDArray) -> NDArray:
    """A standard deviation from the distances to the median, without the `ties` that are 0."""
    return _quantile_by(pick, counts - ties, 2 / 3, ties) / _TWO_THIRDS


def column_quantiles(values: NDArray, share: float | tuple[float, ...]) -> NDArray:
    """As `np.nanquantile` along the rows, but far faster when there are many columns."""
    ordered, counts = _sorted_columns(values)
    if isinstance(share, tuple):
        return np.array([_quantile(ordered, counts, one) for one in share])
    return _quantile(ordered, counts, share)


@dataclass(frozen=True)
class Marginals:
    """Each column's median, robust standard deviation, and median step between its values.

    The step is 0 in a constant column and infinite in an empty one.
    """

    median: NDArray
    std: NDArray
    step: NDArray

    @classmethod
    def of(cls, X: NDArray) -> Self:
        return cls.around(*by_columns(_column_summaries, X))

    @classmethod
    def around(cls, median: NDArray, std: NDArray, step: NDArray) -> Self:
        """With a stand-in for each standard deviation that is 0."""
        varies = std > 0
        usual = np.median(std[varies]) if varies.any() else 1.0
        constant = np.where(median == 0, usual, np.minimum(np.abs(median), usual))
        return cls(median, np.where(varies, std, constant), step)

    @property
    def min_errors(self) -> NDArray:
        """In standard deviations, errors too small to flag: a neighbouring value is plausible."""
        return _NEIGHBOUR_STEPS * self.step / self.std


def tail_thresholds(sizes: NDArray) -> NDArray:
    """For each column of sizes (≥ 0, or NaN), the point past which few valid ones lie.

    The tail is extended from two quantiles of the sizes within the threshold, which starts low. So
    it moves out along a heavy tail, but does not jump to a separate cluster of errors. For the
    absolute values of a standard Gaussian it is `OUTLIER_Z`.
    """
    ordered, counts = _sorted_columns(sizes)
    # Values that make up over a quarter of a column are not errors.
    median, quartile = (_quantile(ordered, counts, share) for share in (0.5, 0.75))
    thresholds = np.maximum(8 * median, 1.5 * quartile)
    for _ in range(4):
        inside = column_counts(sizes <= thresholds.astype(sizes.dtype))
        near, far = (_quantile(ordered, inside, share) for share in (0.75, 0.95))
        thresholds = np.maximum(far + _TAIL_SPANS * (far - near), 1.5 * far)
    return thresholds


@dataclass(frozen=True)
class StudentTails:
    """Student's t for the lower and the upper tail of each column (2 × d)."""

    scales: NDArray
    degrees: NDArray

    @classmethod
    def of(cls, statistics: NDArray, cells: NDArray) -> Self:
        """Matched to the quantiles of the `statistics` in the marked `cells`."""

        def quantiles(statistics: NDArray, cells: NDArray) -> NDArray:
            statistics = statistics.astype(np.float32)
            statistics[~cells] = np.nan
            ordered, counts = _sorted_columns(statistics)
            ends = [_quantile(ordered, counts, share) for share in (0.025, 0.975)]
            np.abs(ordered, out=ordered).sort(axis=1)
            return np.array([*ends, *(_quantile(ordered, counts, s) for s in (0.5, 0.95)), counts])

        low, high, middle, both, counts = by_columns(quantiles, statistics, cells)
        far = np.maximum(np.maximum([-low, high], both), 1e-6)
        lightest = np.clip(counts / _ROWS_PER_DEGREE, _LIGHTEST_IF_SHORT, _LIGHTEST)
        degrees = np.interp(far / np.maximum(middle, 1e-12), _RATIOS, _DEGREES)
        degrees = np.minimum(degrees, lightest)
        return cls(far / _student_quantiles(degrees, 0.05), degrees)

    def refitted(self, statistics: NDArray, cells: NDArray, columns: NDArray) -> Self:
        """`of`, for `cells` that differ from the earlier ones only in these `columns`."""
        scales, degrees = self.scales.copy(), self.degrees.copy()
        if len(columns):
            new = self.of(statistics.take(columns, axis=1), cells.take(columns, axis=1))
            scales[:, columns], degrees[:, columns] = new.scales, new.degrees
        return type(self)(scales, degrees)

    def heavier_than(self, degrees: float) -> NDArray:
        return self.degrees.min(axis=0) <= degrees

    def p_values(self, statistics: NDArray, columns: NDArray) -> NDArray:
        at = (statistics > 0).astype(int), columns
        degrees, t = self.degrees[at], -np.abs(statistics) / self.scales[at]
        parallel_map(lambda part: stdtr(degrees[part], t[part], out=t[part]), spans(len(t), 8192))
        return 2 * t

    def thresholds(self, p_value: float) -> NDArray:
        return self.scales * _student_quantiles(self.degrees, p_value)


def _student_quantiles(degrees: NDArray, p_value: float) -> NDArray:
    """The |t| that has this p-value. Its logarithm is nearly linear in 1/degrees."""
    return np.exp(np.interp(1 / degrees, 1 / _DEGREES, np.log(-stdtrit(_DEGREES, p_value / 2))))


def benjamini_hochberg(p_values: NDArray, count: int, rate: float) -> float:
    """The p-value up to which to reject, at a false discovery `rate`.

    `p_values` are the least among `count` tests. Fewer than three rejections give 0.
    """
    ranks = np.arange(1, len(p_values) + 1)
    levels = rate * ranks / count
    return float(levels[(np.sort(p_values) <= levels) & (ranks > 2)].max(initial=0))


def medians_on_device(X: Array) -> NDArray:
    """Each column's median, ignoring NaN, without copying X to the CPU."""
    xp = namespace(X)
    missing = xp.isnan(X)
    ordered = xp.sort(xp.where(missing, xp.inf, X).T, axis=1, stable=False)

    def pick(ranks: NDArray) -> NDArray:
        return to_numpy(xp.take_along_axis(ordered, from_numpy(ranks, X), axis=1))

    return _quantile_by(pick, X.shape[0] - to_numpy(xp.count_nonzero(missing, axis=0)), 0.5)


def marginals_of(X: Array) -> Marginals:
    """On a cluster, the steps of a tall table come from evenly spaced rows."""
    if not on_cluster(X):
        return Marginals.of(to_numpy(X) if on_device(X) else X)
    if X.shape[0] < X.shape[1]:
        parts = partitions_of(X.T).map(lambda partition: _column_summaries(partition[1].T))
        return Marginals.around(*map(np.concatenate, zip(*parts, strict=True)))
    columns = partitions_of(X).map(lambda partition: _sorted_columns(partition[1])[0]).keep()
    counts = _at_most(columns, np.full((X.shape[1], 1), np.inf))[:, 0]
    median = _quantile_by(partial(_at_ranks, columns), counts, 0.5)
    columns = columns.map(lambda part: np.sort(np.abs(part - median[:, None].astype(part.dtype))))
    columns = columns.keep()
    ties = _at_most(columns, np.zeros((X.shape[1], 1)))[:, 0]
    std = _std_by(partial(_at_ranks, columns), counts, ties)
    stride = -(-X.shape[0] // max(_STEP_CELLS // X.shape[1], 1000))
    step = _column_summaries(to_numpy(X[::stride]))[2]
    missed = (counts > 0) & ((step == 0) | (step == np.inf))
    return Marginals.around(median, std, np.where(missed, std, step))


def _at_most(columns: Partitions, probes: NDArray) -> NDArray:
    """How many of each column's values are no greater than each of its probes."""

    def count(ordered: NDArray) -> NDArray:
        pairs = zip(ordered, probes, strict=True)
        return np.array([np.searchsorted(values, own, side="right") for values, own in pairs])

    return columns.reduce(count, np.add)


def _at_ranks(columns: Partitions, ranks: NDArray) -> NDArray:
    """Each column's values at these ranks, by radix selection: eight passes, one for each byte."""
    keys = np.zeros(ranks.shape, np.uint64)
    for shift in np.arange(56, -1, -8).astype(np.uint64):
        ends = keys[..., None] + (_DIGITS << shift) + ((np.uint64(1) << shift) - np.uint64(1))
        counts = _at_most(columns, _floats(ends).reshape(len(ranks), -1)).reshape(ends.shape)
        keys += (counts > ranks[..., None]).argmax(axis=-1).astype(np.uint64) << shift
    return _floats(keys)


def _floats(keys: NDArray) -> NDArray:
    """The floats at these positions in their sorted order, where zero is at 2⁶³."""
    signed = np.clip((keys ^ np.uint64(2**63)).view(np.int64), -_INFINITY, _INFINITY)
    return np.sign(signed) * np.abs(signed).view(np.float64)
