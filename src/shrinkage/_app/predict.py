"""`shrinkage predict`: whatever a saved model does, done to a new file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from shrinkage._app import clean_report, denoise_report
from shrinkage._app.clean_frames import predict_clip
from shrinkage._app.codes import codes_of
from shrinkage._app.console import Outcome
from shrinkage._app.denoise import predict_pictures
from shrinkage._app.measurements import model_inputs, require_complete
from shrinkage._app.predictions import predictions, summary
from shrinkage._app.repairs import Repairs
from shrinkage._app.roles import expand, with_kept
from shrinkage._app.signals import DenoisedTable, bridged
from shrinkage._app.source import Source, check_destination, require_present
from shrinkage._cells.headers import Headers, counted
from shrinkage._cells.spelling import Spelling
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.background import BackgroundModel
from shrinkage._estimators.imputer import LowRankImputer
from shrinkage._estimators.intake import Intake, pictures_like
from shrinkage._estimators.robust_pca import RobustPCA
from shrinkage._estimators.table import TableModel
from shrinkage._io.atomic import Writer, write_files
from shrinkage._io.clips import is_clip, read_pixels
from shrinkage._io.csv_output import write_csv
from shrinkage._io.model_file import load
from shrinkage._progress import announcer


def predict_file(
    model_path: Path,
    source: Source,
    out: Path | None,
    keep: Sequence[str],
    coverage: float,
    flags: Path | None = None,
) -> Outcome:
    settings.check_coverage(coverage)
    out, flags = (path and path.expanduser() for path in (out, flags))
    for path in filter(None, (out, flags)):
        if not (path.is_dir() and is_clip(source.path)):  # A clip's layers go into a folder.
            check_destination(path, [model_path, source.path])
    if out and flags and out.resolve() == flags.resolve():
        raise InputError("--out and --flags name the same file. Give each its own.")
    model = load(model_path)
    job = _job(model)
    if flags and job != "clean":
        raise InputError(f"--flags is for a model that cleans tables, and {model_path} does not.")
    _check_kind_of_data(model, model_path, source)
    if is_clip(source.path):
        source.refuse_table_flags(keep=keep)
    if job == "separate":
        return predict_clip(model, model_path, source.path, out)
    if job == "denoise" and is_clip(source.path):
        return predict_pictures(model, source, out)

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
    for path in writers:
        path.parent.mkdir(parents=True, exist_ok=True)
    write_files(writers)
    return replace(outcome, files=list(writers))


def _intake(model: Any) -> Intake | None:
    return getattr(model, "_intake", None)


def _job(model: Any) -> str:
    if intake := _intake(model):
        return intake.job
    if isinstance(model, BackgroundModel):
        return "separate"
    if isinstance(model, RobustPCA | LowRankImputer):
        return "clean"
    if getattr(model, "input_noise", 0):
        return "denoise"
    return "reduce" if hasattr(model, "inverse_transform") else "predict"


def _check_kind_of_data(model: Any, model_path: Path, source: Source) -> None:
    require_present(source.path)
    intake, kinds = _intake(model), ("a table", "a video or a folder of images")
    wants_clip = isinstance(model, BackgroundModel) or bool(intake and intake.shape)
    if wants_clip != is_clip(source.path):
        raise InputError(f"{model_path} takes {kinds[wants_clip]}, and {source.path} is not one.")


def _spellings(model: Any) -> Mapping[str, Spelling]:
    if isinstance(model, TableModel):
        named = hasattr(model, "feature_names_in_")
        return {item.name: item.spelling for item in model._encoder.inputs if named}
    if intake := _intake(model):
        return {measure.name: measure.spelling for measure in intake.measures}
    return dict.fromkeys(getattr(model, "feature_names_in_", []), Spelling("number"))


def _apply_to_table(
    model: Any, job: str, source: Source, keep: Sequence[str], coverage: float
) -> tuple[Outcome, pd.DataFrame | None]:
    """The result and, from a cleaner, the flagged cells."""
    known = _spellings(model)
    inputs = Headers(known)
    table = source.read(known=known, wanted=lambda name: not known or bool(inputs.matches(name)))
    notes = list(table.notes)
    with source.blamed():
        kept = expand(keep, table.frame.columns, "--keep")
        announcer()("Applying the model")
        if job == "clean":
            repairs = Repairs.of(model, table, model_inputs(model, table.frame))
            said = clean_report.sentences(repairs), clean_report.facts(repairs)
            notes += clean_report.notes(repairs)
            return Outcome(*said, notes, table=repairs.cleaned(), copy_of=table), repairs.flags()
        if job == "denoise":
            numbers = model_inputs(model, table.frame)
            before = bridged(numbers, getattr(model, "layout", "rows"))
            result = DenoisedTable.of(model, table, numbers, before)
            said, notes = denoise_report.applied(result.inputs.shape), notes + result.notes()
            return Outcome(*said, notes, table=result.cells(), copy_of=table), None
        if job == "reduce":
            numbers = model_inputs(model, table.frame)
            if not _intake(model):
                require_complete(model, numbers, "reduce")
            results = codes_of(model, numbers.to_numpy())
            said = _compressed(results, "row")
        else:
            results = predictions(model, table.frame, coverage)
            said = summary(model, results, coverage)
    return Outcome(*said, notes, table=with_kept(results, table, kept)), None


def _reduce_pictures(model: Any, source: Source) -> Outcome:
    pixels = read_pixels(source.path)
    if pixels.shape != model._intake.shape:
        raise InputError(
            f"{source.path} has {pictures_like(pixels.shape)}, but the model was fitted on "
            f"{pictures_like(model._intake.shape)}."
        )
    codes = codes_of(model, pixels.matrix)
    said = _compressed(codes, "picture")
    codes.insert(0, "image", pixels.names)
    return Outcome(*said, pixels.notes, table=codes)


def _compressed(codes: pd.DataFrame, noun: str) -> tuple[list[str], dict[str, Any]]:
    count, size = codes.shape
    sentence = f"Compressed {counted(count, noun)} to {counted(size, 'number')} each."
    return [sentence], {"rows": count, "components": size}
