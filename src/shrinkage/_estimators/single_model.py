"""One named model behind the table models' handling of raw frames: `shrinkage fit --model`."""

from dataclasses import replace
from typing import Any

from shrinkage._core import recipe, recipe_refits
from shrinkage._core.arrays import Host
from shrinkage._core.members import LinearMember
from shrinkage._core.recipe import Candidate, Task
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
            return recipe.kernels(task, replace(recipe.EFFORTS[self.effort], kernels=("gaussian",)))
        return [_RECIPES[self.model](task)]

    def _uses_ranks(self) -> bool:
        """Coefficients should be those of the columns as given."""
        return self.model == "kernel-ridge"

    def _coefficients(self) -> tuple[Host, Host] | None:
        """A linear model's coefficient for each feature, and its intercept, in the data's units."""
        member, encoder = self._blend.members[0], self._encoder
        if not isinstance(member, LinearMember):
            return None
        coef = member.coef / encoder.scales[:, None]
        intercept = member.intercept - encoder.means @ coef
        if isinstance(self, TableRegressor):
            return coef * self._target_scales, self._restore(intercept)
        return coef, intercept

    def _check_size(self, count: int) -> None:
        if self.model == "kernel-ridge":
            super()._check_size(count)


class SingleModelRegressor(SingleModel, TableRegressor):
    pass


class SingleModelClassifier(SingleModel, TableClassifier):
    pass
