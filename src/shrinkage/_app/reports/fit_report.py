"""The page on a table model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from shrinkage import plot
from shrinkage._app.reports.learning_sections import (
    machine_sections,
    ranking_sections,
    strength_sections,
)
from shrinkage._app.reports.page import HALF, THIRD, Figure, Page, Section
from shrinkage._app.reports.proof import proof
from shrinkage._app.reports.verdict import facts, headline, sentences
from shrinkage._app.reports.words import figure, percent, to_within
from shrinkage._cells.headers import counted
from shrinkage._cells.text import cell_text
from shrinkage._estimators.record import Record
from shrinkage._estimators.table import TableModel
from shrinkage.plot._canvas import MOST_BARS, channel_numbers
from shrinkage.plot._sample import Sample

_MOST_PLOTTED_TARGETS, _MOST_EFFECTS, _CONTEXT_COLUMNS = 4, 6, 3
# A column with less than this share of the leading one's importance has no effect to speak of.
_MINOR = 0.01


def page(model: TableModel, X: Any, y: Any, data_name: str | None) -> Page:
    targets, blended = model._target_names, len(model.members_) > 1
    sample = None if X is None else Sample.of(X, y, model)
    sections = [
        *_accuracy(model),
        *_columns(model, sample),
        *_worst_rows(model, X, sample),
        *ranking_sections(sample),
        *strength_sections(model, sample, _ridge_remark(model) if blended else ""),
        _members(model),
    ]
    if machine := getattr(model, "_machine", None):
        sections += machine_sections(machine)
    if model.certificate_:
        sections.append(proof(model.certificate_, "Each model" if blended else "The fit"))
    title = f"Predicting {targets[0] if len(targets) == 1 else counted(len(targets), 'target')}"
    title += f" in {data_name}" if data_name else ""
    return Page(title, [headline(model), *sentences(model)], model.notes_, sections)


def _accuracy(model: TableModel) -> list[Section]:
    heading = "Predictions against the truth"
    text = "Each row was predicted without being seen, as a new row would be."
    if is_classifier(model):
        counts = "The count of rows for each pair of classes. Those on the diagonal are right."
        trust = (
            "Rows grouped by the probability given to their predicted class. Near the line, that "
            "probability can be taken at its word. The bars show the room for chance."
        )
        figures = [
            Figure(counts, partial(plot.confusion, model)),
            Figure(trust, partial(plot.calibration, model)),
        ]
        return [Section(heading, text, figures)]
    errors = facts(model)["errors"]
    text += (
        " A dot is a row, and on the line it is exactly right. RMSE is the size of a typical miss."
    )
    shown = range(min(len(errors), _MOST_PLOTTED_TARGETS))
    figures = [Figure("", partial(plot.held_out, model, target=at)) for at in shown]
    header = ("Target", "RMSE", "RMSE of the mean", "R²")
    rows = [
        (e["target"], figure(e["rmse"]), figure(e["constant_rmse"]), f"{e['r2']:.2f}")
        for e in errors
    ]
    return [Section(heading, text, figures, [header, *rows] if len(rows) > 1 else ())]


def _leading(model: TableModel, most: int) -> list[str]:
    shares = model.feature_importances_
    order = np.argsort(-shares, kind="stable")[:most]
    return [model._names[j] for j in order if shares[j] > _MINOR * shares.max()]


def _columns(model: TableModel, sample: Sample | None) -> list[Section]:
    if not (bars := min(int(np.count_nonzero(model.feature_importances_)), MOST_BARS)):
        return []
    text = (
        "Each column's share of the change in predictions when its values are shuffled. Columns "
        "that carry the same information split their share."
    )
    charts = [Figure("", partial(plot.importances, model), (HALF[0], 0.8 + 0.22 * bars))]
    if channel_numbers([item.name for item in model._encoder.inputs]) is not None:
        charts.append(Figure("", partial(plot.importances, model, in_order=True)))
    sections = [Section("Which columns matter", text, charts)]
    if sample:
        of = f" of {model._target_names[0]}" * (len(model._target_names) > 1)
        text = (
            f"The average prediction{of} as one column changes and the others stay as they are. "
            "Each figure has its own scale. This is what the model does, and no proof of cause: "
            "in the data, related columns seldom change alone."
        )
        draws = (
            partial(plot.effect, model, sample, name) for name in _leading(model, _MOST_EFFECTS)
        )
        figures = [Figure("", draw, THIRD) for draw in draws]
        sections.append(Section("What the important columns do", text, figures))
    return sections


def _worst_rows(model: TableModel, X: Any, sample: Sample | None) -> list[Section]:
    record, classes = model._record, is_classifier(model)
    text = "The greatest misses on rows held out. Check these rows for mistakes in the data."
    labels, context = list(record.worst_labels), None
    if labels and isinstance(X, pd.DataFrame):
        rows = model._as_fitted(X).set_axis(X.index.astype(str))
        if rows.index.is_unique and set(labels) <= set(rows.index):
            context = rows.loc[labels]
    elif not labels:  # Rows read in parts keep no labels, but their sample has them.
        if not (sample and sample.targets):
            return []
        record = replace(record, truth=sample.Y, predicted=model._expected(sample.matrix))
        context = sample.rows.iloc[record.worst(classes)]
        labels = list(map(str, context.index))
        text = f"The greatest misses in a sample of {counted(len(sample.Y), 'training row')}."
    worst = record.worst(classes)
    header, *rows = (_wrong_classes if classes else _misses)(model, record, worst)
    shown = [] if context is None else _leading(model, _CONTEXT_COLUMNS)
    table = [["Row", *header, *shown]]
    for k, cells in enumerate(rows):
        others = [] if context is None else context[shown].astype(object).iloc[k]
        table += [[labels[k], *cells, *map(_cell, others)]] * bool(cells)
    if len(table) == 1:
        return [Section("The worst rows", "No row got the wrong class.")]
    return [Section("The worst rows", text, table=table)]


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.6g}" if isinstance(value, float) else cell_text(value)[:60]


def _misses(model: TableModel, record: Record, worst: np.ndarray) -> list[list[str]]:
    """Of several targets, the one missed by most."""
    misses, several = record.truth - record.predicted, len(model._target_names) > 1
    errors = np.sqrt(np.mean(misses**2, axis=0))
    table = [["Target"] * several + ["True", "Predicted"]]
    for row in worst:
        at = int(np.argmax(np.abs(misses[row]) / model._target_scales))
        values = [to_within(side[row, at], errors[at]) for side in (record.truth, record.predicted)]
        table.append([model._target_names[at]] * several + values)
    return table


def _wrong_classes(model: TableModel, record: Record, worst: np.ndarray) -> list[list[str]]:
    """A row that got the right class has no cells."""
    table = [["True", "Predicted", "How sure"]]
    for truth, chances in zip(record.truth[worst], record.predicted[worst], strict=True):
        names = [str(model.classes_[side.argmax()]) for side in (truth, chances)]
        table.append([*names, percent(chances.max())] if names[0] != names[1] else [])
    return table


def _ridge_remark(model: TableModel) -> str:
    weight = sum(member.weight for member in model.members_ if member.name == "ridge")
    return f"The figures show this for ridge regression, whose weight here is {percent(weight)}."


def _members(model: TableModel) -> Section:
    if len(model.members_) == 1:
        return Section("What the model is made of", f"One model: {model.members_[0].name}.")
    members = sorted(model.members_, key=lambda member: (-member.weight, member.loss))
    rows = [(m.name, percent(m.weight), figure(m.loss**0.5)) for m in members]
    text = (
        "The prediction is a weighted mean of these, with the weights that did best on rows held "
        "out. Ridge draws straight lines, and a kernel predicts from similar rows."
    )
    return Section(
        "What the model is made of", text, table=[("Model", "Weight", "Error alone"), *rows]
    )
