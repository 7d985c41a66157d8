"""A table regressor's loss and exposure, and what a loss other than squared error asks of a fit.

A target with an exposure e is learned as the rate y/e, with the weight e^(2 − p) for a variance
∝ meanᵖ. That has the same deviance as an offset of log e, and every base learner takes weights.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.exposure import checked_exposure
from shrinkage._base.losses import GLM_LOSSES, RegressionLoss
from shrinkage._base.validation import one_of, row_weights
from shrinkage._parsing.columns import parse_column
from shrinkage._parsing.names import ColumnNames
from shrinkage._utils.errors import InputError

# Rule of thumb: whole numbers with this share of zeros are counts, whose variance follows the mean.
_ZEROS = 0.2
# Rule of thumb: a member that predicts less than this share of the mean is taken to predict that.
_LEAST_MEAN = 0.01
# Standardising a 0 and undoing that leaves far less than this share of the mean.
_ROUNDING = 1e-12


def exposure_of(frame: pd.DataFrame, given: Any, needed: NDArray | None = None) -> NDArray:
    """From a column's name, one number or a value for each row. Rows not `needed` may lack one."""
    if not isinstance(given, str):
        if needed is not None and np.shape(given) == needed.shape:
            given = pd.Series(np.asarray(given)).where(needed, 1.0)
        return checked_exposure(given, len(frame))
    cells = frame[ColumnNames(frame.columns).find(given, "the exposure")]
    column = parse_column(given, cells)
    is_number = column.format.kind == "number"
    values = column.values.to_numpy(np.float64) if is_number else np.full(len(frame), np.nan)
    values = values if needed is None else np.where(needed, values, 1.0)
    if not (valid := np.isfinite(values) & (values > 0)).all():
        raise InputError(
            f"Column {given!r} gives the exposure, and has no number above 0 in row "
            f"{frame.index[valid.argmin()]}. Correct it or drop the row."
        )
    return values


def choose_loss(
    name: Any, targets: pd.DataFrame, weights: Any, has_exposure: bool
) -> RegressionLoss:
    """The loss of that name, once it is sure to suit the targets. These may have missing values."""
    one_of("loss", name, ["auto", *GLM_LOSSES])
    if targets.shape[1] > 1:
        if has_exposure or name not in ("auto", "squared"):
            subject = "An exposure" if has_exposure else f"The {name} loss"
            raise InputError(f"{subject} goes with one target. Fit one model for each.")
        return GLM_LOSSES["squared"]
    y, weights = targets.iloc[:, 0].astype(float), row_weights(weights, len(targets))
    weights = np.ones(len(y)) if weights is None else weights
    counts = y.notna().to_numpy() & (weights > 0)
    y, weights = y[counts], weights[counts]
    loss = GLM_LOSSES[_suited(y.to_numpy(), weights, has_exposure) if name == "auto" else name]
    if has_exposure and not loss.log_link:
        raise InputError(f"An exposure needs the poisson, gamma or tweedie loss, not {name}.")
    loss.check_targets(y.to_numpy(), repr(y.name), y.index)
    if len(y) and not loss.has_minimum(y.to_numpy()):
        raise InputError(f"The {loss.name} loss needs some target above 0, and there is none.")
    return loss


def _suited(y: NDArray, weights: NDArray, has_exposure: bool) -> str:
    whole, zeros = bool((y == np.round(y)).all()), np.count_nonzero(y == 0)
    if has_exposure and not zeros and not whole:
        return "gamma"
    # Amounts may be rounded too, but most of those that are not 0 differ.
    counts = whole and (not zeros or len(np.unique(y)) <= max(20, (len(y) - zeros) / 2))
    if has_exposure:
        return "poisson" if counts else "tweedie"
    is_sparse = (
        weights @ (y == 0) >= _ZEROS * weights.sum() > 0 and y.min() == 0 and len(np.unique(y)) > 2
    )
    return "poisson" if counts and is_sparse else "squared"


def exposure_weights(loss: RegressionLoss, exposure: NDArray) -> NDArray:
    """Tweedie's power is not yet known when rows are weighted, so it counts as its first guess."""
    return exposure ** (2 - GLM_LOSSES[loss.name].initial(exposure, exposure).variance_power)


@dataclass(frozen=True)
class TableResponse:
    """A loss on the standardised target Y, whose mean was `ratio` standard deviations above 0.

    Under a log link the loss is of the target over its mean, 1 + Y/ratio. Otherwise it is of Y.
    """

    name: str
    parameter: float | None
    ratio: float

    @property
    def loss(self) -> RegressionLoss:
        return replace(GLM_LOSSES[self.name], parameter=self.parameter)

    def natural(self, Y: NDArray) -> NDArray:
        if not self.loss.log_link:
            return Y
        relative = 1 + Y / self.ratio
        return np.where(relative > _ROUNDING, relative, _ROUNDING * (self.loss.parameter == 2))

    def standardised(self, eta: NDArray) -> NDArray:
        return self.ratio * (self.loss.mean(eta) - 1) if self.loss.log_link else eta

    def linked(self, predicted: NDArray) -> NDArray:
        """η, from predictions of Y."""
        if not self.loss.log_link:
            return predicted
        return np.log(np.maximum(1 + predicted / self.ratio, _LEAST_MEAN))

    def estimated(self, Y: NDArray, predicted: NDArray, weights: NDArray) -> Self:
        """With the power or the threshold, if the loss has one, that suits held-out predictions."""
        if self.loss.parameter_name is None:
            return self
        y, eta = self.natural(Y)[:, 0], self.linked(predicted)[:, 0]
        return replace(self, parameter=self.loss.estimated(y, eta, weights).parameter)

    def working_weights(self, Y: NDArray, predicted: NDArray) -> NDArray:
        """With these, squared error has the loss's gradient at the predictions."""
        y, eta = self.natural(Y)[:, 0], self.linked(predicted)[:, 0]
        if self.loss.log_link:
            return self.loss.mean(eta) ** -self.loss.variance_power
        errors = y - eta
        return np.divide(
            self.loss.derivatives(y, eta)[0], errors, np.ones(len(y)), where=errors != 0
        )
