"""What a denoiser must not see: spikes, and channels that only repeat others.

A spike has a flat spectrum, and would pass for noise everywhere. The noise of a repeated channel
would pass for signal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

from shrinkage._core.base.arrays import Host
from shrinkage._core.pictures import noise_level
from shrinkage._errors import InputError

# A spike stands out from its neighbours by these multiples of these quantiles of all cells.
_QUANTILES, _MULTIPLES = (0.68, 0.98), np.array([[8.0], [2.0]])
# What is new in a copy, as a share of its noise: if few channels are copies, and in any case.
_ROUNDED, _EXACT = 0.25, 0.01


@dataclass(frozen=True)
class Screen:
    """Each channel is the `free` ones @ `mixing` + `offset`, to within about `slack`.

    A cell further than its channel's `threshold` from its neighbours' median is a spike.
    """

    threshold: Host
    free: Host
    mixing: Host
    offset: Host
    slack: Host

    @classmethod
    def of(cls, pictures: Host) -> "Screen":
        channels = pictures.shape[3]
        threshold, free = np.full(channels, np.inf), np.arange(channels)
        if pictures.shape[1:3] != (1, 1):
            misses = np.abs(pictures - _medians(pictures)).reshape(-1, channels)
            bounds = (_MULTIPLES * np.quantile(misses, _QUANTILES, axis=0)).max(axis=0)
            threshold = np.where(bounds > 0, bounds, np.inf)
            free = _independent(_despiked(pictures, threshold)[0]) if channels > 1 else free
        if len(free) == channels:
            return cls(threshold, free, np.eye(channels), np.zeros(channels), threshold + np.inf)
        cells = pictures.reshape(-1, channels).astype(np.float64)
        centred = cells - (mean := cells.mean(axis=0))
        mixing = np.linalg.lstsq(centred[:, free], centred)[0]
        slack = (centred - centred[:, free] @ mixing).std(axis=0) + 1e-3 * centred.std(axis=0)
        return cls(threshold, free, mixing, mean - mean[free] @ mixing, slack)

    def passed(self, pictures: Host) -> tuple[Host, Host]:
        """The free channels with their spikes levelled, and where those were."""
        return _despiked(pictures[..., self.free], self.threshold[self.free])

    def require_copies(self, pictures: Host) -> None:
        if len(self.free) == pictures.shape[3]:
            return
        misses = pictures - pictures[..., self.free] @ self.mixing - self.offset
        allowed = 10 * self.slack + 1e-9 * np.abs(self.offset)
        if (np.abs(misses).mean(axis=(0, 1, 2)) > allowed).any():
            raise InputError(
                "The model learnt from data in which some columns or colours only repeat others, "
                "and here they do not. Run shrinkage denoise on these data."
            )


def _medians(pictures: Host) -> Host:
    height, width = pictures.shape[1:3]
    window = (1, 5) if height == 1 else (5, 1) if width == 1 else (3, 3)
    return median_filter(pictures, (1, *window, 1), mode="mirror")


def _despiked(pictures: Host, threshold: Host) -> tuple[Host, Host]:
    medians = _medians(pictures) if np.isfinite(threshold).any() else pictures
    spikes = np.abs(pictures - medians) > threshold
    return np.where(spikes, medians, pictures), spikes


def _independent(pictures: Host) -> Host:
    """The channels that hold more than a share of their noise that no earlier one has."""
    cells = pictures.reshape(-1, pictures.shape[3]).astype(np.float64)
    if len(cells) < 4 * cells.shape[1]:
        return np.arange(cells.shape[1])
    noise, free, shares = noise_level.own_deviations(pictures), list[int](), []
    left = np.cov(cells.T)
    for k in range(len(left)):
        shares.append(max(left[k, k], 0) ** 0.5 / noise[k] if noise[k] > 0 else 1.0)
        if shares[-1] > _ROUNDED:
            free.append(k)
            left = left - np.outer(left[k], left[k]) / (left[k, k] or 1.0)
    # Many near copies are sensors of one rough signal, whose own noise is what is new in them.
    return (
        np.array(free) if 2 * len(free) >= len(left) else np.flatnonzero(np.array(shares) > _EXACT)
    )
