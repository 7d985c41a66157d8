"""One pass over a table in parts, for a sample that shows what every column can hold."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cells.remarks import Remarks
from shrinkage._cells.text import GAPS
from shrinkage._core.arrays import Host
from shrinkage._io.table_body import Body
from shrinkage._io.table_parts import TableParts
from shrinkage._io.tables import Reader, Table, numbered

MOST_ROWS = 50_000
_MOST_CELLS = 2**22
_FEWEST_ROWS = 1000
_MOST_LEVELS, _MOST_CODES = 1000, 100


@dataclass(frozen=True)
class Survey:
    """`counts` are the rows of each part. `whole`: the sample is the table."""

    sample: Table
    counts: list[int]

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def whole(self) -> bool:
        return len(self.sample.frame) == self.count


def _row_draws(rows: Host) -> Host:
    """A number in [0, 1) for each row that does not depend on how the file was cut."""
    return pd.util.hash_array(rows.astype(np.uint64)) / 2.0**64


def survey(parts: TableParts, reader: Reader) -> Survey:
    """Random rows, and those that first show each column's extremes, gaps and categories."""
    most = min(max(_MOST_CELLS // len(parts.names), _FEWEST_ROWS), MOST_ROWS)
    # Where the size is known, no part sends more than its share.
    share = 1.2 * most / (parts.most_rows or 1)
    read = [
        j for j, name in zip(parts.first.labels, parts.names, strict=True) if reader.wants(name)
    ]
    thinned, reading = partial(_thinned, most, share, read), partial(parts.read, reader.keeps_text)

    def merge(one: tuple[Any, list[int]], other: tuple[Any, list[int]]) -> tuple[Any, list[int]]:
        both = one[0] and other[0] and thinned(_joined(one[0], other[0]))
        return both or one[0] or other[0], one[1] + other[1]

    def of_part(raw: Any) -> tuple[Body | None, list[int]]:
        body = reading(raw)
        return (thinned(body), [len(body.rows)]) if body else (None, [0])

    body, counts = parts.raw.reduce(of_part, merge)
    sample = numbered(reader.table(body))
    return Survey(replace(sample, stands_for=sum(counts) / len(body.rows)), counts)


def _thinned(most: int, share: float, read: list[int], body: Body) -> Body:
    draws = _row_draws(body.rows)
    if len(draws) > most:
        share = min(share, np.partition(draws, most)[most])
    chosen = draws < share
    for j in () if chosen.all() else read:
        chosen[_telling_rows(body.columns[j])] = True
    columns = {j: cells[chosen] for j, cells in body.columns.items()}
    return replace(body, columns=columns, rows=body.rows[chosen], originals=None)


def _telling_rows(cells: Host | pd.Series) -> Host:
    gaps, rows = np.asarray(pd.isna(cells)), list[Host]()
    if gaps.all():
        return np.zeros(1, int)
    if cells.dtype.kind in "iufM":
        values = pd.Series(cells, copy=False)
        rows.append(np.array([values.argmin(), values.argmax()]))
    most = _MOST_LEVELS if cells.dtype.kind == "O" else _MOST_CODES
    if pd.Series(cells[: 2 * most]).nunique() <= most:
        codes = pd.Series(pd.factorize(cells)[0])
        if codes.max() < most:  # Twice each, since a lone example is no category.
            rows.append(np.flatnonzero(codes.groupby(codes).cumcount() < 2))
    if cells.dtype.kind == "O":
        gaps = gaps | pd.Series(cells).isin(GAPS).to_numpy()
    return np.concatenate([*rows, np.flatnonzero(gaps)[:1]])


def _joined(one: Body, other: Body) -> Body:
    def column(j: int) -> Host | pd.Series:
        cells = pd.concat([pd.Series(body.columns[j]) for body in (one, other)], ignore_index=True)
        return cells.to_numpy() if isinstance(one.columns[j], np.ndarray) else cells

    rows = np.concatenate([one.rows, other.rows])
    notes = Remarks.of(one.notes + other.notes, {}).firsts.values()
    return replace(one, columns={j: column(j) for j in one.columns}, rows=rows, notes=list(notes))
