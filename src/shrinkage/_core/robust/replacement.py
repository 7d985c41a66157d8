"""Which flagged cells are wrong, and not merely rare.

Real columns have long tails, so a large residual alone proves little. Each side of each column's
residuals is fitted with Student's t, and a cell is replaced if its p-value passes the
Benjamini-Hochberg test over the whole table. A table with few errors is thus held to a strict
threshold, and one with many to a looser one.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import pdtrc, stdtr, stdtrit

from shrinkage._core.base.arrays import Host
from shrinkage._core.robust.tails import column_quantiles, quantiles_of

# The constants were chosen on 50 real and simulated tables, with and without planted spikes.
# The p-values are cautious, so far fewer discoveries than this are false.
_FALSE_DISCOVERY_RATE = 0.3
# A p-value that passes however few the errors: a tenth of the 0.05% of cells that may change.
_SMALL_P = 5e-5
# A residual is beyond doubt if it has this p-value, passes Bonferroni's test at this level, and
# is so many times any residual that does not.
_TINY_P, _FAMILY_WISE, _GAP = 1e-5, 0.05, 2.0
# Degrees of freedom. No tail is taken to be lighter than the first, or with few rows the second.
_LIGHTEST, _LIGHTEST_IF_SHORT, _ROWS_PER_DEGREE = 5.0, 3.0, 15
_LIGHT, _HEAVY = 3.5, 2.5
# Errors, in their column's reach. One below the first does little harm, and is often the model's
# own. A column follows from the others if 95% are below the second. The third is out in a tail.
_LEAST_ERROR, _RELATED, _FAR = 0.3, 0.6, 8.0
# A table is contaminated if this share of its cells have a small p-value.
_CONTAMINATED = 1.5e-3
# To move a column's total by this share takes more than a small p-value.
_INFLUENTIAL = 2.5e-3

_DEGREES = np.geomspace(50, 0.3, 200)
_RATIOS = stdtrit(_DEGREES, 0.975) / stdtrit(_DEGREES, 0.75)


@dataclass(frozen=True)
class Residuals:
    """For n × d rows in standard units. `sizes` are the `errors` in their own deviations."""

    values: Host
    errors: Host
    sizes: Host
    flags: Host

    def rows(self, chosen: Host) -> "Residuals":
        return Residuals(*(cells[chosen] for cells in vars(self).values()))

    def evidence(self, reach: Host) -> Host:
        """The signed sizes, discounted where the rest of the row is far out, as its noise is."""
        extremes = np.max(np.abs(self.values) / reach, axis=1, where=~self.flags, initial=0)
        return self.sizes / np.maximum(extremes / 1.2, 1)[:, None]


@dataclass(frozen=True)
class Replacement:
    """Thresholds on the evidence, below and above the expected value (2 × d).

    Past `certain` a cell is replaced. Past `probable` it is if its error is large for its column,
    95% of whose values lie within `reach` of the median.
    """

    probable: Host
    certain: Host
    reach: Host

    def chosen(self, residuals: Residuals) -> Host:
        chosen, rows = np.zeros_like(residuals.flags), np.flatnonzero(residuals.flags.any(axis=1))
        residuals = residuals.rows(rows)
        evidence, large = residuals.evidence(self.reach), _large(residuals, self.reach)
        wrong = _past(evidence, self.certain) | (_past(evidence, self.probable) & large)
        chosen[rows] = wrong & _suspects(residuals.flags)
        return chosen


def fit_replacement(residuals: Residuals, telling: Host, totals: Host) -> Replacement:
    """From the `telling` cells. `totals` are the sizes of the columns' sums, in standard units."""
    reach = column_quantiles(np.where(telling, np.abs(residuals.values), np.nan), 0.95)
    reach, count = np.maximum(reach, 1e-6), max(int(np.count_nonzero(telling)), 1)
    evidence, errors = residuals.evidence(reach), np.abs(residuals.errors)
    suspects = _suspects(residuals.flags) & _large(residuals, reach)
    unflagged = telling & ~residuals.flags
    sparse = 2 * telling.sum(axis=0) <= np.count_nonzero(errors, axis=0)
    usual_errors = column_quantiles(np.where(unflagged, errors, np.nan), 0.95)
    related = ~sparse & (usual_errors < _RELATED * reach)

    def level_by(tails: _Tails, cells: Host = suspects) -> float:
        return _benjamini_hochberg(tails.p_values(evidence[cells], np.nonzero(cells)[1]), count)

    # Many errors would fatten the tails that they are judged by. Few rows hide a tail's length.
    tails = _Tails.of(evidence, unflagged)
    plain = suspects & _past(evidence, tails.limits(_SMALL_P))
    plain &= related | (~sparse & ~tails.heavier_than(_LIGHT))
    if contaminated := plain.sum() > max(_CONTAMINATED * (1 + 100 / len(plain)) * count, 2):
        for _ in range(2):
            limits = tails.limits(max(level_by(tails), _SMALL_P))
            tails = _Tails.of(evidence, unflagged | (telling & ~_past(evidence, limits)))
    else:
        tails = _Tails.of(evidence, telling)
    probable, heavy = tails.limits(max(level_by(tails), _SMALL_P)), tails.heavier_than(_HEAVY)
    tiny = _SMALL_P if contaminated else min(_TINY_P, _FAMILY_WISE / count)
    certain = np.where(related & ~heavy, tails.limits(tiny), np.inf)
    certain = certain if contaminated else _beyond_gap(evidence, certain)

    def far(cells: Host) -> Host:
        return np.max(errors, axis=0, where=cells, initial=0) > _FAR * reach

    # Where doubt remains and much is at stake, the cells are taken for the column's own tail.
    wrong = suspects & _past(evidence, probable)
    if not contaminated and (wide := far(wrong)).any():
        wide[wide] = _Tails.of(residuals.values[:, wide], telling[:, wide]).heavier_than(_HEAVY)
        certain[:, wide] = np.inf
    wrong &= ~_past(evidence, certain)
    genuine = np.sum(errors, axis=0, where=wrong) > _INFLUENTIAL * totals
    if contaminated:
        genuine &= sparse | (heavy & ~related)
    else:
        genuine &= ~related | far(wrong) | (level_by(tails, suspects & related) == 0)
        genuine |= wrong[_crowded(residuals.flags)].any(axis=0)
    beyond = np.maximum(probable, _GAP * _ends(evidence, wrong))
    return Replacement(np.where(genuine, beyond, probable), certain, reach)


def _crowded(flags: Host) -> Host:
    """The rows with more flags than errors that fall at random would give them."""
    counts = flags.sum(axis=1)
    return (counts > 1) & (pdtrc(np.maximum(counts - 2, 0), counts.mean()) < 0.01)


def _large(residuals: Residuals, reach: Host) -> Host:
    return np.abs(residuals.errors) > _LEAST_ERROR * reach


def _suspects(flags: Host) -> Host:
    """A row with many flags is another kind of row, and predicts none of its cells."""
    return flags & (flags.sum(axis=1, keepdims=True) <= max(2, flags.shape[1] / 3))


def _past(evidence: Host, limits: Host) -> Host:
    return (evidence < -limits[0]) | (evidence > limits[1])


def _ends(evidence: Host, cells: Host) -> Host:
    return np.array(
        [np.max(side, axis=0, where=cells, initial=0) for side in (-evidence, evidence)]
    )


def _beyond_gap(evidence: Host, limits: Host) -> Host:
    """The limits, moved out along any tail that runs up to them."""
    while ((further := _GAP * _ends(evidence, ~_past(evidence, limits))) > limits).any():
        limits = np.maximum(limits, further)
    return limits


def _benjamini_hochberg(p_values: Host, count: int) -> float:
    """The p-value up to which to reject, from the least of `count`. It takes at least three."""
    ranks = np.arange(1, len(p_values) + 1)
    levels = _FALSE_DISCOVERY_RATE * ranks / count
    return float(levels[(np.sort(p_values) <= levels) & (ranks > 2)].max(initial=0))


@dataclass(frozen=True)
class _Tails:
    """Student's t for each side of each column (2 × d)."""

    scales: Host
    degrees: Host

    @classmethod
    def of(cls, evidence: Host, cells: Host) -> Self:
        evidence = np.where(cells, evidence, np.nan).astype(np.float32)
        middle, both = quantiles_of(np.abs(evidence), 0.5, 0.95)
        low, high = quantiles_of(evidence, 0.025, 0.975)
        far = np.maximum(np.maximum([-low, high], both), 1e-6)
        lightest = np.clip(cells.sum(axis=0) / _ROWS_PER_DEGREE, _LIGHTEST_IF_SHORT, _LIGHTEST)
        degrees = np.interp(far / np.maximum(middle, 1e-12), _RATIOS, _DEGREES)
        degrees = np.minimum(degrees, lightest)
        return cls(far / stdtrit(degrees, 0.975), degrees)

    def heavier_than(self, degrees: float) -> Host:
        return self.degrees.min(axis=0) <= degrees

    def p_values(self, evidence: Host, columns: Host) -> Host:
        at = (evidence > 0).astype(int), columns
        return 2 * stdtr(self.degrees[at], -np.abs(evidence) / self.scales[at])

    def limits(self, p_value: float) -> Host:
        return -self.scales * stdtrit(self.degrees, p_value / 2)
