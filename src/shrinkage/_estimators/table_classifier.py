"""Classes, with probabilities, from a raw table."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.missing_codes import MissingCodes
from shrinkage._core.linear.calibration import Link, calibrate
from shrinkage._errors import InputError
from shrinkage._estimators.encoder import Encoded
from shrinkage._estimators.frames import output_dtype, target_frame
from shrinkage._estimators.labels import classes_of
from shrinkage._estimators.missing_values import MissingValues
from shrinkage._estimators.record import Predictions
from shrinkage._estimators.scores import Classifier
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_pieces import Targets, class_indicators


class TableClassifier(Classifier, TableModel):
    """Predicts a class from a raw table, with probabilities calibrated on held-out rows.

    `effort`, `cv`, `device` and `random_state` are as in `TableRegressor`.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    errors_ : dict
        For each kind of row, as in `TableRegressor`: the held-out `error_rate`, `log_loss`, `auc`
        and `average_precision`, and those of a constant guess.
    members_, feature_importances_, notes_, certificate_
        As in `TableRegressor`. A member's loss is its mean squared error on the class indicators.
    """

    def predict(self, X: Any) -> Host:
        """The most probable class of each row of X."""
        return self._answers(self._predict(X))[0]

    def predict_proba(self, X: Any) -> Host:
        """Probabilities in the order of `classes_`."""
        return self._predict(X)[:, 1].astype(output_dtype(X))

    def _outputs(self, frame: pd.DataFrame, encoded: Encoded, coverage: float) -> Host:
        scores = self._scores(encoded.matrix)
        return np.stack([scores, self._link.probabilities(scores)], 1)

    def _answers(self, outputs: Host) -> tuple[Host, Any]:
        return self.classes_[outputs[:, 0].argmax(axis=1)], outputs[:, 1]

    def _against(self, frame: pd.DataFrame, Y: Host) -> Predictions:
        predicted = self._routed(frame, self._encoder.encode(frame), 0.9)[:, 1]
        counts = self._record.metrics.counts.sum(axis=1) + 0.5
        return Predictions(
            Y, predicted, np.tile(counts / counts.sum(), (len(Y), 1)), np.ones(len(Y))
        )

    def _expected(self, matrix: Host) -> Host:
        return self._link.probabilities(self._blend.predict(matrix))

    def _read_targets(self, y: Any, index: pd.Index, notes: list[str]) -> pd.DataFrame:
        targets, flat = target_frame(y, index)
        if targets.shape[1] > 1:
            raise InputError("A classifier predicts one target. Fit one model for each.")
        if not flat:
            column_or_1d(np.zeros((1, 1)), warn=True)  # scikit-learn's own warning about shape.
        self._target_names = list(targets.columns)
        return targets

    def _find_target_codes(self, targets: pd.DataFrame, stands_for: float) -> MissingValues:
        """Among numbered classes, −1 or 99 may be a class like any other, but not −999."""
        labels = targets.iloc[:, 0].infer_objects()
        if labels.dtype.kind not in "iuf" or labels.nunique() < 3:
            return MissingValues()
        found = MissingValues.of({str(labels.name): labels}, stands_for).codes.codes
        codes = found[:, (found[0] <= -99) | (found[0] >= 999)]
        everything = np.array([[-np.inf, np.inf]])
        return MissingValues((str(labels.name),), MissingCodes(codes, everything, everything))

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        labels = np.asarray(targets.iloc[:, 0].astype(object).infer_objects())
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise InputError("Input y contains infinity, which is not a class.")
        self.classes_ = classes_of(labels)
        if len(self.classes_) > max(20, len(labels) / 2):
            raise InputError(
                f"The target has {len(self.classes_):,} classes in {len(labels):,} rows, too few "
                "rows for each. If it is a quantity, use TableRegressor (--task regression)."
            )
        return (labels[:, None] == self.classes_).astype(np.float64)

    def _target_coder(self) -> Targets:
        return partial(class_indicators, self.classes_)

    def _fit_link(self, scores: Host, labels: Host, weights: Host) -> Link:
        return calibrate(scores, labels, weights)

    def _calibrate(self, scores: Predictions) -> Predictions:
        self._link = self._fit_link(scores.predicted, scores.truth.argmax(axis=1), scores.weights)
        # Leaving a row out makes its own class rarer, so among balanced classes the held-out
        # constant would always be wrong. The plain class shares are the fair baseline.
        shares = np.average(scores.truth, axis=0, weights=scores.weights)
        constant = np.tile(shares, (len(scores.truth), 1))
        return replace(
            scores, predicted=self._link.probabilities(scores.predicted), constant=constant
        )
