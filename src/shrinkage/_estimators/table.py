"""What the table models share: reading a raw frame, and sending each row to the model for it."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._cells.columns import Column, Spelling, interpret
from shrinkage._cells.headers import Headers
from shrinkage._core.base import devices
from shrinkage._core.base.arrays import Host
from shrinkage._core.base.certificate import worst
from shrinkage._core.table.recipe_kernels import EFFORTS
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import branches, dependence, settings
from shrinkage._estimators.branches import Branch
from shrinkage._estimators.encoder import Encoded
from shrinkage._estimators.ensemble import Ensemble
from shrinkage._estimators.fitting import fingerprint
from shrinkage._estimators.frames import (
    as_frame,
    has_names,
    one_per_row,
    read_columns,
    time_order,
    usable_rows,
)
from shrinkage._estimators.matching import by_labels, matching_rows
from shrinkage._estimators.missing_values import MissingValues
from shrinkage._estimators.record import Predictions
from shrinkage._estimators.screening import named_as_identifier, names_groups
from shrinkage._estimators.table_pieces import TablePieces
from shrinkage._estimators.training_table import TrainingTable
from shrinkage._estimators.validation_folds import per_row
from shrinkage._progress import announcer, listening


class TableModel(Ensemble, BaseEstimator):
    """A subclass says what the targets are (`_read_targets`) and what to make of the scores."""

    _target_names: list[str]
    _target_codes: MissingValues
    _branches: tuple[Branch, ...]

    def __init__(
        self, effort: str = "normal", *, cv: Any = None, device: str = "cpu", random_state: Any = 0
    ) -> None:
        self.effort = effort
        self.cv = cv
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "members_")

    @matching_rows
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, time: Any = None
    ) -> Self:
        """Learn from a raw table. `groups` and `time` each take a value per row or a column name.

        With them, whole groups or later rows are held out, in tuning and in the reported error.
        Without them, the model looks for columns that group or order the rows.
        """
        return self._fit(X, y, sample_weight, groups, time)

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        time: Any,
        pieces: TablePieces | None = None,
    ) -> Self:
        """With `pieces`, the other arguments are a sample of them."""
        settings.one_of("effort", self.effort, EFFORTS)
        devices.place_named(self.device)
        frame, notes = as_frame(X := by_labels(self, X, True)), list[str]()
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        self.__dict__.pop("members_", None)
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = frame.shape[1]
        self._names = list(frame.columns)
        if has_names(X):
            self.feature_names_in_ = np.array(self._names, dtype=object)
        table, named = self._read(frame, y, sample_weight, groups, time, pieces, notes)
        Y = self._encode_targets(table.targets)
        if table.groups is None:
            table = replace(table, identifiers=dependence.find_groups(table.columns, Y))
        self._grow(table, named, Y, notes)
        self._record = replace(self._record, fingerprint=self._fingerprint(frame, y))
        self.notes_ = notes
        _warn(notes)
        return self

    def _read(
        self,
        frame: pd.DataFrame,
        y: Any,
        sample_weight: Any,
        groups: Any,
        time: Any,
        pieces: TablePieces | None,
        notes: list[str],
    ) -> tuple[TrainingTable, dict[str, Column]]:
        """Also the column that `groups` names, which is not among the table's."""
        name = None
        if isinstance(time, str):
            time = frame[Headers(self._names).find(time, "time")]
        if isinstance(groups, str):
            groups = frame[name := Headers(self._names).find(groups, "groups")]
        stands_for = pieces.count / len(frame) if pieces else 1.0
        targets = self._read_targets(y, frame.index, notes)
        self._target_codes = self._find_target_codes(targets, stands_for)
        blanked, said = self._target_codes.blanked(targets)
        targets = targets.assign(**blanked)
        notes += said
        weights = settings.row_weights(sample_weight, len(frame))
        kept = usable_rows(targets, weights, notes)
        columns = read_columns(frame if len(kept) == len(frame) else frame.iloc[kept], notes)
        missing = MissingValues.of(_measurements(columns, name), stands_for)
        table = TrainingTable(
            missing.blanked_columns(columns, notes),
            targets.iloc[kept],
            None if weights is None else weights[kept],
            kept,
            pd.factorize(targets.iloc[:, 0])[0],
            missing,
            _group_codes(groups, len(frame), kept),
            None if time is None else time_order(time, frame.index, kept),
            stands_for=stands_for,
            pieces=pieces and replace(pieces, missing=self._target_codes),
        )
        table = self._without_slips(table.without_copies(), notes)
        named = {name: table.columns.pop(name)} if name else {}
        if table.moments is not None:
            clock = dependence.clock_following(
                table.columns, table.moments, getattr(time, "name", None)
            )
            table = replace(table, clock=clock)
        return table, named

    def _grow(
        self,
        table: TrainingTable,
        named: dict[str, Column],
        Y: Host,
        notes: list[str],
        is_branch: bool = False,
    ) -> None:
        """Learn from the table, and then for each kind of row that its folds do not speak for."""
        self._branches = ()
        blank = copy.copy(self)
        judged, residuals, doubts = self._learn(table, Y, notes)
        found = [] if is_branch else list(branches.group_branches(table, named, Y))
        for rows, name, own in [*found, *branches.time_branches(table, self, Y, judged, residuals)]:
            model = copy.copy(blank)
            model.cv = None
            # So that all the branches of a large table take about as long as its own model.
            if len(table) > self._effort.averaged_rows and (
                is_branch or rows == branches.NEW_GROUPS
            ):
                model.effort = "quick"
            announce = announcer()
            try:
                with listening(partial(_announce_for, announce, rows)):
                    model._grow(own, {}, Y, [], True)
            except InputError:  # No other column is usable, or no row has earlier ones.
                continue
            self._branches += (Branch(rows, name, model),)
        if proofs := [own.certificate_ for own in self._models() if own.certificate_]:
            self.certificate_ = worst(proofs)
        notes += [] if self._branches else doubts

    def _models(self) -> list["TableModel"]:
        return [self, *(own for branch in self._branches for own in branch.model._models())]

    def _spellings(self) -> dict[str, Spelling]:
        """Of every column that any of the models reads."""
        read = [own for model in self._models() for own in (*model._encoder.inputs, model._clock)]
        return {own.name: own.spelling for own in read if own}

    def _respell(self, spellings: Mapping[str, Spelling]) -> None:
        """Take the spellings of the file that the columns came from, to read later files by."""
        for model in self._models():
            model._encoder = model._encoder.respelt(spellings)
            if model._clock:
                model._clock = replace(model._clock, spelling=spellings[model._clock.name])

    @property
    def errors_(self) -> dict[str, list[dict[str, Any]]]:
        """For each kind of row that may come, each target's held-out errors."""
        check_is_fitted(self)
        return {rows: model._errors() for rows, _, model in self._kinds_of_row()}

    def _kinds_of_row(self) -> list[tuple[str, str | None, "TableModel"]]:
        """Each with the column that marks it, and its model. This model's comes first."""
        method = self._record.method
        plain = {"groups": branches.NEW_GROUPS, "time": branches.LATER}.get(method, "new rows")
        others = ((branches.OTHERS[b.rows], b.column) for b in self._branches)
        rows, column = next(others, (plain, None))
        return [(rows, column, self), *((b.rows, b.column, b.model) for b in self._branches)]

    def _errors(self) -> list[dict[str, Any]]:
        pairs = zip(self._target_names, self._record.metrics.errors, strict=True)
        return [{"target": name} | errors for name, errors in pairs]

    def _usable_targets(self, y: Any, index: pd.Index) -> pd.DataFrame:
        """Of any rows, read as the training targets were."""
        targets = copy.copy(self)._read_targets(y, index, [])
        if targets.shape[1] != len(self._target_names):
            count = len(self._target_names)
            raise InputError(f"y has {targets.shape[1]} columns, but the model predicts {count}.")
        if set(targets) == set(self._target_names):
            targets = targets[self._target_names]
        targets = targets.set_axis(self._target_names, axis=1)
        return targets.assign(**self._target_codes.blanked(targets)[0])

    def _fingerprint(self, frame: pd.DataFrame, y: Any) -> tuple[int, ...]:
        """Of the rows and, if there are any, of their targets."""
        some = frame.iloc[:: len(frame) // 100 + 1]
        found = [fingerprint(self._encoder.encode(some).matrix) ^ len(frame)]
        if y is not None:
            targets = self._usable_targets(y, frame.index)
            if is_classifier(self):
                targets = pd.Index(self.classes_).get_indexer(targets.iloc[:, 0].astype(object))
            found.append(fingerprint(pd.DataFrame(targets).to_numpy(np.float64, na_value=np.nan)))
        return tuple(found)

    def _as_fitted(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        frame = as_frame(X := by_labels(self, X, False))
        if not (has_names(X) and hasattr(self, "feature_names_in_")):
            if frame.shape[1] != self.n_features_in_:
                raise InputError(
                    f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            frame = frame.set_axis(self._names, axis=1)
        return frame

    def _predict(self, X: Any, coverage: float = 0.9) -> Host:
        frame = self._as_fitted(X)
        encoded = self._encoder.encode(frame)
        _warn(encoded.notes)
        return self._routed(frame, encoded, coverage)

    def _routed(self, frame: pd.DataFrame, encoded: Encoded, coverage: float) -> Host:
        """The `_outputs` of each row, from the model for its kind."""
        left, parts = np.ones(len(frame), bool), []
        for branch in self._branches:
            if (rows := left & branch.takes(frame, self)).any():
                own, model, left = frame[rows], branch.model, left & ~rows
                parts.append((rows, model._routed(own, model._encoder.encode(own), coverage)))
        if not parts:
            return self._outputs(frame, encoded, coverage)
        if left.any():
            parts.append((left, self._outputs(frame[left], encoded[left], coverage)))
        outputs = np.empty((len(frame), *parts[0][1].shape[1:]))
        for rows, own in parts:
            outputs[rows] = own
        return outputs

    def unusual(self, X: Any) -> Host:
        """Whether each row lies far outside the training data, or has a category new to it."""
        frame = self._as_fitted(X)
        encoded = self._encoder.encode(frame)
        _warn(encoded.notes)
        return self._flags(encoded)

    def _flags(self, encoded: Encoded) -> Host:
        marks = [self._novelty.flags(encoded.matrix), *encoded.unseen.values()]
        return np.any(marks, axis=0)

    def _outputs(self, frame: pd.DataFrame, encoded: Encoded, coverage: float) -> Host:
        """n × k × t: predictions and their bounds, or scores and probabilities."""
        raise NotImplementedError

    def _answers(self, outputs: Host) -> tuple[Host, Any]:
        """Predictions, and their bounds or probabilities."""
        raise NotImplementedError

    def _expected(self, matrix: Host) -> Host:
        """For encoded rows, the targets' values or the classes' probabilities."""
        raise NotImplementedError

    def _against(self, frame: pd.DataFrame, Y: Host) -> Predictions:
        """The answers for rows whose targets, or class indicators, are known."""
        raise NotImplementedError

    def _read_targets(self, y: Any, index: pd.Index, notes: list[str]) -> pd.DataFrame:
        raise NotImplementedError

    def _find_target_codes(self, targets: pd.DataFrame, stands_for: float) -> MissingValues:
        raise NotImplementedError

    def _without_slips(self, table: TrainingTable, notes: list[str]) -> TrainingTable:
        return table

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        raise NotImplementedError


def _measurements(columns: Mapping[str, Column], group: str | None) -> dict[str, pd.Series]:
    """An identifier may well be 999."""
    return {
        name: column.values
        for name, column in columns.items()
        if column.spelling.kind == "number"
        and not (name == group or names_groups(name) or named_as_identifier(name))
    }


def _group_codes(groups: Any, count: int, kept: Host) -> Host | None:
    if groups is None:
        return None
    cells = one_per_row("groups", groups, count).iloc[kept]
    return per_row("groups", interpret("groups", cells).values, len(kept))


def _announce_for(announce: Any, rows: str, step: str) -> None:
    announce(f"For {rows}. {step}")


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=4)
