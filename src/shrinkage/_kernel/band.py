"""A symmetric matrix reduced to block-tridiagonal form, and its inverse at many shifts.

Diagonalising K spends half its time in matrix-vector products. This reduction is all matrix
products, and each shift then costs only about 4 × `_WIDTH` × n² operations.

K is held as strips: for each of `strip_rows`, those rows from the diagonal on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import device
from numpy.typing import NDArray

from shrinkage._utils.arrays import (
    EPS,
    Array,
    as_float64,
    block_scale,
    cast,
    column_squares,
    copy_of,
    from_numpy,
    identity,
    namespace,
    row_squares,
    spans,
)
from shrinkage._utils.linalg import eigh, small_cholesky_inverse, svd
from shrinkage._utils.resources import keeping_cores, parallel_map

# Rule of thumb: a wider band makes the reduction's products faster, and each shift dearer.
_WIDTH = 32
# Rule of thumb: a strip's reflections are applied together, for fewer passes over K.
_STRIP = 8 * _WIDTH
# Rule of thumb: so many shifts are factorised by one core, in stacks that repay the calls.
_SHIFTS_TOGETHER = 8
# Far below float32's rounding of a unit vector, and products of three are still normal numbers.
_FLOAT32_OFFSET = 1e-12
_FLOAT32_EPS = float(np.finfo(np.float32).eps)
# A row this short beside K's trace is within a few hundred times float64's rounding of zero.
_NEGLIGIBLE = 100 * EPS
# Rule of thumb: float64 goes on if what remains would be negligible after so many such strips.
_STRIPS_AHEAD = 8
# Rule of thumb: with a Gram matrix no worse conditioned, float64 keeps all of float32's digits.
_GRAM_CONDITION = 1e8

# With T + αI = LLᵀ, a block's Lⱼⱼ⁻¹ and Lⱼⱼ⁻¹Lⱼ,ⱼ₋₁, stacked over the alphas.
_Step = tuple[Array, Array | None]


def strip_rows(count: int) -> list[slice]:
    """The first are lower, so that float32 can take over sooner."""
    return _blocks(min(count, 2 * _STRIP), _STRIP // 2) + _blocks(count, _STRIP)[2:]


def trace_of(strips: Sequence[Array]) -> float:
    xp = namespace(strips[0])
    return sum(float(xp.sum(xp.linalg.diagonal(strip))) for strip in strips)


@dataclass(frozen=True)
class _Reflections:
    """A strip's reflections, which multiply to I − vectorsᵀ mixing vectors on the last rows."""

    vectors: Array
    mixing: Array

    @classmethod
    def of(cls, vectors: Array) -> "_Reflections":
        vectors, number = as_float64(vectors), np.arange(vectors.shape[0]) // _WIDTH
        overlaps = (vectors @ vectors.T) * from_numpy(1.0 * (number[:, None] > number), vectors)
        return cls(
            vectors, namespace(vectors).linalg.inv(identity(len(number), vectors) + overlaps)
        )

    def apply(self, columns: Array, transposed: bool = False) -> None:
        last, mixing = columns[-self.vectors.shape[1] :, :], self.mixing
        last -= self.vectors.T @ ((mixing.T if transposed else mixing) @ (self.vectors @ last))


@dataclass(frozen=True)
class Band:
    """K = QᵀTQ. T has square blocks on its `diagonal`, and others `below`. If they end early, K has
    that low a numerical rank, and the rest of T is 0.

    Q is the product of the `reflections`. Its rows for T's blocks are also multiplied out, as the
    strips `orthogonal`, for the diagonals of inverses alone. `rounding` is about the norm of the
    change in K that float32 or the low rank has made.
    """

    reflections: list[_Reflections]
    orthogonal: list[Array]
    diagonal: list[Array]
    below: list[Array]
    rounding: float

    @classmethod
    def of(cls, strips: list[Array], tolerance: float = 0.0) -> "Band":
        """Uses up the `strips` of K. With a `tolerance` for `rounding`, it works partly in float32.

        The first reflections take out K's large eigenvalues, and what remains is often small enough
        to round. Rounding `orthogonal` moves only the vectors that (T + αI)⁻¹ is applied to, so it
        leaves the diagonals about six digits at any α.
        """
        xp, unit, rounding, trace = namespace(strips[0]), 1.0, 0.0, trace_of(strips)
        diagonal, below = list[Array](), list[Array]()
        negligible, size = _NEGLIGIBLE * trace, trace / strips[0].shape[1] ** 0.5
        dtype = xp.float32 if tolerance else xp.float64
        with keeping_cores(len(strips)):
            for done in range(1, len(strips) + 1):
                on, under = _reduce_strip(strips[done - 1 :])
                diagonal += [unit * as_float64(block) for block in on]
                below += [unit * as_float64(block) for block in under]
                if rounding or not tolerance or done == len(strips):
                    continue
                before, size = size, max(parallel_map(_longest_row, [below[-1], *strips[done:]]))
                if size <= negligible:
                    # The rows of Q that are left out count as 1 less the others, which may cancel.
                    rounding, dtype = size, xp.float64
                    del strips[done:], below[-1]
                    break
                soon_negligible = size * min(size / before, 1) ** _STRIPS_AHEAD <= negligible
                if _FLOAT32_EPS * size <= tolerance and not soon_negligible:
                    unit, rounding = size, _FLOAT32_EPS * size
                    parallel_map(partial(_round_strip, strips, unit), range(done, len(strips)))
            reflections = parallel_map(_Reflections.of, strips)
            strips.clear()
            return cls(reflections, _multiply_out(reflections, dtype), diagonal, below, rounding)

    def times_inverse(self, alphas: NDArray, Y: Array) -> Array:
        """GY (k × n × t), for each G = (K + αI)⁻¹."""
        return self._solve(alphas, self._rotated(Y))[0]

    def solve(self, alphas: NDArray, Y: Array) -> tuple[Array, Array]:
        """`times_inverse`, and each G's diagonal (k × n)."""
        xp, rotated = namespace(Y), self._rotated(Y)
        batches = [alphas[some] for some in spans(len(alphas), block_scale() * _SHIFTS_TOGETHER)]
        with keeping_cores(len(strip_rows(Y.shape[0]))):
            solved = parallel_map(partial(self._solve, rotated=rotated), batches)
            diagonals = xp.concat([self._diagonals(steps) for _, steps in solved])
        if self._rank < Y.shape[0]:
            outside = 1 - sum(column_squares(strip) for strip in self.orthogonal)
            diagonals += xp.clip(outside, min=0.0) / from_numpy(alphas, Y)[:, None]
        return xp.concat([products for products, _ in solved]), diagonals

    @property
    def _rank(self) -> int:
        return sum(block.shape[0] for block in self.diagonal)

    def _rotated(self, Y: Array) -> Array:
        """QY."""
        rotated = copy_of(Y)
        for each in self.reflections:
            each.apply(rotated)
        return rotated

    def _solve(self, alphas: NDArray, rotated: Array) -> tuple[Array, list[_Step]]:
        xp, (count, targets), rank = namespace(rotated), rotated.shape, self._rank
        steps, solved = (
            self._factorise(alphas),
            rotated / from_numpy(alphas, rotated)[:, None, None],
        )
        solved[:, :rank, :] = _backward(steps, list(_forward(steps, [rotated[:rank, :]])))
        columns = xp.reshape(xp.permute_dims(solved, (1, 0, 2)), (count, -1))
        for each in reversed(self.reflections):
            each.apply(columns, transposed=True)
        return xp.permute_dims(xp.reshape(columns, (count, -1, targets)), (1, 0, 2)), steps

    def _factorise(self, alphas: NDArray) -> list[_Step]:
        shifts = from_numpy(alphas, self.diagonal[0])[:, None, None]
        steps: list[_Step] = []
        for block, beside in zip(self.diagonal, [None, *self.below], strict=True):
            shifted = block + shifts * identity(block.shape[0], block)
            if beside is None:
                steps.append((small_cholesky_inverse(shifted), None))
                continue
            coupling = beside @ steps[-1][0].mT
            inverse = small_cholesky_inverse(shifted - coupling @ coupling.mT)
            steps.append((inverse, inverse @ coupling))
        return steps

    def _diagonals(self, steps: list[_Step]) -> Array:
        """The squared lengths of the columns of L⁻¹Q."""
        first = self.orthogonal[0]
        xp, shifts = namespace(first), steps[0][0].shape[0]
        # K's units could overflow float32.
        units = xp.max(xp.abs(steps[-1][0]), axis=(1, 2), keepdims=True)
        steps = [
            (_rounded(inverse / units, first.dtype), _rounded(carry, first.dtype))
            for inverse, carry in steps
        ]

        def of_columns(columns: slice) -> Array:
            squares = _zeros((shifts, _WIDTH, columns.stop - columns.start), first)
            for half in _forward(steps, [strip[:, columns] for strip in self.orthogonal]):
                squares[:, : half.shape[1], :] += half * half
            return xp.sum(as_float64(squares), axis=1)

        parts = spans(first.shape[1], block_scale() * 2048 // shifts)
        return xp.concat(parallel_map(of_columns, parts), axis=1) * units[:, 0, :] ** 2


def _blocks(count: int, size: int) -> list[slice]:
    """Unlike `spans`, only the last may be short: a reflection fills a whole block."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _zeros(shape: tuple[int, ...], reference: Array) -> Array:
    return namespace(reference).zeros(shape, dtype=reference.dtype, device=device(reference))


def _rounded(array: Array, dtype: Any) -> Array:
    """The offset keeps subnormal numbers, which slow BLAS down, out of float32 products."""
    if array is None or array.dtype == dtype:
        return array
    rounded = cast(array, dtype)
    rounded += _FLOAT32_OFFSET
    return rounded


def _longest_row(strip: Array) -> float:
    return float(namespace(strip).max(row_squares(strip))) ** 0.5


def _round_strip(strips: list[Array], unit: float, position: int) -> None:
    strips[position] /= unit
    strips[position] = _rounded(strips[position], namespace(strips[position]).float32)


def _forward(steps: list[_Step], strips: Sequence[Array]) -> Iterator[Array]:
    """The blocks of L⁻¹ times the matrix whose rows are the `strips`."""
    blocks = (strip[rows, :] for strip in strips for rows in _blocks(strip.shape[0], _WIDTH))
    previous = None
    for (inverse, carry), block in zip(steps, blocks, strict=True):
        half = inverse @ block
        if carry is not None:
            half -= carry @ previous
        yield half
        previous = half


def _backward(steps: list[_Step], blocks: list[Array]) -> Array:
    """L⁻ᵀ times the matrix of these `blocks`."""
    solved, passed = [], 0.0
    for (inverse, carry), block in zip(reversed(steps), reversed(blocks), strict=True):
        remaining = block - passed
        solved.append(inverse.mT @ remaining)
        if carry is not None:
            passed = carry.mT @ remaining
    return namespace(solved[0]).concat(solved[::-1], axis=1)


def _orthonormal_rows(panel: Array) -> tuple[Array, Array]:
    """C and the orthonormal rows V for which `panel` = CV, in float64."""
    xp, precise = namespace(panel), as_float64(panel)
    if panel.dtype == xp.float32:
        values, vectors = eigh(precise @ precise.T)
        if float(values[0]) * _GRAM_CONDITION > float(values[-1]):  # Several times faster than QR.
            return vectors * xp.sqrt(values), (vectors / xp.sqrt(values)).T @ precise
    basis, upper = xp.linalg.qr(precise.T)
    return upper.T, basis.T


def _reflection(panel: Array) -> tuple[Array, Array]:
    """W and B such that the orthogonal I − WᵀW turns `panel` into Bᵀ beside columns of zeros."""
    coefficients, basis = _orthonormal_rows(panel)
    width = basis.shape[0]
    left, cosines, right = svd(basis[:, :width].T)
    scale = 1 / namespace(panel).sqrt(1 + cosines)
    reflector = (right * scale).T @ basis
    reflector[:, :width] += (left * scale).T
    return _rounded(reflector, panel.dtype), -left @ (coefficients @ right).T


def _times_strip(vectors: Array, strip: Array) -> Array:
    """The strip's share of vectors K, with that of its mirror image."""
    height, own = strip.shape[0], vectors[:, -strip.shape[1] :]
    product = own[:, :height] @ strip
    if height < strip.shape[1]:
        product[:, :height] += (strip[:, height:] @ own[:, height:].T).T
    return product


def _reduce_strip(strips: list[Array]) -> tuple[list[Array], list[Array]]:
    """T's blocks on and below the diagonal in the first strip, which is left holding their W."""
    diagonal, below = list[Array](), list[Array]()
    first, (height, size) = strips[0], strips[0].shape
    # Until the strip ends, the true matrix is that of the strips − pendingᵀ paired.
    pending, paired = _zeros((2 * height, size), first), _zeros((2 * height, size), first)
    for block in _blocks(height, _WIDTH):
        start, end, used = block.start, block.stop, slice(2 * block.start)
        rows = first[block, start:] - pending[used, block].T @ paired[used, start:]
        diagonal.append(rows[:, : end - start] + 0.0)
        first[block, :] = 0.0
        if end == size:
            break
        reflector, coupling = _reflection(rows[:, end - start :])
        below.append(coupling)
        jobs = [partial(_times_strip, reflector, strip) for strip in strips[1:]]
        if end < height:
            jobs.append(partial(_times_strip, reflector, first[end:, end:]))
        jobs.insert(0, partial(_times_pending, reflector, pending[used, end:], paired[used, end:]))
        image, *shares = parallel_map(lambda job: job(), jobs)
        for share in shares:
            image[:, -share.shape[1] :] += share
        image -= (image @ reflector.T / 2) @ reflector
        width = reflector.shape[0]
        first[start : start + width, end:] = reflector
        left, right = slice(2 * start, 2 * start + width), slice(start + end, start + end + width)
        pending[left, end:], pending[right, end:] = reflector, image
        paired[left, end:], paired[right, end:] = image, reflector

    def update(strip: Array) -> None:
        start = size - strip.shape[1]
        strip -= pending[:, start : start + strip.shape[0]].T @ paired[:, start:]

    parallel_map(update, strips[1:])
    return diagonal, below


def _times_pending(vectors: Array, pending: Array, paired: Array) -> Array:
    return -(vectors @ pending.T) @ paired


def _multiply_out(reflections: list[_Reflections], dtype: Any) -> list[Array]:
    """The row strips of Q. Each is changed only by its own reflections and the earlier ones."""
    size, strips = reflections[0].vectors.shape[1], list[Array]()
    for each in reversed(reflections):
        vectors, (height, width) = _rounded(each.vectors, dtype), each.vectors.shape
        mixed = _rounded(each.mixing, dtype) @ vectors
        own = _zeros((height, size), vectors)
        own[:, size - width :] = -vectors[:, :height].T @ mixed
        own[:, size - width : size - width + height] += cast(identity(height, own), dtype)
        parallel_map(partial(_reflect_rows, vectors, mixed), strips)
        strips.insert(0, own)
    return strips


def _reflect_rows(vectors: Array, mixed: Array, strip: Array) -> None:
    """For a later strip of Q, which is still 0 in the reflections' own columns."""
    height, last = vectors.shape[0], strip[:, -vectors.shape[1] :]
    last -= (last[:, height:] @ vectors[:, height:].T) @ mixed
