"""Rows held out together: groups, k folds, or the future of a time series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host, spans
from shrinkage._core.base.draws import FOLDS, fold_numbers


@dataclass(frozen=True)
class Fold:
    """Row positions. Without `train`, every row outside `test` trains."""

    test: Host
    train: Host | None = None

    @classmethod
    def marked(cls, test: Host, train: Host) -> "Fold | None":
        """From a mark on each row for each side. None if either side is empty."""
        if not (test.any() and train.any()):
            return None
        return cls(np.flatnonzero(test), None if (test ^ train).all() else np.flatnonzero(train))

    def training_rows(self, count: int) -> Host:
        return np.delete(np.arange(count), self.test) if self.train is None else self.train


@dataclass(frozen=True)
class HeldOut:
    """Residuals (m × t) of the rows at `positions`, each from a fit that did not see it."""

    positions: Host
    residuals: Array


def held_out_positions(folds: Sequence[Fold]) -> Host:
    return np.concatenate([fold.test for fold in folds])


def restrict(folds: Sequence[Fold], kept: Host, count: int) -> list[Fold]:
    """The folds on a subset of `count` rows, renumbered, less those left with an empty side."""
    renumbered = np.full(count, -1)
    renumbered[kept] = np.arange(len(kept))

    def within(positions: Host) -> Host:
        positions = renumbered[positions]
        return positions[positions >= 0]

    result = []
    for fold in folds:
        test, train = within(fold.test), None if fold.train is None else within(fold.train)
        if len(test) and (len(kept) - len(test) if train is None else len(train)):
            result.append(Fold(test, train))
    return result


def random_folds(count: int, seed: int) -> list[Fold]:
    """None for a single row."""
    numbers = fold_numbers(np.arange(count), count, seed)
    return [Fold(np.flatnonzero(numbers == k)) for k in range(min(FOLDS, count)) if count > 1]


def stratified_folds(labels: Host, seed: int) -> list[Fold]:
    """Random folds that each have their share of every class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return [Fold(np.sort(order[k::FOLDS])) for k in range(min(FOLDS, len(labels)))]


def few_folds(folds: Sequence[Fold], count: int = FOLDS) -> list[Fold]:
    """Neighbouring folds joined, to save refits. The held-out rows keep their order."""
    if len(folds) <= 2 * FOLDS or any(fold.train is not None for fold in folds):
        return list(folds)
    parts = spans(len(folds), -(-len(folds) // count))
    return [Fold(held_out_positions(folds[part])) for part in parts]
