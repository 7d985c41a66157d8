"""The one family of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Index,
    as_float64,
    full,
    like,
    namespace,
    on_host,
    row_blocks,
    take,
)
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.kernel.distances import pairwise
from shrinkage._errors import InputError

# In float32 a kernel value is raised to this, so that its products are not subnormal and slow.
SINGLE_FLOOR = 1e-9


@dataclass(frozen=True)
class Radial:
    """A kernel `value(D)` of the distance D = Σⱼ |(sⱼ − tⱼ)/bandwidthⱼ|^power.

    `decay(D, K)` is −d value/dD, given K = value(D).
    """

    power: int
    value: Callable[[Array], Array]
    decay: Callable[[Array, Array], Array]


def _exp_in_place(exponent: Array) -> Array:
    """Stopped short of subnormal numbers, which slow BLAS down a hundredfold."""
    if not on_host(exponent):
        return namespace(exponent).exp(namespace(exponent).maximum(exponent, -200.0))
    # Bounded on both sides, clip is three times as fast as maximum.
    return np.exp(exponent.clip(-200.0, 0.0, out=exponent), out=exponent)


def _fade(distance: Array) -> Array:
    return _exp_in_place(-distance)


def _fade_by_root(distance: Array) -> Array:
    exponent = _root(distance)
    exponent *= -1
    return _exp_in_place(exponent)


def _root(distance: Array) -> Array:
    return namespace(distance).sqrt(distance)


def _matern(distance: Array) -> Array:
    radius = _root(distance)
    return (1 + radius) * _fade(radius)


def _exponential_decay(distance: Array, kernel: Array) -> Array:
    # The slope is infinite at 0, where no bandwidth has any effect.
    return kernel / (2 * _root(distance) + 1e-30) * namespace(distance).sign(distance)


RADIAL = {
    "gaussian": Radial(2, _fade, lambda D, K: K),
    "exponential": Radial(2, _fade_by_root, _exponential_decay),
    "matern": Radial(2, _matern, lambda D, K: K / (2 + 2 * _root(D))),
    "potential": Radial(2, lambda D: 1 / _root(1 + D), lambda D, K: K * K * K / 2),
    "laplacian": Radial(1, _fade, lambda D, K: K),
}
NAMES = ("linear", "polynomial", *RADIAL, "precomputed")


@dataclass(frozen=True)
class Kernel:
    """A kernel by name, or a function of two matrices of points.

    Points are first moved by −`origin`, so that an offset cannot cancel in their products, and
    divided by `bandwidth`.
    """

    function: Any
    bandwidth: Any = 1.0
    degree: int = 3
    coef0: float = 1.0
    origin: Array | None = None

    @property
    def radial(self) -> Radial | None:
        return RADIAL.get(self.function) if isinstance(self.function, str) else None

    def prepare(self, X: Array) -> Array:
        """Points as `between` takes them."""
        points = as_float64(X) if self.origin is None else as_float64(X) - self.origin
        return points / (
            like(self.bandwidth, X) if np.ndim(self.bandwidth) else float(self.bandwidth)
        )

    def between(self, S: Array, T: Array) -> Array:
        """A new matrix of the kernel's values between prepared points."""
        if radial := self.radial:
            return radial.value(pairwise(S, T, radial.power))
        if self.function == "linear":
            return S @ T.T
        if self.function == "polynomial":
            return (self.coef0 + S @ T.T) ** self.degree
        values = self.function(S, T)
        if getattr(values, "shape", None) != (S.shape[0], T.shape[0]):
            raise InputError(
                "A callable kernel takes two matrices, m × d and n × d, and must return their "
                "m × n matrix of kernel values."
            )
        return as_float64(values) + like(0.0, S)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """In parallel, unless the kernel is the user's function, which need not be thread-safe."""
        return parallel_map(function, items, together=not callable(self.function))


@dataclass(frozen=True)
class Anchors:
    """The points on which a kernel model is expanded.

    For a precomputed kernel, `points` holds the positions of their columns instead.
    """

    kernel: Kernel
    points: Array

    def __len__(self) -> int:
        return int(self.points.shape[0])

    def __getitem__(self, index: Index) -> "Anchors":
        return Anchors(self.kernel, take(self.points, index))

    def block(self, X: Array, block: slice) -> Array:
        if self.kernel.function == "precomputed":
            whole = np.array_equal(self.points, np.arange(X.shape[1]))
            return as_float64(X[block, :] if whole else take(X[block, :], self.points, axis=1))
        return self.kernel.between(self.kernel.prepare(X[block, :]), self.points)

    def _each_block(self, X: Array, function: Callable[[slice], Any]) -> list[Any]:
        blocks = row_blocks(X.shape[0], len(self), fewest=max(32, min(2 * X.shape[1], 512)))
        return self.kernel.map(function, blocks)

    def matrix(self, X: Array) -> Array:
        """K(X, anchors), built in cache-sized strips."""
        result = full((X.shape[0], len(self)), 0, X)

        def fill(block: slice) -> None:
            result[block, :] = self.block(X, block)

        self._each_block(X, fill)
        return result

    def square(self) -> Array:
        """K(anchors, anchors), of which only half is computed. Not for a precomputed kernel."""
        points, result = self.points, full((len(self), len(self)), 0, self.points)

        def fill(block: slice) -> None:
            values = self.kernel.between(points[block, :], points[: block.stop, :])
            result[block, : block.stop] = values
            result[: block.start, block] = values[:, : block.start].T

        self._each_block(points, fill)
        return result

    def expand(self, X: Array, coef: Array) -> Array:
        """K(X, anchors) coef, without holding K."""
        return namespace(coef).concat(self._each_block(X, lambda b: self.block(X, b) @ coef))


@dataclass(frozen=True)
class Expansion:
    """The function intercept + K(X, anchors) dual."""

    anchors: Anchors
    dual: Array
    intercept: Array

    def predict(self, X: Array) -> Array:
        return self.anchors.expand(X, self.dual) + self.intercept
