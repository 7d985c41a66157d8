"""Learning which flagged cells are wrong, and which only rare: `fit_replacement`.

Student's t is fitted to each side of each column's residuals, and a flagged cell is wrong if it
passes the Benjamini-Hochberg test over the whole table. Few errors thus meet a strict threshold,
and many a looser one.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from shrinkage._decomposition.cleaning import (
    FAR,
    SEPARATION,
    Candidates,
    Replacement,
    Residuals,
    blocks_of_rows,
)
from shrinkage._decomposition.robust_statistics import (
    StudentTails,
    benjamini_hochberg,
    by_columns,
    column_counts,
    column_quantiles,
)
from shrinkage._utils.resources import parallel_map

# These constants were chosen on 50 real and simulated tables, with and without planted errors.
# The p-values are cautious, so far fewer discoveries than this are false.
_FALSE_DISCOVERY_RATE = 0.3
# A p-value that passes however few the errors: a tenth of the 0.05% of cells that may change.
_SMALL_P = 5e-5
# A residual is certainly an error if it has this p-value, passes Bonferroni's test at this level,
# and stands clear of any residual that does not.
_TINY_P, _FAMILY_WISE = 1e-5, 0.05
# Degrees of freedom. A tail with more than the first is light, and with at most the second heavy.
_LIGHT, _HEAVY = 3.5, 2.5
# A column follows from the others if 95% of its errors are below this share of its range.
_RELATED = 0.6
# A table is contaminated if this share of its cells have a small p-value.
_CONTAMINATED = 1.5e-3
# To move a column's total by this share takes more than a small p-value.
_INFLUENTIAL = 2.5e-3
# Rule of thumb: a close relation need not last. So in a column that has had no certain error, a
# small one must lie an order of magnitude further out.
_UNPRECEDENTED = 10


def fit_replacement(residuals: Residuals, informative: NDArray, totals: NDArray) -> Replacement:
    """From the `informative` cells. `totals` are the columns' absolute sums, standardised.

    The studentised errors are overwritten.
    """
    values, errors, statistics, flags = residuals
    ranges, unflagged = by_columns(_ranges, values, informative), informative & ~flags
    sparse, related = by_columns(_kinds, errors, informative, unflagged, ranges)
    count = max(int(np.count_nonzero(informative)), 1)

    def discounts_of(block: slice) -> NDArray:
        return Residuals(*(part[block] for part in residuals)).discounts(ranges)

    discounts = np.concatenate(parallel_map(discounts_of, blocks_of_rows(values)))
    cells = Candidates.of(residuals, discounts)
    large, sizes, columns = cells.large(ranges), np.abs(cells.errors), cells.columns
    statistics /= discounts[:, None].astype(statistics.dtype)

    def level_by(tails: StudentTails, tested: NDArray = large) -> float:
        p_values = tails.p_values(cells.statistics[tested], columns[tested])
        return benjamini_hochberg(p_values, count, _FALSE_DISCOVERY_RATE)

    def in_columns(marked: NDArray, weights: NDArray | None = None) -> NDArray:
        chosen = None if weights is None else weights[marked]
        return np.bincount(columns[marked], chosen, len(ranges))

    # Many errors would fatten the tails that test them, so a contaminated table's tails are fitted
    # without them. Few rows hide a tail's length, so a short table needs more errors to count.
    tails = StudentTails.of(statistics, unflagged)
    obvious = large & cells.past(tails.thresholds(_SMALL_P))
    obvious &= (related | (~sparse & ~tails.heavier_than(_LIGHT)))[columns]
    if contaminated := obvious.sum() > max(_CONTAMINATED * (1 + 100 / len(values)) * count, 2):
        at = np.divmod(np.flatnonzero(flags & informative), len(ranges))
        flagged, kept = Candidates(*at, errors[at], statistics[at]), unflagged
        for _ in range(2):
            within = ~flagged.past(tails.thresholds(max(level_by(tails), _SMALL_P)))
            changed, kept[at] = flagged.columns[kept[at] != within], within
            tails = tails.refitted(statistics, kept, np.unique(changed))
    else:
        tails = tails.refitted(statistics, informative, np.flatnonzero(flags.any(axis=0)))
    probable, heavy = tails.thresholds(max(level_by(tails), _SMALL_P)), tails.heavier_than(_HEAVY)
    tiny = _SMALL_P if contaminated else min(_TINY_P, _FAMILY_WISE / count)
    certain = np.where(related & ~heavy, tails.thresholds(tiny), np.inf)
    certain = certain if contaminated else by_columns(_past_tail, statistics, certain)

    # Doubtful cells that would move their column's total are taken for the column's own tail.
    wrong, far = large & cells.past(probable), sizes > FAR * ranges[columns]
    if not contaminated and (wide := in_columns(wrong & far) > 0).any():
        wide[wide] = StudentTails.of(values[:, wide], informative[:, wide]).heavier_than(_HEAVY)
        certain[:, wide] = np.inf
    wrong &= ~cells.past(certain)
    in_tail = in_columns(wrong, sizes) > _INFLUENTIAL * totals
    if contaminated:
        in_tail &= sparse | (heavy & ~related)
    else:
        unconvincing = level_by(tails, large & related[columns]) == 0
        in_tail &= ~related | (in_columns(wrong & far) > 0) | unconvincing
        in_tail |= in_columns(wrong & _clustered_rows(flags)[cells.rows]) > 0
    extremes, doubtful = np.zeros_like(probable), cells.statistics[wrong]
    np.maximum.at(extremes, ((doubtful > 0).astype(int), columns[wrong]), np.abs(doubtful))
    probable = np.where(in_tail, np.maximum(probable, SEPARATION * extremes), probable)
    caution = np.where(contaminated | (in_columns(cells.past(certain)) > 0), 1, _UNPRECEDENTED)
    return Replacement(np.minimum(probable, certain), caution * certain, ranges)


def _ranges(values: NDArray, informative: NDArray) -> NDArray:
    sizes = np.abs(values, dtype=np.float32)
    sizes[~informative] = np.nan
    return np.maximum(column_quantiles(sizes, 0.95), 1e-6)


def _kinds(errors: NDArray, informative: NDArray, unflagged: NDArray, ranges: NDArray) -> NDArray:
    """Which columns are mostly one value, and which of the rest follow from the others."""
    sparse = 2 * column_counts(informative) <= column_counts(errors != 0)
    large = unflagged & (np.abs(errors) >= (_RELATED * ranges).astype(errors.dtype))
    return np.array([sparse, ~sparse & (20 * column_counts(large) <= column_counts(unflagged))])


def _clustered_rows(flags: NDArray) -> NDArray:
    """The rows with more flags than errors that fall at random would give them."""
    counts = flags.sum(axis=1)
    return (counts > 1) & (pdtrc(np.maximum(counts - 2, 0), counts.mean()) < 0.01)


def _past(statistics: NDArray, thresholds: NDArray) -> NDArray:
    with np.errstate(over="ignore"):
        low, high = thresholds.astype(statistics.dtype)
    return (statistics < -low) | (statistics > high)


def _past_tail(statistics: NDArray, thresholds: NDArray) -> NDArray:
    """The thresholds, moved outwards until a clear interval separates them from the tail."""
    while True:
        within = statistics * ~_past(statistics, thresholds)
        further = SEPARATION * np.array([-within.min(axis=0), within.max(axis=0)])
        if not (further > thresholds).any():
            return thresholds
        thresholds = np.maximum(thresholds, further)
