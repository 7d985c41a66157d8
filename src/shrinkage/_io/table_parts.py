"""A CSV or Parquet table as consecutive parts, streamed here or read by a cluster's workers."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shrinkage._cells.spelling import Hints
from shrinkage._core.cluster import OnCluster
from shrinkage._core.pieces import Pieces, Streamed
from shrinkage._errors import InputError
from shrinkage._io.table_binary import PARQUET_START, WORKBOOK_STARTS, parquet_body, parquet_file
from shrinkage._io.table_body import Body, whole_body
from shrinkage._io.table_bytes import GZIP_START, opened, parquet_parts
from shrinkage._io.table_delimited import Layout, decode
from shrinkage._io.table_header import name_columns
from shrinkage._io.tables import Reader, numbered
from shrinkage._io.text_cuts import ANY_SEPARATOR, Cut, Span, spans_on_cluster, streamed_cuts

PART_BYTES = 2**24
_GZIP_RATIO = 4

KeepsText = Callable[[str], bool]


@dataclass(frozen=True)
class TableParts:
    """`read` turns each of the `raw` pieces into a body. `most_rows` is None if not yet known."""

    first: Body
    raw: Pieces
    read: Callable[[KeepsText, Any], Body | None]
    most_rows: int | None
    flags: Hints

    @property
    def names(self) -> list[str]:
        return name_columns(self.first.labels)[0]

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


def open_parts(path: Path, flags: Hints, on_cluster: bool) -> TableParts:
    path = path.absolute()
    if path.is_dir():
        return _parquet(parquet_parts(path), flags, on_cluster)
    with opened(path) as stream:
        is_parquet = stream.read(4) == PARQUET_START
    return _parquet([path], flags, on_cluster) if is_parquet else _text(path, flags, on_cluster)


def _text(path: Path, flags: Hints, on_cluster: bool) -> TableParts:
    size = PART_BYTES
    with closing(streamed_cuts(path, size, ANY_SEPARATOR)) as cuts:
        cut = next(cuts)
    layout = Layout.of(content := decode(cut.data), flags.decimal)
    first = whole_body(layout.header, layout.read(content, 1, lambda label: False, cut.last))
    read = partial(_read_cut, layout, first.labels)
    openers = layout.separator.encode() + b" " * layout.padded
    if not on_cluster:
        return TableParts(
            first, Streamed(partial(streamed_cuts, path, size, openers)), read, None, flags
        )
    spans, lines = spans_on_cluster(path, size, openers)
    return TableParts(first, OnCluster.of(spans).map(Span.cut), read, lines, flags)


def _read_cut(
    layout: Layout, labels: dict[int, str], keeps_text: KeepsText, cut: Cut
) -> Body | None:
    """With the columns of the first part, in which unnamed ones may have been blank."""
    body = layout.read(decode(cut.data, start=False), cut.row, keeps_text, cut.last)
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
        notes=layout.header.notes * (cut.row == 1) + body.notes,
        originals=originals and (lambda: filled(originals())),
    )


@dataclass(frozen=True)
class _Groups:
    """Some row groups of a Parquet file, which hold the table's rows from `row` on."""

    path: Path
    numbers: list[int]
    row: int

    def batches(self, rows: int) -> Iterator[tuple[Any, int]]:
        row = self.row
        with parquet_file(self.path) as file:
            for batch in file.iter_batches(rows, self.numbers, use_threads=False):
                yield batch, row
                row += batch.num_rows

    def whole(self) -> tuple[Any, int]:
        with parquet_file(self.path) as file:
            return file.read_row_groups(self.numbers, use_threads=False), self.row


def _parquet(paths: list[Path], flags: Hints, on_cluster: bool) -> TableParts:
    runs, row, names = list[_Groups](), 1, None
    for path in paths:
        with parquet_file(path) as file:
            if (names := names or file.schema_arrow.names) != file.schema_arrow.names:
                raise InputError(f"{path.name} has other columns than {paths[0].name}.")
            size = max(PART_BYTES // (8 * len(names) or 1), 1)
            for number in range(file.num_row_groups):
                if count := file.metadata.row_group(number).num_rows:
                    if not runs or runs[-1].path != path or row + count - runs[-1].row > size:
                        runs.append(_Groups(path, [], row))
                    runs[-1].numbers.append(number)
                    row += count
    if not runs:
        raise InputError("The table has no rows. Export it again.")

    def batches() -> Iterator[tuple[Any, int]]:
        for run in runs:
            yield from run.batches(size)

    raw = OnCluster.of(runs).map(_Groups.whole) if on_cluster else Streamed(batches)
    return TableParts(_read_batch(None, next(batches())), raw, _read_batch, row - 1, flags)


def _read_batch(keeps_text: KeepsText | None, batch: tuple[Any, int]) -> Body:
    frame = batch[0].to_pandas()
    # An index that the file only describes would be there in some parts and not in others.
    stored = set(frame.index.names) <= set(batch[0].schema.names)
    return parquet_body(frame if stored else frame.reset_index(drop=True), batch[1])
