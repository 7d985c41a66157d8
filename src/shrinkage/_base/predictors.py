"""Fitted functions, with only what prediction needs: predictors, feature maps and ensembles."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.calibration import Calibration, indicators
from shrinkage._data.dataset import less_offsets
from shrinkage._utils.arrays import (
    EPS,
    Array,
    as_float64,
    namespace,
    precision_of,
    row_blocks,
    take,
)

# Rule of thumb: the ensemble's prior counts as this many rows on which the errors are independent.
_PRIOR_ROWS = 10
# Rule of thumb: a base learner with less weight is not worth its time in every prediction.
_MIN_WEIGHT = 0.01
# Rule of thumb: a member may disagree this many times as much as it did on any held-out row.
_DISAGREEMENT = 1.5
# Rule of thumb: this many ranges beyond the training values allows a trend, but not a typing slip.
_CLIPPING_MARGIN = 2


class Predictor(Protocol):
    def predict(self, X: NDArray) -> NDArray: ...


class FeatureMap(Protocol):
    def apply(self, X: NDArray) -> NDArray: ...


@dataclass(frozen=True)
class LinearFunction:
    """coef is d × t, on any device."""

    coef: Array
    intercept: Array

    def predict(self, X: Array) -> Array:
        """In float64 whatever X is, without a float64 copy of all of X."""
        if precision_of(X) == EPS:
            return X @ self.coef + self.intercept
        blocks = row_blocks(X.shape[0], X.shape[1], fewest=2048)
        products = [as_float64(take(X, block)) @ self.coef for block in blocks]
        return namespace(self.coef).concat(products) + self.intercept


@dataclass(frozen=True)
class FeaturePipeline:
    """A feature map, followed by a predictor."""

    mapping: FeatureMap
    inner: Predictor

    def predict(self, X: NDArray) -> NDArray:
        return self.inner.predict(self.mapping.apply(X))


@dataclass(frozen=True)
class ClassScores:
    """Turns a predictor's ±1 decisions into a 0-or-1 score for each class."""

    inner: Predictor

    def predict(self, X: NDArray) -> NDArray:
        return indicators(self.inner.predict(X))


@dataclass(frozen=True)
class Calibrated:
    """Turns a predictor's score for each class into probabilities."""

    calibration: Calibration
    inner: Predictor

    def predict(self, X: NDArray) -> NDArray:
        return self.calibration.probabilities(self.inner.predict(X))


@dataclass(frozen=True)
class ColumnSubset:
    """Keeps some of the columns."""

    columns: NDArray

    def apply(self, X: NDArray) -> NDArray:
        return X[:, self.columns]


@dataclass(frozen=True)
class ClippingRange:
    """Clips the features, so that one mistyped value cannot dominate a linear prediction."""

    low: NDArray
    high: NDArray

    @classmethod
    def around(cls, X: NDArray) -> "ClippingRange":
        low, high = X.min(axis=0), X.max(axis=0)
        margin = _CLIPPING_MARGIN * (high - low)
        return cls(low - margin, high + margin)

    def apply(self, X: NDArray) -> NDArray:
        return np.clip(X, self.low, self.high)


@dataclass(frozen=True)
class Standardiser:
    """(X − center) / scale, along the last axis of X. An infinite scale drops a column."""

    center: NDArray
    scale: NDArray

    @classmethod
    def identity(cls, width: int) -> Self:
        return cls(np.zeros(width), np.ones(width))

    def apply(self, X: Any, dtype: type = np.float64) -> Any:
        """Rounded to `dtype` only once the offset is gone. A sparse X stays sparse."""
        if sparse.issparse(X):
            features = less_offsets(sparse.csr_array(as_float64(X)), self.center)
            return features @ sparse.diags_array(1 / self.scale, format="csr")
        result: NDArray = np.empty(X.shape, dtype)
        for block in row_blocks(len(X), X[:1].size, fewest=1):
            result[block] = (X[block] - self.center) / self.scale
        return result

    def limits(self, limits: tuple[Any, Any]) -> tuple[NDArray, NDArray]:
        return (limits[0] - self.center) / self.scale, (limits[1] - self.center) / self.scale

    def of_inputs(self, coef: NDArray, intercept: NDArray) -> LinearFunction:
        """A linear function of the standardised columns, as one of X itself."""
        coef = coef / self.scale[:, None]
        return LinearFunction(coef, intercept - self.center @ coef)


@dataclass(frozen=True)
class Blend:
    """The weighted mean of the predictions of some base learners."""

    members: tuple[Predictor, ...]
    weights: tuple[float, ...]

    @classmethod
    def mean(cls, members: list[Predictor]) -> "Blend":
        return cls(tuple(members), (1 / len(members),) * len(members))

    def predict(self, X: NDArray) -> NDArray:
        return self.combine(np.array([member.predict(X) for member in self.members]))

    def combine(self, predictions: NDArray) -> NDArray:
        """From each member's, along the first axis."""
        return np.einsum("j,j...->...", self.weights, predictions)


@dataclass(frozen=True)
class CautiousBlend(Blend):
    """Each member is kept within its `limits` (members × t) of the members' weighted median.

    On a row unlike the held-out ones, one member may swing far from the others. Its weight was not
    chosen with that in view.
    """

    limits: NDArray

    @classmethod
    def around(cls, blend: Blend, held_out: NDArray) -> "CautiousBlend":
        """With limits that the members' predictions or residuals `held_out` stay well within."""
        distances = np.abs(held_out - _weighted_median(held_out, blend.weights))
        return cls(blend.members, blend.weights, _DISAGREEMENT * distances.max(axis=1))

    def combine(self, predictions: NDArray) -> NDArray:
        median = _weighted_median(predictions, self.weights)
        limits = np.expand_dims(self.limits, tuple(range(1, predictions.ndim - 1)))
        return super().combine(predictions.clip(median - limits, median + limits))


def _weighted_median(values: NDArray, weights: tuple[float, ...]) -> NDArray:
    order = np.argsort(values, axis=0)
    middle = (np.cumsum(np.take(weights, order), axis=0) < sum(weights) / 2).sum(axis=0)
    return np.take_along_axis(values, np.take_along_axis(order, middle[None], 0), 0)[0]


def stacking_weights(residuals: NDArray, row_weights: NDArray) -> NDArray:
    """Stacking: the weights ≥ 0, summing to 1, of least Σ wᵢ‖Σⱼ weightⱼ residualⱼᵢ‖².

    A penalty on the squared weights spreads them when rows are too few to tell the models apart.
    Non-negative least squares that only asks for a sum near 1 finds a multiple of them.
    """
    weighted = np.sqrt(row_weights)[:, None] * residuals
    design = weighted.reshape(len(residuals), -1).T
    norms = np.linalg.norm(design, axis=0)
    if norms.min() == 0:
        return np.eye(len(residuals))[norms.argmin()]
    root = np.linalg.qr(design / norms.min(), mode="r")
    # Where a few rows make most of the error, only they count. Normal errors give all the rows.
    shares = np.sum((weighted[norms.argmin()] / norms.min()) ** 2, axis=1)
    count = min(3 / (shares @ shares), len(row_weights))
    penalty = np.diag(norms / norms.min()) * (_PRIOR_ROWS / count) ** 0.5
    system = np.vstack([root, penalty, np.ones(len(residuals))])
    weights = scipy.optimize.nnls(system, np.r_[np.zeros(len(system) - 1), 1.0])[0]
    # A member that is far worse than the best can still matter at a small weight.
    weights[weights * norms < _MIN_WEIGHT * (weights @ norms)] = 0
    return weights / weights.sum()
