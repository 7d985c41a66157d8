"""What the classical learning rules share: their two forms, and learning in batches."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.kernels import Expansion, Kernel
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.predictors import LinearMember
from shrinkage._core.linear.selection import Request
from shrinkage._core.margin import embeddings
from shrinkage._core.margin.embeddings import Embedding, Machine, Standardiser
from shrinkage._core.margin.losses import SQUARE, Loss
from shrinkage._core.margin.online import Stream
from shrinkage._core.margin.rules import LearningCurve, Run
from shrinkage._core.margin.solver import stacked
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.machine import MachineModel
from shrinkage._estimators.weighted import counted


class Rule(MachineModel):
    form: str

    def _features(self, rows: Rows, centre: bool) -> Standardiser | Kernel:
        form = settings.one_of("form", self.form, ("auto", "primal", "dual"))
        if self._is("linear"):
            return Standardiser.of(rows, self._scales, centre)
        if form == "primal":
            raise InputError('form="primal" needs the linear kernel. Use form="dual".')
        return self._make_kernel(rows, Request(), self._scales)

    def _linear_form(self, rows: Rows) -> str:
        """As `embeddings.linear` takes it."""
        return "dual" if self.form == "dual" else "primal"

    def _embed(self, rows: Rows, kept: Host, centre: bool) -> Embedding:
        features = self._features(rows, centre and rows.intercept)
        if isinstance(features, Kernel):
            problem = KernelProblem.of(rows, features, kept)
            # Centring would spread a classifier's few support rows over all of them.
            embedding = embeddings.kernel(
                problem, centre and rows.intercept and not is_classifier(self)
            )
        else:
            embedding = embeddings.linear(rows, features, self._linear_form(rows))
        longest = np.max(rows.all_weights * (embedding.space.diagonal + rows.intercept))
        self._stream = Stream(features, len(rows), float(longest))
        return embedding

    def _keep(self, machine: Machine, kept: Host, count: int, dtype: Any) -> None:
        features = self._stream.features
        self.form_ = "primal" if machine.dual is None else "dual"
        self._keep_dual(machine.dual, kept, count, dtype)
        self._adopt(machine, features if isinstance(features, Kernel) else None, dtype)

    def _keep_runs(
        self, embedding: Embedding, runs: list[Run], kept: Host, everything: Rows
    ) -> None:
        self._keep_history(runs)
        machine = embedding.machine(*stacked([run.point for run in runs]))
        self._keep(machine, kept, len(everything), everything.X.dtype)

    def _carry_on(self, batch: Rows, loss: Loss, rate: float | None, alpha: float = 0.0) -> None:
        """One pass over a batch, in order. A failure leaves the model as it was."""
        self._require_rows("partial_fit")
        fitted = self.__sklearn_is_fitted__()
        if fitted and not batch.all_weights.any():
            return
        batch, earlier, history = counted(batch), None, LearningCurve.of([])
        if fitted:
            if np.size(self.intercept_) != batch.Y.shape[1]:
                raise InputError("The number of targets cannot change in a batch.")
            assert isinstance(self._model, LinearMember | Expansion)
            dual = (
                self.dual_coef_.reshape(len(self.dual_coef_), -1) if self.form_ == "dual" else None
            )
            earlier, history = Machine(self._model, self._model.intercept, dual), self.history_
        stream = self._stream if fitted else Stream(self._features(batch, centre=False))
        self._stream, machine, updates = stream.learn(earlier, batch, loss, rate, alpha)
        for stale in ("dual_coef_", "support_", "margin_", "certificate_"):
            self.__dict__.pop(stale, None)
        count = 0 if machine.dual is None else len(machine.dual)
        self._keep(machine, np.arange(count), count, batch.X.dtype)
        scores = self._scores(batch.X)
        losses = (batch.Y - scores) ** 2 if loss is SQUARE else batch.Y * scores <= 0
        self.history_ = history.then(
            updates, np.average(losses.mean(axis=1), weights=batch.weights)
        )
        self.n_iter_ = len(self.history_)
