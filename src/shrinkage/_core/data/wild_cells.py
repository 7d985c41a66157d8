"""Wild values: a few that lie beyond a gap which the column's own tail cannot explain.

Under a Pareto tail of any index, the gaps between the logarithms of the largest values are
exponential, with a mean that the next values show (Hill's estimator). Lighter tails have smaller
gaps still, so a test of the gap keeps every tail from the uniform to the Pareto.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import bdtrc, pdtrc

from shrinkage._core.base.arrays import Host, evenly

# The chance of so wide a gap in a Pareto tail.
_CHANCE = 1e-4
# The most and the fewest values that show the tail.
_TAIL, _SHORTEST_TAIL = 40, 6
# More far values than this share are a cluster. A small table may have 1 in 15, up to 3.
_MOST_WILD = 0.03
# A slipped decimal point gives 10 times a usual value, which is about 3 times the largest.
_TIMES, _LEAST_GAP = 3.0, np.log(1.5)
# Other columns bear a far value out if chance would do as much less often than this.
_COINCIDENCE, _MOST_WITNESSES = 0.01, 500


def valid_range(ordered: Host, stands_for: float) -> Host:
    """Columns × 2, from columns × rows in rising order with NaN last."""
    counts = (~np.isnan(ordered)).sum(axis=1)
    bounds = np.tile([-np.inf, np.inf], (len(ordered), 1))
    if len(judged := np.flatnonzero(counts >= 2 * _SHORTEST_TAIL)):
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            low, high = (_Side(ordered, judged, counts[judged], sign) for sign in (-1, 1))
            gaps = low.gaps(stands_for), high.gaps(stands_for)
            bounds[judged, 0] = -low.bounds(*gaps[0], -high.edges(*gaps[1]))
            bounds[judged, 1] = high.bounds(*gaps[1], -low.edges(*gaps[0]))
    return bounds


@dataclass(frozen=True)
class _Side:
    """The largest values of `sign` × each of the `judged` columns, which have `counts` values."""

    ordered: Host
    judged: Host
    counts: Host
    sign: int

    def ranked(self, which: Host, ranks: Host | int) -> Host:
        """Rank 0 is the largest."""
        last = self.counts[which] - 1
        ranks = np.minimum(ranks, last)
        return (
            self.sign * self.ordered[self.judged[which], last - ranks if self.sign > 0 else ranks]
        )

    def gaps(self, stands_for: float) -> tuple[Host, Host]:
        """For each gap that is too wide: its column, and the count of values beyond it."""
        every, counts = np.arange(len(self.judged)), self.counts
        most = np.maximum(np.clip(counts // 15, 1, 3), (_MOST_WILD * counts).astype(int))
        origins = self.ranked(every, counts * 9 // 10)
        logs = np.log(self.ranked(every[:, None], np.arange(most.max() + 1)) - origins[:, None])
        gaps = logs[:, :-1] - logs[:, 1:]
        wide = (gaps > _LEAST_GAP) & np.isfinite(gaps) & (np.arange(most.max()) < most[:, None])
        which, rank = np.nonzero(wide)
        index, sizes = self._tail_index(which, rank + 1, origins[which])
        # In a Pareto tail the k-th gap is k times narrower. Real tails are lumpier, hence the
        # root. Copies of a value count once.
        narrower = np.sqrt(np.cumsum(gaps > 0, axis=1)[which, rank])
        surprise = narrower * gaps[which, rank] / index - np.log(stands_for)
        rare = (index > 0) & (sizes * np.log1p(surprise / sizes) > -np.log(_CHANCE))
        # In a sparse column, the far values must be few among those that are not zero.
        rare &= (sizes >= _SHORTEST_TAIL) & (self.ranked(which, 10 * (rank + 1)) > origins[which])
        return which[rare], rank[rare] + 1

    def _tail_index(self, which: Host, start: Host, origins: Host) -> tuple[Host, Host]:
        """Hill's estimate from the values at rank `start` and after, and their count."""
        sizes = np.clip(self.counts[which] // 3, _SHORTEST_TAIL, _TAIL)
        tail = self.ranked(which[:, None], start[:, None] + np.arange(_TAIL)) - origins[:, None]
        inside = (np.arange(_TAIL) < sizes[:, None]) & (tail > 0)
        sizes, least = inside.sum(axis=1), np.min(tail, axis=1, where=inside, initial=np.inf)
        base = self.ranked(which, start + sizes) - origins
        for i in np.flatnonzero(base >= least):  # Rounded values tie.
            cells = self.sign * self.ordered[self.judged[which[i]]] - origins[i]
            base[i] = np.max(cells, where=cells < least[i], initial=0)
        base = np.where(base > 0, base, least / 2)
        return np.sum(np.log(tail / base[:, None]), axis=1, where=inside) / sizes, sizes

    def edges(self, which: Host, beyond: Host) -> Host:
        """Each column's largest value on this side of all the gaps."""
        ranks = np.zeros(len(self.judged), int)
        np.maximum.at(ranks, which, beyond)
        return self.ranked(np.arange(len(ranks)), ranks)

    def bounds(self, which: Host, beyond: Host, floors: Host) -> Host:
        """Past which a value is wild. `floors` are the edges of the other side."""
        edge, floor = self.ranked(which, beyond), floors[which]
        # On the side that faces zero, a slip makes a value smaller.
        limit = np.where(edge < 0, edge / _TIMES, _TIMES * np.maximum(edge, -floor))
        limit = np.maximum(limit, edge + 1.5 * (edge - floor))
        top = self.ranked(which[:, None], np.arange(beyond.max(initial=0)))
        wild = top > limit[:, None]
        nearest = np.min(top, axis=1, where=wild, initial=np.inf)
        # Halfway to the nearest wild value leaves room for a trend, and for other rows' slips.
        halfway = np.where(limit > 0, np.sqrt(limit) * np.sqrt(nearest), limit)
        # If most values beyond the gap are near, they are a second tail.
        found = wild.any(axis=1) & (2 * wild.sum(axis=1) + 1 >= beyond)
        bounds = np.full(len(self.judged), np.inf)
        np.minimum.at(bounds, which[found], halfway[found])
        return bounds


def without_genuine(bounds: Host, columns: Host, ordered: Host) -> Host:
    """Without the bounds whose wild cells are in rows that are far out in other columns too.

    A slip hits one cell, while a whale is large in every measure. `ordered` lacks the codes.
    """
    if not np.isfinite(bounds).any() or len(columns) < 2:
        return bounds
    witnesses, bounds = evenly(len(columns), _MOST_WITNESSES), bounds.copy()
    far = _far(columns[witnesses], ordered[witnesses])
    rates = far.mean(axis=1)

    @cache
    def chances(count: int) -> Host:
        return bdtrc(count // 2, count, rates)

    for j, side in np.argwhere(np.isfinite(bounds)):
        sign, cells = 2 * side - 1, columns[j]
        rows = np.flatnonzero(sign * cells > sign * bounds[j, side])
        rows = rows[(cells[rows] >= ordered[j, 0]) & (cells[rows] <= np.fmax.reduce(ordered[j]))]
        others = witnesses != j
        agreeing = np.sum(others & (far[:, rows].sum(axis=1) > len(rows) // 2))
        if agreeing and pdtrc(agreeing - 1, chances(len(rows))[others].sum()) < _COINCIDENCE:
            bounds[j, side] = sign * np.inf
    return bounds


def _far(columns: Host, ordered: Host) -> Host:
    """The readings that are several times as far from the median as nearly all others."""
    last = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1, 0)
    ranks = np.round(last * np.array([0, 2 * _MOST_WILD, 0.5, 1 - 2 * _MOST_WILD, 1])).astype(int)
    least, low, median, high, most = np.take_along_axis(ordered, ranks, axis=1).T[:, :, None]
    reach = _TIMES * np.maximum(high - median, median - low)
    far = (columns < median - reach) | (columns > median + reach)
    return far & (columns >= least) & (columns <= most)
