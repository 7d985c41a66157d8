"""The quick way through delimited text that has one full row on every line.

pandas parses the plain numbers, in chunks that share the cores. Any column in which that could lose
something comes back as text, and any irregular file is declined, so the result equals that of
reading record by record.
"""

import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from shrinkage._cells.inference import lost_digits
from shrinkage._core.base.resources import parallel_map
from shrinkage._io.table_body import Body
from shrinkage._io.table_bytes import Content
from shrinkage._io.table_encoding import as_utf8
from shrinkage._io.table_header import Header
from shrinkage._io.table_rows import cell_kind, is_blank

# From pandas 3.1 the default parser is exact, and asking for that is deprecated.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith("3.0.") else {}
CHUNK_BYTES = 2**24
_CHUNK_BYTES_PER_COLUMN = 2**15
_CACHED_BYTES = 2**19
_COMMON_GAPS = ["", "NA", "NaN", "nan", "n/a", "N/A", "#N/A", "NULL"]

Cells: TypeAlias = np.ndarray | pd.Series


class _Chunk(NamedTuple):
    """`lossy` columns have lost some of their text. `whole` ones may have, if there are codes."""

    span: slice
    columns: list[Cells]
    lossy: set[int]
    whole: set[int]
    has_codes: bool


@dataclass(frozen=True)
class Dialect:
    """What the start of a file shows of its lines. The `wordy` columns begin with no number."""

    separator: str
    padded: bool
    quote: str
    encoding: str | None
    header: Header
    header_line: str
    decimal: str | None
    wordy: Collection[int]

    def parse(self, lines: bytes, **options: Any) -> pd.DataFrame:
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


def read_regular(
    data: Content, span: slice, dialect: Dialect, first_row: int, keeps_text: Callable[[str], bool]
) -> Body | None:
    """The body in the lines `data[span]`, from `first_row` on, or None if they are not regular."""
    labels = dialect.header.labels
    spans = list(_cut(data, span, max(CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * len(labels))))
    ends = np.cumsum([0, *parallel_map(partial(_count_lines, data), spans)])
    if not 0 < ends[-1] * len(labels) <= span.stop - span.start + 1:
        return None
    # Each chunk puts its numbers in their final place, so that its own memory serves the next.
    numbers = np.empty((len(labels), ends[-1]))

    def read(i: int) -> _Chunk | None:
        return _read_chunk(dialect, data, spans[i], numbers[:, ends[i] : ends[i + 1]])

    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        chunks = list(filter(None, parallel_map(read, range(len(spans)))))
    if len(chunks) < len(spans):
        return None
    texts = _text_columns(labels, chunks, keeps_text)
    parallel_map(partial(_restore_text, dialect, data, texts), chunks)
    columns = [_joined([c.columns[j] for c in chunks], numbers[j]) for j in range(len(labels))]
    kept = {j: name for j, name in enumerate(labels) if name or not all(map(is_blank, columns[j]))}
    return Body(kept, {j: columns[j] for j in kept}, np.arange(first_row, first_row + ends[-1]), [])


def _cut(data: Content, span: slice, size: int) -> Iterator[slice]:
    start = span.start
    while start < span.stop:
        stop = data.find(b"\n", start + size, span.stop) + 1 or span.stop
        yield slice(start, stop)
        start = stop


def _count_lines(data: Content, span: slice) -> int:
    return 1 + _count(memoryview(data)[span.start : span.stop - 1], "\n")


def _read_chunk(dialect: Dialect, data: Content, span: slice, numbers: np.ndarray) -> _Chunk | None:
    lines, (width, count) = as_utf8(data[span], dialect.encoding, start=False), numbers.shape
    if b"\x00" in lines:
        return None
    gaps = {j: [""] if j in dialect.wordy else _COMMON_GAPS for j in range(width)}
    options = {"na_values": gaps if dialect.wordy else _COMMON_GAPS, **_EXACT_FLOATS}
    try:
        frame = dialect.parse(lines, decimal=dialect.decimal or ".", **options)
    except (pd.errors.ParserError, pd.errors.EmptyDataError, OverflowError):
        return None
    if frame.shape != (count, width):
        return None
    columns = [_placed(cells, numbers[j]) for j, cells in frame.items()]
    if _has_empty_row(columns) or not _is_regular(dialect, lines, columns):
        return None
    lossy = {j for j, cells in enumerate(columns) if _is_lossy(dialect, j, cells)}
    whole = {j for j, cells in enumerate(columns) if _is_whole(cells)}
    has_codes = bool(whole) and _has_leading_zero(lines, dialect.separator)
    return _Chunk(span, columns, lossy, whole, has_codes)


def _placed(cells: pd.Series, place: np.ndarray) -> Cells:
    if cells.dtype.kind not in "if":
        return cells
    place = place.view(cells.dtype)
    place[:] = cells.to_numpy()
    return place


def _is_regular(dialect: Dialect, lines: bytes, columns: list[Cells]) -> bool:
    """Whether each line is a row of data, with all its cells."""
    count, quoted, last = len(columns[0]), b'"' in lines, columns[-1]
    # A repeat of the header would have put a word into a column of numbers.
    pairs = zip(dialect.header.labels, columns, strict=True)
    if not any(cells.dtype.kind in "if" and cell_kind(label) == "word" for label, cells in pairs):
        repeat = re.escape(dialect.header_line.rstrip("\n").encode())
        if re.search(rb"\n%s\r?\n" % repeat, b"\n%s\n" % lines):
            return False
    # pandas pads short rows in silence, which leaves a gap in the last column.
    if not pd.isna(last).any():
        return True
    unquoted = re.sub(rb'"[^"]*"', b"", lines) if quoted else lines
    return _count(unquoted, dialect.separator) == count * (len(columns) - 1)


def _count(text: bytes | memoryview, char: str) -> int:
    """Unlike `bytes.count`, this lets other threads run."""
    chars, starts = np.frombuffer(text, np.uint8), range(0, len(text), _CACHED_BYTES)
    return sum(int(np.count_nonzero(chars[i : i + _CACHED_BYTES] == ord(char))) for i in starts)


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


def _is_lossy(dialect: Dialect, position: int, cells: Cells) -> bool:
    """Outside the wordy columns, a gap may have been a word such as NA."""
    if isinstance(cells, pd.Series):
        return not _is_text(cells) or (position not in dialect.wordy and cells.hasnans)
    if cells.dtype.kind == "i":
        return False
    return dialect.decimal is None or lost_digits(cells)


def _is_whole(cells: Cells) -> bool:
    if cells.dtype.kind != "f":
        return cells.dtype.kind == "i"
    return not any((some > np.floor(some)).any() for some in (cells[:100], cells))


def _text_columns(
    labels: list[str], chunks: list[_Chunk], keeps_text: Callable[[str], bool]
) -> set[int]:
    uses = Counter(labels)  # A blank or repeated label is not its column's name.
    texts = {j for j, name in enumerate(labels) if not name or uses[name] > 1 or keeps_text(name)}
    for chunk in chunks:
        texts |= chunk.lossy | {j for j, cells in enumerate(chunk.columns) if _is_text(cells)}
    if any(chunk.has_codes for chunk in chunks):
        texts |= set.intersection(*(chunk.whole for chunk in chunks))
    return texts


def _restore_text(dialect: Dialect, data: Content, texts: set[int], chunk: _Chunk) -> None:
    if again := [j for j in sorted(texts) if j in chunk.lossy or not _is_text(chunk.columns[j])]:
        lines = as_utf8(data[chunk.span], dialect.encoding, start=False)
        for j, cells in dialect.parse(lines, usecols=again, dtype=object, na_filter=False).items():
            chunk.columns[j] = cells.to_numpy()


def _joined(pieces: list[Cells], place: np.ndarray) -> Cells:
    if any(map(_is_text, pieces)):
        return pd.concat([pd.Series(piece, dtype="str") for piece in pieces], ignore_index=True)
    if {piece.dtype.kind for piece in pieces} in ({"f"}, {"i"}):
        return place.view(pieces[0].dtype)
    return np.concatenate(pieces)
