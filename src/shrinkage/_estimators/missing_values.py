"""Missing-value codes and wild cells in a table's columns: blanked, and named for the user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cells.columns import Column
from shrinkage._cells.remarks import abridged
from shrinkage._core.base.arrays import Host
from shrinkage._core.data.missing_codes import MissingCodes, find_missing_codes

CODE = "is a code for a missing value, and was treated as one"
WILD = "is far beyond the other values, and was treated as missing"
_MOST_VALUES = 4


def cell_notes(X: Host, cells: Host, names: Sequence[Any], rows: Any, verdict: str) -> list[str]:
    """A sentence for each column that has any of the marked `cells`. `rows` are their labels."""
    notes = []
    for j in np.flatnonzero(cells.any(axis=0)).tolist():
        marked = np.flatnonzero(cells[:, j])
        firsts = marked[np.sort(np.unique(X[marked, j], return_index=True)[1])][:_MOST_VALUES]
        shown = ", ".join(f"{X[i, j]:.10g} (row {rows[i]})" for i in firsts)
        rest, each = len(marked) - len(firsts), "each" if len(marked) > 1 else "it"
        more = f" and {rest:,} more" * bool(rest)
        notes.append(f"Column {names[j]!r}: {shown}{more}: {each} {verdict}.")
    return abridged(notes)


def missing_notes(missing: MissingCodes, X: Host, names: Sequence[Any], rows: Any) -> list[str]:
    kinds = (missing.coded(X), CODE), (missing.wild(X), WILD)
    return [note for cells, said in kinds for note in cell_notes(X, cells, names, rows, said)]


@dataclass(frozen=True)
class MissingValues:
    """The values that are no readings, in the numeric columns of these `names`."""

    names: tuple[str, ...] = ()
    codes: MissingCodes = field(default_factory=MissingCodes)

    @classmethod
    def of(cls, columns: Mapping[str, pd.Series], stands_for: float = 1.0) -> "MissingValues":
        """In a sample, each row `stands_for` several."""
        if not columns:
            return cls()
        return cls(tuple(columns), find_missing_codes(_matrix(columns), stands_for))

    def only(self, names: Any) -> "MissingValues":
        kept = np.array([j for j, name in enumerate(self.names) if name in names], int)
        return MissingValues(tuple(self.names[j] for j in kept), self.codes.take(kept))

    def blanked(self, columns: Any) -> tuple[dict[str, pd.Series], list[str]]:
        """From a frame or a mapping: the columns with such values, NaN there, and notes."""
        if not self.names:
            return {}, []
        X = _matrix({name: columns[name] for name in self.names})
        if not (cells := self.codes.mask(X)).any():
            return {}, []
        marked = {self.names[j]: cells[:, j] for j in np.flatnonzero(cells.any(axis=0))}
        notes = missing_notes(self.codes, X, self.names, columns[self.names[0]].index)
        return {name: _blank(columns[name], own) for name, own in marked.items()}, notes

    def blanked_columns(self, columns: Mapping[str, Column], notes: list[str]) -> dict[str, Column]:
        changed, said = self.blanked({name: columns[name].values for name in self.names})
        notes += said
        return {**columns} | {
            name: replace(columns[name], values=own.astype(float)) for name, own in changed.items()
        }


def _matrix(columns: Mapping[str, pd.Series]) -> Host:
    return np.array([own.to_numpy(np.float64, na_value=np.nan) for own in columns.values()]).T


def _blank(values: pd.Series, cells: Host) -> pd.Series:
    """Whole numbers stay whole, since they may be classes."""
    return (values.astype("Int64") if values.dtype.kind in "iu" else values).mask(cells)
