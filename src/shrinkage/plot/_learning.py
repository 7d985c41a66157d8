"""Loss against training time."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from shrinkage.plot._canvas import BLUE, GREY, ORANGE, axes, legend, position_of, result


def history(model: Any, ax: Axes | None = None, *, member: str | None = None) -> Axes:
    """A learning rule's loss against its updates, or a network's against its epochs.

    Of a model from `shrinkage denoise`, it draws the network named `member`, or else the last.
    """
    if curves := getattr(model, "curves_", None):
        names = list(curves)
        name = names[position_of(member, names, "network") if member else -1]
        return _training_curves(curves[name], axes(ax))
    rule = getattr(model, "_machine", None) or model
    curve, ax = result(rule, "history_", "a fitted learning rule or network"), axes(ax)
    if hasattr(curve, "validation"):
        return _training_curves(curve, ax)
    unit, name = (100, "Rows misclassified (%)") if rule._separates else (1, "Training loss")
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
    ax.set(xlabel="Passes over the rows", ylabel="Loss with the penalty")
    legend(ax.lines[-3:], ["Training rows", "Held-out rows", "Kept"], ax)
    return ax
