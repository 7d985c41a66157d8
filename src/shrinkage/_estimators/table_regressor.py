"""Numbers, with intervals, from a raw table."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from shrinkage._cells.columns import interpret
from shrinkage._core.base.arrays import Host
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.linear.intervals import Intervals
from shrinkage._core.table.additive import slipped_targets
from shrinkage._core.table.significance import few_draws_factor, shared_errors
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.dependence import plain_features
from shrinkage._estimators.encoder import Encoded
from shrinkage._estimators.frames import output_dtype, target_frame
from shrinkage._estimators.missing_values import MissingValues, cell_notes
from shrinkage._estimators.record import Predictions
from shrinkage._estimators.scores import Regressor
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_pieces import Targets, standardised
from shrinkage._estimators.training_table import TrainingTable

_SLIPPED = "fits the rest of its row only with the decimal point moved, and was left out"
# One series shows little of how far it can drift. Simulated ones need this margin to be covered.
_GROWTH_FACTOR = 1.5
# With fewer independent errors than this, their size cannot be followed along the predictions.
_FEWEST_TO_SCALE = 300


class TableRegressor(Regressor, TableModel):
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
    errors_ : dict
        For each kind of row that may come, such as "known groups", "new groups" or "later rows":
        each target's held-out `rmse`, `constant_rmse` and `r2`.
    feature_importances_
        For each input column, its share of the change in predictions that shuffling causes.
        It is 0 where chance explains the change.
    notes_ : list of str
        What was left out, and any reason to doubt the result. Each is also a warning.
    certificate_
        That of the member with the widest duality gap.
    """

    def predict(self, X: Any) -> Host:
        """A prediction for each row of X, with a column for each target if y had columns."""
        return self._shaped(self._predict(X)[:, 0], X)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Host, Host]:
        """Lower and upper bounds that hold a share `coverage` of new rows' targets."""
        lower, upper = self._answers(self._predict(X, settings.check_coverage(coverage)))[1]
        return self._shaped(lower, X), self._shaped(upper, X)

    def _outputs(self, frame: pd.DataFrame, encoded: Encoded, coverage: float) -> Host:
        predictions = self._floored(self._restore(self._scores(encoded.matrix)))
        level = (1 + coverage) / 2
        added = np.zeros(predictions.shape)
        for name, rows in encoded.unseen.items():
            variance, count = self._category_effects.get(name, (0.0, 2))
            added[rows] += stdtrit(max(count - 1, 2), level) ** 2 * variance * (1 + 2 / count)
        if self._clock and self._growth:
            growth = self._growth.variance(self._clock.horizons(frame))
            added += (_GROWTH_FACTOR * ndtri(level)) ** 2 * growth
        half = self._intervals.half_widths(predictions, coverage)
        half = np.hypot(half, self._target_scales * np.sqrt(added))
        return self._floored(np.stack([predictions, predictions - half, predictions + half], 1))

    def _answers(self, outputs: Host) -> tuple[Host, Any]:
        return outputs[:, 0], (outputs[:, 1], outputs[:, 2])

    def _expected(self, matrix: Host) -> Host:
        return self._floored(self._restore(self._blend.predict(matrix)))

    def _floored(self, values: Host) -> Host:
        return np.where(self._non_negative, np.maximum(values, 0), values)

    def _against(self, frame: pd.DataFrame, Y: Host) -> Predictions:
        predicted = self._routed(frame, self._encoder.encode(frame), 0.9)[:, 0]
        return Predictions(Y, predicted, np.tile(self._target_means, (len(Y), 1)), np.ones(len(Y)))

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

    def _find_target_codes(self, targets: pd.DataFrame, stands_for: float) -> MissingValues:
        return MissingValues.of(dict(targets.items()), stands_for)

    def _without_slips(self, table: TrainingTable, notes: list[str]) -> TrainingTable:
        Y = table.targets.to_numpy(np.float64)
        require_finite(Y.std(axis=0))
        if table.pieces or not (cells := slipped_targets(plain_features(table.columns), Y)).any():
            return table
        notes += cell_notes(Y, cells, self._target_names, table.targets.index, _SLIPPED)
        return table.take(np.flatnonzero(~cells.any(axis=1)))

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        Y = targets.to_numpy(np.float64)
        self._non_negative = (Y >= 0).all(axis=0)
        varies = (Y[0] != Y).any(axis=0)
        self._target_means = np.where(varies, Y.mean(axis=0), Y[0])
        self._target_scales = np.where(varies, Y.std(axis=0), 1.0)
        require_finite(self._target_scales)
        return self._target_coder()(targets)

    def _target_coder(self) -> Targets:
        return partial(standardised, self._target_means, self._target_scales)

    def _calibrate(self, scores: Predictions) -> Predictions:
        truth, predicted = (
            self._restore(scores.truth),
            self._floored(self._restore(scores.predicted)),
        )
        weights = scores.weights if np.ptp(scores.weights) else None
        residuals, independent = truth - predicted, float(len(truth))
        if scores.folds is not None:
            # What the rows of a fold share has been seen only once for each fold.
            shared, count = shared_errors(residuals, scores.folds), len(np.unique(scores.folds))
            residuals = residuals * np.sqrt(1 + shared * (few_draws_factor(count) ** 2 - 1))
            independent /= 1 + shared.max() ** 2 * (len(truth) / count - 1)
        along = predicted if independent >= _FEWEST_TO_SCALE else None
        self._intervals = Intervals.of(residuals, weights, along)
        constant = self._restore(scores.constant)
        return replace(scores, truth=truth, predicted=predicted, constant=constant)

    def _loss(self, residuals: Host, weights: Host) -> float:
        return super()._loss(residuals * self._target_scales, weights)
