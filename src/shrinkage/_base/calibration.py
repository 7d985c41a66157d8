"""Uncertainty from held-out predictions: class probabilities and prediction intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, ndtri

from shrinkage._data.dataset import Dataset
from shrinkage._utils.arrays import TINY, spans
from shrinkage._utils.resources import parallel_map

# Prior means of (log slope, log power, offset). This one merely clips and normalises the scores.
_CLIPPING_PRIOR = np.array([np.log(20.0), 0.0, 0.0])
# Rule of thumb: nearly a softmax, which suits scores that do not estimate indicators.
_SOFTMAX_PRIOR = np.array([0.0, 0.7, 1.5])
# Rule of thumb: weak enough that a few dozen rows outweigh the prior.
_PRIOR_PRECISION = np.array([0.25, 0.25, 2.0])
# Rule of thumb: wide enough for any useful curve, and keeps the exponentials finite.
_BOUNDS = [(-5, 7), (-5, 5), (-2, 2)]
# At this slope the softplus leaves a probability as it is, down to about one in a million.
_STEEP = 1e6
# Rule of thumb: a blend of calibrated members needs a power within about a fifth of 1.
_POWER_PRECISION = 25.0
# Rule of thumb: more scores than this cost time, and hardly move three parameters.
_MAX_SCORES = 200_000

# Rules of thumb: 150 normal errors give their mean size to 6%, and more knots would follow noise.
_ROWS_PER_KNOT, _MAX_KNOTS = 150, 8
# Rule of thumb: this share of the mean error is added at each knot, so that no width is 0.
_SCALE_FLOOR = 0.05
# Each percent and the usual tail levels, so that a model's size does not grow with its rows.
_COVERAGES = np.sort(np.r_[np.arange(1, 101) / 100, 0.975, 0.995, 0.998, 0.999])


def _log_softplus(values: NDArray) -> tuple[NDArray, NDArray]:
    """log log(1 + eᵛ) and its derivative."""
    bounded = np.maximum(values, -30)  # Below this it is v itself, to 13 digits.
    softplus = np.maximum(bounded, 0) + np.log1p(np.exp(-np.minimum(np.abs(bounded), 40)))
    return np.log(softplus) + values - bounded, expit(bounded) / softplus


@dataclass(frozen=True)
class Calibration:
    """p ∝ softplus(slope · (score − offset))^power, for scores that estimate class indicators.

    It spans clipping (right for rare classes) and softmax (right for separable ones). Every class
    gets the same increasing function, so the most probable class is the one with the highest score.
    """

    slope: float = 20.0
    power: float = 1.0
    offset: float = 0.0

    def probabilities(self, scores: NDArray) -> NDArray:
        logs = _log_softplus(self.slope * (scores - self.offset))[0]
        return np.exp(log_softmax(self.power * logs, axis=-1))


# Far below its offset the curve is the softmax, which for two classes is the logistic function.
SOFTMAX = Calibration(1.0, 1.0, 1e3)


def calibrate_probabilities(scores: NDArray, labels: NDArray, weights: NDArray) -> Calibration:
    """Temperature scaling: for scores that are probabilities already, only the power is fitted."""
    logs = _log_softplus(_STEEP * scores)[0]
    smoothing = 1 / (weights.sum() + 1)
    truth = (1 - smoothing) * np.eye(scores.shape[1])[labels] + smoothing / scores.shape[1]

    def objective(log_power: float) -> float:
        losses = np.sum(truth * log_softmax(np.exp(log_power) * logs, axis=1), axis=1)
        return float(_POWER_PRECISION * log_power**2 / 2 - weights @ losses)

    best = scipy.optimize.minimize_scalar(
        objective, bounds=(-2, 2), method="bounded", options={"xatol": 1e-9}
    )
    return Calibration(_STEEP, float(np.exp(best.x)), 0.0)


def indicators(decisions: NDArray) -> NDArray:
    """From the ±1 scale, with one column for two classes, to a 0-or-1 column for each class."""
    return (np.hstack([-decisions, decisions]) if decisions.shape[1] == 1 else decisions) / 2 + 0.5


def calibrate(
    scores: NDArray, labels: NDArray, weights: NDArray, prior: NDArray = _CLIPPING_PRIOR
) -> Calibration:
    """The curve of least log loss on out-of-fold scores (m × c), with weights that count rows."""
    classes, stride = scores.shape[1], scores.size // _MAX_SCORES + 1
    if stride > 1:  # Sorted, every class keeps its share of the rows.
        some = np.argsort(labels, kind="stable")[::stride]
        scores, labels, weights = scores[some], labels[some], weights[some]
    # Label smoothing worth one row keeps separable data from giving certainty.
    smoothing = 1 / (weights.sum() + 1)
    truth = (1 - smoothing) * np.eye(classes)[labels] + smoothing / classes
    # NumPy is far quicker to sum across a few long columns than along many short rows.
    scores, truth = np.asfortranarray(scores), np.asfortranarray(truth)

    def objective(variables: NDArray) -> tuple[float, NDArray]:
        slope, power, offset = np.exp(variables[0]), np.exp(variables[1]), variables[2]
        inputs = slope * (scores - offset)
        logs, derivatives = _log_softplus(inputs)
        log_probabilities = log_softmax(power * logs, axis=1)
        excess = power * weights[:, None] * (np.exp(log_probabilities) - truth)
        gradient = np.array(
            [
                np.sum(excess * derivatives * inputs),
                np.sum(excess * logs),
                -slope * np.sum(excess * derivatives),
            ]
        )
        prior_gradient = _PRIOR_PRECISION * (variables - prior)
        penalty = prior_gradient @ (variables - prior) / 2
        loss = penalty - weights @ np.sum(truth * log_probabilities, axis=1)
        return loss * smoothing, (gradient + prior_gradient) * smoothing

    options = {"ftol": 1e-14, "gtol": 1e-10, "maxfun": 100}
    best = scipy.optimize.minimize(
        objective, prior, jac=True, method="L-BFGS-B", bounds=_BOUNDS, options=options
    ).x
    return Calibration(float(np.exp(best[0])), float(np.exp(best[1])), float(best[2]))


def calibrate_any_scale(scores: NDArray, labels: NDArray, weights: NDArray) -> Calibration:
    """`calibrate`, for scores that lie around ½ but may spread any distance from it."""
    size = float(np.average(np.abs(2 * scores - 1).mean(axis=1), weights=weights)) or 1.0
    fit = calibrate((scores - 0.5) / size + 0.5, labels, weights, _SOFTMAX_PRIOR)
    return Calibration(fit.slope / size, fit.power, 0.5 + size * (fit.offset - 0.5))


def calibrate_decisions(
    method: Callable[..., Calibration], rows: Dataset, positions: NDArray, decisions: NDArray
) -> Calibration:
    """Calibrate by `method`, from out-of-fold ±1 `decisions` on the rows at `positions`."""
    labels = indicators(rows.Y[positions]).argmax(axis=1)
    return method(indicators(decisions), labels, rows.counting_weights[positions])


@dataclass(frozen=True)
class Intervals:
    """Half-widths: a quantile of the held-out errors, times a scale that may follow the prediction.

    quantiles (q × t): the scaled absolute error that reaches each of the `coverages` (q).
    knots, scales (j × t): a piecewise-linear scale as a function of the prediction.
    """

    coverages: NDArray
    quantiles: NDArray
    knots: NDArray
    scales: NDArray

    @classmethod
    def of(
        cls, residuals: NDArray, weights: NDArray | None = None, predictions: NDArray | None = None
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
            quantiles = np.hstack(parallel_map(lambda strip: _ranked(strip, ranks), strips))
        else:
            shares = (ranks - 0.5) / count
            quantiles = np.quantile(sizes, shares, axis=0, weights=weights, method="inverted_cdf")
        # A new row's error is as likely to fall in any of the count + 1 intervals between these.
        return cls(ranks / (count + 1), quantiles, knots, scales)

    def half_widths(self, predictions: NDArray, coverage: float) -> NDArray:
        position = int(np.searchsorted(self.coverages, coverage - 1e-12))
        if position < len(self.coverages):
            error = self.quantiles[position]
        else:  # More coverage than the rows can show: extend the tail as a Gaussian's.
            widest = ndtri((1 + self.coverages[-1]) / 2)
            error = self.quantiles[-1] * ndtri((1 + coverage) / 2) / widest
        return error * _interpolate(predictions, self.knots, self.scales)


def _ranked(sizes: NDArray, ranks: NDArray) -> NDArray:
    columns = np.ascontiguousarray(sizes.T)
    return np.sort(columns)[:, ranks - 1].T


def _error_by_prediction(sizes: NDArray, predictions: NDArray) -> tuple[NDArray, NDArray]:
    order = np.argsort(predictions, axis=0, kind="stable")
    bins = np.array_split(order, min(len(order) // _ROWS_PER_KNOT, _MAX_KNOTS))
    knots = np.array([np.take_along_axis(predictions, rows, 0).mean(axis=0) for rows in bins])
    scales = np.array([np.take_along_axis(sizes, rows, 0).mean(axis=0) for rows in bins])
    return knots, scales + _SCALE_FLOOR * sizes.mean(axis=0) + TINY


def _interpolate(predictions: NDArray, knots: NDArray, scales: NDArray) -> NDArray:
    columns = zip(predictions.T, knots.T, scales.T, strict=True)
    return np.column_stack([np.interp(*column) for column in columns])
