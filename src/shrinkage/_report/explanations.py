"""The sections on what in a date matters, and on why one row gets its prediction."""

from functools import partial
from typing import Any

from shrinkage import plot
from shrinkage._report.page import Figure, Section, percent
from shrinkage._tabular.diagnostics import DATE_PARTS
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._utils.arrays import evenly_spaced
from shrinkage.plot._canvas import Sample

# A rule of thumb: so many rows have a striking one among them, and take no time to predict.
_CANDIDATES = 200
# In inches, chosen to fit a column's name and value beside each bar.
_SIZE = (6.0, 3.3)


def date_sections(model: TableModel) -> list[Section]:
    rows = [
        (name, *map(percent, parts.values()))
        for name, parts in model.date_importances_.items()
        if any(parts.values())
    ]
    text = (
        "A date's importance, split into its trend over the whole period, the time of year, the "
        "day of the week and the time of day."
    )
    header = ("Column", *map(str.capitalize, DATE_PARTS))
    return [Section("What in the dates matters", text, table=[header, *rows])] if rows else []


def row_section(model: TableModel, sample: Sample) -> Section:
    positions, at = evenly_spaced(len(sample.matrix), _CANDIDATES), sample.default_output
    row = positions[int(ensemble_of(model).expected(sample.matrix[positions])[:, at].argmax())]
    choice: dict[str, Any] = {"target": at}
    if hasattr(model, "classes_"):
        choice = {"label": model.classes_[at]}
    text = (
        f"Row {sample.rows.index[row]} has one of the highest predictions. From the baseline, "
        "which is the average prediction for rows with typical values, each bar adds what one of "
        "its columns contributes (its Shapley value)."
    )
    draw = partial(plot.contributions, model, sample.rows.iloc[[row]], **choice)
    return Section("Why one row gets its prediction", text, [Figure("", draw, _SIZE)])
