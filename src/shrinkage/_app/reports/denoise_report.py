"""What the summary and the report say of signals or pictures whose noise was removed."""

from functools import partial
from typing import Any

import numpy as np

from shrinkage import plot
from shrinkage._app.reports.page import Page, Section
from shrinkage._app.reports.verdict import amount, percent, span
from shrinkage._core.arrays import Host
from shrinkage._core.frames import evenly
from shrinkage._estimators.denoiser import Denoiser

_PICTURES, _SIGNALS, _LONGEST_SHOWN, _WIDEST_SHOWN = 6, 3, 1500, 400
_READINGS = {
    "rows": "Each row was taken as a signal (--along columns if each column is one).",
    "columns": "Each column was taken as a signal down the rows (--along rows if it is not).",
    "cells": "The rows seem to have no order (--along columns if they have), so what a column "
    "shares with no other was taken for noise.",
}


def applied(shape: tuple[int, ...]) -> tuple[list[str], dict[str, Any]]:
    """The sentence and the facts on data of this shape."""
    what = amount(shape[0], shape[1:])
    return [f"Denoised {what}."], {"rows": shape[0], "columns": int(np.prod(shape[1:]))}


def learnt(model: Denoiser, shape: tuple[int, ...]) -> tuple[list[str], dict[str, Any]]:
    (lines, facts), noise = applied(shape), model.noise_
    level = span(noise)
    if model.layout in _READINGS:
        lines.append(_READINGS[model.layout])
    if model.noise == "auto":
        lines.append(f"The noise is taken as white, with a deviation of {level} (--noise sets it).")
    if model.gain_ is not None:
        removed = percent(max(1 - 10 ** (-model.gain_ / 10), 0))
        lines.append(
            f"On clean examples given such noise, it removes {removed} of the squared error: a "
            f"gain of {model.gain_:.1f} dB."
        )
    elif model.members_:
        lines.append("It learnt from the noisy data alone. Clean examples (--train) may do better.")
    return lines, facts | {
        "layout": model.layout,
        "noise": noise.item() if noise.size == 1 else noise.tolist(),
        "gain_db": model.gain_,
        "members": model.members_,
    }


def model_sections(model: Denoiser) -> list[Section]:
    shares = model.members_ | {"the input itself": 1 - sum(model.members_.values())}
    rows = [(name, percent(share)) for name, share in shares.items() if share > 1e-6]
    text = "The result is a weighted mean of these, with the weights of least estimated error."
    sections = [Section("What the model is made of", text, table=[("Model", "Weight"), *rows])]
    text = "The loss as it went over the examples again and again. The best weights were kept."
    if model.gain_ is None:
        text += " Its targets were noisy too, so the loss stays far above zero."
    return sections + [
        Section(f"How the {name} learned", text, partial(plot.history, model, member=name))
        for name in model.curves_
    ]


def page(
    model: Denoiser, before: Host, after: Host, name: str, said: list[str], notes: list[str]
) -> Page:
    sections = [_samples(model.layout, before, after), *model_sections(model)]
    return Page(f"Denoising {name}", said, notes, sections)


def _samples(layout: str, before: Host, after: Host) -> Section:
    if layout == "pictures":
        height, width = before.shape[1:3]
        top, left = (max(side - _WIDEST_SHOWN, 0) // 2 for side in (height, width))
        shown = evenly(len(before), int(np.clip(1000 // width, 2, _PICTURES)))
        crop = shown, slice(top, top + _WIDEST_SHOWN), slice(left, left + _WIDEST_SHOWN)
        text = (
            "Some of the pictures" + " (their middles)" * bool(top or left) + ", above the results."
        )
        draw = partial(plot.before_and_after, before[crop], after[crop])
        return Section("Before and after", text, draw, size=(7.0, 2.8 if len(shown) > 3 else 5.5))
    text = f"Some of the {'rows' if layout == 'rows' else 'columns'}, in grey, and the results."
    if layout != "rows":
        before, after = before.T, after.T
    shown = evenly(len(before), _SIGNALS)
    before, after = (part[shown, :_LONGEST_SHOWN] for part in (before, after))
    if layout == "cells":
        order, text = after.argsort(axis=1), f"{text} Each is sorted by its result."
        before, after = (np.take_along_axis(part, order, axis=1) for part in (before, after))
    return Section(
        "Before and after", text, partial(plot.before_and_after, before, after), size=(7.0, 4.2)
    )
