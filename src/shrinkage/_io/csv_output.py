"""CSV in which users' text stays text when a spreadsheet opens it."""

import io
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from shrinkage._cells.text import original_text
from shrinkage._io.table_body import Turn
from shrinkage._io.table_reader import Table

_FORMULA_START = re.compile(r"\s*[=+\-@]")
# A signed number, however it is punctuated, and a bare sign are not formulas.
_HARMLESS = re.compile(r"\s*(?:[+\-]+|[+\-][$€£]?[\d.,' ]+(?:[eE][+\-]?\d+)?\s?[%$€£]?)\s*")


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell


@dataclass(frozen=True)
class Style:
    """The cells of a copy of the user's own table are written as they are, under its `header`.

    A table that was turned is turned back.
    """

    header: list[str] | None = None
    separator: str = ","
    turn: Turn | None = None

    @classmethod
    def of(cls, copy_of: Table | None) -> "Style":
        if copy_of is None:
            return cls()
        # Between commas, 1,234 would later be taken for a thousand.
        decimal_comma = any(spelling.decimal == "," for spelling in copy_of.spellings.values())
        return cls(copy_of.header, ";" if decimal_comma else ",", copy_of.turn)

    def write(self, frame: pd.DataFrame, stream: BinaryIO, header: bool = True) -> None:
        if self.turn:
            cells = np.column_stack([original_text(column) for column in self.turn.cells.T])
            cells[:, self.turn.samples] = frame.to_numpy().T
            frame, header = pd.DataFrame(cells[np.argsort(self.turn.lines)], dtype=object), False
        if self.header is None and len(frame):
            frame = frame.apply(
                lambda cells: cells if cells.dtype.kind in "biufM" else cells.map(as_text)
            )
        labels = header and (self.header or [as_text(name) for name in frame.columns])
        frame.to_csv(stream, sep=self.separator, header=labels, index=False, lineterminator="\n")

    def rows(self, frame: pd.DataFrame) -> bytes:
        self.write(frame, stream := io.BytesIO(), header=False)
        return stream.getvalue()


def write_csv(frame: pd.DataFrame, stream: BinaryIO, copy_of: Table | None = None) -> None:
    Style.of(copy_of).write(frame, stream)
