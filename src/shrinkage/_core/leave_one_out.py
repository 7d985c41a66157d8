"""Exact leave-one-out residuals, rᵢ/(1 − hᵢ), for a whole path of strengths at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shrinkage._core.arrays import (
    TINY,
    Array,
    Host,
    full,
    like,
    namespace,
    row_blocks,
    spans,
    to_host,
)
from shrinkage._core.bases import Basis, Block
from shrinkage._core.resources import parallel_map, parallel_reduce
from shrinkage._core.rows import Rows
from shrinkage._core.spectrum import Spectrum

_MANY_TARGETS = 64


@dataclass(frozen=True)
class _Bands:
    """α/(λ + α) over a band of neighbouring eigenvalues, as shapes (s × band) mixed by strength.

    Within a band it is so smooth that about 6 shapes give all strengths to ten digits, so many
    targets cost 6 large products instead of one for each strength.
    """

    shapes: list[tuple[slice, Array]]
    mixing: Array

    @classmethod
    def of(cls, removed: Array, projected: Array) -> "_Bands":
        factors, sizes = to_host(removed), np.abs(to_host(projected))
        stakes = (sizes / np.maximum(sizes.max(axis=0), TINY)).max(axis=1, keepdims=True)
        shapes, mixing = [], []
        for band in spans(len(factors), 256):
            weighted = factors[band] * stakes[band]
            norms = np.maximum(weighted.max(axis=0), TINY)
            _, values, mixes = np.linalg.svd(weighted / norms, full_matrices=False)
            mixes = mixes[values >= 1e-10 * values[0]]
            shapes.append((band, like(mixes @ (factors[band] / norms).T, removed)))
            mixing.append(mixes * norms)
        return cls(shapes, like(np.concatenate(mixing).T, removed))

    def apply(self, vectors: Array, projected: Array) -> Array:
        """U diag(removed) projected for every strength, m × k × t."""
        xp, count = namespace(vectors), vectors.shape[0]
        parts = []
        for band, shapes in self.shapes:
            shaped = xp.reshape(vectors[:, None, band] * shapes, (-1, shapes.shape[1]))
            parts.append(xp.reshape(shaped @ projected[band, :], (count, shapes.shape[0], -1)))
        return self.mixing @ xp.concat(parts, axis=1)


def _blocks(rows: Rows, spectrum: Spectrum, strengths: int) -> list[slice]:
    width = max(spectrum.rank, strengths * spectrum.targets)
    return row_blocks(len(rows), width, fewest=512)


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

        def inside(block: Block) -> Iterator[tuple[slice, slice, Array]]:
            product = xp.reshape(block.vectors @ shrunk, (-1, strengths, targets))
            yield slice(0, product.shape[0]), slice(0, targets), product
    else:
        bands = _Bands.of(removed, projected)

        def inside(block: Block) -> Iterator[tuple[slice, slice, Array]]:
            for part in spans(block.vectors.shape[0], 32):
                for some in spans(targets, 1024):
                    yield part, some, bands.apply(block.vectors[part, :], projected[:, some])

    def block_loss(index: slice) -> Array:
        block = basis.block(index)
        loss = full((strengths, targets), 0, rows.Y)
        complement = block.squares @ removed
        complement += block.slack[:, None]
        for part, some, residual in inside(block):
            residual += block.outside[part, None, some]
            residual /= complement[part, :, None]
            if kept is not None:
                kept[index.start + part.start : index.start + part.stop, :, some] = residual
            residual *= residual
            loss[:, some] += xp.sum(residual, axis=0)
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
        complement = block.slack[:, None] + block.squares @ removed
        complement *= rows[index].root_weights[:, None]
        complement = xp.take(complement, like(which, rows.Y), axis=1)
        result[index, :] = (block.outside + block.vectors @ shrunk) / complement

    parallel_map(fill, _blocks(rows, spectrum, 1))
    return result
