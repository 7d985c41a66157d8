"""Inverse Cholesky factors, in tiles: OpenBLAS 0.3.30 and 0.3.31 can crash on a large one."""

import numpy as np
import scipy.linalg

from shrinkage._core.base.arrays import Array, namespace, on_host, spans, working_device
from shrinkage._core.base.linalg import failures

# A GPU factorises a tile this large in less time than it takes to start on many small ones.
_DEVICE_TILE = 2048


class NotPositiveDefiniteError(ArithmeticError):
    pass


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
    except failures(matrix) as error:
        raise NotPositiveDefiniteError from error
    if not bool(xp.all(xp.isfinite(factor))):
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
