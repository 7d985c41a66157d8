"""Regression with a penalty that removes whole directions or whole groups of inputs."""

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from shrinkage._core.base.arrays import Host, cast, to_host
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows
from shrinkage._core.penalised.fit import PenalisedFit, Penalty, fit_penalised
from shrinkage._core.penalised.group_lasso import GroupProblem
from shrinkage._core.penalised.nuclear import NuclearProblem, layers
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import warn_if_short
from shrinkage._estimators.searching import SearchingRegressor
from shrinkage._estimators.strengths import iterative_strength, rank_cap
from shrinkage._estimators.validation_folds import search_folds
from shrinkage._estimators.weighted import every_row


class PenalisedRegressor(SearchingRegressor):
    alpha: Any
    alphas: Any
    tol: float
    max_iter: int
    _portable = True

    def _searches(self) -> bool:
        return settings.is_auto(self.alpha)

    def _fit(self, rows: Rows, folds: list[Fold], kept: Host, count: int) -> tuple[Host, Host]:
        fit, dtype = self._solved(rows, folds, rows.X.dtype), rows.X.dtype
        self.dual_ = self._shaped(every_row(fit.dual, kept, count, dtype), dtype)
        return fit.coef, fit.intercept

    def _fit_on_cluster(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Self:
        data, y = self._cluster_rows(X, y, sample_weight)
        rows, seed = data.rows, self.random_state
        if self._searches() and self.cv is None and groups is None:
            rows = rows.dealt(settings.seed(seed))
        elif self._searches():
            rows = rows.holding_out(
                search_folds(None, self.cv, groups, data.kept(), to_host(y), seed)
            )
        fit = self._solved(rows, [], data.dtype)
        self.dual_ = self._shaped(data.each_row(fit.dual), data.dtype)
        return self._adopt(fit.coef, fit.intercept, data.dtype)

    def _solved(self, rows: AnyRows, folds: list[Fold], dtype: Any) -> PenalisedFit:
        request = iterative_strength(self.alpha, self.alphas, self.tol, self.max_iter)
        scale = settings.flag("scale", self.scale)
        fit = fit_penalised(rows, self._penalty(), request, folds, scale)
        self.alpha_, self.n_iter_ = fit.alpha, max(fit.certificate.iterations, 1)
        if fit.path is not None:
            self.path_ = fit.path
        self._describe(fit, dtype)
        self.certificate_ = fit.certificate
        # A cap leaves a gap that no solver could close, so there only an unfinished descent warns.
        if not (fit.solution.capped and fit.solution.settled):
            warn_if_short(fit.certificate, "Raise max_iter, tol or alpha, or use scale=True.", 6)
        return fit

    def _penalty(self) -> Penalty:
        raise NotImplementedError

    def _describe(self, fit: PenalisedFit, dtype: Any) -> None:
        raise NotImplementedError


class LowRankRegression(PenalisedRegressor):
    """Many targets through a few shared factors: minimises ½‖XW − Y‖² + α‖W‖_*.

    This is the convex form of a two-layer linear network with weight decay α.

    Parameters
    ----------
    alpha : "auto" or a number
        The strength. 0 gives least squares or, with `rank`, reduced-rank regression.
    alphas : sequence of numbers, optional
        The strengths to search, instead of a range taken from the data.
    rank : int, optional
        A cap. If it binds, the problem is not convex, and `certificate_` says so.
    cv : number of folds, splitter or list of splits, optional
        Instead of five random folds.
    fit_intercept : bool
        The intercept is never penalised.
    scale : bool
        Standardise the columns inside. `coef_` and `encoder_` stay in the original units.
    tol : number
        The relative duality gap at which to stop.
    max_iter : int
        The most iterations of one solve.
    random_state
        Draws the folds.

    Attributes
    ----------
    coef_, intercept_ : array
        In the units of X. With several targets, `coef_` is targets × inputs.
    rank_ : int
        The rank of `coef_`.
    encoder_, decoder_ : array
        The optimal network's layers: inputs × rank, and rank × targets.
    dual_ : array, shaped like y
        The feasible dual point behind the certificate's bound.
    alpha_ : number
        The strength that was used.
    n_iter_ : int
        The iterations of the final fit.
    path_
        After a search: the `alphas` tried, and the held-out `loss` of each.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        rank: int | None = None,
        cv: Any = None,
        fit_intercept: bool = True,
        scale: bool = False,
        tol: float = 1e-6,
        max_iter: int = 500,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.rank = rank
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def _penalty(self) -> Penalty:
        return partial(NuclearProblem, cap=rank_cap(self.rank))

    def _describe(self, fit: PenalisedFit, dtype: Any) -> None:
        encoder, decoder = layers(fit.solution.weights, fit.solution.size)
        self.encoder_ = cast(fit.multipliers[:, None] * encoder, dtype)
        self.decoder_, self.rank_ = cast(decoder, dtype), fit.solution.size


class GroupLasso(PenalisedRegressor):
    """Keeps or drops whole groups of inputs, for all targets at once: ½‖XW − Y‖² + α Σ‖W_g‖.

    `alpha`, `alphas`, `cv`, `fit_intercept`, `scale`, `tol`, `max_iter` and `random_state` are as
    in `LowRankRegression`.

    Parameters
    ----------
    feature_groups : one label for each column, optional
        Columns with the same label form a group. By default each column is its own.

    Attributes
    ----------
    selected_ : array of bool
        For each column, whether its group is kept.
    coef_, intercept_, dual_, alpha_, n_iter_, path_, certificate_
        As in `LowRankRegression`.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        feature_groups: Any = None,
        cv: Any = None,
        fit_intercept: bool = True,
        scale: bool = False,
        tol: float = 1e-6,
        max_iter: int = 500,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.feature_groups = feature_groups
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def _groups(self) -> Host:
        width = self.n_features_in_
        if self.feature_groups is None:
            return np.arange(width)
        labels = np.asarray(self.feature_groups, dtype=object)
        if labels.shape != (width,) or any(np.ndim(label) for label in labels):
            raise InputError(
                f"feature_groups needs one label for each of the {width} columns, such as "
                f"[0, 0, 1] to join the first two of three. It has shape {labels.shape}."
            )
        groups = pd.factorize(labels)[0]
        if groups.min() < 0:
            raise InputError(f"feature_groups has no label for column {int(groups.argmin())}.")
        return groups

    def _penalty(self) -> Penalty:
        return partial(GroupProblem, groups=self._groups())

    def _describe(self, fit: PenalisedFit, dtype: Any) -> None:
        groups = self._groups()
        self.selected_ = np.isin(groups, groups[to_host(fit.coef).any(axis=1)])
