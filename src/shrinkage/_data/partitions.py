"""Data in consecutive partitions that can only be visited: in memory, streamed or distributed.

A solver sends a function to every partition and merges the small results. The order of merging is
fixed, so the answer does not depend on which partition was ready first.
"""

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._data.dataset import Dataset, QRFactor
from shrinkage._data.folds import FOLDS, Fold, FoldTable, random_fold_ids
from shrinkage._utils.arrays import Array, row_blocks
from shrinkage._utils.errors import InputError
from shrinkage._utils.resources import parallel_reduce, taking_cores

Function = Callable[[Any], Any]
Merge = Callable[[Any, Any], Any]

# Rule of thumb: each reader holds a partition, so more would cost memory and wait on the disk.
_MAX_READERS = 4
# Rule of thumb: slicing a sparse matrix has a fixed cost, which blocks this tall outweigh.
_MIN_SPARSE_ROWS = 4096
# Rule of thumb: each fold id needs its own d × d summary, which every partition sends back.
MAX_FOLD_IDS = 64


def applied(function: Function, item: Any) -> Any:
    """function(item), except that None stands for a partition with no rows, and stays None."""
    return None if item is None else function(item)


def merged(merge: Merge, results: Iterable[Any]) -> Any:
    """Merge the results from left to right, skipping any None."""

    def step(one: Any, other: Any) -> Any:
        return other if one is None else one if other is None else merge(one, other)

    return reduce(step, results, None)


def add_each(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip(one, other, strict=True))


class Partitions:
    """A sequence of items, each for some of the rows.

    The functions that visit them may be pickled, so they must not refer to the partitions.
    """

    def map(self, function: Function) -> "Partitions":
        """Lazy, unless the data is in memory: each later pass runs the function again."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        """The partitions in order, with only a few in this process at a time."""
        raise NotImplementedError

    def reduce(self, function: Function, merge: Merge) -> Any:
        """One pass, which merges the function's results."""
        return merged(merge, self.map(function))

    def keep(self) -> "Partitions":
        """Compute the partitions once for all later passes, if there is anywhere to hold them."""
        return self

    def update(self, function: Function, merge: Merge) -> Any:
        """`reduce` by a function that changes the kept partitions, which must have `copy`."""
        return self.reduce(function, merge)

    def stacked(self, function: Function, shape: tuple[int, ...], dtype: Any) -> Array:
        """One array of the function's results, which have this shape for each row."""
        raise NotImplementedError


@dataclass(frozen=True)
class InMemory(Partitions):
    """All the data, in memory."""

    item: Any

    def map(self, function: Function) -> "InMemory":
        return InMemory(applied(function, self.item))

    def __iter__(self) -> Iterator[Any]:
        yield self.item

    def stacked(self, function: Function, shape: tuple[int, ...], dtype: Any) -> Array:
        return function(self.item)


@dataclass(frozen=True)
class Streamed(Partitions):
    """Each pass calls `source` afresh, and works on a partition for each core."""

    source: Callable[[], Iterable[Any]]
    steps: tuple[Function, ...] = ()

    def map(self, function: Function) -> "Streamed":
        return Streamed(self.source, (*self.steps, function))

    def __iter__(self) -> Iterator[Any]:
        def work(item: Any) -> Any:
            for step in self.steps:
                item = applied(step, item)
            return item

        with taking_cores(_MAX_READERS) as workers:
            pool, reader = ThreadPoolExecutor(workers), threading.get_ident()
            pending: deque[Future[Any]] = deque()
            try:
                for item in self.source():
                    pending.append(pool.submit(work, item))
                    if len(pending) > workers:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                # An abandoned pass may be collected on a worker, which cannot wait for itself.
                pool.shutdown(wait=threading.get_ident() == reader, cancel_futures=True)


@dataclass(frozen=True)
class Partition:
    """Some rows, the position of the first among all the rows, and each one's fold id."""

    rows: Dataset
    start: int = 0
    fold_ids: NDArray | None = None

    @property
    def positions(self) -> NDArray:
        return np.arange(self.start, self.start + len(self.rows))

    def __getitem__(self, index: NDArray) -> "Partition":
        return Partition(
            self.rows[index], 0, None if self.fold_ids is None else self.fold_ids[index]
        )

    def __sizeof__(self) -> int:
        """A cluster's workers decide by this what to move to disk."""
        return int(self.rows.X.nbytes + self.rows.Y.nbytes)


@dataclass(frozen=True)
class DistributedDataset:
    """A `Dataset` as a sequence of `Partition`, with the QR factor of each fold id once known.

    A `sample` of its rows, if one was kept, saves a pass to measure the held-out error.
    """

    partitions: Partitions
    count: int
    width: int
    intercept: bool
    total_weight: float
    repeats: float
    fold_table: FoldTable | None = None
    summaries: dict[int, QRFactor] | None = None
    sample: Partition | None = None

    @classmethod
    def whole(cls, rows: Dataset) -> Self:
        sizes = len(rows), rows.width, rows.intercept, rows.total_weight, rows.repeats
        return cls(InMemory(Partition(rows)), *sizes)

    @classmethod
    def of_summaries(
        cls, partitions: Partitions, fold_table: FoldTable | None, summaries: dict[int, QRFactor]
    ) -> Self:
        stats = _merged(summaries).stats
        sizes = stats.count, len(stats.x_mean), stats.intercept, stats.weight, stats.repeats
        return cls(partitions, *sizes, fold_table, summaries)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, positions: NDArray) -> Dataset:
        """Fetch a few rows."""
        order = np.argsort(positions)
        rows = concatenate_rows(
            self.partitions.reduce(partial(_among, positions[order]), operator.add)
        )
        return rows[np.argsort(order)]

    def reduce(self, function: Callable[[Dataset], Any], merge: Merge) -> Any:
        return self.partitions.reduce(partial(_of_rows, function), merge)

    def sampled(self) -> Self:
        """Only the rows of the `sample`, if there is one."""
        if self.sample is None:
            return self
        return replace(self, partitions=InMemory(self.sample), count=len(self.sample.rows))

    def with_folds(self, folds: Sequence[Fold]) -> Self:
        """The same rows, in these folds."""
        fold_table, ids = FoldTable.of(folds, self.count)
        return self._with_fold_ids(fold_table, ids.__getitem__)

    def with_random_folds(self, seed: int) -> Self:
        """The same rows in the folds of `random_folds`, with no list of positions."""
        ids_of = partial(random_fold_ids, count=self.count, seed=seed)
        return self._with_fold_ids(FoldTable.even(min(FOLDS, self.count)), ids_of)

    def _with_fold_ids(self, fold_table: FoldTable, ids_of: Callable[[NDArray], NDArray]) -> Self:
        partitions = self.partitions.map(partial(_assign_fold_ids, ids_of))
        return replace(self, partitions=partitions, fold_table=fold_table, sample=None)

    def with_summaries(self) -> Self:
        """After one pass, which is all that a linear fit needs before it chooses alpha."""
        if self.fold_table and len(self.fold_table.tests) > MAX_FOLD_IDS:
            raise InputError(
                f"These folds cut the rows into more than {MAX_FOLD_IDS} sets, and each set needs "
                "its own summary. Use fewer folds, or folds that do not overlap."
            )
        if self.summaries:
            return self
        summaries = self.partitions.reduce(summaries_by_fold_id, merge_by_fold_id)
        return self.of_summaries(self.partitions, self.fold_table, summaries)

    @property
    def summary(self) -> QRFactor | None:
        return _merged(self.summaries) if self.summaries else None

    def fold_summaries(self) -> tuple[FoldTable, list[tuple[QRFactor, QRFactor]]]:
        """The folds that have both sides, and the summaries of their training and held-out rows."""
        summaries, fold_table = self.summaries, self.fold_table
        assert summaries is not None
        assert fold_table is not None
        present = sorted(summaries)
        usable = fold_table.tests[present].any(axis=0) & fold_table.trains[present].any(axis=0)
        if not usable.any():
            raise InputError("No fold has both rows to hold out and rows to learn from.")
        tests, trains = fold_table.tests[:, usable], fold_table.trains[:, usable]

        def of(mask: NDArray) -> QRFactor:
            return _merged({k: summaries[k] for k in present if mask[k]})

        pairs = zip(trains.T, tests.T, strict=True)
        return FoldTable(tests, trains), [(of(train), of(test)) for train, test in pairs]


AnyDataset: TypeAlias = Dataset | DistributedDataset


def is_sparse(rows: AnyDataset) -> bool:
    return isinstance(rows, Dataset) and sparse.issparse(rows.X)


def as_distributed(rows: AnyDataset) -> DistributedDataset:
    return DistributedDataset.whole(rows) if isinstance(rows, Dataset) else rows


def over_blocks(
    rows: AnyDataset, function: Callable[[Dataset], Any], merge: Merge, fewest: int = 256
) -> Any:
    """One pass, in blocks that stay in cache."""

    def of_partition(partition: Dataset) -> Any:
        least = max(fewest, _MIN_SPARSE_ROWS) if sparse.issparse(partition.X) else fewest
        blocks = row_blocks(len(partition), partition.width, least)
        return parallel_reduce(lambda block: function(partition[block]), merge, blocks)

    return rows.reduce(of_partition, merge)


def concatenate_rows(parts: Sequence[Dataset]) -> Dataset:
    def of(name: str) -> Array:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else np.concatenate(arrays)

    return replace(parts[0], X=of("X"), Y=of("Y"), weights=of("weights"))


def _of_rows(function: Callable[[Dataset], Any], partition: Partition) -> Any:
    return function(partition.rows)


def _among(positions: NDArray, partition: Partition) -> list[Dataset]:
    low, high = np.searchsorted(positions, [partition.start, partition.start + len(partition.rows)])
    return [partition.rows[positions[low:high] - partition.start]]


def _assign_fold_ids(ids_of: Callable[[NDArray], NDArray], partition: Partition) -> Partition:
    return replace(partition, fold_ids=ids_of(partition.positions))


def summaries_by_fold_id(partition: Partition) -> dict[int, QRFactor]:
    """The QR factor of the rows of each fold id."""
    if (ids := partition.fold_ids) is None:
        return {0: QRFactor.of(partition.rows)}
    return {int(k): QRFactor.of(partition.rows[np.flatnonzero(ids == k)]) for k in np.unique(ids)}


def merge_by_fold_id(one: dict[int, QRFactor], other: dict[int, QRFactor]) -> dict[int, QRFactor]:
    return one | other | {k: one[k].merge(other[k]) for k in one.keys() & other}


def _merged(summaries: dict[int, QRFactor]) -> QRFactor:
    return reduce(QRFactor.merge, (summaries[k] for k in sorted(summaries)))
