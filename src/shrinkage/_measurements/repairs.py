"""What a cleaner finds in a table, and the table with those cells rewritten."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._decomposition.cleaning import OutlierScores
from shrinkage._decomposition.robust_pca import RobustPCA, outlier_scores_of
from shrinkage._decomposition.robust_statistics import OUTLIER_Z
from shrinkage._faults.events import Event
from shrinkage._io.reader import Table
from shrinkage._measurements.columns import (
    MaskedColumns,
    NumericColumn,
    input_schema_of,
    numeric_columns,
    with_feature_names,
)
from shrinkage._measurements.event_cells import EventCells
from shrinkage._measurements.filling import refilled
from shrinkage._measurements.log import CleaningRules
from shrinkage._parsing.numbers import format_like
from shrinkage._parsing.text import is_placeholder, tidy

# Rule of thumb: a row is an outlier if more than 2 of its cells, and more than 1 in 3, are flagged.
_MOST_FLAGGED_CELLS, _ONE_FLAGGED_IN = 2, 3


@dataclass(frozen=True)
class Repairs:
    """The `verdict` on the `inputs` of a `table`. Each mask has the shape of those columns.

    A row is `unusual` if it is still an outlier without its flagged cells, or if it has too many.
    `std` has the standard deviations of the filled cells, if the model has a filler.
    A cell in a `lasting` fault is judged with its event, and no other cell is predicted from it.
    """

    table: Table
    inputs: MaskedColumns
    columns: tuple[NumericColumn, ...]
    verdict: OutlierScores
    unusual: NDArray
    lasting: EventCells
    rules: CleaningRules
    std: NDArray | None = None

    @classmethod
    def of(
        cls,
        model: Any,
        table: Table,
        inputs: MaskedColumns,
        events: Sequence[Event] = (),
        fitted: bool = False,
    ) -> "Repairs":
        """`model` is a `RobustPCA`, or an imputer, which only fills missing values.

        `fitted` says that it was learned from this table.
        """
        frame, X = inputs.frame, inputs.frame.to_numpy()
        known = input_schema_of(model).columns or numeric_columns(frame, table.formats)
        columns = tuple(
            replace(column, name=name, format=table.formats[name])
            for column, name in zip(known, frame.columns, strict=True)
        )
        rules = input_schema_of(model).rules
        lasting = EventCells.of(rules.log, events, table.frame, X)
        if not isinstance(model, RobustPCA):
            filled = np.asarray(model.transform(with_feature_names(model, X)))
            zeros = np.zeros(X.shape)
            verdict = OutlierScores(
                filled, cell_scores=zeros, row_scores=zeros[:, 0], wrong=zeros > 0
            )
            return cls(table, inputs, columns, verdict, verdict.row_flags, lasting, rules)
        verdict = outlier_scores_of(model, with_feature_names(model, X), fitted)
        if (rows := lasting.mask.any(axis=1)).any():
            X = np.where(lasting.mask, np.nan, X)
            again = outlier_scores_of(model, with_feature_names(model, X[rows]), fitted)
            verdict.expected[rows] = np.where(
                lasting.mask[rows], lasting.expected[rows], again.expected
            )
            verdict.cell_scores[rows] = again.cell_scores
            verdict.wrong[rows] &= again.wrong  # A row with an event gives weaker evidence.
        verdict, std = refilled(input_schema_of(model).filler, X, verdict, lasting.mask)
        flagged, unusual = verdict.cell_flags, verdict.row_flags
        if (rescored := unusual & (rows | flagged.any(axis=1))).any():
            rest = np.where(flagged[rescored], np.nan, X[rescored])
            unusual[rescored] = model.outlier_score(with_feature_names(model, rest)) > OUTLIER_Z
        most = np.maximum(_MOST_FLAGGED_CELLS, (~np.isnan(X)).sum(axis=1) / _ONE_FLAGGED_IN)
        unusual |= (flagged.sum(axis=1) > most) | lasting.unusual
        return cls(table, inputs, columns, verdict, unusual, lasting, rules, std)

    @cached_property
    def flagged(self) -> NDArray:
        """The spikes: cells that stand out from their row, and are in no event."""
        return self.verdict.cell_scores > self.rules.threshold

    @cached_property
    def bad(self) -> NDArray:
        """The values that are replaced."""
        certain = self.inputs.out_of_range | (
            self.lasting.mask & self.lasting.each("certain", False)
        )
        bad = (self.verdict.wrong & self.flagged) | (certain & ~self.empty_rows[:, None])
        return bad & (not self.rules.flag_only)

    @cached_property
    def rare(self) -> NDArray:
        """The values that are flagged, and kept."""
        return self.flagged & ~self.verdict.wrong

    @cached_property
    def filled(self) -> NDArray:
        """The missing values and codes that are filled."""
        return self._fillable & (not self.rules.flag_only)

    @cached_property
    def _fillable(self) -> NDArray:
        missing = self.inputs.frame.isna().to_numpy() & ~self.inputs.out_of_range
        return missing & ~self.empty_rows[:, None]

    @cached_property
    def empty_rows(self) -> NDArray:
        """With nothing to predict from, filling such a row would be inventing it."""
        return (self.inputs.frame.isna().to_numpy() | self.lasting.mask).all(axis=1)

    @cached_property
    def _words(self) -> NDArray:
        """The stray words among the numbers."""
        words = self._fillable & ~self.inputs.is_code
        rows, columns = np.nonzero(words)
        texts = self._texts[rows, self._positions[columns]]
        words[rows, columns] = [not is_placeholder(tidy(text)) for text in texts]
        return words

    @cached_property
    def listed(self) -> NDArray:
        """The cells of `flags`."""
        return self.flagged | self.inputs.mask | self._words | self.lasting.mask

    def unusual_positions(self) -> NDArray:
        """Of the unusual rows, the highest score first."""
        order = np.argsort(-self.verdict.row_scores, kind="stable")
        return order[self.unusual[order]]

    @cached_property
    def _positions(self) -> NDArray:
        return self.table.frame.columns.get_indexer(self.inputs.given.columns)

    @cached_property
    def _texts(self) -> NDArray:
        return self.table.text.to_numpy()

    def cleaned(self) -> pd.DataFrame:
        """Every cell as text: as it was in the file, or its replacement in its column's format."""
        texts, changed = self._texts.copy(), self.bad | self.filled
        # With nothing to predict from, a masked cell is left empty.
        blank = np.nonzero(self.inputs.mask & ~changed & (not self.rules.flag_only))
        texts[blank[0], self._positions[blank[1]]] = ""
        for j in np.flatnonzero(changed.any(axis=0)):
            column, rows, cells = self.columns[j], changed[:, j], texts[:, self._positions[j]]
            values = column.rounded(self.verdict.expected[rows, j])
            cells[rows] = format_like(values, column.decimals, column.format, cells[~rows])
        return pd.DataFrame(texts, columns=self.table.frame.columns, dtype=object)

    def flags(self) -> pd.DataFrame:
        """The flagged cells in the file's order. Masked cells and stray words have no score."""
        listed, lasting = self.listed, self.lasting
        (rows, columns), in_event = np.nonzero(listed), lasting.mask[listed]
        unknown = self.empty_rows[rows] & ~in_event
        expected = np.where(unknown, np.nan, self.verdict.expected[listed])
        scores = np.where(self.flagged[listed], self.verdict.cell_scores[listed], np.nan)
        kinds = np.where((self.inputs.is_code | self._words)[listed], "code", "spike")
        replaced = np.where(in_event, self.bad[listed], ~self.rare[listed])
        for j in np.unique(columns):
            expected[columns == j] = self.columns[j].rounded(expected[columns == j])
        return pd.DataFrame(
            {
                "row": self.table.rows[rows],
                "column": self.inputs.given.columns[columns],
                "value": pd.Series(self._texts[rows, self._positions[columns]], dtype=object),
                "expected": expected,
                "score": np.where(in_event, lasting.each("score", np.nan, listed), scores).round(3),
                "kind": np.where(in_event, lasting.each("kind", "", listed), kinds),
                "replaced": replaced & (not self.rules.flag_only),
            }
        )

    def fillings(self) -> pd.DataFrame:
        """The filled cells in the file's order, with three digits of their standard deviations."""
        (rows, columns), values = np.nonzero(self.filled), self.verdict.expected[self.filled]
        for j in np.unique(columns):
            values[columns == j] = self.columns[j].rounded(values[columns == j])
        std = np.full(len(rows), np.nan) if self.std is None else self.std[self.filled]
        cells = {"row": self.table.rows[rows], "column": self.inputs.given.columns[columns]}
        return pd.DataFrame(cells | {"value": values, "std": [float(f"{s:.3g}") for s in std]})

    def located(self, flags: pd.DataFrame) -> pd.DataFrame:
        """The `flags` by the rows and columns of the file itself, if it was read transposed."""
        if (transposition := self.table.transposition) is None:
            return flags
        lines = transposition.lines[self.table.frame.columns.get_indexer(flags["column"])]
        located = flags.assign(row=lines, column=flags["row"], variable=flags["column"])
        return located.sort_values("row", kind="stable")

    def rows(self) -> pd.DataFrame:
        """Each row's outlier score, and how many of its cells changed."""
        return pd.DataFrame(
            {
                "column" if self.table.transposition else "row": self.table.rows,
                "score": self.verdict.row_scores.round(3),
                "unusual": self.unusual,
                "bad_cells": self.bad.sum(axis=1),
                "gaps_filled": self.filled.sum(axis=1),
            }
        )
