"""How a supervised estimator of numeric rows takes its input and shapes its output."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_X_y

from shrinkage._core.base.arrays import Array, Host, cast, on_device, on_host
from shrinkage._core.data.rows import Rows
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.cluster_rows import ClusterRows, beside
from shrinkage._estimators.fitting import forget, target_fingerprint
from shrinkage._estimators.matching import validated
from shrinkage._estimators.placement import FLOATS, Placed, fetched, floats_on_cluster
from shrinkage._estimators.weighted import counted_positions, rows_beside


class Supervised(Placed):
    fit_intercept: bool
    _flat: bool
    _sparse_format: str | bool = "csr"

    @property
    def _separates(self) -> bool:
        """Whether it only looks for a boundary, so that its history counts mistakes."""
        return False

    def _training_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Rows, Rows, Host, Host]:
        """Begins a fit. Gives all the rows, the rows that count, y, and those rows' positions."""
        forget(self)
        X, y = self._training_data(X, y, reset=True)
        weights = self._weigh(y, settings.row_weights(sample_weight, len(y)))
        kept = counted_positions(weights, len(y))
        everything = rows_beside(X, self._encode(y, kept), weights, self._has_intercept())
        self._target_fingerprint = target_fingerprint(y)
        rows = everything if len(kept) == len(y) else everything[kept]
        return everything, rows, y, kept

    def _cluster_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[ClusterRows, Array]:
        """Begins a fit on a cluster. Also gives y, in the chunks of X."""
        forget(self)
        X = floats_on_cluster(self, X, reset=True)
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        y, weights = beside(X, "y", y), beside(X, "sample_weight", sample_weight)
        data = self._scatter(X, y, weights)
        if len(data.rows) < 2:
            raise InputError("A fit on a cluster needs at least two rows.")
        return data, y

    def _scatter(self, X: Array, y: Array, weights: Array) -> ClusterRows:
        if y.dtype.kind in "US":
            raise InputError("y must be an array of numbers. For labels, use a classifier.")
        self._flat = y.ndim == 1
        return ClusterRows.of(X, y, weights, self._has_intercept())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = bool(self._sparse_format)
        return tags

    def _training_data(self, X: Any, y: Any, reset: bool) -> tuple[Any, Host]:
        numeric, y = not is_classifier(self), fetched(y)
        rules = {"multi_output": numeric, "y_numeric": numeric}
        if on_device(X) or on_device(self._place):
            X = self._validated(X, reset, accept_sparse=self._sparse_format)
            return X, check_X_y(np.zeros((X.shape[0], 1)), y, estimator=self, **rules)[1]
        return validated(
            self, X, y, reset=reset, accept_sparse=self._sparse_format, dtype=FLOATS, **rules
        )

    def _numeric_batch(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Host, Host | None]:
        """The rows, targets and weights of a regressor's call to `partial_fit`."""
        first = not self.__sklearn_is_fitted__()
        X, y = self._training_data(X, y, reset=first)
        flat = y.ndim == 1 if first else self._flat
        Y, self._flat = self._encode(y, np.arange(len(y))), flat
        return X, Y, settings.row_weights(sample_weight, len(y))

    def _new_rows(self, X: Any) -> Any:
        return self._validated(X, False, accept_sparse=self._sparse_format)

    def _has_intercept(self) -> bool:
        return settings.flag("fit_intercept", self.fit_intercept)

    def _shaped(self, columns: Array, dtype: Any) -> Array:
        """An array with targets along its last axis, which goes if y had none."""
        result = cast(columns, dtype)
        if not self._flat:
            return result
        return result[..., 0][()] if on_host(result) else result[..., 0]

    def _by_target(self, coef: Array, dtype: Any) -> Array:
        """Coefficients (d × t) as scikit-learn lays them out."""
        shaped = self._shaped(coef, dtype)
        return shaped if self._flat else shaped.T

    def _weigh(self, y: Host, weights: Host | None) -> Host | None:
        return weights

    def _encode(self, y: Host, kept: Host) -> Host:
        """y as columns of numbers."""
        if sparse.issparse(y) or y.dtype.kind in "US":
            raise InputError("y must be a dense array of numbers. For labels, use a classifier.")
        self._flat = y.ndim == 1
        return y.astype(np.float64, copy=False).reshape(len(y), -1)

    def _scores(self, X: Any) -> Host:
        """The model's float64 outputs for validated rows, n × t."""
        raise NotImplementedError
