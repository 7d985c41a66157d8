"""What the regressors of numeric rows share."""

from typing import Any

from shrinkage._core.base.arrays import Array
from shrinkage._estimators.placement import rowwise
from shrinkage._estimators.scores import Regressor
from shrinkage._estimators.supervised import Supervised


class Quantities(Regressor, Supervised):
    @rowwise
    def predict(self, X: Any) -> Array:
        """A prediction for each row of X, with a column for each target if y had columns."""
        X = self._new_rows(X)
        return self._shaped(self._scores(X), X.dtype)
