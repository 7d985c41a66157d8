"""A fitted table model: its encoder, its members, and which ensemble answers for which row.

A row of a new group, or one later than all the training rows, is harder to predict than a row held
out from among them. Each such kind has a branch: an ensemble tuned and validated on that kind.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from shrinkage._base.path import RegularisationPath
from shrinkage._base.predictors import Blend, LinearFunction, Standardiser
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular.compaction_loss import Compaction
from shrinkage._tabular.dependence import DuplicateRows, TimeRange
from shrinkage._tabular.diagnostics import TrainingRange
from shrinkage._tabular.drift import Change, ColumnSummaries
from shrinkage._tabular.encoder import Encoded, Encoder
from shrinkage._tabular.metrics import Predictions, ValidationResults
from shrinkage._tabular.response import exposure_of
from shrinkage._tabular.targets import ClassTargets, NumericTargets, Query, Targets, read_like
from shrinkage._tabular.task import Settings
from shrinkage._tabular.training_table import TrainingTable
from shrinkage._tabular.trend import ErrorGrowth
from shrinkage._utils.arrays import fingerprint
from shrinkage._utils.errors import InputError

NEW_GROUPS, KNOWN_GROUPS, LATER = "new groups", "known groups", "later rows"
# The kind of row that the main ensemble answers for, given the kind of its first branch.
MAIN_KINDS = {NEW_GROUPS: KNOWN_GROUPS, KNOWN_GROUPS: NEW_GROUPS, LATER: "rows within the period"}
# One series shows little of how far it can drift. Simulated ones need this margin to be covered.
_GROWTH_FACTOR = 1.5


@dataclass(frozen=True)
class Branch:
    """The `ensemble` for one kind of `rows`, which the `column` tells from the others."""

    rows: str
    column: Any
    ensemble: "Ensemble"

    def takes(self, frame: pd.DataFrame, parent: "Ensemble") -> NDArray:
        """Marks the rows of this kind."""
        if self.rows == LATER:
            assert self.ensemble.time_range is not None
            return self.ensemble.time_range.horizons(frame) > 0
        if self.rows == KNOWN_GROUPS:
            return self.ensemble.encoder.knows(self.column, frame)
        return ~parent.encoder.knows(self.column, frame)


@dataclass(frozen=True)
class Ensemble:
    """From a frame of the `columns`, through the `encoder` and the `blend`, to the `targets`.

    Beside those four, prediction uses:

    - `branches`, which answer for other kinds of row;
    - `duplicates`, for a row that repeats a training row;
    - `category_effects`, the variance of each categorical column's effect and its number of
      features, to widen the interval for a new category;
    - `time_range` and `error_growth`, to widen it for a later time;
    - `training_range`, to mark unusual rows.

    `refit` uses each member's `settings`.

    The rest is for reports. `alpha` was chosen on the `path` of the member named `path_member`.
    `estimator` is the one that a `SingleModel` wraps, if it does. `weighted_by` is the column of
    the training file that gave the rows' weights, and `target_formats` are how it wrote the
    targets. The `summaries` of the columns are what new rows are checked against for drift.
    Predictions are explained against the `background`, and `date_shares` split a date's importance.

    `monotone` maps a feature's position to ±1, if the blend never moves the other way along it.
    `compaction` is what a compact model has lost, which widens its intervals.
    """

    columns: list[str]
    targets: Targets
    encoder: Encoder
    blend: Blend
    validation: ValidationResults
    training_range: TrainingRange
    category_effects: dict[str, tuple[float, int]]
    path: RegularisationPath | None
    alpha: float | None
    path_member: str
    estimator: Any
    time_range: TimeRange | None
    error_growth: ErrorGrowth | None
    duplicates: DuplicateRows | None
    branches: tuple[Branch, ...] = ()
    weighted_by: str | None = None
    target_formats: dict[str, ColumnFormat] = field(default_factory=dict)
    summaries: ColumnSummaries | None = None
    monotone: dict[int, int] = field(default_factory=dict)
    settings: tuple[tuple[Settings, ...], ...] = ()
    background: NDArray | None = None
    date_shares: dict[str, dict[str, float]] = field(default_factory=dict)
    compaction: Compaction | None = None

    def expected(self, matrix: NDArray) -> NDArray:
        """For encoded rows, the targets' values or the classes' probabilities."""
        return self.targets.expected(self.blend.predict(matrix))

    def predict(
        self,
        frame: pd.DataFrame,
        encoded: Encoded,
        levels: tuple[float, ...] = (),
        exposure: Any = None,
    ) -> Any:
        """Predictions, and their quantiles at the `levels` or their probabilities."""
        exposure = self.exposure_for(frame, exposure)
        return self.targets.unpack(self._routed(frame, encoded, levels, exposure))

    def check_exposure(self, given: Any) -> None:
        if given is not None and not self.targets.exposure:
            raise InputError("The model was fitted without an exposure, so it cannot take one.")

    def exposure_for(self, frame: pd.DataFrame, given: Any = None) -> NDArray | None:
        """As given, or else from the column that training had it in. None stands for 1."""
        self.check_exposure(given)
        if given is None and not isinstance(given := self.targets.exposure, str):
            return None
        return exposure_of(frame, given)

    def unusual(self, encoded: Encoded) -> NDArray:
        outside = self.training_range.flags(encoded.matrix)
        return np.any([outside, *encoded.unseen.values()], axis=0)

    def against(self, frame: pd.DataFrame, Y: NDArray) -> Predictions:
        """The answers for rows whose targets, or class indicators, are known."""
        predicted, uncertainty = self.predict(frame, self.encoder.encode(frame))
        if isinstance(self.targets, NumericTargets):
            exposure = self.exposure_for(frame)
            mean = np.outer(np.ones(len(Y)) if exposure is None else exposure, self.targets.means)
            return Predictions(Y, predicted, mean, np.ones(len(Y)), loss=self.targets.loss)
        metrics = self.validation.metrics
        counts = np.array(metrics.shares) * metrics.n_rows + 0.5
        guess = np.tile(counts / counts.sum(), (len(Y), 1))
        return Predictions(Y, uncertainty, guess, np.ones(len(Y)), costs=self.targets.costs)

    def kinds_of_row(self) -> list[Branch]:
        """This ensemble's own kind first. It has no column if it is the only one."""
        plain = {"groups": NEW_GROUPS, "time": LATER}.get(self.validation.method, "new rows")
        others = ((MAIN_KINDS[branch.rows], branch.column) for branch in self.branches)
        rows, column = next(others, (plain, None))
        return [Branch(rows, column, self), *self.branches]

    def usual_kind(self, frame: pd.DataFrame) -> Branch:
        """Of the `kinds_of_row`, the one that answers for most of these rows."""
        left, counts = np.ones(len(frame), bool), []
        for branch in self.branches:
            counts.append((rows := left & branch.takes(frame, self)).sum())
            left &= ~rows
        return self.kinds_of_row()[int(np.argmax([left.sum(), *counts]))]

    def drift(self, frame: pd.DataFrame) -> list[Change] | None:
        """How each input has changed. None if the model's file is too old to have summaries."""
        if self.summaries is None:
            return None
        headers = ColumnNames(frame.columns)
        columns = {item.name: item.read(frame, headers) for item in self.encoder.inputs}
        return self.summaries.compare(self.encoder.missing.blanked_columns(columns, []))

    def errors(self) -> list[dict[str, Any]]:
        pairs = zip(self.targets.names, self.validation.metrics.errors, strict=True)
        return [{"target": name} | errors for name, errors in pairs]

    def formats(self) -> dict[str, ColumnFormat]:
        """Of every column that this ensemble or a branch reads."""
        found = {own.name: own.format for own in (*self.encoder.inputs, self.time_range) if own}
        for branch in self.branches:
            found |= branch.ensemble.formats()
        if isinstance(name := self.targets.exposure, str):
            found[name] = self.target_formats.get(name, ColumnFormat("number"))
        return found

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> Self:
        """With those of the file that the columns came from, to read later files by."""
        return replace(
            self,
            encoder=self.encoder.with_formats(formats),
            time_range=self.time_range
            and replace(self.time_range, format=formats[self.time_range.name]),
            branches=tuple(
                replace(own, ensemble=own.ensemble.with_formats(formats)) for own in self.branches
            ),
        )

    def with_summaries(self, table: TrainingTable) -> Self:
        """Of the columns that it uses, so that their drift can be found."""
        ranges = (own.ensemble.time_range for own in self.kinds_of_row())
        # A counter in no order that was only guessed to be a time may be a customer's tenure.
        named, names = self.validation.method == "time", [own.name for own in self.encoder.inputs]
        clocks = [r.name for r in ranges if r and (named or r.in_order or r.format.kind == "date")]
        return replace(self, summaries=ColumnSummaries.of(table, names, clocks))

    def with_fingerprint(self, frame: pd.DataFrame, y: Any) -> Self:
        """So that a report can tell the training rows from others."""
        return replace(
            self, validation=replace(self.validation, fingerprint=self.fingerprint(frame, y))
        )

    def was_trained_on(self, frame: pd.DataFrame, y: Any) -> bool:
        found = self.fingerprint(frame, y)
        return found == self.validation.fingerprint[: len(found)]

    def fingerprint(self, frame: pd.DataFrame, y: Any) -> tuple[int, ...]:
        """Of the rows and, if there are any, of their targets."""
        some = frame.iloc[:: len(frame) // 100 + 1]
        found = [fingerprint(self.encoder.encode(some).matrix) ^ len(frame)]
        if y is not None:
            values = read_like(self.targets, y, frame.index)
            if isinstance(self.targets, ClassTargets):
                labels = values.iloc[:, 0].astype(object)
                values = pd.Index(self.targets.classes).get_indexer(labels)
            found.append(fingerprint(pd.DataFrame(values).to_numpy(np.float64, na_value=np.nan)))
        return tuple(found)

    def coefficients(self) -> LinearFunction | None:
        """Of a lone linear member, for each feature, in the data's units."""
        from shrinkage._base.estimator import predictor_of

        member = predictor_of(self.estimator) if self.estimator else self.blend.members[0]
        if not isinstance(member, LinearFunction):
            return None
        units = Standardiser(self.encoder.centres, self.encoder.scales)
        linear = units.of_inputs(member.coef, member.intercept)
        if isinstance(self.targets, ClassTargets):
            return linear
        return LinearFunction(
            linear.coef * self.targets.scales, self.targets.restore(linear.intercept)
        )

    def _routed(
        self, frame: pd.DataFrame, encoded: Encoded, levels: tuple[float, ...], exposure: Any
    ) -> NDArray:
        """Each row's `Targets.answers`, from the first branch that takes it or else from here."""
        left, parts = np.ones(len(frame), bool), []

        def of(rows: NDArray) -> NDArray | None:
            return None if exposure is None else exposure[rows]

        for branch in self.branches:
            if (rows := left & branch.takes(frame, self)).any():
                taken, ensemble = frame[rows], branch.ensemble
                answers = ensemble._routed(taken, ensemble.encoder.encode(taken), levels, of(rows))
                parts.append((rows, answers))
                left &= ~rows
        if not parts:
            return self._answers(frame, encoded, levels, exposure)
        if left.any():
            parts.append((left, self._answers(frame[left], encoded[left], levels, of(left))))
        answers = np.empty((len(frame), *parts[0][1].shape[1:]))
        for rows, own in parts:
            answers[rows] = own
        return answers

    def _answers(
        self, frame: pd.DataFrame, encoded: Encoded, levels: tuple[float, ...], exposure: Any
    ) -> NDArray:
        scores = self.blend.predict(encoded.matrix)
        scores = self.duplicates.adjusted(encoded.matrix, scores) if self.duplicates else scores

        def widening(level: float) -> NDArray:
            """For a category that is new, and for the drift up to a later time."""
            added = np.zeros(scores.shape)
            for name, rows in encoded.unseen.items():
                variance, count = self.category_effects.get(name, (0.0, 2))
                added[rows] += stdtrit(max(count - 1, 2), level) ** 2 * variance * (1 + 2 / count)
            if self.time_range and self.error_growth:
                error_growth = self.error_growth.variance(self.time_range.horizons(frame))
                added += (_GROWTH_FACTOR * ndtri(level)) ** 2 * error_growth
            if self.compaction:
                added += ndtri(level) ** 2 * self.compaction.variance
            return added

        return self.targets.answers(scores, Query(encoded.matrix, levels, exposure), widening)
