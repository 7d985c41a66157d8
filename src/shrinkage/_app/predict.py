"""`shrinkage predict`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from shrinkage._app.console import Outcome
from shrinkage._app.roles import expand
from shrinkage._app.source import Source, check_destination
from shrinkage._cells.headers import Headers, counted
from shrinkage._cells.spelling import Spelling
from shrinkage._core.arrays import Host
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.table import TableModel
from shrinkage._io.atomic import write_folder
from shrinkage._io.csv_output import write_csv
from shrinkage._io.model_file import load
from shrinkage._io.tables import Table
from shrinkage._progress import announcer


def predict_file(
    model_path: Path, source: Source, out: Path | None, keep: Sequence[str], coverage: float
) -> Outcome:
    settings.check_coverage(coverage)
    if out is not None:
        check_destination(out := out.expanduser(), [model_path, source.path])
    model = load(model_path)
    known = _spellings(model)
    inputs = Headers(known)
    table = source.read(known=known, wanted=lambda name: not known or bool(inputs.matches(name)))
    with source.blamed():
        kept = expand(keep, table.frame.columns, "--keep")
        announcer()("Predicting")
        results = pd.DataFrame(_results(model, table, coverage))
    facts: dict[str, Any] = {"rows": len(results)}
    sentences = [f"Predicted {counted(len(results), 'row')}."]
    if not is_classifier(model):
        sentences[0] += f" About {100 * coverage:g}% of true values lie between lower and upper."
    if "unusual" in results:
        facts["unusual"] = count = int(results["unusual"].sum())
        if count:
            sentences.append(
                f"Marked {counted(count, 'row')} as unusual: far outside the training data, where "
                "predictions are less sure."
            )
    results = with_kept(results, table, kept)
    if out is None:
        return Outcome(sentences, facts, list(table.notes), table=results)
    files = write_folder(out.parent, {out.name: partial(write_csv, results)})
    return Outcome(sentences, facts, list(table.notes), files)


def with_kept(results: pd.DataFrame, table: Table, kept: Sequence[str]) -> pd.DataFrame:
    """The results after the kept columns, whose cells are as they were in the file."""
    if not kept:
        return results
    clashes = {name: f"{name} (kept)" for name in kept if name in results}
    return pd.concat([table.text[list(kept)].rename(columns=clashes), results], axis=1)


def _spellings(model: Any) -> dict[str, Spelling]:
    if isinstance(model, TableModel):
        named = hasattr(model, "feature_names_in_")
        return {item.name: item.spelling for item in model._encoder.inputs if named}
    return dict.fromkeys(getattr(model, "feature_names_in_", []), Spelling("number"))


def _results(model: Any, table: Table, coverage: float) -> dict[str, Host]:
    frame = table.frame
    if not hasattr(model, "feature_names_in_") and frame.shape[1] != model.n_features_in_:
        raise InputError(
            f"The model was fitted on {counted(model.n_features_in_, 'column')} without names, so "
            f"the file must have just those, in order. It has {frame.shape[1]}."
        )
    unusual = {}
    if isinstance(model, TableModel):
        encoded = model._encode(frame)
        answers = model._answers(model._blend.predict(encoded.matrix), coverage)
        unusual = {"unusual": model._flags(encoded)}
    else:
        X = _numbers(model, frame)
        doubt = (
            model.predict_proba(X) if is_classifier(model) else model.predict_interval(X, coverage)
        )
        answers = model.predict(X), doubt
    return _named(model, *answers) | unusual


def _named(model: Any, predictions: Host, doubt: Any) -> dict[str, Host]:
    """`doubt` is the class probabilities, or the lower and upper bounds."""
    if is_classifier(model):
        names = [f"probability_{label}" for label in model.classes_]
        return {"prediction": predictions} | dict(zip(names, doubt.T, strict=True))
    arrays = [array.reshape(len(array), -1) for array in (predictions, *doubt)]
    targets = getattr(model, "_target_names", range(1, arrays[0].shape[1] + 1))
    return {
        kind if len(targets) == 1 else f"{kind}_{target}": array[:, position]
        for position, target in enumerate(targets)
        for kind, array in zip(("prediction", "lower", "upper"), arrays, strict=True)
    }


def _numbers(model: Any, frame: pd.DataFrame) -> Any:
    """The inputs of a model that was fitted in Python on numbers alone."""
    names = list(getattr(model, "feature_names_in_", []))
    if names:
        headers = Headers(frame.columns)
        frame = frame[[headers.find(name, "an input of the model") for name in names]]
    for name, cells in frame.items():
        bad = cells.isna() if cells.dtype.kind in "iuf" else cells.notna()
        if bad.any():
            raise InputError(
                f"Column {name!r} has no number in row {bad.idxmax()}, and a "
                f"{type(model).__name__} needs one in every cell. Fill it in, or use a model from "
                "`shrinkage fit`."
            )
    return frame.set_axis(names, axis=1).astype(float) if names else frame.to_numpy(np.float64)
