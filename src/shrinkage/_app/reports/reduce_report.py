"""What the summary and the report say of rows or pictures that were compressed."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shrinkage import plot
from shrinkage._app.codes import Reconstruction
from shrinkage._app.reports.learning_sections import training_section
from shrinkage._app.reports.page import HALF, Figure, Page, Section
from shrinkage._app.reports.proof import proof
from shrinkage._app.reports.words import amount, percent
from shrinkage._cells.headers import counted
from shrinkage._core.base.arrays import Host, spans
from shrinkage._estimators.trained import NetworkModel
from shrinkage.plot._canvas import column_names

_SIGNALS = 3
# Pictures this many pixels wide lose their detail three abreast.
_LARGE_PICTURE = 200


def facts(model: Any, rebuilt: Reconstruction) -> dict[str, Any]:
    known = {
        "model": type(model).__name__,
        "rows": rebuilt.count,
        "columns": model.n_features_in_,
        "components": rebuilt.codes.shape[1],
        **({"rank": model.rank_} if hasattr(model, "rank_") else {"epochs": model.epochs_}),
        "variance_kept": rebuilt.share,
        "scaled": model.scale,
    }
    return known | ({"gap": model.certificate_.gap} if hasattr(model, "certificate_") else {})


def sentences(model: Any, rebuilt: Reconstruction) -> list[str]:
    count, size, shape = rebuilt.count, rebuilt.codes.shape[1], model._intake.shape
    what = amount(count, shape or (model.n_features_in_,))
    lines = [
        f"Compressed {what} to {counted(size, 'number')} each.",
        f"That keeps {percent(rebuilt.share)} of the variance.",
    ]
    if model.scale:
        return [*lines, "Each column was first scaled to the same spread (--no-scale stops that)."]
    if shape:
        return lines
    return [*lines, "The columns were taken to share one unit (--scale if they do not)."]


def notes(model: Any) -> list[str]:
    if getattr(model, "rank_", True):
        return []
    return [
        "No direction stands above the noise: the columns vary independently, so there is little "
        "to compress. One code is written all the same."
    ]


def pattern_sections(
    model: Any, X: Any, codes: Host | None, labels: Any = None, shape: tuple[int, ...] | None = None
) -> list[Section]:
    """The spectrum, the loadings and the scores, as far as the model and the rows give them."""
    figures, trained = [], isinstance(model, NetworkModel)
    if X is not None or hasattr(model, "explained_variance_ratio_"):
        caption = "How much of the variation each pattern carries. " + (
            "The network's code has as many numbers as there are left of the dashed line, and may "
            "hold more than these straight patterns do."
            if trained
            else "Those left of the dashed line are kept. A level tail is noise."
        )
        figures.append(Figure(caption, partial(plot.spectrum, model, X)))
    if not trained:
        caption = (
            "The strongest patterns (loadings). What has weights of one sign rises and falls "
            "together."
        )
        figures.append(Figure(caption, partial(plot.components, model, shape=shape)))
    if codes is not None:
        colours = "" if labels is None else f", coloured by {labels.name}"
        caption = (
            f"The first codes (scores), a dot for each{colours}. Those close together are alike."
        )
        figures.append(Figure(caption, partial(plot.codes, codes, labels=labels)))
    text = "The data are described as a mix of a few patterns. A code is the amount of one of them."
    return [Section("The patterns", text, figures)] if figures else []


def _before_and_after(model: Any, rebuilt: Reconstruction) -> Section:
    pair = np.array([rebuilt.originals, rebuilt.rebuilt])
    if shape := model._intake.shape:
        pictures = pair.reshape(2, -1, *shape)
        return pictures_section("Some of the pictures, above what their codes rebuild.", *pictures)
    caption = "Three of the rows, and what their codes rebuild."
    if model.scale:
        rows = pd.DataFrame(rebuilt.rows)
        pair = (pair - rows.mean().to_numpy()) / rows.std().replace(0, 1).to_numpy()
        caption += " Each column is drawn in units of its own spread."
    draw = partial(plot.before_and_after, *pair[:, ::2][:, :_SIGNALS], columns=column_names(model))
    return Section("Before and after", figures=[Figure(caption, draw, (HALF[0], 4.0))])


def pictures_section(caption: str, before: Host, after: Host) -> Section:
    """Three pictures to a figure, so that a narrow window can show one figure below another."""
    across = 3 if before.shape[2] < _LARGE_PICTURE else 1
    parts = spans(len(before), across)
    tall = np.clip(2 * (HALF[0] - 0.4) / across * before.shape[1] / before.shape[2], 1, 7) + 0.2
    draws = [partial(plot.before_and_after, before[part], after[part]) for part in parts]
    figures = [Figure("", draw, (HALF[0], float(tall))) for draw in draws[:2]]
    return Section("Before and after", caption, figures)


def page(
    model: Any, rebuilt: Reconstruction, name: str, notes: list[str], labels: Any = None
) -> Page:
    """`labels` is a named series with a class for each code."""
    sections = [
        *pattern_sections(model, rebuilt.rows, rebuilt.codes, labels),
        _before_and_after(model, rebuilt),
    ]
    if isinstance(model, NetworkModel):
        sections.append(training_section(model))
    if hasattr(model, "certificate_"):
        sections.append(proof(model.certificate_))
    first, second, *rest = sentences(model, rebuilt)
    notes = list(dict.fromkeys([*notes, *getattr(model, "notes_", ())]))
    return Page(f"Compressing {name}", [f"{first} {second}", *rest], notes, sections)
