"""How a model did on rows that it had not seen."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Host, to_host
from shrinkage._errors import InputError
from shrinkage._estimators.record import Record, plausible_shares
from shrinkage.plot._canvas import BLUE, GREY, axes, dots, label, name_ticks, position_of, result

_MOST_CLASSES = 20
_MOST_BINS, _ROWS_PER_BIN = 10, 12


def held_out(model: Any, y: Any = None, ax: Axes | None = None, *, target: str | int = 0) -> Axes:
    """Predictions for rows that the model had not seen, against their true values.

    A `TableRegressor` remembers both. A regressor with `loo_residuals_` needs `y`. Of several
    targets, `target` names one or gives its position.
    """
    if is_classifier(model):
        raise InputError("This figure needs a regressor. For a classifier, draw `confusion`.")
    if hasattr(model, "_record"):
        truth, predicted, names = model._record.truth, model._record.predicted, model._target_names
    else:
        residuals = result(
            model, "loo_residuals_", "a TableRegressor, or a model that left rows out"
        )
        if y is None or np.shape(y) != residuals.shape:
            raise InputError("This figure needs the y that the model was fitted to.")
        truth = np.reshape(to_host(y), (len(residuals), -1))
        predicted = truth - residuals.reshape(truth.shape)
        names = list(getattr(y, "columns", [getattr(y, "name", "") or "value"] * truth.shape[1]))
    at, ax = position_of(target, names, "target"), axes(ax)
    dots(np.column_stack([predicted[:, at], truth[:, at]]), ax)
    ax.axline((truth[0, at], truth[0, at]), slope=1, color=GREY, linewidth=1)
    ax.set(xlabel=f"Predicted {label(names[at])}", ylabel=f"True {label(names[at], 24)}")
    return ax


def _class_record(model: Any) -> tuple[Host, Record]:
    wanted = "a fitted TableClassifier"
    return result(model, "classes_", wanted), result(model, "_record", wanted)


def confusion(model: Any, ax: Axes | None = None) -> Axes:
    """How often a `TableClassifier` took each class for each other, among the 20 commonest."""
    (classes, record), ax = _class_record(model), axes(ax)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (record.truth.argmax(axis=1), record.predicted.argmax(axis=1)), 1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(shown, shown)]
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    size = np.clip(64 / len(shown), 5, 11)
    for (i, j), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        if count or len(shown) <= 10:
            colour = "white" if shares[i, j] > 0.55 else "black"
            ax.text(j, i, f"{count:,}", ha="center", va="center", color=colour, fontsize=size)
    name_ticks(range(len(shown)), list(classes[shown]), ax, room=34)
    ax.set_yticks(range(len(shown)), [label(name, 18) for name in classes[shown]])
    ax.tick_params(length=0, labelsize=np.clip(130 / len(shown), 6, 10))
    ax.spines[:].set_visible(False)
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax


def calibration(model: Any, ax: Axes | None = None) -> Axes:
    """How often a `TableClassifier` was right on held-out rows, against how sure it was.

    Each dot is a group of rows of like confidence. Its bar is Wilson's 90% interval.
    """
    record, ax = _class_record(model)[1], axes(ax)
    sure = record.predicted.max(axis=1)
    right = record.predicted.argmax(axis=1) == record.truth.argmax(axis=1)
    groups = _confidence_groups(sure)
    weights = np.bincount(groups, record.weights)
    said, seen = (np.bincount(groups, record.weights * x) / weights for x in (sure, right))
    low, high = plausible_shares(seen, weights**2 / np.bincount(groups, record.weights**2))
    least = 100 * min(sure.min(), 0.9)
    ax.plot([least, 100], [least, 100], color=GREY, linewidth=1)
    ax.vlines(100 * said, 100 * low, 100 * high, color=BLUE, alpha=0.5)
    ax.plot(100 * said, 100 * seen, "o", color=BLUE)
    ax.set(xlabel="How sure it was (%)", ylabel="How often it was right (%)")
    return ax


def _confidence_groups(sure: Host) -> Host:
    """Equal steps of confidence, with the sparse ones joined to the next."""
    steps = ((sure - sure.min()) / (np.ptp(sure) or 1.0) * _MOST_BINS).astype(int)
    counts, joined = np.bincount(steps), []
    group = held = 0
    for step, count in enumerate(counts):
        joined.append(group)
        if (held := held + count) >= _ROWS_PER_BIN <= counts[step + 1 :].sum():
            group, held = group + 1, 0
    return np.array(joined)[steps]
