"""Gaussian noise that was cut off at limits, as a picture's is at black and white."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from shrinkage._core.base.arrays import Host

Limits = tuple[float, float]

_GRID = 1024


@dataclass(frozen=True)
class Clipping:
    """`deviation` is the noise's before it was clipped, for each channel: the last axis."""

    limits: Limits
    deviation: Host

    def moments(self, values: Host) -> tuple[Host, Host]:
        """The mean and the variance of each value, once noise is added and clipped."""
        low, high = ((limit - values) / self.deviation for limit in self.limits)
        below, above = ndtr(low), ndtr(-high)
        at_low, at_high = (np.exp(-(end**2) / 2) / np.sqrt(2 * np.pi) for end in (low, high))
        shift = low * below + high * above + at_low - at_high
        inside = 1 - below - above + low * at_low - high * at_high
        square = low**2 * below + high**2 * above + inside
        return values + self.deviation * shift, self.deviation**2 * (square - shift**2)

    def undo(self, means: Host) -> Host:
        """The values that have these means. Averaging alone would leave black grey."""
        (low, high), result = self.limits, np.empty_like(means)
        near = np.linspace(0, np.minimum(8 * self.deviation, (high - low) / 2), _GRID)
        grids = np.r_[low + near, high - near[-2::-1]]
        for k, (grid, curve) in enumerate(zip(grids.T, self.moments(grids)[0].T, strict=True)):
            result[..., k] = np.interp(means[..., k], curve, grid)
        return result

    def share_left(self, means: Host) -> Host:
        """The share of the deviation that survives, in cells of these means."""
        variances = self.moments(self.undo(means))[1].reshape(-1, len(self.deviation))
        return variances.mean(axis=0) ** 0.5 / self.deviation

    def completed(self, cells: Host, estimates: Host, rng: np.random.Generator) -> Host:
        """With each cell on a limit redrawn from beyond it, as if it had never been clipped."""
        result = cells.copy()
        for limit, side in zip(np.array(self.limits, cells.dtype), (1, -1), strict=True):
            places = np.nonzero(cells == limit)
            centres, deviations = estimates[places], self.deviation[places[-1]]
            chances = ndtr(side * (limit - centres) / deviations) * (1 - rng.random(len(centres)))
            drawn = centres + side * deviations * ndtri(chances)
            result[places] = np.where(np.isfinite(drawn), drawn, limit)
        return result
