"""`MarginClassifier`, and the fitted attributes that the learning rules share with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from shrinkage._base.calibration import SOFTMAX, calibrate, calibrate_any_scale, calibrate_decisions
from shrinkage._base.estimator import Classifier, TrainingSet, set_fitted
from shrinkage._base.losses import LOSSES, Loss
from shrinkage._base.predictors import ColumnSubset, FeaturePipeline, LinearFunction, Predictor
from shrinkage._base.validation import (
    alpha_per_target,
    flag,
    number,
    one_of,
    seed,
    unless_auto,
    warn_if_not_converged,
    whole_number,
)
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import merge_folds
from shrinkage._kernel import exact
from shrinkage._kernel.kernel_ridge import SOLVERS
from shrinkage._kernel.kernels import Kernel
from shrinkage._kernel.large import LandmarksWithLocalModels, SolverPlan
from shrinkage._kernel.options import KernelOptions
from shrinkage._linear.selection import AlphaSearch
from shrinkage._margin.fit import (
    RULE_SOLVERS,
    MarginFit,
    MarginOptions,
    affords_kernel_matrix,
    fit_by_ridge,
    fit_large_margin,
    fit_margin,
    fit_rule_only,
    large_margin_plan,
)
from shrinkage._margin.solvers import MAX_ITER
from shrinkage._margin.spaces import MarginModel
from shrinkage._margin.updates import LearningCurve, RuleOptions, RuleResult
from shrinkage._utils.errors import InputError, warn

SLOW_RULE = (
    "Learning rules converge slowly on correlated or unscaled columns: try scale=True, or raise "
    "max_iter."
)

# Rule of thumb: up to this order, ridge's one factorisation is the quickest way to a whole path.
_MAX_RIDGE_ORDER = 8000
# Rules of thumb for tol="auto", which is looser where convergence is slower. First for a smooth
# loss, and for a hinge or "sgd". Then for a hinge under a learning rule, and for the large solvers.
_SMOOTH_TOL, _NONSMOOTH_TOL, _SUBGRADIENT_TOL, _LARGE_TOL = 1e-8, 1e-6, 1e-3, 1e-4


class MarginClassifier(Classifier):
    """Support vector machines, logistic regression and their relatives, with α chosen for you.

    It minimises Σ wᵢ ℓ(yᵢ f(xᵢ)) + α‖w‖², one-vs-rest. Probabilities are calibrated on out-of-fold
    decisions. For two classes, the logistic loss gives its own.

    `alphas`, `cv` and `fit_intercept` are as in `Ridge`. `kernel`, `bandwidth`, `degree`, `coef0`
    and `n_landmarks` are as in `KernelRidge`, but the default kernel is linear.

    Parameters
    ----------
    loss : "hinge", "logistic", "exponential", "square" or "perceptron"
        The hinge gives a support vector machine. "perceptron" runs the perceptron's updates, and
        has no certificate.
    alpha : "auto", a number, or one number for each class
        The regularisation strength: scikit-learn's C is 1/(2α).
    solver : "auto", "exact", "landmarks", "neighbourhoods", "gradient" or "sgd"
        "auto" is exact, except with a kernel on more than 20,000 rows. The last two are plain
        gradient descent with weight decay, on all the rows at once or on one at a time.
    scale : bool
        Standardise the columns before the fit. `coef_` stays in the original units.
    class_weight : "balanced" or dict, optional
        A weight for each label.
    max_features : int or "auto", optional
        Use only the columns that `rank_features` puts first, ranked afresh inside each fold.
    learning_rate : "auto" or a number
        The first learning rate of "gradient" and "sgd".
    tol : "auto" or a number
        The duality gap at which to stop. "auto" suits the loss and the solver.
    max_iter : "auto" or int
        The most iterations for one alpha.
    random_state : int
        Draws the folds, the landmarks, and the order of the rows for "sgd".

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    coef_, dual_coef_, intercept_ : array
        A linear model has `coef_`. Any other has `dual_coef_`, one for each training row.
    support_ : array
        The positions of the support vectors: the training rows whose dual variable is not 0.
    selected_ : array
        With `max_features`: the positions of the columns used.
    history_
        After "gradient" or "sgd": arrays `updates` and `loss`, the objective after each pass.
    n_iter_ : int
        The iterations of the final fit.
    tol_, max_iter_, learning_rate_
        The values that were used. The learning rate is the smallest over the classes, or None for
        a solver without one.
    alpha_, bandwidth_, solver_, n_landmarks_, path_, certificate_
        As in `KernelRidge`. The perceptron's loss has no certificate.

    References
    ----------
    Hsieh, Chang, Lin, Keerthi and Sundararajan (2008). A dual coordinate descent method for
    large-scale linear SVM. ICML.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from shrinkage import MarginClassifier
    >>> X, y = make_moons(120, noise=0.1, random_state=0)
    >>> model = MarginClassifier("hinge", kernel="gaussian").fit(X[:80], y[:80])
    >>> round(model.score(X[80:], y[80:]), 1), model.certificate_.converged
    (1.0, True)
    """

    def __init__(
        self,
        loss: str = "hinge",
        *,
        alpha: Any = "auto",
        alphas: Any = None,
        kernel: Any = "linear",
        bandwidth: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        solver: str = "auto",
        n_landmarks: Any = "auto",
        cv: Any = None,
        fit_intercept: bool = True,
        scale: bool = False,
        class_weight: Any = None,
        max_features: Any = None,
        learning_rate: Any = "auto",
        tol: Any = "auto",
        max_iter: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.loss = loss
        self.alpha = alpha
        self.alphas = alphas
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.degree = degree
        self.coef0 = coef0
        self.solver = solver
        self.n_landmarks = n_landmarks
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.class_weight = class_weight
        self.max_features = max_features
        self.learning_rate = learning_rate
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def _fit(self, data: TrainingSet) -> None:
        kernel, data = prepare_for_kernel(self, data)
        rows, folds = data.rows, data.folds(self.cv)
        loss = LOSSES[one_of("loss", self.loss, LOSSES)]
        solver, plan = self._choose_solver(loss, rows, kernel)
        alphas = alpha_per_target(self.alpha, self.alphas, data.n_targets)
        iteration, scale = self._iteration_options(loss, solver, plan), flag("scale", self.scale)
        choose_kernel = partial(kernel.kernel_for, scale=scale)
        options = MarginOptions(
            loss,
            AlphaSearch(*alphas, folds=folds),
            solver,
            iteration,
            scale,
            None if kernel.linear else choose_kernel,
            self._feature_counts(rows.width, kernel),
            data.kept,
            folds or (),
        )
        fit = self._solve(rows, options, plan)
        if fit.held_out is None or (loss.gives_log_odds and self._flat):
            self._calibration = SOFTMAX
        else:
            method = calibrate if loss.is_squared_error else calibrate_any_scale
            self._calibration = calibrate_decisions(method, rows, *fit.held_out)
        self._set_attributes(fit, data, options, plan)
        if fit.certificate is None:
            warn_if_unseparated(fit.rule_results)
        else:
            remedy = "Use a larger alpha or max_iter, or scale=True."
            warn_if_not_converged(fit.certificate, SLOW_RULE if fit.rule_results else remedy)

    def _choose_solver(
        self, loss: Loss, rows: Dataset, kernel: KernelOptions
    ) -> tuple[str, SolverPlan | None]:
        """The plan is None unless the kernel matrix is to be avoided."""
        solver = one_of("solver", self.solver, (*SOLVERS, *RULE_SOLVERS))
        n_landmarks = unless_auto("n_landmarks", self.n_landmarks, whole_number)
        if loss.is_rule_only:
            tunes = self.alphas is not None or self.max_features
            if tunes or solver not in ("auto", *RULE_SOLVERS):
                raise InputError(
                    f"The {loss.name} loss is least at w = 0, so it is only a learning rule: use "
                    'solver="sgd" or "gradient", without alphas or max_features.'
                )
            return "sgd" if solver == "auto" else solver, None
        affordable = kernel.linear or kernel.precomputed or affords_kernel_matrix(len(rows))
        if solver in ("exact", *RULE_SOLVERS) or (solver == "auto" and affordable):
            return solver, None
        kernel.require_rows(f"solver={solver!r}")
        if kernel.linear:
            raise InputError(
                f'solver={solver!r} is for kernels. For a linear model of any size, use "auto".'
            )
        return solver, large_margin_plan(rows, solver, n_landmarks)

    def _iteration_options(self, loss: Loss, solver: str, plan: SolverPlan | None) -> RuleOptions:
        if plan is not None:
            default = _LARGE_TOL
        elif loss.is_hinge_like and solver in RULE_SOLVERS:
            default = _SUBGRADIENT_TOL
        else:
            default = _NONSMOOTH_TOL if loss.is_hinge_like or solver == "sgd" else _SMOOTH_TOL
        tol = unless_auto("tol", self.tol, number) or default
        rate = unless_auto("learning_rate", self.learning_rate, number)
        return RuleOptions(tol, given_max_iter(self), seed(self.random_state), rate)

    def _feature_counts(self, columns: int, kernel: KernelOptions) -> list[int]:
        if self.max_features is None:
            return []
        kernel.require_rows("max_features")
        if count := unless_auto("max_features", self.max_features, whole_number):
            return [min(count, columns)]
        counts = np.geomspace(1, columns, int(np.log(columns)) + 2).round().astype(int)
        return np.unique(counts).tolist()

    def _solve(self, rows: Dataset, options: MarginOptions, plan: SolverPlan | None) -> MarginFit:
        if plan is None and _suits_ridge(rows, options):
            return fit_by_ridge(rows, options)
        if (folds := options.search.folds) and self.cv is None:
            options = replace(options, search=replace(options.search, folds=merge_folds(folds)))
        if plan is not None:
            return fit_large_margin(rows, options, plan)
        return (fit_rule_only if options.loss.is_rule_only else fit_margin)(rows, options)

    def _set_attributes(
        self, fit: MarginFit, data: TrainingSet, options: MarginOptions, plan: SolverPlan | None
    ) -> None:
        self.solver_ = options.solver if fit.rule_results else "landmarks" if plan else "exact"
        if isinstance(fit.model.predictor, LandmarksWithLocalModels):
            self.solver_ = "neighbourhoods"
        self.tol_, self.max_iter_ = options.iteration.tol, options.iteration.max_iter or MAX_ITER
        rates = [float(result.learning_rate or 0) for result in fit.rule_results]
        self.learning_rate_ = min(rates, default=None)
        self.n_landmarks_ = plan and min(plan.landmarks, len(data.rows))
        if fit.model.dual_coef is not None:
            self.dual_coef_ = data.by_row(fit.model.dual_coef.copy())
        self.support_ = data.kept[fit.support]
        self.alpha_ = fit.alpha if np.size(self.alpha) > 1 else float(fit.alpha[0])
        if fit.rule_results:
            set_history(self, fit.rule_results)
        if fit.certificate is not None:
            self.certificate_, self.n_iter_ = fit.certificate, fit.certificate.iterations
        set_fitted(self, path_=fit.path, selected_=fit.selected)
        self._model = set_coefficients(self, data, fit.model, fit.kernel, fit.selected)


def _suits_ridge(rows: Dataset, options: MarginOptions) -> bool:
    needs_margin_solver = options.feature_counts or options.solver in RULE_SOLVERS
    if needs_margin_solver or not options.loss.is_squared_error:
        return False
    if options.choose_kernel is None:
        return bool(min(rows.X.shape) <= _MAX_RIDGE_ORDER)
    return exact.suits_exact(rows, options.search, _MAX_RIDGE_ORDER)


def prepare_for_kernel(estimator: Any, data: TrainingSet) -> tuple[KernelOptions, TrainingSet]:
    """A linear model keeps its rows sparse."""
    kernel = KernelOptions.of(estimator)
    return kernel, data if kernel.linear else kernel.prepared(data)


def given_max_iter(estimator: Any) -> int | None:
    return unless_auto("max_iter", estimator.max_iter, whole_number)


def set_coefficients(
    estimator: Any,
    data: TrainingSet,
    model: MarginModel,
    kernel: Kernel | None,
    selected: NDArray | None = None,
) -> Predictor:
    """Sets `coef_`, `intercept_` and `bandwidth_`, and returns a predictor of all the columns."""
    predictor: Predictor = model.predictor
    layout = replace(data, flat=False) if data.classes else data
    if isinstance(predictor, LinearFunction):
        coef = np.zeros((estimator.n_features_in_, len(model.intercept)))
        coef[slice(None) if selected is None else selected] = predictor.coef
        predictor, estimator.coef_ = LinearFunction(coef, model.intercept), layout.by_target(coef)
    elif selected is not None:
        predictor = FeaturePipeline(ColumnSubset(selected), predictor)
    estimator.bandwidth_ = kernel.reported_bandwidth if kernel else None
    estimator.intercept_ = layout.shaped(model.intercept.copy())
    return predictor


def set_history(estimator: Any, results: Sequence[RuleResult]) -> None:
    estimator.history_ = LearningCurve.merged([result.curve for result in results])
    estimator.n_iter_ = len(estimator.history_)
    estimator.max_iter_ = max(result.max_iter for result in results)


def warn_if_unseparated(results: Sequence[RuleResult]) -> None:
    worst = max(results, key=lambda result: result.curve.loss.min())
    if (error := worst.curve.loss.min()) > 0:
        warn(
            f"The rule did not separate the classes: after {worst.curve.updates[-1]:,} updates, "
            f"its best model misclassifies {100 * error:.3g}% of the rows. They are not separable "
            f"by a margin wider than {worst.margin_bound:.2g}. If they overlap, use the hinge or "
            "logistic loss; if the columns differ in scale or offset, use scale=True.",
            ConvergenceWarning,
        )
