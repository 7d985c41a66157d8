"""The figure of why one row gets its prediction."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from shrinkage._parsing.names import ColumnNames
from shrinkage._parsing.text import cell_text
from shrinkage._tabular import explanations
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._tabular.targets import ClassTargets
from shrinkage._utils.errors import InputError, counted
from shrinkage.plot import _canvas
from shrinkage.plot._canvas import BLUE, GREY, ORANGE, PALE, axes, fitted_attribute

# Chosen for legibility: the columns that get a bar of their own.
_MOST_COLUMNS = 9


def contributions(
    model: Any,
    X: Any,
    row: int = 0,
    ax: Axes | None = None,
    *,
    label: Any = None,
    target: str | int | None = None,
) -> Axes:
    """Draw how the columns of one row lead from the baseline to its prediction, as in `explain`.

    Parameters
    ----------
    model : estimator
        A fitted `TableRegressor` or `TableClassifier`.
    X : array or frame of shape (n_samples, n_features), or dict
        Raw rows, or one as a dict.
    row : int, default=0
        The position of the row in X.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    label : optional
        The class, if there are more than two.
    target : str or int, optional
        The name or position of the target, if there are several.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted_attribute(model, "feature_importances_", "a fitted table model")
    ensemble, frame = ensemble_of(model), frame_for(model, X)
    if not (isinstance(row, int | np.integer) and -len(frame) <= row < len(frame)):
        raise InputError(f"row must be a position among {counted(len(frame), 'row')}, not {row!r}.")
    frame, targets = frame.iloc[[row]], ensemble.targets
    if isinstance(targets, ClassTargets):
        at = explanations.chosen_output(targets, label)
        what, factor = f"Chance of {_canvas.label(targets.classes[at], 22)} (%)", 100
    else:
        at = explanations.chosen_output(targets, target)
        what, factor = _canvas.label(targets.names[at]), 1
    parts = explanations.contributions(ensemble, frame, ensemble.encoder.encode(frame))
    values, baseline = factor * parts[0, :-1, at], factor * parts[0, -1, at]

    order = np.argsort(-np.abs(values), kind="stable")[: np.count_nonzero(values)]
    shown, rest = np.split(order, [_MOST_COLUMNS + (len(order) == _MOST_COLUMNS + 1)])
    names, steps = [_cell(frame, ensemble.columns[j]) for j in shown], list(values[shown])
    if len(rest):
        names.append(counted(len(rest), "other column"))
        steps.append(values[rest].sum())
    ax = axes(ax)
    _waterfall(baseline, steps, names, ax)
    ax.set_xlabel(what)
    return ax


def _cell(frame: pd.DataFrame, name: str) -> str:
    value = frame[ColumnNames(frame.columns).find(name, "an input of the model")].iloc[0]
    text = f"{value:.6g}" if isinstance(value, float) else cell_text(value)
    return f"{_canvas.label(name, 18)} = {'missing' if pd.isna(value) else _canvas.label(text, 16)}"


def _waterfall(baseline: float, steps: list[float], names: list[str], ax: Axes) -> None:
    levels, places = baseline + np.cumsum([0, *steps]), np.arange(len(steps) + 2)
    # The same decimals for every number: three digits of the whole span.
    decimals = max(2 - int(np.floor(np.log10(np.ptp(levels) or abs(baseline) or 1))), 0)
    colours = [ORANGE if step > 0 else BLUE for step in steps]
    ax.vlines(levels, places[:-1], places[1:], color=PALE, linewidth=1, zorder=0)
    ax.barh(places[1:-1], steps, left=levels[:-1], height=0.7, color=colours)
    ax.plot(levels[[0, -1]], places[[0, -1]], "o", color=GREY)
    first, last = (f"{level:z,.{decimals}f}" for level in levels[[0, -1]])
    texts = [first, *(f"{step:+z,.{decimals}f}" for step in steps), last]
    rights = [levels[0], *np.maximum(levels[:-1], levels[1:]), levels[-1]]
    beside: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": "small"}
    for text, right, place in zip(texts, rights, places, strict=True):
        ax.annotate(text.replace("-", "−"), (right, place), (5, 0), **beside)
    ax.set_yticks(places, ["Baseline", *names, "Prediction"], fontsize="small")
    ax.use_sticky_edges = False
    ax.margins(x=0.06)
    ax.set_ylim(len(places) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=3)
