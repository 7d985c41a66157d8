"""How a supervised estimator of numeric rows takes its input and shapes its output."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._core.arrays import Host
from shrinkage._core.rows import Rows
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import forget

FLOATS = [np.float64, np.float32]


class Supervised(BaseEstimator):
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
        kept = np.arange(len(y)) if weights is None else settings.weighted_positions(weights)
        everything = Rows(X, self._encode(y, kept), weights, self._has_intercept())
        rows = everything if len(kept) == len(y) else everything[kept]
        return everything, rows, y, kept

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = bool(self._sparse_format)
        return tags

    def _training_data(self, X: Any, y: Any, reset: bool) -> tuple[Any, Host]:
        numeric = not is_classifier(self)
        return validate_data(
            self,
            X,
            y,
            reset=reset,
            accept_sparse=self._sparse_format,
            dtype=FLOATS,
            multi_output=numeric,
            y_numeric=numeric,
        )

    def _numeric_batch(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Host, Host | None]:
        """The rows, targets and weights of a regressor's call to `partial_fit`."""
        first = not self.__sklearn_is_fitted__()
        X, y = self._training_data(X, y, reset=first)
        flat = y.ndim == 1 if first else self._flat
        Y, self._flat = self._encode(y, np.arange(len(y))), flat
        return X, Y, settings.row_weights(sample_weight, len(y))

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, accept_sparse=self._sparse_format, dtype=FLOATS)

    def _has_intercept(self) -> bool:
        return settings.flag("fit_intercept", self.fit_intercept)

    def _shaped(self, columns: Host, dtype: Any) -> Host:
        """An array with targets along its last axis, which goes if y had none."""
        result = columns.astype(dtype, copy=False)
        return result[..., 0][()] if self._flat else result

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
