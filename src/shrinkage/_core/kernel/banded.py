"""(K + αI)⁻¹ at many strengths, from one reduction of K to block-tridiagonal form.

Diagonalising K spends half its time in matrix-vector products. This reduction is all matrix
products, and each strength then costs only about 4 × `_WIDTH` × n² operations.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host, full, identity, like, namespace, spans, stretch
from shrinkage._core.base.cholesky import small_cholesky_inverse
from shrinkage._core.base.linalg import add_to_diagonal, svd
from shrinkage._core.base.resources import parallel_map

_WIDTH = 32
# Reflections are applied in runs of this many columns, to make fewer passes over the matrix.
_RUN = 8 * _WIDTH
_STRIP = 256


@dataclass(frozen=True)
class Band:
    """K = frameᵀ T frame. `diagonal` holds T's square blocks, and `below` those under them."""

    frame: Array
    diagonal: list[Array]
    below: list[Array]

    @classmethod
    def of(cls, matrix: Array) -> "Band":
        """Overwrites `matrix`, which becomes the frame."""
        diagonal: list[Array] = []
        below: list[Array] = []
        runs = _blocks(matrix.shape[0], _RUN)
        for run in runs:
            _reduce_run(matrix[run.start :, run.start :], diagonal, below)
        for run in reversed(runs):
            _apply_run(matrix[run.start :, run.start :])
        return cls(matrix, diagonal, below)

    def solve(self, alphas: Host, Y: Array) -> tuple[Array, Array]:
        """For each G = (K + αI)⁻¹: GY (k × n × t) and G's diagonal (k × n)."""
        xp, steps = namespace(Y), self._factorise(alphas)
        images = list(_forward(steps, self.frame @ Y))

        def of_rows(rows: slice) -> tuple[Array, Array]:
            count = rows.stop - rows.start
            product = full((len(alphas), count, Y.shape[1]), 0, Y)
            squares = full((len(alphas), _WIDTH, count), 0, Y)
            for image, half in zip(images, _forward(steps, self.frame[:, rows]), strict=True):
                product += half.mT @ image
                squares[:, : half.shape[1], :] += half * half
            return product, xp.sum(squares, axis=1)

        strips = spans(Y.shape[0], stretch() * max(32, 2048 // len(alphas)))
        products, diagonals = zip(*parallel_map(of_rows, strips), strict=True)
        return xp.concat(products, axis=1), xp.concat(diagonals, axis=1)

    def _factorise(self, alphas: Host) -> list[tuple[Array, Array | None]]:
        """With T + αI = LLᵀ, each block's Lⱼⱼ⁻¹ and Lⱼⱼ⁻¹Lⱼ,ⱼ₋₁, stacked over the strengths."""
        strengths = like(alphas, self.frame)[:, None, None]
        steps: list[tuple[Array, Array | None]] = []
        for block, beside in zip(self.diagonal, [None, *self.below], strict=True):
            shifted = block + strengths * identity(block.shape[0], block)
            if beside is None:
                steps.append((small_cholesky_inverse(shifted), None))
                continue
            link = beside @ steps[-1][0].mT
            inverse = small_cholesky_inverse(shifted - link @ link.mT)
            steps.append((inverse, inverse @ link))
        return steps


def _blocks(count: int, size: int) -> list[slice]:
    """Unlike `spans`, only the last may be short: a reflection fills a whole block."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _forward(steps: list[tuple[Array, Array | None]], right: Array) -> Iterator[Array]:
    """The blocks of L⁻¹ right."""
    previous = None
    for (inverse, carry), rows in zip(steps, _blocks(right.shape[0], _WIDTH), strict=True):
        half = inverse @ right[rows, :]
        if carry is not None:
            half -= carry @ previous
        yield half
        previous = half


def _reflection(panel: Array) -> tuple[Array, Array]:
    """W and B such that the orthogonal I − WᵀW turns `panel` into Bᵀ beside columns of zeros."""
    xp = namespace(panel)
    basis, triangle = xp.linalg.qr(panel.T)
    width = basis.shape[1]
    left, cosines, right = svd(basis[:width, :])
    scale = 1 / xp.sqrt(1 + cosines)
    mirror = (right * scale).T @ basis.T
    mirror[:, :width] += (left * scale).T
    return mirror, -left @ (right.T @ triangle)


def _reduce_run(matrix: Array, diagonal: list[Array], below: list[Array]) -> None:
    """Reduce the first `_RUN` rows, and leave their reflections' W in their place."""
    size = matrix.shape[0]
    stop = min(_RUN, size)
    # Until the run ends, the true matrix is `matrix` − pendingᵀ paired.
    pending, paired = full((2 * stop, size), 0, matrix), full((2 * stop, size), 0, matrix)
    for block in _blocks(stop, _WIDTH):
        start, end, used = block.start, block.stop, slice(2 * block.start)
        rows = matrix[block, start:] - pending[used, block].T @ paired[used, start:]
        diagonal.append(rows[:, : end - start] + 0.0)
        matrix[block, :] = 0.0
        if end == size:
            return
        mirror, link = _reflection(rows[:, end - start :])
        below.append(link)
        image = mirror @ matrix[end:, end:] - (mirror @ pending[used, end:].T) @ paired[used, end:]
        image -= (image @ mirror.T / 2) @ mirror
        width = mirror.shape[0]
        matrix[start : start + width, end:] = mirror
        first, second = slice(2 * start, 2 * start + width), slice(start + end, start + end + width)
        pending[first, end:], pending[second, end:] = mirror, image
        paired[first, end:], paired[second, end:] = image, mirror
    rest, pending, paired = matrix[stop:, stop:], pending[:, stop:], paired[:, stop:]
    for strip in spans(size - stop, _STRIP):
        rest[strip, : strip.stop] -= pending[:, strip].T @ paired[:, : strip.stop]
        rest[: strip.start, strip] = rest[strip, : strip.start].T


def _apply_run(matrix: Array) -> None:
    """Multiply the later runs' frame, in the lower right, by this run's reflections."""
    xp, size = namespace(matrix), matrix.shape[0]
    stop = min(_RUN, size)
    # With all their W stacked, the reflections multiply to I − Wᵀ (I + overlaps)⁻¹ W.
    mirrors, number = xp.asarray(matrix[:stop, :], copy=True), np.arange(stop) // _WIDTH
    overlaps = (mirrors @ mirrors.T) * like(1.0 * (number[:, None] > number), matrix)
    mixed = xp.linalg.inv(identity(stop, matrix) + overlaps) @ mirrors
    matrix[:stop, :], matrix[:, :stop] = 0.0, 0.0
    add_to_diagonal(matrix[:stop, :stop], 1.0)
    reflected = xp.concat([mirrors[:, :stop].T, matrix[stop:, stop:] @ mirrors[:, stop:].T])
    for strip in spans(size, _STRIP):
        matrix[strip, :] -= reflected[strip, :] @ mixed
