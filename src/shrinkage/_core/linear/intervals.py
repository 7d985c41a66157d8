"""Prediction intervals from held-out residuals (the jackknife)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from shrinkage._core.base.arrays import TINY, Host, spans
from shrinkage._core.base.resources import parallel_map

_ROWS_PER_KNOT = 150
_MOST_KNOTS = 8
# A model keeps the errors at these coverages, however many rows it had.
_COVERAGES = np.sort(np.r_[np.arange(1, 101) / 100, 0.975, 0.995, 0.998, 0.999])


@dataclass(frozen=True)
class Intervals:
    """Half-widths: a quantile of the held-out errors, times a scale that may follow the prediction.

    levels (q): coverages. errors (q × t): the scaled error that reaches each of them.
    knots, scales (j × t): a piecewise-linear scale as a function of the prediction.
    """

    levels: Host
    errors: Host
    knots: Host
    scales: Host

    @classmethod
    def of(
        cls, residuals: Host, weights: Host | None = None, predictions: Host | None = None
    ) -> "Intervals":
        """With `predictions`, intervals widen where the model has been less accurate."""
        sizes, (count, targets) = np.abs(residuals), residuals.shape
        knots, scales = np.zeros((1, targets)), np.ones((1, targets))
        if predictions is not None and count >= 2 * _ROWS_PER_KNOT:
            knots, scales = _error_by_prediction(sizes, predictions)
            sizes = sizes / _interpolate(predictions, knots, scales)
        ranks = np.unique(np.ceil(_COVERAGES * (count + 1) - 1e-9).clip(1, count).astype(int))
        if weights is None:
            strips = [sizes[:, some] for some in spans(targets, 32)]
            errors = np.hstack(parallel_map(lambda strip: _ranked(strip, ranks), strips))
        else:
            shares = (ranks - 0.5) / count
            errors = np.quantile(sizes, shares, axis=0, weights=weights, method="inverted_cdf")
        # A new row's error is as likely to fall in any of the count + 1 gaps between these.
        return cls(ranks / (count + 1), errors, knots, scales)

    def half_widths(self, predictions: Host, coverage: float) -> Host:
        position = int(np.searchsorted(self.levels, coverage - 1e-12))
        if position < len(self.levels):
            error = self.errors[position]
        else:  # More coverage than the rows can vouch for: extend the tail as a Gaussian's.
            error = self.errors[-1] * ndtri((1 + coverage) / 2) / ndtri((1 + self.levels[-1]) / 2)
        return error * _interpolate(predictions, self.knots, self.scales)


def _ranked(sizes: Host, ranks: Host) -> Host:
    columns = np.ascontiguousarray(sizes.T)
    return np.sort(columns)[:, ranks - 1].T


def _error_by_prediction(sizes: Host, predictions: Host) -> tuple[Host, Host]:
    order = np.argsort(predictions, axis=0, kind="stable")
    bins = np.array_split(order, min(len(order) // _ROWS_PER_KNOT, _MOST_KNOTS))
    knots = np.array([np.take_along_axis(predictions, rows, 0).mean(axis=0) for rows in bins])
    scales = np.array([np.take_along_axis(sizes, rows, 0).mean(axis=0) for rows in bins])
    return knots, scales + 0.05 * sizes.mean(axis=0) + TINY


def _interpolate(predictions: Host, knots: Host, scales: Host) -> Host:
    columns = zip(predictions.T, knots.T, scales.T, strict=True)
    return np.column_stack([np.interp(*column) for column in columns])
