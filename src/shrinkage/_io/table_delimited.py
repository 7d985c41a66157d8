"""CSV and its relatives: from bytes to a body."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import psutil

from shrinkage._cells.numbers import shown_decimal_mark
from shrinkage._errors import InputError
from shrinkage._io.limits import check_width
from shrinkage._io.table_body import Body, Grid, body_below, total_label_position, whole_body
from shrinkage._io.table_bytes import Content
from shrinkage._io.table_encoding import as_lines, with_line_feeds
from shrinkage._io.table_header import (
    HEAD_ROWS,
    Record,
    cell_kind,
    find_header,
    wordy_columns,
)
from shrinkage._io.table_regular import Dialect, read_regular

# In a tie the earlier one wins: commas also occur inside numbers and sentences.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_LINE_END = re.compile(rb"\r\n?|\n")
_LINE = re.compile(r"[^\n]*\n")
_CELLS_SAMPLED = 5_000
_BYTES_PER_CELL = 100
_HEAD_BYTES, _TAIL_BYTES = 2**20, 2**12
_WIDE = 1000


@dataclass(frozen=True)
class _Text:
    content: str
    separator: str
    padded: bool = False  # a space follows each separator
    first_row: int = 1

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        lines = (match[0] for match in _LINE.finditer(self.content))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.padded)
        row = self.first_row
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if strict and cells[-1].endswith("\n") and self._is_open(cells[-1]):
                        raise csv.Error
                    yield Record(row, cells)
                row = reader.line_num + self.first_row
        except csv.Error:
            if strict:
                raise InputError(
                    f"Row {row} opens a quote that is never closed. "
                    "Close or remove the quote; if this is the last row, the file may be cut short."
                ) from None

    def _is_open(self, cell: str) -> bool:
        return self.content.endswith(cell.replace('"', '""'))


@dataclass(frozen=True)
class Layout:
    """What the start of a file shows of all its lines. The data begin on line `first_row`.

    Unless it is `tall`, it is best read record by record.
    """

    dialect: Dialect
    first_row: int
    tall: bool

    @classmethod
    def of(cls, raw: Content, decimal: str | None) -> "Layout":
        content = as_lines(raw[: _after_lines(raw, 2 * HEAD_ROWS, _HEAD_BYTES)])
        text = _with_separator(content)
        head = list(islice(text.records(), HEAD_ROWS))
        header = find_header(head)
        check_width(width := len(header.labels))
        data = head[header.data_start :]
        dialect = Dialect(
            text.separator,
            text.padded,
            header,
            next(islice(_LINE.finditer(content), header.row - 1, None))[0],
            decimal or _decimal_mark(data),
            wordy_columns(data),
        )
        # pandas has a cost for each column, which only many rows repay.
        tall = len(head) == HEAD_ROWS and (width < _WIDE or len(raw) > _WIDE * width * 4)
        return cls(dialect, data[0].row if data else content.count("\n") + 1, tall)

    def read(
        self, raw: Content, row: int, keeps_text: Callable[[str], bool], last: bool = True
    ) -> Body | None:
        """Whole records from line `row` on. None if there is no data among them."""
        dialect, body = self.dialect, None
        start, row = _after_lines(raw, self.first_row - row), max(row, self.first_row)
        tail = raw[max(start, len(raw) - _TAIL_BYTES) :]
        stop = len(raw) - len(tail) + len(tail.rstrip(b"\r\n\x1a"))

        def text_from(offset: int) -> _Text:
            return _Text(
                as_lines(raw[offset:stop], start=False), dialect.separator, dialect.padded, row
            )

        def by_record() -> Body | None:
            return body_below(dialect.header, _all_records(text_from(start)), last)

        ending = text_from(max(start, raw.rfind(b"\n", 0, stop))).records(strict=False)
        if self.tall and not (last and any(total_label_position(r) is not None for r in ending)):
            body = read_regular(raw, slice(start, stop), dialect, row, keeps_text)
        if body is None:
            body = by_record()
        else:
            body = replace(body, originals=lambda: read.columns if (read := by_record()) else {})
        return body and replace(body, separator=dialect.separator, decimal=dialect.decimal)


def read_delimited(data: Content, decimal: str | None, keeps_text: Callable[[str], bool]) -> Body:
    """Read delimited text. `keeps_text` tells by its label if a column must not be parsed yet."""
    layout = Layout.of(raw := with_line_feeds(data), decimal)
    return whole_body(layout.dialect.header, layout.read(raw, 1, keeps_text))


def delimited_grid(data: Content, decimal: str | None) -> Grid:
    text = _with_separator(as_lines(data[:]))
    records = _all_records(text)
    return Grid(records, text.separator, decimal or _decimal_mark(records[1:] or records))


def _after_lines(raw: Content, count: int, offset: int = 0) -> int:
    for _ in range(count):
        if (end := _LINE_END.search(raw, offset)) is None:
            return len(raw)
        offset = end.end()
    return offset


def _decimal_mark(records: list[Record]) -> str | None:
    cells = (cell for record in records for cell in record.texts)
    return shown_decimal_mark(islice(cells, _CELLS_SAMPLED))


def _all_records(text: _Text) -> list[Record]:
    needed = _BYTES_PER_CELL * (text.content.count(text.separator) + 2 * text.content.count("\n"))
    if needed > psutil.virtual_memory().available:
        raise InputError(
            f"Reading it needs about {needed / 2**30:.1f} GiB of memory, which is not free. "
            "Split the table, or save it as Parquet."
        )
    return list(text.records())


def _with_separator(content: str) -> _Text:
    if stated := _SEPARATOR_LINE.match(content):
        return _Text(content[stated.end() :], stated[1])
    # A one-column file is read with a separator that text never holds.
    whole_lines = _Text(content, "\x1f")
    lines = [match[0].strip() for match in islice(_LINE.finditer(content), HEAD_ROWS)]
    parted = [line for line in lines if re.search(f"[{_SEPARATORS}]", line)]
    if parted and all(cell_kind(line) != "word" for line in parted):
        return whole_lines  # the commas are inside numbers or dates
    present = [_Text(content, mark) for mark in _SEPARATORS if any(mark in line for line in lines)]
    best = max(present, key=_regularity, default=None)
    if best is None or not _regularity(best):
        spaced = _Text(content, " ", padded=True)
        return spaced if _holds_spaced_numbers(spaced) else whole_lines
    joined = "\n".join(lines)
    padded = 2 * joined.count(best.separator + " ") > joined.count(best.separator)
    return replace(best, padded=padded)


def _holds_spaced_numbers(text: _Text) -> bool:
    """Whether spaces part the cells, as instruments write them, rather than words."""
    head = list(islice(text.records(strict=False), HEAD_ROWS))
    lines = (" ".join(record.texts) for record in head[1:] if record.kinds.count("number") > 1)
    regular = len({len(record.cells) for record in head[1:]}) == 1 and len(head[0].cells) > 1
    # Taken whole, "31 Jan 2024" and "1 234" are single values.
    return regular and any(cell_kind(line) == "word" for line in lines)


def _regularity(text: _Text) -> int:
    """How many of the first rows share the commonest width, if it is more than one cell."""
    widths = [len(record.cells) for record in islice(text.records(strict=False), HEAD_ROWS)]
    split = Counter(width for width in widths if width > 1)
    if split.total() < len(widths) / 3:
        return 0
    return max(split.values(), default=0)
