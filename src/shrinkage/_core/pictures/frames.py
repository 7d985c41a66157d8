"""Operations on pictures. A frame is height × width × channels; a cell is a square of pixels."""

import math
from functools import reduce

import numpy as np
from scipy import ndimage

from shrinkage._core.base.arrays import Host

# Foreground must differ from the background by this many times the typical error of a pixel,
_NOISE_MULTIPLE = 4.0
# by this share of what the foreground differs by on average, and by this share of the contrast.
_FOREGROUND_SHARE = 0.25
_CONTRAST_SHARE = 0.02


def cell_size(shape: tuple[int, ...], most_values: int) -> int:
    """The smallest side of a cell that reduces a frame to `most_values` numbers."""
    height, width, channels = shape
    size = 1
    while math.ceil(height / size) * math.ceil(width / size) * channels > most_values:
        size += 1
    return size


def in_cells(frames: Host, size: int) -> Host:
    """… × H × W × C as … × h × size × w × size × C. The last cells repeat the edge's pixels."""
    *leading, height, width, channels = frames.shape
    if height % size or width % size:
        margins = [(0, 0)] * len(leading) + [(0, -height % size), (0, -width % size), (0, 0)]
        frames = np.pad(frames, margins, mode="edge")
    return frames.reshape(*leading, -(-height // size), size, -(-width // size), size, channels)


def reduced(frame: Host, size: int) -> Host:
    """The float32 mean of each cell."""
    bands = in_cells(frame, size).sum(axis=1, dtype=np.float32)
    return reduce(np.add, (bands[:, :, column] for column in range(size))) / size**2


def difference(frame: Host, background: Host) -> Host:
    """The largest difference in any channel, averaged over a small neighbourhood of each pixel."""
    distance = np.abs(np.subtract(frame, background, dtype=np.float32))
    largest = distance[..., 0]
    for channel in range(1, distance.shape[-1]):  # Much faster than max over a short last axis.
        largest = np.maximum(largest, distance[..., channel])
    reach = max(1, round(math.sqrt(largest.size) / 280))
    return ndimage.uniform_filter(largest, 2 * reach + 1)


def thresholds(differences: Host, contrast: float) -> Host:
    """For each pixel, the difference above which it is foreground, from n × H × W differences."""
    sample = differences.ravel()[:: differences.size // 2**20 | 1]
    level = max(_NOISE_MULTIPLE * float(np.median(sample)), _CONTRAST_SHARE * contrast)
    while (sample := sample[sample > level]).size:
        if (higher := _FOREGROUND_SHARE * float(sample.mean())) <= 1.01 * level:
            break
        level = higher
    # Leaves and water never rest. The lower quartile sees that, yet overlooks heavy traffic.
    quartile = len(differences) // 4
    restless = np.partition(differences, quartile, axis=0)[quartile]
    return np.maximum(_NOISE_MULTIPLE * restless, level)


def as_pixels(values: Host, dtype: np.dtype) -> Host:
    if dtype.kind == "f":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(values), limits.min, limits.max).astype(dtype)
