"""Weighing denoisers against each other, with clean rows or without."""

from collections.abc import Callable, Sequence

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.pictures.noise_level import with_noise
from shrinkage._core.table.blend import blend_weights
from shrinkage._networks.examples import Noise

Denoise = Callable[[Host], Host]

MOST_TO_JUDGE = 2**19
_PROBE = 0.2


def misses(members: Sequence[Denoise], rows: Host, noise: Noise) -> Host:
    """Each member's errors in units of the noise, and last those of changing nothing.

    Without clean rows they are stand-ins: the squared length of any blend of them is Stein's
    unbiased estimate of its error, plus a constant.
    """
    deviation = noise.deviation.astype(np.float32)
    members = [*members, lambda rows: rows]

    def seen(points: Host) -> Host:
        return points.clip(*noise.limits).astype(np.float32) if noise.limits else points

    if not noise.inherent:
        noisy = seen(with_noise(rows, deviation, None, seed=1))
        outputs = (member(noisy) for member in members)
        return np.array([((output - rows) / deviation).ravel() for output in outputs], float)
    probe = np.random.default_rng(1).choice(np.array([-1, 1], np.float32), rows.shape)
    moved = rows + _PROBE * deviation * probe
    changes, slopes = np.zeros((len(members), rows.size)), np.zeros(len(members))
    for k, member in enumerate(members):
        here, there = ((member(seen(points)) - points) / deviation for points in (rows, moved))
        changes[k], slopes[k] = here.ravel(), np.sum((there - here) * probe, dtype=float) / _PROBE
    return changes + np.linalg.lstsq(changes @ changes.T, slopes, rcond=1e-10)[0] @ changes


def weigh(errors: Host) -> Host:
    return blend_weights(errors[..., None], np.ones(errors.shape[1]))
