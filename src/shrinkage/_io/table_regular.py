"""The quick way through delimited text that has one full row on every line.

pandas parses the plain numbers. Any column in which that could lose something comes back as text,
and any irregular file is declined, so the result equals that of reading record by record.
"""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._io.table_body import Body
from shrinkage._io.table_header import Header, is_blank

# From pandas 3.1 the default parser is exact, and asking for that is deprecated.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith("3.0.") else {}


def read_regular(
    data: bytes,
    separator: str,
    padded: bool,
    header: Header,
    header_line: str,
    first_row: int,
    decimal: str | None,
    keeps_text: Callable[[str], bool],
) -> Body | None:
    """The body in lines that start at `first_row`, or None if they are not regular."""
    repeat = header_line.encode()
    if b"\x00" in data or data.startswith(repeat) or b"\n" + repeat in data:
        return None
    width = len(header.labels)

    def parse(**options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(data),
            sep=separator,
            header=None,
            skipinitialspace=padded,
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )

    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = parse(na_values=["", "NA"], decimal=decimal or ".", **_EXACT_FLOATS)
    except (pd.errors.ParserError, pd.errors.EmptyDataError, OverflowError):
        return None
    if frame.shape != (data.count(b"\n"), width) or _may_be_ragged(frame, data, separator):
        return None
    columns = {j: _unwrap(cells) for j, cells in frame.items()}
    if _has_empty_row(columns, len(frame)):
        return None
    has_codes = _has_leading_zero(data, separator)
    again = [
        j
        for j, cells in columns.items()
        if keeps_text(header.labels[j])
        or not header.labels[j]
        or _may_have_lost_text(cells, decimal, has_codes)
    ]
    if again:
        texts = parse(usecols=again, dtype=object, na_filter=False)
        columns.update({j: texts[j].to_numpy() for j in again})
    labels = {
        j: label
        for j, label in enumerate(header.labels)
        if label or not all(map(is_blank, columns[j]))
    }
    rows = np.arange(first_row, first_row + len(frame))
    return Body(labels, {j: columns[j] for j in labels}, rows, [])


def _unwrap(cells: pd.Series) -> np.ndarray | pd.Series:
    return cells.to_numpy() if cells.dtype.kind in "if" else cells


def _may_be_ragged(frame: pd.DataFrame, data: bytes, separator: str) -> bool:
    """pandas pads short rows in silence, which leaves a gap in the last column."""
    if not frame.iloc[:, -1].hasnans:
        return False
    unquoted = re.sub(rb'"[^"]*"', b"", data)
    return unquoted.count(separator.encode()) != len(frame) * (frame.shape[1] - 1)


def _has_empty_row(columns: dict[int, np.ndarray | pd.Series], n_rows: int) -> bool:
    """Whether a row is empty beyond its first cell, as blank lines and footnotes are."""
    empty = np.arange(n_rows)
    for cells in list(columns.values())[1:] or [columns[0]]:
        values = np.asarray(cells.take(empty))
        blank = pd.isna(values)
        if values.dtype == object:
            blank |= np.array([is_blank(value) for value in values], dtype=bool)
        empty = empty[blank]
        if not len(empty):
            return False
    return True


def _has_leading_zero(data: bytes, separator: str) -> bool:
    """Whether any cell starts with a zero and another digit."""
    chars = np.frombuffer(b"\n" + data, dtype=np.uint8)
    before = chars[:-2][(chars[1:-1] == ord("0")) & (chars[2:] - np.uint8(ord("0")) < 10)]
    return bool(np.isin(before, list(f'\n\t" {separator}'.encode())).any())


def _may_have_lost_text(
    cells: np.ndarray | pd.Series, decimal: str | None, has_codes: bool
) -> bool:
    if isinstance(cells, pd.Series):
        return cells.dtype != "str" or cells.hasnans
    if cells.dtype.kind == "i":
        return has_codes
    if decimal is None or np.isinf(cells).any():
        return True
    return has_codes and not (cells % 1 > 0).any()
