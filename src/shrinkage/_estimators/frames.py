"""What callers hand to a table model (any frame, targets, weights, times), made uniform."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from shrinkage._cells.columns import Column, interpret
from shrinkage._cells.headers import counted, listed
from shrinkage._core.base.arrays import Host
from shrinkage._errors import InputError
from shrinkage._estimators.matching import unmasked
from shrinkage._estimators.validation_folds import per_row
from shrinkage._estimators.weighted import counted_positions


def has_names(X: Any) -> bool:
    return hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)


def as_frame(X: Any) -> pd.DataFrame:
    """Any frame or array as pandas, with text for names, and labels that messages can quote."""
    if sparse.issparse(X):
        raise InputError("Table models do not take sparse input. Use Ridge, or X.toarray().")
    if not isinstance(X, pd.DataFrame):
        if hasattr(X, "columns"):
            X = pd.DataFrame({name: X[name].to_numpy() for name in X.columns})
        else:
            X = pd.DataFrame(
                check_array(unmasked(X), dtype=None, ensure_all_finite=False, input_name="X")
            )
    if 0 in X.shape:
        raise InputError(f"The table has {X.shape[0]} rows and {X.shape[1]} columns.")
    names = list(X.columns) if has_names(X) else [f"x{j}" for j in range(X.shape[1])]
    if repeated := [name for name, count in pd.Series(names).value_counts().items() if count > 1]:
        raise InputError(f"Several columns share the name {listed(repeated)}. Rename them.")
    return X.set_axis(names, axis=1)


def without_target(count: int) -> str:
    return f"Left out {counted(count, 'row')} without a target."


def usable_rows(targets: pd.DataFrame, weights: Host | None, notes: list[str]) -> Host:
    known = targets.notna().all(axis=1).to_numpy()
    if not known.all():
        notes.append(without_target(int((~known).sum())))
    weighted = counted_positions(weights, len(known))
    kept = weighted[known[weighted]]
    if len(kept) < 3:
        raise InputError(
            f"Learning takes at least 3 rows with a target, not {counted(len(kept), 'sample')}."
        )
    return kept


def read_columns(frame: pd.DataFrame, notes: list[str]) -> dict[str, Column]:
    columns = {name: interpret(name, cells) for name, cells in frame.items()}
    notes += [note for column in columns.values() for note in column.notes]
    return columns


def one_per_row(name: str, values: Any, count: int) -> pd.Series:
    if np.ndim(values) != 1 or len(values) != count:
        raise InputError(f"{name} needs a column name, or one value for each of the {count} rows.")
    return values if isinstance(values, pd.Series) else pd.Series(np.asarray(values))


def time_order(time: Any, index: pd.Index, kept: Host) -> Host:
    cells = one_per_row("time", time, len(index)).iloc[kept]
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.ordered:
        cells = cells.cat.codes.where(cells.notna())
    column = interpret(str(cells.name or "time"), cells)
    if column.spelling.kind == "text":
        raise InputError(f"time must hold dates or numbers, not text such as {cells.iloc[0]!r}.")
    return per_row("time", column.values, len(kept))


def target_frame(y: Any, index: pd.Index) -> tuple[pd.DataFrame, bool]:
    """The targets as named columns with the table's row labels, and whether y was a flat list."""
    flat, name = not hasattr(y, "columns"), getattr(y, "name", None)
    if flat and not isinstance(y, pd.Series):
        # A list of words and NaN must not become all words.
        values = np.asarray(y, dtype=object if isinstance(y, list) else None)
        if values.dtype.kind == "c":
            raise InputError("Complex data not supported.")
        if values.ndim not in (1, 2):
            raise InputError(
                f"y must have one row for each row of X, not the shape {values.shape}."
            )
        flat, y = values.ndim == 1, pd.DataFrame(values).infer_objects()
    targets = as_frame(pd.DataFrame(y) if flat else y)
    if len(targets) != len(index):
        raise InputError(f"X has {len(index):,} rows, but y has {len(targets):,}.")
    if flat or not has_names(y):
        numbered = [f"target {j + 1}" for j in range(targets.shape[1])]
        targets.columns = (
            [name if isinstance(name, str) and name else "target"] if flat else numbered
        )
    return targets.set_axis(index), flat


def output_dtype(X: Any) -> Any:
    """float32 if all of X is."""
    dtypes = getattr(X, "dtypes", [getattr(X, "dtype", None)])
    return np.float32 if all(str(dtype).lower() == "float32" for dtype in dtypes) else np.float64
