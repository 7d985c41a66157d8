"""`shrinkage score`: a saved model's errors on rows whose target is known, and their drift."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import is_classifier, is_regressor

from shrinkage._cli.console import Outcome
from shrinkage._cli.outputs import REPORT, report_writer
from shrinkage._cli.predict import table_formats
from shrinkage._cli.source import Source, transpose_advice, weights_in, with_labels
from shrinkage._io.reader import Table
from shrinkage._measurements.columns import require_width
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames
from shrinkage._persistence.files import load
from shrinkage._report.score import Score
from shrinkage._tabular.ensemble import Ensemble
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._tabular.targets import ClassTargets, Targets, read_like
from shrinkage._tabular.training_table import without_target
from shrinkage._utils.errors import InputError, counted, listed
from shrinkage._utils.progress import progress_callback

_TARGET_ELSEWHERE = (
    "Name it with --target, or its file with --labels. Without a target, use `shrinkage predict`."
)


def score_file(
    model_path: Path, source: Source, targets: Sequence[str], out: Path | None
) -> Outcome:
    model = _table_model(model_path)
    ensemble = ensemble_of(model)
    if ensemble.targets.exposure is True:
        raise InputError(f"{model_path} had its exposure as values. Fit it with a column's name.")
    if len(targets) < len(names := ensemble.targets.names):
        targets = [name for given in targets for name in given.split(",")]
    if targets and len(targets) != len(names):
        raise InputError(f"The model predicts {listed(names)}. Give one --target for each.")
    folder = source.folder(out, "score", [REPORT], [model_path])
    table, targets, weight = _read(model, source, targets or ensemble.targets.names)
    notes = list(table.notes)
    with source.named_in_errors(table):
        progress_callback()("Applying the model")
        require_width(model, inputs := table.variables.drop(columns=targets))
        rows = frame_for(model, inputs)
        y = _truth(ensemble.targets, table.frame[targets], notes)
        scored, weights = y.notna().all(axis=1).to_numpy(), None
        if weight is not None:
            weights = weights_in(table.frame, weight, targets).to_numpy()
            scored = scored & (weights > 0)
        elif ensemble.weighted_by:
            notes.append(
                f"The model's rows were weighted by {ensemble.weighted_by!r}. There is no such "
                "column here, so these rows all count the same."
            )
        if not scored.any():
            raise InputError(" ".join(["No row is left to score.", *notes[len(table.notes) :]]))
        notes += ensemble.encoder.encode(rows[scored]).notes
        if ensemble.was_trained_on(rows, y.squeeze(axis=1)):
            notes.append("These are the training rows, so the errors are lower than on new ones.")
        Y = _as_numbers(ensemble.targets, y[scored])
        score = Score.of(model, rows[scored], Y, None if weights is None else weights[scored])
    progress_callback()("Writing the report")
    files = folder.write(report_writer(score.page(source.name, notes), table))
    return Outcome(score.sentences(), _facts(score), notes, files, about=table)


def _table_model(path: Path) -> TableModel:
    if isinstance(model := load(path), TableModel):
        return model
    if is_classifier(model) or is_regressor(model):
        raise InputError(
            f"{path} holds a {type(model).__name__}, which keeps no record of its target or its "
            "columns. Score a model from `shrinkage fit`, or call shrinkage.report in Python."
        )
    raise InputError(
        f"{path} has no target, so there is nothing to score. To apply it to a file, use "
        "`shrinkage predict`."
    )


def _target_formats(ensemble: Ensemble, names: Sequence[str]) -> dict[str, ColumnFormat]:
    """As in the training file, under this file's `names`. A model fitted in Python has none."""
    pairs = zip(names, map(ensemble.target_formats.get, ensemble.targets.names), strict=True)
    return {name: known for name, known in pairs if known}


def _read(
    model: TableModel, source: Source, names: Sequence[str]
) -> tuple[Table, list[str], str | None]:
    """The table, its targets' headers, and that of the weights if the model and it have any."""
    ensemble, inputs = ensemble_of(model), table_formats(model)
    weighted_by = [*filter(None, [ensemble.weighted_by])]
    needed = ColumnNames([*inputs, *names, *weighted_by])
    table = source.read(
        known={**inputs, **_target_formats(ensemble, names)},
        wanted=lambda name: not inputs or bool(needed.matches(name)),
    )
    labels = source.labels_of(table, names[0])
    headers = ColumnNames([*table.frame, *(labels.only(table) if labels else ())])
    with source.named_in_errors(table):
        try:
            targets = [headers.find(name, "the model's target") for name in names]
        except InputError as error:
            advice = transpose_advice(table, [*names, *inputs]) or _TARGET_ELSEWHERE
            raise InputError(f"{error} {advice}") from None
    weight = next((found for name in weighted_by for found in headers.matches(name)), None)
    if labels:
        used = [name for name in labels.names if name in (*targets, weight)]
        table = with_labels(table, labels, source.hints, used)
    return table, targets, weight


def _truth(targets: Targets, cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """The targets as the model knows them. They are missing in a row that cannot be scored."""
    if not isinstance(targets, ClassTargets):
        for name, own in cells.items():
            if own.dtype.kind not in "iuf" and own.notna().any():
                raise InputError(
                    f"The model predicts a number, and column {name!r} holds values such as "
                    f"{str(own.dropna().iloc[0])!r}. Correct it, or name another with --target."
                )
        cells = read_like(targets, cells.astype(float), cells.index)
    elif cells.dtypes.iloc[0].kind in "iuf":
        cells = read_like(targets, cells.squeeze(axis=1), cells.index)
    if unknown := int(cells.isna().any(axis=1).sum()):
        notes.append(without_target(unknown))
    if not isinstance(targets, ClassTargets):
        return cells
    classes = targets.recognised(labels := cells.iloc[:, 0])
    if len(new := labels[labels.notna() & classes.isna()]):
        notes.append(
            f"Left out {counted(len(new), 'row')} of a class that the model never saw, and cannot "
            f"predict: {listed(new.unique().tolist())}."
        )
    return classes.to_frame()


def _as_numbers(targets: Targets, y: pd.DataFrame) -> NDArray:
    if isinstance(targets, ClassTargets):
        return 1.0 * (y.to_numpy() == targets.classes.astype(object))
    return y.to_numpy(np.float64)


def _facts(score: Score) -> dict[str, Any]:
    model, changes = score.model, score.changes or []
    names = ensemble_of(model).targets.names
    pairs = zip(names, score.metrics.errors, strict=True)
    facts = {
        "task": "classification" if is_classifier(model) else "regression",
        "targets": names,
        "rows": len(score.rows),
        "errors": [{"target": name} | errors for name, errors in pairs],
        "expected_for": score.kind.rows,
        "expected": score.kind.ensemble.errors(),
        "drifted": [own.column for own in changes if own.drifted] if changes else None,
        "drift": [own._asdict() | {"drifted": own.drifted} for own in changes] or None,
    }
    if is_classifier(model):
        facts |= {"classes": model.classes_.tolist(), "confusion": score.metrics.counts.tolist()}
    return facts
