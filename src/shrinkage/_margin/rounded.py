"""A radial kernel's matrix in 16 bits, which takes a quarter of the memory and of the time to read.

It serves to choose alpha and to find a hinge's support vectors. No certificate that a user sees
rests on its values: `working_sets.py` goes on from it to exact solutions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from shrinkage._kernel.kernels import Anchors, Expansion, Kernel
from shrinkage._margin.spaces import (
    DualSpace,
    Embedding,
    MarginModel,
    Space,
    require_kernel_memory,
    support_rows,
)
from shrinkage._utils.arrays import row_blocks, spans
from shrinkage._utils.linalg import require_finite

# Rule of thumb: tiles of this order keep BLAS near its peak, in a few megabytes.
_TILE = 768
# A radial kernel lies between 0 and 1, which the whole numbers of 16 bits divide evenly.
_STEP = 1 / np.iinfo(np.uint16).max
# Half of float32's epsilon: the relative error of one operation.
_ROUNDOFF = 2.0**-24


@dataclass(frozen=True)
class RoundedSpace(DualSpace):
    """The `kernel` between the rows of X, to within one `unit` plus a `relative_error`."""

    kernel: Kernel
    X: NDArray
    relative_error: float
    _exact: list[Space] = field(default_factory=list)
    unit: ClassVar[float] = _STEP

    @classmethod
    def of(cls, kernel: Kernel, X: NDArray) -> "RoundedSpace":
        tile, relative_error = _tiles(kernel, X)
        matrix, parts = np.empty((len(X), len(X)), np.uint16), spans(len(X), _TILE)

        def fill(pair: tuple[slice, slice]) -> None:
            values = tile(*pair)
            require_finite(values.max())
            values *= 1 / _STEP
            matrix[pair] = rounded = np.rint(values, out=values).astype(np.uint16)
            matrix[pair[::-1]] = rounded.T

        kernel.map(fill, [(a, b) for k, a in enumerate(parts) for b in parts[: k + 1]])
        return cls(matrix, kernel, X, relative_error)

    @cached_property
    def diagonal(self) -> NDArray:
        return np.ones(self.size)

    @property
    def holds_exact(self) -> bool:
        return bool(self._exact)

    def hold_exact(self) -> None:
        """Computes the exact matrix of all the rows, for `restricted` to give from then on."""
        if not self._exact:
            self._exact.append(self.restricted(np.arange(self.size)))

    def restricted(self, rows: NDArray) -> Space:
        """With exact values."""
        if self._exact and len(rows) == self.size:
            return self._exact[0]
        return DualSpace(_anchors(self.kernel, self.X, rows).square())

    def scores(self, coef: NDArray) -> NDArray:
        from shrinkage._margin import loops

        return loops.combine_rows(self.matrix, self.unit * coef)

    def exact_scores(self, coef: NDArray, rows: NDArray) -> NDArray:
        if not (coef.any() and len(rows)):
            return np.zeros(len(rows))
        support = np.flatnonzero(coef)
        return _anchors(self.kernel, self.X, support).expand(self.X[rows], coef[support])

    def typical_error(self, coef: NDArray) -> float:
        """The standard deviation of the rounding in a score."""
        return self.unit * math.sqrt(coef @ coef / 12)

    def error_bound(self, coef: NDArray) -> NDArray:
        """The most by which each row's score can be wrong."""
        sizes = np.abs(coef)
        return self.unit * sizes.sum() + self.relative_error * self.scores(sizes)


def rounded_embedding(kernel: Kernel, X: NDArray) -> Embedding:
    """For a radial kernel, and a hinge that is 0 beyond the margin."""
    require_kernel_memory(len(X))  # The exact matrix may yet be needed.

    def to_model(coef: NDArray, intercept: NDArray) -> MarginModel:
        support = support_rows(coef)
        expansion = Expansion(_anchors(kernel, X, support), coef[support], intercept)
        return MarginModel(expansion, intercept, coef)

    return Embedding(RoundedSpace.of(kernel, X), to_model)


def _anchors(kernel: Kernel, X: NDArray, rows: NDArray, dtype: type = np.float64) -> Anchors:
    """A block at a time, so that the result is the only copy of the rows."""
    points: NDArray = np.empty((len(rows), X.shape[1]), dtype)
    for block in row_blocks(len(rows), X.shape[1], fewest=1):
        points[block] = kernel.prepare(X[rows[block]])
    return Anchors(kernel, points)


def _tiles(kernel: Kernel, X: NDArray) -> tuple[Callable[[slice, slice], NDArray], float]:
    """The kernel's values between two spans of rows, and a bound on their relative error.

    In float32, a squared distance is wrong by at most δ. A radial kernel k is log-convex, so its
    value is wrong by at most the factor k(δ). Rounding errors mostly cancel, leaving under 1/√d of
    that bound, and float32 is used if this is no more than a few units of the rounded matrix.
    """
    assert kernel.radial is not None
    value, width = kernel.radial.value, X.shape[1]
    with np.errstate(all="ignore"):
        points = _anchors(kernel, X, np.arange(len(X)), np.float32).points
        squares = np.einsum("ij,ij->i", points, points, dtype=np.float64)
        # Twice a product of d terms, and 20 roundings of its points, squares and sums.
        delta = (2.1 * width + 20) * _ROUNDOFF * squares.max(keepdims=True)
        error = float(1 / value(delta)[0] - 1)
    allowed = min(4 * _STEP * math.sqrt(width), 0.01)
    if kernel.radial.power != 2 or not (error <= allowed and delta[0] <= allowed):
        return lambda a, b: kernel.between(kernel.prepare(X[a]), kernel.prepare(X[b])), 0.0
    squares = squares.astype(np.float32)

    def tile(a: slice, b: slice) -> NDArray:
        distances = points[a] @ points[b].T
        distances *= -2
        distances += squares[a, None]
        distances += squares[b]
        return value(distances.clip(0, np.inf, out=distances))

    return tile, error
