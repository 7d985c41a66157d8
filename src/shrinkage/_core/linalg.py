"""Dense factorisations, guarded against the ways in which LAPACK lets us down."""

from functools import partial

import numpy as np
import scipy.linalg

from shrinkage._core.arrays import (
    Array,
    as_type_of,
    column_squares,
    full,
    identity,
    like,
    namespace,
    on_host,
    spans,
    to_host,
    working_device,
)
from shrinkage._errors import InputError

# LAPACK's 32-bit workspace size overflows in the symmetric eigensolver above this order.
LARGEST_EIGENPROBLEM = 32_766
# OpenBLAS 0.3.30 and 0.3.31 crash in large symmetric updates and Cholesky factorisations.
LARGEST_SYMMETRIC_CALL = 8_192
# Up to this order, more threads gain the symmetric eigensolver little.
SMALL_EIGENPROBLEM = 512
# A GPU factorises a tile this large in less time than it takes to start on many small ones.
_DEVICE_TILE = 2048


class NotPositiveDefiniteError(ArithmeticError):
    pass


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


def add_to_diagonal(matrix: Array, value: float) -> None:
    for tile in spans(matrix.shape[0], 128):
        matrix[tile, tile] += value * as_type_of(identity(tile.stop - tile.start, matrix), matrix)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, ascending, and eigenvectors of a symmetric matrix."""
    values, vectors = namespace(matrix).linalg.eigh(matrix)
    return values, vectors


def svd(matrix: Array, complete: bool = False) -> tuple[Array, Array, Array]:
    """U, σ descending and V (not transposed) of a matrix or a stack: thin, unless `complete`."""
    try:
        left, values, right = namespace(matrix).linalg.svd(matrix, full_matrices=complete)
    except np.linalg.LinAlgError:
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


def _tiles(size: int) -> list[slice]:
    """Small enough that most of the work is matrix products, large enough that those are fast."""
    if working_device.get() is not None:
        return spans(size, _DEVICE_TILE)
    return spans(size, min(512, max(64, size // 7 + 1)))


def _cholesky_tile_inverse(tile: Array) -> Array:
    if tile.shape[0] > 64 and working_device.get() is None:
        return invert_cholesky(tile, spans(tile.shape[0], max(48, tile.shape[0] // 4 + 1)))
    if not on_host(tile):
        return small_cholesky_inverse(tile)
    factorise, invert = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), (tile,))
    factor, failed = factorise(tile, lower=True)
    if failed or not np.isfinite(factor.diagonal()).all():
        raise NotPositiveDefiniteError
    return invert(factor, lower=True, overwrite_c=True)[0]


def small_cholesky_inverse(matrix: Array) -> Array:
    """L⁻¹ for a positive definite matrix LLᵀ, or for each of a stack."""
    xp = namespace(matrix)
    try:
        factor = xp.linalg.cholesky(matrix)
    except (np.linalg.LinAlgError, RuntimeError) as error:
        raise NotPositiveDefiniteError from error
    if not bool(xp.all(xp.isfinite(factor))):  # CuPy reports failure as NaN.
        raise NotPositiveDefiniteError
    return xp.linalg.inv(factor.mT).mT  # LU of an upper triangle is back substitution.


def invert_cholesky(matrix: Array, tiles: list[slice] | None = None) -> Array:
    """Overwrite a positive definite matrix LLᵀ with the lower triangle M = L⁻¹, and return it.

    The inverse of the matrix is then MᵀM. Working in tiles needs no second n × n array and no
    triangular solve, which the array API lacks, and keeps every LAPACK call small.
    """
    size = matrix.shape[0]
    tiles = tiles or _tiles(size)
    for tile in tiles:
        start, stop = tile.start, tile.stop
        panel = matrix[start:, tile] - matrix[start:, :start] @ matrix[tile, :start].T
        inverse = _cholesky_tile_inverse(panel[: stop - start, :])
        matrix[tile, tile] = inverse
        if stop < size:
            matrix[stop:, tile] = panel[stop - start :, :] @ inverse.T
            matrix[tile, stop:] = 0.0
    for position, tile in enumerate(tiles):
        row = -(matrix[tile, tile] @ matrix[tile, : tile.start])
        for earlier in tiles[:position]:
            below = slice(earlier.start, tile.start)
            matrix[tile, earlier] = row[:, below] @ matrix[below, earlier]
    return matrix


def triangular_gram(lower: Array) -> Array:
    """MᵀM for a lower triangle M, skipping its zeros."""
    product = namespace(lower).empty_like(lower)
    for tile in _tiles(lower.shape[0]):
        strip = lower[tile.start :, tile].T @ lower[tile.start :, : tile.stop]
        product[tile, : tile.stop] = strip
        product[: tile.start, tile] = strip[:, : tile.start].T
    return product
