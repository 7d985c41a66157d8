"""The features that say most of the target, each taken alone."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from shrinkage._core.base.arrays import Host, evenly
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.ranking import best_first, correlations
from shrinkage._errors import InputError
from shrinkage.plot._canvas import axes, dots, dots_by_class, label, name_ticks
from shrinkage.plot._sample import Sample

MOST_FEATURES = 100
_MOST_ROWS, _MOST_NAMED_CLASSES = 300, 12
_DEVIATIONS = 2.5


def ranked(sample: Sample, most: int) -> Host:
    """In the order of `rank_features`."""
    plain, classes = sample.plain, sample.classes is not None
    scores = correlations(Rows(sample.matrix[:, plain], sample.Y), classes)
    return plain[best_first(scores)[:most]]


def feature_heat_map(X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """The 100 top-ranked features, in deviations from their means, over rows sorted by the target.

    Features that rise together with the target or a class are together, the best first. Of over
    300 rows, neighbours are averaged. X may be a raw table.
    """
    sample, ax = Sample.of(X, y), axes(ax)
    top, Y = ranked(sample, MOST_FEATURES), sample.Y
    values = sample.matrix[:, top]
    values = (values - values.mean(axis=0)) / np.where(np.ptp(values, 0), values.std(axis=0), 1)
    if sample.classes is None:
        keys, sides = Y[:, 0], values.T @ (Y[:, 0] - Y[:, 0].mean()) < 0
    else:
        keys, sides = Y.argmax(axis=1), (values.T @ Y / np.maximum(Y.sum(axis=0), 1)).argmax(axis=1)
    rows, features = np.argsort(keys, kind="stable"), np.argsort(sides, kind="stable")
    strips = np.array_split(values[np.ix_(rows, features)], min(len(rows), _MOST_ROWS))
    image = ax.imshow(
        np.transpose([strip.mean(axis=0) for strip in strips]),
        cmap="RdBu_r",
        vmin=-_DEVIATIONS,
        vmax=_DEVIATIONS,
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


def _mark_targets(sample: Sample, keys: Host, ax: Axes) -> None:
    ax.set_xlabel(f"Rows, sorted by {label(sample.targets[0])}")
    if sample.classes is None:
        places = evenly(len(keys), 5)
        ax.set_xticks(np.add(places, 0.5), [f"{keys[place]:.4g}" for place in places])
        return
    codes, starts, counts = np.unique(keys, return_index=True, return_counts=True)
    named = np.sort(np.argsort(-counts, kind="stable")[:_MOST_NAMED_CLASSES])
    name_ticks((starts + counts / 2)[named], [sample.classes[k] for k in codes[named]], ax, 30)
    for start in starts[1:]:
        ax.axvline(start, color="black", linewidth=0.8)


def top_features(X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """The rows in the space of the 3 top-ranked features, coloured by the target.

    X may be a raw table. Axes that are not three-dimensional get such axes inside them.
    """
    sample, ax = Sample.of(X, y), axes(ax)
    if len(top := ranked(sample, 3)) < 2:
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
    if sample.classes is not None:
        dots_by_class(points, sample.Y.argmax(axis=1), sample.classes, space, **style)
        return ax
    low, high = np.quantile(sample.Y[:, 0], [0.01, 0.99])
    drawn = dots(points, space, c=sample.Y[:, 0], cmap="viridis", vmin=low, vmax=high, **style)
    name = label(sample.targets[0])
    ax.figure.colorbar(drawn, ax=ax, location="top", aspect=30, shrink=0.7, pad=0, label=name)
    return ax
