"""½‖ZW − Y‖² + α penalty(W) on the factorised Z = UΣVᵀ, where no step costs the number of rows."""

from dataclasses import dataclass
from typing import Any, Protocol

from shrinkage._core.base.arrays import Array, inner, namespace
from shrinkage._core.base.certificate import relative_gap
from shrinkage._core.linear.spectrum import Spectrum


@dataclass(frozen=True)
class Solution:
    """weights: W (d × t). dual: UᵀV (r × t) for a feasible V. norm: penalty(W).

    `size` is the rank or the number of groups, and `start` lets the next strength begin here.
    `capped` says that a cap on the rank kept W from the convex optimum.
    """

    weights: Array
    dual: Array
    norm: float
    size: int
    start: Any = None
    iterations: int = 0
    settled: bool = True
    capped: bool = False


class Problem(Protocol):
    """One penalty on one factorisation."""

    def dual_norm(self, products: Array) -> float:
        """Of ZᵀV (d × t). The dual point V is feasible if this is at most α."""

    def strongest(self) -> float:
        """The least α at which W = 0."""

    def solve(self, alpha: float, start: Any, tol: float, max_iter: int) -> Solution: ...


def gap_of(spectrum: Spectrum, objective: float, dual: Array, targets: Array) -> float:
    """The relative gap of the whole problem, from the parts of it that lie within U."""
    outside = float(namespace(dual).sum(spectrum.outside)) / 2
    bound = inner(dual, targets - dual / 2)
    return relative_gap(objective + outside, bound + outside, inner(targets, targets) / 2 + outside)
