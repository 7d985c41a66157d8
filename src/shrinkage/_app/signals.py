"""The signals in a table: which way they run, and the table with their noise removed."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._app.measurements import (
    as_fitted,
    as_floats,
    blanked,
    measured,
    measures_of,
    missing_codes_of,
    notes_on,
)
from shrinkage._app.row_order import runs_down
from shrinkage._cells.headers import counted, stem
from shrinkage._cells.numbers import spell_like
from shrinkage._core.base.arrays import Host
from shrinkage._core.data.missing_codes import MissingCodes
from shrinkage._errors import InputError
from shrinkage._estimators.intake import Measure
from shrinkage._estimators.missing_values import cell_notes, missing_notes
from shrinkage._io.table_reader import Table

_SHORTEST, _FEWEST_TO_SCREEN = 8, 10
_FAMILY_SHARE, _STEADY, _MOST_GAPS = 0.6, 0.8, 0.25
_FEWEST_CELLS, _FEWEST_UNORDERED_ROWS = 3, 20
_VERB = "Copied unchanged"
_KEPT = "is far beyond the other values, and was left out of the fit and copied"


def choose_signals(
    table: Table, ignored: Sequence[str], along: str | None
) -> tuple[pd.DataFrame, MissingCodes, str, list[str]]:
    """The readings to denoise, their codes, their layout as `Denoiser` names it, and notes."""
    count = len(table.frame)
    if table.turn and along:  # The flag speaks of the file.
        along = "rows" if along == "columns" else "columns"
    names, notes = measured(table, ignored, _VERB, screen=count >= _FEWEST_TO_SCREEN)
    if not names:
        raise InputError(" ".join(["There is no column of measurements to denoise.", *notes]))
    given = as_floats(table.frame[names], names)
    # A wild cell may be a sharp line. The denoiser sets such cells aside, and keeps them.
    inputs = blanked(given, (codes := missing_codes_of(given, table)).codes_only)
    commonest, size = Counter(map(stem, names)).most_common(1)[0]
    family = size >= max(_SHORTEST, _FAMILY_SHARE * len(names))
    wide = family or (len(names) >= _SHORTEST and 4 * len(names) > count)
    reasons = {name: _unfit(values) for name, values in inputs.items()}
    measures = inputs[[name for name, reason in reasons.items() if not reason]]
    layout = "rows" if wide else "cells"
    if along == "columns" or (along is None and runs_down(table, measures, wide)):
        layout = "columns"
    elif wide:
        outside = [name for name in names if family and stem(name) != commonest]
        reasons = dict.fromkeys(outside, "is not part of the signal")
    notes += notes_on(reasons, _VERB)
    inputs = inputs.drop(columns=[name for name, reason in reasons.items() if reason])
    if layout == "columns" and count < 2 * _SHORTEST:
        raise InputError(f"A signal takes at least {2 * _SHORTEST} rows, not {count}.")
    if inputs.empty:
        raise InputError(" ".join(["There is no noisy column to denoise.", *notes]))
    if layout == "cells" and (inputs.shape[1] < _FEWEST_CELLS or count < _FEWEST_UNORDERED_ROWS):
        raise InputError(
            f"{counted(count, 'row')} of {counted(inputs.shape[1], 'measurement')} are too few to "
            "tell noise from signal. If each column is a signal in time, give --along columns."
        )
    codes = codes.take(given.columns.get_indexer(inputs.columns))
    cells = given[inputs.columns].to_numpy()
    notes += missing_notes(codes.codes_only, cells, inputs.columns, inputs.index)
    return inputs, codes, layout, notes


def _unfit(column: pd.Series) -> str | None:
    """Why a column that stands by itself has no noise that could be removed."""
    values = column.dropna().to_numpy()
    if len(values) < (1 - _MOST_GAPS) * len(column):
        return "has too many gaps"
    if len(values) < 2 * _SHORTEST:
        return None
    steps = np.diff(values)
    if np.mean(steps == 0) > _STEADY or np.isin(values, (values.min(), values.max())).all():
        return "holds a state or a setting"
    return "only rises or only falls" if (steps >= 0).all() or (steps <= 0).all() else None


def bridged(inputs: pd.DataFrame, layout: str) -> pd.DataFrame:
    """With straight lines across the gaps in a signal, and without the rows that still have any."""
    if not inputs.isna().to_numpy().any():
        return inputs
    if layout != "cells":
        inputs = inputs.interpolate(axis=int(layout == "rows"), limit_direction="both")
    if (complete := inputs.dropna()).empty:
        empty = inputs.columns[inputs.isna().all()]
        cause = f"Column {empty[0]!r} is empty" if len(empty) else "Every row has a gap"
        raise InputError(f"{cause}. Fill the gaps first, as shrinkage clean does.")
    return complete


@dataclass(frozen=True)
class DenoisedTable:
    """`before` and `after` hold the `inputs`' usable rows, with their gaps bridged."""

    table: Table
    inputs: pd.DataFrame
    before: pd.DataFrame
    after: pd.DataFrame

    @classmethod
    def of(
        cls, model: Any, table: Table, inputs: pd.DataFrame, before: pd.DataFrame
    ) -> "DenoisedTable":
        after = model.denoise(as_fitted(model, before.to_numpy()))
        return cls(table, inputs, before, pd.DataFrame(after, before.index, before.columns))

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        return measures_of(self.inputs, self.table.spellings)

    def notes(self, codes: MissingCodes) -> list[str]:
        X, after = self.inputs.to_numpy(), self.after.reindex(self.inputs.index).to_numpy()
        kept = codes.wild(X) & np.isclose(X, after)
        notes = cell_notes(X, kept, self.inputs.columns, self.inputs.index, _KEPT)
        gaps, skipped = int(self.inputs.isna().to_numpy().sum()), len(self.inputs) - len(self.after)
        notes += [f"Left {counted(gaps, 'gap')} unfilled: shrinkage clean fills them."] * bool(gaps)
        return notes + [f"{_VERB} {counted(skipped, 'row')} with gaps."] * bool(skipped)

    def cells(self) -> pd.DataFrame:
        """Every cell as text: as it was in the file, or denoised in its column's style."""
        texts, columns = self.table.text.to_numpy().copy(), self.table.frame.columns
        values: Host = self.after.reindex(self.inputs.index).to_numpy()
        changes = np.nan_to_num(np.abs(values - self.inputs.to_numpy()))
        for j, measure in enumerate(self.measures):
            if not (rows := changes[:, j] > 0).any():
                continue
            # Rounding as coarse as the file's could put much of the noise back.
            needed = math.ceil(-math.log10(changes[rows, j].mean() / 20))
            finer = replace(
                measure, decimals=max(measure.decimals, min(needed, measure.decimals + 3))
            )
            column = texts[:, columns.get_loc(measure.name)]
            numbers = finer.plausible(values[rows, j])
            column[rows] = spell_like(numbers, finer.decimals, finer.spelling, column)
        return pd.DataFrame(texts, columns=columns, dtype=object)
