"""The deviation of white noise in pictures and signals, from their weakest directions."""

import numpy as np
from scipy.special import chdtri

from shrinkage._core.base.arrays import TINY, Host, evenly, row_squares
from shrinkage._core.base.linalg import smaller_gram
from shrinkage._core.pictures import patches
from shrinkage._core.pictures.clipping import Limits

_PATCH_AREA, _SAMPLES_PER_CELL = 49, 6
_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 10, 2000, 500
# Overlapping patches spread the noise's values a little past Marchenko and Pastur's edge.
_EDGE = 1.1
_MOST_SIGNAL = 0.85
_FACTOR_STEPS, _WILD = 50, 6
# A channel with less noise would pass for a direction in which all are free of it.
_SILENT = 1e-4


def floor(matrix: Host) -> float:
    """What is left once the directions that stand above the noise are gone. Signal can only add."""
    centred = matrix - matrix.mean(axis=0, dtype=np.float64)
    fewer, more = sorted((len(centred) - 1, centred.shape[1]))
    if fewer == 0:
        return 0.0
    values = np.maximum(np.linalg.eigvalsh(smaller_gram(centred))[::-1][:fewer], 0)
    ranks = np.arange(int(_MOST_SIGNAL * fewer) + 1)
    variances = np.cumsum(values[::-1])[::-1][ranks] / ((fewer - ranks) * (more - ranks))
    below = values[ranks] <= _EDGE * variances * (fewer**0.5 + more**0.5) ** 2
    return float(variances[below.argmax() if below.any() else -1] ** 0.5)


def _typical(rows: Host) -> Host:
    """Without the patches that are too rough for noise, as at a sharp peak, or quite flat."""
    varying = rows[np.ptp(rows, axis=1) > 0]
    if len(varying) <= 2 * rows.shape[1]:
        return rows
    rows, weak = varying, -(-rows.shape[1] // 2)
    ceiling = 2 * chdtri(weak, 1e-4) / chdtri(weak, 0.5)
    for _ in range(3):
        centred = rows - rows.mean(axis=0, dtype=np.float64)
        energies = row_squares(centred @ np.linalg.eigh(centred.T @ centred)[1][:, :weak])
        kept = energies <= ceiling * np.median(energies)
        if kept.all() or kept.sum() <= 2 * rows.shape[1]:
            break
        rows = rows[kept]
    return rows


def own_deviations(pictures: Host) -> Host:
    """Of each channel by itself. The pictures are n × height × width × channels."""
    most = pictures[..., 0].size // _SAMPLES_PER_CELL
    size = patches.fitting(pictures.shape[1], pictures.shape[2], min(_PATCH_AREA, max(most, 2)))
    each = (patches.sample(pictures[..., [k]], size) for k in range(pictures.shape[3]))
    return np.array([floor(_typical(rows)) for rows in each])


def deviations(pictures: Host) -> Host:
    """One for each channel, of standardised pictures."""
    count, height, width, channels = pictures.shape
    if height * width == 1:
        return _unexplained(pictures.reshape(count, channels))
    units, most = own_deviations(pictures), count * height * width // _SAMPLES_PER_CELL
    # What looks like noise from close by may be the same in all channels, or in all rows.
    live = units > _SILENT
    whitened, shares = pictures[..., live] / units[live], [1.0]
    if live.sum() > 1:
        size = patches.fitting(height, width, min(3 * _PATCH_AREA, most) // channels)
        shares.append(floor(patches.sample(whitened, size)))
    if live.any() and count >= _FEWEST_ROWS:
        rows = whitened.reshape(count, -1)[evenly(count, _MOST_ROWS)]
        columns = np.random.default_rng(0).permutation(rows.shape[1])[:_MOST_COLUMNS]
        shares.append(floor(rows[:, columns]))
    return units * min(shares)


def _unexplained(rows: Host) -> Host:
    """Each column's own deviation in a factor model, which is at most that given the others."""
    offsets = np.abs(rows - np.median(rows, axis=0))
    tame = (offsets <= _WILD * np.quantile(offsets, 0.9, axis=0)).all(axis=1)
    rows = rows[tame] if tame.mean() > 0.9 else rows
    count, width = rows.shape
    covariance = np.atleast_2d(np.cov(rows.T)) + 1e-10 * np.eye(width)
    variances = most = 1 / np.diag(np.linalg.inv(covariance))
    edge = _EDGE * (1 + (width / count) ** 0.5) ** 2
    for _ in range(_FACTOR_STEPS):
        whitened = covariance / np.sqrt(np.outer(variances, variances))
        values, vectors = np.linalg.eigh(whitened)
        shared = vectors**2 @ np.where(values > edge, values - 1, 0)
        variances = np.clip(variances * (np.diag(whitened) - shared), most / 100, most)
    return variances**0.5


def with_noise(pictures: Host, deviation: Host, limits: Limits | None, seed: int) -> Host:
    drawn = np.random.default_rng(seed).standard_normal(pictures.shape, np.float32)
    noisy = pictures + drawn * deviation.astype(np.float32)
    return noisy.clip(*limits) if limits else noisy


def matching(clean: Host, observed: Host, limits: Limits | None) -> Host:
    """The noise that would give `clean` the deviations `observed`, clipping and texture and all."""
    own, deviation = deviations(clean) ** 2, observed
    wanted = np.maximum(observed**2 - own, (observed / 10) ** 2)
    for _ in range(4):
        found = deviations(with_noise(clean, deviation, limits, seed=0)) ** 2 - own
        deviation = deviation * np.clip(wanted / np.maximum(found, TINY), 0.25, 4) ** 0.5
    return deviation
