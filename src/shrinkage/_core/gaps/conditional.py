"""A Gaussian row's cells given its other cells, under a full covariance matrix Σ.

With O the known cells and M the rest, all follows from Q = (Σ_OO)⁻¹ and the pull g = Q(x − μ)_O:
the expected row is μ + gΣ, and leaving known cell j out misses it by gⱼ/Qⱼⱼ, with variance 1/Qⱼⱼ.
Each row inverts the smaller of Σ_OO and the precision's block P_MM.
"""

import operator
from dataclasses import dataclass
from typing import Self

import numpy as np

from shrinkage._core.base.arrays import Host, spans
from shrinkage._core.base.linalg import eigh
from shrinkage._core.base.resources import parallel_map, parallel_reduce

# Past this, a covariance is kept in factor form.
MOST_COLUMNS = 300
LEAST_SHRINKAGE = 1e-7


@dataclass(frozen=True)
class _Batch:
    """Rows that pick equally many `cells`: their known ones if `of_known`, else the others."""

    rows: Host
    cells: Host
    of_known: bool

    @property
    def index(self) -> tuple[Host, Host]:
        return self.rows[:, None], self.cells

    def pairs(self, width: int) -> Host:
        """Each row's block, as positions in a flattened width × width matrix."""
        return self.cells[:, :, None] * width + self.cells[:, None, :]


def _batches(known: Host) -> list[_Batch]:
    """Complete rows need no batch."""
    width = known.shape[1]
    counts = np.count_nonzero(known, axis=1)
    batches = []
    for count in np.flatnonzero(np.bincount(counts)[:width]):
        rows, of_known = np.flatnonzero(counts == count), bool(2 * count < width)
        size = count if of_known else width - count
        cells = np.nonzero(known[rows] == of_known)[1].reshape(len(rows), size)
        pieces = spans(len(rows), 2**18 // (max(size, 1) * width))
        batches += [_Batch(rows[piece], cells[piece], of_known) for piece in pieces]
    return batches[::2] + batches[1::2]  # Each half of the list costs about the same.


@dataclass(frozen=True)
class Covariance:
    """Σ = loadings + shrinkage·I, for columns of about unit deviation."""

    mean: Host
    loadings: Host
    shrinkage: float
    precision: Host

    @classmethod
    def of(cls, mean: Host, scatter: Host, shrinkage: float) -> Self:
        values, vectors = eigh(scatter)
        shrinkage = max(shrinkage, 1e-13 * float(values[-1]))
        precision = (vectors / (np.maximum(values, 0) + shrinkage)) @ vectors.T
        return cls(mean, scatter, shrinkage, precision)

    @property
    def matrix(self) -> Host:
        return self.loadings + self.shrinkage * np.eye(len(self.mean))

    @property
    def noise(self) -> Host:
        """Each column's variance given all the others."""
        return 1 / np.diag(self.precision)

    def pulls(self, Z: Host, known: Host) -> Host:
        """g for each row: 0 in the cells that are not known."""
        solving = _Solving(self, Z, known)
        parallel_map(solving.solve, _batches(known))
        return solving.pulls()

    def squared_distances(self, Z: Host, known: Host) -> Host:
        """Mahalanobis distances over the known cells."""
        centred = np.where(known, Z - self.mean, 0.0)
        return np.maximum(np.einsum("ij,ij->i", self.pulls(Z, known), centred), 0)

    def leave_cells_out(self, Z: Host, known: Host) -> tuple[Host, Host]:
        """Every cell's mean and variance, given the row's other known cells."""
        solving, matrix = _Solving(self, Z, known), self.matrix
        variances = np.tile(self.noise, (len(Z), 1))

        def work(batch: _Batch) -> None:
            inverse = solving.invert(batch)
            source = matrix if batch.of_known else self.precision
            links, own = source[batch.cells], np.einsum("ijj->ij", inverse)
            rest = np.diag(source) - np.einsum("ijk,ijk->ik", inverse @ links, links)
            rest = np.maximum(rest, 1e-14 * np.diag(source))
            variances[batch.rows] = rest if batch.of_known else 1 / rest
            variances[batch.index] = 1 / own if batch.of_known else own

        parallel_map(work, _batches(known))
        pulls = solving.pulls()
        return np.where(known, Z - pulls * variances, self.mean + pulls @ matrix), variances

    def expected_moments(self, Z: Host, known: Host) -> tuple[Host, Host]:
        """One step of expectation-maximisation: the mean and scatter, with the rest unknown."""
        solving, matrix, width = _Solving(self, Z, known), self.matrix, Z.shape[1]

        def work(batch: _Batch) -> Host:
            blocks = np.zeros((2, width * width))
            places, inverse = batch.pairs(width).ravel(), solving.invert(batch).ravel()
            blocks[int(batch.of_known)] = np.bincount(places, inverse, width * width)
            return blocks.reshape(2, width, width)

        doubt = np.zeros((width, width))
        if batches := _batches(known):
            doubt, explained = parallel_reduce(work, operator.add, batches)
            mostly_unknown = sum(len(batch.rows) for batch in batches if batch.of_known)
            doubt += mostly_unknown * matrix - matrix @ explained @ matrix
        filled = np.where(known, solving.centred, solving.pulls() @ matrix)
        shift = filled.mean(axis=0)
        filled -= shift
        return self.mean + shift, (filled.T @ filled + doubt) / len(Z)


class _Solving:
    """Collects each batch's solution, from which two products give all the pulls."""

    def __init__(self, model: Covariance, Z: Host, known: Host) -> None:
        self.precision, self.matrix, self.known = model.precision, model.matrix, known
        self.centred = np.where(known, Z - model.mean, 0.0)
        self.first = self.centred @ self.precision
        self.fills = np.zeros_like(self.centred)

    def _system(self, batch: _Batch) -> tuple[Host, Host]:
        matrix, right = (
            (self.matrix, self.centred) if batch.of_known else (self.precision, self.first)
        )
        return matrix.take(batch.pairs(len(matrix))), right[batch.index][..., None]

    def _keep(self, batch: _Batch, solution: Host) -> None:
        (self.first if batch.of_known else self.fills)[batch.index] = solution[..., 0]

    def solve(self, batch: _Batch) -> None:
        self._keep(batch, np.linalg.solve(*self._system(batch)))

    def invert(self, batch: _Batch) -> Host:
        blocks, right = self._system(batch)
        inverse = 1 / blocks if blocks.shape[1] == 1 else np.linalg.inv(blocks)
        self._keep(batch, inverse @ right)
        return inverse

    def pulls(self) -> Host:
        return (self.first - self.fills @ self.precision) * self.known
