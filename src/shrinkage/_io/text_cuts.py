"""Cutting delimited text between records, as it streams by or at places in a file."""

import codecs
import io
import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

from shrinkage._core.data.cluster import OnCluster
from shrinkage._errors import InputError
from shrinkage._io.table_bytes import GZIP_START, opened

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# A quote still open after this many pieces was never meant as one. The reader then names its row.
_LONGEST_RECORD = 4
ANY_SEPARATOR = b",;\t| "


@dataclass(frozen=True)
class Cut:
    """Whole records, from line `row` on."""

    data: bytes
    row: int
    last: bool


def whole_records(data: bytes, openers: bytes) -> int:
    """The length of the complete records. A quote opens a cell only after one of the `openers`."""
    end = data.rfind(b"\n") + 1
    if b'"' not in data:
        return end
    inside = b"[^\n" + re.escape(openers) + b"]"
    closed = re.compile(
        rb'(?:[^"]*+(?:(?<=%s)"|"[^"]*+(?:""[^"]*+)*+"))*+[^"]*+' % inside, re.DOTALL
    )
    while (match := closed.match(data, 0, end)) and match.end() < end:
        end = data.rfind(b"\n", 0, match.end()) + 1
    return end


def streamed_cuts(path: Path, size: int, openers: bytes) -> Generator[Cut, None, None]:
    """The last is never short, so that it shows what its totals or footnotes follow."""
    with opened(path) as stream:
        wide = stream.read(2) in _WIDE_MARKS
        stream.seek(0)
        # Latin-1 passes bytes through, and leaves their meaning to the reader of each cut.
        text = io.TextIOWrapper(stream, "utf_16" if wide else "latin_1", "replace")
        blocks = iter(lambda: text.read(size).encode("utf_8" if wide else "latin_1"), b"")
        data, row = next(blocks, b""), 1
        for following in blocks:
            if 2 * len(following) > size:
                end = whole_records(data, openers)
                if end or len(data) > _LONGEST_RECORD * size:
                    whole, data = (data[:end], data[end:]) if end else (data, b"")
                    yield Cut(whole, row, last=False)
                    row += whole.count(b"\n")
            data += following
        yield Cut(data, row, last=True)


@dataclass(frozen=True)
class Span:
    """Bytes of a file, which a worker reads for itself."""

    path: Path
    start: int
    stop: int
    row: int = 1
    last: bool = False

    def cut(self) -> Cut:
        with opened(self.path) as stream:
            stream.seek(self.start)
            return Cut(stream.read(self.stop - self.start), self.row, self.last)


def _measure(openers: bytes, size: int, span: Span) -> tuple[int, int]:
    """Where the complete records end, and their lines, if the span starts at a record."""
    data = span.cut().data
    end = len(data) if span.last else whole_records(data, openers)
    end = end or len(data) * (len(data) > _LONGEST_RECORD * size)
    return span.start + end, data.count(b"\n", 0, end)


def spans_on_cluster(path: Path, size: int, openers: bytes) -> tuple[list[Span], int]:
    """Also the number of lines. Workers count them, and move any cut that is within a quote."""
    with path.open("rb") as stream:
        start, total = stream.read(2**20), path.stat().st_size
        if start.startswith((GZIP_START, *_WIDE_MARKS)) or (b"\r" in start and b"\n" not in start):
            raise InputError(
                "Workers cannot share a file that is gzipped, in UTF-16 or without line feeds. "
                "Save it as plain CSV in UTF-8 or as Parquet, or leave out --scheduler."
            )
        guesses = [
            stream.seek(at) + len(stream.readline()) for at in range(size, total - size, size)
        ]
    stops = sorted({*guesses, total})
    starts, found = [0, *stops[:-1]], dict[Span, tuple[int, int]]()
    while True:
        spans = [Span(path, a, b, last=b == total) for a, b in zip(starts, stops, strict=True)]
        if not (fresh := [span for span in spans if span not in found]):
            break
        measured = OnCluster.of(fresh).map(partial(_measure, openers, size))
        found.update(zip(fresh, measured.reduce(lambda one: [one], list.__add__), strict=True))
        starts = [0, *(found[span][0] for span in spans[:-1])]
    rows = list(accumulate((found[span][1] for span in spans), initial=1))
    places = zip(spans, pairwise([*starts, total]), rows, strict=False)
    return [replace(span, stop=b, row=row) for span, (a, b), row in places if a < b], rows[-1] - 1
