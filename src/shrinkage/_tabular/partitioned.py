"""All the rows of a table that is too large to hold, as a table model's features and folds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._data.cluster import DaskPartitions
from shrinkage._data.dataset import Dataset, QRFactor
from shrinkage._data.folds import FOLDS, FoldTable, period_starts
from shrinkage._data.partitions import (
    DistributedDataset,
    Partition,
    Partitions,
    concatenate_rows,
    merge_by_fold_id,
    summaries_by_fold_id,
)
from shrinkage._linear.distributed import MOST_VALIDATION_ROWS
from shrinkage._parsing.formats import MergedNotes
from shrinkage._tabular.encoder import Encoder, MissingValues
from shrinkage._tabular.features import matching_keys, numeric
from shrinkage._utils.errors import InputError

# A rule of thumb: more folds of groups waste fewer rows, but each needs a summary of its own.
_GROUP_FOLDS = 10
# 64 MB of float64: the largest sample of the features that is kept, to save a pass.
_MOST_SAMPLE_CELLS = 2**23

TargetCoder = Callable[[pd.DataFrame], NDArray]


def _complete(values: pd.Series) -> pd.Series:
    if values.hasnans:
        row = values.isna().idxmax()
        raise InputError(
            f"Column {values.name!r} is empty in row {row}. Fill it in or drop the row."
        )
    return values


def keys_of(values: pd.Series, cased: bool = False) -> tuple[NDArray, NDArray]:
    """Each row's position among keys that match however a part of the file typed or spelt them."""
    codes, keys = matching_keys(_complete(values), cased)
    return codes, np.array(keys[:-1], object)


@dataclass(frozen=True)
class _FoldAssigner:
    """Puts a row in a cell of the `FoldTable`, from that row alone, so that any worker can do it.

    A cell is a period, which begins at one of the `starts`, and one of the `n_splits` of the rows
    or groups. The groups `known` from the sample take the splits in turn, and others are hashed.
    """

    group: str | None
    time: str | None
    known: pd.Index
    starts: NDArray
    n_splits: int

    @classmethod
    def of(cls, sample: pd.DataFrame, group: str | None, time: str | None) -> Self:
        known = pd.Index(np.unique(keys_of(sample[group])[1]) if group else [], object)
        starts = period_starts(numeric(sample[time])) if time else np.zeros(0)
        n_splits = 1 + bool(group) if time else min(len(known), _GROUP_FOLDS) if group else FOLDS
        return cls(group, time, known, starts, n_splits)

    @property
    def fold_table(self) -> FoldTable:
        """In time, a period is predicted from earlier ones, and half its groups from the rest."""
        if not self.time:
            return FoldTable.even(self.n_splits)
        period, split = np.array([*product(range(len(self.starts) + 1), range(self.n_splits))]).T
        held, half = period[self.n_splits :], split[self.n_splits :]
        period, split = period[:, None], split[:, None]
        others = (split != half) | (self.n_splits == 1)
        return FoldTable((period == held) & (split == half), (period < held) & others)

    def fold_ids(self, frame: pd.DataFrame) -> NDArray:
        numbers = pd.util.hash_array(frame.index.to_numpy(np.uint64)) >> np.uint64(1)
        if self.group:
            codes, keys = keys_of(frame[self.group])
            positions = self.known.get_indexer(keys)
            hashes = pd.util.hash_array(keys) >> np.uint64(12)
            numbers = np.where(positions < 0, hashes, positions)[codes]
        fold_ids = (numbers % self.n_splits).astype(int)
        if self.time:
            times = numeric(_complete(frame[self.time]))
            fold_ids += self.n_splits * np.searchsorted(self.starts, times, "right")
        return fold_ids


@dataclass(frozen=True)
class PartitionedTable:
    """`frames` are partitions of a typed frame, labelled by row number, and the remarks on it.

    `head` has the first rows in order. The `sample` is drawn from all `count` rows, and
    `notes` are on reading it. Rows whose target is among the `missing` values are left out. A row
    without its group or time takes that of the `fallbacks`, and is refused if there is none.
    """

    frames: Partitions
    head: pd.DataFrame
    sample: pd.DataFrame
    count: int
    notes: tuple[str, ...]
    targets: list[str]
    group: str | None
    time: str | None
    missing: MissingValues = field(default_factory=MissingValues)
    fallbacks: dict[str, Any] = field(default_factory=dict)

    def labelled(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        notes: list[str] = []
        return self.missing.blanked_frame(frame, notes).dropna(subset=self.targets), notes

    def rows(
        self, frame: pd.DataFrame, encoder: Encoder, targets: TargetCoder
    ) -> tuple[Dataset, list[str]]:
        encoded = encoder.encode(frame)
        return Dataset(encoded.matrix, targets(frame[self.targets])), encoded.notes

    def distributed(
        self, encoder: Encoder, targets: TargetCoder, folds: bool, keep: bool
    ) -> tuple[DistributedDataset, MergedNotes]:
        """Summarised in one pass. With `keep` they stay in the workers, and are numbered."""
        assigner = None
        if folds or self.group or self.time:
            assigner = _FoldAssigner.of(self.sample.fillna(self.fallbacks), self.group, self.time)
        # Only what the workers need is sent to them.
        bare = replace(self, frames=Partitions(), head=None, sample=None)
        both = self.frames.map(partial(bare._partition, encoder, targets, assigner))
        both = both.keep() if keep else both
        cells = MOST_VALIDATION_ROWS * len(encoder.centres)
        samples = not keep and self.count > MOST_VALIDATION_ROWS and cells <= _MOST_SAMPLE_CELLS
        rate = MOST_VALIDATION_ROWS / self.count if samples else 0
        summaries, drawn, remarks = both.reduce(partial(_summarise, rate), _merge)
        partitions = both.map(itemgetter(0))
        if keep and isinstance(partitions, DaskPartitions):
            sizes = partitions.zipped(_size).reduce(lambda size: [size], list.__add__)
            partitions = partitions.zipped(_renumbered, np.cumsum([0, *sizes[:-1]]).tolist())
        rows = DistributedDataset.of_summaries(
            partitions, assigner.fold_table if assigner else None, summaries
        )
        return replace(rows, sample=_joined(drawn, min(len(rows), MOST_VALIDATION_ROWS))), remarks

    def _partition(
        self,
        encoder: Encoder,
        targets: TargetCoder,
        assigner: _FoldAssigner | None,
        part: tuple[pd.DataFrame, MergedNotes],
    ) -> tuple[Partition | None, MergedNotes]:
        frame, dropped = self.labelled(part[0])
        if frame.empty:
            return None, part[1].merge(MergedNotes.of(dropped, {}))
        rows, notes = self.rows(frame, encoder, targets)
        fold_ids = assigner.fold_ids(frame.fillna(self.fallbacks)) if assigner else None
        said = MergedNotes.of([*dropped, *notes], {})
        return Partition(rows, int(frame.index[0]), fold_ids), part[1].merge(said)


class _Summary(NamedTuple):
    factors: dict[int, QRFactor]  # of each fold id
    drawn: list[Partition]
    remarks: MergedNotes


def _summarise(rate: float, both: tuple[Partition | None, MergedNotes]) -> _Summary:
    """It also draws this share of the rows."""
    partition, remarks = both
    if partition is None:
        return _Summary({}, [], remarks)
    draws = pd.util.hash_array(partition.positions.astype(np.uint64)) / 2.0**64
    drawn = [partition[np.flatnonzero(draws > 1 - rate)]] if rate else []
    return _Summary(summaries_by_fold_id(partition), drawn, remarks)


def _merge(one: _Summary, other: _Summary) -> _Summary:
    factors = merge_by_fold_id(one.factors, other.factors)
    return _Summary(factors, one.drawn + other.drawn, one.remarks.merge(other.remarks))


def _joined(drawn: list[Partition], wanted: int) -> Partition | None:
    """None if they are under half the rows `wanted`, as when most rows have no target."""
    if 2 * sum(len(own.rows) for own in drawn) < wanted:
        return None
    ids = [own.fold_ids for own in drawn if own.fold_ids is not None]
    rows = concatenate_rows([own.rows for own in drawn])
    return Partition(rows, 0, np.concatenate(ids) if ids else None)


def _size(partition: Partition | None) -> int:
    return len(partition.rows) if partition else 0


def _renumbered(partition: Partition | None, start: int) -> Partition | None:
    return partition and replace(partition, start=start)
