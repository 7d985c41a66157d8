"""Kernel ridge regression and classification.

A fit chooses the kernel's bandwidth (`options`), then solves exactly (`exact`) or, on many rows,
without the kernel matrix (`large`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from shrinkage._base.estimator import Classifier, TrainingSet
from shrinkage._base.losses import RegressionLoss
from shrinkage._base.validation import dense, is_auto, one_of, seed, whole_number
from shrinkage._data.dataset import Dataset
from shrinkage._data.partitions import Partition
from shrinkage._kernel.exact import (
    KernelFit,
    KernelPosterior,
    KernelProblem,
    fit_kernel_ridge,
    require_room,
    suits_exact,
)
from shrinkage._kernel.glm import default_landmarks, fit_kernel_glm, suits_exact_glm
from shrinkage._kernel.kernels import Expansion
from shrinkage._kernel.large import LargeFit, LocalPosterior, SolverPlan, fit_distributed, fit_large
from shrinkage._kernel.options import KernelOptions
from shrinkage._linear.distributed import DistributedChoice
from shrinkage._linear.glm_estimator import squared_only, with_loss_tags
from shrinkage._linear.glm_path import GlmFit
from shrinkage._linear.ridge import (
    LeastSquaresRegressor,
    Validation,
    alpha_search,
    fit_with_loss,
    keep_choice,
    keep_residuals,
    predict_interval_with_loss,
    predict_with_loss,
    probability_calibration,
    score_with_loss,
)
from shrinkage._linear.selection import AlphaChoice, AlphaSearch
from shrinkage._utils.arrays import copy_of, from_numpy, to_numpy
from shrinkage._utils.errors import InputError, warn

SOLVERS = ("auto", "exact", "landmarks", "neighbourhoods")
# An exact search on this many rows takes about a minute on two cores.
_MOST_EXACT_ROWS = 12_000
# A few float64 epsilons: the share of K's trace down to which diagonalising resolves alpha.
_PRECISION = 1e-15


class KernelRidge(LeastSquaresRegressor):
    """Ridge regression with a kernel and an intercept, which chooses its alpha and bandwidth.

    `alpha`, `alphas`, `cv`, `per_target`, `fit_intercept`, `loss`, `tweedie_power` and
    `huber_threshold` are as in `Ridge`.

    Parameters
    ----------
    kernel : name or callable
        "gaussian" (or "rbf"), "exponential", "laplacian", "matern", "potential", "linear",
        "polynomial", "precomputed", or a function from two matrices of rows to their kernel matrix.
    bandwidth : "auto", "isotropic", "per_feature", a number, or one number for each column
        "isotropic" chooses one for all columns by held-out loss. "auto" also learns one for each
        column, which can drop the irrelevant ones, and takes those if they are clearly better on
        held-out rows. With a loss other than "squared", it is "isotropic". "per_feature" always
        learns one for each by marginal likelihood, and keeps every column.
    degree : int
        That of the polynomial kernel, (coef0 + s·t)^degree.
    coef0 : number
        The constant in the polynomial kernel.
    solver : "auto", "exact", "landmarks" or "neighbourhoods"
        "auto" is exact up to about 12,000 rows, memory allowing. The others never hold the n × n
        matrix: "landmarks" expands the model on a sample of the rows, and "neighbourhoods" adds
        exact local fits of that model's residuals. With a loss other than "squared", "auto" is
        exact up to 4,000 rows and then takes landmarks, and there are no neighbourhoods.
    n_landmarks : "auto" or int
        How many rows the large solvers expand the model on.
    random_state : int
        Draws the landmarks, and the rows on which bandwidths are learned.

    Attributes
    ----------
    dual_coef_, intercept_ : array
        A coefficient for each training row. Beyond the exact solver, they are the landmarks' part.
    bandwidth_ : number, one for each column, or None
        The bandwidth that was used. That of a dropped column is 1e8 times its standard deviation.
        For a standardised polynomial kernel, the columns' scales.
    solver_ : str
        The solver that was used.
    n_landmarks_ : int or None
        How many landmarks it has, unless it is exact.
    alpha_, loo_residuals_, path_, certificate_
        As in `Ridge`. Beyond the exact solver, the residuals come from folds. Where "auto" takes a
        bandwidth for each column, they and the path's loss are scaled up for having learned those.
    tweedie_power_, huber_threshold_
        As in `Ridge`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import KernelRidge
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> model = KernelRidge().fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 6], [np.pi / 2]]).round(2)
    array([0.5, 1. ])

    References
    ----------
    scikit-learn, "KernelRidge", for the exact problem without an intercept.
    https://scikit-learn.org/1.0/modules/generated/sklearn.kernel_ridge.KernelRidge.html

    Falkon, for landmarks with preconditioned conjugate gradients. https://pypi.org/project/falkon/
    """

    _portable = True
    _posterior: KernelPosterior | LocalPosterior | None
    fit, score = fit_with_loss, score_with_loss
    predict, predict_interval = predict_with_loss, predict_interval_with_loss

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
        loss: str = "squared",
        tweedie_power: float | None = None,
        huber_threshold: float | None = None,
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
        self.loss = loss
        self.tweedie_power = tweedie_power
        self.huber_threshold = huber_threshold

    def __sklearn_tags__(self) -> Tags:
        return with_loss_tags(self, super().__sklearn_tags__())

    def _fit(self, data: TrainingSet) -> Validation:
        return _fit_kernel(self, data)

    def _fit_loss(self, data: TrainingSet, loss: RegressionLoss, offset: NDArray | None) -> GlmFit:
        options = KernelOptions.of(self)
        data = options.prepared(data)
        rows, search = data.rows, alpha_search(self, 1, data.folds(self.cv))
        if any(given is not None and not given.all() for given in (search.alpha, search.alphas)):
            raise squared_only("A kernel with alpha=0", loss.name, "Use an alpha above 0.")
        landmarks = _landmarks_for(self, options, len(rows), search)
        kernel = options.kernel_for_loss(rows, loss, offset, search)
        problem = KernelProblem.of(rows, kernel, data.kept)
        result = fit_kernel_glm(problem, loss, offset, search, landmarks, seed(self.random_state))
        self._model = result.expansion
        self.solver_ = "exact" if landmarks is None else "landmarks"
        self.n_landmarks_ = None if landmarks is None else len(result.anchors)
        _keep_expansion(self, data, result.expansion, result.anchors)
        return result.fit

    def _std(self, X: Any) -> NDArray:
        if self._posterior is None:
            raise InputError(
                "return_std needs k(x, x) for each new row, which a precomputed kernel does not "
                "give. Use predict_interval, or pass the kernel as a callable."
            )
        if isinstance(self._posterior, LocalPosterior):
            if self._posterior.share < 1:
                warn(
                    "The rows were on a cluster, so return_std uses only a sample of them and "
                    "tends to be too wide. Use predict_interval."
                )
            return self._posterior.std(dense(X), self._scores(X))
        return self._posterior.std(dense(X))


class KernelRidgeClassifier(Classifier):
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

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import KernelRidgeClassifier
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> y = np.where(np.linalg.norm(X, axis=1) < 1, "inside", "outside")
    >>> KernelRidgeClassifier().fit(X, y).predict([[0.0, 0.0], [1.5, 0.0]]).tolist()
    ['inside', 'outside']

    References
    ----------
    scikit-learn, "RidgeClassifier", for classification as regression on ±1.
    https://scikit-learn.org/stable/modules/generated/sklearn.linear_model.RidgeClassifier
    """

    _portable = True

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

    def _fit(self, data: TrainingSet) -> None:
        self._calibration = probability_calibration(*_fit_kernel(self, data))


def _fit_kernel(model: Any, data: TrainingSet) -> Validation:
    options, solver = KernelOptions.of(model, _PRECISION), one_of("solver", model.solver, SOLVERS)
    data = options.prepared(data)
    rows, search = data.rows, alpha_search(model, data.n_targets, data.folds(model.cv))
    plan = SolverPlan.for_shape(len(rows), rows.width, solver)
    if not is_auto(model.n_landmarks):
        plan = replace(plan, landmarks=whole_number("n_landmarks", model.n_landmarks))
    solve = _solve_distributed if data.is_distributed else _solve
    fit, result, optimism = solve(data, options, search, solver, plan)
    if optimism > 1:
        fit, result = _allowing_for(optimism, fit, result)
    _keep(model, data, fit)
    keep_choice(model, data.flat, fit.choice, fit.certificate)
    return keep_residuals(model, data, search, result)


def _landmarks_for(
    model: Any, options: KernelOptions, count: int, search: AlphaSearch
) -> int | None:
    """For a loss other than "squared". None stands for the exact solver."""
    solver = one_of("solver", model.solver, SOLVERS)
    if solver == "neighbourhoods":
        raise squared_only("solver='neighbourhoods'", model.loss, "Use solver='landmarks'.")
    given = None if is_auto(model.n_landmarks) else whole_number("n_landmarks", model.n_landmarks)
    if solver == "landmarks":
        options.require_rows("solver='landmarks'")
    elif solver == "exact" or options.precomputed or suits_exact_glm(count, search):
        return None
    return given or default_landmarks(count)


def _solve(
    data: TrainingSet, options: KernelOptions, search: AlphaSearch, solver: str, plan: SolverPlan
) -> tuple[KernelFit | LargeFit, AlphaChoice | DistributedChoice, float]:
    rows = data.rows
    if solver not in ("auto", "exact"):
        options.require_rows(f"solver={solver!r}")
    exact = solver == "exact" or options.precomputed or len(rows) == 1
    exact = exact or (solver == "auto" and suits_exact(rows, search, _MOST_EXACT_ROWS))
    if exact:
        require_room(rows, search)
    kernel, optimism = options.kernel_for_ridge(rows, search)
    # The model keeps its rows, and must not change when the caller's arrays do.
    weights = None if rows.weights is None else copy_of(rows.weights)
    X = rows.X if options.precomputed else copy_of(rows.X)
    copied = Dataset(X, copy_of(rows.Y), weights, rows.intercept)
    problem = KernelProblem.of(copied, kernel, data.kept)
    if exact:
        return (fit := fit_kernel_ridge(problem, search)), fit.choice, optimism
    large = fit_large(problem, search, plan, seed(options.random_state))
    held, residuals = large.choice.held_out, np.full(rows.Y.shape, np.nan)
    assert held is not None
    residuals[held.positions] = to_numpy(held.residuals)
    return large, replace(large.choice, loo_residuals=from_numpy(residuals, X)), optimism


def _solve_distributed(
    data: TrainingSet, options: KernelOptions, search: AlphaSearch, solver: str, plan: SolverPlan
) -> tuple[KernelFit | LargeFit, AlphaChoice | DistributedChoice, float]:
    if solver not in ("auto", "landmarks") or options.precomputed:
        raise InputError(
            'Rows on a cluster take solver="landmarks", and no precomputed kernel: the other '
            "solvers need the rows in one place."
        )
    kernel, optimism = options.kernel_for_ridge(data.rows, search)
    fit, result = fit_distributed(
        data.rows, kernel, search, plan.landmarks, seed(options.random_state)
    )
    return fit, result, optimism


def _allowing_for(
    optimism: float, fit: KernelFit | LargeFit, result: AlphaChoice | DistributedChoice
) -> tuple[KernelFit | LargeFit, AlphaChoice | DistributedChoice]:
    """The same fit, with every estimate of its errors multiplied by `optimism`."""
    if (path := fit.choice.path) is not None:
        path = replace(path, loss=optimism**2 * path.loss)
        fit = replace(fit, choice=replace(fit.choice, path=path))
    if isinstance(fit, KernelFit):
        prior, noise = (optimism**2 * own for own in (fit.posterior.prior, fit.posterior.noise))
        fit = replace(fit, posterior=replace(fit.posterior, prior=prior, noise=noise))
    if isinstance(result, DistributedChoice):
        residuals = partial(_scaled, optimism, result.held_out)
        return fit, replace(result, left_out=residuals, held_out=residuals)
    assert result.held_out is not None
    assert result.loo_residuals is not None
    held = replace(result.held_out, residuals=optimism * result.held_out.residuals)
    return fit, replace(result, loo_residuals=optimism * result.loo_residuals, held_out=held)


def _scaled(factor: float, residuals: Callable[[Partition], NDArray], part: Partition) -> NDArray:
    return factor * residuals(part)


def _keep(model: Any, data: TrainingSet, fit: KernelFit | LargeFit) -> None:
    rows = data.rows
    if isinstance(fit, KernelFit):
        model._model = expansion = fit.expansion
        model.solver_, model.n_landmarks_, positions = "exact", None, np.arange(len(rows))
    else:
        model._model, expansion, positions = fit.model, fit.trend, fit.landmarks
        model.solver_ = "landmarks" if fit.model is fit.trend else "neighbourhoods"
        model.n_landmarks_ = len(positions)
    model._posterior = None if expansion.anchors.kernel.is_precomputed else fit.posterior
    _keep_expansion(model, data, expansion, positions)


def _keep_expansion(
    model: Any, data: TrainingSet, expansion: Expansion, positions: NDArray
) -> None:
    """Sets `dual_coef_`, `intercept_` and `bandwidth_`. The anchors are the rows at `positions`."""
    rows, kernel, intercept = data.rows, expansion.anchors.kernel, expansion.intercept
    dual, correction = to_numpy(expansion.dual), np.zeros(expansion.dual.shape[1])
    if kernel.is_linear and kernel.origin is not None:
        # Restated for rows that have not had their mean taken off.
        intercept = intercept - kernel.origin @ (expansion.anchors.points.T @ expansion.dual)
        correction = dual.sum(axis=0) / rows.total_weight
    model.intercept_ = data.shaped(intercept)
    model.bandwidth_ = kernel.reported_bandwidth
    of = partial(_dual_rows, positions, dual, correction)
    duals = (
        rows.partitions.map(of) if data.is_distributed else from_numpy(of(Partition(rows)), rows.X)
    )
    model.dual_coef_ = data.by_row(duals)


def _dual_rows(
    positions: NDArray, dual: NDArray, correction: NDArray, partition: Partition
) -> NDArray:
    """`dual_coef_` on a partition: `dual` at `positions`, less each weight times `correction`."""
    result = np.outer(to_numpy(partition.rows.all_weights), -correction)
    local = positions - partition.start
    inside = (local >= 0) & (local < len(result))
    result[local[inside]] += dual[inside]
    return result + 0.0  # −0 becomes 0.
