"""The linear base learners: ridge, polynomials, principal components, low rank and group lasso."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.path import PathOptions
from shrinkage._base.predictors import ClippingRange, LinearFunction
from shrinkage._data.folds import Fold, HeldOut, merge_folds, random_folds
from shrinkage._data.partitions import DistributedDataset
from shrinkage._decomposition import spectral_filters
from shrinkage._decomposition.nuclear import NuclearProblem
from shrinkage._linear import distributed, penalised
from shrinkage._linear.group_penalty import GroupProblem
from shrinkage._linear.penalised import Penalty
from shrinkage._linear.polynomial import PolynomialFunction, fit_polynomial
from shrinkage._linear.ridge_solver import RidgeFit, fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._tabular.task import (
    BaseLearner,
    FittedLearner,
    OuterFold,
    RidgeSettings,
    Task,
    nested_residuals,
    residuals_of,
)
from shrinkage._utils.arrays import run_on

# With fewer columns, ridge does about as well as picking some. A rule of thumb.
_FEWEST_TO_SELECT = 20
# A rule of thumb that bounds the ensemble's time on selection, in cells of the factorised problem.
_MOST_SELECTION_WORK = 2e6
# The mean leverage is then under 0.1%, and GCV, which needs no pass, stands in for leave-one-out.
_ROWS_PER_FEATURE = 1000


def _ridge(task: Task) -> list[FittedLearner]:
    task.announce("Fitting ridge regression")
    fitted = partial(run_on, task.device, fit_ridge, task.rows)
    fit = fitted(AlphaSearch(folds=task.folds))

    def of_outer(outer: OuterFold) -> NDArray:
        if not outer.outside:  # One alpha cannot overfit the leave-one-out error of many rows.
            return residuals_of(fit)
        alpha = fitted(AlphaSearch(folds=outer.outside)).choice.alpha
        return residuals_of(fitted(AlphaSearch(alpha, folds=outer.inside)))

    member = _of_ridge(fit, nested_residuals(task, residuals_of(fit), of_outer))
    alpha = float(fit.choice.alpha[0]) * len(task.rows) / task.rows.total_weight
    return [replace(member, settings=(RidgeSettings(alpha, np.ones(1)),))]


def _ridge_distributed(task: Task, rows: DistributedDataset) -> list[FittedLearner]:
    task.announce("Fitting ridge regression")
    is_tall = rows.sample is not None and len(rows) > _ROWS_PER_FEATURE * rows.width
    search = AlphaSearch(criterion="gcv" if is_tall else "loo")
    # The sample gave only rough standard deviations, so the features are scaled again.
    fit, result = distributed.fit_distributed(rows, search, ~task.encoder.indicators())
    return [replace(_of_ridge(fit, result.held_out), sample=result.sample)]


def _of_ridge(fit: RidgeFit, residuals: Any) -> FittedLearner:
    function, alpha = LinearFunction(fit.coef, fit.intercept), float(fit.choice.alpha[0])
    return FittedLearner("ridge", function, residuals, fit.certificate, fit.choice.path, alpha)


def _polynomial(task: Task) -> list[FittedLearner]:
    task.announce("Fitting polynomials")
    basis, fit = fit_polynomial(task.rows, AlphaSearch(folds=task.folds), None)

    def of_outer(outer: OuterFold) -> NDArray:
        if not outer.outside:
            return residuals_of(fit)
        terms, tuned = fit_polynomial(task.rows, AlphaSearch(folds=outer.outside), None)
        search = AlphaSearch(tuned.choice.alpha, folds=outer.inside)
        return residuals_of(fit_polynomial(task.rows, search, int(terms.powers.max()))[1])

    fitted = _of_ridge(fit, nested_residuals(task, residuals_of(fit), of_outer))
    function = PolynomialFunction(basis, LinearFunction(fit.coef, fit.intercept))
    return [replace(fitted, name=f"polynomial of degree {basis.powers.max()}", predictor=function)]


def _components(task: Task) -> list[FittedLearner]:
    tune = partial(spectral_filters.fit_components, task.rows, None)
    held_out = partial(spectral_filters.held_out, task.rows)
    return _refitted_on_folds(task, "principal component regression", tune, held_out)


def _penalised(name: str, title: str, penalty_for: Callable[[Task], Penalty]) -> BaseLearner:
    """The learner of this `name`, whose member has this `title`."""

    def fit(task: Task) -> list[FittedLearner]:
        on_device, penalty = partial(run_on, task.device), penalty_for(task)
        tune = partial(on_device, penalised.fit_penalised, task.rows, penalty, PathOptions())
        held_out = partial(on_device, penalised.held_out, task.rows, penalty)
        return _refitted_on_folds(task, title, tune, held_out)

    def fit_distributed(task: Task, rows: DistributedDataset) -> list[FittedLearner]:
        task.announce(f"Fitting {title}")
        penalty, scale = penalty_for(task), ~task.encoder.indicators()
        fit = penalised.fit_penalised(rows, penalty, PathOptions(), scale=scale)
        return [_of_path(title, fit, penalised.fold_fits(rows, penalty, fit))]

    return BaseLearner(fit, fit_distributed, name=name)


def _refitted_on_folds(
    task: Task,
    name: str,
    tune: Callable[[Sequence[Fold]], Any],
    held_out: Callable[[Any, Sequence[Fold]], HeldOut],
) -> list[FittedLearner]:
    """For a learner with no leave-one-out formula. `held_out` refits what `tune` chose."""
    task.announce(f"Fitting {name}")
    folds = merge_folds(task.folds or random_folds(len(task.rows), task.seed))
    held = held_out(fit := tune(folds), folds)
    residuals = held.residuals if task.folds else held.residuals[np.argsort(held.positions)]

    def of_outer(outer: OuterFold) -> NDArray:
        if not (outer.inside and outer.outside):
            return residuals
        return held_out(tune(merge_folds(outer.outside)), merge_folds(outer.inside)).residuals

    return [_of_path(name, fit, nested_residuals(task, residuals, of_outer))]


def _of_path(name: str, fit: Any, residuals: Any) -> FittedLearner:
    function = LinearFunction(fit.coef, fit.intercept)
    return FittedLearner(name, function, residuals, fit.certificate, fit.path, fit.alpha)


def _selection(task: Task) -> list[FittedLearner]:
    """The group lasso, where columns are so many that picking a few may win, and is affordable."""
    count, width = task.rows.X.shape
    affordable = count * min(count, width) * task.rows.Y.shape[1] <= _MOST_SELECTION_WORK
    many = task.n_scale_groups > max(count / 4, _FEWEST_TO_SELECT)
    if not (affordable and many):
        return []
    (member,) = GROUP_LASSO.fit(task)
    assert isinstance(member.predictor, LinearFunction)
    # At its optimum, the group lasso is ridge with each group's prior variance set by its norm.
    groups = task.scale_groups
    squares = np.bincount(groups, np.sum(member.predictor.coef**2, axis=1)) / np.bincount(groups)
    return [replace(member, settings=(RidgeSettings(None, squares[groups] ** 0.25),))]


def clipped(learner: BaseLearner) -> BaseLearner:
    """With its inputs clipped near their training range, since a linear function has no limits."""

    def fit(task: Task) -> list[FittedLearner]:
        if not (members := learner.fit(task)):
            return []
        bounds = ClippingRange.around(task.rows.X)
        return [own.after(bounds) for own in members]

    return replace(learner, fit=fit)


RIDGE = BaseLearner(_ridge, _ridge_distributed, "leave-one-out", name="ridge")
POLYNOMIAL = BaseLearner(_polynomial, tuning="leave-one-out", name="polynomial")
PRINCIPAL_COMPONENTS = BaseLearner(_components, name="principal-component")
LOW_RANK = _penalised("low-rank", "low-rank regression", lambda task: NuclearProblem)
# The categories of one column are kept or dropped together.
GROUP_LASSO = _penalised(
    "group-lasso", "group lasso", lambda task: partial(GroupProblem, groups=task.scale_groups)
)
SELECTION = BaseLearner(_selection)
