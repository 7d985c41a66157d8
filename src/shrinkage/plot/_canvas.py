"""What all figures share: colours, labels and axes, and a `Sample` of the user's rows to draw."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array

from shrinkage._base.validation import align_columns
from shrinkage._linear.ranking import looks_like_class_codes
from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.features import TargetEncoding
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._tabular.targets import read_like
from shrinkage._tabular.training_table import as_frame, has_names, read_columns, target_frame
from shrinkage._utils.arrays import arrays_to_numpy, evenly_spaced, take, to_numpy
from shrinkage._utils.errors import InputError

BLUE, ORANGE, GREY, PALE = "#2b6cb0", "#d9730d", "#5a6675", "#c3cbd6"
COLOURS = (BLUE, ORANGE, "#13876b", "#b0479a", "#6bb7e0", "#8a6d1d", "#c5303b", "#222831")
# Chosen for legibility at the size of a report's figure.
MOST_BARS, _MOST_TICKS, _MOST_DOTS = 15, 8, 5000
# Rules of thumb for a figure's time and memory. The cells take 128 MiB as float64.
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 20_000, 200, 2**24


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


def fitted_attribute(model: Any, name: str, wanted: str) -> Any:
    """With NumPy arrays. `wanted` tells the user which models have it."""
    if (value := getattr(model, name, None)) is None:
        raise InputError(f"This figure needs {wanted}, which this {type(model).__name__} is not.")
    return arrays_to_numpy(value)


def column_names(model: Any) -> list[str]:
    names = getattr(model, "feature_names_in_", None)
    return [f"x{j}" for j in range(model.n_features_in_)] if names is None else list(names)


def position_of(column: str | int, names: Sequence[str], what: str = "column") -> int:
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and 0 <= column < len(names):
        return int(column)
    raise InputError(f"There is no {what} {column!r} among the model's {len(names):,}.")


def channel_numbers(names: Sequence[str]) -> NDArray | None:
    """The wavelengths or the like, if the names are many and differ only in an ordered number."""
    parts = [re.fullmatch(r"(\D*)(\d+(?:\.\d+)?)(\D*)", name) for name in names]
    found = [part for part in parts if part]
    if not MOST_BARS < len(found) == len(names) or len({p.group(1, 3) for p in found}) > 1:
        return None
    numbers = np.array([float(part[2]) for part in found])
    return numbers if abs(np.sign(np.diff(numbers)).sum()) == len(numbers) - 1 else None


def channels(names: Sequence[str]) -> NDArray:
    """The positions of a spectrum's columns, if most are such. There may be others beside them."""
    stems = np.array([re.sub(r"\d+(\.\d+)?", "0", name) for name in names])
    found = np.flatnonzero(stems == Counter(stems).most_common(1)[0][0])
    is_spectrum = (
        2 * len(found) > len(names) and channel_numbers(np.take(names, found).tolist()) is not None
    )
    return found if is_spectrum else found[:0]


def along_columns(names: Sequence[str], ax: Axes) -> NDArray:
    """Marks the horizontal axis with the columns, and gives their positions on it."""
    if (numbers := channel_numbers(names)) is not None:
        ends = f"Columns {label(names[0], 16)} to {label(names[-1], 16)}"
        in_nanometres = re.sub(r"[\W\d_]", "", names[0]).lower() == "nm"
        ax.set_xlabel(
            "Position" if names[0] == "x0" else "Wavelength (nm)" if in_nanometres else ends
        )
        return numbers
    step = 1 if len(names) <= MOST_BARS else -(-len(names) // _MOST_TICKS)
    name_ticks(range(0, len(names), step), names[::step], ax)
    return np.arange(len(names))


def name_ticks(positions: Any, names: Sequence[object], ax: Axes, room: int = 40) -> None:
    """Slanted, if they would need more than `room` letters side by side."""
    texts = [label(name, 18) for name in names]
    crowded = len(texts) * (max(map(len, texts), default=0) + 1) > room
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(list(positions), texts, **(slant if crowded else {}))


def legend(handles: Sequence[Any], names: Sequence[object], ax: Axes, room: int = 56) -> None:
    """Above the axes, where it hides nothing, in lines of about `room` letters."""
    texts = [label(name, 22) for name in names]
    across = max(min(room // (max(map(len, texts)) + 5), len(texts)), 1)
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1.0}
    above: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
    ax.legend(handles, texts, frameon=False, ncols=across, fontsize="small", **spacing, **above)


def dots(points: NDArray, ax: Axes, **style: Any) -> Any:
    """`points` is rows × 2 or 3. A colour `c` has a value for each row."""
    shown = np.random.default_rng(0).permutation(len(points))[:_MOST_DOTS]
    if "c" in style:
        style["c"] = style["c"][shown]
    opacity = float(np.clip(15 / max(len(shown), 1) ** 0.5, 0.25, 0.85))
    usual: dict[str, Any] = {"s": 22 if len(shown) < 200 else 11, "alpha": opacity, "linewidths": 0}
    usual |= {} if "c" in style else {"color": BLUE}
    return ax.scatter(*points[shown].T, rasterized=len(shown) > 300, **usual | style)


def dots_by_class(
    points: NDArray, codes: NDArray, classes: Sequence[object], ax: Axes, **style: Any
) -> None:
    """The most common classes get a colour each. The others, and codes of −1, share a pale one."""
    counts = np.bincount(codes[codes >= 0], minlength=len(classes))
    named = np.sort(np.argsort(-counts, kind="stable")[: len(COLOURS)])
    colours = np.full(len(classes) + 1, PALE)
    colours[named] = COLOURS[: len(named)]
    dots(points, ax, c=colours[codes], **style)
    if len(named):
        marks = [Line2D([], [], marker="o", linestyle="", color=colours[k]) for k in named]
        legend(marks, [classes[k] for k in named], ax)


def sample_rows(X: Any, among: NDArray | None = None) -> tuple[Any, NDArray]:
    """Rows of X, evenly spread, as a dense array or frame on the CPU, and their positions."""
    X = X if hasattr(X, "shape") else np.asarray(X)
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(f"X must have rows and columns, not the shape {X.shape}.")
    among = np.arange(X.shape[0]) if among is None else among
    wanted = int(np.clip(_MOST_CELLS // X.shape[1], _FEWEST_ROWS, _MOST_ROWS))
    positions = among[evenly_spaced(len(among), wanted)]
    if sparse.issparse(X):
        return X.tocsr()[positions].toarray(), positions
    if hasattr(X, "columns"):
        return getattr(X, "iloc", X)[positions], positions
    return to_numpy(take(X, positions)), positions


def input_matrix(model: Any, X: Any) -> NDArray:
    """Dense rows as a matrix in the order of the model's columns. Missing values stay."""
    names, X = column_names(model), align_columns(model, X, False)
    if has_names(X) and hasattr(model, "feature_names_in_") and set(names) <= set(X.columns):
        X = X[names]
    matrix = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan")
    if matrix.shape[1] != len(names):
        raise InputError(f"X has {matrix.shape[1]} columns, but the model has {len(names)}.")
    return matrix


@dataclass(frozen=True)
class Sample:
    """Some of `count` rows. `matrix` holds their features as the model sees them.

    `Y` holds the `targets`, or an indicator for each of the `classes`.
    """

    rows: Any
    count: int
    matrix: NDArray
    names: list[str]
    encoder: Encoder | None
    Y: NDArray
    targets: list[str]
    classes: list[Any] | None

    @classmethod
    def of(cls, X: Any, y: Any = None, model: Any = None) -> "Sample":
        """A report hands its one sample to each figure, as X."""
        if isinstance(X, Sample):
            return X
        X, known = X if hasattr(X, "shape") else np.asarray(X), None
        ensemble = ensemble_of(model) if isinstance(model, TableModel) else None
        if y is not None:
            y = y if hasattr(y, "iloc") or hasattr(y, "columns") else to_numpy(y)
            targets = target_frame(y, pd.RangeIndex(X.shape[0]))[0]
            if ensemble:
                targets = read_like(ensemble.targets, y, targets.index)
            known = np.flatnonzero(targets.notna().all(axis=1))
            if len(known) < 2:
                raise InputError("This figure needs at least two rows with a target.")
        rows, positions = sample_rows(X, known)
        count = X.shape[0] if known is None else len(known)
        if ensemble:
            rows = frame_for(model, rows)
            rows = rows if isinstance(X, pd.DataFrame) else rows.set_axis(positions)
            encoder = ensemble.encoder.named(rows)
            matrix = encoder.encode(rows).matrix
            count = ensemble.validation.rows  # X may itself be a sample of a streamed file.
        elif model is None:
            encoder, encoded = Encoder.fit(read_columns(rows := as_frame(rows), []), None)
            matrix = encoded.matrix
        else:
            encoder, matrix = None, input_matrix(model, rows)
        inputs = encoder.inputs if encoder else ()
        names = [name for item in inputs for name in item.feature_names] or column_names(model)
        if y is None:
            return cls(rows, count, matrix, names, encoder, matrix[:, :0], [], None)
        Y, classes = _targets(targets.iloc[positions], model)
        target_names = ensemble.targets.names if ensemble else list(targets)
        return cls(rows, count, matrix, names, encoder, Y, target_names, classes)

    @property
    def weights(self) -> NDArray:
        """With these, an alpha means for the sample what it does for all the rows."""
        return np.full(len(self.matrix), self.count / len(self.matrix))

    @property
    def outputs(self) -> list[str]:
        """The names of the columns of `Y`."""
        return self.targets if self.classes is None else list(map(str, self.classes))

    @property
    def default_output(self) -> int:
        """The first, or the second of two classes."""
        return int(self.classes is not None and len(self.classes) == 2)

    def values(self, features: NDArray) -> NDArray:
        """Those features in the data's units."""
        if self.encoder is None:
            return self.matrix[:, features]
        scales, centres = self.encoder.scales[features], self.encoder.centres[features]
        return self.matrix[:, features] * scales + centres

    @property
    def rankable(self) -> NDArray:
        """The features that are not target-encoded, and so can be ranked without leakage."""
        marks = np.ones(len(self.names), bool)
        if self.encoder:
            for item, group in zip(self.encoder.inputs, self.encoder.groups(), strict=True):
                if isinstance(item.encoding, TargetEncoding):
                    marks[group[len(item.encoding.parts()[0]) :]] = False
        return np.flatnonzero(marks)


def _targets(targets: pd.DataFrame, model: Any) -> tuple[NDArray, list[Any] | None]:
    first = targets.iloc[:, 0]
    if hasattr(model, "classes_"):
        classes = list(model.classes_)
    elif model is None and (first.dtype.kind not in "iuf" or _numbers_are_classes(targets)):
        classes = sorted(first.unique())
    else:
        return targets.astype(np.float64).pipe(lambda Y: Y.fillna(Y.mean())).to_numpy(), None
    return 1.0 * (pd.Index(classes).get_indexer(first)[:, None] == range(len(classes))), classes


def _numbers_are_classes(targets: pd.DataFrame) -> bool:
    distinct = np.unique(targets)
    return targets.shape[1] == 1 and (len(distinct) == 2 or looks_like_class_codes(distinct))


def wrapped_estimator(model: Any) -> Any:
    """The estimator within a table model that has one, and otherwise the model itself."""
    return (isinstance(model, TableModel) and ensemble_of(model).estimator) or model
