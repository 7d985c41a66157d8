"""What the margin classifier and the learning rules share, whether linear or with a kernel."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from shrinkage._core.base.arrays import Host
from shrinkage._core.kernel.kernels import Kernel
from shrinkage._core.linear import ridge
from shrinkage._core.linear.predictors import LinearMember, Mapped, Predictor, Selection
from shrinkage._core.margin.embeddings import Machine
from shrinkage._core.margin.rules import LearningCurve, Run
from shrinkage._estimators import settings
from shrinkage._estimators.kernel_settings import KernelSettings, dense
from shrinkage._estimators.supervised import Supervised
from shrinkage._estimators.weighted import every_row

SLOW_RULE = (
    "Plain rules are slow on related or unscaled columns: try scale=True, or raise max_iter."
)


def warn_if_unseparated(runs: Sequence[Run]) -> None:
    if failed := [run for run in runs if run.curve.loss.min() > 0]:
        run = max(failed, key=lambda run: run.curve.loss.min())
        warnings.warn(
            f"The rule did not separate the classes: after {run.curve.updates[-1]:,} updates, its "
            f"best model misclassifies {100 * run.curve.loss.min():.3g}% of the rows. They are "
            f"not separable by a margin wider than {run.widest:.2g}. If they overlap, use the "
            "hinge or logistic loss; if the columns differ in scale or offset, use scale=True.",
            ConvergenceWarning,
            stacklevel=3,
        )


class MachineModel(KernelSettings, Supervised):
    scale: bool
    max_iter: Any

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def _training_data(self, X: Any, y: Any, reset: bool) -> tuple[Any, Host]:
        X, y = super()._training_data(X, y, reset)
        return X if self._is("linear") else self._for_kernel(X), y

    @property
    def _scales(self) -> bool:
        return settings.flag("scale", self.scale)

    @property
    def _most_steps(self) -> int | None:
        return settings.unless_auto("max_iter", self.max_iter, settings.whole_number)

    def _adopt(
        self, machine: Machine, kernel: Kernel | None, dtype: Any, selected: Host | None = None
    ) -> None:
        """Keep the model, which takes the `selected` columns if there are any."""
        predictor, listed = machine.predictor, np.atleast_2d if is_classifier(self) else np.asarray
        self._model: Predictor = predictor
        if isinstance(predictor, LinearMember):
            coef = np.zeros((self.n_features_in_, len(machine.intercept)))
            coef[slice(None) if selected is None else selected] = predictor.coef
            self._model = LinearMember(coef, machine.intercept)
            self.coef_ = listed(self._shaped(coef, dtype).T)
        elif selected is not None:
            self._model = Mapped(Selection(selected), predictor)
        scaled = kernel and (kernel.radial or np.ndim(kernel.bandwidth))
        self.bandwidth_ = kernel.bandwidth if kernel and scaled else None
        intercept = machine.intercept
        self.intercept_ = (
            intercept.astype(dtype) if is_classifier(self) else self._shaped(intercept, dtype)
        )

    def _keep_dual(self, dual: Host | None, kept: Host, count: int, dtype: Any) -> None:
        """With zeros for the rows of weight 0."""
        if dual is not None:
            self.dual_coef_ = self._shaped(every_row(dual.copy(), kept, count, dtype), dtype)

    def _keep_history(self, runs: Sequence[Run]) -> None:
        self.history_ = LearningCurve.merged([run.curve for run in runs])
        self.n_iter_, self.max_iter_ = len(self.history_), max(run.most_steps for run in runs)

    def _scores(self, X: Any) -> Host:
        if isinstance(self._model, LinearMember):
            return ridge.predict(X, self._model.coef, self._model.intercept)
        return self._model.predict(dense(X))
