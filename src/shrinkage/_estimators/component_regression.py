"""Principal component regression."""

from typing import Any

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.penalised.component_regression import fit_components
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.searching import SearchingRegressor


class PrincipalComponentRegression(SearchingRegressor):
    """Least squares on the leading principal components, as many as help on held-out rows.

    Parameters
    ----------
    n_components : "auto" or a count
        "auto" takes the fewest that do about as well as any number.
    cv : number of folds, splitter or list of splits, optional
        Instead of five random folds. Each fold finds its own components.
    fit_intercept : bool
        Without an intercept the columns are not centred.
    scale : bool
        Standardise the columns inside. `coef_` stays in the original units.
    random_state
        Draws the folds.

    Attributes
    ----------
    coef_, intercept_ : array
        In the units of X. With several targets, `coef_` is targets × inputs.
    n_components_ : int
        Never more than the rank of X, and 0 if no component helps.
    path_
        After a search: each count of components as `size`, and its held-out `loss`.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.
    """

    def __init__(
        self,
        n_components: Any = "auto",
        *,
        cv: Any = None,
        fit_intercept: bool = True,
        scale: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.random_state = random_state

    def _searches(self) -> bool:
        return settings.is_auto(self.n_components)

    def _fit(self, rows: Rows, folds: list[Fold], kept: Host, count: int) -> tuple[Host, Host]:
        wanted, width = None, rows.X.shape[1]
        if not self._searches():
            wanted = settings.whole_number("n_components", self.n_components)
            if wanted > width:
                raise InputError(f"n_components={wanted} is more than n_features={width}.")
        fit = fit_components(rows, wanted, folds, settings.flag("scale", self.scale))
        self.n_components_, self.certificate_ = fit.count, fit.certificate
        if fit.path is not None:
            self.path_ = fit.path
        return fit.coef, fit.intercept
