"""A CSV or Parquet table as consecutive parts, streamed here or read by a cluster's workers."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shrinkage._cells.spelling import Hints
from shrinkage._core.data.cluster import OnCluster
from shrinkage._core.data.pieces import Pieces, Streamed
from shrinkage._errors import InputError
from shrinkage._io.parquet_cuts import Run, body_of, runs_of
from shrinkage._io.table_binary import PARQUET_START, WORKBOOK_STARTS, parquet_file
from shrinkage._io.table_body import Body, whole_body
from shrinkage._io.table_bytes import GZIP_START, opened, parquet_parts
from shrinkage._io.table_delimited import Layout
from shrinkage._io.table_header import name_columns
from shrinkage._io.table_reader import Reader, numbered
from shrinkage._io.text_cuts import ANY_SEPARATOR, Cut, Span, spans_on_cluster, streamed_cuts

PART_BYTES = 2**24
_GZIP_RATIO = 4
_MOST_FEATURE_CELLS = 2**22

KeepsText = Callable[[str], bool]
Read = Callable[[KeepsText, Any], Body | None]


@dataclass(frozen=True)
class TableParts:
    """`read` turns each of the `raw` pieces into a body. `most_rows` is None if not yet known."""

    first: Body
    raw: Pieces
    read: Read
    most_rows: int | None
    flags: Hints
    reopen: Callable[[Hints, bool, float], "TableParts"]

    @property
    def names(self) -> list[str]:
        return name_columns(self.first.labels)[0]

    def for_features(self, width: int) -> "TableParts":
        """Cut finer if need be, since a cell of text can become hundreds of features."""
        share = _MOST_FEATURE_CELLS / (len(self.first.rows) * width)
        return (
            self if share >= 1 else self.reopen(self.flags, isinstance(self.raw, OnCluster), share)
        )

    def tables(self, reader: Reader) -> Pieces:
        bodies = self.raw.map(partial(self.read, reader.keeps_text))
        return bodies.map(lambda body: numbered(reader.table(body)))


def whole_size(path: Path) -> float | None:
    """About how many bytes the table holds. None if it can only be read whole, or once."""
    if path.is_dir():
        return np.inf if parquet_parts(path) else None
    if not path.is_file():
        return None
    with opened(path) as stream:
        start = stream.read(4)
    with path.open("rb") as stream:
        zipped = stream.read(2) == GZIP_START
    if start == PARQUET_START and not zipped:
        with parquet_file(path) as file:
            return max(8 * file.metadata.num_rows * file.metadata.num_columns, path.stat().st_size)
    if start.startswith((PARQUET_START, *WORKBOOK_STARTS)):
        return None
    return path.stat().st_size * (_GZIP_RATIO if zipped else 1)


def open_parts(path: Path, flags: Hints, on_cluster: bool, share: float = 1.0) -> TableParts:
    """Parts have this `share` of their usual size."""
    path, size = path.absolute(), int(share * PART_BYTES)
    if not (is_parquet := path.is_dir()):
        with opened(path) as stream:
            is_parquet = stream.read(4) == PARQUET_START
    cutter = _parquet if is_parquet else partial(_text, flags)
    return TableParts(*cutter(path, size, on_cluster), flags, partial(open_parts, path))


def _text(
    flags: Hints, path: Path, size: int, on_cluster: bool
) -> tuple[Body, Pieces, Read, int | None]:
    with closing(streamed_cuts(path, size, ANY_SEPARATOR)) as cuts:
        cut = next(cuts)
    layout = Layout.of(cut.data, flags)
    first = whole_body(
        layout.dialect.header, layout.read(cut.data, 1, lambda label: False, cut.last)
    )
    read = partial(_read_cut, layout, first.labels)
    openers = layout.dialect.separator.encode() + b" " * layout.dialect.padded
    if not on_cluster:
        return first, Streamed(partial(streamed_cuts, path, size, openers)), read, None
    spans, lines = spans_on_cluster(path, size, openers)
    return first, OnCluster.of(spans).map(Span.cut), read, lines


def _read_cut(
    layout: Layout, labels: dict[int, str], keeps_text: KeepsText, cut: Cut
) -> Body | None:
    """With the columns of the first part, in which unnamed ones may have been blank."""
    body = layout.read(cut.data, cut.row, keeps_text, cut.last)
    if body is None:
        return None
    if late := body.labels.keys() - labels.keys():
        raise InputError(
            f"Column {min(late) + 1} has no name and starts empty, but has cells between rows "
            f"{body.rows[0]} and {body.rows[-1]}. Give it a name in the header."
        )
    blank, originals = np.full(len(body.rows), "", object), body.originals

    def filled(columns: dict[int, Any]) -> dict[int, Any]:
        return {j: columns.get(j, blank) for j in labels}

    return replace(
        body,
        labels=labels,
        columns=filled(body.columns),
        notes=layout.dialect.header.notes * (cut.row == 1) + body.notes,
        originals=originals and (lambda: filled(originals())),
    )


def _parquet(path: Path, size: int, on_cluster: bool) -> tuple[Body, Pieces, Read, int | None]:
    runs, rows = runs_of(path, size)

    def batches() -> Iterator[tuple[Any, Run]]:
        for run in runs:
            yield from run.batches(rows)

    raw: Pieces = Streamed(batches)
    if on_cluster:
        raw = OnCluster.of([cut for run in runs for cut in run.cuts(rows)]).map(Run.whole)
    count = sum(run.count for run in runs)
    return body_of(*next(batches())), raw, lambda keeps_text, batch: body_of(*batch), count
