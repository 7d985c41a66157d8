"""Folds for cross-validation: random, stratified, by group, in time, and around duplicate rows.

A list of `Fold` describes any of them. `_base.validation` makes one from `cv` and `groups`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._data.dataset import Dataset
from shrinkage._utils.arrays import Array, evenly_spaced, row_blocks, spans, take, to_numpy
from shrinkage._utils.errors import InputError

# scikit-learn's default, for `KFold` and for `TimeSeriesSplit` alike.
FOLDS = 5
# The largest prime below 2²¹: cheap to shuffle, and no cycle in the data divides it.
_MAX_SHUFFLED = 2_097_143

# Rules of thumb: columns enough to tell most rows apart cheaply, and to rule out a chance repeat.
_FIRST_COLUMNS, _MAX_COLUMNS = 8, 256
# The usual 1% level: a repeat with less chance is a duplicate, even if few rows have one.
_UNLIKELY = 0.01
# With this many draws for each distinct row, 1 − e⁻⁵, or over 99%, equal another draw.
_SATURATED = 5
# Rule of thumb: a smaller share of duplicates changes no choice, and leave-one-out is faster.
_FEW_DUPLICATES = 0.01


@dataclass(frozen=True)
class Fold:
    """Row positions. Without `train`, every row outside `test` trains."""

    test: NDArray
    train: NDArray | None = None

    @classmethod
    def marked(cls, test: NDArray, train: NDArray) -> "Fold | None":
        """From a boolean mask for each side. None if either side is empty."""
        if not (test.any() and train.any()):
            return None
        return cls(np.flatnonzero(test), None if (test ^ train).all() else np.flatnonzero(train))

    def training_rows(self, count: int) -> NDArray:
        return np.delete(np.arange(count), self.test) if self.train is None else self.train


@dataclass(frozen=True)
class FoldTable:
    """Folds for rows that are streamed or distributed, where no list of positions can be kept.

    Each row carries a fold id instead, which it shares with the rows that every fold treats alike,
    so that one summary of them serves all the folds. `tests` and `trains` (ids × folds) say which
    folds hold out each id, and which train on it. In plain k-fold, the id is the fold's number.
    """

    tests: NDArray
    trains: NDArray

    @classmethod
    def even(cls, count: int) -> Self:
        """Each fold holds out one id and trains on the rest."""
        return cls(np.eye(count, dtype=bool), ~np.eye(count, dtype=bool))

    @classmethod
    def of(cls, folds: Sequence[Fold], count: int) -> tuple[Self, NDArray]:
        """The same folds, and the fold id of each of the `count` rows."""
        ids, roles = np.zeros(count, np.intp), np.zeros((1, 0), int)
        for fold in folds:
            role = np.zeros(count, np.int8)  # One bit for training, and one for testing.
            role[fold.training_rows(count)] += 1
            role[fold.test] += 2
            ids = 4 * ids + role
            found = np.bincount(ids) > 0
            codes, ids = np.flatnonzero(found), (np.cumsum(found) - 1)[ids]
            roles = np.column_stack([roles[codes // 4], codes % 4])
        return cls(roles >= 2, roles % 2 == 1), ids.astype(np.min_scalar_type(len(roles)))


@dataclass(frozen=True)
class HeldOut:
    """Out-of-fold residuals (m × t) of the rows at `positions`."""

    positions: NDArray
    residuals: Array


def held_out_positions(folds: Sequence[Fold]) -> NDArray:
    return np.concatenate([fold.test for fold in folds])


def restrict_folds(folds: Sequence[Fold], kept: NDArray, count: int) -> list[Fold]:
    """The folds on a subset of `count` rows, renumbered, less those left with an empty side."""
    renumbered = np.full(count, -1)
    renumbered[kept] = np.arange(len(kept))

    def within(positions: NDArray) -> NDArray:
        positions = renumbered[positions]
        return positions[positions >= 0]

    result = []
    for fold in folds:
        test, train = within(fold.test), None if fold.train is None else within(fold.train)
        if len(test) and (len(kept) - len(test) if train is None else len(train)):
            result.append(Fold(test, train))
    return result


def can_merge(folds: Sequence[Fold]) -> bool:
    """Whether each trains on all the other rows, and no row is held out twice.

    Folds that overlap, as repeated ones do, could leave no training rows if they were merged.
    """
    complements = all(fold.train is None for fold in folds)
    return complements and np.bincount(held_out_positions(folds)).max() == 1


def _are_many_and_disjoint(folds: Sequence[Fold]) -> bool:
    return len(folds) > 2 * FOLDS and can_merge(folds)


def ready_to_merge(folds: Sequence[Fold]) -> list[Fold]:
    """In a random order, if `merge_folds` would join them.

    In a sorted table, neighbouring folds would together hold out a whole class, or range of y.
    """
    if not _are_many_and_disjoint(folds):
        return list(folds)
    return [folds[k] for k in np.random.default_rng(0).permutation(len(folds))]


def merge_folds(folds: Sequence[Fold], count: int = FOLDS) -> list[Fold]:
    """Merge over ten folds into `count`, to save refits. The held-out rows keep their order."""
    if not _are_many_and_disjoint(folds):
        return list(folds)
    parts = spans(len(folds), -(-len(folds) // count))
    return [Fold(held_out_positions(folds[part])) for part in parts]


def random_positions(count: int, size: int, rng: np.random.Generator) -> NDArray:
    """`size` of the positions below `count`, in random order."""
    if count <= _MAX_SHUFFLED:
        return rng.permutation(count)[:size]
    return rng.choice(count, size, replace=False)


def uniform_from(start: int, count: int, seed: int) -> NDArray:
    """Those numbers of `default_rng(seed).random` that follow the first `start`."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(count)


@lru_cache(maxsize=1)
def _shuffled_ids(count: int, seed: int) -> NDArray:
    ids, order = np.empty(count, np.int8), np.random.default_rng(seed).permutation(count)
    for number, positions in enumerate(np.array_split(order, min(FOLDS, count))):
        ids[positions] = number
    return ids


def random_fold_ids(positions: NDArray, count: int, seed: int) -> NDArray:
    """The number of the random fold that holds out each of some positions among `count`."""
    return _shuffled_ids(min(count, _MAX_SHUFFLED), seed)[positions % _MAX_SHUFFLED]


def random_folds(count: int, seed: int) -> list[Fold]:
    """Shuffled k-fold. A single row has no folds."""
    ids = random_fold_ids(np.arange(count), count, seed)
    return [Fold(np.flatnonzero(ids == k)) for k in range(min(FOLDS, count)) if count > 1]


def stratified_folds(labels: NDArray, seed: int) -> list[Fold]:
    """Random folds that each have their share of every class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return [Fold(np.sort(order[k::FOLDS])) for k in range(min(FOLDS, len(labels)))]


def group_folds(codes: NDArray) -> list[Fold]:
    """Leave one group out, for groups that are coded as whole numbers from 0."""
    order = np.argsort(codes, kind="stable")
    tests = np.split(order, np.cumsum(np.bincount(codes))[:-1])
    return ready_to_merge([Fold(test) for test in tests])


def period_starts(times: NDArray, slices: int | None = None) -> NDArray:
    """When each slice of `time_folds` starts: never at the first time, which has no past."""
    ordered = np.sort(times)
    positions = np.linspace(len(ordered) / 2, len(ordered), (slices or FOLDS) + 1)[:-1]
    second = ordered[ordered > ordered[0]].min(initial=ordered[-1] + 1)
    return np.unique(np.maximum(ordered[positions.astype(int)], second))


def time_folds(times: NDArray, groups: NDArray | None, slices: int | None = None) -> list[Fold]:
    """Successive slices of the later half of the rows, each predicted from what came before.

    Rows of one time stay together. With groups, a row's own group is never trained on either.
    """
    starts, folds = period_starts(times, slices), []
    for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
        past, present = times < start, (times >= start) & (times < stop)
        if groups is None:
            sides = [(past, present)]
        else:
            names = np.unique(groups[present])
            halves = [np.isin(groups, names[first::2]) for first in (0, 1)]
            sides = [(past & ~half, present & half) for half in halves]
        folds += [
            Fold(np.flatnonzero(test), np.flatnonzero(train))
            for train, test in sides
            if train.any() and test.any()
        ]
    if not folds:
        raise InputError("time leaves no rows with earlier ones to learn from. Check its values.")
    return folds


def with_duplicates_together(folds: list[Fold] | None, rows: Dataset) -> list[Fold] | None:
    """The folds with each row on the same side as its duplicates. None stands for leave-one-out."""
    labels = duplicate_labels(rows.X, rows.Y)
    if labels is None or not 2 < labels.max() + 1 < (1 - _FEW_DUPLICATES) * len(labels):
        return folds
    if folds is None:
        return group_folds(labels)
    originals = np.unique(labels, return_index=True)[1][labels]
    sides = ((fold.test, fold.training_rows(len(rows))) for fold in folds)
    marked = (Fold.marked(*(np.isin(originals, side) for side in both)) for both in sides)
    return list(filter(None, marked)) or folds


def duplicate_labels(X: Array, Y: NDArray) -> NDArray | None:
    """A label for each row, shared by its duplicates and counted from 0. None if there are none.

    A held-out row whose duplicate stays in training leaks its target. Rows of a few categories also
    repeat, but by chance, as new rows will: holding those out together would understate the model.
    So equal rows count as duplicates only if chance is unlikely to explain them.

    X (n × d) is dense or sparse. Y (n × t) may have no columns.
    """
    count, Y = X.shape[0], to_numpy(Y)
    targets = row_hashes(Y) * np.uint64(2**61 - 1) if Y.shape[1] else np.zeros(count, np.uint64)
    if not _has_repeats(targets):
        return None
    if sparse.issparse(X):
        X = sparse.csr_array(X)
    else:
        some = take(X, np.array(evenly_spaced(X.shape[1], _FIRST_COLUMNS)), axis=1)
        if not _has_repeats(targets + row_hashes(to_numpy(some))):
            return None
        X = to_numpy(X)
    inputs = row_hashes(X)
    _, first, labels, sizes = np.unique(
        inputs + targets, return_index=True, return_inverse=True, return_counts=True
    )
    # Sizes as uneven as random draws', with hardly a lone row, come from a small population.
    saturated = sizes.mean() >= _SATURATED and sizes.var() > sizes.mean() / 4
    if len(first) in (1, count) or saturated:
        return None
    # Related columns recur more than independent ones. Rows with the same inputs and another
    # target show how much more: twice their share allows for targets that the inputs predict.
    agreement = _others_alike(targets[first]) / (len(first) - 1)
    differing = _others_alike(inputs)[first] + 1 - sizes
    usual = 2 * _others_alike(inputs[first]).mean() / max(1 - agreement.mean(), _UNLIKELY)
    alone = count * _chance_of_inputs(X[first])
    # No relation between columns makes up for odds as long as these.
    expected = np.maximum(alone, np.maximum(differing, usual * (alone > _UNLIKELY**4)))
    chance = -np.expm1(-expected * agreement)
    excess = (np.mean(sizes > 1) - chance.mean()) / max(1 - chance.mean(), _UNLIKELY)
    duplicated = (sizes > 1) & (chance < max(excess / 2, _UNLIKELY))
    if not duplicated.any():
        return None
    originals = np.where(duplicated[labels], first[labels], np.arange(count))
    return np.unique(originals, return_inverse=True)[1]


def row_hashes(X: Array) -> NDArray:
    """A 64-bit number for each dense or sparse row, equal where the rows are."""
    # Model files hold these, and NumPy keeps a bit generator's raw stream the same for ever.
    factors: Any = np.random.PCG64(0).random_raw(X.shape[1]) | np.uint64(1)

    def mixed(values: NDArray, factors: NDArray) -> NDArray:
        bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # −0 becomes 0.
        bits = (bits ^ (bits >> 32)) * factors
        return bits ^ (bits >> 29)

    if sparse.issparse(X):
        X = sparse.csr_array(X)
        sums = np.zeros(X.nnz + 1, np.uint64)
        for some in row_blocks(X.nnz, 4):
            sums[1:][some] = mixed(X.data[some], factors[X.indices[some]])
        return np.diff(np.cumsum(sums, out=sums)[X.indptr])
    return np.concatenate([mixed(X[some], factors).sum(axis=1) for some in row_blocks(*X.shape)])


def _has_repeats(keys: NDArray) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def _others_alike(values: NDArray) -> NDArray:
    """For each value, how many others equal it."""
    _, labels, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[labels] - 1


def _chance_of_inputs(X: Array) -> NDArray:
    """The chance that a new row equals each of these distinct rows, for independent columns."""
    if sparse.issparse(X):
        X = X[:, np.argsort(-np.bincount(X.indices, minlength=X.shape[1]))[:_MAX_COLUMNS]].tocsc()
    chance = np.ones(X.shape[0])
    for j in evenly_spaced(X.shape[1], _MAX_COLUMNS):
        if sparse.issparse(X):
            stored = slice(X.indptr[j], X.indptr[j + 1])
            column = np.bincount(X.indices[stored], X.data[stored], len(chance))
            alike = np.full(len(column), np.count_nonzero(column == 0) - 1)
            alike[column != 0] = _others_alike(column[column != 0])
        else:
            alike = _others_alike(X[:, j])
        chance *= alike / (len(chance) - 1)
        if chance.max() * len(chance) < _UNLIKELY**2:
            break
    return chance
