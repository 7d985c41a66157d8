"""The quantiles of a row's error, which may be skewed and depend on the row's inputs.

Small boosted trees learn from the out-of-fold errors, in two steps: first their mean size, and then
the low, middle and high quantiles of the errors over that size. Each is cross-validated, and stays
constant unless the inputs help. What the errors then look like, held out, gives every other level.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold
from shrinkage._trees.boosting import STEP, Boosting
from shrinkage._trees.forest import Forest
from shrinkage._utils.arrays import evenly_spaced
from shrinkage._utils.resources import parallel_map

# The bounds of the usual 90% interval, and the median.
_ANCHORS = (0.05, 0.5, 0.95)
# Each percent and the usual tails, so that a model's size does not grow with its rows.
_TAILS = np.array([0.0005, 0.001, 0.0025, 0.005, 0.025])
_LEVELS = np.unique(np.r_[_TAILS, np.arange(1, 100) / 100, 1 - _TAILS])
# Rules of thumb: a mean size needs few rows in a leaf, and a 5% tail needs many.
_SIZE = {"objective": "gamma", "learning_rate": 0.08, "num_leaves": 8, "min_data_in_leaf": 20}
_SHAPE = {"objective": "quantile", "learning_rate": 0.1, "num_leaves": 4, "min_data_in_leaf": 60}
_BOTH = {"feature_fraction": 0.7, "max_bin": 63}
# Rules of thumb that bound the time: the folds, the rounds and the features.
_FOLDS, _MOST_ROUNDS, _MOST_FEATURES = 3, 200, 200
# Rule of thumb: the trees must lower the held-out loss by more than that of this many rows.
_CHANCE = 2.0
# Rule of thumb: no size or half-width is below this share of the mean one.
_FLOOR = 0.02


@dataclass(frozen=True)
class ErrorQuantiles:
    """Trees on the features at `columns` and the prediction give a `size` and three `anchors`.

    The error at one of the `levels` is size × (middle + value × the distance from the middle to the
    anchor on that side), with a distance of at least `floor`.
    """

    columns: NDArray
    unit: float
    size: Forest
    anchors: tuple[Forest, ...]
    floor: float
    levels: NDArray
    values: NDArray

    @classmethod
    def of(
        cls, rows: Dataset, predicted: NDArray, used: NDArray, units: NDArray, symmetric: bool
    ) -> Self:
        """The targets of the `rows` are errors, not all 0. Rows of one of the `units` go together.

        With `symmetric`, the errors' signs are too dependent to learn from.
        """
        columns = np.flatnonzero(used)[evenly_spaced(int(used.sum()), _MOST_FEATURES)]
        X, errors, weights = np.column_stack([rows.X[:, columns], predicted]), rows.Y, rows.weights
        unit, labels = float(np.abs(errors).mean()), np.unique_inverse(units)[1] % _FOLDS
        sizes = Dataset(X, np.abs(errors) / unit + _FLOOR, weights)
        size, scales = _cross_fitted(sizes, labels, _SIZE)
        scaled = Dataset(X, errors / (unit * scales), weights)
        if symmetric:
            scaled, labels = scaled[np.tile(np.arange(len(X)), 2)], np.tile(labels, 2)
            scaled.Y[len(X) :] *= -1
        fits = parallel_map(
            lambda q: _cross_fitted(scaled, labels, _SHAPE | {"alpha": q}), _ANCHORS
        )
        anchors, (low, middle, high) = zip(*fits, strict=True)
        floor = _FLOOR * max(float(np.mean(high - low)), 1.0)
        left = scaled.Y - middle
        left /= np.maximum(np.where(left > 0, high - middle, middle - low), floor)
        # A new row's error is as likely to fall in any of the count + 1 intervals between these.
        count = len(X)
        levels = _LEVELS[np.minimum(_LEVELS, 1 - _LEVELS) * (count + 1) >= 1]
        order = np.argsort(left[:, 0])
        shares = scaled.all_weights[order] / scaled.total_weight
        ranks = count * (shares.cumsum() - shares / 2) + 0.5
        values = np.interp(levels * (count + 1), ranks, left[order, 0])
        return cls(columns, unit, size, anchors, floor, levels, values)

    def errors(self, X: NDArray, predicted: NDArray, levels: NDArray) -> NDArray:
        """levels × n. Beyond what the rows could show, a tail goes on as a Gaussian's."""
        X = np.column_stack([X[:, self.columns], predicted])
        low, middle, high = (own.predict(X)[:, 0] for own in self.anchors)
        beyond = np.maximum(np.abs(ndtri(levels)) / ndtri(self.levels[-1]), 1)
        values = np.interp(levels, self.levels, self.values)
        values = (values + np.sign(levels - 0.5) * np.abs(values) * (beyond - 1))[:, None]
        distances = np.maximum(np.where(values > 0, high - middle, middle - low), self.floor)
        return self.unit * self.size.predict(X)[:, 0] * (middle + values * distances)


def _cross_fitted(
    rows: Dataset, labels: NDArray, parameters: dict[str, Any]
) -> tuple[Forest, NDArray]:
    """The mean of the folds' forests, and each row's value from the one that did not see it."""
    folds = [Fold(np.flatnonzero(labels == k)) for k in np.unique(labels)]
    boosting = Boosting(rows, _BOTH | parameters, tolerance=_CHANCE / len(rows))
    forests, (rounds,) = boosting.validated(folds, _MOST_ROUNDS)
    if rounds == STEP:  # The inputs do not help, and the trees would add only noise.
        y, weights = rows.Y[:, 0], rows.all_weights
        level = parameters.get("alpha")
        if level is None:
            value = np.average(y, weights=weights)
        else:
            value = np.quantile(y, level, weights=weights, method="inverted_cdf")
        return Forest.constant(float(value)), np.full(rows.Y.shape, value)
    values = np.empty(rows.Y.shape)
    for forest, fold in zip(forests, folds, strict=True):
        values[fold.test] = forest.predict(rows.X[fold.test])
    return Forest.joined(forests).scaled(1 / len(forests)), values
