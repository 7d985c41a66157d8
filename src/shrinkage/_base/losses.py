"""Every loss, defined once: a `Loss` of the margin for classes, a `RegressionLoss` for numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, ndtri, xlogy

from shrinkage._base.tweedie import likeliest_power
from shrinkage._utils.errors import InputError

Elementwise = Callable[[Any], Any]

# float64 ends near e^±708, so a product of two such exponentials cannot overflow or be subnormal.
MAX_EXPONENT = 300.0
# Huber's threshold in standard deviations: 95% as efficient as least squares on normal errors.
_HUBER_STDS = 1.345
# Rule of thumb: of the targets' spread. Without noise the estimate would tend to 0, where Newton's
# method has no curvature to work with.
_LEAST_THRESHOLD = 1e-3
# Rule of thumb: stands for a curvature of 0. It keeps ten digits in the working response.
_FLAT_CURVATURE = 1e-6
# Rule of thumb: a power or a threshold that moves by less than this share hardly changes a fit.
_SETTLED_POWER, _SETTLED_THRESHOLD = 0.01, 0.05


@dataclass(frozen=True)
class Loss:
    """A convex, non-negative loss ℓ(z) of the margin z = y f(x). Its dual variable is a = −ℓ′(z).

    `value`, `gradient` and `curvature` use only operators and NumPy ufuncs, so that the same code
    runs on arrays, on single numbers in Numba's loops, and on a network's tensors.

    Attributes
    ----------
    value, gradient
        ℓ(z) and ℓ′(z).
    curvature
        ℓ″, as a function of a. None if ℓ is piecewise linear.
    conjugate
        The g(a) for which ℓ(z) = max g(a) − az, which gives the duality gap. None if ℓ is least
        at w = 0, so that it can only serve as a learning rule.
    dual_range
        The least and the greatest a.
    is_squared_error
        Whether ℓ is (y − f)², for which ridge has closed forms and y may be any number.
    gives_log_odds
        Whether f estimates the log odds, so that two classes need no calibration.
    validation_value
        Replaces `value` on validation rows.
    """

    name: str
    _: KW_ONLY
    value: Elementwise
    gradient: Elementwise
    curvature: Elementwise | None
    conjugate: Elementwise | None
    dual_range: tuple[float, float]
    is_squared_error: bool = False
    gives_log_odds: bool = False
    validation_value: Elementwise | None = None

    def dual(self, margins: Any) -> Any:
        return -self.gradient(margins)

    @property
    def is_rule_only(self) -> bool:
        return self.conjugate is None

    @property
    def is_hinge_like(self) -> bool:
        """Whether ℓ is max a(1 − z) over `dual_range`, the one non-smooth form that is solved."""
        return self.curvature is None and not self.is_rule_only

    @property
    def is_monotone(self) -> bool:
        """Whether a larger margin never costs more."""
        return self.dual_range[0] >= 0

    @property
    def curvature_at_zero(self) -> float:
        """For a piecewise linear loss, that of its Huber smoothing of width 1."""
        return float(self.curvature(self.dual(np.zeros(1)))[0]) if self.curvature else 1.0


# max(0, 1 − z): the support vector machine.
HINGE = Loss(
    "hinge",
    value=lambda z: np.maximum(1 - z, 0),
    gradient=lambda z: -1.0 * (z < 1),
    curvature=None,
    conjugate=lambda a: a,
    dual_range=(0, 1),
)
# log(1 + e^−z): logistic regression. 1 − 1e-16 rounds to the last float64 below 1.
LOGISTIC = Loss(
    "logistic",
    value=lambda z: np.log1p(np.exp(np.maximum(-np.abs(z), -MAX_EXPONENT))) + np.maximum(-z, 0),
    gradient=lambda z: -1 / (1 + np.exp(np.minimum(np.maximum(z, -MAX_EXPONENT), MAX_EXPONENT))),
    curvature=lambda a: a * (1 - a),
    conjugate=lambda a: entr(a) - (1 - a) * np.log1p(-np.minimum(a, 1 - 1e-16)),
    dual_range=(0, 1),
    gives_log_odds=True,
)
# e^−z: AdaBoost's loss.
EXPONENTIAL = Loss(
    "exponential",
    value=lambda z: np.exp(np.minimum(np.maximum(-z, -MAX_EXPONENT), MAX_EXPONENT)),
    gradient=lambda z: -np.exp(np.minimum(np.maximum(-z, -MAX_EXPONENT), MAX_EXPONENT)),
    curvature=lambda a: a,
    conjugate=lambda a: a + entr(a),
    dual_range=(0, math.inf),
    # A few misclassified rows would dominate its own value. Its f estimates half the log odds.
    validation_value=lambda z: LOGISTIC.value(2 * z),
)
# (1 − z)²: ridge on labels of ±1. It has closed forms, so only NumPy evaluates its curvature.
SQUARE = Loss(
    "square",
    value=lambda z: np.square(1 - z),
    gradient=lambda z: 2 * (z - 1),
    curvature=lambda a: np.full_like(a, 2.0),
    conjugate=lambda a: a - a * a / 4,
    dual_range=(-math.inf, math.inf),
    is_squared_error=True,
)
# max(0, −z). A row on the boundary counts as a mistake, so that learning can start from w = 0.
PERCEPTRON = Loss(
    "perceptron",
    value=lambda z: np.maximum(-z, 0),
    gradient=lambda z: -1.0 * (z <= 0),
    curvature=None,
    conjugate=None,
    dual_range=(0, 1),
)

LOSSES = {loss.name: loss for loss in (SQUARE, HINGE, LOGISTIC, EXPONENTIAL, PERCEPTRON)}


@dataclass(frozen=True)
class RegressionLoss(ABC):
    """A unit deviance d(y, η) ≥ 0, convex and differentiable in the linear predictor η.

    It is on the scale of (y − η)², so alpha means what it does in ridge. It needs no conjugate:
    the solver's dual points are scores, at which the conjugate follows from d itself.

    Attributes
    ----------
    parameter
        The loss's own constant. If that is None and has a `parameter_name`, the fit estimates it.
    parameter_name
        The estimators' argument that fixes it.
    log_link
        Whether the mean is e^η, which allows an exposure, instead of η.
    """

    name: str
    parameter: float | None = None
    parameter_name: ClassVar[str | None] = None
    log_link: ClassVar[bool] = False

    @abstractmethod
    def deviance(self, y: NDArray, eta: NDArray) -> NDArray:
        """d(y, η)."""

    @abstractmethod
    def derivatives(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        """The score −d′/2, which for squared error is the residual, and the curvature d″/2 > 0."""

    def link(self, mean: Any) -> NDArray:
        return np.log(mean) if self.log_link else np.asarray(mean)

    def mean(self, eta: NDArray) -> NDArray:
        """The inverse link."""
        return _bounded_exp(eta) if self.log_link else eta

    @property
    def variance_power(self) -> float:
        """The target's variance is proportional to this power of its mean."""
        return 0.0

    def working(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        """The response and weights whose least-squares fit is a Newton step from η."""
        score, curvature = self.derivatives(y, eta)
        return eta + score / curvature, curvature

    def stable_working(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        """The same with weights that reflect the noise, for tuning by a Gaussian likelihood."""
        return self.working(y, eta)

    def check_targets(self, y: NDArray, name: str = "y", labels: Any = None) -> None:
        """Raises an InputError for the first row outside the loss's domain, by any `labels`."""
        return

    def has_minimum(self, y: NDArray) -> bool:
        """Whether some constant fits these targets best."""
        return True

    def with_parameter(self, value: float) -> Self:
        """Raises an InputError if the value is out of range."""
        return replace(self, parameter=value)

    @property
    def needs_estimate(self) -> bool:
        return self.parameter_name is not None and self.parameter is None

    def initial(self, y: NDArray, weights: NDArray) -> Self:
        """With a first guess at the parameter, if it has none."""
        return self

    def estimated(self, y: NDArray, eta: NDArray, weights: NDArray) -> Self:
        """With the parameter that suits these held-out predictions. Itself, if that is close."""
        return self


def _bounded_exp(exponent: NDArray) -> NDArray:
    return np.exp(np.clip(exponent, -MAX_EXPONENT, MAX_EXPONENT))


@dataclass(frozen=True)
class Squared(RegressionLoss):
    """(y − η)²."""

    def deviance(self, y: NDArray, eta: NDArray) -> NDArray:
        return (y - eta) ** 2

    def derivatives(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        return y - eta, np.ones_like(eta)


@dataclass(frozen=True)
class PowerDeviance(RegressionLoss):
    """For a mean μ = e^η and a variance ∝ μᵖ, from Poisson's p = 1 to gamma's p = 2."""

    log_link = True

    @property
    def variance_power(self) -> float:
        assert self.parameter is not None
        return self.parameter

    def deviance(self, y: NDArray, eta: NDArray) -> NDArray:
        p, eta = self.variance_power, np.clip(eta, -MAX_EXPONENT, MAX_EXPONENT)
        if p == 1:
            half = xlogy(y, y) - y * eta - y + np.exp(eta)
        elif p == 2:
            half = eta - np.log(y) + y * np.exp(-eta) - 1
        else:
            half = (np.exp((2 - p) * eta) - y ** (2 - p) / (p - 1)) / (2 - p)
            half += y * np.exp((1 - p) * eta) / (p - 1)
        return 2 * np.maximum(half, 0)

    def derivatives(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        p, mean = self.variance_power, self.mean(eta)
        expected = mean ** (2 - p)
        observed = y / mean * expected
        return observed - expected, (p - 1) * observed + (2 - p) * expected

    def stable_working(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        """Fisher scoring: the expected curvature, which does not depend on y."""
        mean = self.mean(eta)
        return eta + y / mean - 1, mean ** (2 - self.variance_power)

    def check_targets(self, y: NDArray, name: str = "y", labels: Any = None) -> None:
        positive = self.parameter == 2
        if (bad := np.flatnonzero(y <= 0 if positive else y < 0)).size:
            where = f"at position {bad[0]}" if labels is None else f"in row {labels[bad[0]]}"
            remedy = (
                "For zeros, use loss='tweedie'." if y.min() == 0 else "Correct or drop the row."
            )
            raise InputError(
                f"The {self.name} loss needs targets {'above 0' if positive else 'of 0 or more'}, "
                f"but {name} is {y[bad[0]]:g} {where}. {remedy}"
            )

    def has_minimum(self, y: NDArray) -> bool:
        return bool(y.any())


@dataclass(frozen=True)
class Tweedie(PowerDeviance):
    """A power between 1 and 2: a Poisson number of gamma amounts, so 0 or a positive amount."""

    parameter_name = "tweedie_power"

    def with_parameter(self, value: float) -> Self:
        if not 1 < value < 2:
            raise InputError(
                f"tweedie_power must lie between 1 and 2, not {value!r}. For 1 use "
                "loss='poisson', and for 2 loss='gamma'."
            )
        return replace(self, parameter=value)

    def initial(self, y: NDArray, weights: NDArray) -> Self:
        return replace(self, parameter=self.parameter or 1.5)  # The middle of the range.

    def estimated(self, y: NDArray, eta: NDArray, weights: NDArray) -> Self:
        power = likeliest_power(y, self.mean(eta), weights)
        settled = self.parameter and abs(power / self.parameter - 1) <= _SETTLED_POWER
        return self if settled else replace(self, parameter=power)


@dataclass(frozen=True)
class Huber(RegressionLoss):
    """r² for a residual r up to the threshold δ, and 2δ|r| − δ² beyond it."""

    parameter_name = "huber_threshold"

    def _clipped(self, residual: NDArray) -> NDArray:
        assert self.parameter is not None
        return np.clip(residual, -self.parameter, self.parameter)

    def deviance(self, y: NDArray, eta: NDArray) -> NDArray:
        score = self._clipped(residual := y - eta)
        return score * (2 * residual - score)

    def derivatives(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        score = self._clipped(residual := y - eta)
        return score, np.where(score == residual, 1.0, _FLAT_CURVATURE)

    def stable_working(self, y: NDArray, eta: NDArray) -> tuple[NDArray, NDArray]:
        """Winsorised targets."""
        return eta + self._clipped(y - eta), np.ones_like(eta)

    def initial(self, y: NDArray, weights: NDArray) -> Self:
        return self if self.parameter else self.estimated(y, _median(y, weights), weights)

    def estimated(self, y: NDArray, eta: NDArray, weights: NDArray) -> Self:
        """From the median absolute residual. Any threshold suits a constant y."""
        spread = np.abs(y - _median(y, weights))
        if not (some := spread > 0).any():
            return self if self.parameter else replace(self, parameter=1.0)
        least = _LEAST_THRESHOLD * _median(spread[some], weights[some])
        threshold = float(max(_HUBER_STDS * _median(np.abs(y - eta), weights) / ndtri(0.75), least))
        settled = self.parameter and abs(threshold / self.parameter - 1) <= _SETTLED_THRESHOLD
        return self if settled else replace(self, parameter=threshold)


def _median(values: NDArray, weights: NDArray) -> NDArray:
    return np.asarray(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


# The registry, by the name that a regressor's `loss=` takes and that model files store.
GLM_LOSSES: dict[str, RegressionLoss] = {
    loss.name: loss
    for loss in (
        Squared("squared"),
        PowerDeviance("poisson", 1.0),
        PowerDeviance("gamma", 2.0),
        Tweedie("tweedie"),
        Huber("huber"),
    )
}
