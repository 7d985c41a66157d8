"""Numbers with intervals, or classes with probabilities, from a least-squares model."""

from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Array, like, namespace, to_host
from shrinkage._core.data.folds import HeldOut
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.calibration import Link, calibrate
from shrinkage._core.linear.intervals import Intervals
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.labels import Probabilities, held_out_link
from shrinkage._estimators.least_squares import LeastSquares
from shrinkage._estimators.placement import rowwise
from shrinkage._estimators.quantities import Quantities


class Regression(Quantities, LeastSquares):
    @rowwise
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions and, with `return_std`, the posterior predictive deviations too."""
        X = self._new_rows(X)
        predictions = self._shaped(self._scores(X), X.dtype)
        if return_std:
            return predictions, self._shaped(self._deviations(X), X.dtype)
        return predictions

    @rowwise
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Lower and upper bounds that hold a share `coverage` of new rows' targets.

        Neither is negative if no training target was.
        """
        X, coverage = self._new_rows(X), settings.check_coverage(coverage)
        predictions = self._scores(X)
        half = self._half_widths(X, predictions, coverage)
        xp, floors = namespace(predictions), like(np.where(self._non_negative, 0, -np.inf), half)
        lower, upper = (xp.maximum(predictions + way * half, floors) for way in (-1, 1))
        return self._shaped(lower, X.dtype), self._shaped(upper, X.dtype)

    def _half_widths(self, X: Any, predictions: Array, coverage: float) -> Array:
        if self._intervals is None:
            raise InputError("Intervals need a model fitted on at least two rows.")
        return like(self._intervals.half_widths(to_host(predictions), coverage), predictions)

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        self._intervals, self._non_negative = None, (to_host(rows.Y) >= 0).all(axis=0)
        if held_out is not None:
            weights = None if rows.weights is None else rows.weights[held_out.positions]
            self._intervals = Intervals.of(held_out.residuals, weights)


class Classification(Probabilities, LeastSquares):
    """Least squares on ±1."""

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        self._link = Link()
        if held_out is not None:
            decisions = rows.Y[held_out.positions] - held_out.residuals
            self._link = held_out_link(calibrate, rows, held_out.positions, decisions)
