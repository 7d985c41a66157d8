"""Robust PCA by principal component pursuit: a matrix as low rank, plus sparse, plus noise.

Minimise ‖L‖_* + λ‖S‖₁ + h(X − L − S) over the observed cells, where h forbids noise, is μ‖·‖, or
is ‖·‖²/2τ. The dual maximises ⟨Y, X⟩ − h*(Y) with σ_max(Y) ≤ 1, |Yᵢⱼ| ≤ λ and Y = 0 in the gaps.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import attrgetter

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    as_float64,
    namespace,
    on_cluster,
    on_host,
    precision_of,
    to_host,
)
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.base.linalg import SMALL_EIGENPROBLEM
from shrinkage._core.base.resources import keeping_cores, parallel_map, require_memory
from shrinkage._core.data.cluster import chunked_like, pieces_of
from shrinkage._core.data.pieces import add_each
from shrinkage._core.robust.pursuit_block import Slab, blocks_of, clip, total
from shrinkage._core.robust.pursuit_solver import Penalty, Solver
from shrinkage._errors import InputError


@dataclass(frozen=True)
class Split:
    """For m × n data, in its dtype. `sparse` and `dual` are zero in the gaps.

    `values` are the positive singular values of `low_rank`, descending, and `components` (rank × n)
    its right singular vectors. `dual` is the feasible point that gives the certificate's bound.
    """

    low_rank: Array
    sparse: Array
    dual: Array
    values: Array
    components: Array
    certificate: Certificate


def pursue(
    X: Array,
    observed: Array | None = None,
    *,
    noise: float | None = None,
    sparsity: float | None = None,
    tol: float = 1e-3,
    max_iter: int = 1000,
) -> Split:
    """Split X (m × n), ignoring the cells where `observed` is False.

    `noise` is its deviation σ, giving τ = σ√(2 max(m,n)); 0 for the exact split; or None if it is
    unknown, giving μ = √(min(m,n)/2). `sparsity` is λ, by default 1/√max(m,n). The caller warns if
    the certificate has not converged.
    """
    xp = namespace(X)
    wide = X.shape[0] < X.shape[1]
    tall = X.T if wide else X
    mask = observed.T if wide and observed is not None else observed
    rows, width = tall.shape
    require_memory(
        8 * width**2 if on_cluster(X) else rows * width * (5 + xp.finfo(X.dtype).bits // 16),
        f"Robust PCA of {X.shape[0]:,} × {X.shape[1]:,} cells",
        "Use fewer rows or columns.",
    )
    unit = _tame_limit(X if observed is None else xp.where(observed, X, 0.0))
    if unit == 0:
        L, S, Y = (xp.zeros_like(X) for _ in range(3))
        return Split(L, S, Y, L[0, :0], L[:0, :], certify(0.0, 0.0, 0.0, tol, 0))

    penalty = Penalty(
        sparsity=1 / math.sqrt(rows) if sparsity is None else float(sparsity),
        radius=math.sqrt(width / 2) if noise is None else math.inf,
        softness=float(noise or 0) * math.sqrt(2 * rows) / unit,
    )
    quick_steps = on_host(X) and width <= SMALL_EIGENPROBLEM
    with keeping_cores(len(blocks_of(rows, width)) if quick_steps else 1):
        slabs = pieces_of(tall, mask).map(partial(Slab.of, unit)).keep()
        solver = Solver(slabs, penalty, precision_of(X))
        while True:
            solver.run(tol, max_iter)
            split = _assemble(solver, X, unit, tol)
            if split.certificate.converged or solver.iterations >= max_iter:
                return split
            solver.raise_precision()


def _tame_limit(X: Array) -> float:
    """The largest |Xᵢⱼ|, unless that is wildly larger than the typical one."""
    xp = namespace(X)
    largest = max(float(xp.max(X)), -float(xp.min(X)))
    if not math.isfinite(largest):
        raise InputError("Robust PCA needs finite values. Mark missing cells as gaps.")
    sample = np.abs(to_host(X[:: -(-X.shape[0] // 128), :: -(-X.shape[1] // 128)]))
    if not sample.any():
        return largest
    return min(largest, 30 * float(np.quantile(sample[sample > 0], 0.75)))


@dataclass(frozen=True)
class _Answer:
    """A slab's rows of L, S, the dual point and L's left singular vectors; ‖S‖₁ and ‖Z‖²."""

    parts: list[Array]
    sums: tuple[float, float]

    @classmethod
    def of(
        cls, to_left: Array, from_left: Array, cut: float, shrink: float, slab: Slab
    ) -> "_Answer":
        first = slab.blocks[0]
        xp, unit, dtype = first.xp, first.unit, first.source.dtype
        ends = list(accumulate(block.A.shape[0] for block in slab.blocks))
        wholes = [
            xp.empty((ends[-1], width), dtype=dtype, device=first.A.device)
            for width in [first.A.shape[1]] * 3 + [to_left.shape[1]]
        ]

        def fill(position: int) -> tuple[float, float]:
            block = slab.blocks[position]
            rows = slice(ends[position] - block.A.shape[0], ends[position])
            codes = as_float64(block.A) @ to_left
            fitted = codes @ from_left
            residual = block.seen(block.exact_rows() - fitted)
            small = clip(residual, cut)
            spiky = residual - small
            parts = unit * fitted, unit * spiky, shrink * as_float64(block.dual), codes
            for whole, part in zip(wholes, parts, strict=True):
                whole[rows, :] = xp.astype(part, dtype, copy=False)
            return total(xp.abs(spiky)), total(small * small)

        spikes, noise = zip(*parallel_map(fill, range(len(ends))), strict=True)
        return cls(wholes, (sum(spikes), sum(noise)))

    def part(self, which: int) -> Array:
        return self.parts[which]

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self.parts)


def _assemble(solver: Solver, X: Array, unit: float, tol: float) -> Split:
    """The solver's answer in the caller's terms, with its certificate worked out in float64."""
    xp, penalty, threshold = solver.xp, solver.penalty, solver.threshold
    values, right = solver.spectrum
    rank = int(xp.count_nonzero(values > threshold))
    values, right = values[:rank], right[:, :rank]
    bound, shrink = solver.lower_bound()
    maps = right / values, (right * (values - threshold)).T
    answers = solver.slabs.map(partial(_Answer.of, *maps, solver.cut, shrink)).keep()
    spikes, noise = answers.reduce(attrgetter("sums"), add_each)
    objective = total(values - threshold) + penalty.sparsity * spikes + penalty.noise_cost(noise)
    certificate = certify(objective, bound, 0.0, tol, solver.iterations).times(unit)
    low_rank, sparse, dual, left = (
        answers.stacked(partial(_Answer.part, which=which), (width,), X.dtype)
        for which, width in enumerate([min(X.shape)] * 3 + [rank])
    )
    if wide := X.shape[0] < X.shape[1]:
        low_rank, sparse, dual = (chunked_like(part.T, X) for part in (low_rank, sparse, dual))
    components = (left if wide else xp.astype(right, X.dtype)).T
    values = xp.astype(unit * (values - threshold), X.dtype)
    return Split(low_rank, sparse, dual, values, components, certificate)
