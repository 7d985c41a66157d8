"""CSV and its relatives: from bytes to a body."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from shrinkage._cells.numbers import shown_decimal_mark
from shrinkage._cells.spelling import Hints
from shrinkage._core.base.resources import require_memory
from shrinkage._errors import InputError
from shrinkage._io.limits import check_width
from shrinkage._io.table_body import Body, Grid, body_below, total_label_position, whole_body
from shrinkage._io.table_bytes import Content
from shrinkage._io.table_encoding import as_lines, with_line_feeds
from shrinkage._io.table_header import HEAD_ROWS, find_header
from shrinkage._io.table_regular import Dialect, read_regular
from shrinkage._io.table_rows import COMMENT_MARKS, Record, Shape, cell_kind

# In a tie the earlier one wins: commas also occur inside numbers and sentences.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_LINE_END = re.compile(rb"\r\n?|\n")
_LINE = re.compile(r"[^\n]*\n")
_UNIT = re.compile(r"(?<=\w) (?=[(\[])")
_CELLS_SAMPLED = 5_000
_BYTES_PER_CELL = 100
_COMMENTS = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:[%s][^\n]*\n|\r?\n)*" % re.escape(COMMENT_MARKS).encode()
)
# The head is this many bytes and lines beyond any comments.
_HEAD_BYTES, _HEAD_LINES, _TAIL_BYTES = 2**18, 60, 2**12
_WIDE = 1000


@dataclass(frozen=True)
class _Text:
    content: str
    separator: str
    padded: bool = False  # a space follows each separator
    first_row: int = 1
    quote: str = '"'

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        lines = (match[0] for match in _LINE.finditer(self.content))
        if self.separator == " ":  # Tabs part cells too, but a name keeps its unit in brackets.
            lines = (_UNIT.sub("\xa0", line.replace("\t", " ").strip(" \n")) for line in lines)
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.padded, quotechar=self.quote
        )
        row = self.first_row
        for cells in reader:
            if any(map(str.strip, cells)):
                last = cells[-1].replace('"', '""')
                if strict and last.endswith("\n") and self.content.endswith(last):
                    raise InputError(
                        f"Row {row} opens a quote that is never closed. Close or remove the "
                        "quote; if this is the last row, the file may be cut short."
                    )
                yield Record(row, cells)
            row = reader.line_num + self.first_row


@dataclass(frozen=True)
class Layout:
    """What the start of a file shows of all its lines. The data begin on line `first_row`.

    Unless it is `tall`, it is best read record by record.
    """

    dialect: Dialect
    first_row: int
    tall: bool

    @classmethod
    def of(cls, raw: Content, flags: Hints) -> "Layout":
        comments = len(match[0]) if (match := _COMMENTS.match(raw)) else 0
        content = as_lines(
            raw[: _after_lines(raw, _HEAD_LINES, comments + _HEAD_BYTES)], flags.encoding
        )
        text = _with_separator(content)
        header = find_header(head := list(text.records(strict=False)), text.separator == " ")
        check_width(width := len(header.labels))
        data = head[header.data_start :][:_HEAD_LINES]
        line = content.split("\n")[header.row - 1] if any(header.labels) else "\0"
        kinds = enumerate(zip(*(record.kinds for record in data), strict=False))
        wordy = {j for j, own in kinds if "number" not in own and set(own) != {"gap"}}
        marks = text.separator, text.padded, text.quote, flags.encoding
        dialect = Dialect(*marks, header, line, flags.decimal or _decimal_mark(data), wordy)
        # pandas has a cost for each column, which only many rows repay.
        tall = len(data) == _HEAD_LINES and (width < _WIDE or len(raw) > _WIDE * width * 4)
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
            content = as_lines(raw[offset:stop], dialect.encoding, start=False)
            return _Text(content, dialect.separator, dialect.padded, row, dialect.quote)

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


def read_delimited(data: Content, flags: Hints, keeps_text: Callable[[str], bool]) -> Body:
    """Read delimited text. `keeps_text` tells by its label if a column must not be parsed yet."""
    layout = Layout.of(raw := with_line_feeds(data, flags.encoding), flags)
    return whole_body(layout.dialect.header, layout.read(raw, 1, keeps_text))


def delimited_grid(data: Content, flags: Hints) -> Grid:
    text = _with_separator(as_lines(data[:], flags.encoding))
    records = _all_records(text)
    return Grid(records, text.separator, flags.decimal or _decimal_mark(records[1:] or records))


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
    cells = text.content.count(text.separator) + 2 * text.content.count("\n")
    require_memory(
        _BYTES_PER_CELL / 8 * cells, "Reading it", "Split the table, or save it as Parquet."
    )
    return list(text.records())


def _with_separator(content: str) -> _Text:
    """The one that makes the most values of the last rows."""
    if stated := _SEPARATOR_LINE.match(content):
        return _Text(content[stated.end() :], stated[1])
    quote = "'" if re.search(r"(?im)^@data\s*$", content) and "'" in content else '"'
    # A one-column file is read with a separator that text never holds.
    best, weight = _Text(content, "\x1f"), 0
    lines = [line for line in content.split("\n") if line.strip()]
    start = next((i for i, line in enumerate(lines) if line[0] not in COMMENT_MARKS), 0)
    start -= start > 0 and cell_kind(lines[start]) != "word"  # The header may be a comment.
    parted = (line for line in lines[start:] if re.search(f"[{_SEPARATORS}]", line))
    most = min(HEAD_ROWS, _HEAD_LINES + 4 * _HEAD_BYTES * len(lines) // len(content))
    # Otherwise any commas are inside numbers or dates.
    several = any(cell_kind(line) == "word" for line in islice(parted, _HEAD_LINES))
    for mark in filter(content.__contains__, _SEPARATORS * several + " "):
        padded = mark == " " or 2 * content.count(mark + " ") > content.count(mark)
        text = _Text(content, mark, padded, quote=quote)
        head = list(islice(text.records(strict=False), start + most))
        if head and (shape := Shape.of(head)).width > 1 and shape.weight > weight:
            fits = [i for i, record in enumerate(head) if len(record.cells) == shape.width]
            regular = 3 * len(fits) > len(head) - fits[0]
            if regular and (mark != " " or _joins_values(best, head[fits[-1]].row)):
                best, weight = text, shape.weight
    return best


def _joins_values(text: _Text, row: int) -> bool:
    """Whether a cell in that row is several values, as instruments write them, and not one."""
    cells = next((r.texts for r in text.records(strict=False) if r.row == row), [])
    if text.separator != "\t" and {"number", "date"} & set(map(cell_kind, cells)):
        return False
    parts = [cell.split() for cell in cells if cell_kind(cell) == "word"]
    # A whole number may be part of a name, so one with decimals counts twice.
    counts = (sum(1 + ("." in p) for p in part if cell_kind(p) != "word") for part in parts)
    return any(count >= max(2, len(part) / 3) for count, part in zip(counts, parts, strict=True))
