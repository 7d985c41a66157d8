"""The numeric columns that `clean`, `reduce` and `denoise` work on, as a frame of floats.

A command chooses them with `choose_measurements`, and records them in its model's `InputSchema`.
`predict` finds them again in a new file with `model_inputs`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.validation import column_labels
from shrinkage._decomposition.filling import ImputationModel
from shrinkage._decomposition.gaussian import FactorModel
from shrinkage._io.reader import Table
from shrinkage._measurements.log import CleaningRules
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames, name_stem
from shrinkage._parsing.numbers import CLOCK_UNIT
from shrinkage._tabular import screening
from shrinkage._tabular.encoder import missing_notes
from shrinkage._tabular.missing_codes import MissingCodes, find_missing_codes
from shrinkage._tabular.prediction import require_width
from shrinkage._utils.arrays import EPS
from shrinkage._utils.errors import InputError, listed

# Rule of thumb: digits this far below a column's spread say nothing in a predicted value.
_USEFUL_DIGITS = 5
# Rule of thumb: decimals that write this share of a column exactly are its usual precision.
_EXACT_SHARE = 0.95
# Two rows always lie on a line, so they show no structure.
FEWEST_ROWS = 3


@dataclass(frozen=True)
class NumericColumn:
    """A column of numbers: its usual count of `decimals`, and whether it is ever below zero."""

    name: str
    format: ColumnFormat
    decimals: int
    signed: bool

    @classmethod
    def of(cls, name: str, column_format: ColumnFormat, values: NDArray) -> "NumericColumn":
        values = values[~np.isnan(values)]
        if len(values) == 0:
            return cls(name, column_format, _USEFUL_DIGITS, True)
        median = np.median(values)
        offsets = np.abs(values - median)
        spread = np.median(offsets[offsets > 0]) if offsets.any() else abs(median) or 1.0
        most = int(np.clip(_USEFUL_DIGITS - np.floor(np.log10(spread)), 0, 300))

        def suffices(decimals: int) -> bool:
            exact = np.abs(np.round(values, decimals) - values) <= 4 * EPS * np.abs(values)
            return bool(exact.mean() >= _EXACT_SHARE)

        decimals = next(filter(suffices, range(most)), most)
        return cls(name, column_format, decimals, bool(values.min() < 0))

    def rounded(self, values: NDArray) -> NDArray:
        """Predicted values with the column's decimals, and not negative if it never is."""
        return np.round(values if self.signed else np.maximum(values, 0), self.decimals) + 0.0


def numeric_columns(
    frame: pd.DataFrame, formats: Mapping[str, ColumnFormat]
) -> tuple[NumericColumn, ...]:
    columns = zip(frame.columns, frame.to_numpy().T, strict=True)
    return tuple(NumericColumn.of(name, formats[name], values) for name, values in columns)


@dataclass(frozen=True)
class InputSchema:
    """What a `command` fitted its model to: a table's `columns`, or pictures of an `image_shape`.

    `imputation` predicts the missing values of a row that is to be reduced, and `filler` those of
    a table that is to be cleaned. `rules` are those of a cleaner.
    """

    command: str = ""
    columns: tuple[NumericColumn, ...] = ()
    image_shape: tuple[int, ...] | None = None
    imputation: FactorModel | None = None
    pixel_type: str = ""
    missing_codes: MissingCodes = field(default_factory=MissingCodes)
    filler: ImputationModel | None = None
    rules: CleaningRules = field(default_factory=CleaningRules)


def input_schema_of(model: object) -> InputSchema:
    """It is empty, with no `command`, for a model that was fitted in Python."""
    return getattr(model, "_input_schema", None) or InputSchema()


def set_input_schema(model: Any, schema: InputSchema) -> None:
    model._input_schema = schema


@dataclass(frozen=True)
class MaskedColumns:
    """The `given` columns, and which of their cells are missing-value codes or out of range."""

    given: pd.DataFrame
    missing_codes: MissingCodes

    @classmethod
    def detect(cls, given: pd.DataFrame, table: Table) -> "MaskedColumns":
        """With the codes and the valid ranges that these columns of the `table` show."""
        return cls(given, find_missing_codes(given.to_numpy(), table.sampling_factor))

    @classmethod
    def for_model(cls, model: Any, table: Table) -> "MaskedColumns":
        """The model's inputs in a new table, with the codes and ranges of its training table."""
        return cls(model_inputs(model, table.variables), input_schema_of(model).missing_codes)

    @property
    def codes_only(self) -> "MaskedColumns":
        """With the values that are out of range left in."""
        return MaskedColumns(self.given, self.missing_codes.codes_only)

    @cached_property
    def mask(self) -> NDArray:
        return self.missing_codes.mask(self.given.to_numpy())

    @cached_property
    def is_code(self) -> NDArray:
        return self.missing_codes.coded(self.given.to_numpy()) if self.mask.any() else self.mask

    @cached_property
    def out_of_range(self) -> NDArray:
        return self.mask & ~self.is_code

    @cached_property
    def frame(self) -> pd.DataFrame:
        """With NaN in the masked cells."""
        return self.given.mask(self.mask) if self.mask.any() else self.given

    def notes(self) -> list[str]:
        """They name the masked cells."""
        if not self.mask.any():
            return []
        given = self.given
        return missing_notes(self.missing_codes, given.to_numpy(), given.columns, given.index)


def choose_measurements(
    table: Table, ignored: Sequence[str], verb: str
) -> tuple[MaskedColumns, list[str]]:
    """The columns to clean or reduce, and notes on the others that start with `verb`."""
    names, notes = measurement_names(table, ignored, verb)
    if (count := len(table.frame)) < FEWEST_ROWS:
        raise InputError(f"Finding structure takes at least {FEWEST_ROWS} rows, not {count}.")
    if len(names) < 2:
        found = f"only {names[0]!r}" if names else "none"
        message = f"This takes at least two columns of measurements, and there is {found}."
        raise InputError(" ".join([message, *notes]))
    return MaskedColumns.detect(as_floats(table.frame[names]), table), notes


def measurement_names(
    table: Table, ignored: Sequence[str], verb: str, screen: bool = True
) -> tuple[list[str], list[str]]:
    """The columns that hold measurements, and notes on the others that start with `verb`.

    Without `screen`, a numbered channel counts even if it looks like a constant or a counter.
    """
    reasons: dict[str, str | None] = {}
    for name, values in table.frame.drop(columns=ignored).items():
        kind = table.formats[name].kind
        is_channel = kind == "number" and name_stem(name) != name.casefold()
        if table.formats[name].unit == CLOCK_UNIT:
            reasons[name] = "holds times"
        elif is_channel and not screen and values.notna().any():
            reasons[name] = None
        else:
            reasons[name] = screening.not_a_measurement(name, values, kind, table.sampling_factor)
    return [name for name, reason in reasons.items() if not reason], skipped_notes(reasons, verb)


def skipped_notes(reasons: Mapping[str, str | None], verb: str) -> list[str]:
    """One for each reason for which columns are skipped."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        if reason:
            groups.setdefault(reason, []).append(name)
    return [
        f"{verb} {listed(group)}: {'it' if len(group) == 1 else 'each'} {reason}."
        for reason, group in groups.items()
    ]


def model_inputs(model: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """The columns that a model was fitted on, in its order, under the file's own names."""
    if (labels := column_labels(model)) and set(labels) <= set(frame):
        return named_inputs(labels, frame)
    require_width(model, frame)
    return named_inputs(list(getattr(model, "feature_names_in_", [])), frame)


def named_inputs(names: list[str], frame: pd.DataFrame) -> pd.DataFrame:
    """Those columns as floats or, with no names, all of them."""
    if names:
        frame = frame[ColumnNames(frame.columns).find_inputs(names)]
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "iuf" and frame[name].notna().any():
            row = frame[name].first_valid_index()
            raise InputError(
                f"Column {name!r} has no number in row {row}, and the model needs one."
            )
    return as_floats(frame)


def with_feature_names(model: Any, values: NDArray) -> Any:
    """As a frame with the model's own column names, if it has any."""
    names = getattr(model, "feature_names_in_", None)
    return values if names is None else pd.DataFrame(values, columns=names, copy=False)


def as_floats(frame: pd.DataFrame) -> pd.DataFrame:
    """In one block of memory, which is much faster over thousands of columns."""
    values = frame.to_numpy(np.float64, na_value=np.nan)
    return pd.DataFrame(values, frame.index, list(frame.columns), copy=False)
