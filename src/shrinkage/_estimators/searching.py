"""What the linear models that refit on folds have in common."""

from typing import Any, Self

from shrinkage._core.base.arrays import Array, Host
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear import ridge
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.placement import placed_fit
from shrinkage._estimators.quantities import Quantities
from shrinkage._estimators.validation_folds import search_folds


class SearchingRegressor(Quantities):
    """A subclass gives `_searches`, and `_fit`, which returns the coefficients and intercept."""

    cv: Any
    scale: bool
    random_state: Any
    path_: Any

    @placed_fit
    @matching_rows
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A search holds out `cv`'s folds, else whole `groups`, else five random folds."""
        if self._stays_on_cluster(X):
            return self._fit_on_cluster(X, y, sample_weight, groups)
        _, rows, y, kept = self._training_rows(X, y, sample_weight)
        folds = []
        if self._searches():
            folds = search_folds(rows, self.cv, groups, kept, y, self.random_state)
        return self._adopt(*self._fit(rows, folds, kept, len(y)), rows.X.dtype)

    def _adopt(self, coef: Array, intercept: Array, dtype: Any) -> Self:
        self._coef, self._intercept = coef, intercept
        self.coef_, self.intercept_ = self._by_target(coef, dtype), self._shaped(intercept, dtype)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _scores(self, X: Any) -> Host:
        return ridge.predict(X, self._coef, self._intercept)

    def _fit_on_cluster(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Self:
        raise NotImplementedError

    def _searches(self) -> bool:
        raise NotImplementedError

    def _fit(self, rows: Rows, folds: list[Fold], kept: Host, count: int) -> tuple[Host, Host]:
        raise NotImplementedError
