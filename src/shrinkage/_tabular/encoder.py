"""From a raw frame to the standardised matrix that a table model learns from: `Encoder`.

It first blanks the cells that `missing_codes.py` finds, with a note on each column that has any.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.certificate import Certificate
from shrinkage._parsing.columns import Column, parse_column
from shrinkage._parsing.formats import ColumnFormat, abridge_notes
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular import screening
from shrinkage._tabular.features import (
    MANY_CATEGORIES,
    BagOfWords,
    Categorical,
    Encoding,
    NumericEncoding,
    OneHotEncoding,
    TargetEncoder,
    TargetEncoding,
)
from shrinkage._tabular.missing_codes import MissingCodes, find_missing_codes
from shrinkage._tabular.ngrams import NGramEncoding
from shrinkage._tabular.one_row import plain_features
from shrinkage._utils.arrays import EPS
from shrinkage._utils.errors import InputError, counted, listed
from shrinkage._utils.linalg import require_finite
from shrinkage._utils.resources import require_memory

_CODE = "is a code for a missing value, and was treated as one"
_OUTLIER = "is far beyond the other values, and was treated as missing"
# Chosen for legibility: the values that one note quotes.
_MOST_VALUES = 4
# The median of so many rows is within about 1% of a standard deviation, which is enough to centre.
_CENTRE_ROWS = 10_000


def cell_notes(
    X: NDArray, cells: NDArray, names: Sequence[Any], rows: Any, verdict: str
) -> list[str]:
    """A sentence for each column that has any of the marked `cells`. `rows` are their labels."""
    notes = []
    for j in np.flatnonzero(cells.any(axis=0)).tolist():
        marked = np.flatnonzero(cells[:, j])
        firsts = marked[np.sort(np.unique(X[marked, j], return_index=True)[1])][:_MOST_VALUES]
        shown = ", ".join(f"{X[i, j]:.10g} (row {rows[i]})" for i in firsts)
        rest, each = len(marked) - len(firsts), "each" if len(marked) > 1 else "it"
        more = f" and {rest:,} more" * bool(rest)
        notes.append(f"Column {names[j]!r}: {shown}{more}: {each} {verdict}.")
    return abridge_notes(notes)


def missing_notes(missing: MissingCodes, X: NDArray, names: Sequence[Any], rows: Any) -> list[str]:
    kinds = (missing.coded(X), _CODE), (missing.outliers(X), _OUTLIER)
    return [note for cells, said in kinds for note in cell_notes(X, cells, names, rows, said)]


@dataclass(frozen=True)
class MissingValues:
    """The values that count as missing, in the numeric columns of these `names`."""

    names: tuple[str, ...] = ()
    codes: MissingCodes = field(default_factory=MissingCodes)

    @classmethod
    def of(cls, columns: Mapping[str, pd.Series], sampling_factor: float = 1.0) -> "MissingValues":
        """Each row of a sample represents `sampling_factor` rows."""
        if not columns:
            return cls()
        return cls(tuple(columns), find_missing_codes(_matrix(columns), sampling_factor))

    def only(self, names: Any) -> "MissingValues":
        kept = np.array([j for j, name in enumerate(self.names) if name in names], int)
        return MissingValues(tuple(self.names[j] for j in kept), self.codes.take(kept))

    def blanked(self, columns: Any) -> tuple[dict[str, pd.Series], list[str]]:
        """From a frame or a mapping: the columns with such values, NaN there, and notes."""
        if not self.names:
            return {}, []
        X = _matrix({name: columns[name] for name in self.names})
        if not (cells := self.codes.mask(X)).any():
            return {}, []
        marked = {self.names[j]: cells[:, j] for j in np.flatnonzero(cells.any(axis=0))}
        notes = missing_notes(self.codes, X, self.names, columns[self.names[0]].index)
        return {name: _blank(columns[name], own) for name, own in marked.items()}, notes

    def blanked_frame(self, frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        changed, said = self.blanked(frame)
        notes += said
        return frame.assign(**changed)

    def blanked_columns(self, columns: Mapping[str, Column], notes: list[str]) -> dict[str, Column]:
        changed, said = self.blanked({name: columns[name].values for name in self.names})
        notes += said
        return {**columns} | {
            name: replace(columns[name], values=own.astype(float)) for name, own in changed.items()
        }


def _matrix(columns: Mapping[str, pd.Series]) -> NDArray:
    return np.array([own.to_numpy(np.float64, na_value=np.nan) for own in columns.values()]).T


def _blank(values: pd.Series, cells: NDArray) -> pd.Series:
    """Whole numbers stay whole, since they may be classes."""
    return (values.astype("Int64") if values.dtype.kind in "iu" else values).mask(cells)


@dataclass(frozen=True)
class Input:
    """A column that the model uses."""

    name: str
    format: ColumnFormat
    encoding: Encoding | NGramEncoding

    @property
    def feature_names(self) -> list[str]:
        return [self.name + ending for part in self.encoding.parts() for ending in part]

    def read(self, frame: pd.DataFrame, headers: ColumnNames) -> Column:
        """This column of new rows, in the format that it had in training."""
        cells = frame[headers.find(self.name, "an input of the model")]
        return parse_column(self.name, cells, known=self.format)

    def parsed_features(self, row: pd.DataFrame) -> tuple[float, list[float]] | None:
        """As `plain_features`, for a cell of any kind in a frame of one row."""
        column, encoding = parse_column(self.name, row[self.name], known=self.format), self.encoding
        unseen = isinstance(encoding, Categorical) and encoding.unseen(column.values)[0]
        if column.notes or unseen:
            return None
        number = float(column.values.iloc[0]) if self.format.kind == "number" else np.nan
        return number, encoding.features(column.values)[0].tolist()


@dataclass(frozen=True)
class Encoded:
    """`unseen` marks, by column, the rows that have a new category."""

    matrix: NDArray
    unseen: dict[str, NDArray]
    notes: list[str]

    def __getitem__(self, rows: NDArray) -> "Encoded":
        unseen = {name: marks[rows] for name, marks in self.unseen.items()}
        return Encoded(self.matrix[rows], unseen, self.notes)


@dataclass(frozen=True)
class Encoder:
    """It blanks `missing` values, encodes the `inputs`, and gives (features − centres) / scales."""

    inputs: tuple[Input, ...]
    centres: NDArray
    scales: NDArray
    missing: MissingValues = field(default_factory=MissingValues)

    @classmethod
    def fit(
        cls,
        columns: Mapping[str, Column],
        target_encoder: TargetEncoder | None,
        sampling_factor: float = 1.0,
        identifiers: Collection[str] = (),
        time_column: str | None = None,
    ) -> tuple["Encoder", Encoded]:
        """Also the training rows, encoded. Many categories, and text, use the `target_encoder`.

        Each row of a sample represents `sampling_factor` rows. The `identifiers` are categories
        whatever they hold, and the `time_column` is kept even if it numbers the rows.
        """
        inputs, notes, target_encoded = [], [], {}
        left_out: dict[str, list[str]] = {}
        for name, column in columns.items():
            choice: Encoding | NGramEncoding | str
            if name in identifiers:
                choice = OneHotEncoding.of(column.values)
            elif name == time_column and not screening.named_as_identifier(name):
                choice = NumericEncoding.of(column.values)
            else:
                choice = screening.choose_encoding(name, column, len(columns), sampling_factor)
            if isinstance(choice, str):
                left_out.setdefault(choice, []).append(name)
                continue
            if isinstance(choice, OneHotEncoding):
                if target_encoder and column.values.nunique() > MANY_CATEGORIES:
                    choice, target_encoded[name] = TargetEncoding.of(column.values, target_encoder)
                elif not choice.complete:
                    notes.append(
                        f"Column {name!r} has many categories. The {len(choice.levels)} most "
                        "frequent are one-hot encoded, and the rest are treated as one category."
                    )
            elif isinstance(choice, BagOfWords) and target_encoder:
                choice, target_encoded[name] = NGramEncoding.of(
                    column.values, choice, target_encoder
                )
            inputs.append(Input(name, column.format, choice))
        notes += [
            f"Left out {listed(names)}: {'it' if len(names) == 1 else 'each'} {reason}."
            for reason, names in left_out.items()
        ]
        if not inputs:
            raise InputError(" ".join(["No column is left to learn from.", *notes]))
        matrix = _features(inputs, columns, target_encoded)
        # A mean would follow a fill value such as 1e37, and round all the real values away.
        centres = np.median(matrix[:: len(matrix) // _CENTRE_ROWS + 1], axis=0)
        matrix -= centres
        squares = np.einsum("ij,ij->j", matrix, matrix) / len(matrix)
        require_finite(squares)
        scales = np.sqrt(np.maximum(squares - matrix.mean(axis=0) ** 2, 0))
        scales = np.where(scales > 8 * EPS * np.abs(centres), scales, 1.0)
        encoder = cls(tuple(inputs), centres, scales)
        # Any two categories are equally far apart, however rare they are.
        scales[encoder.indicators()] = 2**-0.5
        matrix /= scales
        return encoder, Encoded(matrix, {}, notes)

    def encode(self, frame: pd.DataFrame) -> Encoded:
        """Columns are found by name, and any others are ignored."""
        quick = self.encode_row(frame) if len(frame) == 1 else None
        return quick or self.encode_columns(frame)

    def encode_row(self, frame: pd.DataFrame) -> Encoded | None:
        """A quicker `encode_columns` for a frame of one row. None if there is anything to note."""
        cells = dict(zip(frame.columns.tolist(), frame.to_numpy(object)[0], strict=True))
        if len(cells) < frame.shape[1] or not all(item.name in cells for item in self.inputs):
            return None
        features, numbers = list[float](), {}
        for item in self.inputs:
            found = plain_features(cells[item.name], item.format, item.encoding)
            if (found := found or item.parsed_features(frame)) is None:
                return None
            numbers[item.name] = found[0]
            features += found[1]
        if self.missing.codes.mask(np.array([[numbers[own] for own in self.missing.names]])).any():
            return None
        return Encoded((np.array([features], np.float64) - self.centres) / self.scales, {}, [])

    def encode_columns(self, frame: pd.DataFrame) -> Encoded:
        headers = ColumnNames(frame.columns)
        headers.find_inputs([item.name for item in self.inputs])
        columns, notes, unseen = {}, list[str](), {}
        for item in self.inputs:
            columns[item.name] = column = item.read(frame, headers)
            notes += column.notes
            if not isinstance(item.encoding, Categorical):
                continue
            if (new := item.encoding.unseen(column.values)).any():
                unseen[item.name] = new
                notes.append(
                    f"Column {item.name!r}: {listed(column.values[new].unique().tolist())} did "
                    f"not occur in training ({counted(int(new.sum()), 'row')})."
                )
        matrix = _features(self.inputs, self.missing.blanked_columns(columns, notes), {})
        matrix -= self.centres
        matrix /= self.scales
        return Encoded(matrix, unseen, notes)

    def knows(self, name: str, frame: pd.DataFrame) -> NDArray:
        """Marks the rows whose category in that column has features of its own."""
        (item,) = (item for item in self.inputs if item.name == name)
        assert isinstance(item.encoding, Categorical)
        if not (found := ColumnNames(frame.columns).matches(name)):
            return np.zeros(len(frame), bool)
        return item.encoding.knows(parse_column(name, frame[found[0]], known=item.format).values)

    def named(self, frame: pd.DataFrame) -> "Encoder":
        """For labels: a file holds digests of categories and words, which these rows spell out."""
        headers, inputs = ColumnNames(frame.columns), list(self.inputs)
        for j, item in enumerate(inputs):
            if not isinstance(item.encoding, NumericEncoding):
                values = item.read(frame, headers).values
                inputs[j] = replace(item, encoding=item.encoding.named(values))
        return replace(self, inputs=tuple(inputs))

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> "Encoder":
        """With those of the file that the columns came from, to read later files by."""
        inputs = tuple(replace(item, format=formats[item.name]) for item in self.inputs)
        return replace(self, inputs=inputs)

    def certificates(self) -> list[Certificate]:
        """Those of the fits that encode free text."""
        return [
            replace(item.encoding.certificate, problem=f"ridge on the n-grams of {item.name!r}")
            for item in self.inputs
            if isinstance(item.encoding, NGramEncoding)
        ]

    def groups(self) -> list[NDArray]:
        """The positions of each input's features."""
        widths = [len(item.feature_names) for item in self.inputs]
        return np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])

    def features_by_input(self) -> Iterator[tuple[Input, NDArray]]:
        return zip(self.inputs, self.groups(), strict=True)

    def feature_of(self, name: str) -> int | None:
        """The position of a column's own value, if it is an input."""
        pairs = self.features_by_input()
        return next((int(group[0]) for item, group in pairs if item.name == name), None)

    def indicators(self) -> NDArray:
        """The features that mark a category."""
        marks = np.zeros(len(self.centres), bool)
        for item, group in self.features_by_input():
            if isinstance(item.encoding, Categorical):
                marks[group[: len(item.encoding.parts()[0])]] = True
        return marks

    def scale_groups(self) -> NDArray:
        """A number for each feature; features with the same number share a scale."""
        widths = [len(part) for item in self.inputs for part in item.encoding.parts()]
        return np.repeat(np.arange(len(widths)), widths)

    def dates(self) -> NDArray:
        """The features that are dates themselves."""
        is_date = np.zeros(len(self.centres), bool)
        for item, group in self.features_by_input():
            is_date[group[0]] = (
                isinstance(item.encoding, NumericEncoding) and item.format.kind == "date"
            )
        return is_date


def _features(
    inputs: Sequence[Input], columns: Mapping[str, Column], ready: Mapping[str, NDArray]
) -> NDArray:
    """The inputs' features side by side. Some may be `ready`."""
    count, width = (
        len(columns[inputs[0].name].values),
        sum(len(own.feature_names) for own in inputs),
    )
    job = f"A table of {count:,} rows and {width:,} features"
    require_memory(2 * count * width, job, "Use fewer rows at a time, or fewer columns.")
    blocks = [
        ready[own.name] if own.name in ready else own.encoding.features(columns[own.name].values)
        for own in inputs
    ]
    return np.hstack(blocks, dtype=np.float64)
