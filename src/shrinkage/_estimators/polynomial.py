"""Polynomial regression."""

from dataclasses import replace
from typing import Any

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear import ridge
from shrinkage._core.linear.polynomial import fit_polynomial
from shrinkage._core.linear.selection import Choice, Request
from shrinkage._estimators import settings
from shrinkage._estimators.outputs import Regression


class PolynomialRegression(Regression):
    """A polynomial in all the inputs, which chooses its own degree and strength.

    The penalty is on the coefficients in the Legendre basis over each input's range, so neither
    the units nor the offsets of the inputs matter.

    `alpha`, `alphas`, `cv` and `scale` are as in `Ridge`. `scale` standardises the Legendre terms.

    Parameters
    ----------
    degree : "auto" or a whole number
        The highest total degree of a term.

    Attributes
    ----------
    degree_ : int
        The degree that was used.
    coef_, intercept_ : array
        In powers of the inputs as given, lowest first.
    powers_ : terms × inputs
        The power of each input in the term that each coefficient multiplies.
    alpha_, loo_residuals_, path_, certificate_
        As in `Ridge`.
    """

    _sparse_format = False

    def __init__(
        self,
        degree: Any = "auto",
        *,
        alpha: Any = "auto",
        alphas: Any = None,
        cv: Any = None,
        scale: bool = False,
    ) -> None:
        self.degree = degree
        self.alpha = alpha
        self.alphas = alphas
        self.cv = cv
        self.scale = scale

    def _has_intercept(self) -> bool:
        return True

    def _solve(self, rows: Rows, request: Request, kept: Host, count: int) -> Choice:
        degree = None if settings.is_auto(self.degree) else self.degree
        self._basis, fit = fit_polynomial(
            replace(rows, X=rows.X.astype(float, copy=False)),
            request,
            degree if degree is None else settings.whole_number("degree", degree),
            settings.flag("scale", self.scale),
        )
        self._coef, self._intercept, self._posterior = fit.coef, fit.intercept, fit.posterior
        coef, intercept = self._basis.to_powers(fit.coef, fit.intercept)
        self.coef_ = self._shaped(coef, rows.X.dtype).T
        self.intercept_ = self._shaped(intercept, rows.X.dtype)
        self.powers_ = self._basis.powers.astype(int)
        self.degree_ = int(self.powers_.max())
        self.certificate_ = fit.certificate
        return fit.choice

    def _scores(self, X: Any) -> Host:
        return ridge.predict(self._basis.features(X), self._coef, self._intercept)

    def _deviations(self, X: Any) -> Host:
        return self._posterior.deviation(self._basis.features(X))
