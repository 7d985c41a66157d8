"""The effect of each of many categories on the targets, as a feature that leaks nothing.

A training row's feature uses only the rows before it, outside its own group. Using all the other
rows would give its own target away, as the difference from the category's mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.data.folds import Fold

_MOST_EFFECTS = 4
# The least and most rows' worth of weight that pull a category's mean towards the overall one.
_PRIOR_ROWS = (1.0, 100.0)


def _sums(labels: Host, values: Host, count: int) -> Host:
    return np.column_stack([np.bincount(labels, column, count) for column in values.T])


def _earlier_sums(labels: Host, stages: Host, values: Host) -> Host:
    """For each row, the sum of the values of the rows with its label and an earlier stage."""
    keys = labels.astype(np.int64) * (stages.max() + 1) + stages
    order = np.argsort(keys)
    totals = np.vstack([np.zeros(values.shape[1]), values[order].cumsum(axis=0)])
    return (
        totals[np.searchsorted(keys[order], keys)]
        - totals[np.searchsorted(keys[order], keys - stages)]
    )


@dataclass(frozen=True)
class History:
    """Centred targets (at most a few combinations of them), and which rows each row may see:
    those of an earlier stage and, if there are `groups`, of another group."""

    targets: Host
    weights: Host
    stages: Host
    groups: Host | None

    @classmethod
    def of(
        cls,
        Y: Host,
        weights: Host | None,
        folds: Sequence[Fold] | None,
        moments: Host | None,
        groups: Host | None,
        seed: int,
    ) -> "History":
        weights = np.ones(len(Y)) if weights is None else weights / weights.mean()
        centred = Y - np.average(Y, axis=0, weights=weights)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        kept = np.clip(np.sum(variances > 1e-9 * variances[-1]), 1, _MOST_EFFECTS)
        axes = axes[:, -kept:]
        axes *= np.sign(np.arange(1, len(axes) + 1) ** 0.5 @ axes)
        stages = (
            np.random.default_rng(seed).permutation(len(Y)) if moments is None else moments.copy()
        )
        labels = np.full(len(Y), len(folds or []))
        for label, fold in enumerate(folds or []):
            labels[fold.test] = label
            if moments is not None:  # A period is forecast from its start.
                assert fold.train is not None
                stages[fold.test] = moments[fold.train].max() + 1
        if moments is None and groups is None and folds:
            groups = np.where(labels < len(folds), labels, len(folds) + np.arange(len(Y)))
        return cls(centred @ axes, weights, stages, groups)

    def effects(self, labels: Host, count: int) -> tuple[Host, Host]:
        """Shrunk mean targets and the log of 1 + the rows: for each of `count` categories and then
        an unseen one, and for each training row."""
        values = self.weights[:, None] * np.column_stack([self.targets, np.ones(len(labels))])
        totals = _sums(labels, values, count + 1)
        earlier = _earlier_sums(labels, self.stages, values)
        if self.groups is not None:
            keys = labels * (self.groups.max() + 1) + self.groups
            pairs = np.unique(keys, return_inverse=True)[1]
            earlier -= _earlier_sums(pairs, self.stages, values)
        prior = self._prior_rows(labels, totals)
        sizes = np.log(1 + np.bincount(labels, minlength=count + 1))
        table, own = (sums[:, :-1] / (sums[:, -1:] + prior) for sums in (totals, earlier))
        return np.column_stack([table, sizes]), np.column_stack([own, sizes[labels]])

    def _prior_rows(self, labels: Host, totals: Host) -> float:
        """The variance within categories over that between them, from an analysis of variance."""
        sizes = totals[:, -1]
        means, present = totals[:, :-1] / np.maximum(sizes, TINY)[:, None], np.count_nonzero(sizes)
        within = self.weights @ np.sum((self.targets - means[labels]) ** 2, axis=1)
        within /= max(len(labels) - present, 1)
        between = (sizes @ np.sum(means**2, axis=1) - (present - 1) * within) / len(labels)
        return float(np.clip(within / max(between, 1e-12), *_PRIOR_ROWS))
