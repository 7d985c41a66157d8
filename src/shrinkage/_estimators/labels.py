"""What the classifiers of numeric rows share: labels as ±1, their weights, and decisions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from shrinkage._core.base.arrays import EPS, Array, Host, precision_of, to_host
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.calibration import Link, indicators
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.cluster_rows import ClusterRows, weight_by_label
from shrinkage._estimators.placement import rowwise
from shrinkage._estimators.scores import Classifier
from shrinkage._estimators.supervised import Supervised
from shrinkage._estimators.weighted import counting_weights


def classes_of(labels: Host) -> Host:
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(
            f"The target has only one class, {classes.tolist()[0]!r}. A classifier needs two."
        )
    return classes


def _signs(classes: Host, y: Host) -> Host:
    return np.where(y[:, None] == classes[int(len(classes) == 2) :], 1.0, -1.0)


def _encoded(
    classes: Host, labels: Host, factors: Host | None, y: Host, weights: Host | None
) -> tuple[Host, Host | None]:
    if factors is not None:
        own = factors[pd.Index(labels).get_indexer(y)]
        weights = own if weights is None else own * weights
    return _signs(classes, y), weights


def held_out_link(
    calibrate: Callable[[Host, Host, Host], Link], rows: Rows, positions: Host, decisions: Host
) -> Link:
    """From the `decisions` on the rows at `positions`, which a model did not learn from."""
    labels = indicators(rows.Y[positions]).argmax(axis=1)
    return calibrate(indicators(decisions), labels, counting_weights(rows)[positions])


class Labels(Classifier, Supervised):
    """One column of ±1 for two classes, and otherwise one for each class against the rest."""

    class_weight: Any

    @rowwise
    def decision_function(self, X: Any) -> Array:
        """A score for each row and class. Two classes share one, which is high for the second."""
        X = self._new_rows(X)
        return self._shaped(self._scores(X), X.dtype)

    @rowwise
    def predict(self, X: Any) -> Array:
        """The class of each row of X: the one with the highest score."""
        best = self._best(to_host(self._scores(self._new_rows(X))))
        return self.classes_[best]

    def _best(self, scores: Host) -> Host:
        return (scores[:, 0] > 0).astype(int) if self._flat else scores.argmax(axis=1)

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
        return _signs(self.classes_, y)

    def _scatter(self, X: Array, y: Array, weights: Array) -> ClusterRows:
        if y.shape[1:] not in ((), (1,)):
            raise InputError(f"y must be one column of labels, not of shape {y.shape}.")
        y = y.ravel()
        labels, totals = weight_by_label(y, weights)
        weighed = self._weigh(labels, totals)
        assert weighed is not None
        self._encode(labels, settings.weighted_positions(weighed))
        factors = None if self.class_weight is None else weighed / np.where(totals > 0, totals, 1)
        encode = partial(_encoded, self.classes_, labels, factors)
        return ClusterRows.of(X, y, weights, self._has_intercept(), encode)

    def _batch(
        self, X: Any, y: Any, classes: Any, sample_weight: Any
    ) -> tuple[Any, Host, Host | None]:
        """The rows, signs and weights of a call to `partial_fit`."""
        first = not self.__sklearn_is_fitted__()
        X, y = self._training_data(X, y, reset=first)
        if isinstance(self.class_weight, str):
            raise InputError("partial_fit cannot count the classes: give class_weight as a dict.")
        if first:
            self.classes_ = classes_of(y if classes is None else np.asarray(classes))
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes must stay {self.classes_.tolist()}, as in the first call.")
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise InputError(
                f"y has the labels {sorted(unknown, key=str)}, which are new. "
                "List every class in the first call to partial_fit, with classes=."
            )
        weights = self._weigh(y, settings.row_weights(sample_weight, len(y)))
        return X, self._signs(y), weights


class Probabilities(Labels):
    _link: Link

    @rowwise
    def predict_proba(self, X: Any) -> Array:
        """Probabilities in the order of `classes_`."""
        X = self._new_rows(X)
        scores, dtype = to_host(self._scores(X)), np.float32 if precision_of(X) > EPS else float
        probabilities = self._link.probabilities(indicators(scores)).astype(dtype, copy=False)
        best = self._best(scores)
        tied = np.flatnonzero(probabilities.argmax(axis=1) != best)  # By rounding alone.
        probabilities[tied, best[tied]] = np.nextafter(probabilities[tied].max(axis=1), np.inf)
        return probabilities
