"""Whether a row lies far outside the training data."""

from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks, row_squares
from shrinkage._core.base.linalg import svd
from shrinkage._core.kernel.distances import pairwise
from shrinkage._core.kernel.kernels import Expansion
from shrinkage._core.kernel.large_kernel import Corrected
from shrinkage._core.linear.predictors import Blend, Predictor

_REFERENCE_ROWS = 1000
# So few axes of so many rows give none of them away.
_MOST_AXES, _ROWS_PER_AXIS = 10, 10


def _nearest(X: Host, reference: Host, rank: int = 0) -> Host:
    def distances(block: slice) -> Host:
        squares = pairwise(X[block], reference, 2)
        return np.partition(squares, rank, axis=1)[:, rank] if rank else squares.min(axis=1)

    return np.sqrt(np.concatenate([distances(b) for b in row_blocks(len(X), len(reference))]))


@dataclass(frozen=True)
class Novelty:
    """A row is unusual if a feature is out of range by half the range, or if it is half as far
    again from the `reference` rows as any training row is."""

    low: Host
    high: Host
    local: Host
    reference: Host
    reach: float

    @classmethod
    def of(cls, X: Host, local: Host, rng: np.random.Generator) -> "Novelty":
        """Distances count only the `local` features."""
        low, high = X.min(axis=0), X.max(axis=0)
        order = rng.permutation(len(X))
        reference, others = X[order[:_REFERENCE_ROWS]] * local, order[_REFERENCE_ROWS:]
        reach = _nearest(reference, reference, rank=1).max()
        if len(others):
            reach = max(reach, _nearest(X[others[: 50 * _REFERENCE_ROWS]] * local, reference).max())
        margin = (high - low) / 2
        # On a coarse grid every row has a twin, yet a point between the nodes is not unusual.
        return cls(low - margin, high + margin, local, reference, max(1.5 * float(reach), 1.5))

    def flags(self, X: Host) -> Host:
        out_of_range = ((self.low > X) | (self.high < X)).any(axis=1)
        return out_of_range | (_nearest(X * self.local, self.reference) > self.reach)


@dataclass(frozen=True)
class Ellipsoid:
    """`Novelty` for a model that keeps no rows: the distance is Mahalanobis's, from their mean.

    The `axes` (k × d) have these `variances`, and every other direction has the last one.
    """

    low: Host
    high: Host
    local: Host
    mean: Host
    axes: Host
    variances: Host
    reach: float

    @classmethod
    def of(cls, X: Host, local: Host, rng: np.random.Generator) -> "Ellipsoid":
        low, high, mean = X.min(axis=0), X.max(axis=0), X.mean(axis=0)
        order, margin = rng.permutation(len(X)), (high - low) / 2
        # The reach is also that of rows which had no say in the axes.
        sample = (X[order[: min(_REFERENCE_ROWS, len(X) // 2)]] - mean) * local
        _, values, right = svd(sample)
        count = min(_MOST_AXES, len(X) // _ROWS_PER_AXIS, len(values))
        squares = values**2 / len(sample)
        rest = squares[count:].sum() / max(np.count_nonzero(local) - count, 1)
        variances = np.r_[squares[:count], rest] + 0.01
        found = cls(low - margin, high + margin, local, mean, right.T[:count], variances, 0.0)
        return replace(found, reach=1.5 * float(found._distances(X).max()))

    def _distances(self, X: Host) -> Host:
        def squares(block: slice) -> Host:
            centred = (X[block] - self.mean) * self.local
            along = (centred @ self.axes.T) ** 2
            across = np.maximum(row_squares(centred) - along.sum(axis=1), 0)
            return np.column_stack([along, across]) @ (1 / self.variances)

        return np.sqrt(np.concatenate([squares(block) for block in row_blocks(*X.shape)]))

    def flags(self, X: Host) -> Host:
        out_of_range = ((self.low > X) | (self.high < X)).any(axis=1)
        return out_of_range | (self._distances(X) > self.reach)


def holds_rows(model: Predictor) -> bool:
    """Whether it has a kernel machine in it, whose support rows are the model."""
    if isinstance(model, Blend):
        return any(map(holds_rows, model.members))
    inner = getattr(model, "inner", None)
    return holds_rows(inner) if inner else isinstance(model, Expansion | Corrected)
