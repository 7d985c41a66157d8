"""Numbers with intervals, or classes with probabilities, from a least-squares model."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from shrinkage._core.arrays import Host
from shrinkage._core.calibration import Link, calibrate
from shrinkage._core.folds import HeldOut
from shrinkage._core.intervals import Intervals
from shrinkage._core.rows import Rows
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.least_squares import LeastSquares


def classes_of(labels: Host) -> Host:
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(
            f"The target has only one class, {classes.tolist()[0]!r}. A classifier needs two."
        )
    return classes


def counting_weights(rows: Rows) -> Host:
    """The weights, scaled to add up to the number of observations."""
    return rows.all_weights * (rows.repeats / rows.total_weight)


class Regression(MultiOutputMixin, RegressorMixin, LeastSquares):
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions and, with `return_std`, the posterior predictive deviations too."""
        X = self._new_rows(X)
        predictions = self._shaped(self._scores(X), X.dtype)
        if return_std:
            return predictions, self._shaped(self._deviations(X), X.dtype)
        return predictions

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Host, Host]:
        """Lower and upper bounds that hold a share `coverage` of new rows' targets."""
        X, coverage = self._new_rows(X), settings.check_coverage(coverage)
        predictions = self._scores(X)
        half = self._half_widths(X, predictions, coverage)
        return self._shaped(predictions - half, X.dtype), self._shaped(predictions + half, X.dtype)

    def _half_widths(self, X: Any, predictions: Host, coverage: float) -> Host:
        if self._intervals is None:
            raise InputError("Intervals need a model fitted on at least two rows.")
        return self._intervals.half_widths(predictions, coverage)

    def _encode(self, y: Host, kept: Host) -> Host:
        if sparse.issparse(y) or y.dtype.kind in "US":
            raise InputError("y must be a dense array of numbers. For labels, use a classifier.")
        self._flat = y.ndim == 1
        return y.astype(np.float64, copy=False).reshape(len(y), -1)

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        self._intervals = None
        if held_out is not None:
            weights = None if rows.weights is None else rows.weights[held_out.positions]
            self._intervals = Intervals.of(held_out.residuals, weights)


class Classification(ClassifierMixin, LeastSquares):
    """Least squares on ±1: one column for two classes, and otherwise one for each."""

    class_weight: Any

    def decision_function(self, X: Any) -> Host:
        X = self._new_rows(X)
        return self._shaped(self._scores(X), X.dtype)

    def predict(self, X: Any) -> Host:
        scores = self._indicators(self._scores(self._new_rows(X)))
        return self.classes_[scores.argmax(axis=1)]

    def predict_proba(self, X: Any) -> Host:
        """Probabilities in the order of `classes_`, calibrated on held-out rows."""
        X = self._new_rows(X)
        scores = self._indicators(self._scores(X))
        return self._link.probabilities(scores).astype(X.dtype, copy=False)

    def _indicators(self, scores: Host) -> Host:
        """From the ±1 scale to one 0-or-1 column for each class."""
        return (np.hstack([-scores, scores]) if self._flat else scores) / 2 + 0.5

    def _weigh(self, y: Host, weights: Host | None) -> Host | None:
        if self.class_weight is None:
            return weights
        if not (isinstance(self.class_weight, str) and self.class_weight == "balanced"):
            return compute_sample_weight(self.class_weight, y) * (1 if weights is None else weights)
        weights = np.ones(len(y)) if weights is None else weights
        labels = np.unique(y, return_inverse=True)[1]
        totals = np.bincount(labels, weights)
        return (
            weights * weights.sum() / np.where(totals > 0, totals, 1)[labels] / (totals > 0).sum()
        )

    def _encode(self, y: Host, kept: Host) -> Host:
        self.classes_ = classes_of(y[kept])
        return self._signs(y)

    def _signs(self, y: Host) -> Host:
        self._flat = len(self.classes_) == 2
        return np.where(y[:, None] == self.classes_[int(self._flat) :], 1.0, -1.0)

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        self._link = Link()
        if held_out is not None:
            signs, weights = rows.Y[held_out.positions], counting_weights(rows)[held_out.positions]
            scores = self._indicators(signs - held_out.residuals)
            self._link = calibrate(scores, self._indicators(signs).argmax(axis=1), weights)
