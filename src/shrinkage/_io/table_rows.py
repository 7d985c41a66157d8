"""A file's rows before they are a table, and what those that hold data look like."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shrinkage._cells.dates import is_date
from shrinkage._cells.numbers import split_amount
from shrinkage._cells.text import cell_text, is_placeholder, tidy
from shrinkage._errors import InputError

COMMENT_MARKS = "#%!@"
ROWS_COMPARED, COLUMNS_COMPARED = 10, 100


class Record(NamedTuple):
    """A row that is not empty, with its line or sheet row number."""

    row: int
    cells: Sequence[object]

    @property
    def texts(self) -> list[str]:
        return [tidy(cell_text(cell)) for cell in self.cells]

    @property
    def filled(self) -> int:
        return len(self.cells) - sum(map(is_blank, self.cells))

    @property
    def kinds(self) -> list[str]:
        return [cell_kind(cell) for cell in self.cells[:COLUMNS_COMPARED]]


def is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def cell_kind(cell: object) -> str:
    """One of "gap", "number", "date" and "word"."""
    text = tidy(cell_text(cell))
    if is_placeholder(text):
        return "gap"
    # A value below a limit of detection is no name.
    if (amount := split_amount(text.lstrip("<>≤≥ "))) and not re.match(
        r"[^\W\d]+(,|$)", amount.unit or ""
    ):
        return "number"
    return "date" if is_date(text) else "word"


def number_in(cell: object) -> float:
    amount = split_amount(tidy(cell_text(cell)))
    return amount.value(amount.marks[0]) if amount else np.nan


class Shape(NamedTuple):
    """The rows of data have `width` cells, fill `used` of them, and have `values` in some.

    `marks` start a comment. `weight` grows with the rows of that shape, and with their values.
    """

    width: int
    used: int
    values: dict[int, str]
    marks: tuple[str, ...]
    weight: int
    spacing: int

    @classmethod
    def of(cls, head: Sequence[Record]) -> "Shape":
        """From the last rows, which are past any preamble."""
        if not (last := head[-3 * ROWS_COMPARED :]):
            raise InputError("The file is empty. Export the table again.")
        starts = [cell_text(r.cells[0])[:1] for r in last if r.filled > 1][-5:]
        marks = tuple(mark for mark in COMMENT_MARKS if 2 * starts.count(mark) <= len(starts))
        rows = [r for r in last if not cell_text(r.cells[0]).startswith(marks)] or last
        weights = Counter[int]()
        for record in rows:
            count = sum(kind in ("number", "date") for kind in record.kinds)
            weights[len(record.cells)] += count**2 + (len(record.cells) > 1)
        width = max(reversed(weights), key=weights.__getitem__)
        used = max(r.filled for r in rows if len(r.cells) == width)
        full = [r.kinds for r in rows if len(r.cells) == width and 2 * r.filled > used]
        columns = enumerate(zip(*full[-ROWS_COMPARED:], strict=True))
        votes = {
            j: max(("number", "date", "word"), key=c.count) for j, c in columns if {*c} != {"gap"}
        }
        steps = (b.row - a.row for a, b in pairwise(last))
        values = {j: kind for j, kind in votes.items() if kind != "word"}
        return cls(width, used, values, marks, weights[width], min(steps, default=1))

    def are_apart(self, upper: Record, lower: Record) -> bool:
        """Whether more empty rows lie between them than between rows of data."""
        return lower.row - upper.row > self.spacing

    def is_comment(self, record: Record) -> bool:
        first = cell_text(record.cells[0])
        if not first.startswith(self.marks) or cell_kind(first) != "word":
            return False
        # A row of data may start with @ann or #12.
        sound = len(record.cells) == self.width and self.values and not self.words(record)
        return not (sound and first[0] in "#@" and "number" in record.kinds)

    def is_full(self, record: Record) -> bool:
        return 2 * record.filled > self.used and not self.is_comment(record)

    def words(self, record: Record) -> dict[int, str]:
        """Those that stand where values belong. Over numbers, a date is a name too."""
        kinds = ((j, kind) for j, kind in enumerate(record.kinds) if j in self.values)
        odd = (j for j, kind in kinds if kind not in ("gap", "number", self.values[j]))
        return {j: cell_text(record.cells[j]) for j in odd}

    def holds(self, record: Record) -> bool:
        """Whether it could be a row of data, perhaps with stray words."""
        if self.is_comment(record) or len(record.cells) < self.width:
            return False
        count = sum(self.values.get(j) == kind for j, kind in enumerate(record.kinds))
        return count >= max(len(self.words(record)), 1) if self.values else self.is_full(record)
