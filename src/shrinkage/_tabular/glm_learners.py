"""Ridge and kernel ridge as base learners under a Poisson, gamma, Tweedie or Huber loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import worst
from shrinkage._base.predictors import Blend, FeaturePipeline, LinearFunction, Predictor
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold, merge_folds
from shrinkage._kernel.exact import KernelProblem
from shrinkage._kernel.glm import KernelGlmFit, fit_kernel_glm
from shrinkage._linear.glm import fit_glm
from shrinkage._linear.selection import AlphaSearch
from shrinkage._tabular.kernel_learners import (
    EFFORTS,
    LogScale,
    OnLogScale,
    distinct_kernels,
    kernel_for,
    learn_metrics,
    suited_effort,
)
from shrinkage._tabular.response import TableResponse
from shrinkage._tabular.task import BaseLearner, FittedLearner, Task
from shrinkage._utils.resources import parallel_map

# Rule of thumb: Newton's method factorises several times, so it is exact on this share of the rows.
_EXACT_SHARE = 0.35
# Rule of thumb: a metric is learned with errors clipped at this many times Huber's threshold.
_CLIPPED_ERRORS = 3.0
# Rule of thumb: a smaller alpha, for a kernel whose diagonal is 1, can stall Newton's method.
_LEAST_ALPHA = 1e-4


def on_target_scale(response: TableResponse, Y: NDArray, inner: Predictor) -> Predictor:
    """From a predictor of η, one of the standardised target Y."""
    if not response.loss.log_link:
        return inner
    highest = _highest(response, Y)
    return OnLogScale(LogScale(1.0, -response.ratio, highest, response.ratio), inner)


def _highest(response: TableResponse, Y: NDArray) -> float:
    """The cap on η: under a log link, no prediction exceeds twice the greatest target."""
    return float(np.log(2 * response.natural(Y).max())) if response.loss.log_link else np.inf


def _natural(rows: Dataset, response: TableResponse) -> Dataset:
    weights = None if rows.weights is None else rows.weights / rows.weights.mean()
    return Dataset(rows.X, response.natural(rows.Y), weights)


def _residuals(response: TableResponse, Y: NDArray, eta: NDArray, positions: NDArray) -> NDArray:
    return Y[positions] - response.standardised(np.minimum(eta, _highest(response, Y)))[:, None]


@dataclass(frozen=True)
class LinearGlmSettings:
    alpha: float

    def fit(self, task: Task) -> Predictor:
        assert task.response is not None
        rows, search = _natural(task.rows, task.response), AlphaSearch(np.array([self.alpha]))
        fit = fit_glm(rows, task.response.loss, None, search)
        return LinearFunction(fit.coef, fit.intercept)


def _fit_linear(task: Task) -> list[FittedLearner]:
    assert task.response is not None
    task.announce(f"Fitting ridge with the {task.response.loss.name} loss")
    search = AlphaSearch(folds=task.folds and merge_folds(task.folds))
    fit = fit_glm(_natural(task.rows, task.response), task.response.loss, None, search)
    linear = on_target_scale(task.response, task.rows.Y, LinearFunction(fit.coef, fit.intercept))
    residuals = _residuals(task.response, task.rows.Y, fit.held_out, fit.positions)
    name, settings = f"ridge with the {fit.loss.name} loss", (LinearGlmSettings(fit.alpha),)
    return [
        FittedLearner(
            name, linear, residuals, fit.certificate, fit.path, fit.alpha, settings=settings
        )
    ]


@dataclass(frozen=True)
class KernelGlmSettings:
    """The fit is exact up to `exact_rows`, and beyond that on `landmarks`."""

    kernel: str
    alpha: float
    exact_rows: int
    landmarks: int

    def solve(self, task: Task, folds: Sequence[Fold] | None) -> KernelGlmFit:
        assert task.response is not None
        rows = _natural(task.rows, task.response)
        problem = KernelProblem.of(rows, kernel_for(self.kernel, rows.X))
        search = AlphaSearch(np.array([self.alpha]), folds=folds)
        landmarks = None if len(rows) <= self.exact_rows else self.landmarks
        return fit_kernel_glm(problem, task.response.loss, None, search, landmarks, task.seed)

    def fit(self, task: Task) -> Predictor:
        return self.solve(task, None).expansion


def _fit_kernels(task: Task) -> list[FittedLearner]:
    """Metrics and alphas are learned by squared error, which near the mean is the same loss."""
    response, Y = task.current_response(), task.rows.Y
    proxy = _without_outliers(replace(task, response=response))
    # Huber's threshold from a linear fit would be too wide, so each kernel fit finds its own.
    task = replace(task, response=response) if response.loss.log_link else task
    effort = suited_effort(proxy, EFFORTS[task.effort], None)
    kernels, outers = distinct_kernels(effort.kernels, logs=False), task.rounds
    learned, members = iter(learn_metrics(proxy, effort, kernels)), []
    sizes = int(_EXACT_SHARE * effort.exact_rows), effort.plan.for_rows(len(Y)).landmarks
    for choice in kernels:
        task.announce(f"Fitting the {choice.kernel} kernel")
        metrics, alphas = zip(*(next(learned) for _ in outers), strict=True)
        settings = [KernelGlmSettings(choice.kernel, max(a, _LEAST_ALPHA), *sizes) for a in alphas]
        jobs = [
            (own, task.mapped(metric), outer.inside and merge_folds(outer.inside))
            for own, metric, outer in zip(settings, metrics, outers, strict=True)
        ]
        fits = parallel_map(lambda job: job[0].solve(*job[1:]), jobs)
        residuals = np.full((len(task.positions), 1), np.nan)
        for outer, own in zip(outers, (own.fit for own in fits), strict=True):
            found = _residuals(response, Y, own.held_out, own.positions)
            residuals[outer.validation] = outer.select(found)
        each = zip(metrics, fits, strict=True)
        models = [on_target_scale(response, Y, FeaturePipeline(m, f.expansion)) for m, f in each]
        certificate = worst(own.fit.certificate for own in fits)
        member = FittedLearner(choice.name, Blend.mean(models), residuals, certificate)
        members.append(replace(member, surrogate=models[0], settings=tuple(settings)))
    return members


def _without_outliers(task: Task) -> Task:
    """Under Huber's loss, with the targets pulled in towards the linear member's predictions."""
    assert task.response is not None
    loss, rows = task.response.loss, task.rows
    if loss.log_link or loss.parameter is None:
        return task
    centre, reach = task.earlier[0].predictor.predict(rows.X), _CLIPPED_ERRORS * loss.parameter
    return replace(task, rows=replace(rows, Y=rows.Y.clip(centre - reach, centre + reach)))


GLM_RIDGE = BaseLearner(_fit_linear, tuning="leave-one-out")
GLM_KERNELS = BaseLearner(_fit_kernels, tuning="metric")
