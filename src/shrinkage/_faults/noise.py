"""How a log's residuals behave where there is no fault: their size, and their memory."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from shrinkage._decomposition.robust_statistics import column_quantiles
from shrinkage._faults.baseline import MAD
from shrinkage._faults.offsets import LENGTHS, SHORTEST, Residuals, intervals

# Rule of thumb: nearer to 1, a fault would be known by its two edges alone.
_MAX_CORRELATION = 0.98
# Rule of thumb: the residuals are at least this share of what the baseline expects.
_LEAST_SCALE = 0.3
# Rule of thumb: a cell this many usual steps from the median of its neighbours is a spike.
_SPIKE_STEPS = 4.0
# Rules of thumb: a spread is measured on at least this many separate intervals, and averaged with a
# prior of so many from the other columns.
_FEWEST_INTERVALS, _PRIOR_INTERVALS = 8, 8
# Three quarters of a standard Gaussian lie within this distance of 0.
_THREE_QUARTERS = 1.15


@dataclass(frozen=True)
class Noise:
    """Each column's `centre` and `scale` of studentised residuals, and `correlation` over a `step`.

    Real residuals remember more than an autoregression does. So `spreads` (lengths × d) has the
    standard deviation that the statistic of a shift really has, at each of `LENGTHS`.
    """

    step: float
    centre: NDArray
    scale: NDArray
    correlation: NDArray
    spreads: NDArray

    @classmethod
    def of(cls, times: NDArray, studentised: NDArray, resolution: NDArray, step: float) -> "Noise":
        """From residuals with NaN in the faults. `resolution` is that of the readings."""
        centre = column_quantiles(studentised, 0.5)
        # Rounding leaves errors of half its step, however exact the other residuals are.
        rounding = np.minimum(resolution / 2, 1 / _LEAST_SCALE)
        scale = np.maximum(_robust_std(studentised - centre), np.maximum(rounding, _LEAST_SCALE))
        u = (studentised - centre) / scale
        adjacent = np.diff(times) < 1.5 * step
        sums, steps = (_robust_std((u[1:] + s * u[:-1])[adjacent]) ** 2 for s in (1, -1))
        correlation = np.clip((sums - steps) / np.maximum(sums + steps, 1e-12), 0, _MAX_CORRELATION)
        # Nor is a step to the next value a surprising jump.
        correlation = np.minimum(correlation, 1 - (rounding / scale) ** 2)
        noise = cls(step, centre, scale, correlation, np.ones((len(LENGTHS), len(scale))))
        return replace(noise, spreads=noise._spreads(times, u))

    def series(self, times: NDArray, u: NDArray, column: int) -> tuple[NDArray, Residuals] | None:
        """The rows at which `u` is neither missing nor a spike, and its values there."""
        rows, correlation = np.flatnonzero(~np.isnan(u)), self.correlation[column]
        if len(rows) >= SHORTEST:
            # A running median keeps the edges of a shift. SciPy 1.15's crashes on a 1-D array.
            medians = median_filter(u[rows, None], (SHORTEST + 1, 1), mode="mirror")[:, 0]
            jumps = np.abs(u[rows] - medians)
            rows = rows[jumps <= _SPIKE_STEPS * np.sqrt(2 - 2 * correlation)]
        if len(rows) < SHORTEST:
            return None
        steps = np.diff(times[rows], prepend=times[0]) / self.step
        return rows, Residuals(u[rows], steps, correlation)

    def spread(self, length: int, column: int) -> float:
        return float(np.interp(length, LENGTHS, self.spreads[:, column]))

    def _spreads(self, times: NDArray, u: NDArray) -> NDArray:
        logs, counts = np.zeros((2, *self.spreads.shape))
        measured = max(int(np.sum(len(u) >= _FEWEST_INTERVALS * LENGTHS)), 1)
        for j in range(u.shape[1]):
            if (found := self.series(times, u[:, j], j)) is None:
                continue
            rows, series = found
            first, stop = intervals(len(rows), LENGTHS[:measured])
            sizes = np.abs(series.statistics(first, stop, False))
            for k, part in enumerate(np.split(sizes, np.flatnonzero(np.diff(stop - first)) + 1)):
                quartile = np.partition(part, rank := 3 * len(part) // 4)[rank]
                logs[k, j] = np.log(max(quartile / _THREE_QUARTERS, 1))
                counts[k, j] = len(rows) / LENGTHS[k]
        prior = np.median(logs, axis=1, keepdims=True)
        spreads = np.exp((counts * logs + _PRIOR_INTERVALS * prior) / (counts + _PRIOR_INTERVALS))
        # Nothing shows that the mean of a longer interval is any steadier.
        growth = np.sqrt(LENGTHS[measured:] / LENGTHS[measured - 1])
        spreads[measured:] = growth[:, None] * spreads[measured - 1]
        return np.maximum.accumulate(spreads)


def _robust_std(centred: NDArray) -> NDArray:
    return (
        column_quantiles(np.abs(centred), 0.5) / MAD if len(centred) else np.ones(centred.shape[1])
    )
