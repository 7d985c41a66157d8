"""Views of ordered columns that read as one curve: its derivatives, and its shape alone."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from shrinkage._core.base.arrays import TINY, Host

_FEWEST_CHANNELS = 20
_SAMPLE_ROWS = 2000
# Neighbouring channels of a curve typically correlate at least this well.
_SMOOTH = 0.9
# A curve ends where neighbours correlate less than this, or differ this much in their spread.
_BREAK, _JUMP = 0.3, 5.0


@dataclass(frozen=True)
class Channels:
    """The features at `positions`, which had `centres` taken off and were divided by `scales`."""

    positions: Host
    centres: Host
    scales: Host

    def curves(self, X: Host) -> Host:
        return X[:, self.positions] * self.scales + self.centres


def find_channels(X: Host, candidates: Host, centres: Host, scales: Host) -> Channels | None:
    """Among standardised features, the longest run of `candidates` that changes smoothly."""
    if len(candidates) < _FEWEST_CHANNELS:
        return None
    sample = X[:: len(X) // _SAMPLE_ROWS + 1, candidates]
    sample = sample - sample.mean(axis=0)
    sample /= np.maximum(sample.std(axis=0), TINY)
    correlations = np.mean(sample[:, 1:] * sample[:, :-1], axis=0)
    jumps = np.abs(np.diff(np.log(scales[candidates])))
    ends = np.flatnonzero((correlations < _BREAK) | (jumps > np.log(_JUMP))) + 1
    run = max(np.split(np.arange(len(candidates)), ends), key=len)
    if len(run) < max(_FEWEST_CHANNELS, len(candidates) / 4):
        return None
    levels = 1 + np.count_nonzero(np.diff(np.sort(sample[:, run], axis=0), axis=0), axis=0)
    if np.median(correlations[run[:-1]]) < _SMOOTH or np.median(levels) <= 2:
        return None
    return Channels(candidates[run], centres[candidates[run]], scales[candidates[run]])


@dataclass(frozen=True)
class View:
    """The `derivative` of each curve, smoothed over `width` channels, times `projection`, and
    then the other features.

    With `normalised`, each curve is first centred and divided by its own deviation (the standard
    normal variate), which removes differences of scatter and path length.
    """

    channels: Channels
    normalised: bool
    derivative: int
    width: float
    projection: Host

    def curves(self, X: Host) -> Host:
        curves = self.channels.curves(X)
        if self.normalised:
            curves -= curves.mean(axis=1, keepdims=True)
            curves /= np.maximum(
                curves.std(axis=1, keepdims=True), 1e-9 * self.channels.scales.max()
            )
        curves = np.diff(curves, self.derivative, axis=1)
        return gaussian_filter1d(curves, self.width, axis=1) if self.derivative else curves

    def apply(self, X: Host) -> Host:
        curves, others = self.curves(X), np.delete(X, self.channels.positions, axis=1)
        return np.hstack([np.dot(curves, self.projection), others])

    @property
    def name(self) -> str:
        curve = "standard normal variate" if self.normalised else "curve"
        return ("the ", "the slope of the ", "the curvature of the ")[self.derivative] + curve
