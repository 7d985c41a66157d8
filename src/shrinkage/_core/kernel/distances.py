"""Distances that are sums over columns: squared Euclidean (power 2) and city-block (power 1)."""

import math

import numpy as np
from scipy.spatial.distance import cdist

from shrinkage._core.base.arrays import EPS, Array, Host, full, namespace, on_host, row_squares

# Beyond this squared length, expanding ‖s − t‖² into products leaves fewer than nine digits.
_EXPANSION_REACH = 1e6


def pairwise(S: Array, T: Array, power: int) -> Array:
    """Σⱼ |Sᵢⱼ − Tₖⱼ|^power, for points that have been centred together."""
    if power == 2:
        s_squares, t_squares = row_squares(S), row_squares(T)
        xp = namespace(S)
        if min(float(xp.max(s_squares)), float(xp.max(t_squares))) < _EXPANSION_REACH:
            return _expanded(S, T, s_squares, t_squares)
        if on_host(S):
            return cdist(S, T, "sqeuclidean")
    if on_host(S):
        from shrinkage._core.kernel.distance_loops import city_block

        distances = np.empty((len(S), len(T)), S.dtype)
        city_block(np.ascontiguousarray(S), np.ascontiguousarray(T.T), distances)
        return distances
    distances = full((S.shape[0], T.shape[0]), 0, S)
    for j in range(S.shape[1]):
        distances += abs(S[:, j, None] - T[:, j]) ** power
    return distances


def _expanded(S: Array, T: Array, s_squares: Array, t_squares: Array) -> Array:
    xp = namespace(S)
    # Taking the rounding error off makes equal points exactly 0 apart, as a square root needs.
    keep = 1 - 4 * math.sqrt(S.shape[1]) * EPS
    s_squares, t_squares = keep * s_squares[:, None], keep * t_squares[:, None]
    left = xp.concat([-2 * S, s_squares, xp.ones_like(s_squares)], axis=1)
    right = xp.concat([T, xp.ones_like(t_squares), t_squares], axis=1)
    distances = left @ right.T
    if on_host(distances):
        return distances.clip(0, np.inf, out=distances)
    return xp.clip(distances, min=0.0)


def weighted_column_sums(points: Array, weights: Array, power: int) -> Array:
    """Σᵢₖ weightsᵢₖ |pointsᵢⱼ − pointsₖⱼ|^power for each column j, for symmetric weights."""
    xp = namespace(points)
    if power == 2:
        spread = xp.sum(weights, axis=1)[:, None] * points - weights @ points
        return 2 * xp.sum(points * spread, axis=0)
    if on_host(points):
        from shrinkage._core.kernel.distance_loops import weighted_city_block

        sums = np.zeros(points.shape[1])
        weighted_city_block(np.ascontiguousarray(points.T), np.ascontiguousarray(weights), sums)
        return sums
    columns = xp.unstack(points, axis=1)
    return xp.stack([xp.sum(weights * abs(column[:, None] - column)) for column in columns])


def distance_slopes(points: Host, weights: Host, power: int) -> Host:
    """Σₖ weightsᵢₖ ∂ distance(i, k)/∂ pointᵢ, on the host.

    With power 1 it is left out at a coordinate of 0, which is where every warp is pinned.
    """
    if power == 2:
        weights = weights.astype(np.float64, copy=False)
        return 2 * (weights.sum(axis=1)[:, None] * points - weights @ points)
    from shrinkage._core.kernel.distance_loops import city_block_slopes

    slopes = np.empty(points.shape)
    city_block_slopes(np.ascontiguousarray(points.T), weights, slopes)
    return slopes
