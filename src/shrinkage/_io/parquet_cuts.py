"""Cutting a Parquet file, or a folder of them, into runs of rows."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from shrinkage._core.base.arrays import spans
from shrinkage._errors import InputError
from shrinkage._io.table_binary import arrow_frame, parquet_body, parquet_file
from shrinkage._io.table_body import Body
from shrinkage._io.table_bytes import parquet_parts

# To reach rows within a row group, a worker must decode those before them. So its cuts are long.
_WORKER_STRETCH = 4


@dataclass(frozen=True)
class Run:
    """`count` rows of some row groups of a file, after the first `skip`.

    The groups start at `row` of the table and at `offset` in the file. `keys` are the columns that
    the folders above the file give, as in site=north.
    """

    path: Path
    names: list[str]
    keys: dict[str, str]
    numbers: list[int]
    row: int
    offset: int
    count: int = 0
    skip: int = 0

    def batches(self, rows: int) -> Generator[tuple[Any, "Run"], None, None]:
        skip = 0
        with parquet_file(self.path) as file:
            for batch in file.iter_batches(rows, self.numbers, use_threads=False):
                yield batch, replace(self, count=batch.num_rows, skip=skip)
                skip += batch.num_rows

    def cuts(self, rows: int) -> list["Run"]:
        cuts = spans(self.count, _WORKER_STRETCH * rows)
        return [replace(self, count=min(c.stop, self.count) - c.start, skip=c.start) for c in cuts]

    def whole(self) -> tuple[Any, "Run"]:
        import pyarrow

        found = []
        with closing(self.batches(min(self.count, 2**16))) as batches:
            for batch, place in batches:
                if (start := max(self.skip - place.skip, 0)) < place.count:
                    found.append(batch.slice(start))
                if place.skip + place.count >= self.skip + self.count:
                    break
        return pyarrow.Table.from_batches(found).slice(0, self.count), self


def runs_of(path: Path, part_bytes: int) -> tuple[list[Run], int]:
    """Also the rows that make a part. Only a single row group is ever longer."""
    runs, row, first = list[Run](), 1, None
    for part in parquet_parts(path) if path.is_dir() else [path]:
        folders = part.relative_to(path).parts[:-1]
        pairs = (name.split("=", 1) for name in folders if "=" in name)
        keys = {unquote(key): unquote(value) for key, value in pairs}
        with parquet_file(part) as file:
            names, start = file.schema_arrow.names, row
            first = first or Run(part, names, keys, [], row, 0)
            if (sorted(names), list(keys)) != (sorted(first.names), list(first.keys)):
                raise InputError(f"{part} has other columns than {first.path}.")
            size = max(part_bytes // (8 * len(names) or 1), 1)
            for number in range(file.num_row_groups):
                if count := file.metadata.row_group(number).num_rows:
                    if row == start or runs[-1].count + count > size:
                        runs.append(Run(part, first.names, keys, [], row, row - start))
                    last = runs[-1]
                    runs[-1] = replace(
                        last, numbers=[*last.numbers, number], count=last.count + count
                    )
                    row += count
    if not runs:
        raise InputError("The table has no rows. Export it again.")
    return runs, size


def body_of(batch: Any, run: Run) -> Body:
    frame, notes = arrow_frame(
        batch if batch.schema.names == run.names else batch.select(run.names)
    )
    # The file only describes an index that counts, and a batch does not know where it stands.
    for index in (batch.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            counted = index["start"] + index["step"] * (
                run.offset + run.skip + np.arange(run.count)
            )
            frame.index = pd.Index(counted, name=index["name"])
    for name, value in run.keys.items():
        if name not in frame:
            frame[name] = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
    return parquet_body(frame, notes, run.row + run.skip)
