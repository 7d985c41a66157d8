"""CSV in which users' text stays text when a spreadsheet opens it."""

import re
from typing import Any, BinaryIO

import pandas as pd

from shrinkage._io.tables import Table

_FORMULA_START = re.compile(r"\s*[=+\-@]")
# A signed number, however it is punctuated, and a bare sign are not formulas.
_HARMLESS = re.compile(r"\s*(?:[+\-]+|[+\-][$€£]?[\d.,' ]+(?:[eE][+\-]?\d+)?\s?[%$€£]?)\s*")


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell


def write_csv(frame: pd.DataFrame, stream: BinaryIO, copy_of: Table | None = None) -> None:
    """The cells of a copy of the user's own table are written as they are, under its header."""
    if copy_of is None:
        frame = frame.apply(
            lambda cells: cells if cells.dtype.kind in "biufM" else cells.map(as_text)
        )
        header, separator = [as_text(name) for name in frame.columns], ","
    else:
        # Between commas, 1,234 would later be taken for a thousand.
        decimal_comma = any(spelling.decimal == "," for spelling in copy_of.spellings.values())
        header, separator = copy_of.labels, ";" if decimal_comma else ","
    frame.to_csv(stream, sep=separator, header=header, index=False, lineterminator="\n")
