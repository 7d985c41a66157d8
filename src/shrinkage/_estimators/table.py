"""What the table models share: from a raw frame to a blend, with an honest record of its errors."""

import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._cells.columns import Column, interpret
from shrinkage._cells.headers import Headers, counted
from shrinkage._core import recipe
from shrinkage._core.arrays import Host
from shrinkage._core.blend import Blend, blend_weights
from shrinkage._core.folds import Fold, held_out_positions
from shrinkage._core.novelty import Novelty
from shrinkage._core.recipe import Candidate, Task
from shrinkage._core.rows import Rows
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import screening, settings
from shrinkage._estimators.encoder import Encoded, Encoder, as_frame, has_names
from shrinkage._estimators.least_squares import warn_if_unproved
from shrinkage._estimators.validation_folds import make_folds, per_row, time_folds
from shrinkage._progress import announcer

# Exact kernel fits cost n³: this many rows take a few minutes on two cores.
MOST_ROWS = 25_000


class Member(NamedTuple):
    """One model of the blend. `loss` is its mean squared held-out error."""

    name: str
    weight: float
    loss: float


@dataclass(frozen=True)
class Record:
    """How the model did on rows it had not seen, beside a constant guess.

    truth, predicted and constant (m × t) are target values, or class indicators and probabilities.
    `method` is "rows", "folds", "groups" or "time". `rows` counts the training rows.
    """

    method: str
    rows: int
    truth: Host
    predicted: Host
    constant: Host
    weights: Host


class TableModel(BaseEstimator):
    """A subclass says what the targets are (`_read_targets`) and what to make of the scores."""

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
        kept = _usable_rows(targets, weights, notes)
        self._check_size(len(kept))
        Y = self._encode_targets(targets.iloc[kept])
        columns = _read_columns(frame if len(kept) == len(frame) else frame.iloc[kept], notes)
        self._encoder, encoded = Encoder.fit(columns, self._uses_ranks())
        notes += encoded.notes + self._leaks(encoded.matrix, Y)

        moments = None if time is None else _moments(time, frame.index, kept)
        folds, method = self._folds(targets, groups, moments, kept)
        weights = None if weights is None else weights[kept]
        rows = Rows(encoded.matrix, Y, weights)
        local = ~self._encoder.trends(rows.X, moments)
        seed = settings.seed(self.random_state)
        task = Task(rows, folds, self._encoder.ties(), local, seed, announcer())
        residuals = self._blend_members(task, method)
        if method == "rows":
            notes += _dependence_notes(columns, residuals)
        self.notes_ = notes
        _warn(notes)
        return self

    def _blend_members(self, task: Task, method: str) -> Host:
        """Fit, blend and describe the members. Returns the blend's held-out residuals."""
        rows, rng = task.rows, np.random.default_rng(task.seed)
        positions = held_out_positions(task.folds) if task.folds else np.arange(len(rows))
        baseline, row_weights = recipe.constant(task), rows.all_weights[positions]
        candidates = self._candidates(task, baseline)
        weights = blend_weights([c.residuals for c in candidates], row_weights)
        used = [(c, float(w)) for c, w in zip(candidates, weights, strict=True) if w > 0]
        self._blend = Blend(tuple(c.predictor for c, _ in used), tuple(w for _, w in used))
        residuals = np.sum([w * c.residuals for c, w in used], axis=0)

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
            cells = _one_per_row("groups", groups, len(targets)).iloc[kept]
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
        encoded = self._encode(X)
        return encoded.unseen | self._novelty.flags(encoded.matrix)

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


def _usable_rows(targets: pd.DataFrame, weights: Host | None, notes: list[str]) -> Host:
    known = targets.notna().all(axis=1).to_numpy()
    if not known.all():
        notes.append(f"Left out {counted(int((~known).sum()), 'row')} without a target.")
    weighted = np.arange(len(known)) if weights is None else settings.weighted_positions(weights)
    kept = weighted[known[weighted]]
    if len(kept) < 3:
        raise InputError(
            f"Learning takes at least 3 rows with a target, not {counted(len(kept), 'sample')}."
        )
    return kept


def _read_columns(frame: pd.DataFrame, notes: list[str]) -> dict[str, Column]:
    columns = {name: interpret(name, cells) for name, cells in frame.items()}
    notes += [note for column in columns.values() for note in column.notes]
    return columns


def _one_per_row(name: str, values: Any, count: int) -> pd.Series:
    if np.ndim(values) != 1 or len(values) != count:
        raise InputError(f"{name} needs a column name, or one value for each of the {count} rows.")
    return values if isinstance(values, pd.Series) else pd.Series(np.asarray(values))


def _moments(time: Any, index: pd.Index, kept: Host) -> Host:
    cells = _one_per_row("time", time, len(index)).iloc[kept]
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.ordered:
        cells = cells.cat.codes.where(cells.notna())
    column = interpret(str(cells.name or "time"), cells)
    if column.spelling.kind == "text":
        raise InputError(f"time must hold dates or numbers, not text such as {cells.iloc[0]!r}.")
    return per_row("time", column.values, len(kept))


def _dependence_notes(columns: dict[str, Column], residuals: Host) -> list[str]:
    """Reasons to think that leaving out one row at a time flatters the model."""
    notes = [
        f"Column {name!r} looks like an identifier shared by several rows. If new rows will come "
        "with new values of it, name it with --group (groups= in Python) for an honest error."
        for name, column in columns.items()
        if screening.suggests_groups(name, column.values)
    ]
    if correlation := screening.serial_correlation(residuals):
        notes.append(
            f"Errors of neighbouring rows are correlated (autocorrelation {correlation:.2f}). If "
            "the rows are ordered in time or come in groups, the expected error is too low: name "
            "the column with --time or --group (time= or groups= in Python)."
        )
    return notes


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
    if flat or not has_names(y):
        numbered = [f"target {j + 1}" for j in range(targets.shape[1])]
        targets.columns = (
            [name if isinstance(name, str) and name else "target"] if flat else numbered
        )
    return targets.set_axis(index), flat


def output_dtype(X: Any) -> Any:
    """float32 if all of X is."""
    dtypes = getattr(X, "dtypes", [getattr(X, "dtype", None)])
    return np.float32 if all(str(dtype).lower() == "float32" for dtype in dtypes) else np.float64
