"""A ridge fit in which each block of weights is confined to a polyhedral cone.

Minimise ½wᵀHw − bᵀw subject to sides_gi (z_i·w_g) ≥ 0 for each block g and row i. With H = LLᵀ and
C the constraints, the dual is min ‖L⁻¹(b + Cᵀλ)‖ over λ ≥ 0. It is solved on the few walls that
the blocks touch, adding each block's most violated one until none is left.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import nnls

from shrinkage._core.base.arrays import EPS, TINY, Host

_SLACK = 1e-11
_MOST_ROUNDS = 500


@dataclass(frozen=True)
class Face:
    """The walls that hold: wall k is row `rows[k]` for block `blocks[k]`.

    `normals` (k × m) are the unit rows of CL⁻ᵀ, `gram` their products, and `inverse` is L⁻ᵀ.
    """

    inverse: Host
    blocks: Host
    rows: Host
    normals: Host
    gram: Host

    def solve(self, right: Host) -> Host:
        """H⁻¹ right, for weights that stay on the walls."""
        free = self.inverse.T @ right
        held = np.linalg.solve(self.gram, self.normals @ free)
        return self.inverse @ (free - self.normals.T @ held)


def non_negative_fit(columns: Host, target: Host) -> Host:
    """Zeros if rounding makes the method cycle: callers need only that the amounts are ≥ 0."""
    try:
        return nnls(columns, target, maxiter=30 * max(columns.shape))[0]
    except RuntimeError:
        return np.zeros(columns.shape[1])


def push_into_cone(vector: Host, normals: Host, sides: Host, rows: Host) -> tuple[Host, Host]:
    """What projecting on the cone adds to `vector`, and the walls that the projection touches.

    `normals` is d × n. Among many rows, only `rows` and those violated most are looked at.
    """
    batch = 4 * len(vector)
    if len(sides) <= 12 * batch:
        amounts = non_negative_fit(normals * sides, -vector)
        return normals @ (sides * amounts), amounts.nonzero()[0]
    push, slack = np.zeros_like(vector), 1e-13 * np.linalg.norm(vector)
    for round_ in range(_MOST_ROUNDS):
        if len(rows):
            walls = normals[:, rows] * sides[rows]
            amounts = non_negative_fit(walls, -vector)
            push = walls @ amounts
        heights = ((vector + push) @ normals) * sides
        heights[rows] = 0
        if heights.min() >= -slack or round_ == _MOST_ROUNDS - 1:
            break
        # The worst rows resemble each other, so a spread of the others comes too.
        violated = np.flatnonzero(heights < -slack)
        spread = violated[:: len(violated) // batch + 1]
        rows = np.unique(np.concatenate([rows, np.argpartition(heights, batch)[:batch], spread]))
    return push, rows[amounts > 0] if len(rows) else rows


def ridge_in_cones(
    system: Host, right: Host, Z: Host, sides: Host, blocks: Host, rows: Host
) -> tuple[Host, Host, Face]:
    """w and Cᵀλ (both blocks × d), and their face. `blocks` and `rows` are a guess at its walls."""
    count, width = len(sides), Z.shape[1]
    inverse = _inverse_root(system)
    free, by_block = inverse.T @ right, inverse.reshape(count, width, -1)

    def unit_normals(blocks: Host, rows: Host) -> tuple[Host, Host]:
        walls = sides[blocks, rows, None] * Z[rows]
        normals = np.empty((len(rows), len(right)))
        for k, block in enumerate(blocks.tolist()):
            np.dot(walls[k], by_block[block], out=normals[k])
        sizes = np.linalg.norm(normals, axis=1, keepdims=True) + TINY
        return normals / sizes, walls / sizes

    normals, walls = unit_normals(blocks, rows)
    gram, amounts, each = _gram(normals), np.zeros(len(rows)), np.arange(count)
    point, slack = free, _SLACK * np.abs(Z @ (inverse @ free).reshape(count, width).T).max()
    for round_ in range(_MOST_ROUNDS):
        amounts, fell = _lower(gram, -normals @ point, amounts)
        kept = amounts > 0
        blocks, rows, amounts, walls = blocks[kept], rows[kept], amounts[kept], walls[kept]
        normals, gram = normals[kept], gram[kept][:, kept]
        point = free + amounts @ normals
        weights = (inverse @ point).reshape(count, width)
        heights = (weights @ Z.T) * sides
        heights[blocks, rows] = 0
        worst = heights.argmin(axis=1)
        # As many walls as dimensions pin a block at 0, and what is left of it is rounding.
        new = np.flatnonzero(
            (heights[each, worst] < -slack) & (np.bincount(blocks, minlength=count) < width)
        )
        if len(new) == 0 or (round_ > 0 and not fell) or round_ == _MOST_ROUNDS - 1:
            break
        added, added_walls = unit_normals(new, worst[new])
        across = added @ normals.T
        gram = np.vstack([np.hstack([gram, across.T]), np.hstack([across, _gram(added)])])
        blocks, rows = np.concatenate([blocks, new]), np.concatenate([rows, worst[new]])
        normals, walls = np.vstack([normals, added]), np.vstack([walls, added_walls])
        amounts = np.concatenate([amounts, np.zeros(len(new))])
    pushes = np.zeros((count, width))
    np.add.at(pushes, blocks, amounts[:, None] * walls)
    return weights, pushes, Face(inverse, blocks, rows, normals, gram)


def _inverse_root(system: Host) -> Host:
    """L⁻ᵀ. Where rounding has made the system indefinite, its diagonal is raised a little."""
    lower, failed = lapack.dpotrf(system, lower=True)
    for share in 10.0 ** np.arange(-14, 1, 2):
        if not failed:
            break
        lower, failed = lapack.dpotrf(system + np.diag(share * np.diag(system)), lower=True)
    return lapack.dtrtri(lower, lower=True)[0].T


def _gram(normals: Host) -> Host:
    return normals @ normals.T + 8 * EPS * np.eye(len(normals))


def _lower(gram: Host, descent: Host, amounts: Host) -> tuple[Host, bool]:
    """Newton's step for the amounts λ ≥ 0, and whether it lowered the dual's value.

    It goes as far as the first amount to reach 0, holds that there, and carries on.
    """
    count = len(amounts)
    lower, failed = lapack.dpotrf(gram, lower=True)
    if failed or count == 0:
        return amounts, False
    now, goal = amounts, amounts + lapack.dpotrs(lower, descent, lower=True)[0]
    free, held = np.ones(count, bool), np.empty((count, count))
    for k in range(count):
        if len(negative := np.flatnonzero(free & (goal < 0))) == 0:
            break
        shares = now[negative] / (now[negative] - goal[negative])
        first, now = negative[shares.argmin()], np.maximum(now + shares.min() * (goal - now), 0)
        # The inverse's column, given those already held, saves factorising again.
        column = lapack.dpotrs(lower, np.arange(count) == first, lower=True)[0]
        column -= held[:k, first] @ held[:k]
        free[first] = False
        if column[first] <= 0:
            goal = now
            break
        goal -= column * (goal[first] / column[first])
        held[k] = column / np.sqrt(column[first])
    moved = np.where(free, goal, 0)
    step = moved - amounts
    return moved, bool(step @ (descent - gram @ step / 2) > 0)
