"""Compiled loops on a CSR matrix and k vectors at once. Importing this module imports Numba.

Vectors are the columns of C-ordered arrays, and a tuple has one number for each of them.
"""

import numpy as np
from numpy.typing import NDArray

from shrinkage._linear.simd import load, store, vector
from shrinkage._utils.compiled import compiled

Numbers = tuple[float, ...]


@compiled
def column_sums(
    values: NDArray, columns: NDArray, starts: NDArray, weights: NDArray, sums: NDArray
) -> bool:
    """Adds each column's Σ 1, Σ wx and Σ wx² to `sums` (d × 4). True if a cell is stored twice."""
    repeated = False
    for row in range(len(weights)):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, value = np.uint64(columns[entry]), np.float64(values[entry])
            repeated |= sums[column, 3] == row + 1
            sums[column, 0] += 1
            sums[column, 1] += weights[row] * value
            sums[column, 2] += weights[row] * value * value
            sums[column, 3] = row + 1
    return repeated


@compiled
def add_gram_product(
    values: NDArray,
    columns: NDArray,
    starts: NDArray,
    weights: NDArray,
    vectors: NDArray,
    shift: Numbers,
    targets: NDArray,
    image: NDArray,
) -> NDArray:
    """Adds Xᵀ(wE) to `image` and gives Σ wE², for E = X vectors − shift − targets.

    Each row is read once, for both products. E overwrites `targets`, unless that is empty.
    It works in the precision of `shift`, which the arrays of k columns share.
    """
    origin, sums = vector(shift), np.zeros(len(shift))
    total = load(sums, 0, origin)
    for row in range(len(weights)):
        first, last = np.uint64(starts[row]), np.uint64(starts[row + 1])
        error = origin * -1.0
        for entry in range(first, last):
            error = error + values[entry] * load(vectors, columns[entry], origin)
        if len(targets):
            error = error - load(targets, row, origin)
            store(targets, row, error)
        weighted = error * load(weights, row, origin)
        total = total + weighted * error
        for entry in range(first, last):
            column = columns[entry]
            store(image, column, load(image, column, origin) + values[entry] * weighted)
    store(sums, 0, total)
    return sums


@compiled
def take_step(
    lengths: Numbers,
    alphas: Numbers,
    columns: NDArray,
    images: NDArray,
    direction: NDArray,
    coef: NDArray,
    descent: NDArray,
) -> NDArray:
    """Moves `coef` along `direction`, and updates g, the `descent`. Gives gᵀM⁻¹g and Σ g²/penalty.

    `images` (threads × d × k) add up to ZᵀZ direction, and are left at 0. `columns` (3 × d) has the
    penalties, their reciprocals, and the diagonal that with α penalty makes the preconditioner M.
    """
    length, alpha, width = vector(lengths), vector(alphas), len(coef)
    zero = remaining = squares = length * 0.0
    for j in range(width):
        along, penalty = load(direction, j, zero), alpha * columns[0, j]
        image = penalty * along
        for thread in range(len(images)):
            image = image + load(images, thread * width + j, zero)
            store(images, thread * width + j, zero)
        left = load(descent, j, zero) - length * image
        store(coef, j, load(coef, j, zero) + length * along)
        store(descent, j, left)
        squares = squares + left * columns[1, j] * left
        remaining = remaining + left / (penalty + columns[2, j]) * left
    sums = np.empty((2, len(lengths)))
    store(sums, 0, remaining)
    store(sums, 1, squares)
    return sums


@compiled
def next_direction(
    shares: Numbers,
    alphas: Numbers,
    columns: NDArray,
    means: NDArray,
    descent: NDArray,
    direction: NDArray,
) -> NDArray:
    """Overwrites p, the `direction`, with M⁻¹g + share p. Gives meansᵀp and α Σ penalty p²."""
    share, alpha = vector(shares), vector(alphas)
    shift = squares = share * 0.0
    for j in range(len(direction)):
        penalty = alpha * columns[0, j]
        step = load(descent, j, share) / (penalty + columns[2, j])
        store(direction, j, step + share * load(direction, j, share))
        along = load(direction, j, share)  # As it was rounded.
        shift = shift + load(means, j, share) * along
        squares = squares + penalty * along * along
    sums = np.empty((2, len(shares)))
    store(sums, 0, shift)
    store(sums, 1, squares)
    return sums
