"""Where a model works: with NumPy, on the device of its training rows, or on a Dask cluster."""

import copy
from functools import partial, wraps
from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._core.base import devices
from shrinkage._core.base.arrays import (
    Array,
    cast,
    like,
    moved,
    namespace,
    on_cluster,
    on_device,
    to_host,
)
from shrinkage._core.base.devices import HOST, brought_home, with_arrays, working_on
from shrinkage._core.data.cluster import by_rows, each_chunk, with_graph
from shrinkage._errors import InputError
from shrinkage._estimators.matching import Method, by_labels, unmasked, validated

FLOATS = [np.float64, np.float32]


class Placed(BaseEstimator):
    """A `_portable` model is fitted where its rows are. Any other brings them to NumPy."""

    _portable = False
    _place: Array = HOST

    def _stays_on_cluster(self, X: Any) -> bool:
        return self._portable and on_cluster(X)

    def _validated(self, X: Any, reset: bool, **rules: Any) -> Array:
        """Rows of floats, at the model's place. Training rows set that place."""
        if not reset:
            check_is_fitted(self)
        if on_device(X):
            X = floats_on_device(X, rules.get("ensure_all_finite") == "allow-nan")
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset and self._portable:
                self._place = namespace(X).asarray(X[:0, 0], copy=True)
        else:
            X = validated(self, X, reset=reset, **{"dtype": FLOATS, **rules})
        if on_device(self._place) and sparse.issparse(X):
            X = X.toarray()
        return moved(X, self._place)

    def _lasting(self, state: dict[str, Any]) -> dict[str, Any]:
        """Results for each training row that are on a cluster end with that cluster."""
        return {name: value for name, value in state.items() if not on_cluster(value)}

    def __getstate__(self) -> dict[str, Any]:
        return self._lasting(dict(super().__getstate__()))


def at_home(model: Any) -> Any:
    """The model with NumPy arrays only, as a file holds it."""
    if not isinstance(model, Placed):
        return model
    twin: Any = copy.copy(model)
    if vars(twin).pop("_place", None) is not None:
        vars(twin).update(brought_home(vars(twin)))
    return twin


def fitted_on(device: Any, model: Any, rows: Any) -> Any:
    """A transformer fitted to an array or a frame on the named device, and brought home."""
    model = at_home(model.fit(like(rows, devices.place_named(device))))
    validate_data(model, rows, skip_check_array=True)
    return model


def place_of(X: Any) -> Array:
    return devices.usable(X) if on_device(X) else HOST


def fetched(values: Any) -> Any:
    """Targets, weights and groups are checked on the host."""
    return to_host(values) if on_device(values) else values


def floats_on_device(X: Array, gaps: bool = False) -> Array:
    xp = namespace(X)
    _require_matrix(X)
    if xp.isdtype(X.dtype, "complex floating"):
        raise InputError("Complex data is not supported.")
    X = devices.usable(X.detach().to_dense() if is_torch_array(X) else X)
    X = X if X.dtype == xp.float32 else cast(X, xp.float64)
    if bool(xp.any(xp.isinf(X))) or (not gaps and bool(xp.any(xp.isnan(X)))):
        raise InputError(f"X contains {'infinity' if gaps else 'NaN or infinity'}.")
    return X


def _require_matrix(X: Array) -> None:
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(
            f"X must be a matrix with rows and columns, not of shape {tuple(X.shape)}."
        )


def as_dask_array(values: Any) -> Array:
    if hasattr(values, "to_dask_array"):
        dtype: Any = getattr(values, "dtype", None)
        nullable = hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf"
        values = (values.astype(np.float64) if nullable else values).to_dask_array()
    return with_graph(values) if on_cluster(values) else values


def floats_on_cluster(model: BaseEstimator | None, X: Any, reset: bool) -> Array:
    """A Dask matrix of floats. Its values are checked later, where they are."""
    if model is not None and hasattr(X, "columns"):
        positions = pd.DataFrame([range(len(X.columns))], columns=X.columns)
        order = by_labels(model, positions, reset).iloc[0].tolist()
        X = X if order == list(range(len(X.columns))) else X.iloc[:, order]
    columns, X = getattr(X, "_meta", X), as_dask_array(X)
    if X.ndim == 2 and (reset or np.isnan(X.shape[1])):
        X = by_rows(X)
    _require_matrix(X)
    if model is not None:
        named = columns if hasattr(columns, "columns") else X
        validate_data(model, named, reset=reset, skip_check_array=True)
    if X.dtype.kind == "c":
        raise InputError("Complex data is not supported.")
    return X if X.dtype == np.float32 else X.astype(np.float64)


def checked_codes(codes: Any, place: Array) -> Array:
    codes = (
        floats_on_device(codes) if on_device(codes) else check_array(unmasked(codes), dtype=FLOATS)
    )
    return moved(codes, place)


def placed_fit(method: Method) -> Method:
    """Runs a fit with blocks and memory checks that suit the device of X."""

    @wraps(method)
    def fit(self: Placed, X: Any, *args: Any, **options: Any) -> Any:
        with working_on(place_of(X) if self._portable else HOST):
            return method(self, X, *args, **options)

    return fit  # type: ignore[return-value]


def rowwise(method: Method) -> Method:
    """Works where the model is, and answers where the rows are: on a cluster, lazily."""

    @wraps(method)
    def placed(self: Placed, X: Any, *args: Any, **options: Any) -> Any:
        if on_cluster(X):
            check_is_fitted(self)
            X = floats_on_cluster(None if "inverse" in method.__name__ else self, X, reset=False)
            return _lazily(method, self, X, args, options)
        if not (on_device(X) or on_device(self._place)):
            return method(self, X, *args, **options)
        with working_on(self._place):
            result = method(self, X, *args, **options)
        return with_arrays(result, partial(_beside, place_of(X)))

    return placed  # type: ignore[return-value]


def _beside(place: Array, result: Array) -> Array:
    """No device holds labels that are text."""
    return moved(result, place) if on_device(result) or result.dtype.kind in "biuf" else result


def _lazily(method: Method, model: Placed, X: Array, args: Any, options: Any) -> Any:
    model = at_home(model)
    vars(model).pop("feature_names_in_", None)  # They have been checked, and chunks have none.

    def answer(rows: Array) -> Any:
        return method(model, rows, *args, **options)

    example = answer(np.zeros((1, X.shape[1]), X.dtype))
    if not isinstance(example, tuple):
        return each_chunk(answer, X, example)
    return tuple(
        each_chunk(partial(lambda k, rows: answer(rows)[k], k), X, part)
        for k, part in enumerate(example)
    )
