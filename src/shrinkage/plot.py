"""The report's figures. Each takes a fitted model or its output, and axes, and returns the axes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from shrinkage._core.devices import brought_home
from shrinkage._errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "before_and_after",
    "codes",
    "components",
    "confusion",
    "flagged_cells",
    "held_out",
    "history",
    "importances",
    "path",
    "spectrum",
]

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#c77700", "#5a6675"
_MOST_BARS = 15
_MOST_DOTS = 5000
_MOST_CLASSES = 20
_MOST_PICTURES = 6
_MOST_CURVES = 3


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
    return brought_home(value)


def held_out(model: Any, ax: "Axes | None" = None, *, target: int = 0) -> "Axes":
    """A `TableRegressor`'s predictions for rows it had not seen, against their true values."""
    _result(model, "_intervals", "a fitted TableRegressor")
    record, ax = _result(model, "_record", "a fitted TableRegressor"), _axes(ax)
    truth = record.truth[:, target]
    _scatter(record.predicted[:, target], truth, ax)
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
    order = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), _MOST_BARS)][::-1]
    ax.barh(range(len(order)), 100 * shares[order], color=_BLUE)
    ax.set_yticks(range(len(order)), [_label(model._names[j]) for j in order])
    ax.set(xlabel="Importance (%)")
    return ax


def path(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Held-out loss against the strength of the penalty, with the choice marked."""
    searched = getattr(model, "_path", None) or _result(model, "path_", "a model that searched")
    order, ax = np.argsort(searched.alphas), _axes(ax)
    alphas, loss = searched.alphas[order], searched.loss[order].reshape(len(order), -1)
    ax.plot(alphas, loss, color=_BLUE)
    chosen = getattr(getattr(model, "_machine", None) or model, "alpha_", None)
    marks = (loss if chosen is None else np.abs(alphas[:, None] - chosen)).argmin(axis=0)
    ax.plot(alphas[marks], loss[marks, np.arange(loss.shape[1])], "o", color=_ORANGE)
    if alphas[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=min(alphas[alphas > 0], default=1))
    ax.set(xlabel="Strength (alpha)", ylabel="Held-out loss")
    return ax


def history(model: Any, ax: "Axes | None" = None, *, member: str | None = None) -> "Axes":
    """A learning rule's loss against its updates, or a network's against its epochs.

    Of a model from `shrinkage denoise`, it draws the network named `member`, or else the last.
    """
    if curves := getattr(model, "curves_", None):
        return _training_curves(curves[member or list(curves)[-1]], _axes(ax))
    rule = getattr(model, "_machine", None) or model
    curve, ax = _result(rule, "history_", "a fitted learning rule or network"), _axes(ax)
    if hasattr(curve, "validation"):
        return _training_curves(curve, ax)
    unit, label = (100, "Rows misclassified (%)") if rule._separates else (1, "Training loss")
    ax.plot(curve.updates, unit * curve.loss, ".-" if len(curve) < 50 else "-", color=_BLUE)
    ax.set(xlabel="Updates", ylabel=label)
    return ax


def spectrum(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Each of a `PCA`'s components' share of the variance, and the running total."""
    shares, ax = 100 * _result(model, "explained_variance_ratio_", "a fitted PCA"), _axes(ax)
    numbers = np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, color=_BLUE, label="Each")
    ax.plot(numbers, shares.cumsum(), ".-", color=_ORANGE, label="So far")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="Component", ylabel="Variance (%)", ylim=(0, 103))
    ax.legend(frameon=False)
    return ax


def components(model: Any, ax: "Axes | None" = None) -> "Axes":
    """A reducer's first directions: as pictures, as bars for a few columns, or as curves."""
    directions = brought_home(getattr(model, "decoder_", None))
    if directions is None:
        directions = _result(model, "components_", "a fitted reducer")
    if shape := getattr(getattr(model, "_intake", None), "shape", None):
        shown = directions[:_MOST_PICTURES].reshape(
            -1, *shape[:2], directions[0].size // (shape[0] * shape[1])
        )
        pictures = [p / (np.abs(p).max() or 1.0) for p in shown.mean(axis=-1)]
        return _sheet(np.array([pictures]), _axes(ax), cmap="RdBu_r", vmin=-1, vmax=1)
    shown, ax = directions[:_MOST_CURVES], _axes(ax)
    few, places = shown.shape[1] <= _MOST_BARS, np.arange(shown.shape[1])
    for k, colour in enumerate((_BLUE, _ORANGE, _GREY)[: len(shown)]):
        style: dict[str, Any] = {"color": colour, "label": f"Component {k + 1}"}
        if few:
            ax.bar(places + 0.27 * (k - (len(shown) - 1) / 2), shown[k], 0.27, **style)
        else:
            ax.plot(places, shown[k], linewidth=1, **style)
    _name_columns(model, ax)
    ax.axhline(0, color="black", linewidth=0.5)
    ax.set(ylabel="Weight")
    ax.legend(frameon=False, ncols=len(shown), loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def codes(values: Any, ax: "Axes | None" = None) -> "Axes":
    """The first two columns of a reducer's `transform`, a dot for each row."""
    values, ax = np.asarray(values), _axes(ax)
    if values.ndim != 2 or values.shape[1] < 2:
        raise InputError(f"This figure needs at least two codes for each row, not {values.shape}.")
    _scatter(values[:, 0], values[:, 1], ax)
    ax.set(xlabel="Code 1", ylabel="Code 2")
    return ax


def before_and_after(before: Any, after: Any, ax: "Axes | None" = None) -> "Axes":
    """Two stacks of pictures, the first in a row above the second, or of signals, overlaid."""
    if np.ndim(before) == 2:
        return _overlay(np.asarray(before), np.asarray(after), _axes(ax))
    low, high = float(np.min(before)), float(np.max(before))
    shades = np.clip((np.array([before, after], float) - low) / ((high - low) or 1.0), 0, 1)
    shades = shades[..., 0] if shades.shape[4:] == (1,) else shades
    return _sheet(shades, _axes(ax), cmap="gray", vmin=0, vmax=1)


def flagged_cells(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Where in its table a `RobustPCA` found bad cells."""
    flagged, ax = _result(model, "outliers_", "a fitted RobustPCA"), _axes(ax)
    rows, columns = np.nonzero(flagged)
    width = float(np.clip(250 / flagged.shape[1], 2, 30))
    ax.scatter(columns, rows + 1, width**2, color=_ORANGE, marker="_", rasterized=True)
    _name_columns(model, ax)
    ax.set(ylabel="Row of data", xlim=(-0.5, flagged.shape[1] - 0.5), ylim=(len(flagged) + 1, 0))
    return ax


def _training_curves(curve: Any, ax: "Axes") -> "Axes":
    ax.plot(curve.epochs, curve.loss, color=_GREY, linewidth=1, label="Training rows")
    ax.plot(curve.epochs, curve.validation, color=_BLUE, label="Held-out rows")
    ax.plot(
        curve.epochs[curve.best], curve.validation[curve.best], "o", color=_ORANGE, label="Kept"
    )
    both = np.r_[curve.loss, curve.validation]
    if 0 < 10 * both.min() < both.max():
        ax.set_yscale("log")
    ax.set(xlabel="Epochs", ylabel="Loss with the penalty")
    ax.legend(frameon=False)
    return ax


def _overlay(before: Any, after: Any, ax: "Axes") -> "Axes":
    for k, pair in enumerate(zip(before, after, strict=True)):
        rough, smooth = (np.array(pair) - pair[0].min()) / (np.ptp(pair[0]) or 1.0) - 1.1 * k
        ax.plot(rough, color=_GREY, linewidth=0.6, alpha=0.6)
        ax.plot(smooth, color=_BLUE, linewidth=1.3)
    ax.spines["left"].set_visible(False)
    ax.set(xlabel="Position", yticks=[])
    return ax


def _scatter(x: Any, y: Any, ax: "Axes") -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
    opacity = float(np.clip(15 / len(shown) ** 0.5, 0.15, 0.8))
    ax.scatter(x[shown], y[shown], s=12, color=_BLUE, alpha=opacity, linewidths=0, rasterized=True)


def _name_columns(model: Any, ax: "Axes") -> None:
    count = model.n_features_in_
    names = getattr(model, "feature_names_in_", np.arange(count))
    places = np.arange(0, count, -(-count // _MOST_BARS))
    ax.set_xticks(places, [_label(name, 20) for name in names[places]], rotation=45, ha="right")


def _sheet(rows: Any, ax: "Axes", **style: Any) -> "Axes":
    ax.imshow(np.vstack([np.hstack(list(row)) for row in rows]), **style)
    ax.set_axis_off()
    return ax
