"""The user's rows as numbers to draw: as many as a figure needs, from any frame or array."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from shrinkage._core.base.arrays import Host, evenly, take, to_host
from shrinkage._errors import InputError
from shrinkage._estimators.encoder import Encoder
from shrinkage._estimators.features import ManyCategories
from shrinkage._estimators.frames import as_frame, has_names, read_columns, target_frame
from shrinkage._estimators.matching import by_labels
from shrinkage._estimators.ranking import counts_up
from shrinkage._estimators.table import TableModel
from shrinkage.plot._canvas import column_names

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 20_000, 200, 2**24


def some_rows(X: Any, among: Host | None = None, most: int = _MOST_ROWS) -> tuple[Any, Host]:
    """Rows of X, evenly spread, dense and on the host, and their positions."""
    X = X if hasattr(X, "shape") else np.asarray(X)
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(f"X must have rows and columns, not the shape {X.shape}.")
    among = np.arange(X.shape[0]) if among is None else among
    wanted = int(np.clip(_MOST_CELLS // X.shape[1], _FEWEST_ROWS, most))
    positions = among[evenly(len(among), wanted)]
    if sparse.issparse(X):
        return X.tocsr()[positions].toarray(), positions
    if hasattr(X, "columns"):
        return getattr(X, "iloc", X)[positions], positions
    return to_host(take(X, positions)), positions


def numbers_for(model: Any, X: Any) -> Host:
    """Dense rows as a matrix in the order of the model's columns. Gaps stay."""
    names, X = column_names(model), by_labels(model, X, False)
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
    matrix: Host
    names: list[str]
    encoder: Encoder | None
    Y: Host
    targets: list[str]
    classes: list[Any] | None

    @classmethod
    def of(cls, X: Any, y: Any = None, model: Any = None) -> "Sample":
        """A report hands its one sample to each figure, as X."""
        if isinstance(X, Sample):
            return X
        X, known = X if hasattr(X, "shape") else np.asarray(X), None
        if y is not None:
            y = y if hasattr(y, "iloc") or hasattr(y, "columns") else to_host(y)
            targets = target_frame(y, pd.RangeIndex(X.shape[0]))[0]
            if isinstance(model, TableModel):
                targets = model._usable_targets(y, targets.index)
            known = np.flatnonzero(targets.notna().all(axis=1))
            if len(known) < 2:
                raise InputError("This figure needs at least two rows with a target.")
        rows, positions = some_rows(X, known)
        if isinstance(model, TableModel):
            rows = model._as_fitted(rows)
            rows = rows if isinstance(X, pd.DataFrame) else rows.set_axis(positions)
            encoder = model._encoder.named(rows)
            matrix = encoder.encode(rows).matrix
        elif model is None:
            encoder, encoded = Encoder.fit(read_columns(rows := as_frame(rows), []), None)
            matrix = encoded.matrix
        else:
            encoder, matrix = None, numbers_for(model, rows)
        inputs = encoder.inputs if encoder else ()
        names = [name for item in inputs for name in item.feature_names] or column_names(model)
        count = X.shape[0] if known is None else len(known)
        if isinstance(model, TableModel):  # X may itself be a sample of a streamed file.
            count = model._record.rows
        if y is None:
            return cls(rows, count, matrix, names, encoder, matrix[:, :0], [], None)
        Y, classes = _targets(targets.iloc[positions], model)
        named = model._target_names if isinstance(model, TableModel) else list(targets)
        return cls(rows, count, matrix, names, encoder, Y, named, classes)

    def values(self, features: Host) -> Host:
        """Those features in the data's units."""
        if self.encoder is None:
            return self.matrix[:, features]
        return (
            self.matrix[:, features] * self.encoder.scales[features]
            + self.encoder.centres[features]
        )

    @property
    def plain(self) -> Host:
        """The features that were not derived from the targets."""
        marks = np.ones(len(self.names), bool)
        if self.encoder:
            for item, group in zip(self.encoder.inputs, self.encoder.groups(), strict=True):
                if isinstance(item.encoding, ManyCategories):
                    marks[group[len(item.encoding.parts()[0]) :]] = False
        return np.flatnonzero(marks)


def _targets(targets: pd.DataFrame, model: Any) -> tuple[Host, list[Any] | None]:
    first = targets.iloc[:, 0]
    if hasattr(model, "classes_"):
        classes = list(model.classes_)
    elif model is None and (first.dtype.kind not in "iuf" or _numbers_classes(targets)):
        classes = sorted(first.unique())
    else:
        return targets.astype(np.float64).pipe(lambda Y: Y.fillna(Y.mean())).to_numpy(), None
    return 1.0 * (pd.Index(classes).get_indexer(first)[:, None] == range(len(classes))), classes


def _numbers_classes(targets: pd.DataFrame) -> bool:
    distinct = np.unique(targets)
    return targets.shape[1] == 1 and (len(distinct) == 2 or counts_up(distinct))
