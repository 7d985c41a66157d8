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
    """Training rows at `positions`, and `donors` from which one group of features is swapped in."""

    positions: Host
    points: Host
    donors: Host

    def swapped(self, features: Host) -> Host:
        points = self.points.copy()
        points[:, features] = self.donors[:, features]
        return points


@dataclass(frozen=True)
class LinearMember:
    coef: Host
    intercept: Host

    def predict(self, X: Host) -> Host:
        return X @ self.coef + self.intercept

    def changes(self, shuffle: Shuffle, groups: Sequence[Host]) -> Host:
        """How the predictions move when each group is swapped, groups × m × t."""
        steps = shuffle.donors - shuffle.points
        return np.array([steps[:, group] @ self.coef[group] for group in groups])


@dataclass(frozen=True)
class PolynomialMember:
    basis: LegendreBasis
    linear: LinearMember

    def predict(self, X: Host) -> Host:
        return self.linear.predict(self.basis.features(X))

    def changes(self, shuffle: Shuffle, groups: Sequence[Host]) -> Host:
        swapped = np.array([self.predict(shuffle.swapped(group)) for group in groups])
        return swapped - self.predict(shuffle.points)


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
        points, donors = kernel.prepare(shuffle.points), kernel.prepare(shuffle.donors)
        distances = pairwise(points, anchors, radial.power)

        def predict(distances: Host) -> Host:
            values = radial.value(distances)
            # A row's own anchor has memorised its noise, which any swap would seem to explain.
            values[np.arange(len(points)), shuffle.positions] = 0
            return values @ self.dual

        def swapped(group: Host) -> Host:
            moved = pairwise(donors[:, group], anchors[:, group], radial.power)
            moved -= pairwise(points[:, group], anchors[:, group], radial.power)
            moved += distances
            return predict(np.abs(moved, out=moved))

        return np.array([swapped(group) for group in groups]) - predict(distances)


Predictor = LinearMember | PolynomialMember | KernelMember
