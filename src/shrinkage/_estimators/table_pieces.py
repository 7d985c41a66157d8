"""All the rows of a table that is too large to hold, as a table model's features and folds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cells.remarks import Remarks
from shrinkage._cells.text import case_matters, cell_text, fold
from shrinkage._core.base.arrays import Host
from shrinkage._core.base.draws import FOLDS
from shrinkage._core.data.cluster import OnCluster
from shrinkage._core.data.pieces import Pieces
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import (
    Folding,
    Piece,
    Scattered,
    merge_by_cell,
    summaries_by_cell,
)
from shrinkage._errors import InputError
from shrinkage._estimators.encoder import Encoder
from shrinkage._estimators.features import numeric
from shrinkage._estimators.missing_values import MissingValues
from shrinkage._estimators.validation_folds import period_starts

_GROUP_FOLDS = 10

Targets = Callable[[pd.DataFrame], Host]


def standardised(means: Host, scales: Host, targets: pd.DataFrame) -> Host:
    return (targets.to_numpy(np.float64) - means) / scales


def class_indicators(classes: Host, targets: pd.DataFrame) -> Host:
    cased = case_matters(list(map(cell_text, classes)))
    codes, keys = keys_of(targets.iloc[:, 0], cased)
    matches = (keys[:, None] == keys_of(pd.Series(classes), cased)[1])[codes]
    if not (known := matches.any(axis=1)).all():
        raise InputError(
            f"The class in row {targets.index[known.argmin()]} is one of too many. If the target "
            "is a quantity, use --task regression."
        )
    return matches.astype(np.float64)


def _complete(values: pd.Series) -> pd.Series:
    if values.hasnans:
        row = values.isna().idxmax()
        raise InputError(
            f"Column {values.name!r} is empty in row {row}. Fill it in or drop the row."
        )
    return values


def keys_of(values: pd.Series, cased: bool = False) -> tuple[Host, Host]:
    """Each row's position among keys that match however a part of the file typed or spelt them."""
    codes, distinct = pd.factorize(_complete(values))
    return codes, np.array([fold(cell_text(value), cased) for value in distinct], object)


@dataclass(frozen=True)
class _Dealer:
    """Gives a row its cell from the row alone. The sample's groups are dealt in turn."""

    group: str | None
    time: str | None
    known: pd.Index
    starts: Host
    sides: int

    @classmethod
    def of(cls, sample: pd.DataFrame, group: str | None, time: str | None) -> "_Dealer":
        known = pd.Index(np.unique(keys_of(sample[group])[1]) if group else [], object)
        starts = period_starts(numeric(sample[time])) if time else np.zeros(0)
        sides = 1 + bool(group) if time else min(len(known), _GROUP_FOLDS) if group else FOLDS
        return cls(group, time, known, starts, sides)

    @property
    def folding(self) -> Folding:
        """In time, a period is predicted from earlier ones, and half its groups from the rest."""
        if not self.time:
            return Folding.even(self.sides)
        period, side = np.array([*product(range(len(self.starts) + 1), range(self.sides))]).T
        held, half = period[self.sides :], side[self.sides :]
        period, side = period[:, None], side[:, None]
        others = (side != half) | (self.sides == 1)
        return Folding((period == held) & (side == half), (period < held) & others)

    def cells(self, frame: pd.DataFrame) -> Host:
        numbers = pd.util.hash_array(frame.index.to_numpy(np.uint64)) >> np.uint64(1)
        if self.group:
            codes, keys = keys_of(frame[self.group])
            places = self.known.get_indexer(keys)
            numbers = np.where(places < 0, pd.util.hash_array(keys) >> np.uint64(12), places)[codes]
        cells = (numbers % self.sides).astype(int)
        if self.time:
            moments = numeric(_complete(frame[self.time]))
            cells += self.sides * np.searchsorted(self.starts, moments, "right")
        return cells


@dataclass(frozen=True)
class TablePieces:
    """`frames` are pieces of a typed frame, labelled by row number, and the remarks on it.

    `head` has the first rows in order. The `sample` is drawn from all `count` rows, and
    `notes` are on reading it. Rows whose target is among the `missing` values are left out. A row
    without its group or time is dealt by the `fallbacks`, and refused if there is none.
    """

    frames: Pieces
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
        blanked, notes = self.missing.blanked(frame)
        return frame.assign(**blanked).dropna(subset=self.targets), notes

    def rows(
        self, frame: pd.DataFrame, encoder: Encoder, targets: Targets
    ) -> tuple[Rows, list[str]]:
        encoded = encoder.encode(frame)
        return Rows(encoded.matrix, targets(frame[self.targets])), encoded.notes

    def scattered(
        self, encoder: Encoder, targets: Targets, folds: bool, keep: bool
    ) -> tuple[Scattered, Remarks]:
        """Summarised in one pass. With `keep` they stay in the workers, and are numbered."""
        dealer = None
        if folds or self.group or self.time:
            dealer = _Dealer.of(self.sample.fillna(self.fallbacks), self.group, self.time)
        recipe = replace(self, frames=Pieces(), head=None, sample=None)
        both = self.frames.map(partial(recipe._piece, encoder, targets, dealer))
        both = both.keep() if keep else both
        summaries, remarks = both.reduce(_summarise, _merge)
        pieces = both.map(itemgetter(0))
        if keep and isinstance(pieces, OnCluster):
            sizes = pieces.zipped(_size).reduce(lambda size: [size], list.__add__)
            pieces = pieces.zipped(_renumbered, np.cumsum([0, *sizes[:-1]]).tolist())
        rows = Scattered.of_summaries(pieces, dealer.folding if dealer else None, summaries)
        return rows, remarks

    def _piece(
        self,
        encoder: Encoder,
        targets: Targets,
        dealer: _Dealer | None,
        part: tuple[pd.DataFrame, Remarks],
    ) -> tuple[Piece | None, Remarks]:
        frame, dropped = self.labelled(part[0])
        if frame.empty:
            return None, part[1].merge(Remarks.of(dropped, {}))
        rows, notes = self.rows(frame, encoder, targets)
        cells = dealer.cells(frame.fillna(self.fallbacks)) if dealer else None
        said = Remarks.of([*dropped, *notes], {})
        return Piece(rows, int(frame.index[0]), cells), part[1].merge(said)


def _summarise(both: tuple[Piece | None, Remarks]) -> tuple[dict, Remarks]:
    return summaries_by_cell(both[0]) if both[0] else {}, both[1]


def _merge(one: tuple[dict, Remarks], other: tuple[dict, Remarks]) -> tuple[dict, Remarks]:
    return merge_by_cell(one[0], other[0]), one[1].merge(other[1])


def _size(piece: Piece | None) -> int:
    return len(piece.rows) if piece else 0


def _renumbered(piece: Piece | None, start: int) -> Piece | None:
    return piece and replace(piece, start=start)
