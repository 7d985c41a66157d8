"""A fitted cleaner applied to a table, whole or in parts, for `clean` and for `predict`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import pandas as pd
from numpy.typing import NDArray

from shrinkage._cli.clean_summary import (
    event_facts,
    event_sentences,
    repair_facts,
    repair_notes,
    repair_sentences,
)
from shrinkage._cli.parts import PartResult, write_parts
from shrinkage._decomposition.robust_pca import outlier_scores_of
from shrinkage._faults.events import Event
from shrinkage._io.csv_output import CsvStyle
from shrinkage._io.parts import TableParts
from shrinkage._io.reader import Table, TableReader
from shrinkage._measurements.clock import Clock, in_order
from shrinkage._measurements.columns import MaskedColumns, input_schema_of, with_feature_names
from shrinkage._measurements.findings import Findings, events_table
from shrinkage._measurements.log import Block, Log, in_time_order, timed_rows
from shrinkage._measurements.repairs import Repairs
from shrinkage._utils.errors import InputError
from shrinkage._utils.progress import progress_callback

# Rule of thumb: each cell of a part becomes a string, ten times its size, so parts are cut finer.
PART_FACTOR = 0.25
ROWS_ALONE = "Each row was judged alone, with no search for faults that last"


@dataclass(frozen=True)
class Cleaned:
    """What was found. The `log` is as it stands at the table's end, or None with no clock."""

    model: Any
    facts: dict[str, Any]
    notes: list[str]
    findings: Findings
    found: Sequence[Event]
    log: Log | None
    repairs: Repairs | None = None

    @property
    def events(self) -> pd.DataFrame | None:
        if self.log is None:
            return None
        columns = self.repairs.columns if self.repairs else input_schema_of(self.model).columns
        return events_table(self.found, self.findings.spans, self.log.clock, columns)

    def summary(self) -> tuple[list[str], list[str], dict[str, Any]]:
        """The sentences on cells and rows, those on events, and the facts of both."""
        events, rules = self.events, input_schema_of(self.model).rules
        cells = repair_sentences(self.facts, self.repairs)
        return cells, event_sentences(events, rules), self.facts | event_facts(events)


def clean_whole(
    model: Any, table: Table, inputs: MaskedColumns, fitted: bool = False
) -> tuple[Cleaned, Repairs, pd.DataFrame]:
    """With the repairs, and the flagged cells. `fitted` says that the model learned this table."""
    log, notes = _log_for(model, list(table.frame.columns))
    events: list[Event] = []
    if log:
        block = in_time_order(log.clock.times(table.frame), inputs.frame.to_numpy())
        events, log = _follow(model, log, [block], fitted)
    repairs = Repairs.of(model, table, inputs, events, fitted)
    flags, notes = repairs.flags(), [*notes, *repair_notes(repairs)]
    findings = Findings.of(repairs, flags)
    return (
        Cleaned(model, repair_facts(repairs), notes, findings, events, log, repairs),
        repairs,
        flags,
    )


def clean_parts(
    model: Any,
    parts: TableParts,
    reader: TableReader,
    streams: Sequence[BinaryIO],
    fitted: bool = False,
) -> Cleaned:
    """One pass finds the events, and another writes.

    The `streams` take the cleaned rows and, if there are more, the flags, the rows' scores and
    the filled cells.
    """
    log, notes = _log_for(model, parts.names)
    events: list[Event] = []
    if log:
        progress_callback()("Searching for faults that last")
        numbers = TableReader(reader.options, reader.known, reader.wanted, ())
        blocks = parts.tables(numbers).map(partial(_block, model, log.clock))
        try:
            events, log = _follow(model, log, filter(None, blocks), fitted)
        except _UnorderedError:
            notes.append(f"{ROWS_ALONE}: a file this large must be sorted by {log.clock.name}.")
            log = None
    styles = CsvStyle.of(reader.table(parts.first)), CsvStyle(), CsvStyle(), CsvStyle()
    outputs = list(zip(styles, streams, strict=False))
    work = partial(_clean_part, model, events, fitted)
    sums, remarks = write_parts(parts.tables(reader), work, outputs)
    findings, facts = sums.pop("findings"), sums | {"columns": model.n_features_in_}
    return Cleaned(model, facts, [*remarks.notes, *notes], findings, events, log)


class _UnorderedError(InputError):
    """The rows of a part are not in the order of their times."""


def _log_for(model: Any, names: Sequence[str]) -> tuple[Log | None, list[str]]:
    """The model's log, unless these columns lack its clock, and then a note."""
    log = input_schema_of(model).rules.log
    if log and not log.clock.is_in(names):
        return None, [f"{ROWS_ALONE}: the clock, {log.clock.name}, is missing."]
    return log, []


def _follow(model: Any, log: Log, blocks: Iterable[Block], fitted: bool) -> tuple[list[Event], Log]:
    def wrong(X: NDArray) -> NDArray:
        return outlier_scores_of(model, with_feature_names(model, X), fitted).wrong

    return log.follow(blocks, input_schema_of(model).rules.threshold, wrong)


def _block(model: Any, clock: Clock, table: Table) -> Block:
    X = MaskedColumns.for_model(model, table).frame.to_numpy()
    if not in_order(times := clock.times(table.frame)):
        raise _UnorderedError
    return timed_rows(times, X)


def _clean_part(model: Any, events: Sequence[Event], fitted: bool, table: Table) -> PartResult:
    repairs = Repairs.of(model, table, MaskedColumns.for_model(model, table), events, fitted)
    frames = repairs.cleaned(), repairs.flags(), repairs.rows(), repairs.fillings()
    sums = repair_facts(repairs) | {"findings": Findings.of(repairs, frames[1])}
    return PartResult(frames, sums, repair_notes(repairs))
