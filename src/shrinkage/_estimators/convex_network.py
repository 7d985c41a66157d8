"""A two-layer ReLU network that is found by a convex program."""

from typing import Any, Self

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.penalised.search import Settings
from shrinkage._core.relu.fit import fit_network
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import warn_if_short
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.quantities import Quantities
from shrinkage._estimators.strengths import iterative_strength
from shrinkage._estimators.validation_folds import search_folds
from shrinkage._estimators.weighted import every_row


class ConvexNetworkRegressor(Quantities):
    """The ReLU network f(X) = relu(XW₁ + b₁)w₂ + b₂, of any width, from its convex program.

    It minimises ½‖f(X) − y‖² + (α/2)(‖W₁‖² + ‖b₁‖² + ‖w₂‖²). Several targets get a network each,
    side by side.

    Parameters
    ----------
    alpha : "auto" or a number above 0
        The weight decay.
    alphas : sequence of numbers, optional
        The strengths to search, instead of a range taken from the data.
    n_patterns : "auto" or int
        How many activation patterns to sample. If there are no more than that, or with "auto" on
        a small problem, all are listed and the network is the global optimum.
    cv : number of folds, splitter or list of splits, optional
        Instead of five random folds.
    fit_intercept : bool
        Whether there is an output bias b₂. It is never penalised.
    scale : "auto" or bool
        Whether X in the objective is standardised. `weights_` stay in the original units. "auto"
        standardises unless `alpha` or `alphas` is given, which then apply to X as it is.
    tol : number
        The relative duality gap at which to stop.
    max_iter : int
        The most iterations of one solve.
    random_state
        Draws the folds and the sampled patterns.

    Attributes
    ----------
    weights_ : ((W₁, b₁), (w₂, b₂))
        In float64. W₁ is inputs × units, and w₂ is units, or units × targets.
    dual_ : array, shaped like y
        The feasible dual point behind the certificate's bound.
    alpha_, n_patterns_, scale_
        The strength, the number of patterns and the scaling that were used.
    n_iter_ : int
        The iterations of the final fit.
    path_
        After a search: the `alphas` tried, and the held-out `loss` of each.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.
    """

    _sparse_format = False

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        n_patterns: Any = "auto",
        cv: Any = None,
        fit_intercept: bool = True,
        scale: Any = "auto",
        tol: float = 1e-6,
        max_iter: int = 500,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.n_patterns = n_patterns
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    @matching_rows
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A search holds out `cv`'s folds, else whole `groups`, else five random folds."""
        _, rows, y, kept = self._training_rows(X, y, sample_weight)
        request, folds = self._request(), []
        size = settings.unless_auto("n_patterns", self.n_patterns, settings.whole_number)
        scale = settings.unless_auto("scale", self.scale, settings.flag)
        if scale is None:
            scale = request.alpha is None and request.alphas is None
        if request.alpha is None:
            folds = search_folds(rows, self.cv, groups, kept, y, self.random_state)
        fit = fit_network(rows, request, folds, scale, size, settings.seed(self.random_state))
        self._model = network = fit.network
        self.weights_ = (
            (network.hidden, network.hidden_bias),
            (self._shaped(network.output, float), self._shaped(network.output_bias, float)),
        )
        self.alpha_, self.scale_, self.n_patterns_ = fit.alpha, scale, len(fit.patterns)
        self.dual_ = self._shaped(every_row(fit.dual, kept, len(y), float), rows.X.dtype)
        self.certificate_, self.n_iter_ = fit.certificate, fit.certificate.iterations
        if fit.path is not None:
            self.path_ = fit.path
        remedy = "Raise max_iter, tol or alpha" + ("." if scale else ", or use scale=True.")
        warn_if_short(fit.certificate, remedy)
        return self

    def _scores(self, X: Any) -> Host:
        return self._model.predict(X)

    def _request(self) -> Settings:
        request = iterative_strength(self.alpha, self.alphas, self.tol, self.max_iter)
        if request.alpha == 0 or (request.alphas is not None and np.any(request.alphas == 0)):
            raise InputError(
                "alpha must be above 0: without weight decay, endless networks fit equally well. "
                "A small alpha gives nearly the one of least norm."
            )
        return request
