"""Numbers with intervals, or classes with probabilities, from a least-squares model."""

from typing import Any

from shrinkage._core.base.arrays import Array, like, to_host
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
        """Lower and upper bounds that hold a share `coverage` of new rows' targets."""
        X, coverage = self._new_rows(X), settings.check_coverage(coverage)
        predictions = self._scores(X)
        half = self._half_widths(X, predictions, coverage)
        return self._shaped(predictions - half, X.dtype), self._shaped(predictions + half, X.dtype)

    def _half_widths(self, X: Any, predictions: Array, coverage: float) -> Array:
        if self._intervals is None:
            raise InputError("Intervals need a model fitted on at least two rows.")
        return like(self._intervals.half_widths(to_host(predictions), coverage), predictions)

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        self._intervals = None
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
