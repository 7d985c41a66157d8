"""The file format of delimited text: CSV and its relatives.

The start of a file shows its `Layout`. The rows below are then read one record at a time or, if
every line is one full row, by `read_regular`, which is faster and gives the same result. A file
that is larger than memory is first cut between records, by `split`.
"""

import codecs
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from shrinkage._io.body import (
    Body,
    Cells,
    ClusterMap,
    Grid,
    KeepsText,
    Split,
    body_below,
    total_label_position,
    with_header,
)
from shrinkage._io.files import (
    Content,
    as_lines,
    as_utf8,
    check_width,
    is_gzipped,
    opened,
    with_line_feeds,
)
from shrinkage._io.header import (
    COMMENT_MARKS,
    HEAD_ROWS,
    Header,
    RawRow,
    RowShape,
    cell_kind,
    find_header,
    is_blank,
)
from shrinkage._parsing.columns import lost_digits
from shrinkage._parsing.formats import ReadOptions
from shrinkage._parsing.numbers import shown_decimal_mark
from shrinkage._utils.errors import InputError
from shrinkage._utils.resources import parallel_map, require_memory

# Rules of thumb: so many bytes and lines beyond any comments hold most preambles, and are quick to
# search. The decimal mark is judged on so many cells, and the end is trimmed within so many bytes.
_HEAD_BYTES, _HEAD_LINES, _CELLS_SAMPLED, _TAIL_BYTES = 2**18, 60, 5_000, 2**12
# Rules of thumb: pandas has a cost for each column, which a table this wide repays only if it has
# this many rows, and a chunk only if it has this many bytes for each.
_WIDE_COLUMNS, _WIDE_ROWS, _CHUNK_BYTES_PER_COLUMN = 1000, 1000, 2**15
# Rules of thumb: the bytes that a thread parses at once, and those that stay in a core's cache.
CHUNK_BYTES, _CACHED_BYTES = 2**24, 2**19
# An estimate for a short Python string, and the pointers to it in a list and in an array.
_BYTES_PER_CELL = 100
# Rule of thumb: a quote that is still open after so many parts is a mistake, to be reported.
_MAX_RECORD_PARTS = 4

# In a tie the earlier one wins: commas also occur inside numbers and sentences.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_LINE, _LINE_END = re.compile(r"[^\n]*\n"), re.compile(rb"\r\n?|\n")
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\w) (?=[(\[])")
_COMMENTS = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:[%s][^\n]*\n|\r?\n)*" % re.escape(COMMENT_MARKS).encode()
)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_COMMON_MISSING = ["", "NA", "NaN", "nan", "n/a", "N/A", "#N/A", "NULL"]
# From pandas 3.1 the default parser is exact, and asking for that is deprecated.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith("3.0.") else {}


def read_body(data: Content, options: ReadOptions, keeps_text: KeepsText) -> Body:
    layout = Layout.of(data := with_line_feeds(data, options.encoding), options)
    return with_header(layout.read(data, 1, keeps_text), layout.header)


def read_grid(data: Content, options: ReadOptions) -> Grid:
    dialect, text = _sniff(as_lines(data[:], options.encoding))
    records = dialect.all_records(text)
    return Grid(
        records, dialect.separator, options.decimal or _decimal_mark(records[1:] or records)
    )


def split(
    path: Path, options: ReadOptions, part_bytes: int, cluster_map: ClusterMap | None
) -> Split:
    with closing(_stream_parts(path, part_bytes, b",;\t| ")) as parts:
        part = next(parts)
    layout = Layout.of(part.data, options)
    first = with_header(layout.read(part.data, 1, lambda label: False, part.last), layout.header)
    read = partial(_read_part, layout, first.labels)
    openers = layout.dialect.separator.encode() + b" " * layout.dialect.padded
    if cluster_map is None:
        return Split(first, partial(_stream_parts, path, part_bytes, openers), read)
    ranges, n_lines = _byte_ranges(path, part_bytes, openers, cluster_map)
    return Split(first, lambda: ranges, lambda keeps_text, at: read(keeps_text, at.load()), n_lines)


class Dialect(NamedTuple):
    separator: str
    padded: bool = False  # a space follows each separator
    quote: str = '"'

    def records(self, text: str, first_row: int = 1, strict: bool = False) -> Iterator[RawRow]:
        lines = (match[0] for match in _LINE.finditer(text))
        if self.separator == " ":  # Tabs separate too, but a name keeps its unit in brackets.
            lines = (line.replace("\t", " ").strip(" \n") for line in lines)
            lines = (_SPACE_BEFORE_UNIT.sub("\xa0", line) for line in lines)
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.padded, quotechar=self.quote
        )
        row = first_row
        for cells in reader:
            if any(map(str.strip, cells)):
                last = cells[-1].replace('"', '""')
                if strict and last.endswith("\n") and text.endswith(last):
                    raise InputError(
                        f"Row {row} opens a quote that is never closed. Close or remove the "
                        "quote; if this is the last row, the file may be cut short."
                    )
                yield RawRow(row, cells)
            row = reader.line_num + first_row

    def all_records(self, text: str, first_row: int = 1) -> list[RawRow]:
        cells = text.count(self.separator) + 2 * text.count("\n")
        remedy = "Split the table, or save it as Parquet."
        require_memory(_BYTES_PER_CELL / 8 * cells, "Reading it", remedy)
        return list(self.records(text, first_row, strict=True))

    def frame(self, lines: bytes, **options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(lines),
            sep=r"\s+" if self.separator == " " else self.separator,
            quotechar=self.quote,
            header=None,
            skipinitialspace=self.padded,
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )


@dataclass(frozen=True)
class Layout:
    """What the start of a file shows of all its lines."""

    dialect: Dialect
    encoding: str | None
    decimal: str | None
    header: Header
    header_line: str
    first_row: int  # the line on which the data begin
    text_columns: Collection[int]  # those that begin with no number
    tall: bool  # it has enough rows for `read_regular` to be the faster way

    @classmethod
    def of(cls, data: Content, options: ReadOptions) -> "Layout":
        comments = len(match[0]) if (match := _COMMENTS.match(data)) else 0
        end = _after_lines(data, _HEAD_LINES, comments + _HEAD_BYTES)
        dialect, text = _sniff(as_lines(data[:end], options.encoding))
        header = find_header(head := list(dialect.records(text)), dialect.separator == " ")
        check_width(width := len(header.labels))
        records = head[header.data_start :][:_HEAD_LINES]
        kinds = enumerate(zip(*(record.kinds for record in records), strict=False))
        repays = width < _WIDE_COLUMNS or len(data) > _WIDE_ROWS * width * 4  # At 4 bytes a cell.
        return cls(
            dialect,
            options.encoding,
            options.decimal or _decimal_mark(records),
            header,
            header_line=text.split("\n")[header.row - 1] if any(header.labels) else "\0",
            first_row=records[0].row if records else text.count("\n") + 1,
            text_columns={j for j, own in kinds if "number" not in own and set(own) != {"missing"}},
            tall=len(records) == _HEAD_LINES and repays,
        )

    def read(
        self, data: Content, row: int, keeps_text: KeepsText, last: bool = True
    ) -> Body | None:
        """The body among whole records that start at line `row`, if there is any.

        Only the `last` records of a table can end in totals or footnotes.
        """
        start, row = _after_lines(data, self.first_row - row), max(row, self.first_row)
        tail = data[max(start, len(data) - _TAIL_BYTES) :]
        stop = len(data) - len(tail) + len(tail.rstrip(b"\r\n\x1a"))

        def text_from(offset: int) -> str:
            return as_lines(data[offset:stop], self.encoding, start=False)

        def by_record() -> Body | None:
            return body_below(self.header, self.dialect.all_records(text_from(start), row), last)

        body, ending = None, self.dialect.records(text_from(max(start, data.rfind(b"\n", 0, stop))))
        if self.tall and not (last and any(total_label_position(r) is not None for r in ending)):
            whole = data[stop : stop + 2] == b"\n"  # To leave the line feed out would take a copy.
            body = read_regular(self, data, slice(start, stop + whole), row, keeps_text)
        if body is None:
            body = by_record()
        else:
            body = replace(body, originals=lambda: read.columns if (read := by_record()) else {})
        return body and replace(body, separator=self.dialect.separator, decimal=self.decimal)


def _after_lines(data: Content, count: int, offset: int = 0) -> int:
    for _ in range(count):
        if (end := _LINE_END.search(data, offset)) is None:
            return len(data)
        offset = end.end()
    return offset


def _decimal_mark(records: list[RawRow]) -> str | None:
    cells = (cell for record in records for cell in record.texts)
    return shown_decimal_mark(islice(cells, _CELLS_SAMPLED))


def _sniff(text: str) -> tuple[Dialect, str]:
    """The dialect that finds the most values in the rows, and the text without a sep= line."""
    if stated := _SEPARATOR_LINE.match(text):
        return Dialect(stated[1]), text[stated.end() :]
    quote = "'" if re.search(r"(?im)^@data\s*$", text) and "'" in text else '"'
    # A one-column file is read with a separator that text never holds.
    best, score = Dialect("\x1f"), 0
    lines = [line for line in text.split("\n") if line.strip()]
    start = next((i for i, line in enumerate(lines) if line[0] not in COMMENT_MARKS), 0)
    start -= start > 0 and cell_kind(lines[start]) != "word"  # The header may be a comment.
    separated = (line for line in lines[start:] if re.search(f"[{_SEPARATORS}]", line))
    count = min(HEAD_ROWS, _HEAD_LINES + 4 * _HEAD_BYTES * len(lines) // len(text))
    # If every such line is one number or date, its commas separate nothing.
    several = any(cell_kind(line) == "word" for line in islice(separated, _HEAD_LINES))
    for mark in filter(text.__contains__, _SEPARATORS * several + " "):
        dialect = Dialect(mark, mark == " " or 2 * text.count(mark + " ") > text.count(mark), quote)
        head = list(islice(dialect.records(text), start + count))
        if head and (shape := RowShape.of(head)).width > 1 and shape.score > score:
            fits = [i for i, record in enumerate(head) if len(record.cells) == shape.width]
            regular = 3 * len(fits) > len(head) - fits[0]
            if regular and (mark != " " or _joins_values(best, text, head[fits[-1]].row)):
                best, score = dialect, shape.score
    return best, text


def _joins_values(dialect: Dialect, text: str, row: int) -> bool:
    """Whether the dialect leaves several values in one cell of that row, with spaces between."""
    cells = next((record.texts for record in dialect.records(text) if record.row == row), [])
    if dialect.separator != "\t" and {"number", "date"} & set(map(cell_kind, cells)):
        return False
    parts = [cell.split() for cell in cells if cell_kind(cell) == "word"]
    # A whole number may be part of a name, so one with decimals counts twice.
    counts = (sum(1 + ("." in p) for p in part if cell_kind(p) != "word") for part in parts)
    return any(count >= max(2, len(part) / 3) for count, part in zip(counts, parts, strict=True))


class _Chunk(NamedTuple):
    """Some lines as pandas parsed them."""

    span: slice
    columns: list[Cells]
    lossy: set[int]  # the columns that have lost some of their text
    integers: set[int]  # the columns that may have lost leading zeros
    has_leading_zero: bool


def read_regular(
    layout: Layout, data: Content, span: slice, first_row: int, keeps_text: KeepsText
) -> Body | None:
    """The fast path: the body in `data[span]`, or None unless every line is one full row.

    pandas parses the plain numbers, in chunks that share the cores. Any column in which that could
    lose something comes back as text.
    """
    labels = layout.header.labels
    spans = list(_chunk_spans(data, span, max(CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * len(labels))))
    counts = parallel_map(lambda s: 1 + _count(memoryview(data)[s.start : s.stop - 1], "\n"), spans)
    ends = np.cumsum([0, *counts])
    if not 0 < ends[-1] * len(labels) <= span.stop - span.start + 1:
        return None
    # Each chunk copies its numbers straight into this, so that its own memory serves the next.
    numbers = np.empty((len(labels), ends[-1]))

    def read(i: int) -> _Chunk | None:
        return _read_chunk(layout, data, spans[i], numbers[:, ends[i] : ends[i + 1]])

    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        chunks = list(filter(None, parallel_map(read, range(len(spans)))))
    if len(chunks) < len(spans):
        return None
    texts = _columns_kept_as_text(labels, chunks, keeps_text)
    parallel_map(partial(_restore_text, layout, data, texts), chunks)
    columns = [_joined([c.columns[j] for c in chunks], numbers[j]) for j in range(len(labels))]
    kept = {j: name for j, name in enumerate(labels) if name or not all(map(is_blank, columns[j]))}
    return Body(kept, {j: columns[j] for j in kept}, np.arange(first_row, first_row + ends[-1]), [])


def _chunk_spans(data: Content, span: slice, size: int) -> Iterator[slice]:
    start = span.start
    while start < span.stop:
        stop = data.find(b"\n", start + size, span.stop) + 1 or span.stop
        yield slice(start, stop)
        start = stop


def _count(text: bytes | memoryview, char: str) -> int:
    """Unlike `bytes.count`, this lets other threads run."""
    chars, starts = np.frombuffer(text, np.uint8), range(0, len(text), _CACHED_BYTES)
    return sum(int(np.count_nonzero(chars[i : i + _CACHED_BYTES] == ord(char))) for i in starts)


def _read_chunk(layout: Layout, data: Content, span: slice, out: np.ndarray) -> _Chunk | None:
    lines, (width, count) = as_utf8(data[span], layout.encoding, start=False), out.shape
    if b"\x00" in lines:
        return None
    missing = {j: [""] if j in layout.text_columns else _COMMON_MISSING for j in range(width)}
    options = {"na_values": missing if layout.text_columns else _COMMON_MISSING, **_EXACT_FLOATS}
    try:
        frame = layout.dialect.frame(lines, decimal=layout.decimal or ".", **options)
    except (pd.errors.ParserError, pd.errors.EmptyDataError, OverflowError):
        return None
    if frame.shape != (count, width):
        return None
    columns = [_stored(cells, out[j]) for j, cells in frame.items()]
    if _has_empty_row(columns) or not _is_regular(layout, lines, columns):
        return None
    lossy = {j for j, cells in enumerate(columns) if _is_lossy(layout, j, cells)}
    integers = {j for j, cells in enumerate(columns) if _holds_integers(cells)}
    has_zero = bool(integers) and _has_leading_zero(lines, layout.dialect.separator)
    return _Chunk(span, columns, lossy, integers, has_zero)


def _stored(cells: pd.Series, out: np.ndarray) -> Cells:
    if cells.dtype.kind not in "if":
        return cells
    out = out.view(cells.dtype)
    out[:] = cells.to_numpy()
    return out


def _is_regular(layout: Layout, lines: bytes, columns: list[Cells]) -> bool:
    """Whether each line is a row of data, with all its cells."""
    # A repeat of the header would have put a word into a column of numbers.
    pairs = zip(layout.header.labels, columns, strict=True)
    if not any(cells.dtype.kind in "if" and cell_kind(label) == "word" for label, cells in pairs):
        repeat = re.escape(layout.header_line.encode())
        if re.search(rb"\n%s\r?\n" % repeat, b"\n%s\n" % lines):
            return False
    # pandas pads short rows in silence, which leaves a missing value in the last column.
    if not pd.isna(columns[-1]).any():
        return True
    unquoted = re.sub(rb'"[^"]*"', b"", lines) if b'"' in lines else lines
    return _count(unquoted, layout.dialect.separator) == len(columns[0]) * (len(columns) - 1)


def _has_empty_row(columns: list[Cells]) -> bool:
    """Whether a row is empty beyond its first cell, as blank lines and footnotes are."""
    empty = np.arange(len(columns[0]))
    for cells in sorted(columns[1:] or columns, key=lambda cells: cells.dtype.kind not in "if"):
        values = np.asarray(cells.take(empty))
        blank = pd.isna(values)
        if values.dtype == object:
            blank |= np.array([is_blank(value) for value in values], dtype=bool)
        empty = empty[blank]
        if not len(empty):
            return False
    return True


def _has_leading_zero(lines: bytes, separator: str) -> bool:
    """Whether any cell starts with a zero and another digit, unless as in 05:30 or 05/01/2024."""
    if re.match(rb"0\d", lines):
        return True
    everything, mark = np.frombuffer(lines, np.uint8), ord(separator)
    for start in range(0, len(lines), _CACHED_BYTES):
        chars = everything[start : start + _CACHED_BYTES + 2]
        zeros = chars[:-2] <= ord(",")  # Spaces, quotes, line ends and most separators.
        if mark > ord(","):
            zeros |= chars[:-2] == mark
        zeros &= chars[1:-1] == ord("0")
        if zeros.any() and (zeros := zeros & (chars[2:] - np.uint8(ord("0")) < 10)).any():
            found = start + np.flatnonzero(zeros)
            before, after = everything[found], everything.take(found + 3, mode="clip")
            opens = np.isin(before, list(f'\n\t" {separator}'.encode()))
            if (opens & ~np.isin(after, list(b":/-."))).any():
                return True
    return False


def _is_text(cells: Cells) -> bool:
    return isinstance(cells.dtype, pd.StringDtype)


def _is_lossy(layout: Layout, position: int, cells: Cells) -> bool:
    """Outside the layout's text columns, a missing value may have been a word such as NA."""
    if isinstance(cells, pd.Series):
        return not _is_text(cells) or (position not in layout.text_columns and cells.hasnans)
    return cells.dtype.kind != "i" and (layout.decimal is None or lost_digits(cells))


def _holds_integers(cells: Cells) -> bool:
    if cells.dtype.kind != "f":
        return cells.dtype.kind == "i"
    # The first few cells usually settle it.
    return not any((some > np.floor(some)).any() for some in (cells[:100], cells))


def _columns_kept_as_text(
    labels: list[str], chunks: list[_Chunk], keeps_text: KeepsText
) -> set[int]:
    uses = Counter(labels)  # A blank or repeated label is not its column's name.
    texts = {j for j, name in enumerate(labels) if not name or uses[name] > 1 or keeps_text(name)}
    for chunk in chunks:
        texts |= chunk.lossy | {j for j, cells in enumerate(chunk.columns) if _is_text(cells)}
    if any(chunk.has_leading_zero for chunk in chunks):
        texts |= set.intersection(*(chunk.integers for chunk in chunks))
    return texts


def _restore_text(layout: Layout, data: Content, texts: set[int], chunk: _Chunk) -> None:
    if again := [j for j in sorted(texts) if j in chunk.lossy or not _is_text(chunk.columns[j])]:
        lines = as_utf8(data[chunk.span], layout.encoding, start=False)
        frame = layout.dialect.frame(lines, usecols=again, dtype=object, na_filter=False)
        for j, cells in frame.items():
            chunk.columns[j] = cells.to_numpy()


def _joined(chunks: list[Cells], numbers: np.ndarray) -> Cells:
    """One column from its chunks. If they are all floats or all integers, `numbers` has them."""
    if any(map(_is_text, chunks)):
        return pd.concat([pd.Series(cells, dtype="str") for cells in chunks], ignore_index=True)
    if {cells.dtype.kind for cells in chunks} in ({"f"}, {"i"}):
        return numbers.view(chunks[0].dtype)
    return np.concatenate(chunks)


class _Part(NamedTuple):
    """Whole records of a large file, from line `row` on."""

    data: bytes
    row: int
    last: bool


@dataclass(frozen=True)
class _ByteRange:
    """A part that a worker loads for itself."""

    path: Path
    start: int
    stop: int
    last: bool
    row: int = 1

    def load(self) -> _Part:
        with opened(self.path) as stream:
            stream.seek(self.start)
            return _Part(stream.read(self.stop - self.start), self.row, self.last)


def _end_of_records(data: bytes, part_bytes: int, openers: bytes) -> int:
    """The length of the complete records. A quote opens a cell only after one of the `openers`."""
    end = data.rfind(b"\n") + 1
    if b'"' in data:
        inside = b"[^\n" + re.escape(openers) + b"]"
        closed = re.compile(rb'(?:[^"]*+(?:(?<=%s)"|"[^"]*+(?:""[^"]*+)*+"))*+[^"]*+' % inside)
        while (match := closed.match(data, 0, end)) and match.end() < end:
            end = data.rfind(b"\n", 0, match.end()) + 1
    return len(data) if not end and len(data) > _MAX_RECORD_PARTS * part_bytes else end


def _blocks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """With every line ended by a line feed, and in the file's encoding unless that is UTF-16."""
    utf16 = stream.read(2) in _UTF16_MARKS
    stream.seek(0)
    if utf16:
        text = io.TextIOWrapper(stream, "utf_16", "replace")
        yield from iter(lambda: text.read(size).encode(), b"")
        return
    after_return = False
    # A block that ends with its line is not copied again, to be cut there.
    while block := stream.read(size) + stream.readline(min(size // 8, _CACHED_BYTES)):
        block, after_return = block.removeprefix(b"\n" * after_return), block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _stream_parts(path: Path, part_bytes: int, openers: bytes) -> Generator[_Part, None, None]:
    """The last part is never short, so that it shows what its totals or footnotes follow."""
    with opened(path) as stream:
        blocks = _blocks(stream, part_bytes)
        data, row = next(blocks, b""), 1
        for block in blocks:
            if 2 * len(block) > part_bytes and (end := _end_of_records(data, part_bytes, openers)):
                records, data = data[:end], data[end:]
                yield _Part(records, row, last=False)
                row += _count(records, "\n")
            data += block
        yield _Part(data, row, last=True)


def _byte_ranges(
    path: Path, part_bytes: int, openers: bytes, cluster_map: ClusterMap
) -> tuple[list[_ByteRange], int]:
    """The parts, and the number of lines. Workers count them, and move any cut within a quote."""

    def measure(at: _ByteRange) -> tuple[int, int]:
        data = at.load().data
        end = len(data) if at.last else _end_of_records(data, part_bytes, openers)
        return at.start + end, data.count(b"\n", 0, end)

    with path.open("rb") as stream:
        head, size = stream.read(2**20), path.stat().st_size
        no_line_feeds = b"\r" in head and b"\n" not in head
        if is_gzipped(path) or head.startswith(_UTF16_MARKS) or no_line_feeds:
            raise InputError(
                "Workers cannot share a file that is gzipped, in UTF-16 or without line feeds. "
                "Save it as plain CSV in UTF-8 or as Parquet, or do without the cluster."
            )
        offsets = range(part_bytes, size - part_bytes, part_bytes)
        stops = sorted({size, *(stream.seek(at) + len(stream.readline()) for at in offsets)})
    starts, measured = [0, *stops[:-1]], dict[_ByteRange, tuple[int, int]]()
    while True:  # Until each range starts where the records of the one before it end.
        ranges = [_ByteRange(path, a, b, b == size) for a, b in zip(starts, stops, strict=True)]
        if not (new := [at for at in ranges if at not in measured]):
            break
        measured.update(zip(new, cluster_map(measure, new), strict=True))
        starts = [0, *(measured[at][0] for at in ranges[:-1])]
    rows = list(accumulate((measured[at][1] for at in ranges), initial=1))
    ranges = [replace(at, stop=measured[at][0], row=rows[i]) for i, at in enumerate(ranges)]
    return [at for at in ranges if at.start < at.stop], rows[-1] - 1


def _read_part(
    layout: Layout, labels: dict[int, str], keeps_text: KeepsText, part: _Part
) -> Body | None:
    """With the columns of the first part, in which unnamed ones may have been blank."""
    body = layout.read(part.data, part.row, keeps_text, part.last)
    if body is None:
        return None
    if late := body.labels.keys() - labels.keys():
        raise InputError(
            f"Column {min(late) + 1} has no name and starts empty, but has cells between rows "
            f"{body.rows[0]} and {body.rows[-1]}. Give it a name in the header."
        )
    blank, originals = np.full(len(body.rows), "", object), body.originals

    def filled(columns: dict[int, Cells]) -> dict[int, Cells]:
        return {j: columns.get(j, blank) for j in labels}

    return replace(
        body,
        labels=labels,
        columns=filled(body.columns),
        notes=layout.header.notes * (part.row == 1) + body.notes,
        originals=originals and (lambda: filled(originals())),
    )
