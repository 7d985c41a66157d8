"""The best linear denoiser of patches, averaged over all the patches that hold a pixel."""

import math
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.pictures import patches
from shrinkage._core.pictures.clipping import Clipping
from shrinkage._core.pictures.patches import Size
from shrinkage._networks.examples import Noise
from shrinkage._networks.judging import MOST_TO_JUDGE, misses
from shrinkage._networks.linear_code import Principal

_HELD = 2**21
_MOST_AXES, _SAMPLES_PER_CELL = 1024, 6
_SIGNAL_PATCHES, _PICTURE_PATCHES = (2, 4, 8, 16, 32, 64, 128), (9, 25, 64)


@dataclass(frozen=True)
class PatchFilter:
    """It works in units of the noise's `deviation`, and then undoes any `clipping`.

    Unless it `is_local`, a patch is a whole picture.
    """

    size: Size
    is_local: bool
    deviation: Host
    mean: Host
    axes: Host
    shares: Host
    clipping: Clipping | None = None

    @classmethod
    def of(cls, pictures: Host, size: Size | None, noise: Noise) -> "PatchFilter":
        whole = pictures.shape[1], pictures.shape[2]
        rows = patches.sample(pictures, size or whole)
        rows = rows / noise.deviation.astype(rows.dtype).repeat(math.prod(size or whole))
        most = min(_MOST_AXES, max(8 * _HELD // rows.shape[1], 16))
        principal = Principal.of_rows(rows, None, most, seed=0)
        shares = principal.shares(0.0, Noise(np.ones(1), noise.inherent))
        kept = shares > 1e-3
        parts = principal.mean, principal.axes[kept], shares[kept]
        mean, axes, shares = (part.astype(np.float32) for part in parts)
        return cls(size or whole, size is not None, noise.deviation, mean, axes, shares)

    def predict(self, pictures: Host) -> Host:
        height, width = pictures.shape[1:3]
        lacking = max(self.size[0] - height, 0), max(self.size[1] - width, 0)
        scaled = pictures / self.deviation.astype(np.float32)
        scaled = np.pad(scaled, [(0, 0), (0, lacking[0]), (0, lacking[1]), (0, 0)], "symmetric")
        area = max(_HELD // len(self.mean), 16) if self.is_local else max(_HELD, height * width)
        done = patches.by_tiles(self._averaged, scaled, area, (self.size[0] - 1, self.size[1] - 1))
        done = done[:, :height, :width] * self.deviation.astype(np.float32)
        return self.clipping.undo(done) if self.clipping else done

    def _averaged(self, pictures: Host) -> Host:
        view = patches.windows(pictures, self.size)
        codes = (view.reshape(-1, len(self.mean)) - self.mean) @ self.axes.T * self.shares
        # With the patch's cells first, each is one block of memory to add.
        rebuilt = self.axes.T @ codes.T + self.mean[:, None]
        rebuilt = rebuilt.reshape(*view.shape[3:], *view.shape[:3])
        if not self.is_local:
            return rebuilt[..., 0, 0].transpose(3, 1, 2, 0)
        down, across = view.shape[1:3]
        sums = np.zeros((pictures.shape[3], *pictures.shape[:3]), pictures.dtype)
        counts = np.zeros(pictures.shape[1:3], pictures.dtype)
        for top, left in np.ndindex(self.size):
            sums[..., top : top + down, left : left + across] += rebuilt[:, top, left]
            counts[top : top + down, left : left + across] += 1
        return np.moveaxis(sums / counts, 0, -1)


def best_filter(pictures: Host, noise: Noise) -> PatchFilter | None:
    """Of the sizes of patch that there are enough pixels to learn."""
    _, height, width, channels = pictures.shape
    most = max(min(_MOST_AXES, pictures[..., 0].size // _SAMPLES_PER_CELL) // channels, 2)
    areas = _SIGNAL_PATCHES if height == 1 else _PICTURE_PATCHES
    sizes = {patches.fitting(height, width, min(area, most)) for area in areas} - {(1, 1)}
    if not (filters := [PatchFilter.of(pictures, size, noise) for size in sorted(sizes)]):
        return None
    some = patches.at_most(pictures, MOST_TO_JUDGE)
    errors = misses([each.predict for each in filters], some, noise)
    return filters[int(np.sum(errors[:-1] ** 2, axis=1).argmin())]
