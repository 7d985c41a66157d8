"""What the summary and the report say of rows or pictures that were compressed."""

from functools import partial
from typing import Any

import numpy as np

from shrinkage import plot
from shrinkage._app.codes import Reconstruction
from shrinkage._app.reports.model_report import component_sections, proof, training_section
from shrinkage._app.reports.page import Page, Section
from shrinkage._app.reports.verdict import amount, percent
from shrinkage._cells.headers import counted
from shrinkage._estimators.trained import NetworkModel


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


def page(model: Any, rebuilt: Reconstruction, name: str, notes: list[str]) -> Page:
    trained, shape = isinstance(model, NetworkModel), model._intake.shape
    sections = [training_section(model)] if trained else component_sections(model)
    if rebuilt.codes.shape[1] > 1:
        text = "Each dot is a row or a picture. Those close together are alike."
        sections.append(Section("The first two codes", text, partial(plot.codes, rebuilt.codes)))
    if shape:
        pictures = np.reshape([rebuilt.originals, rebuilt.rebuilt], (2, -1, *shape))
        text = "Some of the pictures, above what their codes rebuild."
        draw = partial(plot.before_and_after, *pictures)
        sections.append(Section("Before and after", text, draw, size=(7.0, 2.8)))
    if hasattr(model, "certificate_"):
        sections.append(proof(model.certificate_))
    return Page(f"Compressing {name}", sentences(model, rebuilt), notes, sections)
