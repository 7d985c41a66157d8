"""A column as its distinct cells, so that each is parsed once however often it occurs."""

import datetime
import decimal
import numbers
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shrinkage._cells.text import cell_text, tidy

_ROWS_QUOTED = 3


@dataclass(frozen=True)
class Distinct:
    texts: list[str]  # tidy; the last is "" and stands for None and NaN
    numbers: np.ndarray  # the value of a cell that was a number already, else NaN
    counts: np.ndarray
    codes: np.ndarray  # for each row, the position of its cell
    rows: np.ndarray | pd.Index  # for each row, what messages call it

    @classmethod
    def of(cls, cells: pd.Series | np.ndarray, rows: np.ndarray | pd.Index) -> "Distinct":
        mixed = cells.dtype == object and pd.api.types.infer_dtype(cells) != "string"
        if mixed:
            cells = np.array([_number_or_text(cell) for cell in cells], dtype=object)
        codes, uniques = pd.factorize(cells)
        distinct = [*uniques.tolist(), ""]
        codes[codes < 0] = len(distinct) - 1
        texts = [tidy(cell_text(cell)) for cell in distinct]
        typed = [cell if type(cell) in (int, float) else np.nan for cell in distinct]
        counts = np.bincount(codes, minlength=len(distinct))
        return cls(texts, np.array(typed, dtype=np.float64), counts, codes, rows)

    def quote(self, chosen: np.ndarray) -> str:
        """The first rows that hold one of the chosen cells: "row 7 ('x') and 2 more"."""
        found = np.flatnonzero(chosen[self.codes])
        shown = ", ".join(
            f"row {self.rows[i]} ({self.texts[self.codes[i]][:40]!r})" for i in found[:_ROWS_QUOTED]
        )
        hidden = len(found) - _ROWS_QUOTED
        return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def _number_or_text(cell: object) -> object:
    if type(cell) in (str, float, int):
        return cell
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    if isinstance(cell, bool):
        return str(cell)
    if isinstance(cell, numbers.Integral):
        return int(cell)
    if isinstance(cell, numbers.Real | decimal.Decimal):
        return float(cell)
    return cell_text(cell)
