"""The report's figures. Each takes a fitted model and Matplotlib axes, and returns the axes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from shrinkage._errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["confusion", "held_out", "importances", "path"]

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#c77700", "#5a6675"
_MOST_BARS = 15
_MOST_DOTS = 5000
_MOST_CLASSES = 20


def _axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _label(text: object, most: int = 32) -> str:
    """Users' text, short, on one line, and with its dollar signs kept from starting TeX."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return (line if len(line) <= most else line[: most - 1] + "…").replace("$", r"\$")


def _result(model: Any, name: str, wanted: str) -> Any:
    if (value := getattr(model, name, None)) is None:
        raise InputError(f"This figure needs {wanted}, which this {type(model).__name__} is not.")
    return value


def held_out(model: Any, ax: "Axes | None" = None, *, target: int = 0) -> "Axes":
    """A `TableRegressor`'s predictions for rows it had not seen, against their true values."""
    _result(model, "_intervals", "a fitted TableRegressor")
    record, ax = _result(model, "_record", "a fitted TableRegressor"), _axes(ax)
    shown = np.random.default_rng(0).permutation(len(record.truth))[:_MOST_DOTS]
    truth, predicted = record.truth[shown, target], record.predicted[shown, target]
    opacity = float(np.clip(15 / len(shown) ** 0.5, 0.15, 0.8))
    ax.scatter(predicted, truth, s=12, color=_BLUE, alpha=opacity, linewidths=0, rasterized=True)
    ax.axline((truth[0], truth[0]), slope=1, color=_GREY, linewidth=1)
    name = _label(model._target_names[target])
    ax.set(xlabel=f"Predicted {name}", ylabel=f"True {name}")
    return ax


def confusion(model: Any, ax: "Axes | None" = None) -> "Axes":
    """How often a `TableClassifier` took each class for each other, among the 20 commonest."""
    classes = _result(model, "classes_", "a fitted TableClassifier")
    record, ax = _result(model, "_record", "a fitted TableClassifier"), _axes(ax)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (record.truth.argmax(axis=1), record.predicted.argmax(axis=1)), 1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(shown, shown)]
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (i, j), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        colour, size = "white" if shares[i, j] > 0.55 else "black", 10 if len(shown) < 11 else 6
        ax.text(j, i, f"{count:,}", ha="center", va="center", color=colour, fontsize=size)
    names = [_label(label, 20) for label in classes[shown]]
    crowded = len(names) * max(map(len, names)) > 48
    ax.set_xticks(
        range(len(names)), names, rotation=45 * crowded, ha="right" if crowded else "center"
    )
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax


def importances(model: Any, ax: "Axes | None" = None) -> "Axes":
    """The 15 columns that matter most to a table model."""
    shares, ax = _result(model, "feature_importances_", "a fitted table model"), _axes(ax)
    order = np.argsort(-shares, kind="stable")[:_MOST_BARS][::-1]
    ax.barh(range(len(order)), 100 * shares[order], color=_BLUE)
    ax.set_yticks(range(len(order)), [_label(model._names[j]) for j in order])
    ax.set(xlabel="Importance (%)")
    return ax


def path(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Held-out loss against the strength of the penalty, with the least marked."""
    searched = getattr(model, "_path", None) or _result(model, "path_", "a model that searched")
    order, ax = np.argsort(searched.alphas), _axes(ax)
    alphas, loss = searched.alphas[order], searched.loss[order].reshape(len(order), -1)
    ax.plot(alphas, loss, color=_BLUE)
    ax.plot(alphas[loss.argmin(axis=0)], loss.min(axis=0), "o", color=_ORANGE)
    if alphas[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=min(alphas[alphas > 0], default=1))
    ax.set(xlabel="Strength (alpha)", ylabel="Held-out loss")
    return ax
