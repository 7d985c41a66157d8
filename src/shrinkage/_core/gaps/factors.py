"""A Gaussian row's cells given its other cells, when there are too many columns for a full Σ."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.linalg import gram
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.gaps.conditional import Covariance
from shrinkage._core.gaps.observed import Cells, cells_where, gram_blocks, row_grams, with_values


@dataclass(frozen=True)
class Factors:
    """Σ = loadings loadingsᵀ + diag(noise), which is never formed."""

    mean: Host
    loadings: Host
    noise: Host

    def posterior(self, cells: Cells) -> tuple[Host, Host]:
        """Each row's expected factors, and their covariance averaged over the cells."""
        rank, counts = self.loadings.shape[1], np.diff(cells.indptr)
        whitened = self.loadings / np.sqrt(self.noise)[:, None]
        centred = with_values(cells, cells.data - self.mean[cells.indices])
        right = centred @ (self.loadings / self.noise[:, None])

        def work(rows: slice) -> tuple[Host, Host]:
            doubts = np.linalg.inv(row_grams(cells, rows, whitened) + np.eye(rank))
            return (doubts @ right[rows, :, None])[..., 0], np.tensordot(counts[rows], doubts, 1)

        scores, doubts = zip(*parallel_map(work, gram_blocks(len(counts), rank)), strict=True)
        return np.concatenate(scores), np.sum(doubts, axis=0) / max(cells.nnz, 1)

    def as_covariance(self) -> Covariance:
        least = float(self.noise.min())
        return Covariance.of(self.mean, gram(self.loadings.T) + np.diag(self.noise - least), least)


class FactorRows:
    """The methods of `Covariance` for dense, mostly known rows. Prepared once for many calls."""

    def __init__(self, model: Factors) -> None:
        self.model = model
        self.whitened = np.ascontiguousarray(model.loadings / np.sqrt(model.noise)[:, None])
        self.weighted = model.loadings / model.noise[:, None]
        self.information = gram(self.whitened) + np.eye(model.loadings.shape[1])
        spread = self.whitened @ np.linalg.inv(self.information)
        # One cell among hundreds has little leverage, so a complete row's serves for all rows.
        self.leverage = np.minimum(np.einsum("jk,jk->j", spread, self.whitened), 1 - 1e-9)

    def _fit(self, Z: Host, known: Host) -> tuple[Host, Host, Host]:
        """The factors, the fitted rows, and the known cells' residuals."""
        residuals = Z - self.model.mean
        residuals *= known
        right, unknown = residuals @ self.weighted, cells_where(~known, Z)
        scores = np.empty_like(right)
        for rows in gram_blocks(*right.shape):
            information = self.information - row_grams(unknown, rows, self.whitened)
            scores[rows] = np.linalg.solve(information, right[rows, :, None])[..., 0]
        fitted = scores @ self.model.loadings.T
        fitted += self.model.mean
        np.subtract(Z, fitted, out=residuals)
        residuals *= known
        return scores, fitted, residuals

    def squared_distances(self, Z: Host, known: Host) -> Host:
        scores, _, residuals = self._fit(Z, known)
        return np.square(residuals, out=residuals) @ (1 / self.model.noise) + (scores**2).sum(1)

    def leave_cells_out(self, Z: Host, known: Host) -> tuple[Host, Host]:
        """Every cell's mean given the row's other known cells, and each column's variance."""
        _, fitted, residuals = self._fit(Z, known)
        residuals *= self.leverage / (1 - self.leverage)
        fitted -= residuals
        return fitted, self.model.noise / (1 - self.leverage)


Model: TypeAlias = Covariance | Factors
