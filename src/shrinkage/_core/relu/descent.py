"""Good patterns to sample: those of an ordinary network after a quick descent.

On many rows a pattern's cone is so narrow that random gates act as fixed random features.
"""

import numpy as np
from scipy.optimize import minimize

from shrinkage._core.base.arrays import TINY, Host, column_squares, row_squares
from shrinkage._core.relu.cones import Design

_STEPS = 150
_CANDIDATES = 4
_ASCENTS = 4
# A unit whose output is below this share of the residual has died.
_DEAD = 1e-3
_NUDGE = 1e-4


def random_gates(design: Design, count: int, rng: np.random.Generator) -> Host:
    """Units (count × d) whose kinks pass among the rows, whatever the columns' scales."""
    Z, spreads = design.Z, np.sqrt(column_squares(design.Z))
    points = Z / spreads
    gates, through = rng.standard_normal((count, Z.shape[1])), rng.integers(len(Z), size=(2, count))
    # Faint axes cost more in weight decay, so most gates lean away from them.
    gates *= (spreads / spreads.max()) ** rng.random((count, 1))
    level = points.sum(axis=0)  # The unit that is 1 on every row, as Z's columns are orthogonal.
    heights = np.sum(gates * (points[through[0]] + points[through[1]]), axis=1) / 2
    jitter = 0.1 * rng.standard_normal(count) * np.sqrt(row_squares(gates) / len(Z))
    gates += (jitter - heights)[:, None] * level
    return gates / spreads


def pulling(design: Design, residual: Host, count: int, rng: np.random.Generator) -> Host:
    """Units near local maxima of |relu(Zu)·residual|/‖u‖: the first that weight decay lets in."""
    gates, Z = random_gates(design, count, rng), design.Z
    pulls = (-1.0) ** np.arange(count)[:, None] * (design.roots * residual)
    for _ in range(_ASCENTS):
        gates = _unit(((gates @ Z.T > 0) * pulls) @ Z)
    return gates


def descend(
    design: Design, target: Host, alpha: float, units: Host, amounts: Host, rng: np.random.Generator
) -> tuple[Host, Host]:
    """Lowers ½‖Σ amountⱼ relu(Zuⱼ) − y‖² + α Σ|amountⱼ|, over units uⱼ of length 1.

    Dead units start afresh. Those that are dead at the end have an amount of 0.
    """
    residual, alive = _standing(design, target, units, amounts)
    # A solved unit has rows exactly on its kink, and rounding must not choose their sides.
    units, amounts = units * (1 + _NUDGE * rng.standard_normal(units.shape)), amounts.copy()
    if not alive.all():
        units[~alive], amounts[~alive] = _newcomers(design, residual, alpha, (~alive).sum(), rng)
    if residual.any():
        units, amounts = _quasi_newton(design, target, alpha, units, amounts)
    return units, amounts * _standing(design, target, units, amounts)[1]


def _unit(gates: Host) -> Host:
    return gates / (np.sqrt(row_squares(gates))[:, None] + TINY)


def _outputs(design: Design, units: Host) -> Host:
    return design.centred(np.maximum(units @ design.Z.T, 0) * design.roots)


def _standing(design: Design, target: Host, units: Host, amounts: Host) -> tuple[Host, Host]:
    """The residual, and which units are alive."""
    outputs = _outputs(design, units)
    residual = target - amounts @ outputs
    return residual, amounts**2 * row_squares(outputs) > _DEAD**2 * (residual @ residual)


def _newcomers(
    design: Design, residual: Host, alpha: float, count: int, rng: np.random.Generator
) -> tuple[Host, Host]:
    """A few units that the residual pulls hardest, and the random ones that follow it best."""
    drawn = _unit(random_gates(design, _CANDIDATES * count, rng))
    units = np.vstack([pulling(design, residual, 8, rng), drawn])
    outputs = _outputs(design, units)
    pulls, squares = outputs @ residual, row_squares(outputs) + TINY
    gains = pulls**2 / squares
    gains[np.argsort(-np.abs(pulls))[: -(-count // 8)]] = np.inf
    best = np.argsort(-gains)[:count]
    # No unit starts out costing more in weight decay than it explains.
    amounts = pulls[best] / squares[best] * np.minimum(np.abs(pulls[best]) / alpha, 1)
    return units[best], amounts / count


def _quasi_newton(
    design: Design, target: Host, alpha: float, units: Host, amounts: Host
) -> tuple[Host, Host]:
    """L-BFGS on the network with weight decay, in units where all its curvatures are near 1."""
    weighted, size = design.roots[:, None] * design.Z, np.linalg.norm(target)
    spreads = np.sqrt(column_squares(weighted))
    typical = np.median(spreads)
    decay, y = alpha / (size * typical), target / size
    stretch = ((spreads / typical) ** 2 + 10 * decay) ** -0.5
    points = np.ascontiguousarray((weighted * (stretch / typical)).T)
    count, roots = len(units), np.sqrt(np.abs(amounts) * typical / size)

    def value_and_slopes(flat: Host) -> tuple[float, Host]:
        first, second = flat[count:].reshape(count, -1), flat[:count]
        gates = (first @ points > 0).astype(float)
        misfit = design.centred(np.einsum("ij,ij->j", (first.T * second) @ gates, points)) - y
        pulls, decayed = gates @ (points * misfit).T, decay * stretch**2 * first
        value = misfit @ misfit + np.vdot(first, decayed) + decay * second @ second
        outer = np.einsum("ij,ij->i", pulls, first) + decay * second
        return value / 2, np.concatenate([outer, (second[:, None] * pulls + decayed).ravel()])

    start = np.concatenate([np.sign(amounts) * roots, (roots[:, None] * units / stretch).ravel()])
    options = {"maxiter": _STEPS, "maxfun": 2 * _STEPS, "ftol": 1e-6 * decay, "gtol": 0}
    flat = minimize(value_and_slopes, start, jac=True, method="L-BFGS-B", options=options).x
    first = flat[count:].reshape(count, -1) * stretch
    norms = np.sqrt(row_squares(first))
    return first / (norms[:, None] + TINY), flat[:count] * norms * size / typical
