"""Numbers, with intervals, from a raw table."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import MultiOutputMixin, RegressorMixin

from shrinkage._cells.columns import interpret
from shrinkage._core.base.arrays import Host
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.linear.intervals import Intervals
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.frames import output_dtype, target_frame
from shrinkage._estimators.record import Record
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_pieces import Targets, standardised


class TableRegressor(MultiOutputMixin, RegressorMixin, TableModel):
    """Predicts one or more numbers from a raw table, with text, dates and gaps. Nothing to tune.

    It blends ridge regression with kernel machines that learn how each column matters.

    Parameters
    ----------
    effort : "quick", "normal" or "thorough"
        Trades time for accuracy.
    cv : number of folds, splitter or list of splits, optional
        Hold out these folds instead of single rows.
    device : "cpu", "cuda" or "cuda:N"
        Where the members are fitted. The model predicts on the CPU.
    random_state : int
        Draws the rows that tuning samples and holds out.

    Attributes
    ----------
    members_ : list of (name, weight, loss)
        The blended models, each with its mean squared held-out error.
    feature_importances_
        For each input column, its share of the change in predictions that shuffling causes.
    notes_ : list of str
        What was left out, and any reason to doubt the result. Each is also a warning.
    certificate_
        That of the member with the widest duality gap.
    """

    def predict(self, X: Any) -> Host:
        """A prediction for each row of X, with a column for each target if y had columns."""
        return self._shaped(self._restore(self._scores(X)), X)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Host, Host]:
        """Lower and upper bounds that hold a share `coverage` of new rows' targets."""
        lower, upper = self._answers(self._scores(X), settings.check_coverage(coverage))[1]
        return self._shaped(lower, X), self._shaped(upper, X)

    def _answers(self, scores: Host, coverage: float) -> tuple[Host, Any]:
        predictions = self._restore(scores)
        half = self._intervals.half_widths(predictions, coverage)
        return predictions, (predictions - half, predictions + half)

    def _expected(self, matrix: Host) -> Host:
        return self._restore(self._blend.predict(matrix))

    def _shaped(self, columns: Host, X: Any) -> Host:
        return (columns[:, 0] if self._flat else columns).astype(output_dtype(X), copy=False)

    def _restore(self, scores: Host) -> Host:
        return self._target_means + self._target_scales * scores

    def _read_targets(self, y: Any, index: pd.Index, notes: list[str]) -> pd.DataFrame:
        targets, self._flat = target_frame(y, index)
        self._target_names = list(targets.columns)
        columns = {name: interpret(name, cells) for name, cells in targets.items()}
        for name, column in columns.items():
            notes += column.notes
            if targets[name].dtype.kind == "b":
                continue
            if column.spelling.kind != "number":
                raise InputError(
                    f"The target {name!r} holds {column.spelling.kind} values such as "
                    f"{str(column.values.dropna().iloc[0])!r}, not numbers. For classes, use "
                    "TableClassifier (--task classification)."
                )
            targets[name] = column.values.to_numpy()
        return targets

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        Y = targets.to_numpy(np.float64)
        varies = (Y[0] != Y).any(axis=0)
        self._target_means = np.where(varies, Y.mean(axis=0), Y[0])
        self._target_scales = np.where(varies, Y.std(axis=0), 1.0)
        require_finite(self._target_scales)
        return self._target_coder()(targets)

    def _target_coder(self) -> Targets:
        return partial(standardised, self._target_means, self._target_scales)

    def _calibrate(self, scores: Record) -> Record:
        truth, predicted = self._restore(scores.truth), self._restore(scores.predicted)
        weights = scores.weights if np.ptp(scores.weights) else None
        self._intervals = Intervals.of(truth - predicted, weights, predicted)
        constant = self._restore(scores.constant)
        return replace(scores, truth=truth, predicted=predicted, constant=constant)

    def _loss(self, residuals: Host, weights: Host) -> float:
        return super()._loss(residuals * self._target_scales, weights)
