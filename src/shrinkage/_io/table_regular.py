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

from shrinkage._core.resources import parallel_map
from shrinkage._io.table_body import Body
from shrinkage._io.table_header import Header, cell_kind, is_blank

# From pandas 3.1 the default parser is exact, and asking for that is deprecated.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith("3.0.") else {}
CHUNK_BYTES = 2**23
_CHUNK_BYTES_PER_COLUMN = 2**15
_CACHED_BYTES = 2**18
_COMMON_GAPS = ["", "NA", "NaN", "nan", "n/a", "N/A", "#N/A", "NULL"]

Cells: TypeAlias = np.ndarray | pd.Series


class _Chunk(NamedTuple):
    """`lossy` columns have lost some of their text. `whole` ones may have, if there are codes."""

    columns: list[Cells]
    lossy: set[int]
    whole: set[int]
    has_codes: bool


@dataclass(frozen=True)
class Dialect:
    """What the start of a file shows of its lines. The `wordy` columns begin with no number."""

    separator: str
    padded: bool
    header: Header
    header_line: str
    decimal: str | None
    wordy: Collection[int]

    def parse(self, lines: bytes, **options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(lines),
            sep=self.separator,
            header=None,
            skipinitialspace=self.padded,
            skip_blank_lines=False,
            keep_default_na=False,
            **options,
        )


def read_regular(
    data: bytes, span: slice, dialect: Dialect, first_row: int, keeps_text: Callable[[str], bool]
) -> Body | None:
    """The body in the lines `data[span]`, from `first_row` on, or None if they are not regular."""
    labels = dialect.header.labels
    spans = list(_cut(data, span, max(CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * len(labels))))
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        read = parallel_map(lambda span: _read_chunk(dialect, data[span]), spans)
    if len(chunks := list(filter(None, read))) < max(len(spans), 1):
        return None
    uses = Counter(labels)  # A blank or repeated label is not its column's name.
    texts = {j for j, name in enumerate(labels) if not name or uses[name] > 1 or keeps_text(name)}
    texts = texts.union(*(chunk.lossy for chunk in chunks))
    texts |= {j for chunk in chunks for j, cells in enumerate(chunk.columns) if _is_text(cells)}
    if any(chunk.has_codes for chunk in chunks):
        texts |= set.intersection(*(chunk.whole for chunk in chunks))
    parallel_map(
        lambda pair: _restore_text(dialect, data, *pair, texts),
        list(zip(spans, chunks, strict=True)),
    )
    columns = parallel_map(partial(_joined, chunks), range(len(labels)))
    kept = {
        j: label for j, label in enumerate(labels) if label or not all(map(is_blank, columns[j]))
    }
    rows = np.arange(first_row, first_row + len(columns[0]))
    return Body(kept, {j: columns[j] for j in kept}, rows, [])


def _cut(data: bytes, span: slice, size: int) -> Iterator[slice]:
    start = span.start
    while start < span.stop:
        stop = data.find(b"\n", start + size, span.stop) + 1 or span.stop
        yield slice(start, stop)
        start = stop


def _read_chunk(dialect: Dialect, lines: bytes) -> _Chunk | None:
    if b"\x00" in lines:
        return None
    width = len(dialect.header.labels)
    gaps = {j: [] if j in dialect.wordy else _COMMON_GAPS for j in range(width)}
    try:
        frame = dialect.parse(
            lines, na_values=gaps, decimal=dialect.decimal or ".", **_EXACT_FLOATS
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, OverflowError):
        return None
    columns = [c.to_numpy() if c.dtype.kind in "if" else c for _, c in frame.items()]
    if len(columns) != width or _has_empty_row(columns) or not _is_regular(dialect, lines, columns):
        return None
    lossy = {j for j, cells in enumerate(columns) if _is_lossy(cells, dialect.decimal)}
    whole = {j for j, cells in enumerate(columns) if _is_whole(cells)}
    return _Chunk(
        columns, lossy, whole, bool(whole) and _has_leading_zero(lines, dialect.separator)
    )


def _is_regular(dialect: Dialect, lines: bytes, columns: list[Cells]) -> bool:
    """Whether each line is one row of data, with all its cells."""
    count, quoted, last = len(columns[0]), b'"' in lines, columns[-1]
    if quoted and _count(lines, "\n") + (not lines.endswith(b"\n")) != count:
        return False
    # A repeat of the header would have put a word into a column of numbers.
    pairs = zip(dialect.header.labels, columns, strict=True)
    if not any(cells.dtype.kind in "if" and cell_kind(label) == "word" for label, cells in pairs):
        repeat = re.escape(dialect.header_line.rstrip("\n").encode())
        if re.search(rb"\n%s\r?\n" % repeat, b"\n%s\n" % lines):
            return False
    # pandas pads short rows in silence, which leaves a gap in the last column.
    if not (pd.isna(last).any() or (last.dtype.kind == "O" and (last == "").any())):
        return True
    unquoted = re.sub(rb'"[^"]*"', b"", lines) if quoted else lines
    return _count(unquoted, dialect.separator) == count * (len(columns) - 1)


def _count(lines: bytes, char: str) -> int:
    """Unlike `bytes.count`, this lets other threads run."""
    return int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord(char)))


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
        opens = (chars[:-2] <= ord('"')) | (chars[:-2] == mark)
        found = np.flatnonzero(opens & (chars[1:-1] == ord("0")) & (chars[2:] - np.uint8(48) < 10))
        after = everything.take(start + found + 3, mode="clip")
        if len(found) and not np.isin(after, list(b":/-.")).all():
            return True
    return False


def _is_text(cells: Cells) -> bool:
    return cells.dtype == "str" and not cells.hasnans


def _is_lossy(cells: Cells, decimal: str | None) -> bool:
    if isinstance(cells, pd.Series):
        return not _is_text(cells)
    return cells.dtype.kind == "f" and (decimal is None or bool(np.isinf(cells).any()))


def _is_whole(cells: Cells) -> bool:
    if cells.dtype.kind != "f":
        return cells.dtype.kind == "i"
    return not any((some > np.floor(some)).any() for some in (cells[:100], cells))


def _restore_text(
    dialect: Dialect, data: bytes, span: slice, chunk: _Chunk, texts: set[int]
) -> None:
    if again := [j for j in sorted(texts) if not _is_text(chunk.columns[j])]:
        for j, cells in dialect.parse(
            data[span], usecols=again, dtype=object, na_filter=False
        ).items():
            chunk.columns[j] = cells.to_numpy()


def _joined(chunks: list[_Chunk], j: int) -> Cells:
    pieces = [chunk.columns[j] for chunk in chunks]
    if all(isinstance(piece, pd.Series) for piece in pieces):
        return pd.concat(pieces, ignore_index=True)
    return np.concatenate(pieces)
