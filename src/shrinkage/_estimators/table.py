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
from shrinkage._core import cross_fit, recipe
from shrinkage._core.arrays import Host
from shrinkage._core.blend import Blend, blend_weights
from shrinkage._core.folds import Fold, held_out_positions
from shrinkage._core.novelty import Novelty
from shrinkage._core.recipe import Candidate, Task
from shrinkage._core.rows import Rows
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import screening, settings
from shrinkage._estimators.encoder import Encoded, Encoder
from shrinkage._estimators.frames import (
    as_frame,
    has_names,
    one_per_row,
    read_columns,
    time_order,
    usable_rows,
)
from shrinkage._estimators.least_squares import warn_if_unproved
from shrinkage._estimators.record import Member, Record
from shrinkage._estimators.validation_folds import make_folds, per_row, time_folds
from shrinkage._progress import announcer

# Exact kernel fits cost n³: this many rows take a few minutes on two cores.
MOST_ROWS = 25_000


class TableModel(BaseEstimator):
    """A subclass says what the targets are (`_read_targets`) and what to make of the scores."""

    _target_names: list[str]

    def __init__(self, effort: str = "normal", *, cv: Any = None, random_state: Any = 0) -> None:
        self.effort = effort
        self.cv = cv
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
        settings.one_of("effort", self.effort, recipe.EFFORTS)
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
        self._check_size(len(kept))
        Y = self._encode_targets(targets.iloc[kept])
        columns = read_columns(frame if len(kept) == len(frame) else frame.iloc[kept], notes)
        self._encoder, encoded = Encoder.fit(columns, self._uses_ranks())
        notes += encoded.notes + self._leaks(encoded.matrix, Y)

        moments = None if time is None else time_order(time, frame.index, kept)
        folds, method = self._folds(targets, groups, moments, kept)
        weights = None if weights is None else weights[kept]
        rows = Rows(encoded.matrix, Y, weights)
        local = ~self._encoder.trends(rows.X, moments)
        seed, ties = settings.seed(self.random_state), self._encoder.ties()
        parts = cross_fit.parts(len(rows), folds, ties.max() + 1, np.random.default_rng(seed))
        task = Task(rows, folds, parts, ties, local, seed, announcer())
        residuals = self._blend_members(task, method)
        if method == "rows":
            notes += screening.dependence_notes(columns, residuals, rows.X, Y)
        self.notes_ = notes
        _warn(notes)
        return self

    def _blend_members(self, task: Task, method: str) -> Host:
        """Fit, blend and describe the members. Returns the blend's held-out residuals."""
        rows, rng = task.rows, np.random.default_rng(task.seed)
        positions = held_out_positions(task.folds) if task.folds else np.arange(len(rows))
        baseline, row_weights = recipe.constant(task), rows.all_weights[positions]
        candidates = self._candidates(task, baseline)
        each = np.array([c.residuals for c in candidates])
        weights = blend_weights(each, row_weights)
        used = [(c, float(w)) for c, w in zip(candidates, weights, strict=True) if w > 0]
        self._blend = Blend(tuple(c.predictor for c, _ in used), tuple(w for _, w in used))
        residuals = np.tensordot(weights, each, 1)
        for judged in (part.judged for part in task.parts):
            unbiased = blend_weights(each[:, ~judged], row_weights[~judged])
            residuals[judged] = np.tensordot(unbiased, each[:, judged], 1)

        task.announce("Weighing the columns")
        shares = self._blend.importances(rows.X, self._encoder.groups(), rng)
        by_name = {item.name: s for item, s in zip(self._encoder.inputs, shares, strict=True)}
        self.feature_importances_ = np.array([by_name.get(name, 0.0) for name in self._names])
        self._novelty = Novelty.of(rows.X, task.local & ~self._encoder.dates(), rng)
        self._path = next((c.path for c in candidates if c.path), None)
        proofs = [replace(c.certificate, problem=c.name) for c in candidates if c.certificate]
        self.certificate_ = max(proofs, key=lambda certificate: certificate.gap)
        warn_if_unproved(self.certificate_)

        truth = rows.Y[positions]
        counts = row_weights * (rows.repeats / rows.total_weight)
        scores = Record(
            method, len(rows), truth, truth - residuals, truth - baseline.residuals, counts
        )
        self._record = self._calibrate(scores)
        self.members_ = [
            Member(c.name, float(w), self._loss(c.residuals, row_weights))
            for c, w in zip(candidates, weights, strict=True)
        ]
        return residuals

    def _candidates(self, task: Task, constant: Candidate) -> list[Candidate]:
        return [*recipe.kernels(task, recipe.EFFORTS[self.effort]), recipe.linear(task), constant]

    def _uses_ranks(self) -> bool:
        return True

    def _check_size(self, count: int) -> None:
        if count > MOST_ROWS:
            raise InputError(
                f"The table has {count:,} rows, and kernel models take at most {MOST_ROWS:,}. "
                "Fit a sample of them, or a linear model (--model ridge), which has no limit."
            )

    def _folds(
        self, targets: pd.DataFrame, groups: Any, moments: Host | None, kept: Host
    ) -> tuple[list[Fold] | None, str]:
        codes = None
        if groups is not None:
            cells = one_per_row("groups", groups, len(targets)).iloc[kept]
            codes = np.zeros(len(targets), int)
            codes[kept] = per_row("groups", interpret("groups", cells).values, len(kept))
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
            if screening.copies_target(matrix[:, group], Y, is_classifier(self))
        ]

    def _encode(self, X: Any) -> Encoded:
        check_is_fitted(self)
        frame = as_frame(X)
        if not (has_names(X) and hasattr(self, "feature_names_in_")):
            if frame.shape[1] != self.n_features_in_:
                raise InputError(
                    f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            frame = frame.set_axis(self._names, axis=1)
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

    def _read_targets(self, y: Any, index: pd.Index, notes: list[str]) -> pd.DataFrame:
        raise NotImplementedError

    def _encode_targets(self, targets: pd.DataFrame) -> Host:
        raise NotImplementedError

    def _calibrate(self, scores: Record) -> Record:
        """Learn intervals or probabilities, and restate the record in the user's terms."""
        raise NotImplementedError

    def _loss(self, residuals: Host, weights: Host) -> float:
        return float(np.average((residuals**2).mean(axis=1), weights=weights))


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=3)
