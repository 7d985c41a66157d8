"""What `TableRegressor` and `TableClassifier` share. To follow a fit, start at `TableModel._fit`.

It reads the frame into a `TrainingTable`, and `fitting.py` turns that into an `Ensemble`, which
makes every prediction.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

import shrinkage
from shrinkage._base.estimator import clear_fitted
from shrinkage._base.losses import GLM_LOSSES, RegressionLoss
from shrinkage._base.validation import (
    align_columns,
    matching_rows,
    one_of,
    seed,
)
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular.compaction import NOTE_OPENING, compacted, increases, loss_sentence
from shrinkage._tabular.encoder import Encoded
from shrinkage._tabular.ensemble import Ensemble
from shrinkage._tabular.explanations import as_explanation, chosen_output, contributions
from shrinkage._tabular.fitting import EnsembleFit, EnsembleOptions, fit_with_branches, learners_for
from shrinkage._tabular.kernel_learners import EFFORTS
from shrinkage._tabular.monotone import constrained, directions
from shrinkage._tabular.partitioned import PartitionedTable
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._tabular.refitting import known_targets, misfit_notes, refitted, require_settings
from shrinkage._tabular.response import choose_loss
from shrinkage._tabular.targets import ClassTargets, NumericTargets, Targets, read_like
from shrinkage._tabular.task import BaseLearner
from shrinkage._tabular.training_table import (
    RowRoles,
    TrainingTable,
    as_frame,
    as_rates,
    has_names,
    output_dtype,
)
from shrinkage._utils.arrays import device_named
from shrinkage._utils.errors import InputError, warn

NO_SUMMARIES = (
    "Drift cannot be checked: the model was saved by a release that kept no summary of its "
    "columns. Fit it again to have that."
)
_REFITTED = "Refitted to {:,} rows. The errors and importances are those of the fit that tuned it."


class TableModel(BaseEstimator):
    """What the regressor and the classifier share. They differ in their `_targets_type`."""

    _targets_type: type[Targets]
    _ensemble: Ensemble

    def __init__(
        self,
        effort: str = "normal",
        *,
        monotone: Any = None,
        cv: Any = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.effort = effort
        self.monotone = monotone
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
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Learn from a raw table.

        Without `groups` and `time`, the model looks for columns that group or order the rows.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns)
            Columns of numbers, dates, categories or text. Any may have missing values.
        y : array, series or frame of length n_samples
            The targets. A row whose target is missing is left out.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts. A weight of 0 drops a row.
        groups : str or array of shape (n_samples,), optional
            A column's name, or a label for each row. Whole groups are held out, in tuning and in
            the reported error.
        time : str or array of shape (n_samples,), optional
            A column's name, or a date or number for each row. Later rows are held out, and
            predicted from earlier ones.
        exposure : str or array of shape (n_samples,), optional
            For a regressor: a column's name, or a number above 0 for each row, such as the years
            insured. The expected target is in proportion to it, and the column is not an input.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(X, y, sample_weight, groups, time, exposure)
        return self

    @matching_rows
    def refit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit the members to these rows alone, with all that `fit` tuned left as it is.

        The features, metrics, alphas, blend and calibration stay, and so do the reported errors
        and importances. To add rows, pass the old and the new together.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns)
            Raw rows, with the columns that `fit` had.
        y : array, series or frame of length n_samples
            Their targets. A classifier needs rows of each of its classes, and of no other.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts.
        groups : str or array of shape (n_samples,), optional
            As in `fit`. No row's target encoding uses its own group.
        time : str or array of shape (n_samples,), optional
            As in `fit`. The model's own time column need not be named again.
        exposure : str or array of shape (n_samples,), optional
            As in `fit`. One that was a column is read from that column again.

        Returns
        -------
        self
            The estimator, which is unchanged if this fails.
        """
        require_settings(ensemble := ensemble_of(self))
        frame, notes, targets = frame_for(self, X), list[str](), ensemble.targets
        if exposure is None and targets.exposure is True:
            raise InputError("The model was fitted with an exposure, so refit needs one too.")
        ensemble.check_exposure(exposure)
        exposure = exposure if exposure is not None else targets.exposure or None
        headers, values = ColumnNames(frame.columns), read_like(targets, y, frame.index)
        names = {found: name for name in ensemble.columns for found in headers.matches(name)}
        roles = RowRoles.of(frame, sample_weight, groups, time)
        if isinstance(targets, NumericTargets):
            loss = choose_loss(self.loss_, values, roles.weights, exposure is not None)
            values, roles = as_rates(frame, values, roles, exposure, loss)
        frame = frame.rename(columns=names)
        table = TrainingTable.of(
            frame[list(names.values())],
            values,
            replace(roles, exposure_name=None),
            None,
            1.0,
            notes,
        )
        table = table.without_duplicates()
        Y, rows = known_targets(targets, table.targets), frame.iloc[table.kept]
        fitted = refitted(ensemble, rows, table, Y, seed(self.random_state))
        encoded = fitted.encoder.encode(rows)
        notes += encoded.notes + misfit_notes(fitted, encoded.matrix, Y, table.exposure)
        self._ensemble = fitted.with_summaries(table)
        self.notes_ = [*notes, _REFITTED.format(len(table))]
        self.__dict__.pop("held_out_predictions_", None)
        for note in notes:
            warn(note)
        return self

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        time: Any,
        exposure: Any,
        partitions: PartitionedTable | None = None,
    ) -> None:
        """With `partitions`, the other arguments are a sample of them."""
        effort, device = one_of("effort", self.effort, EFFORTS), device_named(self.device)
        clear_fitted(self)
        frame, notes = as_frame(X := align_columns(self, X, True)), list[str]()
        if y is None:
            name = type(self).__name__
            raise InputError(f"{name} requires y to be passed, but the target y is None.")
        self.n_features_in_ = frame.shape[1]
        if has_names(X):
            self.feature_names_in_ = np.array(frame.columns, dtype=object)

        roles = RowRoles.of(frame, sample_weight, groups, time)
        table, targets, Y = self._training_table(frame, y, roles, exposure, partitions, notes)
        signs = directions(self.monotone, frame)
        table = constrained(table, signs, len(getattr(targets, "classes", [None])))
        learners = self._learners(bool(partitions), bool(targets.response), bool(signs))
        options = EnsembleOptions(
            learners, list(frame), effort, self.cv, device, self.random_state, signs
        )
        fit = fit_with_branches(table, targets, Y, options, notes)

        self._ensemble = fit.ensemble.with_fingerprint(frame, y).with_summaries(table)
        if isinstance(targets, ClassTargets):
            self.classes_ = targets.classes
        self.members_, self.feature_importances_ = fit.members, fit.importances
        self.certificate_, self.notes_ = fit.certificate, notes
        if not partitions:  # Their held-out rows are not those of the sample.
            self.held_out_predictions_ = _held_out_predictions(fit, table, frame.index)
        for note in notes:
            warn(note)

    def _training_table(
        self,
        frame: pd.DataFrame,
        y: Any,
        roles: RowRoles,
        exposure: Any,
        partitions: PartitionedTable | None,
        notes: list[str],
    ) -> tuple[TrainingTable, Targets, NDArray]:
        """The cleaned rows to learn from, how their targets are encoded, and those targets, Y."""
        kind = self._targets_type
        sampling_factor = partitions.count / len(frame) if partitions else 1.0
        values, flat = kind.read(y, frame.index, notes)
        codes = kind.missing_codes(values, sampling_factor)
        values = codes.blanked_frame(values, notes)
        partitions = partitions and replace(partitions, missing=codes)
        loss = self._loss_for(values, roles, exposure is not None, bool(partitions))
        values, roles = as_rates(frame, values, roles, exposure, loss)
        table = TrainingTable.of(frame, values, roles, partitions, sampling_factor, notes)
        table = table.without_duplicates()
        table = kind.without_typos(table, notes) if loss.name == "squared" else table
        targets, Y = kind.of(table.targets, codes, flat)
        if isinstance(targets, NumericTargets) and loss.name != "squared":
            named = roles.exposure_name or exposure is not None
            targets = replace(targets.with_loss(loss, table), exposure=named)
            Y = targets.encode(table.targets)
        return table.with_dependence(roles, Y), self._with_parameters(targets, table, Y), Y

    def _with_parameters(self, targets: Any, table: TrainingTable, Y: NDArray) -> Targets:
        """The targets, with what the estimator's own parameters say of them."""
        return targets

    def _loss_for(
        self, targets: pd.DataFrame, roles: RowRoles, exposure: bool, distributed: bool
    ) -> RegressionLoss:
        if exposure:
            raise InputError("An exposure goes with a regressor's ensemble, and no other model.")
        return GLM_LOSSES["squared"]

    def _learners(self, distributed: bool, has_loss: bool, monotone: bool) -> Sequence[BaseLearner]:
        return learners_for(has_loss, monotone)

    @property
    def errors_(self) -> dict[str, list[dict[str, Any]]]:
        """For each kind of row that may come, each target's held-out errors."""
        return {own.rows: own.ensemble.errors() for own in ensemble_of(self).kinds_of_row()}

    @property
    def date_importances_(self) -> dict[str, dict[str, float]]:
        """Each date's importance, split into `trend`, `season`, `weekday` and `hour`."""
        ensemble = ensemble_of(self)
        totals = dict(zip(ensemble.columns, self.feature_importances_.tolist(), strict=True))
        return {
            name: {part: totals[name] * share for part, share in shares.items()}
            for name, shares in ensemble.date_shares.items()
        }

    def unusual(self, X: Any) -> NDArray:
        """Mark the rows on which predictions are less sure.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.

        Returns
        -------
        array of bool of shape (n_samples,)
            Whether each lies far outside the training data, or has a category that is new to it.
        """
        encoded = self._encode(X)[1]
        return self._ensemble.unusual(encoded)

    def drift(self, X: Any) -> pd.DataFrame:
        """Compare the distribution of each input column with what it was in training.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.

        Returns
        -------
        frame with a row for each column that the model uses
            Whether it has `drifted`, the share of the rows that moved (`size`), a `p_value`, and
            the `values` that changed most, with their shares `before` and `now`.
        """
        if (changes := ensemble_of(self).drift(frame_for(self, X))) is None:
            raise InputError(NO_SUMMARIES)
        frame = pd.DataFrame(changes).set_index("column")
        frame.insert(0, "drifted", [change.drifted for change in changes])
        return frame

    def compact(self, max_bytes: int = 1_000_000) -> Self:
        """Make a small model that imitates this one, and holds no training row.

        Parameters
        ----------
        max_bytes : int
            The most that its saved file may take.

        Returns
        -------
        estimator
            A new model with the same methods. `compaction_loss_` and its last note say what it
            lost, and its `errors_` and intervals allow for that.

        Raises
        ------
        InputError
            If the model cannot be made so small. The message gives the least size.
        """
        if not (isinstance(max_bytes, Real) and 0 < float(max_bytes) < np.inf):
            raise InputError(f"max_bytes must be a number above 0, not {max_bytes!r}.")

        def holding(ensemble: Ensemble) -> Self:
            model = copy(self)
            vars(model).pop("held_out_predictions_", None)
            notes = [note for note in self.notes_ if not note.startswith(NOTE_OPENING)]
            model._ensemble, model.notes_ = ensemble, [*notes, loss_sentence(ensemble)]
            return model

        def size_of(ensemble: Ensemble) -> int:
            with TemporaryDirectory() as folder:
                shrinkage.save(holding(ensemble), path := Path(folder, "model.npz"))
                return path.stat().st_size

        full = ensemble_of(self)
        return holding(compacted(full, int(max_bytes), size_of, seed(self.random_state)))

    @property
    def compaction_loss_(self) -> dict[str, float]:
        """For each kind of row, the share that `compact` added to the RMSE or the log loss."""
        return increases(ensemble_of(self))

    def _explain(self, X: Any, choice: Any, exposure: Any = None) -> pd.DataFrame:
        ensemble = ensemble_of(self)
        at, (frame, encoded) = chosen_output(ensemble.targets, choice), self._encode(X)
        parts = contributions(ensemble, frame, encoded, exposure)[:, :, at]
        return as_explanation(parts.astype(output_dtype(X)), ensemble.columns, frame.index)

    def _encode(self, X: Any) -> tuple[pd.DataFrame, Encoded]:
        frame = frame_for(self, X)
        encoded = self._ensemble.encoder.encode(frame)
        for note in encoded.notes:
            warn(note)
        return frame, encoded


def _held_out_predictions(
    fit: EnsembleFit, table: TrainingTable, index: pd.Index
) -> pd.DataFrame | pd.Series:
    """In the order of the rows that were given, which had this `index`."""
    held, targets = fit.ensemble.validation.held_out, fit.ensemble.targets
    assert held is not None
    positions = table.among(fit.validation_rows)
    values, labels = held.predicted[positions[positions >= 0]], index[positions >= 0]
    if isinstance(targets, ClassTargets):
        return pd.DataFrame(values, labels, targets.classes)
    frame = pd.DataFrame(values, labels, targets.names)
    return frame.iloc[:, 0] if targets.flat else frame


def fit_to_file(
    model: TableModel,
    X: pd.DataFrame,
    y: Any,
    weights: pd.Series | None,
    groups: Any,
    time: Any,
    exposure: str | None,
    partitions: PartitionedTable | None,
    formats: Mapping[str, ColumnFormat],
) -> None:
    """Fit for a command, to read later files by these `formats`. X may sample the `partitions`."""
    model._fit(X, y, weights, groups, time, exposure, partitions)
    names = [*model._ensemble.targets.names, *filter(None, [exposure])]
    model._ensemble = replace(
        model._ensemble.with_formats(formats),
        weighted_by=None if weights is None else str(weights.name),
        target_formats={name: formats[name] for name in names},
    )
