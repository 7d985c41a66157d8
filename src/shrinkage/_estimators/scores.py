"""scikit-learn's `score` for rows that are on a device or a cluster."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from shrinkage._core.base.arrays import Host, on_cluster
from shrinkage._core.data.cluster import by_rows
from shrinkage._core.data.summaries import Totals, merge_totals, totals_of
from shrinkage._errors import InputError
from shrinkage._estimators.cluster_rows import ClusterRows, beside
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.placement import fetched


def _predicted(model: Any, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    predicted = by_rows(model.predict(X))
    return predicted, beside(predicted, "y", y), beside(predicted, "sample_weight", sample_weight)


def _totals(X: Any, y: Any, weights: Any) -> Totals:
    return ClusterRows.of(X, y, weights, True).rows.reduce(totals_of, merge_totals)


def _columns(values: Any) -> Any:
    return values[:, None] if values.ndim == 1 else values


class Regressor(MultiOutputMixin, RegressorMixin):
    @matching_rows
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the targets."""
        if not on_cluster(X):
            predicted = fetched(self.predict(X))
            return float(r2_score(fetched(y), predicted, sample_weight=fetched(sample_weight)))
        predicted, y, weights = _predicted(self, X, y, sample_weight)
        if _columns(y).shape != _columns(predicted).shape:
            raise InputError(f"y has shape {y.shape}, and the predictions {predicted.shape}.")
        totals = _totals(_columns(y) - _columns(predicted), y, weights)
        missed, spread = totals.x_magnitudes**2, totals.y_squares
        shares: Host = np.where(spread > 0, missed / np.where(spread > 0, spread, 1), missed > 0)
        return float(1 - shares.mean())


class Classifier(ClassifierMixin):
    @matching_rows
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted correctly."""
        if not on_cluster(X):
            truth, predicted = fetched(y), fetched(self.predict(X))
            return float(accuracy_score(truth, predicted, sample_weight=fetched(sample_weight)))
        predicted, y, weights = _predicted(self, X, y, sample_weight)
        right = (predicted == y.ravel()).astype(float)
        return float(_totals(right[:, None], right, weights).y_mean[0])
