"""From the arguments of `fit` to a `TrainingTable`: typed, cleaned rows, and their folds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.losses import RegressionLoss
from shrinkage._base.validation import (
    codes_per_row,
    counted_positions,
    make_folds,
    row_weights,
    unmasked,
    whole_number,
)
from shrinkage._data.folds import Fold, duplicate_labels, time_folds
from shrinkage._parsing.columns import Column, parse_column
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular import dependence
from shrinkage._tabular.dependence import TimeRange
from shrinkage._tabular.encoder import MissingValues
from shrinkage._tabular.features import numeric
from shrinkage._tabular.partitioned import PartitionedTable
from shrinkage._tabular.response import exposure_of, exposure_weights
from shrinkage._tabular.screening import named_as_identifier, names_groups
from shrinkage._utils.errors import InputError, counted, listed

# One row to hold out, and two for a mean and a spread.
_FEWEST_ROWS = 3


def has_names(X: Any) -> bool:
    return hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)


def as_frame(X: Any) -> pd.DataFrame:
    """Any frame or array as pandas, with text for names, and labels that messages can quote."""
    if sparse.issparse(X):
        raise InputError("Table models do not take sparse input. Use Ridge, or X.toarray().")
    if not isinstance(X, pd.DataFrame):
        if hasattr(X, "columns"):
            X = pd.DataFrame({name: X[name].to_numpy() for name in X.columns})
        else:
            from sklearn.utils import check_array

            X = pd.DataFrame(
                check_array(unmasked(X), dtype=None, ensure_all_finite=False, input_name="X")
            )
    if 0 in X.shape:
        raise InputError(f"The table has {X.shape[0]} rows and {X.shape[1]} columns.")
    names = list(X.columns) if has_names(X) else [f"x{j}" for j in range(X.shape[1])]
    if repeated := [name for name, count in pd.Series(names).value_counts().items() if count > 1]:
        raise InputError(f"Several columns share the name {listed(repeated)}. Rename them.")
    return X.set_axis(names, axis=1)


def without_target(count: int) -> str:
    return f"Left out {counted(count, 'row')} without a target."


def _usable_rows(targets: pd.DataFrame, weights: NDArray | None, notes: list[str]) -> NDArray:
    known = targets.notna().all(axis=1).to_numpy()
    if not known.all():
        notes.append(without_target(int((~known).sum())))
    weighted = counted_positions(weights, len(known))
    kept = weighted[known[weighted]]
    if len(kept) < _FEWEST_ROWS:
        found = counted(len(kept), "sample")
        raise InputError(f"A fit needs at least {_FEWEST_ROWS} rows with a target, not {found}.")
    return kept


def read_columns(frame: pd.DataFrame, notes: list[str]) -> dict[str, Column]:
    columns = {name: parse_column(name, cells) for name, cells in frame.items()}
    notes += [note for column in columns.values() for note in column.notes]
    return columns


def _one_per_row(name: str, values: Any, count: int) -> pd.Series:
    if np.ndim(values) != 1 or len(values) != count:
        raise InputError(f"{name} needs a column name, or one value for each of the {count} rows.")
    return values if isinstance(values, pd.Series) else pd.Series(np.asarray(values))


def _time_steps(time: Any, index: pd.Index, kept: NDArray) -> NDArray:
    cells = _one_per_row("time", time, len(index)).iloc[kept]
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.ordered:
        cells = cells.cat.codes.where(cells.notna())
    column = parse_column(str(cells.name or "time"), cells)
    if column.format.kind == "text":
        raise InputError(f"time must hold dates or numbers, not text such as {cells.iloc[0]!r}.")
    return codes_per_row("time", column.values, len(kept))


def target_frame(y: Any, index: pd.Index) -> tuple[pd.DataFrame, bool]:
    """The targets as named columns with the table's row labels, and whether y was a flat list."""
    flat, name = not hasattr(y, "columns"), getattr(y, "name", None)
    if flat and not isinstance(y, pd.Series):
        # A list of words and NaN must not become all words.
        values = np.asarray(y, dtype=object if isinstance(y, list) else None)
        if values.dtype.kind == "c":
            raise InputError("Complex data not supported.")
        if values.ndim not in (1, 2):
            raise InputError(
                f"y must have one row for each row of X, not the shape {values.shape}."
            )
        flat, y = values.ndim == 1, pd.DataFrame(values).infer_objects()
    targets = as_frame(pd.DataFrame(y) if flat else y)
    if len(targets) != len(index):
        raise InputError(f"X has {len(index):,} rows, but y has {len(targets):,}.")
    if flat:
        targets.columns = [name if isinstance(name, str) and name else "target"]
    elif not has_names(y):
        targets.columns = [f"target {j + 1}" for j in range(targets.shape[1])]
    return targets.set_axis(index), flat


def output_dtype(X: Any) -> Any:
    """float32 if all of X is."""
    dtypes = getattr(X, "dtypes", [getattr(X, "dtype", None)])
    return np.float32 if all(str(dtype).lower() == "float32" for dtype in dtypes) else np.float64


@dataclass(frozen=True)
class RowRoles:
    """`fit`'s optional arguments, by row. The names are of any columns that hold them."""

    weights: Any
    groups: Any
    time: Any
    group_name: str | None
    exposure: NDArray | None = None
    exposure_name: str | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, weights: Any, groups: Any, time: Any) -> Self:
        """`groups` and `time` may each name a column of the frame."""
        headers, name = ColumnNames(frame.columns), None
        if isinstance(time, str):
            time = frame[headers.find(time, "time")]
        if isinstance(groups, str):
            groups = frame[name := headers.find(groups, "groups")]
        return cls(weights, groups, time, name)


@dataclass(frozen=True)
class TrainingTable:
    """The rows that a table model learns from, which are at positions `kept` among those given.

    `missing` values are blank in the `columns`. `strata` code the first target of all given rows.
    With an `exposure`, the `targets` are rates.

    `groups`, `time_steps` and `replicates` label the rows from 0, if the folds must respect them.
    `time_range` is that of the column that holds the time. `group_column` is the one that the user
    named as the groups, which is not an input. The `identifiers` are inputs found to name groups.

    Each row represents `sampling_factor` rows on average: its duplicates, of which there were
    `counts`, or the rows of the `partitions` that these were sampled from. If duplicates were
    merged, `merged_into` has for each given row the position of the one that was kept in its place.
    """

    columns: dict[str, Column]
    targets: pd.DataFrame
    weights: NDArray | None
    kept: NDArray
    strata: NDArray
    missing: MissingValues
    groups: NDArray | None = None
    time_steps: NDArray | None = None
    time_range: TimeRange | None = None
    replicates: NDArray | None = None
    counts: NDArray | None = None
    merged_into: NDArray | None = None
    identifiers: tuple[str, ...] = ()
    sampling_factor: float = 1.0
    partitions: PartitionedTable | None = None
    group_column: dict[str, Column] = field(default_factory=dict)
    exposure: NDArray | None = None

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        targets: pd.DataFrame,
        roles: RowRoles,
        partitions: PartitionedTable | None,
        sampling_factor: float,
        notes: list[str],
    ) -> "TrainingTable":
        """The typed columns of the rows that have a target and a weight, with no missing codes."""
        kept = _usable_rows(targets, weights := row_weights(roles.weights, len(frame)), notes)
        frame = frame.drop(columns=roles.exposure_name) if roles.exposure_name else frame
        columns = read_columns(frame if len(kept) == len(frame) else frame.iloc[kept], notes)
        missing = MissingValues.of(_measurements(columns, roles.group_name), sampling_factor)
        return cls(
            columns=missing.blanked_columns(columns, notes),
            targets=targets.iloc[kept],
            weights=None if weights is None else weights[kept],
            kept=kept,
            strata=pd.factorize(targets.iloc[:, 0])[0],
            missing=missing,
            groups=_group_codes(roles.groups, len(frame), kept),
            time_steps=None if roles.time is None else _time_steps(roles.time, frame.index, kept),
            sampling_factor=sampling_factor,
            partitions=partitions,
            exposure=None if roles.exposure is None else roles.exposure[kept],
        )

    def with_dependence(self, roles: RowRoles, Y: NDArray) -> "TrainingTable":
        """With the columns that group or order the rows: those that were named, or else found."""
        columns, name, period = dict(self.columns), roles.group_name, None
        group_column = {name: columns.pop(name)} if name else {}
        if self.time_steps is not None:
            time_name = getattr(roles.time, "name", None)
            period = dependence.time_range_following(columns, self.time_steps, time_name)
        return replace(
            self,
            columns=columns,
            group_column=group_column,
            time_range=period,
            identifiers=dependence.find_groups(columns, Y) if self.groups is None else (),
        )

    def __len__(self) -> int:
        return len(self.kept)

    def take(self, rows: NDArray) -> "TrainingTable":
        by_row = "weights", "kept", "groups", "time_steps", "replicates", "counts", "exposure"
        arrays = {name: getattr(self, name) for name in by_row}
        return replace(
            self,
            columns={n: replace(c, values=c.values.iloc[rows]) for n, c in self.columns.items()},
            targets=self.targets.iloc[rows],
            **{name: own[rows] for name, own in arrays.items() if own is not None},
        )

    def without_duplicates(self) -> "TrainingTable":
        """Duplicates become one row with their total weight, so that no fold can part them."""
        given = [own for own in (self.groups, self.time_steps) if own is not None]
        if self.partitions or (X := dependence.row_codes(self.columns, given)) is None:
            return self
        Y = np.array([pd.factorize(cells)[0] for _, cells in self.targets.items()], float).T
        Y = Y if self.exposure is None else np.column_stack([Y, self.exposure])
        table, labels = self, duplicate_labels(X, Y)
        if labels is not None and labels.max() >= 2:
            firsts = np.unique(labels, return_index=True)[1]
            weights = np.bincount(labels, self.weights) * len(firsts) / len(labels)
            even = self.weights is None and not np.ptp(weights)
            merged_into = np.arange(len(self.strata))
            merged_into[self.kept] = self.kept[firsts[labels]]
            table = replace(
                self.take(firsts),
                merged_into=merged_into,
                counts=np.bincount(labels),
                weights=None if even else weights,
                sampling_factor=len(labels) / len(firsts),
            )
            X = X[firsts]
        return table if given else replace(table, replicates=dependence.replicate_labels(X))

    def among(self, rows: NDArray) -> NDArray:
        """For each given row, its position among these `rows` of the table, or −1."""
        positions = np.full(len(self.strata), -1)
        positions[self.kept[rows]] = np.arange(len(rows))
        return positions if self.merged_into is None else positions[self.merged_into]

    def folds(self, cv: Any, classes: bool) -> tuple[list[Fold] | None, str]:
        """The folds, or None for leave-one-out, and their `ValidationResults.method`."""
        if self.time_steps is not None:
            if not (cv is None or isinstance(cv, Integral)):
                raise InputError("With time, cv can only be the number of periods to hold out.")
            slices = None if cv is None else whole_number("cv", cv)
            return time_folds(self.time_steps, self.groups, slices), "time"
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
            partitions=self._partitions_by("group", name),
        )

    def for_known_groups(self, name: str, column: Column) -> "TrainingTable":
        return replace(
            self,
            columns=self.columns | {name: column},
            groups=None,
            identifiers=(*self.identifiers, name),
            partitions=self.partitions and replace(self.partitions, group=None),
        )

    def for_later_rows(self, time_range: TimeRange) -> "TrainingTable":
        """A row with no time comes first, so that it is learned from and never validated."""
        times = numeric(self.columns[time_range.name].values)
        times = np.where(time_range.contains(times), times, time_range.start)
        return replace(
            self,
            time_steps=np.unique(times, return_inverse=True)[1],
            time_range=time_range,
            partitions=self._partitions_by("time", time_range.name),
        )

    def _partitions_by(self, role: str, name: str) -> PartitionedTable | None:
        if not self.partitions:
            return None
        least = {name: self.partitions.sample[name].dropna().min()}
        changes: dict[str, Any] = {role: name, "fallbacks": self.partitions.fallbacks | least}
        return replace(self.partitions, **changes)


def _measurements(columns: Mapping[str, Column], group: str | None) -> dict[str, pd.Series]:
    """The columns that may hold missing-value codes. An identifier may well be 999."""
    return {
        name: column.values
        for name, column in columns.items()
        if column.format.kind == "number"
        and not (name == group or names_groups(name) or named_as_identifier(name))
    }


def _group_codes(groups: Any, count: int, kept: NDArray) -> NDArray | None:
    if groups is None:
        return None
    cells = _one_per_row("groups", groups, count).iloc[kept]
    return codes_per_row("groups", parse_column("groups", cells).values, len(kept))


def as_rates(
    frame: pd.DataFrame, targets: pd.DataFrame, roles: RowRoles, exposure: Any, loss: RegressionLoss
) -> tuple[pd.DataFrame, RowRoles]:
    """The targets over any exposure, and the roles with the weights that go with that."""
    if exposure is None:
        return targets, roles
    name = (
        ColumnNames(frame.columns).find(exposure, "the exposure")
        if isinstance(exposure, str)
        else None
    )
    weights = row_weights(roles.weights, len(frame))
    weights = np.ones(len(frame)) if weights is None else weights
    values = exposure_of(frame, exposure, targets.notna().all(axis=1).to_numpy() & (weights > 0))
    weights = weights * exposure_weights(loss, values / values.mean())
    roles = replace(roles, weights=weights, exposure=values, exposure_name=name)
    return targets.astype(float).div(values, axis=0), roles
