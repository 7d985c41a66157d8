"""Training rows in pieces, with as much of the interface of `Rows` as needs no more than passes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import Array, Host, row_blocks
from shrinkage._core.base.draws import FOLDS, fold_numbers
from shrinkage._core.base.resources import parallel_reduce
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.pieces import Merge, Pieces, Whole
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import Triangle
from shrinkage._errors import InputError

MOST_CELLS = 64


@dataclass(frozen=True)
class Folding:
    """Which folds hold out, and which train on, the rows of each cell (cells × folds).

    A cell is a set of rows that every fold treats alike, so one summary of it serves them all.
    """

    tests: Host
    trains: Host

    @classmethod
    def even(cls, count: int) -> Self:
        """Each fold holds out one cell and trains on the rest."""
        return cls(np.eye(count, dtype=bool), ~np.eye(count, dtype=bool))

    @classmethod
    def of(cls, folds: Sequence[Fold], count: int) -> tuple[Self, Host]:
        """Also gives the cell of each of the `count` rows."""
        cells, roles = np.zeros(count, np.intp), np.zeros((1, 0), int)
        for fold in folds:
            role = np.zeros(count, np.int8)
            role[fold.training_rows(count)] += 1
            role[fold.test] += 2
            cells = 4 * cells + role
            found = np.bincount(cells) > 0
            codes, cells = np.flatnonzero(found), (np.cumsum(found) - 1)[cells]
            roles = np.column_stack([roles[codes // 4], codes % 4])
        return cls(roles >= 2, roles % 2 == 1), cells.astype(np.min_scalar_type(len(roles)))

    def folds(self, cells: Host) -> list[Fold]:
        """Among rows of these cells, the folds that have both sides."""
        folds = map(Fold.marked, self.tests[cells].T, self.trains[cells].T)
        return [fold for fold in folds if fold]


@dataclass(frozen=True)
class Piece:
    """Some rows, the position of the first among all the rows, and each one's cell."""

    rows: Rows
    start: int = 0
    cells: Host | None = None

    @property
    def positions(self) -> Host:
        return np.arange(self.start, self.start + len(self.rows))

    def __getitem__(self, index: Host) -> "Piece":
        return Piece(self.rows[index], 0, None if self.cells is None else self.cells[index])

    def __sizeof__(self) -> int:
        """A cluster's workers decide by this what to move to disk."""
        return int(self.rows.X.nbytes + self.rows.Y.nbytes)


@dataclass(frozen=True)
class Scattered:
    """`pieces` are of `Piece`. `summaries` are those of the cells, if they have been made."""

    pieces: Pieces
    count: int
    width: int
    intercept: bool
    total_weight: float
    repeats: float
    folding: Folding | None = None
    summaries: dict[int, Triangle] | None = None

    @classmethod
    def whole(cls, rows: Rows) -> Self:
        sizes = len(rows), rows.width, rows.intercept, rows.total_weight, rows.repeats
        return cls(Whole(Piece(rows)), *sizes)

    @classmethod
    def summarised(cls, pieces: Pieces, folding: Folding | None) -> Self:
        """After one pass, which is all that a linear fit needs before it chooses its strength."""
        return cls.of_summaries(pieces, folding, pieces.reduce(summaries_by_cell, merge_by_cell))

    @classmethod
    def of_summaries(
        cls, pieces: Pieces, folding: Folding | None, summaries: dict[int, Triangle]
    ) -> Self:
        totals = _merged(summaries).totals
        sizes = totals.count, len(totals.x_mean), totals.intercept, totals.weight, totals.repeats
        return cls(pieces, *sizes, folding, summaries)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, positions: Host) -> Rows:
        """These few rows, brought here."""
        order = np.argsort(positions)
        rows = joined(self.pieces.reduce(partial(_among, positions[order]), operator.add))
        return rows[np.argsort(order)]

    def reduce(self, function: Callable[[Rows], Any], merge: Merge) -> Any:
        return self.pieces.reduce(partial(_of_rows, function), merge)

    def holding_out(self, folds: Sequence[Fold]) -> Self:
        folding, cells = Folding.of(folds, self.count)
        return self._in_cells(folding, cells.__getitem__)

    def dealt(self, seed: int) -> Self:
        """In the folds of `folds.random_folds`, with no list of positions."""
        deal = partial(fold_numbers, count=self.count, seed=seed)
        return self._in_cells(Folding.even(min(FOLDS, self.count)), deal)

    def _in_cells(self, folding: Folding, cells: Callable[[Host], Host]) -> Self:
        return replace(self, pieces=self.pieces.map(partial(_with_cells, cells)), folding=folding)

    def with_summaries(self) -> "Scattered":
        if self.folding and len(self.folding.tests) > MOST_CELLS:
            raise InputError(
                f"These folds divide the rows into more than {MOST_CELLS} kinds, and each kind "
                "needs its own summary. Use fewer folds."
            )
        return self if self.summaries else self.summarised(self.pieces, self.folding)

    @property
    def summary(self) -> Triangle | None:
        return _merged(self.summaries) if self.summaries else None

    def fold_summaries(self) -> tuple[Folding, list[tuple[Triangle, Triangle]]]:
        """The folds that have both sides, and the summaries of their training and held-out rows."""
        summaries, folding = self.summaries, self.folding
        assert summaries is not None
        assert folding is not None
        present = sorted(summaries)
        usable = folding.tests[present].any(axis=0) & folding.trains[present].any(axis=0)
        if not usable.any():
            raise InputError("No fold has both rows to hold out and rows to learn from.")
        tests, trains = folding.tests[:, usable], folding.trains[:, usable]

        def of(marks: Host) -> Triangle:
            return _merged({cell: summaries[cell] for cell in present if marks[cell]})

        pairs = zip(trains.T, tests.T, strict=True)
        return Folding(tests, trains), [(of(train), of(test)) for train, test in pairs]


AnyRows: TypeAlias = Rows | Scattered


def is_sparse(rows: AnyRows) -> bool:
    return isinstance(rows, Rows) and sparse.issparse(rows.X)


def in_pieces(rows: AnyRows) -> Scattered:
    return Scattered.whole(rows) if isinstance(rows, Rows) else rows


def over_blocks(
    rows: AnyRows, function: Callable[[Rows], Any], merge: Merge, fewest: int = 256
) -> Any:
    """One pass, in blocks that stay in cache."""

    def of_piece(piece: Rows) -> Any:
        least = max(fewest, 4096) if sparse.issparse(piece.X) else fewest
        blocks = row_blocks(len(piece), piece.width, least)
        return parallel_reduce(lambda block: function(piece[block]), merge, blocks)

    return rows.reduce(of_piece, merge)


def joined(parts: Sequence[Rows]) -> Rows:
    def of(name: str) -> Array:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else np.concatenate(arrays)

    return replace(parts[0], X=of("X"), Y=of("Y"), weights=of("weights"))


def _of_rows(function: Callable[[Rows], Any], piece: Piece) -> Any:
    return function(piece.rows)


def _among(positions: Host, piece: Piece) -> list[Rows]:
    low, high = np.searchsorted(positions, [piece.start, piece.start + len(piece.rows)])
    return [piece.rows[positions[low:high] - piece.start]]


def _with_cells(cells: Callable[[Host], Host], piece: Piece) -> Piece:
    return replace(piece, cells=cells(piece.positions))


def summaries_by_cell(piece: Piece) -> dict[int, Triangle]:
    if piece.cells is None:
        return {0: Triangle.of(piece.rows)}
    return {
        int(cell): Triangle.of(piece.rows[np.flatnonzero(piece.cells == cell)])
        for cell in np.unique(piece.cells)
    }


def merge_by_cell(one: dict[int, Triangle], other: dict[int, Triangle]) -> dict[int, Triangle]:
    return one | other | {cell: one[cell].merge(other[cell]) for cell in one.keys() & other}


def _merged(summaries: dict[int, Triangle]) -> Triangle:
    return reduce(Triangle.merge, (summaries[cell] for cell in sorted(summaries)))
