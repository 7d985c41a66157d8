"""Kernel ridge's `bandwidth="auto"`: one for each column where that is clearly better, or else one.

Held-out errors flatter bandwidths that were learned on the same rows. That optimism counts against
them in the comparison, and is returned so that the reported errors can allow for it. Within this
module, gains and optimism are logarithms of ratios of mean squared errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import (
    Fold,
    can_merge,
    duplicate_labels,
    held_out_positions,
    random_positions,
    restrict_folds,
)
from shrinkage._data.partitions import AnyDataset
from shrinkage._kernel.bandwidths import (
    BandwidthTrials,
    choose_bandwidth,
    line_search,
    typical_distance,
)
from shrinkage._kernel.kernels import Kernel
from shrinkage._kernel.relevance import learn_relevances
from shrinkage._linear.selection import AlphaSearch
from shrinkage._utils.arrays import TINY, column_squares, namespace, reciprocal, spans, to_numpy
from shrinkage._utils.resources import parallel_map

# Rules of thumb: with fewer rows or more columns, a bandwidth for each seldom repays its time.
_FEWEST_ROWS, _MOST_COLUMNS = 100, 250
# Rules of thumb that keep learning to a small part of the fit, as (fewest, most, share of the
# table): the rows that are learned from, and those in a block.
_SAMPLE_ROWS, _BLOCK_ROWS = (2000, 4800, 1 / 3), (600, 800, 1 / 16)
# Rule of thumb: the two choices are compared on so many rows, the second only if it is close.
_COMPARED_ROWS = (500, 1000)
# Rules of thumb: the gain, beyond its standard error, that is worth having and that is not close.
_LEAST_GAIN, _CLEAR_GAIN = 0.03, 0.3
# The optimism for each column kept, times the rows, in trials on public tables: usual and worst.
_USUAL_OPTIMISM, _WORST_OPTIMISM = 6, 15
# Rules of thumb: above this, optimism is measured by learning again without each of a few folds.
_NEGLIGIBLE_OPTIMISM, _FOLDS = 0.05, 3
# Rule of thumb: the most that a target may lose, beyond two standard errors, for the others' sake.
_HARM = 0.2
# In trials, the fit interpolated repeated rows once under this share of the rows were distinct.
_LEAST_DISTINCT = 0.65
# A dropped column's bandwidth, in standard deviations. It is finite so that it can be passed back.
_DROPPED = 1e8


@dataclass(frozen=True)
class AutoBandwidth:
    """Held-out residuals at this `bandwidth` are too small by the factor `optimism`."""

    bandwidth: Any
    optimism: float = 1.0


def auto_bandwidth(
    rows: AnyDataset, kernel: Kernel, search: AlphaSearch, stds: NDArray, seed: int
) -> AutoBandwidth:
    """For a radial kernel whose origin is the columns' means. `stds` are the columns' too."""
    assert kernel.radial is not None
    count, varying = len(rows), np.count_nonzero(stds)
    if count < _FEWEST_ROWS or not 1 < varying <= min(count, _MOST_COLUMNS):
        return AutoBandwidth(choose_bandwidth(rows, kernel, search, stds, False, seed))
    size = min(count, _share_of(count, *_SAMPLE_ROWS))
    drawn = random_positions(count, size, np.random.default_rng(seed))
    folds = restrict_folds(search.folds, drawn, count) if search.folds else None
    search = replace(search, folds=folds)
    learner = _Learner(rows[drawn], kernel, stds, _share_of(count, *_BLOCK_ROWS), bool(folds))
    learned, typical = (
        learner.bandwidths(np.arange(size)),
        typical_distance(stds, kernel.radial.power),
    )
    kept = np.flatnonzero(learned < _DROPPED / 2 * stds)
    kept_per_row = len(kept) / size

    sizes = sorted({size if size <= 1.2 * most else most for most in _COMPARED_ROWS})
    each = [BandwidthTrials.of(learner.sample, kernel, search, np.arange(some)) for some in sizes]
    step, multiple = None, 1.0
    # The evidence knows nothing of folds, and chose an alpha of its own.
    if search.folds or search.alpha is not None or search.alphas is not None:
        multiple = 2 ** line_search(partial(each[0].loss, learned), 0.0)
    for trials in each:
        step = line_search(partial(trials.loss, typical), step)
        own_errors = trials.errors(learned * multiple)
        gain, error = _log_ratio(shared_errors := trials.errors(typical * 2**step), own_errors)
        gain -= error + _LEAST_GAIN
        if gain > _WORST_OPTIMISM * kept_per_row + _CLEAR_GAIN:
            break

    optimism = _USUAL_OPTIMISM * kept_per_row
    if gain > 0 and optimism > _NEGLIGIBLE_OPTIMISM:
        # Fewer rows can miss a signal altogether, which is no optimism.
        measured = _measured_optimism(learner, trials, own_errors, multiple, folds)
        optimism = min(max(measured, 0.0), _WORST_OPTIMISM * kept_per_row)
    assert step is not None
    if gain > optimism and not (
        _harms_a_target(shared_errors, own_errors) or _makes_duplicates(learner.sample, kept)
    ):
        return AutoBandwidth(learned * multiple, math.exp(optimism / 2))
    return AutoBandwidth(typical * 2**step)


def _harms_a_target(before: NDArray, after: NDArray) -> bool:
    """Whether the squared errors (m × t) of any one target clearly grow."""
    each = (_log_ratio(before[:, [t]], after[:, [t]]) for t in range(before.shape[1]))
    return any(gain + 2 * error < -_HARM for gain, error in each)


def _makes_duplicates(rows: Dataset, kept: NDArray) -> bool:
    """Whether many rows differ only in dropped columns. The gain would then be their leakage."""

    def distinct(X: NDArray) -> int:
        labels = duplicate_labels(X, rows.Y)
        return len(X) if labels is None else int(labels.max()) + 1

    X = to_numpy(rows.X)
    return 0 < len(kept) < X.shape[1] and distinct(X[:, kept]) < _LEAST_DISTINCT * distinct(X)


def _share_of(count: int, fewest: int, most: int, share: float) -> int:
    return int(np.clip(share * count, fewest, most))


@dataclass(frozen=True)
class _Learner:
    """Learns from some rows of a `sample`, which is in random order."""

    sample: Dataset
    kernel: Kernel
    stds: NDArray
    block_rows: int
    has_folds: bool

    def bandwidths(self, positions: NDArray) -> NDArray:
        radial, scales = self.kernel.radial, np.where(self.stds > 0, self.stds, 1.0)
        assert radial is not None
        rows = self.sample[positions]
        if self.has_folds:  # They may join duplicates, which the evidence would take for no noise.
            values = np.hstack([to_numpy(rows.X), to_numpy(rows.Y)])
            rows = rows[np.sort(np.unique(values, axis=0, return_index=True)[1])]
        # A column that only a target in small units needs must not be dropped.
        lengths = namespace(rows.Y).sqrt(column_squares(rows.centred_targets()))
        Y = rows.Y * reciprocal(lengths, lengths > 0)
        rows = replace(rows, X=replace(self.kernel, bandwidth=scales).prepare(rows.X), Y=Y)
        if rows.weights is not None:
            rows = replace(rows, weights=rows.weights * (len(rows) / rows.total_weight))
        blocks = [rows[block] for block in spans(len(rows), self.block_rows)]
        # A constant column has no gradient, so it would keep the relevance that it started with.
        relevances = learn_relevances(blocks, radial) * (self.stds > 0)
        return scales / np.maximum(relevances ** (1 / radial.power), 1 / _DROPPED)


def _measured_optimism(
    learner: _Learner,
    trials: BandwidthTrials,
    errors: NDArray,
    multiple: float,
    folds: Sequence[Fold] | None,
) -> float:
    """By how much the `errors` grow when each row's bandwidths are learned without its fold."""
    count = len(learner.sample)

    def nested(fold: Fold) -> tuple[NDArray, NDArray]:
        bandwidths = multiple * learner.bandwidths(fold.training_rows(count))
        tested = np.isin(trials.positions, fold.test)
        return trials.errors(bandwidths)[tested], errors[tested]

    pairs = zip(*parallel_map(nested, _outer_folds(folds, count)), strict=True)
    # Half of the optimism is the error of learning, which goes as one over the rows learned from.
    return _log_ratio(*map(np.concatenate, pairs))[0] * 2 / (1 + _FOLDS / (_FOLDS - 1))


def _outer_folds(folds: Sequence[Fold] | None, count: int) -> Sequence[Fold]:
    """At most `_FOLDS`, which split none of the caller's."""
    if not folds:
        return [Fold(np.arange(first, count, _FOLDS)) for first in range(_FOLDS)]
    if len(folds) <= _FOLDS or not can_merge(folds):
        return folds[-_FOLDS:]
    return [Fold(held_out_positions(folds[first::_FOLDS])) for first in range(_FOLDS)]


def _log_ratio(first: NDArray, second: NDArray) -> tuple[float, float]:
    """Of the means of two sets of squared errors (m × t), and its standard error.

    Each target counts alike, whatever its units.
    """
    units = first.sum(axis=0) + second.sum(axis=0) + TINY
    first, second = (np.sum(errors / units, axis=1) for errors in (first, second))
    if not (first.any() and second.any()):
        return 0.0, 0.0
    error = np.std(first / first.mean() - second / second.mean()) / len(first) ** 0.5
    return math.log(first.mean() / second.mean()), float(error)
