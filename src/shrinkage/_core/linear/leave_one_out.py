"""Exact leave-one-out residuals, rᵢ/(1 − hᵢ), for a whole path of strengths at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from shrinkage._core.base.arrays import (
    TINY,
    Array,
    Host,
    as_float64,
    as_type_of,
    column_squares,
    full,
    like,
    namespace,
    precision_of,
    row_blocks,
    spans,
    stretch,
    to_host,
)
from shrinkage._core.base.linalg import svd
from shrinkage._core.base.resources import parallel_map, parallel_reduce
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.bases import Basis, Block
from shrinkage._core.linear.spectrum import Spectrum

_MANY_TARGETS = 64


@dataclass(frozen=True)
class _Bands:
    """α/(λ + α) over a band of neighbouring eigenvalues, as shapes (s × band) mixed by strength.

    Within a band it is so smooth that about 6 shapes give all strengths to ten digits (and 4 to
    float32's seven), so many targets cost 6 large products instead of one for each strength.
    """

    shapes: list[tuple[slice, Array]]
    projected: Array
    mixing: Array

    @classmethod
    def of(cls, removed: Array, projected: Array) -> "_Bands":
        """In the precision of `projected`."""
        factors, sizes = to_host(removed), np.abs(to_host(as_float64(projected)))
        digits = max(1e-10, precision_of(projected))
        stakes = (sizes / np.maximum(sizes.max(axis=0), TINY)).max(axis=1, keepdims=True)
        shapes, mixing = [], []
        for band in spans(len(factors), 256):
            weighted = factors[band] * stakes[band]
            norms = np.maximum(weighted.max(axis=0), TINY)
            _, values, mixes = svd(weighted / norms)
            mixes = mixes.T[values >= digits * values[0]]
            shape = like(mixes @ (factors[band] / norms).T, removed)
            shapes.append((band, as_type_of(shape, projected)))
            mixing.append(mixes * norms)
        mixed = like(np.concatenate([np.ones((1, factors.shape[1])), *mixing]).T, removed)
        return cls(shapes, projected, as_type_of(mixed, projected))

    def residuals(self, vectors: Array, outside: Array, factors: Array, targets: slice) -> Array:
        """factors · (outside + U diag(removed) projected) for every strength, m × k × t."""
        xp, count, projected = namespace(vectors), vectors.shape[0], self.projected[:, targets]
        parts = [as_type_of(outside[:, None, targets], vectors)]
        for band, shapes in self.shapes:
            shaped = xp.reshape(vectors[:, None, band] * shapes, (-1, shapes.shape[1]))
            parts.append(xp.reshape(shaped @ projected[band, :], (count, shapes.shape[0], -1)))
        return (as_type_of(factors, vectors)[:, :, None] * self.mixing) @ xp.concat(parts, axis=1)


def _blocks(rows: Rows, spectrum: Spectrum, strengths: int) -> list[slice]:
    width = max(spectrum.rank, strengths * spectrum.targets)
    return row_blocks(len(rows), width, fewest=1024)


def _complement(block: Block, removed: Array) -> Array:
    """1 − hᵢ for each strength."""
    return block.slack[:, None] + block.squares @ as_type_of(removed, block.squares)


def path(
    rows: Rows, spectrum: Spectrum, basis: Basis, alphas: Host, keep: bool
) -> tuple[Host, Array | None]:
    """Σ wᵢ residualᵢ² (k × t) and, if `keep`, the residuals themselves (n × k × t)."""
    xp, projected = namespace(rows.Y), spectrum.projected
    strengths, targets = len(alphas), spectrum.targets
    removed = spectrum.removed(alphas)
    kept = full((len(rows), strengths, targets), 0, rows.Y) if keep else None

    if targets < _MANY_TARGETS or spectrum.rank == 0:
        shrunk = removed[:, :, None] * projected[:, None, :]
        shrunk = xp.reshape(shrunk, (spectrum.rank, strengths * targets))

        def tiles(block: Block, factors: Array) -> Iterator[tuple[slice, slice, Array]]:
            inside = as_float64(block.vectors @ as_type_of(shrunk, block.vectors))
            residual = xp.reshape(inside, (-1, strengths, targets))
            residual += block.outside[:, None, :]
            residual *= factors[:, :, None]
            yield slice(0, residual.shape[0]), slice(0, targets), residual
    else:

        @cache
        def bands_in(dtype: object) -> _Bands:
            return _Bands.of(removed, xp.astype(projected, dtype))

        def tiles(block: Block, factors: Array) -> Iterator[tuple[slice, slice, Array]]:
            bands = bands_in(block.vectors.dtype)
            for part in spans(block.vectors.shape[0], 32 * stretch()):
                strip = block.vectors[part, :], block.outside[part, :], factors[part, :]
                for some in spans(targets, 512):
                    yield part, some, bands.residuals(*strip, some)

    def block_loss(index: slice) -> Array:
        block = basis.block(index)
        loss = full((strengths, targets), 0, rows.Y)
        for part, some, residual in tiles(block, 1 / _complement(block, removed)):
            if kept is not None:
                kept[index.start + part.start : index.start + part.stop, :, some] = residual
            squares = column_squares(xp.reshape(residual, (residual.shape[0], -1)))
            loss[:, some] += xp.reshape(squares, (strengths, -1))
        return loss

    loss = parallel_reduce(block_loss, lambda a, b: a + b, _blocks(rows, spectrum, strengths))
    if kept is not None and rows.weights is not None:
        kept /= rows.root_weights[:, None, None]
    return to_host(loss), kept


def residuals(rows: Rows, spectrum: Spectrum, basis: Basis, alpha: Host) -> Array:
    """The residuals (n × t) with one strength for each target."""
    xp = namespace(rows.Y)
    distinct, which = np.unique(alpha, return_inverse=True)
    removed, shrunk = spectrum.removed(distinct), spectrum.removed(alpha) * spectrum.projected
    result = xp.empty_like(rows.Y)

    def fill(index: slice) -> None:
        block = basis.block(index)
        complement = _complement(block, removed) * rows[index].root_weights[:, None]
        complement = xp.take(complement, like(which, rows.Y), axis=1)
        inside = block.vectors @ as_type_of(shrunk, block.vectors)
        result[index, :] = (block.outside + inside) / complement

    parallel_map(fill, _blocks(rows, spectrum, 1))
    return result
