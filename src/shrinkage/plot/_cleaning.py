"""What a cleaner found in a table."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from shrinkage._core.base.arrays import Host, to_host
from shrinkage._core.robust.cleaning import Verdict
from shrinkage.plot._canvas import (
    BLUE,
    GREY,
    ORANGE,
    along_columns,
    axes,
    column_names,
    label,
    legend,
    position_of,
    result,
)
from shrinkage.plot._sample import numbers_for

_WANTED = "a RobustPCA that keeps its cells, or else X"
# Marks closer than one part in this many of a side would cover each other.
_RESOLUTION = 300
_MOST_ROWS = 400


def judged_rows(model: Any, X: Any) -> tuple[Host, Host, Verdict]:
    """X as a matrix, its rows' numbers (a frame's own if they count up), and the verdict on it."""
    cleaner = result(model, "_scored", "a fitted RobustPCA").cleaner
    matrix = numbers_for(model, X if hasattr(X, "columns") else to_host(X))
    own = np.asarray(getattr(X, "index", ()))
    counts_up = own.dtype.kind in "iu" and (np.diff(own) > 0).all()
    return matrix, own if counts_up else np.arange(len(matrix)), cleaner.judge(matrix)


def flagged_cells(model: Any, X: Any = None, ax: Axes | None = None) -> Axes:
    """Where a `RobustPCA` flags cells and finds gaps in X, or flags its own table's cells."""
    if X is None:
        flagged = result(model, "outliers_", _WANTED)
        gaps, numbers = np.zeros(0), np.arange(len(flagged))
    else:
        matrix, numbers, verdict = judged_rows(model, X)
        flagged, gaps = verdict.cell_flags, np.isnan(matrix)
    kinds = {"Flagged cell": (flagged, ORANGE)} | ({"Gap": (gaps, BLUE)} if gaps.any() else {})
    ax = axes(ax)
    places, handles = along_columns(column_names(model), ax), []
    width = float(np.clip(230 / len(places), 2.5, 30))
    for depth, (marks, colour) in enumerate(kinds.values()):
        rows, columns = np.nonzero(marks)
        cells = [
            _RESOLUTION * at // side for at, side in zip((rows, columns), marks.shape, strict=True)
        ]
        first = np.unique(cells[0] * _RESOLUTION + cells[1], return_index=True)[1]
        x, y = places[columns[first]], numbers[rows[first]]
        style: dict[str, Any] = {"color": colour, "marker": "_", "linewidths": 2}
        ax.scatter(x, y, width**2, rasterized=len(x) > 300, zorder=3 - depth, **style)
        handles.append(ax.scatter([], [], 100, **style))
    margin, spare = np.ptp(places) / max(2 * len(places) - 2, 1) or 0.5, 0.5 + np.ptp(numbers) / 100
    ax.set_xlim(places.min() - margin, places.max() + margin)
    ax.set(ylabel="Row", ylim=(numbers[-1] + spare, numbers[0] - spare))
    ax.locator_params(axis="y", integer=True)
    legend(handles, list(kinds), ax)
    return ax


def repairs(model: Any, X: Any, column: str | int, ax: Axes | None = None) -> Axes:
    """One column down the rows, with the cells that a `RobustPCA` flagged, and any replacements.

    Of a long table, it shows the 400 rows around the column's worst cell.
    """
    (matrix, numbers, verdict), names = judged_rows(model, X), column_names(model)
    scores, at, ax = verdict.cell_scores, position_of(column, names), axes(ax)
    worst = int(np.nan_to_num(scores[:, at]).argmax())
    start = max(min(worst - _MOST_ROWS // 2, len(scores) - _MOST_ROWS), 0)
    shown = slice(start, start + _MOST_ROWS)
    rows, given = numbers[shown], matrix[shown, at]
    cleaned, bad = verdict.expected[shown, at], verdict.cell_flags[shown, at]
    wrong = verdict.wrong[shown, at]
    changed = wrong | np.isnan(given)
    ax.plot(rows[~changed], given[~changed], ".", color=GREY, markersize=3, alpha=0.6)
    ax.vlines(rows[wrong], given[wrong], cleaned[wrong], color=ORANGE, linewidth=0.7)
    marks = ax.plot(rows[bad], given[bad], "x", color=ORANGE)
    marks += ax.plot(rows[changed], cleaned[changed], "o", color=BLUE, markersize=4)
    ax.locator_params(axis="x", nbins=4, integer=True)
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    ax.set(xlabel="Row", ylabel=label(names[at], 22))
    legend(marks, ["Flagged cell", "New value"], ax)
    return ax
