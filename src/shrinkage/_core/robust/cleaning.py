"""Judging cells and rows against a Gaussian model of clean rows.

A cell is compared with its prediction from the trusted cells of its row. Its error is measured
against the prediction's deviation, the tail of its column and the roughness of its row.
"""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host, spans
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.gaps.conditional import Covariance
from shrinkage._core.gaps.factors import FactorRows, Factors, Model
from shrinkage._core.robust.replacement import Replacement, Residuals
from shrinkage._core.robust.tails import FLAG, Margins

# A row's roughness is averaged with this many imagined cells of the usual size.
_STEADYING_CELLS = 6
_MEDIAN_SIZE = 0.6745
# In deviations. Anything further is as plainly wrong, and would only cost digits.
_FURTHEST = 1e8


@dataclass(frozen=True)
class Verdict:
    """For n × d rows. `expected` is in their units; a gap, or an empty row, scores 0.

    The `wrong` cells are those flagged ones that should be replaced.
    """

    expected: Host
    cell_scores: Host
    row_scores: Host
    wrong: Host

    @property
    def cell_flags(self) -> Host:
        return self.cell_scores > FLAG

    @property
    def row_flags(self) -> Host:
        return self.row_scores > FLAG


def standardise(X: Host, margins: Margins) -> tuple[Host, Host]:
    """The rows in deviations from the medians, 0 in the gaps, and the mask of observed cells."""
    with np.errstate(over="ignore"):
        Z = X - margins.median
        Z /= margins.deviation
    observed = ~np.isnan(Z) & np.isfinite(margins.step)
    if not observed.all():
        Z[~observed] = 0
    return np.clip(Z, -_FURTHEST, _FURTHEST, out=Z), observed


def roughness(sizes: Host, observed: Host) -> Host:
    """For each cell, the typical size of the other errors in its row, none counting past `FLAG`."""
    squares = np.minimum(sizes, FLAG)
    squares *= squares
    totals = _STEADYING_CELLS + squares.sum(axis=1, keepdims=True)
    np.subtract(totals, squares, out=squares)
    squares /= _STEADYING_CELLS - 1 + np.count_nonzero(observed, axis=1, keepdims=True)
    return np.sqrt(squares, out=squares)


class CellJudge:
    """Works in standard units. An error is flagged past `limits` deviations and past `floors`."""

    def __init__(self, model: Model, limits: Host, floors: Host) -> None:
        self.model = FactorRows(model) if isinstance(model, Factors) else model
        self.limits, self.floors = limits, floors

    def errors(self, Z: Host, observed: Host, trusted: Host) -> tuple[Host, Host, Host]:
        """The expected values, the absolute errors (0 in gaps) and their deviations."""
        expected, variances = self.model.leave_cells_out(Z, trusted)
        errors = Z - expected
        np.abs(errors, out=errors)
        errors *= observed
        return expected, errors, np.sqrt(variances)

    def scores(self, Z: Host, observed: Host, trusted: Host) -> tuple[Host, Host, Residuals]:
        """The expected values, the scores, and the residuals behind them."""
        expected, errors, deviations = self.errors(Z, observed, trusted)
        usual = roughness(errors / deviations, observed)
        usual *= deviations
        allowed = usual * (self.limits / FLAG)
        errors /= np.maximum(allowed, self.floors / FLAG, out=allowed)
        misses = np.subtract(Z, expected, out=allowed)
        misses *= observed
        sizes = np.divide(misses, usual, out=usual)
        return expected, errors, Residuals(Z, misses, sizes, errors > FLAG)

    def _excess(self, Z: Host, known: Host, trusted: Host) -> Host:
        """Errors as multiples of what is allowed in a row of the usual roughness."""
        _, errors, deviations = self.errors(Z, known, trusted)
        errors /= np.maximum(deviations * self.limits, self.floors)
        return errors

    def _worst_first(self, Z: Host, observed: Host) -> Host:
        """One bad cell makes its neighbours look bad, so cells are set aside a few at a time."""
        trusted, active, aside = observed.copy(), np.arange(len(Z)), 0
        spare = np.count_nonzero(observed, axis=1) // 2
        while len(active := active[spare[active] > aside]):
            excess = self._excess(Z[active], trusted[active], trusted[active])
            suspect = excess.max(axis=1) > 1
            active, excess, quota = active[suspect], excess[suspect], 1 + aside // 4
            worst = np.argsort(-excess, axis=1, kind="stable")[:, :quota]
            trusted[active[:, None], worst] &= np.take_along_axis(excess, worst, 1) <= 1
            aside += quota
        again = np.flatnonzero((trusted != observed).any(axis=1))
        trusted[again] |= self.scores(Z[again], observed[again], trusted[again])[1] <= FLAG
        return trusted & observed

    def _all_at_once(self, Z: Host, observed: Host) -> Host:
        """Among many columns, bad cells spoil all predictions alike: the median shows how much."""
        trusted, active = observed & (np.abs(Z) < 30), np.arange(len(Z))
        earlier, stride = np.full(len(Z), np.inf), -(-Z.shape[1] // 1000)
        for _ in range(8):
            seen = observed[active]
            excess = self._excess(Z[active], seen, trusted[active])
            ordered = np.sort(excess[:, ::stride], axis=1)
            middle = -1 - np.count_nonzero(seen[:, ::stride], axis=1) // 2
            spread = np.maximum(ordered[np.arange(len(active)), middle] * FLAG / _MEDIAN_SIZE, 1)
            trusted[active] = seen & (excess <= spread[:, None])
            settling = (spread > 1.2) & (spread < 0.9 * earlier[active])
            earlier[active] = spread
            if not len(active := active[settling]):
                break
        return trusted

    def trusted(self, Z: Host, observed: Host) -> Host:
        search = self._worst_first if isinstance(self.model, Covariance) else self._all_at_once
        return search(Z, observed)


def row_distances(model: Covariance | FactorRows, Z: Host, observed: Host) -> Host:
    """The Mahalanobis distance per cell. Rows with fewer cells vary more, and are drawn to 1."""
    counts = np.count_nonzero(observed, axis=1)
    distances = np.sqrt(model.squared_distances(Z, observed) / np.maximum(counts, 1))
    return np.where(counts > 0, 1 + (distances - 1) * np.sqrt(counts / Z.shape[1]), 0.0)


@dataclass(frozen=True)
class Cleaner:
    """`cell_model` and `row_model` describe rows in the `margins`' standard units.

    With no `replacement`, as in a file of format 1, every flagged cell is wrong.
    """

    margins: Margins
    cell_model: Model
    limits: Host
    row_model: Model
    row_limit: float
    replacement: Replacement | None

    def judge(self, X: Host) -> Verdict:
        """Each row alone, in X's dtype. NaN is a gap."""
        margins = self.margins
        cells = CellJudge(self.cell_model, self.limits, margins.floors)
        rows = self.row_model if isinstance(self.row_model, Covariance) else cells.model
        verdict = Verdict(
            np.empty(X.shape, X.dtype),
            np.empty(X.shape, X.dtype),
            np.empty(len(X), X.dtype),
            np.empty(X.shape, bool),
        )

        def work(block: slice) -> None:
            Z, observed = standardise(X[block], margins)
            expected, scores, residuals = cells.scores(Z, observed, cells.trusted(Z, observed))
            rule = self.replacement
            verdict.wrong[block] = rule.chosen(residuals) if rule else residuals.flags
            expected *= margins.deviation
            verdict.expected[block] = np.add(expected, margins.median, out=expected)
            verdict.cell_scores[block] = scores
            verdict.row_scores[block] = FLAG * row_distances(rows, Z, observed) / self.row_limit

        parallel_map(work, spans(len(X), max(16, 2**18 // X.shape[1])))
        return verdict
