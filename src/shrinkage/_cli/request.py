"""What `predict` does for any model: check its files, read its inputs, and write its results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from shrinkage._cli.console import Outcome
from shrinkage._cli.outputs import check_file, streams_to, write_results
from shrinkage._cli.parts import PartResult, parts_of, write_parts
from shrinkage._cli.source import KeptColumns, Source, expand, require_present, transpose_advice
from shrinkage._io.clips import is_clip
from shrinkage._io.csv_output import CsvStyle, write_csv
from shrinkage._io.parts import TableParts
from shrinkage._io.reader import Table, TableReader
from shrinkage._io.sample import with_day_orders
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames
from shrinkage._utils.errors import InputError
from shrinkage._utils.progress import progress_callback

# The sentences and the facts of an `Outcome`.
Summary = tuple[list[str], dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """The columns that a model reads by name, of which it cannot do without the `required`.

    A model with no `formats` takes every column, in order.
    """

    formats: Mapping[str, ColumnFormat]
    required: Sequence[str]

    def wanted(self) -> Callable[[str], bool]:
        known = ColumnNames(self.formats)
        return lambda name: not self.formats or bool(known.matches(name))

    def read(self, source: Source) -> Table:
        table = source.read(known=self.formats, wanted=self.wanted())
        headers = ColumnNames(table.frame.columns)
        missing = [name for name in self.required if not headers.matches(name)]
        if 2 * len(missing) > len(self.required) and (advice := transpose_advice(table, missing)):
            raise InputError(f"{source.path}: The model's inputs were not found. {advice}")
        return table

    def reader(self, parts: TableParts, copied: Sequence[str] | None) -> TableReader:
        """It keeps the text of the `copied` columns, or with None of all."""
        ColumnNames(parts.names).find_inputs(self.required)
        reader = TableReader(parts.options, self.formats, self.wanted(), copied)
        return with_day_orders(parts, reader)


@dataclass(frozen=True)
class RowJob:
    """A job that treats each row alone, and so can take a table in parts.

    `summary` takes the sums of what `apply` returns. A row is encoded as `n_features`, if it is.
    """

    inputs: Inputs
    apply: Callable[[Table], PartResult]
    summary: Callable[[dict[str, Any]], Summary]
    n_features: int = 0


@dataclass(frozen=True)
class Request:
    """The arguments of `predict` that mean the same for every model."""

    model_path: Path
    source: Source
    out: Path | None
    keep: Sequence[str]
    flags: Path | None
    as_json: bool

    def check_source(self, job: str, takes_pictures: bool) -> None:
        model, data = self.model_path, self.source.path
        if self.flags and job != "clean":
            raise InputError(f"--flags is for a model that cleans tables, and {model} does not.")
        require_present(data)
        if takes_pictures != is_clip(data):
            kind = "a video or a folder of images" if takes_pictures else "a table"
            raise InputError(f"{model} takes {kind}, and {data} is not one.")
        if takes_pictures:
            self.source.refuse_table_flags(keep=self.keep)

    def check_outputs(self, job: str) -> None:
        if self.out:
            check_file(self.out, job)
        if self.flags:
            check_file(self.flags, "flags", "--flags")

    @contextmanager
    def parts(self, possible: bool = True) -> Iterator[TableParts | None]:
        """The table in parts, or None if it is to be read whole."""
        possible = possible and bool(self.out or not self.as_json)
        if self.source.scheduler is not None and not possible:
            raise InputError("--scheduler takes no denoiser, and with --json it needs --out.")
        with parts_of(self.source, possible) as parts:
            yield parts

    def read_whole(self, inputs: Inputs) -> tuple[Table, KeptColumns]:
        kept = KeptColumns.of(self.source, table := inputs.read(self.source), self.keep)
        progress_callback()("Applying the model")
        return table.noting(kept.notes), kept

    def written(self, outcome: Outcome, flagged: pd.DataFrame | None = None) -> Outcome:
        """Without `out`, the outcome keeps its table, for standard output."""
        writers = {self.flags: partial(write_csv, flagged)} if self.flags else {}
        if self.out:
            results = partial(write_csv, outcome.table, copy_of=outcome.copy_of)
            writers, outcome = {self.out: results, **writers}, replace(outcome, table=None)
        write_results(writers)
        return replace(outcome, files=list(writers))

    def row_by_row(self, job: RowJob) -> Outcome:
        with self.parts() as parts:
            if parts is not None:
                with self.source.named_in_errors():
                    return self._part_by_part(job, parts)
        table, kept = self.read_whole(job.inputs)
        with self.source.named_in_errors(table):
            (results,), sums, notes = _after_kept(job, kept, table)
        notes = [*table.notes, *notes]
        return self.written(Outcome(*job.summary(sums), notes, table=results, about=table))

    def _part_by_part(self, job: RowJob, parts: TableParts) -> Outcome:
        kept = KeptColumns(expand(self.keep, parts.names, "--keep"))
        reader = job.inputs.reader(parts, kept.names)
        tables = (parts.for_features(job.n_features) if job.n_features else parts).tables(reader)
        with streams_to([self.out]) as (stream,):
            apply = partial(_after_kept, job, kept)
            sums, remarks = write_parts(tables, apply, [(CsvStyle(), stream)])
        files = [self.out] if self.out else []
        return Outcome(*job.summary(sums), remarks.notes, files, printed=not self.out)


def _after_kept(job: RowJob, kept: KeptColumns, table: Table) -> PartResult:
    result = job.apply(table)
    return result._replace(frames=[kept.before(result.frames[0], table)])
