"""Landmarks with the kernel matrix LLᵀ, and the features Φ = K(X, landmarks) L⁻ᵀ of a sample."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from shrinkage._core.base.arrays import (
    TINY,
    Array,
    Host,
    column_squares,
    like,
    namespace,
    spans,
    take,
    to_host,
)
from shrinkage._core.base.draws import draw
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows
from shrinkage._core.kernel.kernels import Anchors, Kernel
from shrinkage._errors import InputError

# A landmark is dropped if the others explain all but this share of its variance.
_REDUNDANT = 1e-10


def sample_size(count: int, landmarks: int) -> int:
    """A larger sample saves iterations, which is worth more the more rows each one visits."""
    return min(count, int(np.clip(count // 20, 5 * landmarks, 40 * landmarks)))


@dataclass(frozen=True)
class LandmarkBasis:
    """`positions` are the landmarks' rows, and `whitener` is L⁻ᵀ.

    `features` holds Φ for the `sampled` rows, which are at `sample` and include the landmarks.
    """

    positions: Host
    anchors: Anchors
    whitener: Array
    sample: Host
    sampled: Rows
    features: Array

    @classmethod
    def of(
        cls,
        rows: AnyRows,
        kernel: Kernel,
        count: int,
        rng: np.random.Generator,
        every_row: bool = False,
    ) -> "LandmarkBasis":
        """With `every_row`, the sample is all the rows, in their order."""
        drawn = draw(len(rows), sample_size(len(rows), count), rng)
        sample = np.arange(len(rows)) if every_row else drawn
        sampled = rows[sample]
        X, first = sampled.X, drawn[:count] if every_row else np.arange(min(count, len(drawn)))
        candidates = Anchors(kernel, kernel.prepare(take(X, first)))
        matrix = to_host(candidates.square())
        require_finite(matrix)
        if matrix.diagonal().min() < 0:
            raise InputError("The kernel is not positive semi-definite.")
        floor = max(_REDUNDANT * matrix.diagonal().max(), TINY)
        factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(matrix.T, tol=floor, overwrite_a=True)
        upper = np.triu(factor[:rank, :rank]) if rank else np.ones((1, 1))
        whitener, kept = like(scipy.linalg.lapack.dtrtri(upper)[0], X), pivots[: len(upper)] - 1
        anchors = candidates[kept]
        features = anchors.matrix(X)
        for tile in reversed(spans(len(upper), 512)):  # In place, skipping the triangle's zeros.
            features[:, tile] = features[:, : tile.stop] @ whitener[: tile.stop, tile]
        return cls(drawn[kept], anchors, whitener, sample, sampled, features)

    def unexplained(self) -> float:
        """The mean variance that the landmarks miss, for a kernel whose diagonal is 1."""
        squares = namespace(self.features).sum(column_squares(self.features))
        return 1 - float(squares) / len(self.sample)
