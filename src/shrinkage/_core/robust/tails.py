"""How far is too far, for columns that are skewed, heavy-tailed or take few values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from shrinkage._core.base.arrays import Host

# A score above this is flagged. For Gaussian errors a score is a number of deviations.
FLAG = 4.0


def sorted_columns(values: Host) -> tuple[Host, Host]:
    """One row for each column, with NaN last, and how many numbers each has."""
    ordered = np.array(values.T, order="C")
    ordered.sort(axis=1)
    return ordered, ordered.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)


def quantile_by(
    pick: Callable[[Host], Host], counts: Host, share: float, skipped: Host | int = 0
) -> Host:
    """Of each column's `counts` values after the least `skipped`; 0 if there are none.

    `pick` gives each column's values at two ranks (d × 2).
    """
    position = np.where(counts > 0, skipped + share * (counts - 1), 0)
    ranks = np.column_stack([np.floor(position), np.ceil(position)]).astype(int)
    low, high = np.where(counts > 0, pick(ranks).T.astype(np.float64), 0.0)
    return low + (position % 1) * (high - low)


def _quantile(ordered: Host, counts: Host, share: float) -> Host:
    return quantile_by(partial(np.take_along_axis, ordered, axis=1), counts, share)


def centres_and_steps(X: Host) -> tuple[Host, Host, Host]:
    """`Margins`, but with a deviation of 0 where a column does not vary."""
    ordered, counts = sorted_columns(X)
    median = _quantile(ordered, counts, 0.5)
    steps = np.diff(ordered, axis=1)
    steps[~(steps > 0)] = np.inf
    steps.sort(axis=1)
    distinct = np.count_nonzero(steps < np.inf, axis=1)
    step = np.where(counts > 0, 0.0, np.inf)
    if distinct.any():
        step[distinct > 0] = steps[distinct > 0, (distinct[distinct > 0] - 1) // 2]
    ordered -= median[:, None].astype(ordered.dtype)
    np.abs(ordered, out=ordered).sort(axis=1)
    ties = np.count_nonzero(ordered == 0, axis=1)
    return median, deviation_by(partial(np.take_along_axis, ordered, axis=1), counts, ties), step


def deviation_by(pick: Callable[[Host], Host], counts: Host, ties: Host) -> Host:
    """From the distances to the median. Cells equal to the median are left out."""
    return quantile_by(pick, counts - ties, 2 / 3, ties) / 0.967


def column_quantiles(values: Host, share: float) -> Host:
    """Ignoring NaN, and far faster than NumPy's version when there are many columns."""
    return quantiles_of(values, share)[0]


def quantiles_of(values: Host, *shares: float) -> list[Host]:
    """Several `column_quantiles` from one sort."""
    ordered, counts = sorted_columns(values)
    return [_quantile(ordered, counts, share) for share in shares]


@dataclass(frozen=True)
class Margins:
    """Each column's median, a robust deviation, and the usual step from a value to the next.

    The step is 0 in a constant column and infinite in an empty one.
    """

    median: Host
    deviation: Host
    step: Host

    @classmethod
    def of(cls, X: Host) -> Self:
        return cls.around(*centres_and_steps(X))

    @classmethod
    def around(cls, median: Host, deviation: Host, step: Host) -> Self:
        """The deviation is never 0."""
        varies = deviation > 0
        usual = np.median(deviation[varies]) if varies.any() else 1.0
        constant = np.where(median == 0, usual, np.minimum(np.abs(median), usual))
        return cls(median, np.where(varies, deviation, constant), step)

    @property
    def floors(self) -> Host:
        """In deviations, the errors that are never flagged: a neighbouring value is plausible."""
        return 1.5 * self.step / self.deviation


def tail_limits(sizes: Host) -> Host:
    """For each column of sizes (≥ 0, or NaN), the point past which few valid ones lie.

    The tail is extended from two quantiles of the sizes within the limit, which starts close in. So
    it creeps out along a heavy tail, but does not jump to a separate crowd of errors. For the
    absolute values of a standard Gaussian it is `FLAG`.
    """
    ordered, counts = sorted_columns(sizes)
    # More than a quarter of a column is its nature, and no error.
    limits = np.maximum(8 * _quantile(ordered, counts, 0.5), 1.5 * _quantile(ordered, counts, 0.75))
    for _ in range(4):
        inside = np.count_nonzero(ordered <= limits[:, None].astype(ordered.dtype), axis=1)
        near, far = (_quantile(ordered, inside, share) for share in (0.75, 0.95))
        limits = np.maximum(far + 2.5 * (far - near), 1.5 * far)
    return limits
