"""One bandwidth for each feature, and the strength, by maximising the marginal likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from shrinkage._core.base.arrays import (
    Host,
    as_float64,
    as_type_of,
    like,
    namespace,
    row_blocks,
    to_host,
)
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.distances import pairwise, weighted_column_sums
from shrinkage._core.kernel.inverse import KernelInverse
from shrinkage._core.kernel.kernels import SINGLE_FLOOR, Radial

# The prior deviation of a log bandwidth from the mean of them all.
PRIOR_DEVIATION = 1.0
_LOG_ALPHA_BOUNDS = (math.log(1e-7), math.log(1e3))
_LOG_BANDWIDTH_REACH = 7.0
_EVALUATIONS = 30
# From this many rows float32 halves the time, and from this strength it has digits enough.
_SINGLE_ROWS = 400
_SINGLE_ALPHA = 3e-3


@dataclass(frozen=True)
class Hyperparameters:
    bandwidth: Host
    alpha: float


def negative_log_evidence(
    rows: Rows, radial: Radial, bandwidth: Host, alpha: float
) -> tuple[float, Host, float]:
    """(t log det + t m log ⟨Y, G̃Y⟩)/2, for m = n − 1, with the signal's variance at its best.

    Also its derivatives by each log bandwidth and by log α: both are ⟨sensitivity, dK⟩/2, where
    sensitivity = t G̃ − t m AAᵀ/⟨Y, A⟩ and A = G̃Y.
    """
    xp, (count, targets) = namespace(rows.Y), rows.Y.shape
    points, Y = rows.X / like(bandwidth, rows.X), rows.centred_targets()
    # Units would shift the value by a constant, and could overflow float32.
    heaviest = float(xp.max(rows.all_weights))
    alpha, Y = alpha / heaviest, Y / (float(xp.max(xp.abs(Y))) or 1.0)
    single = count >= _SINGLE_ROWS and alpha >= _SINGLE_ALPHA and float(xp.max(abs(points))) < 1e12
    distances = pairwise(points, points, radial.power)
    matrix = xp.astype(distances, xp.float32) if single else distances
    roots, Y = as_type_of(rows.root_weights / heaviest**0.5, matrix), as_type_of(Y, matrix)
    decay, blocks = xp.empty_like(matrix), row_blocks(count, 4 * count, fewest=16)
    for block in blocks:
        values = radial.value(matrix[block, :])
        slopes = radial.decay(matrix[block, :], values)
        if single:
            values = xp.maximum(values, SINGLE_FLOOR)
        if rows.weights is not None:
            products = roots[block][:, None] * roots
            values, slopes = values * products, slopes * products
        matrix[block, :], decay[block, :] = values, slopes
    inverse = KernelInverse.of(matrix, alpha, roots if rows.intercept else None)
    dual = inverse.times(Y)
    fit, dimension = float(xp.sum(Y * dual)), count - rows.intercept
    if fit <= 0:
        return 0.0, np.zeros(len(bandwidth)), 0.0
    # Before the loop below, which reuses the memory of the factor.
    value = inverse.log_determinant() + dimension * math.log(fit)
    sensitivity, pull = inverse.dense(), dual * (dimension / fit)
    by_alpha = alpha * float(xp.sum(xp.linalg.diagonal(sensitivity)) - xp.sum(pull * dual))
    for block in blocks:
        sensitivity[block, :] -= xp.tensordot(pull[block, :], dual.T, axes=1)
        distances[block, :] = as_float64(sensitivity[block, :] * decay[block, :])
    by_bandwidth = radial.power * to_host(weighted_column_sums(points, distances, radial.power))
    return targets * value / 2, targets * by_bandwidth / 2, targets * by_alpha / 2


def learn_bandwidths(blocks: Sequence[Rows], radial: Radial, start: Host) -> Hyperparameters:
    """Rescale the bandwidths `start` to suit independent blocks of centred rows."""
    total = sum(len(block) for block in blocks)
    unit = sum(block.total_weight for block in blocks) / total
    blocks = [Rows(as_float64(b.X), b.Y, b.weights, b.intercept) for b in blocks]
    # The mean log bandwidth is a variable of its own: it is far better determined than the rest,
    # and L-BFGS converges much sooner when it can move alone.
    size = total * blocks[0].Y.shape[1]

    def unpack(variables: Host) -> Hyperparameters:
        logs = variables[1] + variables[2:]
        return Hyperparameters(start * np.exp(logs), unit * math.exp(variables[0]))

    def objective(variables: Host) -> tuple[float, Host]:
        trial, offsets = unpack(variables), variables[2:]
        parts = parallel_map(
            lambda block: negative_log_evidence(block, radial, trial.bandwidth, trial.alpha), blocks
        )
        value, by_bandwidth, by_alpha = (sum(terms) for terms in zip(*parts, strict=True))
        value += offsets @ offsets / (2 * PRIOR_DEVIATION**2)
        gradient = np.r_[
            by_alpha, np.sum(by_bandwidth), by_bandwidth + offsets / PRIOR_DEVIATION**2
        ]
        return value / size, gradient / size

    reach = (-_LOG_BANDWIDTH_REACH, _LOG_BANDWIDTH_REACH)
    result = minimize(
        objective,
        np.r_[math.log(0.05), np.zeros(len(start) + 1)],
        jac=True,
        method="L-BFGS-B",
        bounds=[_LOG_ALPHA_BOUNDS] + [reach] * (len(start) + 1),
        options={"maxfun": _EVALUATIONS - 1, "maxcor": 20, "ftol": 1e-5, "gtol": 1e-6},
    )
    return unpack(result.x)
