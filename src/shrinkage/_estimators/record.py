"""What a table model remembers of how well it did."""

from dataclasses import dataclass
from typing import NamedTuple

from shrinkage._core.arrays import Host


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
    """

    method: str
    rows: int
    truth: Host
    predicted: Host
    constant: Host
    weights: Host
