"""Fused loops of imputation and robust PCA. Importing this module imports Numba.

Scalars arrive in the arrays' dtype, so that float32 stays float32.
"""

import numpy as np
from numpy.typing import NDArray

from shrinkage._utils.compiled import compiled

# Rule of thumb: enough rows for an efficient matrix product, and few enough to stay in cache.
_GATHERED_ROWS = 256


@compiled
def row_grams(starts: NDArray, columns: NDArray, factors: NDArray, out: NDArray) -> None:
    """outᵢ += Σⱼ factorsⱼ factorsⱼᵀ over the columns j that row i stores."""
    gathered = np.empty((_GATHERED_ROWS, factors.shape[1]))
    product: NDArray = np.empty(out.shape[1:])
    for i in range(out.shape[0]):
        for first in range(starts[i], starts[i + 1], _GATHERED_ROWS):
            count = min(_GATHERED_ROWS, starts[i + 1] - first)
            for cell in range(count):
                source = factors[columns[first + cell]]
                for k in range(source.shape[0]):
                    gathered[cell, k] = source[k]
            np.dot(gathered[:count].T, gathered[:count], product)
            for j in range(product.shape[0]):
                for k in range(product.shape[1]):
                    out[i, j, k] += product[j, k]


@compiled
def sampled_product(
    starts: NDArray, columns: NDArray, left: NDArray, right: NDArray, out: NDArray
) -> None:
    """left rightᵀ at the stored cells."""
    for i in range(left.shape[0]):
        for cell in range(starts[i], starts[i + 1]):
            j, _total = columns[cell], 0.0
            for k in range(left.shape[1]):
                _total += left[i, k] * right[j, k]
            out[cell] = _total


@compiled
def begin_step(
    X: NDArray, observed: NDArray | None, A: NDArray, Y: NDArray, W: NDArray, step: NDArray
) -> NDArray:
    """The first half of an ADMM step, in place. `pursuit` has the same in array operations."""
    sparsity, threshold, relaxation, gain, noise_bound = step[0], step[1], step[2], step[3], step[4]
    zero = noise_bound - noise_bound
    sums = np.zeros(8)
    for i in range(X.shape[0]):
        sparse_l1 = slackness = noise_squares = dual_dot_noise = zero
        dual_squares = interior = primal_step = dual_step = zero
        for j in range(X.shape[1]):
            seen = True if observed is None else observed[i, j]
            x, a, y, w = X[i, j], A[i, j], Y[i, j], W[i, j]
            residual = x - (a - w) if seen else zero
            noise_part = min(max(residual, -noise_bound), noise_bound)
            sparse = residual - noise_part
            change = relaxation * (w - threshold * y)
            moved = a - (threshold + threshold) * y - change
            unclipped = gain * (x - moved) if seen else zero
            new = min(max(unclipped, -sparsity), sparsity)
            shift = threshold * (new - y)
            A[i, j] = moved
            sparse_l1 += np.abs(sparse)
            slackness += (sparsity - (new if sparse > zero else -new)) * np.abs(sparse)
            noise_squares += noise_part * noise_part
            dual_dot_noise += new * noise_part
            dual_squares += new * new
            interior += new * new if new == unclipped else zero
            primal_step += (shift - change) * (shift - change)
            dual_step += shift * shift
        terms = sparse_l1, slackness, noise_squares, dual_dot_noise, dual_squares, interior
        for k, term in enumerate((*terms, primal_step, dual_step)):
            sums[k] += term
    return sums


@compiled
def finish_step(
    X: NDArray, observed: NDArray | None, A: NDArray, Y: NDArray, step: NDArray
) -> None:
    """The second half of an ADMM step, in place."""
    sparsity, gain, both_thresholds = step[0], step[1], step[2]
    zero = gain - gain
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            seen = True if observed is None else observed[i, j]
            new = min(max(gain * (X[i, j] - A[i, j]), -sparsity), sparsity) if seen else zero
            Y[i, j] = new
            A[i, j] += both_thresholds * new


@compiled
def deflated(A: NDArray, axis: NDArray) -> NDArray:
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


@compiled
def whitened_rows(
    Z: NDArray, known: NDArray, mean: NDArray, weights: NDArray, width: int
) -> NDArray:
    """(Z − mean)·weights, with 0 where not known, and in the columns that pad it to `width`."""
    out = np.empty((Z.shape[0], width))
    for i in range(Z.shape[0]):
        for j in range(Z.shape[1]):
            value = (Z[i, j] - mean[j]) * weights[j]
            out[i, j] = value if known[i, j] else 0.0
        for j in range(Z.shape[1], width):
            out[i, j] = 0.0
    return out


@compiled
def leave_out(fitted: NDArray, Z: NDArray, known: NDArray, mean: NDArray, share: NDArray) -> None:
    """Add the `mean` to `fitted`, and take `share` times its residual from each known cell."""
    for i in range(Z.shape[0]):
        for j in range(Z.shape[1]):
            value = fitted[i, j] + mean[j]
            own = share[j] * (Z[i, j] - value)
            fitted[i, j] = value - own if known[i, j] else value
