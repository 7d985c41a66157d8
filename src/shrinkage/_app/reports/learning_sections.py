"""Sections on how any supervised model came about: its features, its strength and its training."""

from functools import partial
from typing import Any

import numpy as np

from shrinkage import plot
from shrinkage._app.reports.page import HALF, Figure, Section
from shrinkage._app.reports.words import figure
from shrinkage._cells.headers import counted
from shrinkage._estimators.trained import NetworkModel
from shrinkage.plot._ranking import MOST_FEATURES
from shrinkage.plot._sample import Sample
from shrinkage.plot._strength import WITH_FACTORS, WITH_PATHS, linear_part, searched_path


def ranking_sections(sample: Sample | None) -> list[Section]:
    if sample is None or not sample.targets or (count := min(len(sample.plain), MOST_FEATURES)) < 2:
        return []
    target = sample.targets[0]
    text = (
        f"Here no model is involved: each feature is ranked by how closely it follows {target} by "
        "itself. A column of categories gives a feature for each."
    )
    if len(sample.plain) > sample.count:
        text += (
            " With more features than rows, some look good by chance, so judge by the error on "
            "rows held out and not by these pictures."
        )
    heat_map = Figure(
        f"The {count} top-ranked features, a line for each. A line that changes colour from left "
        f"to right goes with {target}.",
        partial(plot.feature_heat_map, sample, None),
        (HALF[0], max(1.9 + 0.1 * count, min(1.6 + 0.18 * count, 5))),
    )
    scatter = Figure(
        f"Each dot is a row, placed by the top {min(count, 3)} features. Where the colours part, "
        f"these few already tell much of {target}.",
        partial(plot.top_features, sample, None),
        (HALF[0], 4.0),
    )
    return [Section("Each feature taken alone", text, [heat_map, scatter])]


def strength_sections(model: Any, sample: Sample | None, remark: str = "") -> list[Section]:
    figures, linear = [], linear_part(model)
    if searched_path(model):
        caption = (
            "The error at each strength tried. The marked one had the least, or came close with a "
            "simpler model."
        )
        figures.append(Figure(caption, partial(plot.path, model)))
    if sample and sample.targets and isinstance(linear, WITH_PATHS):
        outputs = sample.targets if sample.classes is None else sample.classes
        which = outputs[int(sample.classes is not None and len(outputs) == 2)]
        caption = (
            f"Each line is the weight of one feature in predicting {which}. All shrink towards "
            "zero as the penalty grows, and the dashed line is the choice."
        )
        figures.append(Figure(caption, partial(plot.coefficient_paths, model, sample, None)))
    if sample and isinstance(linear, WITH_FACTORS):
        caption = (
            "The columns vary together in patterns, and the faint ones are the least reliable. "
            "Ridge turns those down gradually, where PCA would keep or drop each one whole."
        )
        figures.append(Figure(caption, partial(plot.shrinking_factors, model, sample)))
    text = (
        "A penalty holds a model back from following the noise. Too weak a penalty fits "
        f"accidents of these rows, and too strong a one misses the signal. {remark}"
    )
    return [Section("The strength of the penalty", text.strip(), figures)] if figures else []


def training_section(model: Any) -> Section:
    caption = (
        "The loss as the network went over its rows again and again. The weights that did best on "
        "the rows held out were kept."
    )
    text = "Training did not improve on its starting weights." * (model.history_.best == 0)
    return Section("How the network learned", text, [Figure(caption, partial(plot.history, model))])


def machine_sections(model: Any) -> list[Section]:
    """For a margin classifier, a learning rule or a network."""
    if isinstance(model, NetworkModel):
        return [training_section(model)]
    sections, said = [], []
    if hasattr(model, "support_") and getattr(model, "loss", "hinge") in ("hinge", "perceptron"):
        said.append(f"The boundary rests on {counted(len(model.support_), 'training row')}.")
    if hasattr(model, "margin_"):
        least = float(np.min(model.margin_))
        said.append(
            f"It separates the classes, and the nearest row lies {figure(least)} from it."
            if least > 0
            else "It leaves some training rows on the wrong side."
        )
    if said:
        sections.append(Section("The boundary between the classes", " ".join(said)))
    if hasattr(model, "history_"):
        caption = "The loss on the training rows as the rule went over them again and again."
        curve = Figure(caption, partial(plot.history, model))
        sections.append(Section("How the rule learned", figures=[curve]))
    return sections
