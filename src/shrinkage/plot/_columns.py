"""Figures of which columns matter and what they do: in a table model, and each taken alone."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from numpy.typing import NDArray
from sklearn.base import is_classifier

from shrinkage._data.dataset import Dataset, best_first, correlations
from shrinkage._parsing.columns import parse_column
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular.encoder import Input
from shrinkage._tabular.ensemble import Ensemble
from shrinkage._tabular.features import BagOfWords, NumericEncoding, as_text
from shrinkage._tabular.ngrams import NGramEncoding
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._utils.arrays import TINY, evenly_spaced
from shrinkage._utils.errors import InputError
from shrinkage.plot._canvas import (
    BLUE,
    COLOURS,
    MOST_BARS,
    Sample,
    along_columns,
    axes,
    channels,
    dots,
    dots_by_class,
    fitted_attribute,
    label,
    legend,
    name_ticks,
    position_of,
)

# Chosen for legibility: an effect's points along a scale, its categories, and its classes.
_STEPS, _MOST_LEVELS, _MOST_CURVES = 20, 10, 4
# Rules of thumb for speed: the rows, and the cells, over which an effect is averaged.
_AVERAGED_ROWS, _AVERAGED_CELLS = 40, 2**14
# Rule of thumb: past these quantiles, an outlier would flatten the rest of the curve.
_QUANTILES = 0.02, 0.98
# Chosen for legibility: a heat map's features, its strips of rows, and the classes named on it.
MOST_FEATURES, _MOST_STRIPS, _MOST_NAMED_CLASSES = 100, 300, 12
# In standard deviations, which cover 99% of a Gaussian feature.
_COLOUR_RANGE = 2.5
# A correlation that is 1 but for rounding in float32.
_REPEAT = 1 - 1e-6


def importances(model: Any, ax: Axes | None = None, *, in_order: bool = False) -> Axes:
    """Draw the importance of the 15 columns that matter most.

    Parameters
    ----------
    model : estimator
        A fitted `TableRegressor` or `TableClassifier`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    in_order : bool, default=False
        Draw every column that the model uses instead, in the table's order. Of a spectrum, that is
        its channels along their wavelengths.

    Returns
    -------
    matplotlib.axes.Axes
    """
    shares, ax = (
        100 * fitted_attribute(model, "feature_importances_", "a fitted table model"),
        axes(ax),
    )
    ensemble = ensemble_of(model)
    if in_order:
        used = [item.name for item in ensemble.encoder.inputs]
        used = [used[j] for j in channels(used)] or used
        ax.vlines(along_columns(used, ax), 0, pd.Series(shares, ensemble.columns)[used], color=BLUE)
        ax.set(ylabel="Importance (%)", ylim=(0, None))
        return ax
    order = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), MOST_BARS)][::-1]
    ax.barh(range(len(order)), shares[order], color=BLUE)
    ax.set_yticks(range(len(order)), [label(ensemble.columns[j], 24) for j in order])
    ax.set(xlabel="Importance (%)")
    return ax


def effect(
    model: Any, X: Any, column: str | int, ax: Axes | None = None, *, target: str | int = 0
) -> Axes:
    """Draw the partial dependence: the mean prediction as one column changes and the others stay.

    For a classifier, it shows the probabilities that change most.

    Parameters
    ----------
    model : estimator
        A fitted `TableRegressor` or `TableClassifier`.
    X : array or frame of shape (n_samples, n_features)
        The training rows.
    column : str or int
        Its name or position.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    target : str or int, default=0
        The name or position of the target, if there are several.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted_attribute(model, "feature_importances_", "a fitted table model")
    ensemble, classifies = ensemble_of(model), is_classifier(model)
    name, encoder = ensemble.columns[position_of(column, ensemble.columns)], ensemble.encoder
    used = [item.name for item in encoder.inputs]
    if name not in used:
        raise InputError(f"The model left out the column {name!r}, so it has no effect.")
    at, sample, ax = used.index(name), Sample.of(X, model=model), axes(ax)
    assert sample.encoder is not None
    item, group = sample.encoder.inputs[at], encoder.groups()[at]
    cells = sample.rows[ColumnNames(sample.rows.columns).find(name, "an input of the model")]
    values = parse_column(name, cells, known=item.format).values
    values = encoder.missing.only([name]).blanked({name: values})[0].get(name, values)
    grid, names = _grid(item, values)
    features = (item.encoding.features(grid) - encoder.centres[group]) / encoder.scales[group]
    rows = _typical_rows(ensemble, sample.matrix, classifies)
    varied = np.tile(rows, (len(grid), 1, 1))
    varied[:, :, group] = features[:, None]
    predicted = ensemble.expected(varied.reshape(-1, rows.shape[1]))
    means = predicted.reshape(len(grid), len(rows), -1).mean(axis=1)
    if classifies:
        moving = np.argsort(-np.ptp(means, axis=0), kind="stable")[:_MOST_CURVES]
        shown = np.sort(moving) if means.shape[1] > 2 else np.array([1])[: means.shape[1] - 1]
        means, series = 100 * means[:, shown], list(model.classes_[shown])
        what = f"Chance of {label(series[0], 14)} (%)" if len(series) == 1 else "Probability (%)"
    else:
        which = position_of(target, ensemble.targets.names, "target")
        means, series, what = means[:, [which]], [], label(ensemble.targets.names[which], 22)
    pairs = list(zip(means.T, COLOURS, strict=False))
    if names is None:
        marker = "o" if len(grid) < _STEPS / 2 else None
        lines = [ax.plot(grid, mean, color=c, marker=marker)[0] for mean, c in pairs]
        ax.set(xlabel=label(name), ylabel=what)
        ax.locator_params(axis="y", nbins=5)
        _few_ticks(grid, ax)
    else:
        lines = [ax.plot(mean, range(len(names)), "o", color=c)[0] for mean, c in pairs]
        ax.set_yticks(range(len(names)), [label(level, 14) for level in names])
        ax.set(xlabel=what, ylabel=label(name, 22), ylim=(len(names) - 0.5, -0.5))
        ax.grid(axis="y", alpha=0.3)
        ax.locator_params(axis="x", nbins=4)
    if len(series) > 1:
        legend(lines, series, ax, room=34)
    return ax


def _grid(item: Input, values: pd.Series) -> tuple[pd.Series, list[str] | None]:
    """The values to try and, unless they lie on a scale, their names."""
    encoding = item.encoding.words if isinstance(item.encoding, NGramEncoding) else item.encoding
    if isinstance(encoding, BagOfWords):
        words = ["", *(word for word in encoding.words if word[0] != "#")][:_MOST_LEVELS]
        return pd.Series(words), ["(none of these)", *words[1:]]
    if not isinstance(item.encoding, NumericEncoding):
        levels = sorted(as_text(values).value_counts().index[:_MOST_LEVELS])
        return pd.Series(levels), [level or "(missing)" for level in levels]
    distinct = values.dropna().drop_duplicates().sort_values(ignore_index=True)
    if len(distinct) <= _STEPS:
        return (distinct if len(distinct) else values[:1]), None
    low, high = values.quantile(list(_QUANTILES))
    low, high = (low, high) if low < high else distinct.iloc[[0, -1]]
    if item.encoding.cycles:  # Steps of whole days or weeks keep a cycle from passing for noise.
        unit = pd.Timedelta(days=7 if "week" in item.encoding.cycles else 1)
        if steps := (high - low) // unit // (_STEPS - 1):
            high = low + unit * steps * (_STEPS - 1)
    return pd.Series([low + (high - low) * k / (_STEPS - 1) for k in range(_STEPS)]), None


def _typical_rows(ensemble: Ensemble, matrix: NDArray, classifies: bool) -> NDArray:
    """A few rows whose predictions are spread like those of them all."""
    if matrix.shape[1] > len(matrix):  # A model of so wide a table interpolates its own rows.
        return matrix.mean(axis=0, keepdims=True)
    count = int(np.clip(_AVERAGED_CELLS // matrix.shape[1], 1, _AVERAGED_ROWS))
    rows = matrix[np.random.default_rng(0).permutation(len(matrix))[: 10 * count]]
    predicted = ensemble.expected(rows)
    order = np.argsort(predicted.argmax(axis=1) if classifies else predicted[:, 0])
    return rows[[part[len(part) // 2] for part in np.array_split(order, min(count, len(rows)))]]


def _few_ticks(grid: pd.Series, ax: Axes) -> None:
    if grid.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        ax.locator_params(axis="x", nbins=4, integer=not (grid % 1).any())


def _top_ranked(sample: Sample, most: int) -> NDArray:
    """In the order of `rank_features`."""
    rankable, classes = sample.rankable, sample.classes is not None
    scores = correlations(Dataset(sample.matrix[:, rankable], sample.Y), classes)
    return rankable[best_first(scores)[:most]]


def scatter_features(sample: Sample) -> list[int]:
    """Up to 3 top-ranked features, of different columns if there are enough.

    None only repeats another, as the "no" of a column repeats its "yes".
    """
    ranked, owners = _top_ranked(sample, MOST_FEATURES), np.arange(len(sample.names))
    for column, group in enumerate(sample.encoder.groups() if sample.encoder else ()):
        owners[group] = column
    firsts = np.isin(np.arange(len(ranked)), np.unique(owners[ranked], return_index=True)[1])
    values, chosen = sample.matrix[:, ranked], list[int]()
    values = values - values.mean(axis=0)
    values /= np.linalg.norm(values, axis=0) + TINY
    for k in np.argsort(~firsts, kind="stable"):
        if len(chosen) == 3 or (len(chosen) == 2 and not firsts[k]):
            break
        if (np.abs(values[:, k] @ values[:, chosen]) < _REPEAT).all():
            chosen.append(int(k))
    return ranked[chosen].tolist()


def feature_heat_map(X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """Draw the 100 top-ranked features, standardised, over the rows sorted by their target.

    Features that rise with the target, or with the same class, are together, the best first. Of
    over 300 rows, neighbours are averaged.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows, which may be a raw table.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their targets or classes.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    sample, ax = Sample.of(X, y), axes(ax)
    top, Y = _top_ranked(sample, MOST_FEATURES), sample.Y
    values = sample.matrix[:, top]
    values = (values - values.mean(axis=0)) / np.where(np.ptp(values, 0), values.std(axis=0), 1)
    if sample.classes is None:
        keys, sides = Y[:, 0], values.T @ (Y[:, 0] - Y[:, 0].mean()) < 0
    else:
        keys, sides = Y.argmax(axis=1), (values.T @ Y / np.maximum(Y.sum(axis=0), 1)).argmax(axis=1)
    rows, features = np.argsort(keys, kind="stable"), np.argsort(sides, kind="stable")
    strips = np.array_split(values[np.ix_(rows, features)], min(len(rows), _MOST_STRIPS))
    image = ax.imshow(
        np.transpose([strip.mean(axis=0) for strip in strips]),
        cmap="RdBu_r",
        vmin=-_COLOUR_RANGE,
        vmax=_COLOUR_RANGE,
        aspect="auto",
        interpolation="none",
        extent=(0, len(rows), len(top) - 0.5, -0.5),
    )
    names = [label(sample.names[j], 22) for j in top[features]]
    height = 72 * ax.get_position().height * ax.figure.bbox.height / ax.figure.dpi
    step = int(np.ceil(6.5 * len(top) / height))  # Names are left out before they overlap.
    size = float(np.clip(step * height / len(top), 6, 9))
    ax.set_yticks(range(0, len(top), step), names[::step], fontsize=size)
    _mark_targets(sample, keys[rows], ax)
    ax.tick_params(axis="y", length=0, pad=2)
    ax.spines[:].set_visible(False)
    bar = ax.figure.colorbar(image, ax=ax, location="top", aspect=40, pad=0.01, ticks=[-2, 0, 2])
    bar.set_ticklabels(["Low", "Average", "High"])
    return ax


def _mark_targets(sample: Sample, keys: NDArray, ax: Axes) -> None:
    ax.set_xlabel(f"Rows, sorted by {label(sample.targets[0])}")
    if sample.classes is None:
        positions = evenly_spaced(len(keys), 5)
        ax.set_xticks(np.add(positions, 0.5), [f"{keys[at]:.4g}" for at in positions])
        return
    codes, starts, counts = np.unique(keys, return_index=True, return_counts=True)
    named = np.sort(np.argsort(-counts, kind="stable")[:_MOST_NAMED_CLASSES])
    name_ticks((starts + counts / 2)[named], [sample.classes[k] for k in codes[named]], ax, 30)
    for start in starts[1:]:
        ax.axvline(start, color="black", linewidth=0.8)


def top_features(X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """Draw the rows in the space of the 3 top-ranked features, coloured by their target.

    A column of categories gives one axis, unless there is no other column. Axes that are not
    three-dimensional get such axes inside them.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows, which may be a raw table.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their targets or classes.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    sample, ax = Sample.of(X, y), axes(ax)
    if len(top := np.array(scatter_features(sample))) < 2:
        raise InputError("This figure needs at least two features.")
    points, names = sample.values(top), [label(sample.names[j], 22) for j in top]
    space: Any = ax
    style: dict[str, Any] = {}
    if len(top) == 3:
        if ax.name != "3d":
            ax.set_axis_off()
            space = ax.inset_axes((0, 0, 1, 1), projection="3d")
        space.set_box_aspect(None, zoom=0.88)
        space.view_init(elev=20, azim=-55)
        space.set_zlabel(names[2])
        space.tick_params(pad=0, labelsize="small")
        space.locator_params(nbins=4)
        style["depthshade"] = False
    space.set(xlabel=names[0], ylabel=names[1])
    for letter, values in zip("xyz", points.T, strict=False):
        if len(distinct := np.unique(values.round(9))) == 2:  # Nothing lies between no and yes.
            getattr(space, f"set_{letter}ticks")(distinct)
    if sample.classes is not None:
        dots_by_class(points, sample.Y.argmax(axis=1), sample.classes, space, **style)
        return ax
    low, high = np.quantile(sample.Y[:, 0], [0.01, 0.99])
    drawn = dots(points, space, c=sample.Y[:, 0], cmap="viridis", vmin=low, vmax=high, **style)
    name = label(sample.targets[0])
    ax.figure.colorbar(drawn, ax=ax, location="top", aspect=30, shrink=0.7, pad=0, label=name)
    return ax
