"""Whether a row lies far outside the training data."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks
from shrinkage._core.kernel.distances import pairwise

_REFERENCE_ROWS = 1000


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
