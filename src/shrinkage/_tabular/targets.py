"""A table model's targets, numbers or classes: how they are read, and how scores become answers.

`NumericTargets` and `ClassTargets` have the same methods, so the fit need not ask which it has.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from shrinkage._base.calibration import Intervals, calibrate
from shrinkage._base.losses import RegressionLoss
from shrinkage._data.dataset import Dataset
from shrinkage._parsing.columns import parse_column
from shrinkage._parsing.text import case_matters, cell_text
from shrinkage._tabular.costs import decide
from shrinkage._tabular.dependence import ADDITIVE_TERMS, additive_features, additive_residuals
from shrinkage._tabular.encoder import MissingValues, cell_notes
from shrinkage._tabular.features import OneHotEncoding, group_sums
from shrinkage._tabular.metrics import Predictions
from shrinkage._tabular.missing_codes import MissingCodes
from shrinkage._tabular.partitioned import keys_of
from shrinkage._tabular.quantiles import ErrorQuantiles
from shrinkage._tabular.response import TableResponse, exposure_weights
from shrinkage._tabular.training_table import TrainingTable, target_frame
from shrinkage._utils.arrays import TINY, evenly_spaced
from shrinkage._utils.errors import InputError
from shrinkage._utils.linalg import require_finite

# Rules of thumb: a misplaced decimal point leaves this many times the RMS of the other residuals,
# in a table of at least this many rows, and in at most this share of them.
_TYPO_ERRORS, _FEWEST_ROWS, _MOST_TYPOS = 8, 30, 0.01
_TYPO = "fits the rest of its row only with the decimal point moved, and was left out"
# `Intervals` needs two knots of 150 errors to follow their size along the predictions.
_FEWEST_TO_SCALE = 300
# Rule of thumb that bounds the time: more targets than this get no quantiles of their own.
_MOST_QUANTILE_TARGETS = 5

# From the level of the upper bound to what is added to each squared half-width, in standard units.
Widening: TypeAlias = Callable[[float], NDArray]


@dataclass(frozen=True)
class Query:
    """Rows to answer for: their features, the `levels` of any quantiles, and any exposure."""

    X: NDArray
    levels: tuple[float, ...] = ()
    exposure: NDArray | None = None


@dataclass(frozen=True)
class NumericTargets:
    """Learned as (y − means) / scales. They are `flat` if y had no columns.

    `codes` are the values that count as missing. A `response` is a loss other than squared error.
    `exposure` is the name of its column, or True if it came as values. Under a log link, quantiles
    are rounded if the target is `whole`, and none lies between 0 and the `least` positive target.

    `quantiles` has each target's, if there were rows enough to learn them. Otherwise the errors are
    taken to be symmetric, with the sizes in `intervals`.
    """

    names: list[str]
    codes: MissingValues
    flat: bool
    means: NDArray
    scales: NDArray
    non_negative: NDArray
    intervals: Any = None
    quantiles: tuple[ErrorQuantiles, ...] = ()
    response: TableResponse | None = None
    exposure: str | bool = False
    typical_exposure: float = 1.0
    whole: bool = False
    least: float = 0.0

    @property
    def loss(self) -> RegressionLoss | None:
        """In the target's own units."""
        if self.response is None:
            return None
        if (loss := self.response.loss).log_link or not loss.parameter:
            return loss
        return loss.with_parameter(loss.parameter * float(self.scales[0]))

    def with_loss(self, loss: RegressionLoss, table: TrainingTable) -> Self:
        """Y is then centred on the weighted mean, which is the constant that has least deviance."""
        if loss.name == "squared":
            return self
        Y = table.targets.to_numpy(np.float64)
        means = np.average(Y, axis=0, weights=table.weights)
        own = replace(
            self,
            means=means,
            response=TableResponse(loss.name, loss.parameter, float(means[0] / self.scales[0])),
        )
        return own.allowing(table)

    def allowing(self, table: TrainingTable) -> Self:
        """With the values that predictions and quantiles may take, as these rows show them."""
        Y = table.targets.to_numpy(np.float64)
        own = replace(self, non_negative=(Y >= 0).all(axis=0))
        if not (self.response and self.response.loss.log_link):
            return own
        y = Y[:, 0] * (1 if table.exposure is None else table.exposure)
        # One digit, so that it is no row's own value.
        least = 10 ** np.floor(np.log10(y[y > 0].min())) * (y.min() == 0)
        return replace(own, whole=bool(np.allclose(y, y.round(), 1e-12, 0)), least=float(least))

    @staticmethod
    def read(y: Any, index: pd.Index, notes: list[str]) -> tuple[pd.DataFrame, bool]:
        """The targets as columns of numbers, and whether y was flat."""
        values, flat = target_frame(y, index)
        columns = {name: parse_column(name, cells) for name, cells in values.items()}
        for name, column in columns.items():
            notes += column.notes
            if values[name].dtype.kind == "b":
                continue
            if column.format.kind != "number":
                raise InputError(
                    f"The target {name!r} holds {column.format.kind} values such as "
                    f"{str(column.values.dropna().iloc[0])!r}, not numbers. For classes, use "
                    "TableClassifier."
                )
            values[name] = column.values.to_numpy()
        return values, flat

    @staticmethod
    def missing_codes(values: pd.DataFrame, sampling_factor: float) -> MissingValues:
        return MissingValues.of(dict(values.items()), sampling_factor)

    @staticmethod
    def without_typos(table: TrainingTable, notes: list[str]) -> TrainingTable:
        """Without the rows whose target has a misplaced decimal point."""
        Y = table.targets.to_numpy(np.float64)
        require_finite(Y.std(axis=0))
        if table.partitions:
            return table
        if not (cells := _misplaced_decimals(additive_features(table.columns), Y)).any():
            return table
        notes += cell_notes(Y, cells, list(table.targets), table.targets.index, _TYPO)
        return table.take(np.flatnonzero(~cells.any(axis=1)))

    @classmethod
    def of(cls, values: pd.DataFrame, codes: MissingValues, flat: bool) -> tuple[Self, NDArray]:
        """Also Y, the standardised values that the members learn."""
        Y = values.to_numpy(np.float64)
        varies = (Y[0] != Y).any(axis=0)
        means, scales = np.where(varies, Y.mean(axis=0), Y[0]), np.where(varies, Y.std(axis=0), 1.0)
        require_finite(scales)
        targets = cls(list(values), codes, flat, means, scales, (Y >= 0).all(axis=0))
        return targets, targets.encode(values)

    def encode(self, values: pd.DataFrame) -> NDArray:
        return (values.to_numpy(np.float64) - self.means) / self.scales

    def restore(self, scores: NDArray) -> NDArray:
        return self.means + self.scales * scores

    def expected(self, scores: NDArray) -> NDArray:
        """For an exposure of 1."""
        return self._floored(self.restore(scores))

    def calibrated(
        self, scores: Predictions, method: Any = None, exposure: NDArray | None = None
    ) -> tuple[Self, Predictions]:
        """With intervals from held-out scores. Also those scores in the targets' units."""
        own, weights, factor = self, scores.weights, 1.0 if exposure is None else exposure[:, None]
        truth = self.restore(scores.truth)
        if self.response:
            response = self.response.estimated(scores.truth, scores.predicted, weights)
            own = replace(self, response=response)
            if response.loss.log_link:
                truth = self.means * response.natural(scores.truth)
            if exposure is not None:
                own = replace(own, typical_exposure=float(np.sqrt(np.mean(exposure**2))))
                weights = weights / exposure_weights(response.loss, exposure / exposure.mean())
        predicted, constant = (self.expected(scores.predicted), self.restore(scores.constant))
        held = Predictions(
            factor * truth,
            factor * predicted,
            factor * constant,
            weights,
            scores.folds,
            loss=own.loss,
        )
        residuals, independent = _residuals(held)
        along = held.predicted if independent >= _FEWEST_TO_SCALE else None
        intervals = Intervals.of(residuals, weights if np.ptp(weights) else None, along)
        return replace(own, intervals=intervals), held

    def with_quantiles(self, held: Predictions, X: NDArray, used: NDArray) -> Self:
        """From the `held` rows, whose features are X, if they are enough."""
        residuals, independent = _residuals(held)
        units = np.arange(len(X)) if held.folds is None else held.folds
        few = len(X) < _FEWEST_TO_SCALE or not np.ptp(units) or not np.abs(residuals).sum(0).all()
        if few or len(self.names) > _MOST_QUANTILE_TARGETS:
            return self
        symmetric = independent < _FEWEST_TO_SCALE
        weights = held.weights if np.ptp(held.weights) else None
        each = [
            ErrorQuantiles.of(Dataset(X, errors[:, None], weights), own, used, units, symmetric)
            for errors, own in zip(residuals.T, held.predicted.T, strict=True)
        ]
        return replace(self, quantiles=tuple(each))

    def answers(self, scores: NDArray, asked: Query, widening: Widening) -> NDArray:
        """n × (1 + levels) × t: the predictions, and their quantiles."""
        factor = 1.0 if asked.exposure is None else asked.exposure[:, None]
        predictions, levels = factor * self.expected(scores), np.array([0.5, *asked.levels])
        if not asked.levels:
            return predictions[:, None]
        if self.quantiles:
            pairs = zip(self.quantiles, predictions.T, strict=True)
            errors = np.stack([own.errors(asked.X, at, levels) for own, at in pairs], axis=2)
        else:
            halves = [self.intervals.half_widths(predictions, abs(2 * q - 1)) for q in levels]
            errors = np.sign(levels - 0.5)[:, None, None] * np.array(halves)
        errors = errors * _spread(self.loss, predictions)
        middle, values = errors[0], [predictions]
        for level, error in zip(asked.levels, errors[1:], strict=True):
            added = factor * self.scales * np.sqrt(widening(max(level, 1 - level)))
            half = np.sign(level - 0.5) * np.hypot(error - middle, added)
            values.append(self._possible(predictions + middle + half))
        return np.stack(values, 1)

    def _possible(self, values: NDArray) -> NDArray:
        values = self._floored(values.round() if self.whole else values) + 0.0
        return np.where(values < self.least, 0.0, values) if self.least else values

    def unpack(self, answers: NDArray) -> tuple[NDArray, Any]:
        """The predictions, and the quantiles at each level."""
        return answers[:, 0], tuple(answers[:, 1:].swapaxes(0, 1))

    def _floored(self, values: NDArray) -> NDArray:
        return np.where(self.non_negative, np.maximum(values, 0), values)


@dataclass(frozen=True)
class ClassTargets:
    """Learned as an indicator for each class. `codes` are the labels that mean a missing value.

    `costs` are those of missing each class. They move the decisions, and never the probabilities.
    """

    names: list[str]
    codes: MissingValues
    classes: NDArray
    calibration: Any = None
    costs: NDArray | None = None
    scales: ClassVar[float] = 1.0
    response: ClassVar[None] = None
    exposure: ClassVar[bool] = False

    @staticmethod
    def read(y: Any, index: pd.Index, notes: list[str]) -> tuple[pd.DataFrame, bool]:
        values, flat = target_frame(y, index)
        if values.shape[1] > 1:
            raise InputError("A classifier predicts one target. Fit one model for each.")
        if not flat:
            from sklearn.utils.validation import column_or_1d

            column_or_1d(np.zeros((1, 1)), warn=True)  # scikit-learn's own warning about shape.
        return values, flat

    @staticmethod
    def missing_codes(values: pd.DataFrame, sampling_factor: float) -> MissingValues:
        """Among numbered classes, −1 or 99 may be a class like any other, but not −999."""
        labels = values.iloc[:, 0].infer_objects()
        if labels.dtype.kind not in "iuf" or labels.nunique() < 3:
            return MissingValues()
        found = MissingValues.of({str(labels.name): labels}, sampling_factor).codes.codes
        codes = found[:, (found[0] <= -99) | (found[0] >= 999)]
        everything = np.array([[-np.inf, np.inf]])
        return MissingValues((str(labels.name),), MissingCodes(codes, everything, everything))

    @staticmethod
    def without_typos(table: TrainingTable, notes: list[str]) -> TrainingTable:
        return table

    @classmethod
    def of(cls, values: pd.DataFrame, codes: MissingValues, flat: bool) -> tuple[Self, NDArray]:
        from shrinkage._base.estimator import classes_of

        labels = np.asarray(values.iloc[:, 0].astype(object).infer_objects())
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise InputError("Input y contains infinity, which is not a class.")
        if len(classes := classes_of(labels)) > max(20, len(labels) / 2):
            raise InputError(
                f"The target has {len(classes):,} classes in {len(labels):,} rows, too few rows "
                "for each. To predict a number, use TableRegressor."
            )
        return cls(list(values), codes, classes), (labels[:, None] == classes).astype(np.float64)

    def encode(self, values: pd.DataFrame) -> NDArray:
        """Indicators for further rows, however their part of the file typed or spelt a class."""
        cased = case_matters(list(map(cell_text, self.classes)))
        codes, keys = keys_of(values.iloc[:, 0], cased)
        matches = (keys[:, None] == keys_of(pd.Series(self.classes), cased)[1])[codes]
        if not (known := matches.any(axis=1)).all():
            raise InputError(
                f"The target has too many classes: that in row {values.index[known.argmin()]} is "
                "not among those sampled. To predict a number, use TableRegressor."
            )
        return matches.astype(np.float64)

    def allowing(self, table: TrainingTable) -> Self:
        return self

    def recognised(self, labels: pd.Series) -> pd.Series:
        """A file's labels as the model's classes, however they are spelt. Others become missing."""
        texts = list(map(cell_text, self.classes))
        matches = OneHotEncoding(tuple(texts), True, cased=case_matters(texts)).features(labels)
        found = pd.Series(self.classes[matches.argmax(axis=1)], labels.index, object, labels.name)
        return found.where(matches.any(axis=1))

    def expected(self, scores: NDArray) -> NDArray:
        return self.calibration.probabilities(scores)

    def calibrated(
        self, scores: Predictions, method: Any = None, exposure: Any = None
    ) -> tuple[Self, Predictions]:
        """With probabilities calibrated on held-out scores. Also those probabilities."""
        found = (method or calibrate)(scores.predicted, scores.truth.argmax(axis=1), scores.weights)
        # Leaving a row out makes its own class rarer, so among balanced classes the held-out
        # constant would always be wrong. The plain class shares are the fair baseline.
        shares = np.tile(scores.mean(scores.truth), (len(scores.truth), 1))
        held = replace(scores, predicted=found.probabilities(scores.predicted), constant=shares)
        return replace(self, calibration=found), replace(held, costs=self.costs)

    def answers(self, scores: NDArray, asked: Query, widening: Widening) -> NDArray:
        """n × classes: the probabilities."""
        return self.expected(scores)

    def unpack(self, answers: NDArray) -> tuple[NDArray, Any]:
        """The predicted classes, and the probabilities."""
        return self.classes[decide(answers, self.costs)], answers


Targets: TypeAlias = NumericTargets | ClassTargets


def read_like(targets: Targets, y: Any, index: pd.Index) -> pd.DataFrame:
    """The targets of any rows, read as those of the training rows were."""
    values, names = targets.read(y, index, [])[0], targets.names
    if values.shape[1] != len(names):
        raise InputError(f"y has {values.shape[1]} columns, but the model predicts {len(names)}.")
    values = (values[names] if set(values) == set(names) else values).set_axis(names, axis=1)
    return targets.codes.blanked_frame(values, [])


def leaks_target(features: NDArray, Y: NDArray, classes: bool) -> bool:
    """Whether a column's features give a target away exactly: up to units, or by renaming."""
    if len(Y) < 10:
        return False
    if classes:
        keys = features @ np.arange(1.0, features.shape[1] + 1)
        levels = len(np.unique(keys))
        return levels == Y.shape[1] and len(np.unique(keys + 1j * Y.argmax(axis=1))) == levels
    x, targets = features[:, 0] - features[:, 0].mean(), Y - Y.mean(axis=0)
    return bool(((x @ targets) ** 2 > (1 - 1e-6) * (x @ x) * (targets**2).sum(axis=0)).any())


def _misplaced_decimals(X: NDArray, Y: NDArray) -> NDArray:
    """Targets that are far from their prediction, and fit it once the decimal point is moved."""
    typos = np.zeros(Y.shape, bool)
    if len(Y) < _FEWEST_ROWS:
        return typos
    residuals = additive_residuals(X[:, evenly_spaced(X.shape[1], ADDITIVE_TERMS)], Y)
    most = max(int(_MOST_TYPOS * len(Y)), 2)
    for j, (y, errors) in enumerate(zip(Y.T, residuals.T, strict=True)):
        order = np.argsort(-np.abs(errors))
        sizes = np.abs(errors[order])
        if not len(drops := np.flatnonzero(sizes[:most] > 2 * sizes[1 : most + 1])):
            continue
        far, rest = np.split(order, [drops[-1] + 1])
        usual = np.sqrt(np.mean(errors[rest] ** 2))
        # A heavy tail, or a target that the columns say little of, has far values by nature.
        if np.abs(errors[rest]).max() > 6 * usual or usual > 0.7 * y[rest].std():
            continue
        moved = y[far, None] * [0.001, 0.01, 0.1, 10, 100, 1000]
        fits = np.abs(moved - (y - errors)[far, None]).min(axis=1) < 4 * usual
        beyond = (y[far] > y[rest].max()) | (y[far] < y[rest].min())
        typos[far, j] = fits & beyond & (y[far] != 0) & (sizes[: len(far)] > _TYPO_ERRORS * usual)
    return typos


def _spread(loss: RegressionLoss | None, predicted: NDArray) -> Any:
    """How the errors grow with the prediction, by the loss's own model of the variance."""
    return np.maximum(predicted, TINY) ** (loss.variance_power / 2) if loss else 1.0


def _residuals(held: Predictions) -> tuple[NDArray, float]:
    """Over their `_spread`, as large as a new row's may be, and how many count as independent."""
    residuals, independent = held.truth - held.predicted, float(len(held.truth))
    residuals = residuals / _spread(held.loss, held.predicted)
    if held.folds is not None:
        # What the rows of a fold share has been seen only once for each fold.
        shared, count = _shared_errors(residuals, held.folds), len(np.unique(held.folds))
        residuals = residuals * np.sqrt(1 + shared * (_small_sample_factor(count) ** 2 - 1))
        independent /= 1 + shared.max() ** 2 * (len(residuals) / count - 1)
    return residuals, independent


def _small_sample_factor(count: int) -> float:
    """How much wider than Gaussian a 90% interval is made when so few draws show the spread.

    Student's t covers on average. One standard error more of the spread makes it cover as a rule.
    """
    return float(stdtrit(max(count - 1, 1), 0.95) / ndtri(0.95) * (1 + (2 * count) ** -0.5))


def _shared_errors(residuals: NDArray, folds: NDArray) -> NDArray:
    """For each target, the share of the mean squared error that a fold's rows have in common."""
    sizes, squares = np.bincount(folds), np.sum(residuals**2, axis=0)
    products = np.sum(group_sums(folds, residuals) ** 2, axis=0) - squares
    common = products / max(sizes @ (sizes - 1), 1)
    return np.clip(common * len(folds) / np.maximum(squares, TINY), 0, 1)
