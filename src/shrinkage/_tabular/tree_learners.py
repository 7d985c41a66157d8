"""The boosted-tree base learners, for thresholds, many categories and ratios between columns."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.predictors import Predictor
from shrinkage._data.folds import Fold
from shrinkage._tabular.glm_learners import on_target_scale
from shrinkage._tabular.task import BaseLearner, FittedLearner, Task
from shrinkage._tabular.tree_inputs import TreeInputs
from shrinkage._trees.boosting import Boosting
from shrinkage._trees.forest import Forest
from shrinkage._utils.arrays import TINY
from shrinkage._utils.resources import parallel_map

# Rules of thumb: fewer rows are too few to stop on, and each target or class needs its own trees.
FEWEST_ROWS, MOST_OUTPUTS = 100, 20
# Rules of thumb that bound the time: the rounds, and the rows beyond which there are fewer of them
# at a higher learning rate, by up to this factor.
_MOST_ROUNDS, _BASE_ROWS, _MOST_HASTE = 1500, 30_000, 4.0
# Rule of thumb: trees that would get less weight beside the best earlier member are not kept.
_LEAST_WEIGHT = 0.03
# Rules of thumb: trees seldom help a member that leaves under this share of the variance, and a
# trial at this many times the learning rate shows whether they do.
_PRECISE, _TRIAL_HASTE = 0.1, 5.0
# Rule of thumb: a fit to all the rows can take this many times the rounds of one to three quarters.
_MORE_ROUNDS = 1.15
# Rule of thumb: the weight, beside that fit, of the one to three quarters.
_FOLD_SHARE = 0.3


@dataclass(frozen=True)
class TreeChoice:
    """A member's name, and its LightGBM parameters."""

    name: str
    learning_rate: float
    num_leaves: int
    min_data_in_leaf: int
    lambda_l2: float
    feature_fraction: float
    bagging_fraction: float
    extra_trees: bool = False

    def parameters(self, haste: float = 1.0) -> dict[str, Any]:
        chosen = {name: value for name, value in vars(self).items() if name != "name"}
        return chosen | {"learning_rate": haste * self.learning_rate}


# Of ten settings that were tried on the arena's tables, these three blended best for their time.
BOOSTED = TreeChoice("boosted trees", 0.06, 24, 4, 10.0, 0.5, 0.8)
SHALLOW = TreeChoice("shallow boosted trees", 0.1, 6, 3, 5.0, 0.5, 1.0)
# Thresholds that are drawn at random give a smoother function.
RANDOMISED = TreeChoice("randomised boosted trees", 0.1, 16, 5, 3.0, 0.7, 0.8, extra_trees=True)
# For each effort, its choices and a factor on their learning rates.
_BY_EFFORT = {
    "quick": ((BOOSTED,), 2.2),
    "normal": ((BOOSTED, SHALLOW, RANDOMISED), 1.0),
    "thorough": ((BOOSTED, SHALLOW, RANDOMISED), 0.4),
}


def validation_folds(task: Task) -> list[tuple[Fold, NDArray]]:
    """Folds that between them hold out the validation rows, each with its places in `positions`."""
    found: list[tuple[Fold, NDArray]] = []
    for outer in task.outer_folds:
        places = np.flatnonzero(outer.validation)
        if outer.inside and any(fold.train is not None for fold in outer.inside):
            ends = np.cumsum([len(fold.test) for fold in outer.inside])
            found += zip(outer.inside, np.split(places, ends[:-1]), strict=True)
        else:
            found.append((Fold(task.positions[places]), places))
    return found


@dataclass(frozen=True)
class TreeSettings:
    """LightGBM's `parameters`, and each target's `rounds` for a fit to all the rows."""

    parameters: dict[str, Any]
    rounds: tuple[int, ...] = ()

    def boosting(self, task: Task) -> Boosting:
        Y = task.response.natural(task.rows.Y) if task.response else task.rows.Y
        return Boosting(replace(task.rows, Y=Y), self.parameters, task.classes)

    def fit(self, task: Task) -> Forest:
        return _before_link(self.boosting(task).fitted(self.rounds))


def _before_link(forest: Forest) -> Forest:
    """Under a log link a member gives η, which `on_target_scale` takes from there."""
    return replace(forest, link="identity") if forest.link == "log" else forest


def _fit_trees(task: Task) -> list[FittedLearner]:
    rows, (choices, haste) = task.rows, _BY_EFFORT[task.effort]
    suits = len(rows) >= FEWEST_ROWS and rows.Y.shape[1] <= MOST_OUTPUTS
    if not (task.outer_folds and (suits or task.monotone)):  # A monotone model has no kernels.
        return []
    free = ~np.isin(np.arange(rows.width), list(task.monotone))
    inputs = TreeInputs.of(rows.X, task.encoder, task.stationary, task.stationary & free)
    if not len(inputs.columns):
        return []
    task.announce("Fitting boosted trees")
    haste *= float(np.clip((len(rows) / _BASE_ROWS) ** 0.5, 1, _MOST_HASTE))
    mapped, shared = task.mapped(inputs), _shared_parameters(task, inputs)

    def fit(choice: TreeChoice) -> FittedLearner | None:
        settings = TreeSettings(choice.parameters(haste) | shared)
        return _fit_choice(mapped, choice.name, settings, haste)

    if not _may_help(mapped, TreeSettings(BOOSTED.parameters(_TRIAL_HASTE) | shared)):
        return []
    return [own.after(inputs) for own in parallel_map(fit, choices) if own]


def _shared_parameters(task: Task, inputs: TreeInputs) -> dict[str, Any]:
    """The seed, the loss and any constraints, in LightGBM's words."""
    parameters: dict[str, Any] = {"seed": task.seed % 2**31}
    if task.monotone:
        signs = [task.monotone.get(j, 0) for j in inputs.columns.tolist()]
        parameters["monotone_constraints"] = signs + [0] * len(inputs.pairs)
    if task.response:
        loss = task.current_response().loss
        parameters["objective"] = loss.name
        if loss.parameter_name:
            parameters["tweedie_variance_power" if loss.log_link else "alpha"] = loss.parameter
    return parameters


def _may_help(task: Task, trial: TreeSettings) -> bool:
    """Where an earlier member is precise, a short `trial` decides."""
    if task.classes or task.response or not task.earlier:
        return True
    if np.sum(_best_residuals(task) ** 2) > _PRECISE * task.rows.Y.var(axis=0).sum():
        return True
    return _weight_beside_best(task, _validated(task, trial, _TRIAL_HASTE)[0]) >= _LEAST_WEIGHT


def _member(task: Task, forest: Forest) -> Predictor:
    forest = _before_link(forest)
    return on_target_scale(task.response, task.rows.Y, forest) if task.response else forest


def _validated(
    task: Task, settings: TreeSettings, haste: float
) -> tuple[NDArray, list[Forest], list[int]]:
    """The held-out residuals, each fold's forest, and each target's rounds."""
    rows, (folds, places) = task.rows, zip(*validation_folds(task), strict=True)
    forests, rounds = settings.boosting(task).validated(folds, int(_MOST_ROUNDS / haste))
    residuals = np.full((len(task.positions), rows.Y.shape[1]), np.nan)
    for forest, fold, own in zip(forests, folds, places, strict=True):
        residuals[own] = rows.Y[fold.test] - _member(task, forest).predict(rows.X[fold.test])
    return residuals, forests, rounds


def _fit_choice(
    task: Task, name: str, settings: TreeSettings, haste: float
) -> FittedLearner | None:
    """The mean of the folds' forests if they have seen every row between them, or else a refit."""
    residuals, forests, rounds = _validated(task, settings, haste)
    if _weight_beside_best(task, residuals) < _LEAST_WEIGHT:
        return None
    settings = replace(settings, rounds=tuple(math.ceil(_MORE_ROUNDS * n) for n in rounds))
    if len(forests) > 1 and all(fold.train is None for fold in task.folds or ()):
        forest = Forest.joined(forests).scaled(1 / len(forests))
    else:
        forest = settings.fit(task)
        if len(forests) == 1 and not task.folds:  # The fold's trees are there, and add variety.
            forest = Forest.joined(
                [forest.scaled(1 - _FOLD_SHARE), _before_link(forests[0]).scaled(_FOLD_SHARE)]
            )
    return FittedLearner(
        name,
        _member(task, forest),
        residuals,
        surrogate=_member(task, forests[0]),
        is_probability=task.classes,
        settings=(settings,),
    )


def _weight_beside_best(task: Task, residuals: NDArray) -> float:
    """The weight of least squared error in a blend with the best of the earlier members.

    It is 1 where squared error is no guide: under another loss, or before scores are calibrated.
    """
    if task.classes or task.response or not task.earlier:
        return 1.0
    best = _best_residuals(task)
    step = best - _weighted(task, residuals)
    return float(np.sum(best * step) / (np.sum(step**2) + TINY))


def _best_residuals(task: Task) -> NDArray:
    return min((_weighted(task, own.residuals) for own in task.earlier), key=np.linalg.norm)


def _weighted(task: Task, residuals: NDArray) -> NDArray:
    roots = np.sqrt(task.rows.all_weights[task.validation_positions, None])
    return roots / np.linalg.norm(roots) * residuals[task.validation]


TREES = BaseLearner(_fit_trees, tuning="metric")
