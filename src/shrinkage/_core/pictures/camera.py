"""Telling whether the camera moved between two frames, by phase correlation."""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from shrinkage._core.base.arrays import Host, evenly
from shrinkage._core.pictures.frames import cell_size, reduced


def _shifted(one: Host, other: Host) -> bool:
    """Whether two grey patches match clearly, and much better when shifted than in place."""
    window = np.outer(*(np.hanning(side) for side in one.shape))
    first, second = (fft.rfft2((patch - patch.mean()) * window) for patch in (one, other))
    cross = first * second.conj()
    # Phases ignore the light. The damping keeps noise in empty frequencies from having a say.
    damping = 2 * np.median(np.abs(cross))
    if damping == 0:
        return False
    match = fft.irfft2(cross / (np.abs(cross) + damping), one.shape)
    return bool(match.max() > max(7 * match.std(), 1.5 * match[0, 0]))


def has_moved(one: Host, other: Host) -> bool:
    """An object shifts one part of the picture; the camera shifts three quarters or more."""
    if min(one.shape[:2]) < 32:
        return False
    size = min(cell_size((*one.shape[:2], 1), 80_000), min(one.shape[:2]) // 32)
    first, second = (reduced(frame, size).mean(axis=2, dtype=float) for frame in (one, other))
    halves = [(slice(side // 2), slice(side // 2, None)) for side in first.shape]
    quarters = [(rows, columns) for rows in halves[0] for columns in halves[1]]
    return sum(_shifted(first[quarter], second[quarter]) for quarter in quarters) >= 3


def camera_moves(frames: Sequence[Host]) -> bool:
    """Neighbouring frames show a shake or a fast pan, and distant ones a drift or a knock."""
    marks = evenly(len(frames), 9)
    pairs = {(mark - 1, mark) for mark in marks[1:]} | {(0, mark) for mark in marks[1:]}
    pairs |= {(marks[k], marks[k + 1]) for k in range(len(marks) - 1)}
    return sum(has_moved(frames[one], frames[other]) for one, other in pairs) >= 2
