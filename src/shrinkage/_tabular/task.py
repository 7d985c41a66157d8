"""The base learner's contract: it is given a `Task`, and gives back `FittedLearner`s.

There are two levels of holding out. A learner's residuals come from the task's `folds`, or from
leave-one-out. But a learner that tunes many parameters would look too good on the rows that tuned
them, so it is tuned outside an `OuterFold` and validated inside it: nested cross-validation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.calibration import Calibration
from shrinkage._base.certificate import Certificate
from shrinkage._base.path import RegularisationPath
from shrinkage._base.predictors import FeatureMap, FeaturePipeline, LinearFunction, Predictor
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold, held_out_positions
from shrinkage._data.partitions import DistributedDataset, Partition
from shrinkage._linear.distributed import (
    MOST_VALIDATION_ROWS,
    LinearFolds,
    Residuals,
    validation_sample,
)
from shrinkage._linear.ridge_solver import RidgeFit, fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.response import TableResponse
from shrinkage._utils.arrays import Array

# Each of three outer folds leaves two thirds of the rows to tune on, for three times the work.
_OUTER_FOLDS = 3
# A rule of thumb: with fewer rows or folds for each tuned parameter, tuning overfits noticeably.
_ROWS_PER_PARAMETER = 50
# Below this many folds, a quarter would be under three, so half of them validate.
_FEW_FOLDS = 12
# A rule of thumb: nothing can be tuned on fewer rows than this outside an outer fold.
_FEWEST_TO_TUNE = 6


@dataclass(frozen=True)
class OuterFold:
    """`validation` marks some of the held-out residuals: those of the folds `inside`, if any.

    Parameters for them may be tuned on the `rows` and the folds `outside`.
    """

    validation: NDArray
    rows: NDArray
    inside: Sequence[Fold] | None = None
    outside: Sequence[Fold] | None = None

    def select(self, residuals: NDArray) -> NDArray:
        """Its own, from a fit with the folds `inside`, or else from leave-one-out on all rows."""
        return residuals if self.inside else residuals[self.validation]


class Settings(Protocol):
    """What was tuned for one fit: enough to repeat it on other rows, with nothing held out."""

    def fit(self, task: "Task") -> Predictor: ...


@dataclass(frozen=True)
class Task:
    """Standardised `rows`, and what is known about their features.

    With `classes`, the targets are class indicators. Without `folds`, single rows are held out.
    Features with the same number in `scale_groups`, such as one column's indicators, share a scale.
    Kernels and trees use only those that are `stationary`, and do not just rise or fall with time.
    `earlier` are the members fitted so far, so that a learner can give up if it will add nothing.
    A `response` is a loss other than squared error. Predictions must rise with a feature whose
    position has 1 in `monotone`, and fall with one that has −1.
    """

    rows: Dataset
    folds: Sequence[Fold] | None
    encoder: Encoder
    scale_groups: NDArray
    stationary: NDArray
    classes: bool
    effort: str
    seed: int
    announce: Callable[[str], None]
    device: Array
    outer_folds: Sequence[OuterFold] = ()
    earlier: Sequence["FittedLearner"] = ()
    response: TableResponse | None = None
    monotone: dict[int, int] = field(default_factory=dict)

    def mapped(self, mapping: FeatureMap) -> Self:
        return replace(self, rows=replace(self.rows, X=mapping.apply(self.rows.X)))

    def current_response(self) -> TableResponse:
        """With any parameter of the loss as the best of the earlier members shows it."""
        assert self.response is not None
        held = self.rows[self.validation_positions]
        each = [own.residuals[self.validation] for own in self.earlier]
        best = min(each, key=lambda own: np.abs(own).sum(), default=held.Y)
        return self.response.estimated(held.Y, held.Y - best, held.all_weights)

    @property
    def n_scale_groups(self) -> int:
        return int(self.scale_groups.max()) + 1

    @property
    def positions(self) -> NDArray:
        """The rows that held-out residuals belong to, in the order of the folds."""
        return held_out_positions(self.folds) if self.folds else np.arange(len(self.rows))

    @property
    def rounds(self) -> Sequence[OuterFold]:
        """The outer folds or, where no rows can be spared, one that both tunes and validates."""
        every, rows = np.ones(len(self.positions), bool), np.arange(len(self.rows))
        return self.outer_folds or [OuterFold(every, rows, self.folds, self.folds)]

    @property
    def validation(self) -> NDArray:
        """Marks the held-out residuals that are in some round."""
        return np.any([outer.validation for outer in self.rounds], axis=0)

    @property
    def validation_positions(self) -> NDArray:
        """The rows on which the ensemble is blended, calibrated and scored."""
        return self.positions[self.validation]


@dataclass(frozen=True)
class FittedLearner:
    """A member of the ensemble: a `predictor`, and its held-out `residuals` at `Task.positions`.

    Only the residuals that `Task.validation` marks are read. Of a distributed dataset they are a
    function of a partition, and `sample` may hold some that the search has already computed.

    The rest is optional. `alpha` was chosen on the `path`. `surrogate` is a cheaper predictor, good
    enough for the columns' importances. `notes` say why a fit fell short. A learner that wraps an
    `estimator` whose scores are on a scale of their own gives a function to `calibrate` them.
    Scores that are the classes' probabilities already are marked by `is_probability`. `refit` needs
    the `settings` of each fit within the predictor, in order.
    """

    name: str
    predictor: Predictor
    residuals: Any
    certificate: Certificate | None = None
    path: RegularisationPath | None = None
    alpha: float | None = None
    surrogate: Predictor | None = None
    notes: tuple[str, ...] = ()
    sample: Dataset | None = None
    estimator: Any = None
    calibrate: Callable[[NDArray, NDArray, NDArray], Calibration] | None = None
    is_probability: bool = False
    settings: tuple[Settings, ...] = ()

    def after(self, mapping: FeatureMap) -> Self:
        """As a function of the features that were mapped to fit it."""
        surrogate = self.surrogate and FeaturePipeline(mapping, self.surrogate)
        return replace(
            self, predictor=FeaturePipeline(mapping, self.predictor), surrogate=surrogate
        )


@dataclass(frozen=True)
class BaseLearner:
    """A kind of ensemble member. `fit` may give several members, or none if it does not suit.

    A table that is too large to hold is offered to `fit_distributed`, with a task that has a sample
    of it. One that has a `name` can also be fitted alone, as a `SingleModel`.

    `tuning` says how much the learner tunes, and so which outer folds it needs:

    - "leave-one-out": one alpha, by a formula.
    - "folds": one alpha or rank, by refitting.
    - "metric": many parameters. It may also use features derived from the target, and a trend.
    - "refit": whatever an estimator tunes, which each fold repeats.
    """

    fit: Callable[[Task], list[FittedLearner]]
    fit_distributed: Callable[[Task, DistributedDataset], list[FittedLearner]] | None = None
    tuning: Literal["leave-one-out", "folds", "metric", "refit"] = "folds"
    name: str = ""


@dataclass(frozen=True)
class OutOfFold:
    """The members' residuals (c × m × t) and a constant's, on m validation rows of `count`.

    `weights` are those rows' own, and `folds` number the folds that held several out together. Each
    of the `blend_folds` marks rows to be scored with blend weights chosen on the other rows.
    """

    residuals: NDArray
    constant: NDArray
    truth: NDArray
    weights: NDArray
    blend_folds: Sequence[NDArray]
    count: int
    folds: NDArray | None = None

    @classmethod
    def of(cls, task: Task, members: Sequence[FittedLearner]) -> Self:
        rows, marks = task.rows, task.validation
        held, each = rows[task.positions[marks]], np.array([m.residuals[marks] for m in members])
        weights = held.all_weights * (rows.repeats / rows.total_weight)
        sizes = [len(fold.test) for fold in task.folds or ()]
        folds = np.repeat(np.arange(len(sizes)), sizes)[marks] if sizes else None
        baseline, blend_folds = constant(task)[0].residuals[marks], _blend_folds(task.outer_folds)
        return cls(each, baseline, held.Y, weights, blend_folds, len(rows), folds)

    @classmethod
    def of_distributed(cls, rows: DistributedDataset, members: Sequence[FittedLearner]) -> Self:
        functions, some = [member.residuals for member in members], rows.sampled()
        if rows.fold_table:
            folds = LinearFolds.of(rows, np.ones(rows.width))
            mean = folds.fits([np.zeros((rows.width, own.spectrum.targets)) for own in folds.parts])
            held = validation_sample(some, partial(_side_by_side, [*functions, mean]))
            *each, baseline = np.split(held.X, len(functions) + 1, axis=1)
        else:
            held, summary = members[0].sample or validation_sample(some, functions[0]), rows.summary
            assert summary is not None
            each, baseline = [held.X], (held.Y - summary.stats.y_mean) / (1 - 1 / len(rows))
        blend_folds = _every_third(np.arange(len(held)))
        return cls(np.array(each), baseline, held.Y, held.all_weights, blend_folds, len(rows))


@dataclass(frozen=True)
class RidgeSettings:
    """Ridge on the features times `scales`. Without an `alpha`, leave-one-out gives it for free.

    `alpha` is for rows whose mean weight is 1. A scale of 0 leaves a feature out, so this also
    repeats a mean or a selection of features.
    """

    alpha: float | None
    scales: NDArray

    def fit(self, task: Task) -> Predictor:
        rows, scales = task.rows, np.broadcast_to(self.scales, task.rows.width)
        used = np.flatnonzero(scales) if scales.any() else np.zeros(1, int)
        mean_weights = np.full(rows.Y.shape[1], rows.total_weight / len(rows))
        search = AlphaSearch(None if self.alpha is None else self.alpha * mean_weights)
        fit = fit_ridge(replace(rows, X=rows.X[:, used] * scales[used]), search)
        coef = np.zeros((rows.width, rows.Y.shape[1]))
        coef[used] = scales[used, None] * fit.coef
        return LinearFunction(coef, fit.intercept)


def constant(task: Task) -> list[FittedLearner]:
    """The mean of the targets, which every other learner has to beat."""
    rows = task.rows
    fit = fit_ridge(replace(rows, X=np.zeros((len(rows), 1))), AlphaSearch(folds=task.folds))
    coef = np.zeros((rows.width, rows.Y.shape[1]))
    mean = LinearFunction(coef, fit.intercept)
    member = FittedLearner("constant", mean, residuals_of(fit), is_probability=task.classes)
    return [replace(member, settings=(RidgeSettings(1.0, np.zeros(1)),))]


def residuals_of(fit: RidgeFit) -> NDArray:
    assert fit.choice.held_out is not None
    return fit.choice.held_out.residuals


def nested_residuals(
    task: Task, residuals: NDArray, of_outer: Callable[[OuterFold], NDArray]
) -> NDArray:
    """The held-out `residuals`, with each outer fold's replaced by ones that were tuned outside it.

    `of_outer` gives those of the folds inside or, under leave-one-out, of all the rows.
    """
    residuals = residuals.copy()
    for outer in task.outer_folds:
        residuals[outer.validation] = outer.select(of_outer(outer))
    return residuals


def is_scarce(count: int, folds: Sequence[Fold] | None, parameters: int) -> bool:
    """Whether the rows or folds are so few that even a linear learner needs outer folds."""
    return count < _ROWS_PER_PARAMETER * parameters or 0 < len(folds or []) < _ROWS_PER_PARAMETER


def thirds(count: int, folds: Sequence[Fold] | None, rng: np.random.Generator) -> list[OuterFold]:
    """Outer folds that between them validate every row, or none if no rows can be spared."""
    numbers = (np.arange(len(folds)) if folds else rng.permutation(count)) % _OUTER_FOLDS
    return _usable([_outer_fold(count, folds, numbers == k) for k in np.unique(numbers)])


def one_quarter(
    count: int, folds: Sequence[Fold] | None, rng: np.random.Generator
) -> list[OuterFold]:
    """A single outer fold, with a quarter of the rows or folds. Of few folds it has half."""
    if folds:
        # Counting from the end includes the last fold, which in time is the most telling.
        chosen = np.arange(len(folds))[::-1] % (2 if len(folds) < _FEW_FOLDS else 4) == 0
    else:
        chosen = rng.permutation(count) < min(count / 4, MOST_VALIDATION_ROWS)
    return _usable([_outer_fold(count, folds, chosen)])


def _outer_fold(count: int, folds: Sequence[Fold] | None, chosen: NDArray) -> OuterFold:
    if not folds:
        return OuterFold(chosen, np.flatnonzero(~chosen))
    inside, outside = (
        [folds[k] for k in np.flatnonzero(side).tolist()] for side in (chosen, ~chosen)
    )
    rows = np.delete(np.arange(count), held_out_positions(inside))
    return OuterFold(np.repeat(chosen, [len(fold.test) for fold in folds]), rows, inside, outside)


def _usable(folds: list[OuterFold]) -> list[OuterFold]:
    enough = all(len(outer.rows) >= _FEWEST_TO_TUNE and outer.outside != [] for outer in folds)
    return folds if enough else []


def _blend_folds(folds: Sequence[OuterFold]) -> list[NDArray]:
    """The outer folds themselves or, of a single one, its rows or inner folds in three sets."""
    if len(folds) != 1:
        return [outer.validation for outer in folds]
    sizes = [len(fold.test) for fold in folds[0].inside or []]
    if len(sizes) > 1:
        return _every_third(np.repeat(np.arange(len(sizes)), sizes))
    return _every_third(np.arange(folds[0].validation.sum()))


def _every_third(units: NDArray) -> list[NDArray]:
    return [units % _OUTER_FOLDS == k for k in np.unique(units % _OUTER_FOLDS)]


def _side_by_side(functions: Sequence[Residuals], partition: Partition) -> NDArray:
    return np.hstack([function(partition) for function in functions])
