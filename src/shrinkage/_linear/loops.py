"""Compiled loops on a CSR matrix and k vectors at once. Importing this module imports Numba.

Vectors are the columns of C-ordered arrays, and a tuple has one number for each of them.
"""

import numpy as np
from numpy.typing import NDArray

from shrinkage._linear.simd import load, store, vector
from shrinkage._utils.compiled import compiled

Numbers = tuple[float, ...]
# The values, columns and row starts of a CSR matrix.
Cells = tuple[NDArray, NDArray, NDArray]


@compiled
def add_column_sums(
    values: NDArray, columns: NDArray, starts: NDArray, weights: NDArray, sums: NDArray
) -> bool:
    """Adds each column's Σ 1, Σ wx and Σ wx² to `sums` (d × 4). True if a cell is stored twice.

    The fourth column notes the last row that had an entry, counted from 1.
    """
    repeated = False
    for row in range(len(weights)):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, value = np.uint64(columns[entry]), np.float64(values[entry])
            last, weighted = sums[column, 3], weights[row] * value
            repeated |= last == row + 1
            terms = vector((1.0, weighted, weighted * value, row + 1 - last))
            store(sums, column, load(sums, column, terms) + terms)
    return repeated


@compiled
def copy_rows(source: Cells, order: NDArray, result: Cells) -> None:
    """Fills the values and columns of `result` with the rows of `source` at `order`."""
    for position, row in enumerate(order):
        first, start = np.uint64(source[2][row]), np.uint64(result[2][position])
        for offset in range(np.uint64(source[2][row + 1]) - first):
            result[0][start + offset] = source[0][first + offset]
            result[1][start + offset] = source[1][first + offset]


@compiled
def gram_product(
    values: NDArray,
    columns: NDArray,
    starts: NDArray,
    weights: NDArray,
    vectors: NDArray,
    shift: Numbers,
    targets: NDArray,
    image: NDArray,
) -> NDArray:
    """Sets `image` to Xᵀ(wE) and gives Σ wE², for E = X vectors − shift − targets.

    Each row is read once, for both products. E overwrites `targets`, unless that is empty.
    It works in the precision of `shift`, which the arrays of k columns share.
    """
    origin, sums = vector(shift), np.zeros(len(shift))
    total = load(sums, 0, origin)
    image.reshape(-1)[:] = 0  # This also brings it into this core's cache.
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

    `images` (threads × d × k) add up to ZᵀZ direction. `columns` (3 × d) has the penalties,
    their reciprocals, and the diagonal that with α penalty makes the preconditioner M.
    """
    length, alpha, width = vector(lengths), vector(alphas), len(coef)
    zero = remaining = squares = length * 0.0
    for thread in range(1, len(images)):
        for j in range(width):
            store(images, j, load(images, j, zero) + load(images, thread * width + j, zero))
    for j in range(width):
        along, penalty = load(direction, j, zero), alpha * columns[0, j]
        image = penalty * along + load(images, j, zero)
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
