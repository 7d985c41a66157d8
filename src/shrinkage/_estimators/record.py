"""What a table model remembers of how well it did."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shrinkage._core.base.arrays import Host, reciprocal

_WORST = 10


def plausible_shares(share: Any, count: Any) -> tuple[Any, Any]:
    """Wilson's 90% interval around a share of so many rows."""
    pull = 1.645**2 / count
    middle, half = share + pull / 2, np.sqrt(pull * (np.abs(share * (1 - share)) + pull / 4))
    return (middle - half) / (1 + pull), (middle + half) / (1 + pull)


class Member(NamedTuple):
    """One model of the blend. `loss` is its mean squared held-out error."""

    name: str
    weight: float
    loss: float


@dataclass(frozen=True)
class Record:
    """How the model did on rows it had not seen, beside a constant guess.

    truth, predicted and constant (m × t) are target values, or class indicators and probabilities.
    `method` is "rows", "folds", "groups" or "time". `rows` counts the training rows.
    `worst_labels` are the table's labels for the `worst` rows, where they are known.
    """

    method: str
    rows: int
    truth: Host
    predicted: Host
    constant: Host
    weights: Host
    worst_labels: tuple[str, ...] = ()

    def worst(self, classes: bool) -> Host:
        """The positions of the greatest misses, each target in units of its own deviation."""
        misses = self.truth - self.predicted
        if classes:
            sizes = (misses * self.truth).sum(axis=1)
        else:
            sizes = ((misses * reciprocal(spread := self.truth.std(axis=0), spread > 0)) ** 2).sum(
                axis=1
            )
        return np.argsort(-sizes, kind="stable")[:_WORST]
