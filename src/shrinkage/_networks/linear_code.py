"""The best linear autoencoder of some rows, from which a dense one starts."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.rows import unlabelled
from shrinkage._core.pca.fit import Keep, fit_pca
from shrinkage._networks.examples import Examples, Noise
from shrinkage._networks.starts import LinearMap

_MOST_TO_COMPRESS, _MOST_TO_DENOISE = 32, 128
_KEPT_SHARE = 0.99
# Under noise, a direction this much weaker still helps a network, though hardly a linear map.
_FAINT = 0.25


@dataclass(frozen=True)
class Principal:
    """The leading axes (k × d) and their σ². `rank` of them stand above the data's own noise."""

    mean: Host
    axes: Host
    values: Host
    total: float
    weight: float
    count: int
    rank: int

    @classmethod
    def of(cls, examples: Examples, positions: Host, most: int | None, seed: int) -> "Principal":
        Z = examples.inputs[positions].reshape(len(positions), -1)
        most = most or (_MOST_TO_DENOISE if examples.noise else None)
        return cls.of_rows(Z, examples.weights[positions], most, seed)

    @classmethod
    def of_rows(cls, Z: Host, weights: Host | None, most: int | None, seed: int) -> "Principal":
        fit = fit_pca(unlabelled(Z, weights), Keep(most and min(most, *Z.shape)), seed=seed)
        space, totals = fit.subspace, fit.subspace.totals
        total, weight = float(totals.x_squares.sum()), totals.weight
        return cls(totals.x_mean, space.components, space.values, total, weight, len(Z), fit.rank)

    def _noise_values(self, noise: Noise | None) -> Host:
        """The σ² that the noise has along each axis."""
        variances = np.resize(noise.deviation**2 if noise else 0.0, len(self.mean))
        return self.weight * (self.axes**2 @ variances)

    def shares(self, alpha: float, noise: Noise | None) -> Host:
        """What each axis is shrunk by: (σ² − α)₊/(σ² + the noise's).

        For noise that the rows already hold, it is the optimal rule of Gavish and Donoho (2017).
        """
        values, noisy = np.where(self.values > 0, self.values, np.nan), self._noise_values(noise)
        if not (noise and noise.inherent):
            return np.fmax((values - alpha) / (values + noisy), 0)
        fewer, more = sorted((self.count, len(self.mean)))
        weakness, aspect = noisy * more / self.count / values, fewer / more
        squares = (1 - (1 + aspect) * weakness) ** 2 - 4 * aspect * weakness**2
        return np.sqrt(np.fmax(squares, 0)) * (weakness * (1 + aspect**0.5) ** 2 < 1)

    def usual_code(self, noise: Noise | None) -> int:
        if noise:
            least = (1 + _FAINT if noise.inherent else _FAINT) * self._noise_values(noise)
            return max(int((self.values > least).sum()), 1)
        enough = int((np.cumsum(self.values) < _KEPT_SHARE * self.total).sum()) + 1
        return max(min(self.rank, enough, _MOST_TO_COMPRESS), 1)

    def linear_map(self, code: int, alpha: float, noise: Noise | None, balanced: bool) -> LinearMap:
        """`balanced` layers have the least penalty. Otherwise no code starts dead."""
        axes, shares = self.axes[:code], self.shares(alpha, noise)[:code, None]
        encoder, decoder = (axes * shares**0.5,) * 2 if balanced else (axes, axes * shares)
        spread = np.sqrt((self.values + self._noise_values(noise))[:code] / self.weight)
        extent = min(self.count**0.5, 10) * spread
        if balanced:
            missing = (0, code - len(axes))
            encoder, decoder = (np.pad(part, (missing, (0, 0))) for part in (encoder, decoder))
            extent = np.pad(extent, missing)
        return LinearMap(encoder.T, -encoder @ self.mean, decoder, self.mean, extent)
