"""Find where a table's body starts, and the row that names its columns.

The last rows at hand show what a row of data looks like. The body starts where such rows do, and
its names are the fullest row of words among those just above it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from shrinkage._cells.dates import is_date
from shrinkage._cells.numbers import split_amount
from shrinkage._cells.text import cell_text, is_placeholder, tidy
from shrinkage._errors import InputError

HEAD_ROWS = 5000
COMMENT_MARKS = "#%!@"
_ROWS_COMPARED, _COLUMNS_COMPARED = 10, 100
# After this many rows of data in a row, nothing can be a header.
_SETTLED = 5
# A last column that rows need not have.
OPTIONAL = re.compile(r"(?i)(comment|remark|note)s?")
_ATTRIBUTE = re.compile(r"""(?i)@attribute\s+(?:'(.*?)'|"(.*?)"|([^\s{]+))""")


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
    return "date" if is_date(text) else "word"


class Shape(NamedTuple):
    """The rows of data have `width` cells, fill `used` of them, and have `values` in some.

    `marks` start a comment. `weight` grows with the rows of that shape, and with their values.
    """

    width: int
    used: int
    values: dict[int, str]
    marks: tuple[str, ...]
    weight: int

    @classmethod
    def of(cls, head: Sequence[Record]) -> "Shape":
        if not head:
            raise InputError("The file is empty. Export the table again.")
        last = head[-3 * _ROWS_COMPARED :]
        starts = [cell_text(r.cells[0])[:1] for r in last if r.filled > 1][-_SETTLED:]
        marks = tuple(m for m in COMMENT_MARKS if 2 * starts.count(m) <= len(starts))
        rows = [r for r in last if not _is_comment(r, marks)] or last
        weights = Counter[int]()
        for record in rows:
            values = sum(kind in ("number", "date") for kind in record.kinds)
            weights[len(record.cells)] += values**2 + (len(record.cells) > 1)
        width = max(reversed(weights), key=weights.__getitem__)
        rows = [r for r in rows if len(r.cells) == width]
        used = max(r.filled for r in rows)
        rows = [r for r in rows if 2 * r.filled > used][-_ROWS_COMPARED:]
        return cls(width, used, _value_columns(rows), marks, weights[width])

    def words(self, record: Record) -> dict[int, str]:
        """Those that stand where values belong."""
        kinds = enumerate(record.kinds)
        return {j: cell_text(record.cells[j]) for j, k in kinds if k == "word" and j in self.values}

    def holds(self, record: Record) -> bool:
        """Whether it could be a row of data, perhaps with stray words."""
        if _is_comment(record, self.marks) or len(record.cells) < self.width:
            return False
        if not self.values:
            return 2 * record.filled > self.used
        values = sum(self.values.get(j) == kind for j, kind in enumerate(record.kinds))
        return values >= max(len(self.words(record)), 1)

    def naming(self, record: Record) -> tuple[bool, int]:
        """How well it would name the columns: whether it lines up, and its distinct names."""
        texts = record.texts
        extra = [text for text in texts[self.width :] if text and not OPTIONAL.fullmatch(text)]
        names = {text for text in texts if re.search(r"[^\W\d]", text) and text[-1] not in ":="}
        return len(texts) >= self.used and not extra, len(names) + (texts[0] == "")


def _is_comment(record: Record, marks: tuple[str, ...]) -> bool:
    return cell_text(record.cells[0]).startswith(marks) and cell_kind(record.cells[0]) == "word"


def find_header(head: Sequence[Record], spaced: bool = False) -> Header:
    """Among a table's first records. Where cells are `spaced`, any sentence looks like a row."""
    shape = Shape.of(head)
    floor, start = _body_start(head, shape)
    if names := [
        "".join(m.groups(""))
        for r in head[:start]
        if (m := _ATTRIBUTE.match(",".join(map(cell_text, r.cells))))
    ]:
        return Header(names, head[start].row - 1, start, [], head[:start])
    if (position := _names_position(head, shape, floor, start, spaced)) is None:
        while start > floor and len((above := head[start - 1]).cells) == shape.width:
            if (
                _is_comment(above, shape.marks)
                or above.row + 1 < head[start].row
                or 0 in shape.words(above)
            ):
                break
            start -= 1  # A row with no readings.
        notes = [
            f"The table, from row {head[start].row}, has no header, so its columns are numbered."
        ]
        return Header([""] * shape.width, head[start].row - 1, start, notes, head[:start])
    header, below, notes = _split_at(head, position)
    units = 0
    while units < min(3, len(below) - 1) and _is_units(below[units], shape):
        notes.append(f"Row {below[units].row} is not data: it looks like units.")
        units += 1
    beside, bare = (*head[:position][-1:], *below[:units]), _as_names(header, shape)
    in_comments = any(_is_comment(record, shape.marks) for record in beside)
    if len(bare.cells) == shape.width and (in_comments or len(header.cells) != shape.width):
        header = bare
    labels = [""] * _lacks_index_label(header, below[units:][:_ROWS_COMPARED]) + header.texts
    return Header(labels, header.row, position + 1 + units, notes, head[:position], below[:units])


def _body_start(head: Sequence[Record], shape: Shape) -> tuple[int, int]:
    """Where its header may be sought from, and its first row. Settings can look like data too."""
    floor, start, last, sound = 0, None, 0, 0
    for i, record in enumerate(head):
        words = shape.words(record)
        if shape.holds(record):
            start, last = i if start is None else start, i
            sound += not words and 2 * record.filled > shape.used
            if sound >= _SETTLED:
                break
        elif start is not None and words and all(r.cells != record.cells for r in head[:i]):
            apart = record.row > head[i - 1].row + 1
            names = (
                len(set(words.values())) == len(shape.values) > 1 or record.filled < 2 <= shape.used
            )
            follows = any(map(shape.holds, head[i + 1 : i + 5]))
            if follows and (apart or (names and not sound)):
                floor, start, sound = last + 1, None, 0
    return floor, len(head) - 1 if start is None else start


def _names_position(
    head: Sequence[Record], shape: Shape, floor: int, start: int, spaced: bool
) -> int | None:
    def could_name(i: int) -> bool:
        """A word that recurs down its column stands for no reading."""
        record, words = head[i], shape.words(head[i]).items()
        others = (
            r for r in head[max(i - 3, floor) : i + _ROWS_COMPARED] if r.cells != record.cells
        )
        recurs = any(len(words & shape.words(other).items()) == len(words) for other in others)
        several = record.filled > 1 or 2 * shape.naming(record)[1] > shape.used
        over_index = list(shape.values) == [0] and is_blank(record.cells[0])
        named = (bool(words) and not recurs) or over_index
        return several and named and not _is_comment(record, shape.marks)

    block = list[int]()
    for i in reversed(range(floor, start)):
        if block and not (head[i].row + 1 == head[i + 1].row and could_name(i)):
            break
        block += [i] * could_name(i)
    fits = {i: shape.naming(head[i]) for i in reversed(block)}
    best = [i for i in fits if fits[i] == max(fits.values()) and 2 * fits[i][1] > shape.used - 1]
    if len(best) > 3 and len(shape.values) > 1:  # A list of settings runs down to the header.
        best = sorted(best[-2:], key=lambda i: -len("".join(head[i].texts)))
    if best and fits[best[0]][0]:
        return best[0]
    above = (i for i in reversed(range(max(start - 2, 0), start)))
    texts = (
        i
        for i in above
        if _is_comment(head[i], shape.marks) or (i == start - 1 and len(head[i].cells) == 1)
    )
    commented = [i for i in texts if len(_as_names(head[i], shape).cells) == shape.width]
    joined = (
        commented and not shape.values and (start == 1 or head[start - 1].texts[0][1:2].strip())
    )
    if not joined and not _is_data(head[start], head[start + 1 :], shape):
        return start
    if best and not (spaced and abs(len(head[best[0]].cells) - shape.width) > 1):
        return best[0]
    return max(commented, key=lambda i: len(set(head[i].texts) - {*shape.marks}), default=None)


def _as_names(record: Record, shape: Shape) -> Record:
    """Without a comment sign. Spaces may part the names of columns that something else parts."""
    cells = [cell_text(record.cells[0]).lstrip("".join(shape.marks)), *record.cells[1:]]
    if len(cells) == 1 < shape.width and "," not in str(cells[0]):
        return Record(
            record.row,
            re.findall(r"\w[^\s(\[]*(?: ?[(\[].*?[)\]])?", str(cells[0]))
            * str(cells[0]).strip()[:1].isalpha(),
        )
    return Record(record.row, cells[is_blank(cells[0]) and len(cells) > shape.width :])


def find_first_row(records: Sequence[Record]) -> Header:
    """Below any title, in a table whose first row need not be a header."""
    shape = Shape.of(head := records[:HEAD_ROWS])._replace(values={})
    full = (2 * r.filled > shape.used and not _is_comment(r, shape.marks) for r in head)
    position = next((i for i, is_full in enumerate(full) if is_full), 0)
    if (
        position
        and head[position - 1].filled == shape.used
        and "number" in head[position].kinds[1:]
    ):
        position -= 1  # The samples' names are in a comment.
    first, below, notes = _split_at(head, position)
    short = all(len(record.cells) == len(first.cells) + 1 for record in below[:_ROWS_COMPARED])
    lacks_corner = short and not all(is_blank(record.cells[-1]) for record in below)
    labels = [""] * lacks_corner + first.texts
    return Header(labels, first.row, position + 1, notes, head[:position])


def _split_at(head: Sequence[Record], position: int) -> tuple[Record, Sequence[Record], list[str]]:
    header, below = head[position], head[position + 1 :]
    if not below:
        raise InputError(f"There are no rows below the header in row {header.row}. Add the data.")
    notes = [f"The header is in row {header.row}; the text above it is not data."] * (position > 0)
    return header, below, notes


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


def _value_columns(records: Sequence[Record]) -> dict[int, str]:
    """The columns in which most filled cells are numbers, or dates, with that kind."""
    columns = zip(*(record.kinds for record in records), strict=False)
    votes = (Counter(kind for kind in column if kind != "gap") for column in columns)
    kinds = {
        j: max(vote, key=lambda k: (vote[k], k != "word")) for j, vote in enumerate(votes) if vote
    }
    return {j: kind for j, kind in kinds.items() if kind != "word"}


def wordy_columns(records: Sequence[Record]) -> set[int]:
    """The columns in which the first records have words or dates, and no number."""
    columns = zip(*(record.kinds for record in records), strict=False)
    return {j for j, kinds in enumerate(columns) if "number" not in kinds and set(kinds) != {"gap"}}


def _is_data(header: Record, below: Sequence[Record], shape: Shape) -> bool:
    below = [
        r
        for r in below[: 6 * _ROWS_COMPARED]
        if len(r.cells) == len(header.cells) and r.cells != header.cells
    ]
    recurs = [
        any(r.cells[j] == cell for r in below)
        for j, cell in enumerate(header.cells[:_COLUMNS_COMPARED])
    ]
    if not shape.values:
        return shape.used > 1 and 2 * sum(recurs) > len(recurs)
    kinds = dict(enumerate(header.kinds))
    columns = {
        j: k
        for j, k in shape.values.items()
        if kinds.get(j, "gap") not in ("gap", "word" * any(recurs[j : j + 1]))
    }
    if not columns or any(kinds[j] != kind for j, kind in columns.items()):
        return False
    if not below:
        return True
    if "date" in columns.values():
        return True
    values = np.array(
        [[number_in(r.cells[j]) for j in columns] for r in (header, *below[:_ROWS_COMPARED])]
    )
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


def _is_units(record: Record, shape: Shape) -> bool:
    if record.filled > 1 and not "".join(record.texts).strip("-–—="):
        return True  # a dash for "no unit", or a rule drawn under the header
    if not record.only_words or shape.width == 1:
        return False
    words = shape.words(record).values()
    # A row of data may lack all its readings, but then has one word for that, beside a label.
    return len(words) == record.kinds.count("word") or len(set(words)) > 1 or len(record.cells) == 1


def _lacks_index_label(header: Record, below: Sequence[Record]) -> bool:
    """R's write.table puts no cell above the row names."""
    if any(len(r.cells) != len(header.cells) + 1 for r in below):
        return False
    names = [cell_text(r.cells[0]) for r in below]
    numbered = names == [str(n + 1) for n in range(len(names))]
    named = len(set(names)) == len(names) > 2 and all(cell_kind(name) == "word" for name in names)
    return (numbered or named) and not all(is_blank(r.cells[-1]) for r in below)
