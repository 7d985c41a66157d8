"""Figures of a model's errors: on held-out rows, and as it trained."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from sklearn.base import is_classifier

from shrinkage._base.estimator import may_be_training_targets
from shrinkage._margin.rules import seeks_separation
from shrinkage._tabular.metrics import Metrics, ValidationResults, wilson_interval
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._utils.arrays import to_numpy
from shrinkage._utils.errors import InputError
from shrinkage.plot._canvas import (
    BLUE,
    GREY,
    ORANGE,
    axes,
    dots,
    fitted_attribute,
    label,
    legend,
    name_ticks,
    position_of,
    wrapped_estimator,
)

# Chosen so that the counts in a confusion matrix stay legible.
_MOST_CLASSES = 20


def held_out(model: Any, y: Any = None, ax: Axes | None = None, *, target: str | int = 0) -> Axes:
    """Draw the predictions for held-out rows against their true values.

    Parameters
    ----------
    model : estimator
        A `TableRegressor` (once saved, it has only a histogram), or a model with `loo_residuals_`.
    y : array of shape (n_samples,) or (n_samples, n_targets), optional
        The training targets. A `TableRegressor` does not need them.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    target : str or int, default=0
        The name or position of the target, if there are several.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if is_classifier(model):
        raise InputError("This figure needs a regressor. For a classifier, draw `confusion`.")
    if isinstance(model, TableModel):
        ensemble = ensemble_of(model)
        at = position_of(target, ensemble.targets.names, "target")
        return draw_record(ensemble.validation, at, ensemble.targets.names[at], ax)
    residuals = fitted_attribute(
        model, "loo_residuals_", "a TableRegressor, or a model with loo_residuals_"
    )
    if not are_training_targets(model, y):
        raise InputError("This figure needs the y that the model was fitted to.")
    truth = np.reshape(to_numpy(y), (len(residuals), -1))
    predicted = truth - residuals.reshape(truth.shape)
    names = list(getattr(y, "columns", [getattr(y, "name", "") or "value"] * truth.shape[1]))
    at = position_of(target, names, "target")
    return draw_against_truth(predicted[:, at], truth[:, at], names[at], ax)


def are_training_targets(model: Any, y: Any) -> bool:
    if y is None or np.shape(y) != np.shape(getattr(model, "loo_residuals_", 0)):
        return False
    return may_be_training_targets(model, y)


def draw_against_truth(
    predicted: NDArray, truth: NDArray, name: str, ax: Axes | None, **style: Any
) -> Axes:
    ax = axes(ax)
    if style:
        ax.scatter(predicted, truth, color=BLUE, linewidths=0, **style)
    else:
        dots(np.column_stack([predicted, truth]), ax)
    ax.axline((truth[0], truth[0]), slope=1, color=GREY, linewidth=1)
    ax.set(xlabel=f"Predicted {label(name)}", ylabel=f"True {label(name, 24)}")
    return ax


def draw_record(validation: ValidationResults, at: int, name: str, ax: Axes | None) -> Axes:
    """The held-out predictions of one target or, from a saved model, their histogram."""
    if rows := validation.held_out:
        return draw_against_truth(rows.predicted[:, at], rows.truth[:, at], name, ax)
    counts = validation.metrics.counts[at]
    low, high = validation.metrics.bins[at]
    centres = np.linspace(low, high, 2 * len(counts) + 1)[1::2]
    across, up = np.nonzero(counts)
    sizes = 6 + 70 * counts[across, up] / counts.max()
    return draw_against_truth(centres[across], centres[up], name, ax, s=sizes, alpha=0.7)


def class_metrics(model: Any) -> tuple[NDArray, Metrics]:
    wanted = "a fitted TableClassifier"
    fitted_attribute(model, "members_", wanted)
    return fitted_attribute(model, "classes_", wanted), ensemble_of(model).validation.metrics


def confusion(model: Any, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix of `predict` on held-out rows, for the 20 most common classes.

    Parameters
    ----------
    model : estimator
        A fitted `TableClassifier`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return draw_confusion(*class_metrics(model), ax)


def draw_confusion(classes: NDArray, metrics: Metrics, ax: Axes | None) -> Axes:
    counts, ax = metrics.counts, axes(ax)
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
    """Draw how often the most probable class was right on held-out rows, against its probability.

    Each dot is a bin of rows with similar probabilities. Its bar is Wilson's 90% interval.

    Parameters
    ----------
    model : estimator
        A fitted `TableClassifier`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return draw_calibration(class_metrics(model)[1], ax)


def draw_calibration(metrics: Metrics, ax: Axes | None) -> Axes:
    (predicted, observed, counts), ax = metrics.bins.T, axes(ax)
    low, high = wilson_interval(observed, counts)
    least = 100 * min(predicted.min(), 0.9)
    ax.plot([least, 100], [least, 100], color=GREY, linewidth=1)
    ax.vlines(100 * predicted, 100 * low, 100 * high, color=BLUE, alpha=0.5)
    ax.plot(100 * predicted, 100 * observed, "o", color=BLUE)
    ax.set(xlabel="Predicted probability (%)", ylabel="How often it was right (%)")
    return ax


def history(model: Any, ax: Axes | None = None, *, member: str | None = None) -> Axes:
    """Draw a learning rule's loss against its updates, or a network's against its epochs.

    Parameters
    ----------
    model : estimator
        A fitted learning rule or network, or a model from `shrinkage denoise`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    member : str, optional
        Which of a denoiser's networks. By default, the last.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if curves := getattr(model, "curves_", None):
        names = list(curves)
        name = names[position_of(member, names, "network") if member else -1]
        return _training_curves(curves[name], axes(ax))
    rule = wrapped_estimator(model)
    curve, ax = fitted_attribute(rule, "history_", "a fitted learning rule or network"), axes(ax)
    if hasattr(curve, "validation"):
        return _training_curves(curve, ax)
    unit, name = (100, "Rows misclassified (%)") if seeks_separation(rule) else (1, "Training loss")
    ax.plot(curve.updates, unit * curve.loss, ".-" if len(curve) < 50 else "-", color=BLUE)
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel="Updates", ylabel=name)
    return ax


def _training_curves(curve: Any, ax: Axes) -> Axes:
    ax.plot(curve.epochs, curve.loss, color=GREY, linewidth=1)
    ax.plot(curve.epochs, curve.validation, color=BLUE)
    ax.plot(curve.epochs[curve.best], curve.validation[curve.best], "o", color=ORANGE)
    both = np.r_[curve.loss, curve.validation]
    if 0 < 10 * both.min() < both.max():
        ax.set_yscale("log")
    ax.set(xlabel="Epochs", ylabel="Loss with the penalty")
    legend(ax.lines[-3:], ["Training rows", "Held-out rows", "Kept"], ax)
    return ax
