"""Robust PCA by principal component pursuit: a matrix as low rank, plus sparse, plus noise.

Minimise ‖L‖_* + λ‖S‖₁ + h(X − L − S) over the observed cells, where h forbids noise, is μ‖·‖, or
is ‖·‖²/2τ. The dual maximises ⟨Y, X⟩ − h*(Y) with σ_max(Y) ≤ 1, |Yᵢⱼ| ≤ λ and Y = 0 in the gaps.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from shrinkage._core.arrays import (
    Array,
    as_float64,
    namespace,
    row_blocks,
    take,
    to_host,
)
from shrinkage._core.certificate import Certificate, certify
from shrinkage._core.pursuit_block import Block, clip, total
from shrinkage._core.pursuit_solver import Penalty, Solver
from shrinkage._core.resources import parallel_map, require_memory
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
        rows * width * (5 + xp.finfo(X.dtype).bits // 16),
        f"Robust PCA of {X.shape[0]:,} × {X.shape[1]:,} cells",
        "Use fewer rows or columns.",
    )
    unit = _tame_limit(X if observed is None else xp.where(observed, X, 0.0))
    if unit == 0:
        L, S, Y = (xp.zeros_like(X) for _ in range(3))
        return Split(L, S, Y, L[0, :0], L[:0, :], certify(0.0, 0.0, 0.0, tol, 0))

    def block(span: slice) -> Block:
        return Block(take(tall, span), None if mask is None else take(mask, span), unit)

    penalty = Penalty(
        sparsity=1 / math.sqrt(rows) if sparsity is None else float(sparsity),
        radius=math.sqrt(width / 2) if noise is None else math.inf,
        softness=float(noise or 0) * math.sqrt(2 * rows) / unit,
    )
    solver = Solver(parallel_map(block, row_blocks(rows, width, 2 * width)), penalty)
    while True:
        solver.run(tol, max_iter)
        split = _assemble(solver, wide, tol)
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


def _assemble(solver: Solver, wide: bool, tol: float) -> Split:
    """The solver's answer in the caller's terms, with its certificate worked out in float64."""
    first, penalty, threshold = solver.blocks[0], solver.penalty, solver.threshold
    xp, unit, dtype = first.xp, first.unit, first.source.dtype
    values, right = solver.spectrum
    rank = int(xp.count_nonzero(values > threshold))
    values, right = values[:rank], right[:, :rank]
    bound, shrink = solver.lower_bound()
    to_left, from_left = right / values, (right * (values - threshold)).T

    ends = list(accumulate(block.A.shape[0] for block in solver.blocks))
    low_rank, sparse, dual, left = (
        xp.empty((ends[-1], width), dtype=dtype, device=first.A.device)
        for width in [first.A.shape[1]] * 3 + [rank]
    )

    def fill(position: int) -> tuple[float, float]:
        block = solver.blocks[position]
        rows = slice(ends[position] - block.A.shape[0], ends[position])
        codes = as_float64(block.A) @ to_left
        fitted = codes @ from_left
        residual = block.seen(block.exact_rows() - fitted)
        small = clip(residual, solver.cut)
        spiky = residual - small
        parts = unit * fitted, unit * spiky, shrink * as_float64(block.dual), codes
        for whole, part in zip((low_rank, sparse, dual, left), parts, strict=True):
            whole[rows, :] = xp.astype(part, dtype, copy=False)
        return total(xp.abs(spiky)), total(small * small)

    spikes, noise = zip(*parallel_map(fill, range(len(ends))), strict=True)
    objective = (
        total(values - threshold) + penalty.sparsity * sum(spikes) + penalty.noise_cost(sum(noise))
    )
    certificate = certify(objective, bound, 0.0, tol, solver.iterations)
    certificate = replace(
        certificate, objective=unit * objective, lower_bound=unit * certificate.lower_bound
    )
    if wide:
        low_rank, sparse, dual = low_rank.T, sparse.T, dual.T
    components = (left if wide else xp.astype(right, dtype)).T
    values = xp.astype(unit * (values - threshold), dtype)
    return Split(low_rank, sparse, dual, values, components, certificate)
