"""The element-wise passes of robust PCA, fused for NumPy arrays. Importing this imports Numba.

Scalars arrive in the arrays' dtype, so that float32 stays float32.
"""

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.compiled import compiled


@compiled
def advance(X: Host, observed: Host | None, A: Host, Y: Host, W: Host, step: Host) -> Host:
    """`Block.advance`, in place."""
    sparsity, threshold, relaxation, gain, cut = step[0], step[1], step[2], step[3], step[4]
    zero = cut - cut
    sums = np.zeros(8)
    for i in range(X.shape[0]):
        spikes = waste = noise = match = size = free = primal_move = dual_move = zero
        for j in range(X.shape[1]):
            seen = True if observed is None else observed[i, j]
            x, a, y, w = X[i, j], A[i, j], Y[i, j], W[i, j]
            residual = x - (a - w) if seen else zero
            small = min(max(residual, -cut), cut)
            spike = residual - small
            change = relaxation * (w - threshold * y)
            anchor = a - (threshold + threshold) * y - change
            pull = gain * (x - anchor) if seen else zero
            new = min(max(pull, -sparsity), sparsity)
            shift = threshold * (new - y)
            A[i, j] = anchor
            spikes += np.abs(spike)
            waste += (sparsity - (new if spike > zero else -new)) * np.abs(spike)
            noise += small * small
            match += new * small
            size += new * new
            free += new * new if new == pull else zero
            primal_move += (shift - change) * (shift - change)
            dual_move += shift * shift
        for k, term in enumerate((spikes, waste, noise, match, size, free, primal_move, dual_move)):
            sums[k] += term
    return sums


@compiled
def settle(X: Host, observed: Host | None, A: Host, Y: Host, step: Host) -> None:
    """`Block.settle`, in place."""
    sparsity, gain, reach = step[0], step[1], step[2]
    zero = gain - gain
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            seen = True if observed is None else observed[i, j]
            new = min(max(gain * (X[i, j] - A[i, j]), -sparsity), sparsity) if seen else zero
            Y[i, j] = new
            A[i, j] += reach * new


@compiled
def deflated(A: Host, axis: Host) -> Host:
    """[A − a axisᵀ, a], for a = A axis."""
    rows, width = A.shape
    out = np.empty((rows, width + 1), A.dtype)
    for i in range(rows):
        along = axis[0] - axis[0]
        for j in range(width):
            along += A[i, j] * axis[j]
        for j in range(width):
            out[i, j] = A[i, j] - along * axis[j]
        out[i, width] = along
    return out
