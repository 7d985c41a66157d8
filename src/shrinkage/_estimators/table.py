"""What the table models share: from a raw frame to a blend, with an honest record of its errors."""

import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._cells.columns import interpret
from shrinkage._cells.headers import Headers
from shrinkage._core.base import devices
from shrinkage._core.base.arrays import Host
from shrinkage._core.base.certificate import Certificate, worst
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.predictors import Blend, Fence, Mapped
from shrinkage._core.table import (
    cross_fit,
    recipe_linear,
    recipe_refits,
    recipe_scattered,
    recipe_spectra,
)
from shrinkage._core.table.blend import blend_weights
from shrinkage._core.table.cross_fit import Part
from shrinkage._core.table.importances import importances
from shrinkage._core.table.level_effects import History
from shrinkage._core.table.novelty import Novelty
from shrinkage._core.table.recipe import Candidate, Scoreboard, Task
from shrinkage._core.table.recipe_kernels import EFFORTS, Effort, kernels
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import flattery, settings
from shrinkage._estimators.encoder import Encoded, Encoder
from shrinkage._estimators.fitting import warn_if_unproved
from shrinkage._estimators.frames import (
    as_frame,
    has_names,
    one_per_row,
    read_columns,
    time_order,
    usable_rows,
    without_target,
)
from shrinkage._estimators.record import Member, Record
from shrinkage._estimators.table_pieces import TablePieces, Targets
from shrinkage._estimators.validation_folds import make_folds, per_row, time_folds
from shrinkage._progress import announcer


class TableModel(BaseEstimator):
    """A subclass says what the targets are (`_read_targets`) and what to make of the scores."""

    _target_names: list[str]
    _record: Record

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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, time: Any = None
    ) -> Self:
        """Learn from a raw table. `groups` and `time` each take a value per row or a column name.

        With them, whole groups or later rows are held out, in tuning and in the reported error.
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
        place = devices.place_named(self.device)
        frame, notes = as_frame(X), list[str]()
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
        if isinstance(time, str):
            time = frame[Headers(self._names).find(time, "time")]
        if isinstance(groups, str):
            groups = frame[Headers(self._names).find(groups, "groups")]
            frame = frame.drop(columns=groups.name)

        targets = self._read_targets(y, frame.index, notes)
        weights = settings.row_weights(sample_weight, len(frame))
        kept = usable_rows(targets, weights, notes)
        Y = self._encode_targets(targets.iloc[kept])
        columns = read_columns(frame if len(kept) == len(frame) else frame.iloc[kept], notes)
        moments = None if time is None else time_order(time, frame.index, kept)
        codes = _group_codes(groups, len(targets), kept)
        folds, method = self._folds(targets, codes, moments, kept)
        weights = None if weights is None else weights[kept]
        seed = settings.seed(self.random_state)
        history, stands_for = None, pieces.count / len(kept) if pieces else 1.0
        if self._derives_features() and not pieces:
            history = History.of(
                Y, weights, folds, moments, None if codes is None else codes[kept], seed
            )
        self._encoder, encoded = Encoder.fit(columns, history, stands_for)
        notes += encoded.notes + self._leaks(encoded.matrix, Y)

        rows = Rows(encoded.matrix, Y, weights)
        local = ~self._encoder.trends(rows.X, moments)
        parts = [] if pieces else self._parts(len(rows), folds, np.random.default_rng(seed))
        ties, classes = self._encoder.ties(), is_classifier(self)
        task = Task(rows, folds, parts, ties, local, classes, seed, announcer(), place)
        if pieces:
            self._learn_from_pieces(task, pieces, method, notes)
        else:
            baseline = recipe_linear.constant(task)
            scoreboard = Scoreboard.of(task, self._candidates(task, baseline), baseline)
            judged, residuals = (
                task.positions[task.judged],
                self._blend_members(task, scoreboard, method, notes),
            )
            worst_rows = kept[judged[self._record.worst(classes)]]
            labels = tuple(map(str, frame.index[worst_rows]))
            self._record = replace(self._record, worst_labels=labels)
            if folds is None:
                values = {name: column.values for name, column in columns.items()}
                notes += flattery.dependence_notes(values, judged, residuals, rows.X, Y)
        self.notes_ = notes
        _warn(notes)
        return self

    def _learn_from_pieces(
        self, task: Task, pieces: TablePieces, method: str, notes: list[str]
    ) -> None:
        """The task's rows are a sample, which has settled the features."""
        (linear, effort), encoder, targets = self._members(), self._encoder, self._target_coder()
        task.announce("Summarising the rows")
        plain = linear == "ridge" and not effort
        rows, remarks = pieces.scattered(encoder, targets, not plain, keep=bool(effort))
        notes[:] = remarks.over([*pieces.notes, *notes])
        scoreboard = recipe_scattered.scoreboard(task, rows, linear, effort, ~encoder.indicators())
        self._blend_members(task, scoreboard, method if plain or task.folds else "folds", notes)
        if unknown := pieces.count - len(rows):
            notes.append(without_target(unknown))
        if not task.folds and len(head := pieces.head.dropna(subset=pieces.targets)) > 2:
            first = pieces.rows(head, encoder, targets)[0]
            residuals, order = first.Y - self._blend.predict(first.X), np.arange(len(first))
            # Neighbouring rows show small groups, and the sample shows large ones.
            for some in (head[self._names], pieces.sample[self._names]):
                found = flattery.dependence_notes(some, order, residuals, first.X, first.Y)
                notes += [note for note in found if note not in notes]

    def _members(self) -> tuple[str | None, Effort | None]:
        """For rows in pieces: the linear model, and the effort of any kernels."""
        return "ridge", self._effort

    def _blend_members(
        self, task: Task, scoreboard: Scoreboard, method: str, notes: list[str]
    ) -> Host:
        """Blend and describe the members. Returns the judged rows' residuals."""
        rows, rng = task.rows, np.random.default_rng(task.seed)
        candidates, each, row_weights = (
            scoreboard.candidates,
            scoreboard.residuals,
            scoreboard.counts,
        )
        weights = blend_weights(each, row_weights)
        used = [c for c, weight in zip(candidates, weights, strict=True) if weight > 0]
        self._blend = Blend(tuple(c.predictor for c in used), tuple(weights[weights > 0].tolist()))
        residuals = np.tensordot(weights, each, 1)
        for some in scoreboard.shares:
            unbiased = blend_weights(each[:, ~some], row_weights[~some])
            residuals[some] = np.tensordot(unbiased, each[:, some], 1)

        task.announce("Weighing the columns")
        sketch = Blend(tuple(c.sketch or c.predictor for c in used), self._blend.weights)
        anchors = len(rows) if len(rows) <= self._effort.exact_rows else self._effort.plan.landmarks
        shares = importances(sketch, rows.X, self._encoder.groups(), anchors, rng)
        by_name = {item.name: s for item, s in zip(self._encoder.inputs, shares, strict=True)}
        self.feature_importances_ = np.array([by_name.get(name, 0.0) for name in self._names])
        self._novelty = Novelty.of(rows.X, task.local & ~self._encoder.dates(), rng)
        searched = next((c for c in candidates if c.path), candidates[0])
        self._path, self._alpha = searched.path, searched.alpha
        proofs = [_named(c.certificate, c.name) for c in candidates if c.certificate]
        self.certificate_ = worst(proofs) if proofs else None
        if shortfalls := [note for c in candidates for note in c.notes]:
            notes += shortfalls
        elif self.certificate_:
            warn_if_unproved(self.certificate_)

        truth = scoreboard.truth
        guesses = truth - residuals, truth - scoreboard.constant
        self._record = self._calibrate(
            Record(method, scoreboard.count, truth, *guesses, row_weights)
        )
        self.members_ = [
            Member(c.name, float(weight), self._loss(own, row_weights))
            for c, weight, own in zip(candidates, weights, each, strict=True)
        ]
        return residuals

    @property
    def _effort(self) -> Effort:
        return EFFORTS[settings.one_of("effort", self.effort, EFFORTS)]

    def _parts(self, count: int, folds: list[Fold] | None, rng: np.random.Generator) -> list[Part]:
        split = cross_fit.thirds if count <= self._effort.averaged_rows else cross_fit.one_part
        return split(count, folds, rng)

    def _candidates(self, task: Task, constant: Candidate) -> list[Candidate]:
        fence, linear = Fence.around(task.rows.X), [recipe_linear.linear(task)]
        if recipe_refits.suits_selection(task):
            linear.append(recipe_refits.group_lasso(task))
        linear += recipe_spectra.views(task, self._encoder.spectrum(task.rows.X), self._effort)
        fenced = [replace(c, predictor=Mapped(fence, c.predictor)) for c in linear]
        return [*kernels(task, self._effort), *fenced, constant]

    def _derives_features(self) -> bool:
        """Whether features may be derived from the targets."""
        return True

    def _folds(
        self, targets: pd.DataFrame, codes: Host | None, moments: Host | None, kept: Host
    ) -> tuple[list[Fold] | None, str]:
        if moments is not None:
            if not (self.cv is None or isinstance(self.cv, Integral)):
                raise InputError("With time, cv can only be the number of periods to hold out.")
            slices = None if self.cv is None else settings.whole_number("cv", self.cv)
            return time_folds(moments, None if codes is None else codes[kept], slices), "time"
        labels = pd.factorize(targets.iloc[:, 0])[0]
        folds = make_folds(self.cv, labels, codes, kept, is_classifier(self))
        return folds, "rows" if folds is None else "folds" if codes is None else "groups"

    def _leaks(self, matrix: Host, Y: Host) -> list[str]:
        return [
            f"Column {item.name!r} copies the target, so the model only repeats it. Leave it out "
            "(--ignore) unless it will be known when you predict."
            for item, group in zip(self._encoder.inputs, self._encoder.groups(), strict=True)
            if flattery.copies_target(matrix[:, group], Y, is_classifier(self))
        ]

    def _as_fitted(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        frame = as_frame(X)
        if not (has_names(X) and hasattr(self, "feature_names_in_")):
            if frame.shape[1] != self.n_features_in_:
                raise InputError(
                    f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            frame = frame.set_axis(self._names, axis=1)
        return frame

    def _encode(self, X: Any) -> Encoded:
        frame = self._as_fitted(X)
        encoded = self._encoder.encode(frame)
        _warn(encoded.notes)
        return encoded

    def _scores(self, X: Any) -> Host:
        matrix = self._encode(X).matrix
        return self._blend.predict(matrix)

    def unusual(self, X: Any) -> Host:
        """Whether each row lies far outside the training data, or has a category new to it."""
        return self._flags(self._encode(X))

    def _flags(self, encoded: Encoded) -> Host:
        return encoded.unseen | self._novelty.flags(encoded.matrix)

    def _answers(self, scores: Host, coverage: float) -> tuple[Host, Any]:
        """Predictions, and their bounds or probabilities."""
        raise NotImplementedError

    def _expected(self, matrix: Host) -> Host:
        """For encoded rows, the targets' values or the classes' probabilities."""
        raise NotImplementedError

    def _read_targets(self, y: Any, index: pd.Index, notes: list[str]) -> pd.DataFrame:
        raise NotImplementedError

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        raise NotImplementedError

    def _target_coder(self) -> Targets:
        """`_encode_targets` for further rows."""
        raise NotImplementedError

    def _calibrate(self, scores: Record) -> Record:
        """Learn intervals or probabilities, and restate the record in the user's terms."""
        raise NotImplementedError

    def _loss(self, residuals: Host, weights: Host) -> float:
        return float(np.average((residuals**2).mean(axis=1), weights=weights))


def _group_codes(groups: Any, count: int, kept: Host) -> Host | None:
    if groups is None:
        return None
    cells, codes = one_per_row("groups", groups, count).iloc[kept], np.zeros(count, int)
    codes[kept] = per_row("groups", interpret("groups", cells).values, len(kept))
    return codes


def _named(certificate: Certificate, name: str) -> Certificate:
    if certificate.problem == "exact":
        return certificate
    return replace(certificate, problem=f"{name}: {certificate.problem}")


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=4)
