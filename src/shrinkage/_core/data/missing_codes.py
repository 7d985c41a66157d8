"""Cells that hold no reading: missing-value codes such as −9999, and wild values."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.code_values import find_codes, is_standard, usual_range
from shrinkage._core.data.wild_cells import valid_range, without_genuine


def _none() -> Host:
    return np.empty((0, 2))


@dataclass(frozen=True, eq=False)
class MissingCodes:
    """Which values are no readings. Each array has a row for each column, or none to flag nothing.

    `codes` are padded with NaN. Outside the `usual_range`, any standard code counts as well.
    Outside the `valid_range`, every value but zero is wild.
    """

    codes: Host = field(default_factory=_none)
    usual_range: Host = field(default_factory=_none)
    valid_range: Host = field(default_factory=_none)

    def coded(self, X: Host) -> Host:
        if not len(self.codes):
            return np.zeros(X.shape, bool)
        low, high = self.usual_range.T
        found = (low > X) | (high < X)
        if found.any():
            sizes = np.abs(self.usual_range).max(axis=1)
            found[found] = is_standard(X[found], sizes[np.nonzero(found)[1]])
        for codes in self.codes.T:
            found |= codes == X
        return found

    def wild(self, X: Host) -> Host:
        return self.mask(X) & ~self.coded(X)

    def mask(self, X: Host) -> Host:
        found = self.coded(X)
        if np.isfinite(self.valid_range).any():
            low, high = self.valid_range.T
            found |= ((low > X) | (high < X)) & (X != 0)
        return found

    def blanked(self, X: Host) -> Host:
        """With NaN in those cells. It is X itself if there are none."""
        return np.where(found, np.nan, X) if (found := self.mask(X)).any() else X

    @property
    def codes_only(self) -> "MissingCodes":
        return replace(self, valid_range=np.full_like(self.valid_range, np.inf) * [-1, 1])

    def take(self, columns: Any) -> "MissingCodes":
        if not len(self.codes):
            return self
        arrays = self.codes, self.usual_range, self.valid_range
        return MissingCodes(*(array[columns] for array in arrays))


def find_missing_codes(X: Host, stands_for: float = 1.0) -> MissingCodes:
    """NaN is missing already. Each row of a sample that holds the extremes `stands_for` several."""
    if not X.size:
        return MissingCodes()
    columns = np.array(X.T, np.float64, order="C")
    columns[np.isinf(columns)] = np.nan
    ordered = np.sort(columns)

    # Codes and wild cells can hide each other, so wild ones are first sought among the rest.
    standard = is_standard(ordered)
    bounds = valid_range(_without(ordered, standard), stands_for)
    codes = find_codes(columns, _without(ordered, _outside(ordered, bounds) & ~standard))
    coded = np.zeros(ordered.shape, bool)
    for values in codes.T:
        coded |= ordered == values[:, None]
    ordered = _without(ordered, coded)
    changed = (coded != standard).any(axis=1)
    bounds[changed] = valid_range(ordered[changed], stands_for)
    bounds = without_genuine(bounds, columns, ordered)
    usual = usual_range(columns, _without(ordered, _outside(ordered, bounds)))
    return MissingCodes(codes, usual, bounds)


def _outside(ordered: Host, bounds: Host) -> Host:
    return ((ordered < bounds[:, :1]) | (ordered > bounds[:, 1:])) & (ordered != 0)


def _without(ordered: Host, cells: Host) -> Host:
    """Each column's other values, still in order, with NaN last."""
    if not (changed := cells.any(axis=1)).any():
        return ordered
    ordered = ordered.copy()
    ordered[changed] = np.sort(np.where(cells[changed], np.nan, ordered[changed]))
    return ordered
