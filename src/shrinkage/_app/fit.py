"""`shrinkage fit`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._app.console import Outcome
from shrinkage._app.fit_choice import Choice
from shrinkage._app.fit_columns import Columns
from shrinkage._app.parts import Surveyed, read_or_survey
from shrinkage._app.reports.model_report import describe
from shrinkage._app.reports.page import write_page
from shrinkage._app.reports.verdict import facts, sentences
from shrinkage._app.roles import Roles
from shrinkage._app.source import Source
from shrinkage._app.targets import class_labels, guess_task
from shrinkage._errors import InputError
from shrinkage._estimators.single_model import SingleModel
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_pieces import TablePieces
from shrinkage._io.csv_output import write_csv
from shrinkage._io.table_reader import numbered
from shrinkage._persistence.files import write_model
from shrinkage._progress import announcer

_FILES = ("model.npz", "report.html", "columns.csv")
_HEAD_ROWS = 20_000


def fit_file(source: Source, roles: Roles, choice: Choice, out: Path | None) -> Outcome:
    choice.check_place(source)
    folder, remote = source.folder(out, "fit", _FILES), source.scheduler is not None
    with source.parts(can=choice.streams or remote or source.path.is_dir()) as parts:
        table, ignored, data = read_or_survey(source, parts, roles)
        if data and data.survey.whole:
            data = None
        elif data and not (choice.streams or remote):
            raise InputError(
                f"{source.path}: A folder of so many rows needs --model ridge or --scheduler."
            )
        columns = Columns.of(source, table, replace(roles, ignored=ignored))
        with source.blamed(columns.table):
            model, X, y = _fit(columns, choice, data)
    announcer()("Writing the report")
    notes, model.notes_ = model.notes_, list(map(columns.table.worded, model.notes_))
    writers = (
        partial(write_model, model),
        partial(write_page, describe(model, X, y, source.path.name).about(columns.table)),
        partial(write_csv, _columns(model)),
    )
    files = folder.write(dict(zip(_FILES, writers, strict=True)))
    return Outcome(sentences(model), facts(model), notes, files, about=columns.table)


def _fit(
    columns: Columns, choice: Choice, data: Surveyed | None
) -> tuple[TableModel, pd.DataFrame, Any]:
    """The model, its inputs and its targets. With `data`, the table is its sample."""
    table, targets, group, moment = columns.table, columns.targets, columns.group, columns.time
    frame = table.frame
    if data and len(labelled := frame.dropna(subset=targets)):
        frame = labelled
    task, notes = guess_task(frame[targets]) if choice.task == "auto" else (choice.task, [])
    model = choice.build(task)
    y = class_labels(frame[targets]) if task == "classification" else frame[targets].squeeze(axis=1)
    pieces = None
    if data:
        names = list(dict.fromkeys([*columns.inputs, *targets, *filter(None, (group, moment))]))
        head = numbered(data.reader(names).table(data.parts.first)).frame[:_HEAD_ROWS]
        about = data.survey.count, table.notes, targets, group, moment
        pieces = TablePieces(data.frames(names), head, frame, *about)
    # As categories, what the reader found to be text is not read afresh.
    texts = [name for name in columns.inputs if table.spellings[name].kind == "text"]
    inputs = frame[columns.inputs]
    for name in texts:
        inputs[name] = inputs[name].astype("category")
    groups = group if group in columns.inputs else frame.get(group)
    model._fit(inputs, y, None, groups, frame.get(moment), pieces)
    model._respell(table.spellings)
    model.notes_ = list(dict.fromkeys([*(() if data else table.notes), *notes, *model.notes_]))
    return model, inputs, y


def _columns(model: TableModel) -> pd.DataFrame:
    """Each column's importance and, for a linear model, the coefficient of each of its terms."""
    columns = pd.DataFrame({"column": model._names, "importance": model.feature_importances_})
    columns = columns.sort_values("importance", ascending=False, kind="stable")
    if not isinstance(model, SingleModel) or (linear := model._coefficients()) is None:
        return columns
    labels = getattr(model, "classes_", model._target_names)
    # One decision between two classes speaks for the second.
    names = (
        ["coefficient"]
        if len(labels) == 1
        else [f"coefficient_{label}" for label in labels[-len(linear[1]) :]]
    )
    terms = [(item.name, term) for item in model._encoder.inputs for term in item.feature_names]
    coefficients = pd.DataFrame([*terms, ("", "(intercept)")], columns=["column", "term"])
    coefficients[names] = np.vstack(linear)
    return pd.concat([columns.merge(coefficients[:-1], how="left", on="column"), coefficients[-1:]])
