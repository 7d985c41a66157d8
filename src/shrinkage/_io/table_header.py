"""Find the row that names the columns, below any title and above any row of units."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from shrinkage._cells.dates import split_moment
from shrinkage._cells.numbers import split_amount
from shrinkage._cells.text import cell_text, is_placeholder, tidy
from shrinkage._errors import InputError

HEAD_ROWS = 60
_ROWS_COMPARED = 10
_COLUMNS_COMPARED = 100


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
        return [cell_kind(cell) for cell in self.cells[:_COLUMNS_COMPARED]]

    @property
    def only_words(self) -> bool:
        return set(self.kinds) - {"gap"} == {"word"}


@dataclass(frozen=True)
class Header:
    labels: list[str]  # as written, so they may be blank or repeated
    row: int
    data_start: int  # the position of the first record of data
    notes: list[str]
    title: Sequence[Record] = ()
    units: Sequence[Record] = ()


def is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def cell_kind(cell: object) -> str:
    """One of "gap", "number", "date" and "word"."""
    text = tidy(cell_text(cell))
    if is_placeholder(text):
        return "gap"
    if (amount := split_amount(text)) and not (amount.unit or "").isalpha():
        return "number"
    return "date" if split_moment(text) else "word"


def find_header(head: Sequence[Record]) -> Header:
    """Locate the header among a table's first records."""
    position = _header_position(head)
    header, below, notes = _split_at(head, position)
    if _is_data(header, below[:_ROWS_COMPARED]):
        raise InputError(
            f"Row {header.row} holds values, not column names. Add a header row above it, or "
            "--transpose if the names run down the first column."
        )
    if has_units := _is_units(below[0], below[1:_ROWS_COMPARED]):
        notes.append(f"Row {below[0].row} is not data: it looks like units.")
    labels = [""] * _lacks_index_label(header, below) + header.texts
    start = position + 1 + has_units
    return Header(labels, header.row, start, notes, head[:position], below[:has_units])


def find_first_row(records: Sequence[Record]) -> Header:
    """Below any title, in a table whose first row need not be a header."""
    head = records[:HEAD_ROWS]
    position = _first_full([record.filled for record in head])
    first, below, notes = _split_at(head, position)
    short = all(len(record.cells) == len(first.cells) + 1 for record in below)
    lacks_corner = short and not all(is_blank(record.cells[-1]) for record in below)
    labels = [""] * lacks_corner + first.texts
    return Header(labels, first.row, position + 1, notes, head[:position])


def _split_at(head: Sequence[Record], position: int) -> tuple[Record, Sequence[Record], list[str]]:
    header, below = head[position], head[position + 1 :]
    if not below:
        raise InputError(f"There are no rows below the header in row {header.row}. Add the data.")
    notes = [f"The header is in row {header.row}; the text above it is not data."] * (position > 0)
    return header, below, notes


def _first_full(filled: list[int]) -> int:
    if not filled:
        raise InputError("The file is empty. Export the table again.")
    return next(i for i, n in enumerate(filled) if 2 * n > max(filled))


def name_columns(labels: dict[int, str]) -> tuple[list[str], dict[str, str]]:
    """Unique names for the labels at these positions, and a note on each that was repeated."""
    names: dict[str, None] = {}
    taken, notes = set(labels.values()), {}
    for position, label in labels.items():
        name = base = label or f"column {position + 1}"
        if name in names or (not label and name in taken):
            name = next(new for n in count(2) if (new := f"{base} ({n})") not in taken)
            taken.add(name)
            notes[name] = f"Column {position + 1} repeats the name {base!r}, so it is {name!r}."
        names[name] = None
    return list(names), notes


def _header_position(head: Sequence[Record]) -> int:
    filled = [record.filled for record in head]
    first = _first_full(filled)
    if first and max(filled) == 2 and head[first - 1].texts[0] == "" != head[first].texts[0]:
        return first - 1  # one column beside an index that has no name
    for i in range(first + 1, min(len(head) - 1, first + _ROWS_COMPARED)):
        fuller = filled[i] > max(filled[:i])
        after_details = filled[i] == max(filled) == 2 and head[i].row > head[i - 1].row + 1
        after_groups = i == first + 1 and _repeats(head[first]) and not _repeats(head[i])
        if (fuller or after_details or after_groups) and _heads_values(head[i], head[i + 1]):
            return i
    if max(filled) == 1 and len(head) > 2 and head[1].row > head[0].row + 1:
        return int(_heads_values(head[1], head[2]))
    return first


def _heads_values(record: Record, following: Record) -> bool:
    """Whether the record is words, one of which stands over a number or a date."""
    pairs = zip(record.kinds, following.kinds, strict=False)
    return record.only_words and any(a == "word" and b in ("number", "date") for a, b in pairs)


def _repeats(record: Record) -> bool:
    return len(set(record.texts) - {""}) < record.filled


def _value_columns(records: Sequence[Record]) -> dict[int, str]:
    """The columns in which most filled cells are numbers, or dates, with that kind."""
    columns = zip(*(record.kinds for record in records), strict=False)
    votes = (Counter(kind for kind in column if kind != "gap") for column in columns)
    kinds = {j: vote.most_common(1)[0][0] for j, vote in enumerate(votes) if vote}
    return {j: kind for j, kind in kinds.items() if kind != "word"}


def wordy_columns(records: Sequence[Record]) -> set[int]:
    """The columns in which the first records have words or dates, and no number."""
    columns = zip(*(record.kinds for record in records), strict=False)
    return {j for j, kinds in enumerate(columns) if "number" not in kinds and set(kinds) != {"gap"}}


def _is_data(header: Record, below: Sequence[Record]) -> bool:
    if header.only_words:
        return False
    kinds = dict(enumerate(header.kinds))
    columns = {j: kind for j, kind in _value_columns(below).items() if kinds.get(j, "gap") != "gap"}
    if not columns or any(kinds[j] != kind for j, kind in columns.items()):
        return False
    if "date" in columns.values():
        return True
    values = np.array([[number_in(r.cells[j]) for j in columns] for r in (header, *below)])
    return not _is_axis(values[0], values[1:])


def number_in(cell: object) -> float:
    amount = split_amount(tidy(cell_text(cell)))
    return amount.value(amount.marks[0]) if amount else np.nan


def _is_axis(labels: np.ndarray, values: np.ndarray) -> bool:
    """Whether numbers are names, like wavelengths or years: in order, and unlike the values."""
    steps = np.diff(labels)
    if not ((steps > 0).all() or (steps < 0).all()):
        return False
    counts_up = len(steps) > 0 and (steps == 1).all() and (len(steps) > 1 or labels[0] == 0)
    if counts_up and not (np.diff(values[0]) == 1).all():
        return True
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    margin = 2 * np.maximum(high - low, np.minimum(np.abs(low), np.abs(high)))
    return bool(((labels > high + margin) | (labels < low - margin)).mean() > 0.5)


def _is_units(record: Record, below: Sequence[Record]) -> bool:
    if below and record.filled > 1 and not "".join(record.texts).strip("-–—"):
        return True  # a dash for "no unit", or a rule drawn under the header
    if not record.only_words:
        return False
    numeric = [j for j, kind in _value_columns(below).items() if kind == "number"]
    words = {j for j, kind in enumerate(record.kinds) if kind == "word"}
    over_numbers = len(words.intersection(numeric))
    return over_numbers > 1 or (over_numbers == len(words) and len(record.cells) > 1)


def _lacks_index_label(header: Record, below: Sequence[Record]) -> bool:
    """R's write.table puts no cell above the row names."""
    if any(len(r.cells) != len(header.cells) + 1 for r in below):
        return False
    names = [cell_text(r.cells[0]) for r in below]
    numbered = names == [str(n + 1) for n in range(len(names))]
    named = len(set(names)) == len(names) > 2 and all(cell_kind(name) == "word" for name in names)
    return (numbered or named) and not all(is_blank(r.cells[-1]) for r in below)
