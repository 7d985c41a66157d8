"""What the linear models that refit on folds have in common."""

from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from shrinkage._core import ridge
from shrinkage._core.arrays import Array, Host, cast, like, to_host
from shrinkage._core.folds import Fold
from shrinkage._core.rows import Rows
from shrinkage._core.search import Settings, few_folds, random_folds
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import forget
from shrinkage._estimators.least_squares import LeastSquares
from shrinkage._estimators.placement import placed_fit, rowwise
from shrinkage._estimators.scores import Regressor
from shrinkage._estimators.supervised import rows_beside
from shrinkage._estimators.validation_folds import make_folds


def weighted_rows(X: Any, Y: Host, sample_weight: Any, fit_intercept: Any) -> tuple[Rows, Host]:
    """The rows of positive weight, and their positions."""
    weights = settings.row_weights(sample_weight, len(Y))
    kept = np.arange(len(Y)) if weights is None else settings.weighted_positions(weights)
    rows = rows_beside(X, Y, weights, settings.flag("fit_intercept", fit_intercept))
    return rows if len(kept) == len(Y) else rows[kept], kept


def search_folds(cv: Any, groups: Any, kept: Host, y: Host, random_state: Any) -> list[Fold]:
    """`cv`'s folds, else a few of whole groups, else five drawn at random."""
    if isinstance(cv, Integral) and not 2 <= int(cv) <= len(y):
        raise InputError(f"cv must be from 2 to n_samples={len(y)} folds, not {cv}.")
    folds = make_folds(cv, y, groups, kept, classifier=False)
    if folds is None:
        return random_folds(len(kept), settings.seed(random_state))
    return few_folds(folds) if cv is None else folds


def strength(alpha: Any, alphas: Any) -> Settings:
    if settings.is_auto(alpha):
        given = None if alphas is None else settings.numbers("alphas", alphas, zero=True)
        return Settings(alphas=given)
    if alphas is not None:
        raise InputError("alpha fixes the strength and alphas searches for it: give one.")
    if np.ndim(alpha) > 0:
        raise InputError("This penalty ties the targets together, so alpha must be one number.")
    return Settings(settings.number("alpha", alpha, zero=True))


def iterative_strength(alpha: Any, alphas: Any, tol: Any, max_iter: Any) -> Settings:
    return replace(
        strength(alpha, alphas),
        tol=settings.number("tol", tol),
        max_iter=settings.whole_number("max_iter", max_iter),
    )


def rank_cap(rank: Any) -> int | None:
    return None if rank is None else settings.whole_number("rank", rank)


def every_row(values: Array, kept: Host, count: int, dtype: Any) -> Array:
    """With zeros for the rows of weight 0."""
    if len(kept) == count:
        return cast(values, dtype)
    result = np.zeros((count, values.shape[1]))
    result[kept] = to_host(values)
    return cast(like(result, values), dtype)


class SearchingRegressor(Regressor, LeastSquares):
    """A subclass gives `_searches`, and `_fit`, which returns the coefficients and intercept."""

    scale: bool
    random_state: Any
    path_: Any

    @placed_fit
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A search holds out `cv`'s folds, else whole `groups`, else five random folds."""
        if self._stays_on_cluster(X):
            return self._fit_on_cluster(X, y, sample_weight, groups)
        forget(self)
        X, y = self._training_data(X, y, reset=True)
        Y = self._encode(y, np.arange(len(y)))
        rows, kept = weighted_rows(X, Y, sample_weight, self.fit_intercept)
        folds = []
        if self._searches():
            folds = search_folds(self.cv, groups, kept, y, self.random_state)
        return self._adopt(*self._fit(rows, folds, kept, len(y)), X.dtype)

    def _adopt(self, coef: Array, intercept: Array, dtype: Any) -> Self:
        self._coef, self._intercept = coef, intercept
        self.coef_, self.intercept_ = self._by_target(coef, dtype), self._shaped(intercept, dtype)
        return self

    @rowwise
    def predict(self, X: Any) -> Array:
        X = self._new_rows(X)
        return self._shaped(ridge.predict(X, self._coef, self._intercept), X.dtype)

    def _searches(self) -> bool:
        raise NotImplementedError

    def _fit(self, rows: Rows, folds: list[Fold], kept: Host, count: int) -> tuple[Host, Host]:
        raise NotImplementedError
