"""The fitted models that a table model blends, reduced to what prediction needs."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.linear.calibration import indicators
from shrinkage._core.linear.legendre import LegendreBasis


class Predictor(Protocol):
    def predict(self, X: Host) -> Host: ...


class Mapping(Protocol):
    def apply(self, X: Host) -> Host: ...


@dataclass(frozen=True)
class LinearMember:
    coef: Host
    intercept: Host

    def predict(self, X: Host) -> Host:
        return X @ self.coef + self.intercept


@dataclass(frozen=True)
class PolynomialMember:
    basis: LegendreBasis
    linear: LinearMember

    def predict(self, X: Host) -> Host:
        return self.linear.predict(self.basis.features(X))


@dataclass(frozen=True)
class Mapped:
    """A model of the features after a mapping."""

    mapping: Mapping
    inner: Predictor

    def predict(self, X: Host) -> Host:
        return self.inner.predict(self.mapping.apply(X))


@dataclass(frozen=True)
class Indicators:
    """A model of ±1 decisions, as one of class indicators."""

    inner: Predictor

    def predict(self, X: Host) -> Host:
        return indicators(self.inner.predict(X))


@dataclass(frozen=True)
class Selection:
    columns: Host

    def apply(self, X: Host) -> Host:
        return X[:, self.columns]


@dataclass(frozen=True)
class Fence:
    """Holds features within bounds, so that one mistyped cell cannot carry a linear model away."""

    low: Host
    high: Host

    @classmethod
    def around(cls, X: Host) -> "Fence":
        low, high = X.min(axis=0), X.max(axis=0)
        return cls(low - 2 * (high - low), high + 2 * (high - low))

    def apply(self, X: Host) -> Host:
        return np.clip(X, self.low, self.high)


@dataclass(frozen=True)
class Blend:
    members: tuple[Predictor, ...]
    weights: tuple[float, ...]

    @classmethod
    def mean(cls, members: list[Predictor]) -> "Blend":
        return cls(tuple(members), (1 / len(members),) * len(members))

    def predict(self, X: Host) -> Host:
        pairs = zip(self.weights, self.members, strict=True)
        return np.sum([weight * member.predict(X) for weight, member in pairs], axis=0)
