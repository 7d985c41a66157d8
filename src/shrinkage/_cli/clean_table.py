"""`shrinkage clean` on a table: learn a cleaner, apply it, and write what it found."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.estimator import fitted_on
from shrinkage._cli.clean_apply import PART_FACTOR, ROWS_ALONE, Cleaned, clean_parts, clean_whole
from shrinkage._cli.console import Outcome
from shrinkage._cli.outputs import MODEL, REPORT, report_writer, write_all
from shrinkage._cli.parts import LargeTable, parts_of, read_or_survey
from shrinkage._cli.source import Roles, Source
from shrinkage._decomposition.robust_pca import RobustPCA
from shrinkage._decomposition.robust_statistics import OUTLIER_Z
from shrinkage._faults.monitor import MOST_COLUMNS, fit_monitor
from shrinkage._io.csv_output import write_csv
from shrinkage._io.reader import Table, TableReader
from shrinkage._measurements.clock import Clock, find_clock, in_order, objection_to
from shrinkage._measurements.columns import (
    InputSchema,
    MaskedColumns,
    as_floats,
    choose_measurements,
    input_schema_of,
    measurement_names,
    numeric_columns,
    set_input_schema,
)
from shrinkage._measurements.filling import fit_filler
from shrinkage._measurements.log import Block, CleaningRules, Log, in_time_order
from shrinkage._parsing.names import ColumnNames
from shrinkage._persistence.files import write_model
from shrinkage._report.cleaning import cleaning_sections, events_section
from shrinkage._report.page import Page
from shrinkage._utils.arrays import evenly_spaced
from shrinkage._utils.errors import InputError
from shrinkage._utils.progress import progress_callback

_BY_ROW, _EVENTS = ("cleaned.csv", "flags.csv", "rows.csv", "filled.csv"), "events.csv"
_VERB = "Copied without checking"
# Rules of thumb for learning from a long table: the most rows and cells, the fewest rows for each
# column, and the stretches of consecutive rows that show a log's noise.
_MOST_ROWS, _MOST_CELLS, _ROWS_PER_COLUMN, _STRETCHES = 2**15, 2**20, 5, 8


@dataclass(frozen=True)
class CleanOptions:
    """The values of --ignore, --time, --threshold, --flag-only and --device."""

    ignored: Sequence[str] = ()
    time: str | None = None
    threshold: float | None = None
    flag_only: bool = False
    device: str = "cpu"

    def rules(self) -> CleaningRules:
        threshold = OUTLIER_Z if self.threshold is None else self.threshold
        if not 0 < threshold < math.inf:
            raise InputError(f"--threshold must be a score above 0, such as 6, not {threshold:g}.")
        return CleaningRules(threshold, self.flag_only)


def clean_table(source: Source, options: CleanOptions, out: Path | None) -> Outcome:
    rules, folder = options.rules(), source.folder(out, "clean", [*_BY_ROW, MODEL, REPORT])
    with parts_of(source) as parts:
        parts = parts and parts.reopen(PART_FACTOR)
        roles = Roles((), options.ignored, time=options.time)
        table, ignored, large = read_or_survey(source, parts, roles)
        with source.named_in_errors(table):
            named = options.time and ColumnNames(table.frame.columns).find(options.time, "--time")
            if clock := find_clock(table, ignored, named or None):
                folder = source.folder(out, "clean", [*_BY_ROW, _EVENTS, MODEL, REPORT])
                measured = measurement_names(table, ignored, _VERB)[0]
                ignored += [name for name in clock.formats if name in measured]
            inputs, skipped = choose_measurements(table, ignored, _VERB)
            log, remarks = _fit_log(clock, table, inputs, large) if clock else (None, [])
            model = _fit_rows(table, inputs, large, replace(rules, log=log), options.device)
        with folder.drafts() as drafts:
            with source.named_in_errors(table):
                cleaned = _write_rows(model, table, inputs, large, drafts)
            progress_callback()("Writing the report")
            schema = input_schema_of(model)
            set_input_schema(model, replace(schema, rules=replace(rules, log=cleaned.log)))
            read = () if large else table.notes  # Each part has its own.
            notes = [*model.notes_, *read, *skipped, *remarks, *cleaned.notes]
            page = _page(source, table, cleaned, notes)
            writers = {REPORT: report_writer(page, table)}
            writers[MODEL] = partial(write_model, model)
            if (events := cleaned.events) is not None:
                writers[_EVENTS] = partial(write_csv, events)
            write_all(drafts, writers)
    of_cells, of_events, facts = cleaned.summary()
    facts |= {"rank": model.rank_, "gap": model.certificate_.gap}
    files = [path for path in folder.files if path.name != _EVENTS or events is not None]
    return Outcome([*of_cells, *of_events], facts, notes, files, about=table)


def _enough_rows(width: int) -> int:
    return max(min(_MOST_ROWS, _MOST_CELLS // width), _ROWS_PER_COLUMN * width)


def _random_rows(large: LargeTable, width: int) -> NDArray:
    """Positions in the sample, without the rows that were drawn for their extreme values."""
    weights = large.survey.weights
    random = np.flatnonzero(weights == weights.max())
    return random[evenly_spaced(len(random), _enough_rows(width))]


def _fit_rows(
    table: Table, inputs: MaskedColumns, large: LargeTable | None, rules: CleaningRules, device: str
) -> RobustPCA:
    model, frame = RobustPCA(scale=True), inputs.frame
    frame = frame.iloc[_random_rows(large, frame.shape[1])] if large else frame
    model = model.fit(frame) if device == "cpu" else fitted_on(device, model, frame)
    columns = numeric_columns(frame.where(frame == model.cleaned_), table.formats)
    filler, codes = fit_filler(frame.to_numpy(), model.cleaned_, not large), inputs.missing_codes
    schema = InputSchema("clean", columns, missing_codes=codes, rules=rules, filler=filler)
    set_input_schema(model, schema)
    return model


def _fit_log(
    clock: Clock, table: Table, inputs: MaskedColumns, large: LargeTable | None
) -> tuple[Log | None, list[str]]:
    """What is usual in time, or a note on why that cannot be learned."""
    times, X = clock.times(table.frame), inputs.frame.to_numpy()
    if (width := X.shape[1]) > MOST_COLUMNS:
        return None, [f"{ROWS_ALONE}: that takes at most {MOST_COLUMNS:,} columns."]
    progress_callback()("Learning the cycles and the noise")
    if large:
        if not in_order(times):
            raise InputError(f"A file this large must be sorted by its clock, {clock.name}.")
        chosen = _random_rows(large, width)
        sample, stretches = (times[chosen], X[chosen]), _read_stretches(clock, inputs, large)
        if objection := objection_to(stretches[0]):
            return None, [f"{ROWS_ALONE}: {clock.name} is no clock, since {objection}."]
    else:
        times, X = in_time_order(times, X)
        rows = _stretches(len(X), width)
        chosen = np.setdiff1d(evenly_spaced(len(X), _enough_rows(width)), rows)
        sample, stretches = (times[chosen], X[chosen]), (times[rows], X[rows])
    monitor = fit_monitor(*in_time_order(*stretches), clock.seconds > 0, in_time_order(*sample))
    return Log.new(clock, monitor), []


def _stretches(count: int, width: int) -> NDArray:
    """The positions of a few runs of rows from all along a table, or of all its rows."""
    if count <= (wanted := _enough_rows(width)):
        return np.arange(count)
    length = wanted // _STRETCHES
    starts = np.linspace(0, count - length, _STRETCHES).astype(int)
    return (starts[:, None] + np.arange(length)).ravel()


def _read_stretches(clock: Clock, inputs: MaskedColumns, large: LargeTable) -> Block:
    """Only the parts that hold them are parsed."""
    names, parts, counts = list(inputs.given.columns), large.parts, large.survey.counts
    reader, wanted = large.reader([*names, *clock.formats]), _stretches(sum(counts), len(names))
    times, blocks = [], []
    for raw, stop, count in zip(parts.raw, np.cumsum(counts), counts, strict=True):
        rows = wanted[(wanted >= stop - count) & (wanted < stop)] - (stop - count)
        if len(rows) and (body := parts.read(reader.keeps_text, raw)):
            frame = reader.table(body).frame.iloc[rows]
            times.append(clock.times(frame))
            blocks.append(inputs.missing_codes.blanked(as_floats(frame[names]).to_numpy()))
    return np.concatenate(times), np.concatenate(blocks)


def _write_rows(
    model: RobustPCA, table: Table, inputs: MaskedColumns, large: LargeTable | None, drafts: Path
) -> Cleaned:
    """The files that have a line for each row, or for each flagged cell."""
    with ExitStack() as stack:
        streams = [stack.enter_context((drafts / name).open("xb")) for name in _BY_ROW]
        if large:
            log = input_schema_of(model).rules.log
            known = large.reader([*inputs.given.columns, *(log.clock.formats if log else ())]).known
            reader = TableReader(large.parts.options, known, known.__contains__)
            return clean_parts(model, large.parts, reader, streams, fitted=True)
        cleaned, repairs, flags = clean_whole(model, table, inputs, fitted=True)
        progress_callback()("Writing the results")
        write_csv(repairs.cleaned(), streams[0], copy_of=table)
        write_csv(repairs.located(flags), streams[1])
        write_csv(repairs.rows(), streams[2])
        write_csv(repairs.located(repairs.fillings()), streams[3])
        return cleaned


def _page(source: Source, table: Table, cleaned: Cleaned, notes: list[str]) -> Page:
    (checked, *found), of_events, _ = cleaned.summary()
    verdict = [" ".join(found[:2]), *of_events[:1], checked, *found[2:]]
    sections = cleaning_sections(cleaned.model, cleaned.findings, cleaned.repairs)
    if cleaned.log and (events := cleaned.events) is not None and len(events):
        clock = cleaned.log.clock
        sections.insert(0, events_section(events, clock, clock.times(table.frame), cleaned.repairs))
    return Page(f"Cleaning {source.path.name}", verdict, notes, sections)
