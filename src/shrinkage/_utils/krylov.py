"""Krylov methods for a positive semi-definite operator that is known only by its products.

`conjugate_gradients` solves linear systems, and `leading_eigenpairs` is restarted block Lanczos.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._utils.arrays import (
    Array,
    column_squares,
    full,
    namespace,
    reciprocal,
    to_numpy,
)
from shrinkage._utils.linalg import (
    ACCURATE_RATIO,
    RESOLVABLE_RATIO,
    eigh_descending,
    orthonormalise_against,
)

# Rule of thumb: vectors beyond those wanted. More converge in fewer steps, but cost more in each.
SPARE_VECTORS = 8
# Rule of thumb: the blocks in the basis before a restart. More save steps, but take more memory.
BLOCKS_HELD = 7
# Rules of thumb: the relative residual of a wanted eigenpair, whose eigenvalue's error is then of
# the order of its square, and that of the next pair, which need only be shown to be unwanted.
_RESIDUAL, _ROUGH_RESIDUAL = 1e-6, 1e-2
# Such residuals cannot tell apart values within about 1e-6 of each other. This leaves a margin.
_TIED = 100 * _RESIDUAL
# Removing an overlap this small leaves vectors orthonormal to its square, which is rounding.
_SLIGHT_OVERLAP = 1e-9


def conjugate_gradients(
    multiply: Callable[[Any], tuple[Array, Any]],
    precondition: Callable[[Array], tuple[Any, Any]],
    residual: Array,
    start: Any,
    converged: Callable[[Any, Any], bool],
    max_iter: int,
) -> tuple[Any, Any, int]:
    """Solves Ax = b from x = `start`, whose `residual` is r = b − Ax, on any device.

    `multiply(d)` gives Ad and dᵀAd. `precondition(r)` gives Mr and rᵀMr, where M is near A⁻¹. So
    the inner product is the caller's, and x can be of any type with + and *. The products are NumPy
    scalars, or arrays with one for each column, which then is a system of its own.

    Stops on `converged(rᵀMr, decrease)`, where `decrease` is how far xᵀAx − 2bᵀx has fallen, or
    when no column can move. Returns x, the decrease, and the number of steps.
    """
    direction, remaining = precondition(residual)
    xp = namespace(remaining)
    solution, decrease, steps = start, xp.zeros_like(remaining), 0
    while steps < max_iter and not converged(remaining, decrease):
        image, curvature = multiply(direction)
        length = _times_ratio(1.0, remaining, curvature)
        if not xp.any(length > 0):
            break
        solution, residual = solution + direction * length, residual - image * length
        decrease, previous, steps = decrease + length * remaining, remaining, steps + 1
        step, remaining = precondition(residual)
        direction = step + _times_ratio(direction, remaining, previous)
    return solution, decrease, steps


def _times_ratio(value: Any, numerator: Array, denominator: Array) -> Any:
    """0 where the denominator is not positive, so that a column which is done stays as it is."""
    if isinstance(denominator, float):  # Array operations on scalars would slow a small system.
        return value * (numerator / denominator if denominator > 0 else 0.0)
    return value * numerator * reciprocal(denominator, denominator > 0)


@dataclass(frozen=True)
class Eigenpairs:
    """Values, descending, and vectors (size × k). Values past those wanted are only estimates."""

    values: NDArray
    vectors: Array
    converged: bool


class _Lanczos:
    """An orthonormal basis Q and the `projection` T = QᵀAQ, with AQ = QT + PB.

    P is the `pending` block, orthonormal and orthogonal to Q. B, the `coupling`, is 0 but for the
    last columns, which are all that it holds. Q is rows of an array with room to spare.
    """

    def __init__(self, start: Array) -> None:
        self._rows = full((0, start.shape[0]), 0, start)
        self.projection = full((0, 0), 0, start)
        self.pending = orthonormalise_against(self._rows.T, start)
        self.coupling = full((start.shape[1], 0), 0, start)

    @property
    def size(self) -> int:
        return int(self.projection.shape[0])

    def extend(self, apply: Callable[[Array], Array], room: int) -> None:
        """By the pending block. The array grows to `room` rows when it must."""
        xp, (width, coupled) = namespace(self.pending), self.coupling.shape
        old, new, image = self.size, self.size + width, apply(self.pending)
        if new > self._rows.shape[0]:
            self._rows, earlier = full((max(new, room), image.shape[0]), 0, image), self._rows
            self._rows[:old, :] = earlier[:old, :]
        self._rows[old:new, :] = self.pending.T
        border = xp.concat([full((width, old - coupled), 0, image), self.coupling], axis=1)
        top = xp.concat([self.projection, border.T], axis=1)
        self.projection = xp.concat([top, xp.concat([border, self.pending.T @ image], axis=1)])
        basis = self._rows[:new, :].T
        fresh = orthonormalise_against(basis[:, old - coupled :], image)
        # Only rounding lies along the rest of the basis, unless the image had little else.
        overlap = basis.T @ fresh
        fresh = fresh - basis @ overlap
        if float(xp.max(xp.abs(overlap))) > _SLIGHT_OVERLAP:
            fresh = orthonormalise_against(basis, fresh)
        self.pending, self.coupling = fresh, fresh.T @ image

    def widen(self, vectors: Array) -> None:
        """Add the vectors to the pending block."""
        xp = namespace(vectors)
        known = xp.concat([self._rows[: self.size, :], self.pending.T]).T
        self.pending = xp.concat([self.pending, orthonormalise_against(known, vectors)], axis=1)
        zeros = full((vectors.shape[1], self.coupling.shape[1]), 0, vectors)
        self.coupling = xp.concat([self.coupling, zeros])

    def rotated(self, rotation: Array) -> Array:
        """Q rotation."""
        return (rotation.T @ self._rows[: self.size, :]).T

    def residuals(self, rotation: Array) -> Array:
        """For eigenvectors of T: Av − θv, in the coordinates of P."""
        return self.coupling @ rotation[self.size - self.coupling.shape[1] :, :]

    def restrict(self, rotation: Array) -> None:
        """To some eigenvectors of T."""
        self._rows[: rotation.shape[1], :] = self.rotated(rotation).T
        self.coupling = self.residuals(rotation)
        self.projection = rotation.T @ self.projection @ rotation


def leading_eigenpairs(
    apply: Callable[[Array], Array],
    random: Callable[[int], Array],
    wanted: Callable[[NDArray], int],
    max_iter: int,
    floor: float = 0.0,
    width: int | None = None,
) -> Eigenpairs:
    """`random(k)` draws k vectors. `wanted(values)` says how many matter, given the best so far.

    Each wanted pair ends with ‖Av − θv‖ ≤ 1e-6 θ. Values up to `floor` count as zero.

    A step applies A to a block of a few more vectors than are wanted, which takes the fewest steps.
    With a `width`, a few products with multiples of it make up a step, which takes fewer vectors.
    """
    count = max(wanted(np.zeros(0)), 1)
    block, age = count + SPARE_VECTORS, 0.0
    first = _block_width(block, width)
    space, steps = _Lanczos(random(first)), 0.0
    while steps < max_iter:
        size = space.size
        # Looking at T more often stops sooner, but costs size³, and a vector only size × order.
        more = min(max(3 * size**2 // space.pending.shape[0], block // 3), block)
        while space.size < max(block, size + more):
            space.extend(apply, BLOCKS_HELD * block)
        steps, age = (total + (space.size - size) / block for total in (steps, age))
        values, rotation = eigh_descending(space.projection)
        values, leading = values[:block], rotation[:, :block]
        if values[0] <= floor:
            return Eigenpairs(values * 0, space.rotated(leading), True)
        errors = np.sqrt(to_numpy(column_squares(space.residuals(leading))))
        if informed := age > 2:  # Before that, the values still say more about the random start.
            count = max(wanted(values), 1)
        dominant = int((values > ACCURATE_RATIO * values[0]).sum())
        allowed = np.where(np.arange(block) < count, _RESIDUAL, _ROUGH_RESIDUAL) * values
        greatest = floor / RESOLVABLE_RATIO or values[0]
        rounding = _RESIDUAL * ACCURATE_RATIO * np.sqrt(values[0]) * np.sqrt(greatest)
        allowed = np.maximum(allowed, rounding) if dominant > count else np.full(block, rounding)
        settled = min(count + 1, dominant)
        if informed and count < block and (errors <= allowed)[:settled].all():
            if width and _repeats(values[:settled], first):
                return leading_eigenpairs(apply, random, wanted, max_iter, floor)
            if dominant > count:
                return Eigenpairs(values, space.rotated(leading), True)
            known = Eigenpairs(values[:dominant], space.rotated(leading[:, :dominant]), True)
            return _deflated(known, apply, random, wanted, max_iter, RESOLVABLE_RATIO * greatest)
        if steps < max_iter and space.size > (BLOCKS_HELD - 2) * block:
            space.restrict(rotation[:, : 2 * block])
        if (missing := count + SPARE_VECTORS - block) > SPARE_VECTORS // 2:
            block, age = block + missing, 0.0
            if wider := _block_width(block, width) - space.pending.shape[1]:
                space.widen(random(wider))
    return Eigenpairs(np.maximum(values, 0), space.rotated(leading), False)


def _block_width(block: int, width: int | None) -> int:
    """Up to a quarter of the block, a rule of thumb: each product also reads the whole basis."""
    return min(width * max(block // (4 * width), 1), block) if width else block


def _repeats(values: NDArray, width: int) -> bool:
    """Whether some value has `width` copies: all that so many starting vectors can find."""
    return bool(
        np.any(values[width - 1 :] > (1 - _TIED) * values[: max(len(values) - width + 1, 0)])
    )


def _deflated(
    known: Eigenpairs,
    apply: Callable[[Array], Array],
    random: Callable[[int], Array],
    wanted: Callable[[NDArray], int],
    max_iter: int,
    floor: float,
) -> Eigenpairs:
    """Restarts orthogonal to the dominant eigenvectors, whose rounding would drown the rest."""

    def project_out(vectors: Array) -> Array:
        return vectors - known.vectors @ (known.vectors.T @ vectors)

    rest = leading_eigenpairs(
        lambda vectors: project_out(apply(project_out(vectors))),
        lambda count: project_out(random(count)),
        lambda values: max(wanted(np.r_[known.values, values]) - len(known.values), 0),
        max_iter,
        floor,
    )
    vectors = namespace(rest.vectors).concat([known.vectors, rest.vectors], axis=1)
    return Eigenpairs(np.r_[known.values, rest.values], vectors, rest.converged)
