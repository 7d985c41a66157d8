"""Minimise ½‖AW − B‖² + α Σ‖W_g‖, with A = ΣVᵀ, B = UᵀY and W_g the rows of a group.

These are the ridge fits from which `lengths` takes its Newton steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Host,
    full,
    identity,
    inner,
    like,
    namespace,
    row_squares,
    take,
    to_host,
)
from shrinkage._core.base.linalg import gram
from shrinkage._core.base.resources import require_memory
from shrinkage._core.linear.factorisation import Factorisation
from shrinkage._core.penalised.lengths import Standing, bounded_step, minimise
from shrinkage._core.penalised.reduced import Solution, gap_of


@dataclass(frozen=True)
class _Point:
    """The ridge fit at some `lengths`: the rows of W at `columns`, R = B − AW and AᵀR/α.

    `unexplained(C)` is what the same fit would leave of other targets C.
    """

    lengths: Host
    columns: Host
    weights: Array
    residual: Array
    pulls: Array
    unexplained: Callable[[Array], Array]


class GroupProblem:
    step = staticmethod(bounded_step)

    def __init__(self, whole: Factorisation, groups: Host) -> None:
        """`groups` numbers each column's group, from 0."""
        spectrum, self.whole, self.groups = whole.spectrum, whole, groups
        job = f"Selecting among {len(groups):,} columns"
        require_memory(2 * spectrum.rank * len(groups), job, "Use fewer rows or fewer columns.")
        self.transposed, self.targets = whole.directions.root(spectrum.values), spectrum.projected

    def _by_group(self, values: Array, columns: Host | slice = slice(None)) -> Host:
        return np.bincount(self.groups[columns], to_host(values), self.groups.max() + 1)

    def _norms(self, rows: Array, columns: Host | slice = slice(None)) -> Host:
        return np.sqrt(self._by_group(row_squares(rows), columns))

    def dual_norm(self, products: Array) -> float:
        return float(self._norms(products).max())

    def strongest(self) -> float:
        return self.dual_norm(self.transposed @ self.targets)

    def solve(self, alpha: float, start: Host | None, tol: float, max_iter: int) -> Solution:
        if alpha == 0:
            weights = self.whole.least_squares()
            norms = self._norms(weights)
            return Solution(weights, 0 * self.targets, norms.sum(), int(np.count_nonzero(norms)))
        lengths = np.zeros(self.groups.max() + 1) if start is None else start
        point, standing, step = minimise(self, alpha, lengths, tol, max_iter)
        norms, dual, settled = standing.norms, standing.dual, standing.gap <= tol
        places = np.full(len(self.groups), len(point.columns))
        places[point.columns] = np.arange(len(point.columns))
        padded = namespace(dual).concat([point.weights, full((1, dual.shape[1]), 0, dual)])
        size = int(np.count_nonzero(norms))
        return Solution(take(padded, places), dual, norms.sum(), size, norms, step, settled)

    def assess(self, alpha: float, point: _Point) -> Standing:
        norms, pulls = self._norms(point.weights, point.columns), self._norms(point.pulls)
        objective = inner(point.residual, point.residual) / 2 + alpha * norms.sum()
        dual = point.residual / max(float(pulls.max()), 1.0)
        gap = gap_of(self.whole.spectrum, objective, dual, self.targets)
        return Standing(norms, pulls, dual, gap)

    def fit(self, alpha: float, lengths: Host) -> _Point:
        """Ridge on the columns scaled by √(ℓ/α), through the smaller Gram matrix."""
        xp, columns = namespace(self.targets), np.flatnonzero(lengths[self.groups])
        roots = like(np.sqrt(lengths[self.groups[columns]] / alpha)[:, None], self.targets)
        scaled = take(self.transposed, columns) * roots
        wide = scaled.shape[0] > scaled.shape[1]
        system = gram(scaled if wide else scaled.T)
        system = system + identity(system.shape[0], system)
        units = xp.linalg.diagonal(system)[:, None] ** -0.5
        system = system * units * units.T

        def solve(right: Array) -> Array:
            return units * xp.linalg.solve(system, units * right)

        def fit(targets: Array) -> tuple[Array, Array]:
            """With a step of refinement, which wins back what cancels in the residual."""
            if wide:
                residual = solve(targets)
                residual += solve(targets - residual - scaled.T @ (scaled @ residual))
                return scaled @ residual, residual
            amounts = solve(scaled @ targets)
            residual = targets - scaled.T @ amounts
            change = solve(scaled @ residual - amounts)
            return amounts + change, residual - scaled.T @ change

        amounts, residual = fit(self.targets)
        pulls = self.transposed @ residual / alpha
        return _Point(lengths, columns, roots * amounts, residual, pulls, lambda C: fit(C)[1])

    def falls(self, alpha: float, point: _Point, moved: _Point) -> bool:
        """By the resolvent identity, since a difference of values would cancel."""
        overlap = self._by_group(namespace(moved.pulls).sum(point.pulls * moved.pulls, axis=1))
        return bool((moved.lengths - point.lengths) @ (1 - overlap) < 0)

    def hessian(self, point: _Point, working: Host) -> Host:
        columns = np.flatnonzero(np.isin(self.groups, working))
        columns = columns[np.argsort(self.groups[columns], kind="stable")]
        job = f"Weighing {len(columns):,} columns at once"
        require_memory(4 * len(columns) ** 2, job, "Use a larger alpha, or smaller groups.")
        inputs = take(self.transposed, columns)
        terms = to_host((inputs @ point.unexplained(inputs.T)) * gram(take(point.pulls, columns).T))
        if len(columns) == len(working):
            return terms
        starts = np.searchsorted(self.groups[columns], working)
        return np.add.reduceat(np.add.reduceat(terms, starts), starts, axis=1)
