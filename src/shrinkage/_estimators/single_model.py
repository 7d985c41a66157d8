"""One named model behind the table models' handling of raw frames: `shrinkage fit --model`."""

from dataclasses import replace
from typing import Any

import numpy as np

from shrinkage._core import cross_fit, recipe, recipe_refits
from shrinkage._core.arrays import Host
from shrinkage._core.cross_fit import Part
from shrinkage._core.folds import Fold
from shrinkage._core.members import LinearMember
from shrinkage._core.recipe import Candidate, Task
from shrinkage._core.recipe_kernels import SMOOTH, kernels
from shrinkage._estimators import settings
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_classifier import TableClassifier
from shrinkage._estimators.table_regressor import TableRegressor

_RECIPES = {
    "ridge": recipe.linear,
    "polynomial": recipe.polynomial,
    "principal-component": recipe_refits.components,
    "low-rank": recipe_refits.low_rank,
    "group-lasso": recipe_refits.group_lasso,
}
MODELS = (*_RECIPES, "kernel-ridge")


class SingleModel(TableModel):
    def __init__(
        self, model: str = "ridge", effort: str = "normal", *, cv: Any = None, random_state: Any = 0
    ) -> None:
        super().__init__(effort, cv=cv, random_state=random_state)
        self.model = model

    def _candidates(self, task: Task, constant: Candidate) -> list[Candidate]:
        if settings.one_of("model", self.model, MODELS) == "kernel-ridge":
            return kernels(task, replace(self._effort, machines=(SMOOTH,)))
        return [_RECIPES[self.model](task)]

    def _derives_features(self) -> bool:
        """Coefficients should be those of the columns as given."""
        return self.model == "kernel-ridge"

    def _parts(self, count: int, folds: list[Fold] | None, rng: np.random.Generator) -> list[Part]:
        if self.model == "kernel-ridge":
            return super()._parts(count, folds, rng)
        scarce = cross_fit.is_scarce(count, folds, self._encoder.ties().max() + 1)
        return cross_fit.thirds(count, folds, rng) if scarce else []

    def _coefficients(self) -> tuple[Host, Host] | None:
        """A linear model's coefficient for each feature, and its intercept, in the data's units."""
        member, encoder = self._blend.members[0], self._encoder
        if not isinstance(member, LinearMember):
            return None
        coef = member.coef / encoder.scales[:, None]
        intercept = member.intercept - encoder.centres @ coef
        if isinstance(self, TableRegressor):
            return coef * self._target_scales, self._restore(intercept)
        return coef, intercept


class SingleModelRegressor(SingleModel, TableRegressor):
    pass


class SingleModelClassifier(SingleModel, TableClassifier):
    pass
