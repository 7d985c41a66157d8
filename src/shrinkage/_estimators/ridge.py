"""Ridge regression and classification."""

import warnings
from dataclasses import replace
from typing import Any, Self

from scipy.special import stdtrit
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Array, Host, cast, like
from shrinkage._core.data.folds import few_folds
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import MOST_CELLS
from shrinkage._core.data.summaries import Triangle
from shrinkage._core.linear import ridge
from shrinkage._core.linear.scattered_folds import Outcome
from shrinkage._core.linear.scattered_ridge import fit_scattered
from shrinkage._core.linear.selection import Choice, Request
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import settings
from shrinkage._estimators.cluster_rows import ClusterRows
from shrinkage._estimators.least_squares import LeastSquares
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.outputs import Classification, Regression
from shrinkage._estimators.placement import placed_fit
from shrinkage._estimators.weighted import counted, rows_beside, with_batch

CRITERIA = ("loo", "gcv", "evidence")
# With more rows for each column, a row's copy moves its held-out error by under 1%.
_ROWS_PER_COLUMN = 100


class LinearModel(LeastSquares):
    criterion: str
    scale: bool
    max_norm: float | None
    degrees_of_freedom: float | None
    _non_negative: Any
    _portable = True

    def _request(self, targets: int, folds: Any) -> Request:
        request = super()._request(targets, folds)
        criterion = settings.one_of("criterion", self.criterion, CRITERIA)
        if folds and criterion != "loo":
            raise InputError(
                f"criterion={criterion!r} holds no rows out: drop it, or cv and groups."
            )
        limits = {
            name: settings.number(name, value)
            for name in ("max_norm", "degrees_of_freedom")
            if (value := getattr(self, name)) is not None
        }
        if len(limits) + (request.alpha is not None) + (request.alphas is not None) > 1:
            raise InputError("Give only one of alpha, alphas, max_norm and degrees_of_freedom.")
        return replace(
            request,
            criterion=criterion,
            max_norm=limits.get("max_norm"),
            degrees_of_freedom=limits.get("degrees_of_freedom"),
        )

    def _minds_copies(self, rows: Rows) -> bool:
        return self.criterion == "loo" and len(rows) < _ROWS_PER_COLUMN * rows.width

    def _solve(self, rows: Rows, request: Request, kept: Host, count: int) -> Choice:
        self._summary: Triangle | None = None
        fit = ridge.fit_ridge(rows, request, settings.flag("scale", self.scale))
        return self._adopt(fit, rows.X.dtype)

    def _solve_scattered(self, data: ClusterRows, request: Request) -> Outcome:
        self._summary, rows = None, data.rows
        if folds := request.folds:
            if len(joined := few_folds(folds, MOST_CELLS)) < len(folds):
                warnings.warn(
                    f"On a cluster each fold needs its own summary, so these {len(folds):,} were "
                    f"joined into {len(joined)}. The strength may differ from that in memory.",
                    DataWarning,
                    stacklevel=5,
                )
            rows = rows.holding_out(joined)
        fit, outcome = fit_scattered(rows, request, settings.flag("scale", self.scale))
        self._adopt(fit, data.dtype)
        return outcome

    def _adopt(self, fit: ridge.RidgeFit, dtype: Any) -> Choice:
        self._coef, self._intercept = fit.coef, fit.intercept
        self._posterior: ridge.LinearPosterior | ridge.IsotropicPosterior = fit.posterior
        self.coef_ = self._by_target(fit.coef, dtype)
        self.intercept_ = self._shaped(fit.intercept, dtype)
        self.certificate_ = fit.certificate
        return fit.choice

    def _scores(self, X: Any) -> Host:
        return ridge.predict(X, self._coef, self._intercept)

    def _deviations(self, X: Any) -> Host:
        return self._posterior.deviation(X)

    def _add_rows(self, X: Any, Y: Host, weights: Host | None) -> None:
        """Merge a batch into the summary of all earlier rows, and solve again."""
        rows = rows_beside(X, Y, weights, self._has_intercept())
        earlier, before = None, getattr(self, "_non_negative", False)
        if self.__sklearn_is_fitted__():
            if weights is not None and not weights.any():
                return
            earlier = self._summary or self._posterior.summary()
            if earlier.rotated.shape[1] != Y.shape[1] or earlier.totals.intercept != rows.intercept:
                raise InputError(
                    "The number of targets and fit_intercept cannot change in a batch."
                )
        request = self._request(Y.shape[1], None)
        summary = with_batch(earlier, counted(rows))
        fit = ridge.fit_summary(summary, request, settings.flag("scale", self.scale))
        for stale in ("loo_residuals_", "path_", "_target_fingerprint"):
            self.__dict__.pop(stale, None)
        self._summary = summary
        self._keep(self._adopt(fit, X.dtype))
        self._learn_from(rows, None)
        if earlier is not None and not is_classifier(self):
            self._non_negative = self._non_negative & before


class Ridge(Regression, LinearModel):
    """Linear least squares with the penalty α‖W‖², which chooses α itself.

    Parameters
    ----------
    alpha : "auto", a number, or one number for each target
        The strength. 0 gives the pseudo-inverse.
    alphas : sequence of numbers, optional
        The strengths to search, instead of a range taken from the data's spectrum.
    criterion : "loo", "gcv" or "evidence"
        Exact leave-one-out error, generalised cross-validation, or the marginal likelihood.
    cv : number of folds, splitter or list of splits, optional
        Hold out these folds instead of single rows.
    per_target : bool
        Choose a strength for each target.
    fit_intercept : bool
        The intercept is never penalised.
    scale : bool
        Standardise the columns inside. `coef_` stays in the original units.
    max_norm : number, optional
        Instead of `alpha`: a bound on ‖W‖.
    degrees_of_freedom : number, optional
        Instead of `alpha`: the effective number of coefficients.

    Attributes
    ----------
    coef_, intercept_ : array
        In the units of X. With several targets, `coef_` is targets × inputs.
    alpha_ : number, or one for each target
        The strength that was used.
    loo_residuals_ : array, shaped like y
        Each row's error when it is held out.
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
        criterion: str = "loo",
        cv: Any = None,
        per_target: bool = False,
        fit_intercept: bool = True,
        scale: bool = False,
        max_norm: float | None = None,
        degrees_of_freedom: float | None = None,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.criterion = criterion
        self.cv = cv
        self.per_target = per_target
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.max_norm = max_norm
        self.degrees_of_freedom = degrees_of_freedom

    @placed_fit
    @matching_rows
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. None are kept, so GCV stands in for held-out rows."""
        self._add_rows(*self._numeric_batch(X, y, sample_weight))
        return self

    def _half_widths(self, X: Any, predictions: Array, coverage: float) -> Array:
        freedom = self._posterior.residual_freedom
        if self._intervals is not None or freedom.min() < 1:
            return super()._half_widths(X, predictions, coverage)
        return self._deviations(X) * like(stdtrit(freedom, (1 + coverage) / 2), X)


class RidgeClassifier(Classification, LinearModel):
    """`Ridge` on class labels coded as ±1, with probabilities calibrated on held-out rows.

    `alpha`, `alphas`, `criterion`, `cv`, `per_target`, `fit_intercept`, `scale`, `max_norm` and
    `degrees_of_freedom` are as in `Ridge`.

    Parameters
    ----------
    class_weight : "balanced" or dict, optional
        A weight for each label.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    coef_, intercept_, alpha_, loo_residuals_, path_, certificate_
        As in `Ridge`, with one target for two classes and otherwise one for each.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        criterion: str = "loo",
        cv: Any = None,
        per_target: bool = False,
        fit_intercept: bool = True,
        scale: bool = False,
        max_norm: float | None = None,
        degrees_of_freedom: float | None = None,
        class_weight: Any = None,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.criterion = criterion
        self.cv = cv
        self.per_target = per_target
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.max_norm = max_norm
        self.degrees_of_freedom = degrees_of_freedom
        self.class_weight = class_weight

    @placed_fit
    @matching_rows
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. The first call needs all the `classes`."""
        self._add_rows(*self._batch(X, y, classes, sample_weight))
        return self

    def _adopt(self, fit: ridge.RidgeFit, dtype: Any) -> Choice:
        choice = super()._adopt(fit, dtype)
        self.coef_, self.intercept_ = cast(fit.coef, dtype).T, cast(fit.intercept, dtype)
        return choice
