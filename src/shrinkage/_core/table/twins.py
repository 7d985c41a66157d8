"""New rows that repeat a training row, in a table whose own rows were copied.

Tuning and the reported error never see a row's copy. But where copies are common, a new row with
the very same inputs is likely to be one more, and its twin's target is the best guess.
"""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.copies import row_hashes

# With fewer repeated rows, how well twins agree is known to no better than a third.
_FEWEST = 20


@dataclass(frozen=True)
class Twins:
    """The sorted `hashes` of the distinct rows, their mean `targets`, and the `weight` of those."""

    hashes: Host
    targets: Host
    weight: float

    @classmethod
    def of(cls, X: Host, Y: Host, counts: Host, noise: float) -> "Twins | None":
        """Each row came `counts` times. `noise` is the model's own squared error on a row."""
        hashes, labels = np.unique(_hashes(X), return_inverse=True)
        sizes = np.bincount(labels, counts)
        if np.count_nonzero(sizes > 1) < _FEWEST:
            return None
        means = np.column_stack([np.bincount(labels, counts * y) / sizes for y in Y.T])
        # One imagined pair of twins is no more alike than any two rows.
        within = counts @ np.sum((Y - means[labels]) ** 2, axis=1) + noise
        weight = 1 - within / (sizes.sum() - len(sizes) + 1) / noise if noise else 0.0
        return cls(hashes, means, float(weight)) if weight > 0.5 else None

    def adjusted(self, X: Host, scores: Host) -> Host:
        own = _hashes(X)
        at = np.minimum(np.searchsorted(self.hashes, own), len(self.hashes) - 1)
        shares = self.weight * (self.hashes[at] == own)
        return scores + shares[:, None] * (self.targets[at] - scores)


def _hashes(X: Host) -> Host:
    """Single precision hides the last digits, in which two readings of one cell may differ."""
    with np.errstate(over="ignore"):
        return row_hashes(X.astype(np.float32))
