"""One named model behind the table models' handling of raw frames: `shrinkage fit --model`."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.calibration import Link, calibrate_any_scale
from shrinkage._core.linear.predictors import LinearMember
from shrinkage._core.table import cross_fit, recipe_linear, recipe_refits
from shrinkage._core.table.cross_fit import Part
from shrinkage._core.table.recipe import Candidate, Task
from shrinkage._core.table.recipe_kernels import SMOOTH, Effort, kernels
from shrinkage._estimators import settings
from shrinkage._estimators.refitted import MACHINES, machine_kind, refitted
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_classifier import TableClassifier
from shrinkage._estimators.table_regressor import TableRegressor
from shrinkage._estimators.training_table import TrainingTable
from shrinkage._networks.strength import USUAL_DECAY

_RECIPES = {
    "ridge": recipe_linear.linear,
    "polynomial": recipe_linear.polynomial,
    "principal-component": recipe_refits.components,
    "low-rank": recipe_refits.low_rank,
    "group-lasso": recipe_refits.group_lasso,
}
# Those that can be fitted on a GPU or a cluster, besides the blend.
PORTABLE = ("ridge", "low-rank", "group-lasso", "kernel-ridge")
MODELS = (*_RECIPES, "kernel-ridge", *MACHINES)


class SingleModel(TableModel):
    """`options` are parameters of one of the `MACHINES`, which is kept as `_machine`."""

    _machine: Any = None

    def __init__(
        self,
        model: str = "ridge",
        effort: str = "normal",
        *,
        options: dict[str, Any] | None = None,
        cv: Any = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        super().__init__(effort, cv=cv, device=device, random_state=random_state)
        self.model = model
        self.options = options

    def _candidates(self, task: Task) -> list[Candidate]:
        if settings.one_of("model", self.model, MODELS) == "kernel-ridge":
            return kernels(task, replace(self._effort, machines=(SMOOTH,)))
        if self.model in MACHINES:
            template = machine_kind(self.model, task.classes)(**self.options or {})
            if self.model == "network" and self.effort == "quick":
                template.alphas = [USUAL_DECAY]
            candidate, self._machine = refitted(task, template)
            return [candidate]
        return [_RECIPES[self.model](task)]

    def _members(self) -> tuple[str | None, Effort | None]:
        if settings.one_of("model", self.model, PORTABLE) == "kernel-ridge":
            return None, replace(self._effort, machines=(SMOOTH,))
        return self.model, None

    def _derives_features(self) -> bool:
        """Coefficients should be those of the columns as given."""
        return self.model == "kernel-ridge"

    def _folds(self, table: TrainingTable) -> tuple[list[Fold] | None, str]:
        folds, method = super()._folds(table)
        return folds, "folds" if folds is None and self.model in MACHINES else method

    def _parts(self, rows: Rows, folds: list[Fold] | None, rng: np.random.Generator) -> list[Part]:
        count = len(rows)
        if self.model == "kernel-ridge":
            return super()._parts(rows, folds, rng)
        if self.model in MACHINES:
            every = count <= self._effort.averaged_rows or self._has_rare_class(rows)
            return [] if every else cross_fit.one_part(count, folds, rng)
        scarce = cross_fit.is_scarce(count, folds, self._encoder.ties().max() + 1)
        return cross_fit.thirds(count, folds, rng) if scarce else []

    def _coefficients(self) -> tuple[Host, Host] | None:
        """A linear model's coefficient for each feature, and its intercept, in the data's units."""
        encoder = self._encoder
        member = self._machine._model if self._machine else self._blend.members[0]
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
    @property
    def _decides(self) -> bool:
        """Whether the scores are decisions on a scale of their own, and not class indicators."""
        return self._machine is not None and is_classifier(self._machine)

    def _fit_link(self, scores: Host, labels: Host, weights: Host) -> Link:
        if not self._decides:
            return super()._fit_link(scores, labels, weights)
        own = self.model != "network"  # A network's own link has seen only a few rows.
        return (own and getattr(self._machine, "_link", None)) or calibrate_any_scale(
            scores, labels, weights
        )

    def _loss(self, residuals: Host, weights: Host) -> float:
        record = self._record.held_out
        assert record is not None
        return super()._loss(
            record.truth - record.predicted if self._decides else residuals, weights
        )
