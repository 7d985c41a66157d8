"""The fitted models that a table model blends, reduced to what prediction needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.arrays import Host
from shrinkage._core.distances import pairwise
from shrinkage._core.kernels import RADIAL, Anchors
from shrinkage._core.legendre import LegendreBasis


@dataclass(frozen=True)
class Shuffle:
    """Rows in which one group of features is taken from the `first` donors, then the `second`.

    Comparing with the rows themselves would credit each column with the noise memorised there.
    """

    points: Host
    first: Host
    second: Host

    def swapped(self, features: Host, donors: Host) -> Host:
        points = self.points.copy()
        points[:, features] = donors[:, features]
        return points


@dataclass(frozen=True)
class LinearMember:
    coef: Host
    intercept: Host

    def predict(self, X: Host) -> Host:
        return X @ self.coef + self.intercept

    def changes(self, shuffle: Shuffle, groups: Sequence[Host]) -> Host:
        """How the predictions move when each group is swapped, groups × m × t."""
        steps = shuffle.second - shuffle.first
        return np.array([steps[:, group] @ self.coef[group] for group in groups])


@dataclass(frozen=True)
class PolynomialMember:
    basis: LegendreBasis
    linear: LinearMember

    def predict(self, X: Host) -> Host:
        return self.linear.predict(self.basis.features(X))

    def changes(self, shuffle: Shuffle, groups: Sequence[Host]) -> Host:
        first, second = (
            np.array([self.predict(shuffle.swapped(group, donors)) for group in groups])
            for donors in (shuffle.first, shuffle.second)
        )
        return second - first


@dataclass(frozen=True)
class KernelMember:
    anchors: Anchors
    dual: Host
    intercept: Host

    def predict(self, X: Host) -> Host:
        return self.anchors.expand(X, self.dual) + self.intercept

    def changes(self, shuffle: Shuffle, groups: Sequence[Host]) -> Host:
        """Distances are sums over features, so a swap changes only its own terms."""
        kernel, anchors = self.anchors.kernel, self.anchors.points
        radial = RADIAL[kernel.function]
        points, first, second = map(kernel.prepare, (shuffle.points, shuffle.first, shuffle.second))
        distances = pairwise(points, anchors, radial.power)

        def change(group: Host) -> Host:
            own = anchors[:, group]
            rest = np.abs(distances - pairwise(points[:, group], own, radial.power))
            before, after = (
                radial.value(rest + pairwise(donors[:, group], own, radial.power)) @ self.dual
                for donors in (first, second)
            )
            return after - before

        return np.array([change(group) for group in groups])


Predictor = LinearMember | PolynomialMember | KernelMember
