"""`shrinkage predict`: whatever a saved model does, done to a new file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from shrinkage._app.clean_frames import predict_clip
from shrinkage._app.codes import codes_of
from shrinkage._app.console import Outcome
from shrinkage._app.denoise import predict_pictures
from shrinkage._app.kept import Kept
from shrinkage._app.measurements import (
    codes_kept_by,
    model_inputs,
    named_inputs,
    readings,
    require_complete,
)
from shrinkage._app.outputs import check_file, spare_inputs, streams_to, write_results
from shrinkage._app.parts import Result, write_parts
from shrinkage._app.predictions import predictions, summary
from shrinkage._app.repairs import Repairs
from shrinkage._app.reports import clean_report, denoise_report
from shrinkage._app.roles import expand
from shrinkage._app.saved import (
    check_kind_of_data,
    check_orientation,
    job_of,
    required_by,
    spellings_of,
    wanted_by,
)
from shrinkage._app.signals import DenoisedTable, bridged
from shrinkage._app.source import Source
from shrinkage._cells.headers import Headers, counted
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.intake import intake_of, pictures_like
from shrinkage._estimators.table import TableModel
from shrinkage._io.atomic import Writer
from shrinkage._io.clips import is_clip, read_pixels
from shrinkage._io.csv_output import Style, write_csv
from shrinkage._io.table_day_order import with_day_orders
from shrinkage._io.table_parts import TableParts
from shrinkage._io.table_reader import Reader, Table
from shrinkage._persistence.files import load
from shrinkage._progress import announcer


def predict_file(
    model_path: Path,
    source: Source,
    out: Path | None,
    keep: Sequence[str],
    coverage: float,
    flags: Path | None = None,
    as_json: bool = False,
) -> Outcome:
    settings.check_coverage(coverage)
    out, flags = (path and path.expanduser() for path in (out, flags))
    if out and flags and out.resolve() == flags.resolve():
        raise InputError("--out and --flags name the same file. Give each its own.")
    for path, flag in ((out, "--out"), (flags, "--flags")):
        if path and path.is_file():
            spare_inputs(path, [model_path, *source.files], flag)
    model = load(model_path)
    job = job_of(model)
    if flags and job != "clean":
        raise InputError(f"--flags is for a model that cleans tables, and {model_path} does not.")
    check_kind_of_data(model, model_path, source)
    if is_clip(source.path):
        source.refuse_table_flags(keep=keep)
    if job == "separate":
        return predict_clip(model, model_path, source.path, out)
    if job == "denoise" and is_clip(source.path):
        return predict_pictures(model, source, out)
    if out:
        check_file(out, job)
    if flags:
        check_file(flags, "flags", "--flags")

    if not is_clip(source.path):
        in_parts = job != "denoise" and bool(out or not as_json)
        if source.scheduler is not None and not in_parts:
            raise InputError("--scheduler takes no denoiser, and with --json it needs --out.")
        with source.parts(can=in_parts) as parts:
            if parts is not None:
                with source.blamed():
                    return _apply_to_parts(
                        model, parts, keep, coverage, [out, *filter(None, [flags])]
                    )

    writers: dict[Path, Writer] = {}
    if is_clip(source.path):
        outcome = _reduce_pictures(model, source)
    else:
        outcome, flagged = _apply_to_table(model, job, source, keep, coverage)
        if flags:
            writers[flags] = partial(write_csv, flagged)
    if out:
        writers = {out: partial(write_csv, outcome.table, copy_of=outcome.copy_of)} | writers
        outcome = replace(outcome, table=None)
    write_results(writers)
    return replace(outcome, files=list(writers))


def _apply_to_table(
    model: Any, job: str, source: Source, keep: Sequence[str], coverage: float
) -> tuple[Outcome, pd.DataFrame | None]:
    """The result and, from a cleaner, the flagged cells."""
    known = spellings_of(model)
    table = source.read(known=known, wanted=wanted_by(known))
    check_orientation(source, table, known)
    kept = Kept.of(source, table, keep)
    table = table.noting(kept.notes)
    notes = list(table.notes)
    with source.blamed(table):
        announcer()("Applying the model")
        if job == "clean":
            repairs = Repairs.of(model, table, model_inputs(model, table.variables))
            said = clean_report.sentences(repairs), clean_report.facts(repairs)
            notes += clean_report.notes(repairs)
            outcome = Outcome(*said, notes, table=repairs.cleaned(), copy_of=table, about=table)
            return outcome, repairs.located(repairs.flags())
        if job == "denoise":
            codes = codes_kept_by(model)
            numbers, named = readings(model_inputs(model, table.variables), codes.codes_only)
            notes += named
            before = bridged(numbers, getattr(model, "layout", "rows"))
            result = DenoisedTable.of(model, table, numbers, before)
            said, notes = denoise_report.applied(result.inputs.shape), notes + result.notes(codes)
            return Outcome(*said, notes, table=result.cells(), copy_of=table, about=table), None
        (results,), sums, more = _apply_to_rows(model, job, kept, coverage, table)
    said = _said(model, job, sums, coverage)
    return Outcome(*said, [*notes, *more], table=results, about=table), None


def _apply_to_rows(model: Any, job: str, kept: Kept, coverage: float, table: Table) -> Result:
    """The jobs that treat each row alone, and so can take a table in parts."""
    if job == "predict":
        results, notes = predictions(model, table.variables, coverage)
        unusual = {"unusual": int(results["unusual"].sum())} if "unusual" in results else {}
        return Result([kept.before(results, table)], {"rows": len(results)} | unusual, notes)
    numbers = model_inputs(model, table.variables)
    if job == "clean":
        repairs = Repairs.of(model, table, numbers)
        frames = repairs.cleaned(), repairs.flags()
        return Result(frames, clean_report.facts(repairs), clean_report.notes(repairs))
    if not intake_of(model):
        require_complete(model, numbers, "reduce")
    numbers, notes = readings(numbers, codes_kept_by(model))
    codes = codes_of(model, numbers.to_numpy())
    return Result([kept.before(codes, table)], {"rows": len(codes), "codes": codes.size}, notes)


def _said(
    model: Any, job: str, sums: dict[str, Any], coverage: float
) -> tuple[list[str], dict[str, Any]]:
    if job == "predict":
        return summary(model, sums, coverage), sums
    if job == "reduce":
        return _compressed(sums["rows"], sums["codes"] // sums["rows"], "row")
    facts = sums | {"columns": model.n_features_in_}
    return clean_report.totals(facts), facts


def _apply_to_parts(
    model: Any,
    parts: TableParts,
    keep: Sequence[str],
    coverage: float,
    paths: Sequence[Path | None],
) -> Outcome:
    """`paths` are for the results, with None for standard output, and for any flags."""
    job, known, kept = job_of(model), spellings_of(model), Kept(expand(keep, parts.names, "--keep"))
    reader = Reader(parts.flags, known, wanted_by(known), None if job == "clean" else kept.names)
    first = replace(reader, copied=None).table(parts.first) if job == "clean" else None
    headers = Headers(parts.names)
    if missing := [name for name in required_by(model) if not headers.matches(name)]:
        named_inputs(missing, pd.DataFrame(columns=parts.names))
    reader = with_day_orders(parts, reader)
    if isinstance(model, TableModel):
        parts = parts.for_features(len(model._encoder.centres))
    apply, files = partial(_apply_to_rows, model, job, kept, coverage), list(filter(None, paths))
    with streams_to(paths) as streams:
        outputs = list(zip((Style.of(first), Style()), streams, strict=False))
        sums, remarks = write_parts(parts.tables(reader), apply, outputs)
    return Outcome(*_said(model, job, sums, coverage), remarks.notes, files, printed=None in paths)


def _reduce_pictures(model: Any, source: Source) -> Outcome:
    pixels = read_pixels(source.path)
    if pixels.shape != model._intake.shape:
        raise InputError(
            f"{source.path} has {pictures_like(pixels.shape)}, but the model was fitted on "
            f"{pictures_like(model._intake.shape)}."
        )
    codes = codes_of(model, pixels.matrix)
    said = _compressed(len(codes), codes.shape[1], "picture")
    codes.insert(0, "image", pixels.names)
    return Outcome(*said, pixels.notes, table=codes)


def _compressed(count: int, size: int, noun: str) -> tuple[list[str], dict[str, Any]]:
    sentence = f"Compressed {counted(count, noun)} to {counted(size, 'number')} each."
    return [sentence], {"rows": count, "components": size}
