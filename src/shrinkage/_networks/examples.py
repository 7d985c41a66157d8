"""What the trainer is given, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks
from shrinkage._core.data.folds import Fold

# Rows that already hold noise n get this multiple of as much again: see `Noise`.
RECORRUPTION = 0.5
_FEWEST_TO_SPLIT, _FEWEST_DISTINCT = 10, 30
_MOST_HELD_OUT = 2000
_MOST_REPEATED = 100_000


@dataclass(frozen=True)
class Noise:
    """Gaussian noise, drawn afresh for each input, after which it is held within any `limits`.

    If it is `inherent`, the rows y hold such noise already and no clean ones exist. The input
    y + aN and the target y − N/a then have independent errors, so the loss is that against the
    clean row, plus a constant.
    """

    deviation: Host
    inherent: bool = False
    limits: tuple[Host, Host] | None = None


@dataclass(frozen=True)
class Examples:
    """Scaled float32 rows. Those at `training` train, and those `held_out`, if any, judge."""

    inputs: Host
    targets: Host
    weights: Host
    training: Host
    held_out: Host
    noise: Noise | None = None

    @property
    def used(self) -> Host:
        return np.r_[self.training, self.held_out]

    @property
    def judges(self) -> Host:
        return self.held_out if len(self.held_out) else self.training


@dataclass(frozen=True)
class Plan:
    """None leaves a setting to the trainer, which then spends about `work` operations."""

    loss: str = "l2"
    epochs: int | None = None
    rate: float | None = None
    batch: int | None = None
    seed: int = 0
    device: str = "cpu"
    work: float = 5e12


@dataclass(frozen=True)
class TrainingCurve:
    """The objective per row at each check, on the training rows and on those held out.

    `epochs` counts the passes made by then, from 0 for the start. The weights kept are those at
    position `best`. `validation` is over all the rows if none were held out. `rate` is the
    highest learning rate, and `batch` the rows in a step.
    """

    epochs: Host
    loss: Host
    validation: Host
    best: int
    rate: float
    batch: int
    interrupted: bool = False

    def __len__(self) -> int:
        return len(self.loss)


def split(
    parts: Sequence[Host], weights: Host | None, seed: int, fold: Fold | None = None
) -> tuple[Host, Host, Host]:
    """Each row's weight, the rows that train, and those held out: the `fold`, or else a sample.

    `parts` are the scaled inputs and targets. The result does not depend on the rows' order, and
    whole-number weights become repeats, so that they act just as repeated rows do.
    """
    count, rng = len(parts[0]), np.random.default_rng(seed)
    each = [_keys(part, rng) for part in parts]
    keys = np.sum(each, axis=0)
    order = np.argsort(keys, kind="stable")
    weights = np.ones(count) if weights is None else weights
    if weights.sum() <= _MOST_REPEATED and (weights == weights.round()).all():
        order, weights = order.repeat(weights[order].astype(int)), np.ones(count)
    if fold is not None:
        sides = fold.training_rows(count), fold.test
        return weights, order[np.isin(order, sides[0])], order[np.isin(order, sides[1])]
    order = rng.permutation(order)
    _, groups, sizes = np.unique(keys[order], return_inverse=True, return_counts=True)
    # Copies of a row stay together, unless they are the real repeats of a few discrete cases.
    if len(sizes) < _FEWEST_DISTINCT or len(np.unique(each[0])) < 0.9 * len(sizes):
        groups, sizes = np.arange(len(order)), np.ones_like(order)
    total = len(sizes)
    count = min(max(total // 10, min(total // 5, 200)), _MOST_HELD_OUT) * (
        total >= _FEWEST_TO_SPLIT
    )
    small = np.flatnonzero(sizes <= max(len(order) / 10, 1))
    held = np.isin(groups, rng.permutation(small)[:count])
    return weights, order[~held], order[held]


def _keys(rows: Host, rng: np.random.Generator) -> Host:
    """A number for each row, the same for equal rows wherever they stand."""
    rows = rows.reshape(len(rows), -1)
    direction = rng.standard_normal(rows.shape[1])
    blocks = row_blocks(*rows.shape, fewest=1)
    return np.concatenate([(rows[block] * direction).sum(axis=1) for block in blocks])
