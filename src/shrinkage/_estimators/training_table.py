"""The rows that a table model learns from, and which of them are held out together."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cells.columns import Column
from shrinkage._core.base.arrays import Host
from shrinkage._core.data.copies import copy_labels
from shrinkage._core.data.folds import Fold
from shrinkage._errors import InputError
from shrinkage._estimators import dependence, settings
from shrinkage._estimators.dependence import Clock
from shrinkage._estimators.features import numeric
from shrinkage._estimators.missing_values import MissingValues
from shrinkage._estimators.table_pieces import TablePieces
from shrinkage._estimators.validation_folds import make_folds, time_folds


@dataclass(frozen=True)
class TrainingTable:
    """The rows at positions `kept` among those given, whose targets have the codes `strata`.

    `missing` values are blank in the `columns`. `groups`, `moments` and `replicates` number each
    row's from 0. The `identifiers` are columns whose values are names, even if they are numbers.
    Each row `stands_for` several if it has `copies`, or if these are a sample of `pieces`.
    """

    columns: dict[str, Column]
    targets: pd.DataFrame
    weights: Host | None
    kept: Host
    strata: Host
    missing: MissingValues
    groups: Host | None = None
    moments: Host | None = None
    clock: Clock | None = None
    replicates: Host | None = None
    copies: Host | None = None
    identifiers: tuple[str, ...] = ()
    stands_for: float = 1.0
    pieces: TablePieces | None = None

    def __len__(self) -> int:
        return len(self.kept)

    def take(self, rows: Host) -> "TrainingTable":
        by_row = "weights", "kept", "groups", "moments", "replicates", "copies"
        arrays = {name: getattr(self, name) for name in by_row}
        return replace(
            self,
            columns={n: replace(c, values=c.values.iloc[rows]) for n, c in self.columns.items()},
            targets=self.targets.iloc[rows],
            **{name: own[rows] for name, own in arrays.items() if own is not None},
        )

    def without_copies(self) -> "TrainingTable":
        """One row, with their weight, stands for all its copies: so no fold can part them."""
        given = [own for own in (self.groups, self.moments) if own is not None]
        if self.pieces or (X := dependence.distinguishing(self.columns, given)) is None:
            return self
        Y = np.array([pd.factorize(cells)[0] for _, cells in self.targets.items()], float).T
        table, labels = self, copy_labels(X, Y)
        if labels is not None and labels.max() >= 2:
            firsts = np.unique(labels, return_index=True)[1]
            weights = np.bincount(labels, self.weights) * len(firsts) / len(labels)
            table, X = self.take(firsts), X[firsts]
            table = replace(table, copies=np.bincount(labels))
            even = self.weights is None and not np.ptp(weights)
            table = replace(
                table, weights=None if even else weights, stands_for=len(labels) / len(firsts)
            )
        return table if given else replace(table, replicates=dependence.replicate_labels(X))

    def folds(self, cv: Any, classes: bool) -> tuple[list[Fold] | None, str]:
        """None to leave out one row at a time, and the name of the method."""
        if self.moments is not None:
            if not (cv is None or isinstance(cv, Integral)):
                raise InputError("With time, cv can only be the number of periods to hold out.")
            slices = None if cv is None else settings.whole_number("cv", cv)
            return time_folds(self.moments, self.groups, slices), "time"
        codes, together = None, self.groups
        if together is None and (cv is None or isinstance(cv, Integral)):
            together = self.replicates
        if together is not None:
            codes = np.zeros(len(self.strata), int)
            codes[self.kept] = together
        folds = make_folds(cv, self.strata, codes, self.kept, classes)
        return folds, "rows" if folds is None else "folds" if self.groups is None else "groups"

    def for_new_groups(self, name: str) -> "TrainingTable":
        return replace(
            self,
            columns={own: column for own, column in self.columns.items() if own != name},
            groups=dependence.group_labels(self.columns[name].values),
            pieces=self._dealt_by("group", name),
        )

    def for_known_groups(self, name: str, column: Column) -> "TrainingTable":
        return replace(
            self,
            columns=self.columns | {name: column},
            groups=None,
            identifiers=(*self.identifiers, name),
            pieces=self.pieces and replace(self.pieces, group=None),
        )

    def for_later_rows(self, clock: Clock) -> "TrainingTable":
        """A row with no time comes first, so that it is learned from and never judged."""
        times = numeric(self.columns[clock.name].values)
        times = np.where((times >= clock.start) & (times <= clock.end), times, clock.start)
        return replace(
            self,
            moments=np.unique(times, return_inverse=True)[1],
            clock=clock,
            pieces=self._dealt_by("time", clock.name),
        )

    def _dealt_by(self, role: str, name: str) -> TablePieces | None:
        if not self.pieces:
            return None
        least = {name: self.pieces.sample[name].dropna().min()}
        changes: dict[str, Any] = {role: name, "fallbacks": self.pieces.fallbacks | least}
        return replace(self.pieces, **changes)
