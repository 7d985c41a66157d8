"""CSV in which users' text stays text when a spreadsheet opens it."""

import re
from typing import Any, BinaryIO

import pandas as pd

_FORMULA_START = re.compile(r"\s*[=+\-@]")
# A signed number, however it is punctuated, and a bare sign are not formulas.
_HARMLESS = re.compile(r"\s*(?:[+\-]+|[+\-][$€£]?[\d.,' ]+(?:[eE][+\-]?\d+)?\s?[%$€£]?)\s*")


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell


def write_csv(frame: pd.DataFrame, stream: BinaryIO) -> None:
    safe = frame.apply(lambda cells: cells if cells.dtype.kind in "biufM" else cells.map(as_text))
    header = [as_text(name) for name in frame.columns]
    safe.to_csv(stream, header=header, index=False, encoding="utf-8", lineterminator="\n")
