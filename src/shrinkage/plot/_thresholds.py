"""Figures of what a classifier's threshold trades: the ROC, precision-recall and cost curves."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from shrinkage._tabular.costs import threshold_for
from shrinkage._tabular.curves import ThresholdCurve
from shrinkage._tabular.metrics import Metrics
from shrinkage._tabular.prediction import costs_of
from shrinkage._utils.errors import InputError
from shrinkage.plot._accuracy import class_metrics
from shrinkage.plot._canvas import BLUE, COLOURS, GREY, ORANGE, axes, label, legend

# A little room, so that a curve along an edge is not hidden by the axis.
_PERCENT = (-2, 102)


def roc(model: Any, ax: Axes | None = None) -> Axes:
    """Draw the ROC curve on held-out rows: of the rarer of two classes, or of the 8 most common.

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
    return draw_roc(*class_metrics(model), ax)


def precision_recall(model: Any, ax: Axes | None = None) -> Axes:
    """Draw precision against recall on held-out rows, for the classes that `roc` draws.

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
    return draw_precision_recall(*class_metrics(model), ax)


def cost_curve(model: Any, ax: Axes | None = None) -> Axes:
    """Draw the mean cost of a held-out row against the threshold for the rarer of two classes.

    Without `cost` or `class_weight`, the mean cost is the error rate.

    Parameters
    ----------
    model : estimator
        A fitted `TableClassifier` of two classes.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return draw_cost_curve(*class_metrics(model), costs_of(model), ax)


def _shown(metrics: Metrics) -> list[ThresholdCurve]:
    if not metrics.curves:
        raise InputError("This figure needs held-out rows of at least two classes.")
    commonest = sorted(metrics.curves, key=lambda curve: -curve.share)[: len(COLOURS)]
    return sorted(commonest, key=lambda curve: curve.label)


def _finish(lines: list[Any], names: list[Any], chance: tuple[Any, Any], ax: Axes) -> Axes:
    if len(chance[0]):
        lines, names = [*lines, *ax.plot(*chance, "--", color=GREY, lw=1)], [*names, "Chance"]
    ax.set(xlim=_PERCENT, ylim=_PERCENT)
    legend(lines, names, ax)
    return ax


def draw_roc(classes: NDArray, metrics: Metrics, ax: Axes | None) -> Axes:
    curves, ax = _shown(metrics), axes(ax)
    lines = [
        ax.plot(100 * curve.false_positive_rate, 100 * curve.recall, color=colour)[0]
        for curve, colour in zip(curves, COLOURS, strict=False)
    ]
    ax.set(xlabel="False positive rate (%)", ylabel="Recall (%)")
    return _finish(lines, [classes[curve.label] for curve in curves], ([0, 100], [0, 100]), ax)


def draw_precision_recall(classes: NDArray, metrics: Metrics, ax: Axes | None) -> Axes:
    curves, ax = _shown(metrics), axes(ax)
    # In steps, whose area is the average precision. Straight lines would overstate it.
    lines = [
        ax.step(100 * curve.recall, 100 * curve.precision, where="pre", color=colour)[0]
        for curve, colour in zip(curves, COLOURS, strict=False)
    ]
    ax.set(xlabel="Recall (%)", ylabel="Precision (%)")
    chance = ([0, 100], [100 * curves[0].share] * 2) if len(curves) == 1 else ([], [])
    return _finish(lines, [classes[curve.label] for curve in curves], chance, ax)


def draw_cost_curve(
    classes: NDArray, metrics: Metrics, costs: NDArray | None, ax: Axes | None
) -> Axes:
    if len(classes) != 2:
        raise InputError(f"This figure needs two classes, and the model has {len(classes)}.")
    (curve,), ax = _shown(metrics), axes(ax)
    heights = curve.mean_cost(np.full(2, 100.0) if costs is None else costs)
    ax.plot(100 * curve.thresholds, heights, color=BLUE)
    used = ax.axvline(100 * threshold_for(curve.label, costs), color=ORANGE)
    fixed = ax.axhline(min(heights[0], heights[-1]), linestyle="--", color=GREY, linewidth=1)
    # The worse fixed guess may cost a hundred times more, and would flatten what matters.
    ax.set(xlim=_PERCENT, ylim=(0, 1.05 * min(heights.max(), 2 * min(heights[0], heights[-1]))))
    ax.set_xlabel(f"Threshold on the probability of {label(classes[curve.label], 16)} (%)")
    ax.set_ylabel("Wrong class (%)" if costs is None else "Mean cost of a row")
    legend([used, fixed], ["The model's threshold", "Best fixed guess"], ax)
    return ax
