"""CSV and its relatives: from bytes to a body."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import psutil
from charset_normalizer import from_bytes

from shrinkage._cells.numbers import shown_decimal_mark
from shrinkage._errors import InputError
from shrinkage._io.table_body import Body, Grid, body_below, total_label_position, whole_body
from shrinkage._io.table_header import HEAD_ROWS, Header, Record, cell_kind, find_header
from shrinkage._io.table_regular import read_regular

# In a tie the earlier one wins: commas also occur inside numbers and sentences.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_LINE = re.compile(r"[^\n]*\n")
_CELLS_SAMPLED = 5_000
_BYTES_PER_CELL = 100


@dataclass(frozen=True)
class _Text:
    content: str
    separator: str
    padded: bool = False  # a space follows each separator
    first_row: int = 1

    def records(self, start: int = 0, *, strict: bool = True) -> Iterator[Record]:
        lines = (match[0] for match in _LINE.finditer(self.content, start))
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
    """What the start of a file shows of all its lines. The data begin on line `first_row`."""

    separator: str
    padded: bool
    header: Header
    header_line: str
    first_row: int
    decimal: str | None
    large: bool

    @classmethod
    def of(cls, content: str, decimal: str | None) -> "Layout":
        text = _with_separator(content)
        head = list(islice(text.records(), HEAD_ROWS))
        header = find_header(head)
        data = head[header.data_start :]
        return cls(
            text.separator,
            text.padded,
            header,
            next(islice(_LINE.finditer(content), header.row - 1, None))[0],
            data[0].row if data else content.count("\n") + 1,
            decimal or _decimal_mark(data),
            len(head) == HEAD_ROWS or len(head) * len(header.labels) > _CELLS_SAMPLED,
        )

    def read(
        self, content: str, row: int, keeps_text: Callable[[str], bool], last: bool = True
    ) -> Body | None:
        """Whole records from line `row` on. None if there is no data among them."""
        if row < self.first_row:
            content, row = content.split("\n", self.first_row - row)[-1], self.first_row
        text, body = _Text(content, self.separator, self.padded, row), None
        ending = text.records(content.rfind("\n", 0, -1) + 1, strict=False) if last else ()
        if self.large and all(total_label_position(record) is None for record in ending):
            lines = content.encode(), self.separator, self.padded, self.header, self.header_line
            body = read_regular(*lines, row, self.decimal, keeps_text)

        def originals() -> dict[int, Any]:
            by_record = _read_by_record(text, self.header, last)
            return by_record.columns if by_record else {}

        if body is None:
            body = _read_by_record(text, self.header, last)
        else:
            body = replace(body, originals=originals)
        return body and replace(body, separator=self.separator, decimal=self.decimal)


def read_delimited(data: bytes, decimal: str | None, keeps_text: Callable[[str], bool]) -> Body:
    """Read delimited text. `keeps_text` tells by its label if a column must not be parsed yet."""
    content = decode(data)
    layout = Layout.of(content, decimal)
    return whole_body(layout.header, layout.read(content, 1, keeps_text))


def delimited_grid(data: bytes, decimal: str | None) -> Grid:
    text = _with_separator(decode(data))
    records = _all_records(text)
    return Grid(records, text.separator, decimal or _decimal_mark(records[1:] or records))


def _decimal_mark(records: list[Record]) -> str | None:
    cells = (cell for record in records for cell in record.texts)
    return shown_decimal_mark(islice(cells, _CELLS_SAMPLED))


def _read_by_record(text: _Text, header: Header, last: bool) -> Body | None:
    return body_below(header, _all_records(text), last)


def _all_records(text: _Text) -> list[Record]:
    needed = _BYTES_PER_CELL * (text.content.count(text.separator) + 2 * text.content.count("\n"))
    if needed > psutil.virtual_memory().available:
        raise InputError(
            f"Reading it needs about {needed / 2**30:.1f} GiB of memory, which is not free. "
            "Split the table, or save it as Parquet."
        )
    return list(text.records())


def decode(data: bytes, start: bool = True) -> str:
    """The text, with every line ended by a line feed. The `start` of a file shows its format."""
    # Tables are not prose, so the scores are ignored: Unicode wins wherever it decodes.
    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    content = "" if match is None else str(match)
    head = content[:4096] * start
    if match is None or len(_CONTROL.findall(head)) > 2 + len(head) / 20:
        raise InputError(
            "This is not a table in a format or encoding that can be read. "
            "Save it as CSV in UTF-8, as xlsx or as Parquet."
        )
    if re.match(r'\s*(<[?!]|<(html|table)|\[\s*[\[{]|\{\s*"|%PDF)', head, re.IGNORECASE):
        raise InputError("This is HTML, XML, JSON or PDF, not a table. Save it as CSV or xlsx.")
    if not re.search(r"[^\s,;|]", content):
        return "\n"
    if "\r" in content:
        content = content.replace("\r\n", "\n").replace("\r", "\n")
    return content.rstrip("\n\x1a") + "\n"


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
