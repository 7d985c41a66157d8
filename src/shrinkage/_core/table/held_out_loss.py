"""The held-out loss of kernel ridge on one block of rows, and its gradient by their positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.distances import distance_slopes, pairwise
from shrinkage._core.kernel.inverse import KernelInverse
from shrinkage._core.kernel.kernels import SINGLE_FLOOR, Radial

# From this many rows float32 halves the time, and from this strength it has digits enough.
_SINGLE_ROWS = 200
_SINGLE_ALPHA = 2e-3


@dataclass(frozen=True)
class Slopes:
    """A loss, and its gradients by the held-out residuals and by its own settings."""

    value: float
    by_residual: Host
    by_setting: Host


def log_squares(residuals: Host, rows: Rows, settings: Host) -> Slopes:
    """The negative log likelihood of Gaussian errors of unknown size. It has no settings.

    Targets are seldom independent, so t of them count as √t.
    """
    weighted = rows.all_weights[:, None] * residuals
    squares = float(np.sum(weighted * residuals)) + 1e-14 * len(rows) + TINY
    size = len(rows) * residuals.shape[1] ** 0.5
    return Slopes(size / 2 * np.log(squares), size * weighted / squares, 0 * settings)


def log_loss(residuals: Host, rows: Rows, settings: Host) -> Slopes:
    """Of a softmax of the held-out scores. Its settings are a log sharpness and an offset each.

    Unlike the squared error, it does not mind a score that overshoots on the right side.
    """
    sharpness, scores = 3 * np.exp(settings[0]), rows.Y - residuals
    logs, weights = log_softmax(sharpness * scores + settings[1:], axis=1), rows.all_weights
    excess = weights[:, None] * (np.exp(logs) - rows.Y)
    by_setting = np.r_[sharpness * np.sum(excess * scores), excess.sum(axis=0)]
    return Slopes(-float(weights @ np.sum(rows.Y * logs, axis=1)), -sharpness * excess, by_setting)


def held_out_gradient(
    rows: Rows,
    radial: Radial,
    alpha: float,
    tests: Sequence[Host] | None,
    loss_of: Callable[[Host, Rows], Slopes],
) -> tuple[Slopes, Host, float]:
    """The loss, and its gradients by the points rows.X and by log α.

    Each of `tests` is held out in turn, or else each row. With A = G̃Y, a set's residuals are
    E = G̃ₛₛ⁻¹Aₛ. With V = G̃ₛₛ⁻¹ ∂loss/∂E, the loss changes by ⟨Σₛ G̃·ₛ V (G̃·ₛE − A)ᵀ, dK⟩.
    """
    count, roots = len(rows), rows.root_weights[:, None]
    dtype = np.float32 if count >= _SINGLE_ROWS and alpha >= _SINGLE_ALPHA else np.float64
    points = rows.X.astype(dtype) if radial.power == 1 else rows.X - rows.X.mean(axis=0)
    distances = pairwise(points, points, radial.power).astype(dtype, copy=False)
    matrix = radial.value(distances)
    decay = np.array(radial.decay(distances, matrix))
    if dtype == np.float32:
        matrix.clip(SINGLE_FLOOR, 1, out=matrix)
    if rows.weights is not None:
        products = (roots * roots.T).astype(dtype)
        matrix, decay = matrix * products, decay * products
    inverse = KernelInverse.of(matrix, alpha, roots[:, 0].astype(dtype)).dense()
    dual = inverse @ rows.centred_targets().astype(dtype)

    if tests is None:
        diagonal = inverse.diagonal()[:, None]
        errors = dual / diagonal
        loss = loss_of(errors / roots, rows)
        pulls = (loss.by_residual / roots / diagonal).astype(dtype)
        sensitivity = (inverse * np.sum(pulls * errors, axis=1)) @ inverse
        reach = inverse @ pulls / 2
        sensitivity -= np.hstack([reach, dual]) @ np.hstack([dual, reach]).T
    else:
        held, systems = np.concatenate(tests), [inverse[np.ix_(test, test)] for test in tests]
        errors = [
            np.linalg.solve(system, dual[test]) for system, test in zip(systems, tests, strict=True)
        ]
        loss = loss_of(np.vstack(errors) / roots[held], rows[held])
        pulls = np.split(loss.by_residual / roots[held], np.cumsum([len(test) for test in tests]))
        left, right = [], []
        for test, system, error, pull in zip(tests, systems, errors, pulls, strict=False):
            left.append(inverse[:, test] @ np.linalg.solve(system, pull).astype(dtype) / 2)
            right.append(inverse[:, test] @ error - dual)
        sensitivity = np.hstack(left + right) @ np.hstack(right + left).T

    by_alpha = alpha * float(np.trace(sensitivity))
    sensitivity *= decay
    return loss, -2 * distance_slopes(points, sensitivity, radial.power), by_alpha
