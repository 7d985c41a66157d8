"""Candidates for a table model that have no leave-one-out formula, and are refitted on folds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.devices import done_on
from shrinkage._core.data.folds import Fold, HeldOut, few_folds, random_folds
from shrinkage._core.linear.predictors import LinearMember
from shrinkage._core.penalised import component_regression
from shrinkage._core.penalised import fit as penalised
from shrinkage._core.penalised.group_lasso import GroupProblem
from shrinkage._core.penalised.nuclear import NuclearProblem
from shrinkage._core.penalised.search import Settings
from shrinkage._core.table.cross_fit import Part
from shrinkage._core.table.recipe import Candidate, Task, judged

Fit = TypeVar("Fit", component_regression.ComponentFit, penalised.PenalisedFit)

_FEWEST_TO_SELECT = 20
_MOST_SELECTION_WORK = 2e6


def components(task: Task) -> Candidate:
    return _candidate(
        task,
        "principal component regression",
        partial(component_regression.fit_components, task.rows, None),
        partial(component_regression.held_out, task.rows),
    )


def low_rank(task: Task) -> Candidate:
    return _penalised(task, *penalty_named(task, "low-rank"))


def suits_selection(task: Task) -> bool:
    """Whether columns are so many for the rows that picking a few may win, and is affordable."""
    count, width = task.rows.X.shape
    affordable = count * min(count, width) * task.rows.Y.shape[1] <= _MOST_SELECTION_WORK
    return affordable and task.ties.max() + 1 > max(count / 4, _FEWEST_TO_SELECT)


def group_lasso(task: Task) -> Candidate:
    return _penalised(task, *penalty_named(task, "group-lasso"))


def penalty_named(task: Task, name: str) -> tuple[str, penalised.Penalty]:
    """In the group lasso, the categories of one column are kept or dropped together."""
    if name == "low-rank":
        return "low-rank regression", NuclearProblem
    return "group lasso", partial(GroupProblem, groups=task.ties)


def _penalised(task: Task, name: str, penalty: penalised.Penalty) -> Candidate:
    there = partial(done_on, task.place)
    tune = partial(there, penalised.fit_penalised, task.rows, penalty, Settings())
    return _candidate(task, name, tune, partial(there, penalised.held_out, task.rows, penalty))


def _candidate(
    task: Task,
    name: str,
    tune: Callable[[Sequence[Fold]], Fit],
    held_out: Callable[[Fit, Sequence[Fold]], HeldOut],
) -> Candidate:
    task.announce(f"Fitting {name}")
    folds = few_folds(task.folds or random_folds(len(task.rows), task.seed))
    fit = tune(folds)
    held = held_out(fit, folds)
    residuals = held.residuals if task.folds else held.residuals[np.argsort(held.positions)]

    def of_part(part: Part) -> Host:
        if not (part.inside and part.outside):
            return residuals
        return held_out(tune(few_folds(part.outside)), few_folds(part.inside)).residuals

    member, honest = LinearMember(fit.coef, fit.intercept), judged(task, residuals, of_part)
    return Candidate(name, member, honest, fit.certificate, fit.path, alpha=fit.alpha)
