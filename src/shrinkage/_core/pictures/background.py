"""The background of a run of frames from a fixed camera.

Robust PCA of the reduced frames finds how the background varies in time, and where the foreground
is. Each pixel's background is then a regression on those variations, over the frames that show it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shrinkage._core.base.arrays import Array, Host, evenly, spans
from shrinkage._core.base.certificate import Certificate
from shrinkage._core.base.devices import done_on
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.pictures.frames import cell_size, difference, in_cells, reduced, thresholds
from shrinkage._core.robust.pursuit import Split, pursue

SOLVED_VALUES = 21_000
_MOST_PICTURES = 24
_ROUGH_TOL = 1e-2
# A covered pixel counts for almost nothing, yet enough to settle one that is never uncovered.
_COVERED_WEIGHT = 1e-3


@dataclass(frozen=True)
class Background:
    """Frame i's background is offset + Σₖ coursesᵢₖ picturesₖ, for orthonormal `courses`."""

    offset: float
    courses: Host
    pictures: Host

    def at(self, position: int) -> Host:
        return self.offset + np.tensordot(self.courses[position], self.pictures, 1)


class Margin(NamedTuple):
    """A pixel's median difference from the background, and (H × W) where foreground begins."""

    typical: float
    threshold: Host


def most_pictures(shape: tuple[int, ...]) -> int:
    """Large frames get a lower rank, to keep the pictures within 256 MB."""
    return int(np.clip(2**26 // np.prod(shape), 3, _MOST_PICTURES))


def find_background(
    frames: Sequence[Host], tol: float, place: Array = None
) -> tuple[Background, Margin, Certificate]:
    """The background, how far frames stray from it, and the certificate of its robust PCA."""
    size = cell_size(frames[0].shape, SOLVED_VALUES)
    small = np.stack(parallel_map(lambda frame: reduced(frame, size), frames))
    offset = float(small.min())  # Under a large offset, any flat background would pass `tol`.
    small -= offset
    contrast = float(np.quantile(small.max(axis=(1, 2, 3)), 0.5))
    X = small.reshape(len(frames), -1)

    def pursued(observed: Host | None, tol: float) -> Split:
        return done_on(place, lambda arrays: pursue(*arrays, tol=tol), (X, observed))

    # A rough solution locates the foreground. With that taken out as gaps, its ghosts fade.
    gaps = _covered(small, pursued(None, max(tol, _ROUGH_TOL)), contrast)
    gaps &= gaps.mean(axis=0) < 0.9
    gaps &= gaps.mean(axis=(1, 2), keepdims=True) < 0.9
    observed = np.broadcast_to(~gaps[..., None], small.shape).reshape(X.shape)
    split = pursued(observed, tol)

    rank = min(len(split.values), most_pictures(frames[0].shape))
    values = split.values[:rank].astype(float)
    courses = (split.low_rank @ split.components[:rank].T) / split.values[:rank]
    deviation = 1.48 * size * float(np.median(np.abs(X - split.low_rank)[:: len(X) // 16 + 1]))
    ridge = deviation**2 * X.shape[1] / values**2
    weights = np.where(_covered(small, split, contrast), np.float32(_COVERED_WEIGHT), np.float32(1))
    background = Background(offset, courses, _regress(frames, offset, courses, weights, ridge))

    sample = evenly(len(frames), int(np.clip(2**26 // frames[0].size, 8, 40)))
    errors = np.stack(parallel_map(lambda i: difference(frames[i], background.at(i)), sample))
    threshold = thresholds(errors, contrast)
    if frames[0].dtype.kind != "f":
        threshold = np.maximum(threshold, 1)  # Less may be rounding.
    margin = Margin(float(np.median(errors[:, ::3, ::3])), threshold)
    return background, margin, split.certificate


def _covered(small: Host, split: Split, contrast: float) -> Host:
    """n × h × w: where the reduced frames show foreground."""
    pairs = zip(small, split.low_rank.reshape(small.shape), strict=True)
    errors = np.stack([difference(*pair) for pair in pairs])
    return errors > thresholds(errors[:: len(errors) // 64 + 1], contrast)


def _regress(
    frames: Sequence[Host], offset: float, courses: Host, weights: Host, ridge: Host
) -> Host:
    """Weighted ridge regression of every pixel on `courses`. A cell's pixels share weights."""
    count, rank = courses.shape
    height, width, channels = frames[0].shape
    size = cell_size(frames[0].shape, SOLVED_VALUES)
    pictures = np.empty((rank, height, width, channels), np.float32)
    products = (courses[:, :, None] * courses[:, None, :]).reshape(count, rank * rank)

    def solve(band: slice) -> None:
        rows = slice(band.start * size, band.stop * size)
        cells = in_cells(np.array([frame[rows] for frame in frames], np.float32), size)
        cells -= offset
        cells *= weights[:, band, None, :, None, None]
        _, down, _, across, _, _ = cells.shape
        moments = (courses.T @ cells.reshape(count, -1)).reshape(rank, *cells.shape[1:])
        moments = moments.transpose(1, 3, 0, 2, 4, 5).reshape(down * across, rank, -1)
        grams = (weights[:, band].reshape(count, -1).T @ products).reshape(-1, rank, rank)
        solved = np.linalg.solve(grams + np.diag(ridge), moments)
        solved = solved.reshape(down, across, rank, size, size, channels)
        whole = solved.transpose(2, 0, 3, 1, 4, 5).reshape(rank, down * size, -1, channels)
        pictures[:, rows] = whole[:, : height - rows.start, :width]

    if rank:
        parallel_map(solve, spans(weights.shape[1], 4096 // (size * width * channels)))
    return pictures
