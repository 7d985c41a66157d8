"""Kernel ridge regression and classification."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Host, copy_of, like, to_host
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows, Piece
from shrinkage._core.kernel.kernel_ridge import (
    KernelFit,
    fit_kernel_ridge,
    require_room,
    suits_exact,
)
from shrinkage._core.kernel.kernels import Expansion
from shrinkage._core.kernel.large_kernel import (
    Corrected,
    LargeFit,
    LocalPosterior,
    Plan,
    fit_large,
    fit_scattered,
)
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.scattered_folds import Outcome
from shrinkage._core.linear.selection import Choice, Request
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import settings
from shrinkage._estimators.cluster_rows import ClusterRows
from shrinkage._estimators.kernel_settings import KernelSettings, dense
from shrinkage._estimators.least_squares import LeastSquares
from shrinkage._estimators.outputs import Classification, Regression
from shrinkage._estimators.weighted import every_row

SOLVERS = ("auto", "exact", "landmarks", "neighbourhoods")
# An exact search on this many rows takes about a minute on two cores.
_MOST_EXACT_ROWS = 12_000


def _dual_rows(anchored: Host, dual: Host, shared: Host, piece: Piece) -> Host:
    result, places = np.outer(to_host(piece.rows.all_weights), -shared), anchored - piece.start
    inside = (places >= 0) & (places < len(result))
    result[places[inside]] += dual[inside]
    return result + 0.0


class KernelModel(KernelSettings, LeastSquares):
    solver: str
    n_landmarks: Any
    _portable = True
    _precision = 1e-15

    def _training_data(self, X: Any, y: Any, reset: bool) -> tuple[Any, Host]:
        X, y = super()._training_data(X, y, reset)
        return self._for_kernel(X), y

    def _solve(self, rows: Rows, request: Request, kept: Host, count: int) -> Choice:
        plan = self._plan(rows, request)
        kernel = self._make_kernel(rows, request)
        # The model keeps its rows, and must not change when the caller's arrays do.
        weights = None if rows.weights is None else copy_of(rows.weights)
        X = rows.X if self._precomputed else copy_of(rows.X)
        rows = Rows(X, copy_of(rows.Y), weights, rows.intercept)
        problem = KernelProblem.of(rows, kernel, kept)
        fit: KernelFit | LargeFit
        if plan is None:
            fit = fit_kernel_ridge(problem, request)
            choice = fit.choice
        else:
            fit = fit_large(problem, request, plan, settings.seed(self.random_state))
            held = fit.choice.held_out
            assert held is not None
            residuals = np.full(rows.Y.shape, np.nan)
            residuals[held.positions] = to_host(held.residuals)
            choice = replace(fit.choice, loo_residuals=like(residuals, X))
        dual = like(self._adopt(fit, rows, X.dtype)(Piece(rows)), X)
        self.dual_coef_ = self._shaped(every_row(dual, kept, count, X.dtype), X.dtype)
        return choice

    def _solve_scattered(self, data: ClusterRows, request: Request) -> Outcome:
        solver, rows = settings.one_of("solver", self.solver, SOLVERS), data.rows
        if solver not in ("auto", "landmarks") or self._precomputed:
            raise InputError(
                'Rows on a cluster take solver="landmarks", and no precomputed kernel: the other '
                "solvers need the rows in one place."
            )
        landmarks, kernel = self._large_plan(rows).landmarks, self._make_kernel(rows, request)
        seed = settings.seed(self.random_state)
        fit, outcome = fit_scattered(rows, kernel, request, landmarks, seed)
        dual = rows.pieces.map(self._adopt(fit, rows, data.dtype))
        self.dual_coef_ = self._shaped(data.each_row(dual), data.dtype)
        return outcome

    def _adopt(
        self, fit: KernelFit | LargeFit, rows: AnyRows, dtype: Any
    ) -> Callable[[Piece], Host]:
        """Returns what gives a piece's rows of `dual_coef_`."""
        self._model: Expansion | Corrected
        if isinstance(fit, KernelFit):
            self._model = expansion = fit.expansion
            self.solver_, anchored = "exact", np.arange(len(rows))
        else:
            self._model, expansion, anchored = fit.model, fit.trend, fit.landmarks
            self.solver_ = "landmarks" if fit.model is fit.trend else "neighbourhoods"
        self.n_landmarks_ = None if self.solver_ == "exact" else len(anchored)
        self._posterior = None if self._precomputed else fit.posterior
        kernel, intercept = expansion.anchors.kernel, expansion.intercept
        dual, shared = to_host(expansion.dual), np.zeros(expansion.dual.shape[1])
        if kernel.function == "linear" and kernel.origin is not None:
            # Restated for rows that have not had their mean taken off.
            intercept = intercept - kernel.origin @ (expansion.anchors.points.T @ expansion.dual)
            shared = dual.sum(axis=0) / rows.total_weight
        self.intercept_ = self._shaped(intercept, dtype)
        self.bandwidth_ = kernel.bandwidth if kernel.radial or np.ndim(kernel.bandwidth) else None
        self.certificate_ = fit.certificate
        return partial(_dual_rows, anchored, dual, shared)

    def _large_plan(self, rows: AnyRows) -> Plan:
        plan = Plan.for_shape(len(rows), rows.width, self.solver)
        if settings.is_auto(self.n_landmarks):
            return plan
        return replace(plan, landmarks=settings.whole_number("n_landmarks", self.n_landmarks))

    def _plan(self, rows: Rows, request: Request) -> Plan | None:
        """None for the exact solver."""
        solver, plan = settings.one_of("solver", self.solver, SOLVERS), self._large_plan(rows)
        if solver not in ("auto", "exact"):
            self._require_rows(f"solver={solver!r}")
        exact = solver == "auto" and suits_exact(rows, request, _MOST_EXACT_ROWS)
        if exact or solver == "exact" or self._precomputed or len(rows) == 1:
            require_room(rows, request)
            return None
        return plan

    def _scores(self, X: Any) -> Host:
        return self._model.predict(dense(X))

    def _deviations(self, X: Any) -> Host:
        if self._posterior is None:
            raise InputError(
                "return_std needs k(x, x) for each new row, which a precomputed kernel does not "
                "give. Use predict_interval, or pass the kernel as a callable."
            )
        if isinstance(self._posterior, LocalPosterior):
            if self._posterior.share < 1:
                warnings.warn(
                    "The rows were on a cluster, so return_std knows only a sample of them and "
                    "tends to be too wide. Use predict_interval.",
                    DataWarning,
                    stacklevel=4,
                )
            return self._posterior.deviation(dense(X), self._scores(X))
        return self._posterior.deviation(dense(X))


class KernelRidge(Regression, KernelModel):
    """Ridge regression with a kernel and an intercept, which chooses its strength and bandwidth.

    `alpha`, `alphas`, `cv`, `per_target` and `fit_intercept` are as in `Ridge`.

    Parameters
    ----------
    kernel : name or callable
        "gaussian" (or "rbf"), "exponential", "laplacian", "matern", "potential", "linear",
        "polynomial", "precomputed", or a function from two matrices of rows to their kernel matrix.
    bandwidth : "auto", "per_feature", a number, or one number for each column
        "auto" chooses one for all columns by held-out loss. "per_feature" learns one for each by
        marginal likelihood, which suits columns in different units.
    degree : int
        That of the polynomial kernel, (coef0 + s·t)^degree.
    coef0 : number
        The constant in the polynomial kernel.
    solver : "auto", "exact", "landmarks" or "neighbourhoods"
        "auto" is exact up to about 12,000 rows, memory allowing. The others never hold the n × n
        matrix: "landmarks" expands the model on a sample of the rows, and "neighbourhoods" adds
        exact local fits of what that leaves.
    n_landmarks : "auto" or int
        How many rows the large solvers expand the model on.
    random_state : int
        Draws the landmarks, and the rows on which bandwidths are learned.

    Attributes
    ----------
    dual_coef_, intercept_ : array
        A coefficient for each training row. Beyond the exact solver, they are the landmarks' part.
    bandwidth_ : number, one for each column, or None
        The bandwidth that was used or, if a polynomial kernel was standardised, the deviations.
    solver_ : str
        The solver that was used.
    n_landmarks_ : int or None
        How many landmarks it has, unless it is exact.
    alpha_, loo_residuals_, path_, certificate_
        As in `Ridge`. Beyond the exact solver, the residuals come from folds.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        kernel: Any = "gaussian",
        bandwidth: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        solver: str = "auto",
        n_landmarks: Any = "auto",
        cv: Any = None,
        per_target: bool = False,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.degree = degree
        self.coef0 = coef0
        self.solver = solver
        self.n_landmarks = n_landmarks
        self.cv = cv
        self.per_target = per_target
        self.fit_intercept = fit_intercept
        self.random_state = random_state


class KernelRidgeClassifier(Classification, KernelModel):
    """`KernelRidge` on class labels coded as ±1, with probabilities calibrated on held-out rows.

    `alpha`, `alphas`, `cv`, `per_target` and `fit_intercept` are as in `Ridge`. `kernel`,
    `bandwidth`, `degree`, `coef0`, `solver`, `n_landmarks` and `random_state` are as in
    `KernelRidge`.

    Parameters
    ----------
    class_weight : "balanced" or dict, optional
        A weight for each label.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    dual_coef_, intercept_, bandwidth_, solver_, n_landmarks_
        As in `KernelRidge`.
    alpha_, loo_residuals_, path_, certificate_
        As in `KernelRidge`, with one target for two classes and otherwise one for each.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        kernel: Any = "gaussian",
        bandwidth: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        solver: str = "auto",
        n_landmarks: Any = "auto",
        cv: Any = None,
        per_target: bool = False,
        fit_intercept: bool = True,
        random_state: Any = 0,
        class_weight: Any = None,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.degree = degree
        self.coef0 = coef0
        self.solver = solver
        self.n_landmarks = n_landmarks
        self.cv = cv
        self.per_target = per_target
        self.fit_intercept = fit_intercept
        self.random_state = random_state
        self.class_weight = class_weight
