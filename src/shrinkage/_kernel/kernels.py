"""The kernels, the functions expanded on them, and the distances that radial ones depend on.

To add a kernel, define it as a `Radial` or a `NonRadial` and give it a name in `KERNELS`. Every
kernel estimator then takes that name, and model files store it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy
from numpy.typing import NDArray

from shrinkage._utils.arrays import (
    EPS,
    Array,
    Index,
    as_float64,
    from_numpy,
    full,
    is_numpy,
    namespace,
    row_blocks,
    row_squares,
    take,
)
from shrinkage._utils.errors import InputError
from shrinkage._utils.resources import parallel_map

# In float32 a kernel value is raised to this, so that products of four stay normal numbers.
FLOAT32_FLOOR = 1e-9
# The same for float64, as an exponent: e⁻²⁰⁰ ≈ 1e-87, so products of three stay normal numbers.
_LEAST_EXPONENT = -200.0
# Beyond this squared length, expanding ‖s − t‖² into products leaves fewer than nine digits.
_EXPANSION_LIMIT = 1e6
# Measured: for so few, SciPy is as quick as the compiled loop, and saves loading Numba.
_FEW_POINTS = 4


@dataclass(frozen=True)
class Radial:
    """A kernel `value(D)` of the distance D = Σⱼ |(sⱼ − tⱼ)/bandwidthⱼ|^power, for power 1 or 2.

    It is 1 at D = 0 and never negative. `decay(D, K)` is −d value/dD, given K = value(D), and is
    used to learn bandwidths and metrics. Neither function may change its arguments.
    """

    power: int
    value: Callable[[Array], Array]
    decay: Callable[[Array, Array], Array]
    has_bandwidth: ClassVar[bool] = True
    may_lose_digits: ClassVar[bool] = False

    def matrix(self, S: Array, T: Array, kernel: "Kernel") -> Array:
        return self.value(pairwise(S, T, self.power))


@dataclass(frozen=True)
class NonRadial:
    """Any other kernel. `matrix(S, T, kernel)` is a new m × n array, for S (m × d) and T (n × d).

    It may read `kernel.degree` and `kernel.coef0`. If it `has_bandwidth`, the points come divided
    by one, which is chosen as for a radial kernel. If instead it `may_lose_digits` on large values,
    the columns are standardised where that would happen.
    """

    matrix: Callable[[Array, Array, "Kernel"], Array]
    has_bandwidth: bool = False
    may_lose_digits: bool = False


def _exp_in_place(exponent: Array) -> Array:
    """Stops short of subnormal numbers, which slow BLAS down a hundredfold."""
    if not is_numpy(exponent):
        return namespace(exponent).exp(namespace(exponent).maximum(exponent, _LEAST_EXPONENT))
    # Bounded on both sides, clip is three times as fast as maximum.
    return np.exp(exponent.clip(_LEAST_EXPONENT, 0.0, out=exponent), out=exponent)


def _sqrt(distance: Array) -> Array:
    return namespace(distance).sqrt(distance)


def _exponential(distance: Array) -> Array:
    exponent = _sqrt(distance)
    exponent *= -1
    return _exp_in_place(exponent)


def _exponential_decay(distance: Array, kernel: Array) -> Array:
    # The slope is infinite at 0, where no bandwidth has any effect.
    return kernel / (2 * _sqrt(distance) + 1e-30) * namespace(distance).sign(distance)


def _matern(distance: Array) -> Array:
    radius = _sqrt(distance)
    return (1 + radius) * _exp_in_place(-radius)


def _polynomial(S: Array, T: Array, kernel: "Kernel") -> Array:
    return (kernel.coef0 + S @ T.T) ** kernel.degree


def _precomputed(values: Array, columns: NDArray, kernel: "Kernel") -> Array:
    """The rows are kernel values already, and a training point is the position of its column."""
    whole = np.array_equal(columns, np.arange(values.shape[1]))
    return as_float64(values if whole else take(values, columns, axis=1))


def _user_function(S: Array, T: Array, kernel: "Kernel") -> Array:
    values = kernel.function(S, T)
    if getattr(values, "shape", None) != (S.shape[0], T.shape[0]):
        raise InputError(
            "A callable kernel takes two matrices, m × d and n × d, and must return their "
            "m × n matrix of kernel values."
        )
    return as_float64(values) + from_numpy(0.0, S)


# The registry, by the name that `kernel=` takes and that model files store.
KERNELS: dict[str, Radial | NonRadial] = {
    "linear": NonRadial(lambda S, T, kernel: S @ T.T),
    "polynomial": NonRadial(_polynomial, may_lose_digits=True),
    "gaussian": Radial(2, lambda D: _exp_in_place(-D), lambda D, K: K),
    "exponential": Radial(2, _exponential, _exponential_decay),
    "matern": Radial(2, _matern, lambda D, K: K / (2 + 2 * _sqrt(D))),
    "potential": Radial(2, lambda D: 1 / _sqrt(1 + D), lambda D, K: K * K * K / 2),
    "laplacian": Radial(1, lambda D: _exp_in_place(-D), lambda D, K: K),
    "precomputed": NonRadial(_precomputed),
}
ALIASES = {"rbf": "gaussian"}
RADIAL = {name: kernel for name, kernel in KERNELS.items() if isinstance(kernel, Radial)}


@dataclass(frozen=True)
class Kernel:
    """A kernel with its parameters. `function` is a name in `KERNELS`, or the user's callable.

    Points are first moved by −`origin`, so that an offset cannot cancel in their products, and
    divided by `bandwidth`.
    """

    function: Any
    bandwidth: Any = 1.0
    degree: int = 3
    coef0: float = 1.0
    origin: Array | None = None

    def __post_init__(self) -> None:
        if isinstance(self.function, str) and self.function not in KERNELS:
            raise InputError(
                f"The model uses the kernel {self.function!r}, which this version of shrinkage "
                "does not have. Load it with the version that saved it."
            )

    @property
    def definition(self) -> Radial | NonRadial:
        return NonRadial(_user_function) if callable(self.function) else KERNELS[self.function]

    @property
    def radial(self) -> Radial | None:
        return own if isinstance(own := self.definition, Radial) else None

    @property
    def is_linear(self) -> bool:
        return self.definition is KERNELS["linear"]

    @property
    def is_precomputed(self) -> bool:
        return self.definition is KERNELS["precomputed"]

    @property
    def is_thread_safe(self) -> bool:
        """The user's function need not be."""
        return not callable(self.function)

    @property
    def reported_bandwidth(self) -> Any:
        """For `bandwidth_`: None if the kernel has none and its columns were not standardised."""
        return self.bandwidth if self.definition.has_bandwidth or np.ndim(self.bandwidth) else None

    def prepare(self, X: Array) -> Array:
        """Points as `between` takes them."""
        if self.is_precomputed:
            return X
        points = as_float64(X) if self.origin is None else as_float64(X) - self.origin
        divisor = (
            from_numpy(self.bandwidth, X) if np.ndim(self.bandwidth) else float(self.bandwidth)
        )
        return points / divisor

    def between(self, S: Array, T: Array) -> Array:
        """The kernel's values between prepared points: a new matrix, unless it is precomputed."""
        return self.definition.matrix(S, T, self)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """For work that evaluates the kernel: in parallel, if that is safe."""
        return parallel_map(function, items, together=self.is_thread_safe)


@dataclass(frozen=True)
class Anchors:
    """The centres of a kernel expansion, as prepared points.

    For a precomputed kernel, `points` holds the positions of their columns instead.
    """

    kernel: Kernel
    points: Array

    def __len__(self) -> int:
        return int(self.points.shape[0])

    def __getitem__(self, index: Index) -> "Anchors":
        return Anchors(self.kernel, take(self.points, index))

    def block(self, X: Array, block: slice) -> Array:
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


def pairwise(S: Array, T: Array, power: int) -> Array:
    """Σⱼ |Sᵢⱼ − Tₖⱼ|^power, for points that have been centred together."""
    if power == 2:
        s_squares, t_squares = row_squares(S), row_squares(T)
        xp = namespace(S)
        if min(float(xp.max(s_squares)), float(xp.max(t_squares))) < _EXPANSION_LIMIT:
            return _expanded(S, T, s_squares, t_squares)
        if is_numpy(S):
            return scipy.spatial.distance.cdist(S, T, "sqeuclidean")
    if is_numpy(S) and len(S) <= _FEW_POINTS:
        return scipy.spatial.distance.cdist(S, T, "cityblock").astype(S.dtype, copy=False)
    if is_numpy(S):
        from shrinkage._kernel.loops import city_block

        distances = np.empty((len(S), len(T)), S.dtype)
        city_block(np.ascontiguousarray(S), np.ascontiguousarray(T.T), distances)
        return distances
    distances = full((S.shape[0], T.shape[0]), 0, S)
    for j in range(S.shape[1]):
        distances += abs(S[:, j, None] - T[:, j]) ** power
    return distances


def _expanded(S: Array, T: Array, s_squares: Array, t_squares: Array) -> Array:
    xp = namespace(S)
    # Taking the rounding error off makes equal points exactly 0 apart, as a square root needs.
    keep = 1 - 4 * math.sqrt(S.shape[1]) * EPS
    s_squares, t_squares = keep * s_squares[:, None], keep * t_squares[:, None]
    if is_numpy(S) and S.shape[1] > min(len(S), len(T)) / 2:  # Copying the points would cost more.
        distances = S @ T.T
        distances *= -2
        distances += s_squares
        distances += t_squares.T
        return distances.clip(0, np.inf, out=distances)
    left = xp.concat([-2 * S, s_squares, xp.ones_like(s_squares)], axis=1)
    right = xp.concat([T, xp.ones_like(t_squares), t_squares], axis=1)
    distances = left @ right.T
    if is_numpy(distances):
        return distances.clip(0, np.inf, out=distances)
    return xp.clip(distances, min=0.0)


def weighted_column_sums(points: Array, weights: Array, power: int) -> Array:
    """Σᵢₖ weightsᵢₖ |pointsᵢⱼ − pointsₖⱼ|^power for each column j, for symmetric weights."""
    xp = namespace(points)
    if power == 2:
        spread = xp.sum(weights, axis=1)[:, None] * points - weights @ points
        return 2 * xp.sum(points * spread, axis=0)
    if is_numpy(points):
        from shrinkage._kernel.loops import weighted_city_block

        sums = np.zeros(points.shape[1])
        weighted_city_block(np.ascontiguousarray(points.T), np.ascontiguousarray(weights), sums)
        return sums
    columns = xp.unstack(points, axis=1)
    return xp.stack([xp.sum(weights * abs(column[:, None] - column)) for column in columns])


def distance_gradient(points: NDArray, weights: NDArray, power: int) -> NDArray:
    """Σₖ weightsᵢₖ ∂ distance(i, k)/∂ pointᵢ, for NumPy arrays.

    With power 1 it is skipped at a coordinate of 0, where every warp of a metric is fixed.
    """
    if power == 2:
        weights = weights.astype(np.float64, copy=False)
        return 2 * (weights.sum(axis=1)[:, None] * points - weights @ points)
    from shrinkage._kernel.loops import city_block_gradient

    gradient = np.empty(points.shape)
    city_block_gradient(np.ascontiguousarray(points.T), weights, gradient)
    return gradient
