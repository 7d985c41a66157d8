"""CSV and its relatives: from bytes to a body."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import psutil
from charset_normalizer import from_bytes

from shrinkage._cells.numbers import shown_decimal_mark, split_amount
from shrinkage._errors import InputError
from shrinkage._io.table_body import Body, body_from_records, total_label_position
from shrinkage._io.table_header import HEAD_ROWS, Record, find_header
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

    def records(self, start: int = 0, *, strict: bool = True) -> Iterator[Record]:
        lines = (match[0] for match in _LINE.finditer(self.content, start))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.padded)
        row = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if strict and cells[-1].endswith("\n") and self._is_open(cells[-1]):
                        raise csv.Error
                    yield Record(row, cells)
                row = reader.line_num + 1
        except csv.Error:
            if strict:
                raise InputError(
                    f"Row {row} opens a quote that is never closed. "
                    "Close or remove the quote; if this is the last row, the file may be cut short."
                ) from None

    def _is_open(self, cell: str) -> bool:
        return self.content.endswith(cell.replace('"', '""'))


def read_delimited(data: bytes, decimal: str | None, keeps_text: Callable[[str], bool]) -> Body:
    """Read delimited text. `keeps_text` tells by its label if a column must not be parsed yet."""
    text = _with_separator(_decode(data))
    head = list(islice(text.records(), HEAD_ROWS))
    header = find_header(head)
    sample = (cell for record in head[header.data_start :] for cell in record.texts)
    decimal = decimal or shown_decimal_mark(islice(sample, _CELLS_SAMPLED))
    body = None
    if len(head) == HEAD_ROWS or len(head) * len(header.labels) > _CELLS_SAMPLED:
        last_line = text.content.rfind("\n", 0, -1) + 1
        if all(total_label_position(r) is None for r in text.records(last_line, strict=False)):
            first_row = head[min(header.data_start, len(head) - 1)].row
            body = read_regular(
                text.content, text.separator, text.padded, header, first_row, decimal, keeps_text
            )
    if body is None:
        body = _read_by_record(text)
    else:
        body = replace(body, originals=lambda: _read_by_record(text).columns)
    return replace(body, separator=text.separator, decimal=decimal)


def _read_by_record(text: _Text) -> Body:
    needed = _BYTES_PER_CELL * (text.content.count(text.separator) + 2 * text.content.count("\n"))
    if needed > psutil.virtual_memory().available:
        raise InputError(
            f"Reading it needs about {needed / 2**30:.1f} GiB of memory, which is not free. "
            "Split the table, or save it as Parquet."
        )
    return body_from_records(list(text.records()))


def _decode(data: bytes) -> str:
    """The text, with every line ended by a line feed."""
    # The threshold is off because tables of symbols and codes look like noise beside prose.
    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100).best()
    content = "" if match is None else str(match)
    start = content[:4096]
    if match is None or len(_CONTROL.findall(start)) > 2 + len(start) / 20:
        raise InputError(
            "This is not a table in a format or encoding that can be read. "
            "Save it as CSV in UTF-8, as xlsx or as Parquet."
        )
    if re.match(r'\s*(<[?!a-z]|\[\s*[\[{]|\{\s*"|%PDF)', start, re.IGNORECASE):
        raise InputError("This is HTML, XML, JSON or PDF, not a table. Save it as CSV or xlsx.")
    if "\r" in content:
        content = content.replace("\r\n", "\n").replace("\r", "\n")
    return content.rstrip("\n\x1a") + "\n"


def _with_separator(content: str) -> _Text:
    if stated := _SEPARATOR_LINE.match(content):
        return _Text(content[stated.end() :], stated[1])
    # A one-column file is read with a separator that text never holds.
    whole_lines = _Text(content, "\x1f")
    lines = [match[0].strip() for match in islice(_LINE.finditer(content), HEAD_ROWS)]
    if not re.search(f"[{_SEPARATORS}]", lines[0]) and all(map(split_amount, lines[1:])):
        return whole_lines
    present = [_Text(content, mark) for mark in _SEPARATORS if any(mark in line for line in lines)]
    best = max(present, key=_regularity, default=None)
    if best is None or not _regularity(best):
        return whole_lines
    joined = "\n".join(lines)
    padded = 2 * joined.count(best.separator + " ") > joined.count(best.separator)
    return replace(best, padded=padded)


def _regularity(text: _Text) -> int:
    """How many of the first rows share the commonest width, if it is more than one cell."""
    widths = [len(record.cells) for record in islice(text.records(strict=False), HEAD_ROWS)]
    split = Counter(width for width in widths if width > 1)
    if split.total() < len(widths) / 3:
        return 0
    return max(split.values(), default=0)
