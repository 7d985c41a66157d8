"""Choosing along a path of ever larger models, each refitted on every fold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.arrays import Host, spans
from shrinkage._core.folds import Fold, held_out_positions

FOLDS = 5
# Simplicity may cost a standard error of the held-out loss, but never more than this share of it.
_MOST_MARGIN = 0.05
_ROUNDING = 1e-20
_PER_DECADE = 8


@dataclass(frozen=True)
class SizedPath:
    """What a search saw at each strength. `size` is the rank, or the number of groups selected."""

    alphas: Host
    loss: Host
    norm: Host
    size: Host
    degrees_of_freedom: Host | None = None


def strengths(strongest: float, decades: int = 12) -> Host:
    """Falling from just above the strength at which the model vanishes."""
    steps = np.arange(decades * _PER_DECADE + 1) / _PER_DECADE
    return (strongest or 1.0) * (1 + 1e-9) * 10**-steps


def random_folds(count: int, seed: int) -> list[Fold]:
    """None for a single row."""
    order = np.random.default_rng(seed).permutation(count)
    return [Fold(np.sort(test)) for test in np.array_split(order, min(FOLDS, count)) if count > 1]


def stratified_folds(labels: Host, seed: int) -> list[Fold]:
    """Random folds that each have their share of every class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return [Fold(np.sort(order[k::FOLDS])) for k in range(min(FOLDS, len(labels)))]


def few_folds(folds: Sequence[Fold]) -> list[Fold]:
    """Neighbouring folds joined, to save refits. The held-out rows keep their order."""
    if len(folds) <= 2 * FOLDS or any(fold.train is not None for fold in folds):
        return list(folds)
    parts = spans(len(folds), -(-len(folds) // FOLDS))
    return [Fold(held_out_positions(folds[part])) for part in parts]


def simplest_good(losses: Host, weights: Host, sizes: Host) -> int:
    """The smallest model whose loss is as good as the least; among those, the best.

    losses (k × m) are those of each held-out row. The least mean alone would keep directions that
    carry only noise.
    """
    loss = np.average(losses, axis=1, weights=weights)
    best, whole = int(loss.argmin()), bool(np.all(weights == np.round(weights)))
    count = weights.sum() if whole else weights.sum() ** 2 / (weights @ weights)
    error = np.sqrt(np.average((losses[best] - loss[best]) ** 2, weights=weights) / count)
    margin = min(error, _MOST_MARGIN * loss[best]) + _ROUNDING * loss[sizes.argmin()]
    good = np.flatnonzero(loss <= loss[best] + margin)
    smallest = good[sizes[good] == sizes[good].min()]
    return int(smallest[loss[smallest].argmin()])
