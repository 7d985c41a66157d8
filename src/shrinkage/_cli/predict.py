"""`shrinkage predict`: whatever a saved model does, done to a new file.

A table model is applied here, without importing scikit-learn, which would double the time to
predict a few rows. Every other kind is applied in `predict_arrays`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.validation import check_coverage
from shrinkage._cli.console import Outcome
from shrinkage._cli.outputs import refuse_inputs
from shrinkage._cli.parts import PartResult
from shrinkage._cli.request import Inputs, Request, RowJob, Summary
from shrinkage._cli.source import Source
from shrinkage._io.reader import Table
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._persistence.files import load_to_predict
from shrinkage._tabular.explanations import BASELINE, contributions
from shrinkage._tabular.prediction import (
    ensemble_of,
    frame_for,
    interval_levels,
    is_table_model,
    quantile_levels,
    require_width,
)
from shrinkage._utils.errors import InputError, counted


@dataclass(frozen=True)
class Extras:
    """The further columns that --quantile and --explain ask of a table model."""

    quantiles: tuple[float, ...] = ()
    explain: bool = False

    def check(self, model: Any, path: Path) -> None:
        is_table = is_table_model(model)
        if self.explain and not is_table:
            raise InputError(f"--explain is for a model from `shrinkage fit`, and {path} is not.")
        if self.quantiles and (not is_table or _classifies(model)):
            raise InputError(
                f"--quantile is for a regression from `shrinkage fit`, and {path} is not."
            )
        for level in self.quantiles:
            quantile_levels(level)


def predict_file(
    model_path: Path,
    source: Source,
    out: Path | None,
    keep: Sequence[str],
    coverage: float,
    flags: Path | None = None,
    as_json: bool = False,
    explain: bool = False,
    quantiles: Sequence[float] = (),
) -> Outcome:
    check_coverage(coverage)
    out, flags = (path and path.expanduser() for path in (out, flags))
    if out and flags and out.resolve() == flags.resolve():
        raise InputError("--out and --flags name the same file. Give each its own.")
    for path, flag in ((out, "--out"), (flags, "--flags")):
        if path and path.is_file():
            refuse_inputs(path, [model_path, *source.files], flag)
    model = load_to_predict(model_path)
    (extras := Extras(tuple(dict.fromkeys(quantiles)), explain)).check(model, model_path)
    request = Request(model_path, source, out, keep, flags, as_json)
    if not is_table_model(model):
        from shrinkage._cli.predict_arrays import apply_model

        return apply_model(model, request, coverage)
    request.check_source("predict", takes_pictures=False)
    request.check_outputs("predict")
    encoder, formats = ensemble_of(model).encoder, table_formats(model)
    # It can do without a column that only tells which kind of row it has.
    inputs = Inputs(formats, [item.name for item in encoder.inputs if formats])
    apply = partial(_predictions, model, coverage, extras)
    summary = partial(predicted_summary, None if _classifies(model) else coverage)
    return request.row_by_row(RowJob(inputs, apply, summary, len(encoder.centres)))


def table_formats(model: Any) -> Mapping[str, ColumnFormat]:
    """The format of each column that a table model knows by name."""
    return ensemble_of(model).formats() if hasattr(model, "feature_names_in_") else {}


def _classifies(model: Any) -> bool:
    return hasattr(model, "classes_")


def _predictions(model: Any, coverage: float, extras: Extras, table: Table) -> PartResult:
    require_width(model, table.variables)
    ensemble, frame = ensemble_of(model), frame_for(model, table.variables)
    encoded, levels = ensemble.encoder.encode(frame), interval_levels(coverage) + extras.quantiles
    predicted, uncertainty = ensemble.predict(frame, encoded, levels)
    names, unusual = ensemble.targets.names, ensemble.unusual(encoded)
    columns = result_columns(model, predicted, uncertainty, names, extras.quantiles)
    results = pd.DataFrame(columns | {"unusual": unusual})
    if extras.explain:
        parts = contributions(ensemble, frame, encoded)
        results = pd.concat([results, _explanations(model, parts, predicted)], axis=1)
    sums = {"rows": len(results), "unusual": int(unusual.sum())}
    return PartResult([results], sums, encoded.notes)


def _explanations(model: Any, parts: NDArray, predicted: NDArray) -> pd.DataFrame:
    """Of each target, of the second of two classes or, of more, of the class predicted."""
    ensemble = ensemble_of(model)
    names = [*(f"contribution_{name}" for name in ensemble.columns), BASELINE]
    if _classifies(model):
        chosen = pd.Index(model.classes_).get_indexer(predicted)
        parts = parts[np.arange(len(parts)), :, chosen if len(model.classes_) > 2 else -1]
    elif len(targets := ensemble.targets.names) > 1:
        names = [f"{name}_{target}" for target in targets for name in names]
        parts = parts.transpose(0, 2, 1)
    return pd.DataFrame(parts.reshape(len(parts), -1), columns=names)


def result_columns(
    model: Any,
    predicted: NDArray,
    uncertainty: Any,
    targets: Sequence[object] = (),
    quantiles: Sequence[float] = (),
) -> dict[str, NDArray]:
    """`uncertainty` is the class probabilities or, if there are any, the bounds and `quantiles`."""
    if _classifies(model):
        names = [f"probability_{label}" for label in model.classes_] if len(uncertainty) else []
        return {"prediction": predicted} | dict(zip(names, np.transpose(uncertainty), strict=True))
    arrays = [array.reshape(len(array), -1) for array in (predicted, *uncertainty)]
    kinds = "prediction", "lower", "upper", *(f"quantile_{level}" for level in quantiles)
    targets = targets or range(1, arrays[0].shape[1] + 1)
    return {
        kind if len(targets) == 1 else f"{kind}_{target}": array[:, position]
        for position, target in enumerate(targets)
        for kind, array in zip(kinds, arrays, strict=False)
    }


def predicted_summary(coverage: float | None, sums: dict[str, Any]) -> Summary:
    """The `coverage` is that of the intervals, if there are any."""
    sentences = [f"Predicted {counted(sums['rows'], 'row')}."]
    if coverage:
        sentences[0] += f" About {100 * coverage:g}% of true values lie between lower and upper."
    if count := sums.get("unusual"):
        sentences.append(
            f"Marked {counted(count, 'row')} as unusual: far outside the training data, where "
            "predictions are less sure."
        )
    return sentences, sums
