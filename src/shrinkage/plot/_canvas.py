"""What all figures share: colours, axes, and users' text as labels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.devices import brought_home
from shrinkage._errors import InputError

BLUE, ORANGE, GREY, PALE = "#2b6cb0", "#d9730d", "#5a6675", "#c3cbd6"
COLOURS = (BLUE, ORANGE, "#13876b", "#b0479a", "#6bb7e0", "#8a6d1d", "#c5303b", "#222831")
MOST_BARS = 15
_MOST_DOTS = 5000
_MOST_TICKS = 8


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # It chooses a back end, which given axes do not need.

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label(text: object, most: int = 32) -> str:
    """Users' text, short, on one line, and with its dollar signs kept from starting TeX."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    if len(line) > most:  # Long names often differ only in their endings.
        line = f"{line[: most - most // 3 - 1]}…{line[-(most // 3) :]}"
    return line.replace("$", r"\$")


def result(model: Any, name: str, wanted: str) -> Any:
    if (value := getattr(model, name, None)) is None:
        raise InputError(f"This figure needs {wanted}, which this {type(model).__name__} is not.")
    return brought_home(value)


def column_names(model: Any) -> list[str]:
    names = getattr(model, "feature_names_in_", None)
    return [f"x{j}" for j in range(model.n_features_in_)] if names is None else list(names)


def position_of(column: str | int, names: Sequence[str], what: str = "column") -> int:
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and 0 <= column < len(names):
        return int(column)
    raise InputError(f"There is no {what} {column!r} among the model's {len(names):,}.")


def channel_numbers(names: Sequence[str]) -> Host | None:
    """The wavelengths or the like, if the names are many and differ only in an ordered number."""
    parts = [re.fullmatch(r"(\D*)(\d+(?:\.\d+)?)(\D*)", name) for name in names]
    found = [part for part in parts if part]
    if not MOST_BARS < len(found) == len(names) or len({p.group(1, 3) for p in found}) > 1:
        return None
    numbers = np.array([float(part[2]) for part in found])
    return numbers if abs(np.sign(np.diff(numbers)).sum()) == len(numbers) - 1 else None


def along_columns(names: Sequence[str], ax: Axes) -> Host:
    """Marks the horizontal axis with the columns, and gives their places on it."""
    if (numbers := channel_numbers(names)) is not None:
        ends = f"Columns {label(names[0], 16)} to {label(names[-1], 16)}"
        ax.set_xlabel("Position" if names[0] == "x0" else ends)
        return numbers
    step = 1 if len(names) <= MOST_BARS else -(-len(names) // _MOST_TICKS)
    name_ticks(range(0, len(names), step), names[::step], ax)
    return np.arange(len(names))


def name_ticks(places: Any, names: Sequence[object], ax: Axes, room: int = 40) -> None:
    """Slanted, if they would need more than `room` letters side by side."""
    texts = [label(name, 18) for name in names]
    crowded = len(texts) * (max(map(len, texts), default=0) + 1) > room
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(list(places), texts, **(slant if crowded else {}))


def legend(handles: Sequence[Any], names: Sequence[object], ax: Axes, room: int = 56) -> None:
    """Above the axes, where it hides nothing, in lines of about `room` letters."""
    texts = [label(name, 22) for name in names]
    across = max(min(room // (max(map(len, texts)) + 5), len(texts)), 1)
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1.0}
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
    ax.legend(handles, texts, frameon=False, ncols=across, fontsize="small", **spacing, **place)


def dots(points: Host, ax: Axes, **style: Any) -> Any:
    """`points` is rows × 2 or 3. A colour `c` has a value for each row."""
    shown = np.random.default_rng(0).permutation(len(points))[:_MOST_DOTS]
    if "c" in style:
        style["c"] = style["c"][shown]
    opacity = float(np.clip(15 / max(len(shown), 1) ** 0.5, 0.25, 0.85))
    usual: dict[str, Any] = {"s": 22 if len(shown) < 200 else 11, "alpha": opacity, "linewidths": 0}
    usual |= {} if "c" in style else {"color": BLUE}
    return ax.scatter(*points[shown].T, rasterized=len(shown) > 300, **usual | style)


def dots_by_class(
    points: Host, codes: Host, classes: Sequence[object], ax: Axes, **style: Any
) -> None:
    """Past the commonest few, classes share a pale colour, as do codes of −1."""
    counts = np.bincount(codes[codes >= 0], minlength=len(classes))
    named = np.sort(np.argsort(-counts, kind="stable")[: len(COLOURS)])
    colours = np.full(len(classes) + 1, PALE)
    colours[named] = COLOURS[: len(named)]
    dots(points, ax, c=colours[codes], **style)
    if len(named):
        marks = [Line2D([], [], marker="o", linestyle="", color=colours[k]) for k in named]
        legend(marks, [classes[k] for k in named], ax)
