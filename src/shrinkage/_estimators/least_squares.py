"""What every penalised least-squares estimator shares, whether linear or kernel."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._core.arrays import Host
from shrinkage._core.certificate import Certificate
from shrinkage._core.folds import HeldOut
from shrinkage._core.rows import Rows
from shrinkage._core.selection import Choice, Request
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import forget
from shrinkage._estimators.validation_folds import make_folds

FLOATS = [np.float64, np.float32]


def warn_if_unproved(certificate: Certificate) -> None:
    if not certificate.converged:
        warnings.warn(
            f"Rounding left a duality gap of {certificate.gap:.1e}, so this fit may be short of "
            "the optimum. Use a larger alpha, or bring the columns to similar scales.",
            ConvergenceWarning,
            stacklevel=4,
        )


class LeastSquares(BaseEstimator):
    """Validates, leaves the solving to a subclass, and keeps the results.

    A model class gives `_solve` and `_scores`. An output mixin gives `_encode`, which turns y into
    columns of numbers, and `_learn_from`, which sees their held-out residuals.
    """

    alpha: Any
    alphas: Any
    cv: Any
    per_target: bool
    fit_intercept: bool
    _flat: bool
    _sparse_format: str | bool = "csr"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit, holding out `cv`'s folds, else whole `groups`, else one row at a time."""
        forget(self)
        X, y = self._training_data(X, y, reset=True)
        weights = self._weigh(y, settings.row_weights(sample_weight, len(y)))
        kept = np.arange(len(y)) if weights is None else settings.weighted_positions(weights)
        everything = Rows(X, self._encode(y, kept), weights, self._has_intercept())
        rows = everything if len(kept) == len(y) else everything[kept]
        folds = make_folds(self.cv, y, groups, kept, is_classifier(self))
        choice = self._solve(rows, self._request(rows.Y.shape[1], folds), kept, len(y))
        self._keep(choice)
        assert choice.loo_residuals is not None
        residuals = choice.loo_residuals
        if rows is not everything:  # A row of weight 0 is already left out.
            residuals = everything.Y - self._scores(X)
            residuals[kept] = choice.loo_residuals
        self.loo_residuals_ = self._shaped(residuals, X.dtype)
        self._learn_from(rows, choice.held_out)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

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

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, accept_sparse=self._sparse_format, dtype=FLOATS)

    def _has_intercept(self) -> bool:
        return settings.flag("fit_intercept", self.fit_intercept)

    def _request(self, targets: int, folds: Any) -> Request:
        alpha = alphas = None
        if not settings.is_auto(self.alpha):
            alpha = settings.one_or_each("alpha", self.alpha, targets, "target", zero=True)
            if self.alphas is not None:
                raise InputError("alpha fixes the strength and alphas searches for it: give one.")
        if self.alphas is not None:
            alphas = settings.numbers("alphas", self.alphas, zero=True)
        per_target = settings.flag("per_target", self.per_target)
        return Request(alpha, alphas, per_target=per_target, folds=folds)

    def _keep(self, choice: Choice) -> None:
        several = not self._flat and (self.per_target or np.size(self.alpha) > 1)
        self.alpha_ = choice.alpha if several else float(choice.alpha[0])
        if choice.path is not None:
            self.path_ = choice.path
        warn_if_unproved(self.certificate_)

    def _shaped(self, columns: Host, dtype: Any) -> Host:
        """An array with targets along its last axis, which goes if y had none."""
        result = columns.astype(dtype, copy=False)
        return result[..., 0][()] if self._flat else result

    def _weigh(self, y: Host, weights: Host | None) -> Host | None:
        return weights

    def _encode(self, y: Host, kept: Host) -> Host:
        raise NotImplementedError

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        raise NotImplementedError

    def _solve(self, rows: Rows, request: Request, kept: Host, count: int) -> Choice:
        """Fit the `rows`, which are those at `kept` among `count`, and set `certificate_`."""
        raise NotImplementedError

    def _scores(self, X: Any) -> Host:
        """The model's float64 outputs for validated rows, n × t."""
        raise NotImplementedError

    def _deviations(self, X: Any) -> Host:
        raise NotImplementedError
