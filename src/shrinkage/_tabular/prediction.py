"""What predicting takes of a table model: its ensemble, and new rows as a frame of its columns.

These functions read only fitted attributes, so they serve a `SavedTableModel` as well.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.validation import align_columns, check_coverage, column_labels
from shrinkage._tabular.ensemble import Ensemble
from shrinkage._tabular.targets import ClassTargets
from shrinkage._tabular.training_table import as_frame, has_names
from shrinkage._utils.errors import InputError, counted


class SavedTableModel:
    """The attributes of a table model in a file, without its estimator's scikit-learn bases."""

    _ensemble: Ensemble


def is_table_model(model: Any) -> bool:
    """Whether it is a fitted one."""
    return hasattr(model, "_ensemble")


def interval_levels(coverage: float) -> tuple[float, float]:
    return (1 - check_coverage(coverage)) / 2, (1 + coverage) / 2


def quantile_levels(q: Any) -> tuple[float, ...]:
    levels = np.atleast_1d(q)
    is_numeric = levels.ndim == 1 and len(levels) and levels.dtype.kind in "iuf"
    if not (is_numeric and ((levels > 0) & (levels < 1)).all()):
        raise InputError(f"A quantile's level lies between 0 and 1, such as 0.95, and not {q!r}.")
    return tuple(levels.astype(float).tolist())


def ensemble_of(model: Any) -> Ensemble:
    if not is_table_model(model):
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(model)
    return model._ensemble


def costs_of(model: Any) -> NDArray | None:
    """Those of missing each class, if the model was fitted with any."""
    targets = ensemble_of(model).targets
    return targets.costs if isinstance(targets, ClassTargets) else None


def frame_for(model: Any, X: Any) -> pd.DataFrame:
    """Any rows as a frame, with the training table's names if they have none of their own."""
    columns = ensemble_of(model).columns
    if isinstance(X, Mapping):
        X = _frame_of_mapping(X)
        # A dict's order means nothing, so its keys must be names even if the model has none.
        if not (hasattr(model, "feature_names_in_") or column_labels(model)) and has_names(X):
            raise InputError("The model's columns have no names. Pass a row as [[1.5, 2.0]].")
    if _is_ready(model, X):
        return X
    frame = as_frame(X := align_columns(model, X, False))
    if has_names(X) and hasattr(model, "feature_names_in_"):
        return frame
    if frame.shape[1] != len(columns):
        raise InputError(
            f"X has {frame.shape[1]} features, but {type(model).__name__} is expecting "
            f"{len(columns)} features as input."
        )
    return frame.set_axis(columns, axis=1)


def _is_ready(model: Any, X: Any) -> bool:
    """Whether it is a frame with distinct names to match by. The full checks cost one row much."""
    if not (isinstance(X, pd.DataFrame) and hasattr(model, "feature_names_in_")):
        return False
    names = X.columns.tolist()
    named = set(map(type, names)) == {str} and len(set(names)) == len(names)
    return named and len(X) > 0 and not column_labels(model)


def _frame_of_mapping(cells: Mapping[Any, Any]) -> pd.DataFrame:
    """Single values are one row, and sequences are columns."""
    if set(map(type, cells)) == {str} and set(map(type, cells.values())) <= {str, float, int}:
        # These mean the same in a column of any type, and to infer the types takes long.
        names = pd.Index(list(cells), object)
        return pd.DataFrame(np.array([list(cells.values())], object), columns=names, dtype=object)
    lengths = {len(own) if pd.api.types.is_list_like(own) else None for own in cells.values()}
    if len(lengths) > 1:
        raise InputError(
            "A dict must have one value for each column, or else lists of the same length."
        )
    return pd.DataFrame([dict(cells)] if lengths == {None} else dict(cells))


def require_width(model: Any, frame: pd.DataFrame) -> None:
    if not hasattr(model, "feature_names_in_") and frame.shape[1] != model.n_features_in_:
        raise InputError(
            f"The model was fitted on {counted(model.n_features_in_, 'column')} without names, so "
            f"the file must have just those, in order. It has {frame.shape[1]}."
        )
