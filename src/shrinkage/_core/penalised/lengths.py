"""Newton's method on the lengths of the groups, for a penalty α Σ‖W_g‖.

‖W_g‖ is the least (‖W_g‖²/ℓ + ℓ)/2 over ℓ ≥ 0. For fixed lengths ℓ the problem is a ridge fit,
whose value is smooth and convex in them, with slopes α(1 − pull_g²)/2. Newton's method on the
lengths reaches exact zeros, and is not slowed by correlated or badly scaled columns as coordinate
descent is. All this still holds if each W_g is confined to a cone.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shrinkage._core.base.arrays import TINY, Array, Host

FEWEST_ENTRANTS = 10
_DAMPINGS = 10.0 ** np.array([-12, -9, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6])


@dataclass(frozen=True)
class Standing:
    """Each group's ‖W_g‖ and pull, a feasible dual point, and the relative gap that it leaves.

    A group at 0 with a pull above 1 should enter.
    """

    norms: Host
    pulls: Host
    dual: Array
    gap: float


class Ridges(Protocol):
    """The ridge fits of one problem. A point is such a fit, and keeps its `lengths`."""

    def fit(self, alpha: float, lengths: Host) -> Any: ...

    def assess(self, alpha: float, point: Any) -> Standing: ...

    def hessian(self, point: Any, working: Host) -> Host:
        """Of the value, in the lengths of the `working` groups."""

    def step(self, hessian: Host, descent: Host, now: Host) -> Host:
        """Where Newton's step leads, among lengths ≥ 0."""

    def falls(self, alpha: float, point: Any, moved: Any) -> bool:
        """Whether the value is lower at `moved`."""


def minimise(
    ridges: Ridges, alpha: float, lengths: Host, tol: float, max_iter: int
) -> tuple[Any, Standing, int]:
    """The last point, its standing, and the number of steps."""
    point, step, damping = ridges.fit(alpha, lengths), 0, 0
    while True:
        step += 1
        standing = ridges.assess(alpha, point)
        if standing.gap <= tol or step >= max_iter:
            break
        if (moved := _improve(ridges, alpha, point, standing.pulls, max(damping - 2, 0))) is None:
            break
        point, damping = moved
    return point, standing, step


def _improve(
    ridges: Ridges, alpha: float, point: Any, pulls: Host, first: int
) -> tuple[Any, int] | None:
    """A Newton step, damped until the value falls. None if rounding allows no fall."""
    active = np.flatnonzero(point.lengths)
    entrants = np.flatnonzero((point.lengths == 0) & (pulls > 1))
    entrants = entrants[np.argsort(-pulls[entrants])][: max(FEWEST_ENTRANTS, len(active))]
    working = np.union1d(active, entrants)
    if len(working) == 0:
        return None
    hessian = ridges.hessian(point, working)
    units = np.maximum(np.diag(hessian), TINY) ** -0.5
    hessian, descent = hessian * units * units[:, None], alpha * (pulls[working] ** 2 - 1) / 2
    for position in range(first, len(_DAMPINGS)):
        damped = hessian + _DAMPINGS[position] * np.eye(len(working))
        lengths, now = point.lengths.copy(), point.lengths[working] / units
        lengths[working] = units * ridges.step(damped, units * descent, now)
        moved = ridges.fit(alpha, lengths)
        if ridges.falls(alpha, point, moved):
            return moved, position
    return None


def bounded_step(hessian: Host, descent: Host, now: Host) -> Host:
    """Where Newton's step leads, with each entry that would turn negative held at 0."""
    free = np.ones(len(now), bool)
    while True:
        result, rows = np.zeros(len(now)), hessian[free]
        pull = descent[free] + rows @ np.where(free, 0, now)
        result[free] = now[free] + np.linalg.solve(rows[:, free], pull)
        if not (negative := result < 0).any():
            return result
        # Entrants go first: a wrong one can push an entry that belongs below zero.
        entrants = negative & (now == 0)
        free &= ~(entrants if entrants.any() else negative)
