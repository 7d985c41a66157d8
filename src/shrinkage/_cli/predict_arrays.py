"""`shrinkage predict` with a model of numeric arrays: it predicts, cleans, reduces or denoises."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cli.clean import split_clip
from shrinkage._cli.clean_apply import PART_FACTOR, clean_parts, clean_whole
from shrinkage._cli.console import Outcome
from shrinkage._cli.denoise import denoised_summary, predict_pictures
from shrinkage._cli.outputs import streams_to
from shrinkage._cli.parts import PartResult
from shrinkage._cli.predict import predicted_summary, result_columns
from shrinkage._cli.reduce import codes_of
from shrinkage._cli.request import Inputs, Request, RowJob, Summary
from shrinkage._cli.source import Source, expand
from shrinkage._decomposition.imputer import LowRankImputer
from shrinkage._decomposition.robust_pca import RobustPCA
from shrinkage._imaging.background import BackgroundModel
from shrinkage._imaging.denoiser import describe_images
from shrinkage._io.clips import read_pixels
from shrinkage._io.reader import Table
from shrinkage._linear.ridge import never_negative
from shrinkage._measurements.columns import (
    MaskedColumns,
    input_schema_of,
    model_inputs,
    with_feature_names,
)
from shrinkage._measurements.signals import DenoisedTable, interpolated
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._utils.errors import InputError, counted


def apply_model(model: Any, request: Request, coverage: float) -> Outcome:
    job, source = _job_of(model), request.source
    takes_pictures = job == "split" or bool(input_schema_of(model).image_shape)
    request.check_source(job, takes_pictures)
    if job == "split":
        return split_clip(model, source.path, request.out)
    if job == "denoise" and takes_pictures:
        return predict_pictures(model, source, request.out)
    request.check_outputs(job)
    if takes_pictures:
        return request.written(_reduce_pictures(model, source))

    formats, log = array_formats(model), input_schema_of(model).rules.log
    # A cleaner reads its clock too, but can do without it.
    inputs = Inputs({**formats, **(log.clock.formats if log else {})}, list(formats))
    if job == "clean":
        return _clean(model, request, inputs)
    if job == "denoise":
        return _denoise(model, request, inputs)
    if job == "reduce":
        return request.row_by_row(RowJob(inputs, partial(_codes, model), _reduced_summary))
    summary = partial(predicted_summary, coverage if hasattr(model, "predict_interval") else None)
    return request.row_by_row(RowJob(inputs, partial(_predictions, model, coverage), summary))


def _job_of(model: Any) -> str:
    """One of "predict", "clean", "reduce", "denoise", and "split" for a clip's background."""
    if command := input_schema_of(model).command:
        return command
    if isinstance(model, BackgroundModel):
        return "split"
    if isinstance(model, RobustPCA | LowRankImputer):
        return "clean"
    if not hasattr(model, "inverse_transform"):
        return "predict"
    return "denoise" if getattr(model, "input_noise", 0) else "reduce"


def array_formats(model: Any) -> Mapping[str, ColumnFormat]:
    """The format of each column that the model knows by name."""
    if (schema := input_schema_of(model)).command:
        return {column.name: column.format for column in schema.columns}
    return dict.fromkeys(getattr(model, "feature_names_in_", []), ColumnFormat("number"))


def _clean(model: Any, request: Request, inputs: Inputs) -> Outcome:
    with request.parts() as parts:
        if parts is not None:
            paths = [request.out, *filter(None, [request.flags])]
            with request.source.named_in_errors():
                expand(request.keep, parts.names, "--keep")  # All are kept, but must be there.
                reader = inputs.reader(parts, None)
                with streams_to(paths) as streams:
                    cleaned = clean_parts(model, parts.reopen(PART_FACTOR), reader, streams)
                    of_cells, of_events, facts = cleaned.summary()
            files, printed = list(filter(None, paths)), not request.out
            return Outcome([*of_cells, *of_events], facts, cleaned.notes, files, printed=printed)
    table, _ = request.read_whole(inputs)
    with request.source.named_in_errors(table):
        cleaned, repairs, flags = clean_whole(model, table, MaskedColumns.for_model(model, table))
        of_cells, of_events, facts = cleaned.summary()
        results, flagged = repairs.cleaned(), repairs.located(flags)
    sentences, notes = [*of_cells, *of_events], [*table.notes, *cleaned.notes]
    outcome = Outcome(sentences, facts, notes, table=results, copy_of=table, about=table)
    return request.written(outcome, flagged)


def _denoise(model: Any, request: Request, inputs: Inputs) -> Outcome:
    with request.parts(possible=False):
        table, _ = request.read_whole(inputs)
    with request.source.named_in_errors(table):
        detected = MaskedColumns.for_model(model, table)
        signals = detected.codes_only
        before = interpolated(signals.frame, getattr(model, "layout", "rows"))
        denoised = DenoisedTable.of(model, table, signals.frame, before)
        notes = [*table.notes, *signals.notes(), *denoised.notes(detected.missing_codes)]
        summary, results = denoised_summary(signals.frame.shape), denoised.cells()
    return request.written(Outcome(*summary, notes, table=results, copy_of=table, about=table))


def _predictions(model: Any, coverage: float, table: Table) -> PartResult:
    inputs = model_inputs(model, table.variables)
    _require_complete(model, inputs, "fit")
    X = with_feature_names(model, inputs.to_numpy())
    uncertainty = model.predict_proba(X) if hasattr(model, "predict_proba") else ()
    if hasattr(model, "predict_interval"):
        uncertainty = model.predict_interval(X, coverage)
    predicted = model.predict(X)
    if np.any(floored := never_negative(model)):
        predicted = np.where(floored, np.maximum(predicted, 0), predicted)
    results = pd.DataFrame(result_columns(model, predicted, uncertainty))
    return PartResult([results], {"rows": len(results)})


def _codes(model: Any, table: Table) -> PartResult:
    inputs = MaskedColumns.for_model(model, table)
    if not input_schema_of(model).command:
        _require_complete(model, inputs.given, "reduce")
    codes = codes_of(model, inputs.frame.to_numpy())
    return PartResult([codes], {"rows": len(codes), "codes": codes.size}, inputs.notes())


def _require_complete(model: Any, inputs: pd.DataFrame, command: str) -> None:
    if (missing := np.argwhere(inputs.isna().to_numpy())).size:
        row, name = inputs.index[missing[0, 0]], inputs.columns[missing[0, 1]]
        raise InputError(
            f"Column {name!r} has no number in row {row}, and a {type(model).__name__} needs one "
            f"in every cell. Fill it in, or use a model from `shrinkage {command}`."
        )


def _reduce_pictures(model: Any, source: Source) -> Outcome:
    pixels, shape = read_pixels(source.path), input_schema_of(model).image_shape or ()
    if pixels.shape != shape:
        raise InputError(
            f"{source.path} has {describe_images(pixels.shape)}, but the model was fitted on "
            f"{describe_images(shape)}."
        )
    codes = codes_of(model, pixels.matrix)
    sentences, facts = _compressed(len(codes), codes.shape[1], "picture")
    codes.insert(0, "image", pixels.names)
    return Outcome(sentences, facts, pixels.notes, table=codes)


def _reduced_summary(sums: dict[str, Any]) -> Summary:
    return _compressed(sums["rows"], sums["codes"] // sums["rows"], "row")


def _compressed(count: int, size: int, noun: str) -> Summary:
    sentence = f"Compressed {counted(count, noun)} to {counted(size, 'number')} each."
    return [sentence], {"rows": count, "components": size}
