"""Dense factorisations, guarded against the ways in which LAPACK lets us down."""

import math
from functools import partial
from importlib import import_module

import numpy as np
import scipy.linalg
from array_api_compat import is_torch_array

from shrinkage._core.base.arrays import (
    TINY,
    Array,
    Host,
    as_type_of,
    column_squares,
    full,
    identity,
    like,
    namespace,
    on_host,
    spans,
    to_host,
)
from shrinkage._errors import InputError

# Eigenvalues below this share of the greatest have fewer than nine digits left.
TRUSTED = 1e-7
# Below this share, not even a second look at the data can tell an eigenvalue from zero.
RESOLVABLE = 1e-22
# LAPACK's 32-bit workspace size overflows in the symmetric eigensolver above this order.
LARGEST_EIGENPROBLEM = 32_766
# OpenBLAS 0.3.30 and 0.3.31 crash in large symmetric updates.
LARGEST_SYMMETRIC_CALL = 8_192
# Up to this order, more threads gain the symmetric eigensolver little.
SMALL_EIGENPROBLEM = 512


def failures(array: Array) -> tuple[type[Exception], ...]:
    """What a factorisation raises when it fails. torch has a class of its own."""
    own = [import_module("torch").linalg.LinAlgError] if is_torch_array(array) else []
    return np.linalg.LinAlgError, *own


def require_finite(array: Array) -> None:
    xp = namespace(array)
    if not bool(xp.all(xp.isfinite(array))):
        raise InputError(
            "The values are so large that their products overflow. Rescale the columns."
        )


def gram(matrix: Array) -> Array:
    """matrixᵀ matrix."""
    size = matrix.shape[1]
    if size <= LARGEST_SYMMETRIC_CALL:
        return matrix.T @ matrix
    product = full((size, size), 0, matrix)
    for tile in spans(size, LARGEST_SYMMETRIC_CALL // 4):
        product[tile, : tile.stop] = matrix[:, tile].T @ matrix[:, : tile.stop]
        product[: tile.start, tile] = product[tile, : tile.start].T
    return product


def smaller_gram(matrix: Array) -> Array:
    """Of the columns or, if they are more, of the rows."""
    return gram(matrix.T if matrix.shape[0] < matrix.shape[1] else matrix)


def add_to_diagonal(matrix: Array, value: float) -> None:
    for tile in spans(matrix.shape[0], 128):
        matrix[tile, tile] += value * as_type_of(identity(tile.stop - tile.start, matrix), matrix)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, ascending, and eigenvectors of a symmetric matrix."""
    values, vectors = namespace(matrix).linalg.eigh(matrix)
    return values, vectors


def eigh_descending(matrix: Array) -> tuple[Host, Array]:
    """`eigh` from the greatest eigenvalue down, with the values on the host."""
    values, vectors = eigh(matrix)
    return to_host(values)[::-1], namespace(vectors).flip(vectors, axis=1)


def spectral_norm(matrix: Array) -> float:
    """The greatest singular value, through the smaller Gram matrix."""
    xp = namespace(matrix)
    return math.sqrt(max(float(xp.linalg.eigvalsh(smaller_gram(matrix))[-1]), 0.0))


def svd(matrix: Array, complete: bool = False) -> tuple[Array, Array, Array]:
    """U, σ descending and V (not transposed) of a matrix or a stack: thin, unless `complete`."""
    try:
        left, values, right = namespace(matrix).linalg.svd(matrix, full_matrices=complete)
    except failures(matrix):
        # Divide and conquer can fail to converge where the slower QR iteration does not.
        slower = partial(scipy.linalg.svd, full_matrices=complete, lapack_driver="gesvd")
        parts = np.vectorize(slower, signature="(m,n)->(m,i),(k),(j,n)")(to_host(matrix))
        left, values, right = (like(part, matrix) for part in parts)
    return left, values, right.mT


def graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """`svd` of a matrix of full row rank, accurate even if its columns' scales are far apart."""
    left, values, right = svd(matrix)
    if values.shape[0] == 0 or float(values[-1]) > 1e-7 * float(values[0]):
        return left, values, right
    squares = to_host(column_squares(matrix))
    if squares.max() < 1e4 * squares[squares > 0].min():
        return left, values, right
    # One-sided Jacobi rotations find small singular values to full relative accuracy.
    scaled, host_right, host_left, work, _, failed = scipy.linalg.lapack.dgejsv(
        to_host(matrix).T, joba=2, jobr=0, jobp=0
    )
    if failed:
        return left, values, right
    host_values = scaled * work[0] / work[1]
    return like(host_left, matrix), like(host_values, matrix), like(host_right, matrix)


def triangular_factor(matrix: Array) -> Array:
    """R of the QR factorisation."""
    if on_host(matrix):
        return np.linalg.qr(matrix, mode="r")
    return namespace(matrix).linalg.qr(matrix)[1]


def signs(vectors: Array) -> Array:
    """±1 for each row, to make its largest entry positive; of near ties, the first."""
    xp = namespace(vectors)
    high, low = to_host(xp.max(vectors, axis=1)), to_host(xp.min(vectors, axis=1))
    result, reach = np.sign(high + low), (1 - 1e-4) * np.maximum(high, -low)
    for tied in np.flatnonzero(np.minimum(high, -low) >= reach):
        entries = to_host(vectors[int(tied), :])
        result[tied] = np.sign(entries[np.argmax(np.abs(entries) >= reach[tied])])
    return like(result, vectors)


def orthonormal_beside(basis: Array, vectors: Array) -> Array:
    """Orthonormal columns for the part of `vectors` outside the orthonormal `basis`."""
    xp = namespace(basis)
    for _ in range(2):  # The second pass removes what cancellation left in the first.
        vectors = vectors - basis @ (basis.T @ vectors)
        products = vectors.T @ vectors
        units = 1 / xp.sqrt(xp.linalg.diagonal(products) + TINY)
        values, rotation = eigh(products * units * units[:, None])
        if float(values[0]) > 1e-10:  # Several times faster than QR, for columns this independent.
            vectors = vectors @ (units[:, None] * rotation / xp.sqrt(values) @ rotation.T)
        else:
            vectors = xp.linalg.qr(vectors)[0]
    return vectors
