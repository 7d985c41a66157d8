"""Support vector machines, logistic regression and their relatives, as one classifier."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import few_folds
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel import kernel_ridge
from shrinkage._core.kernel.large_kernel import Corrected, Plan
from shrinkage._core.linear.calibration import SOFTMAX, Link, calibrate, calibrate_any_scale
from shrinkage._core.linear.selection import Request
from shrinkage._core.margin import fit as margin
from shrinkage._core.margin import large_margin
from shrinkage._core.margin.fit import RULES, MarginFit, MarginRequest
from shrinkage._core.margin.losses import HINGE, LOGISTIC, LOSSES, PERCEPTRON, SQUARE, Loss
from shrinkage._core.margin.rules import Schedule
from shrinkage._core.margin.solver import MOST_STEPS
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import warn_if_short
from shrinkage._estimators.kernel_ridge import SOLVERS
from shrinkage._estimators.labels import Probabilities, held_out_link
from shrinkage._estimators.machine import SLOW_RULE, MachineModel, warn_if_unseparated
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.strengths import strengths
from shrinkage._estimators.validation_folds import folds_for

# Up to this order, ridge's one factorisation is the quickest way to the square loss's path.
_MOST_FACTORISED = 8000


class MarginClassifier(Probabilities, MachineModel):
    """Minimises Σ wᵢ ℓ(yᵢ f(xᵢ)) + α‖w‖² for each class against the rest, and chooses α itself.

    Probabilities are calibrated on held-out rows. For two classes, the logistic loss gives its own.

    `alphas`, `cv` and `fit_intercept` are as in `Ridge`. `kernel`, `bandwidth`, `degree`, `coef0`
    and `n_landmarks` are as in `KernelRidge`, but the default kernel is linear.

    Parameters
    ----------
    loss : "hinge", "logistic", "exponential", "square" or "perceptron"
        The hinge gives a support vector machine. The perceptron's loss is only a learning rule.
    alpha : "auto", a number, or one number for each class
        The strength: scikit-learn's C is 1/(2α).
    solver : "auto", "exact", "landmarks", "neighbourhoods", "gradient" or "sgd"
        "auto" is exact, except with a kernel on more than 20,000 rows. The last two are plain
        gradient descent with weight decay, on all the rows at once or on one at a time.
    scale : bool
        Standardise the columns inside. `coef_` stays in the original units.
    class_weight : "balanced" or dict, optional
        A weight for each label.
    max_features : int or "auto", optional
        Use only the columns that `rank_features` puts first, ranked afresh inside each fold.
    learning_rate : "auto" or a number
        The first rate of "gradient" and "sgd".
    tol : "auto" or a number
        The duality gap at which to stop. "auto" suits the loss and the solver.
    max_iter : "auto" or int
        The most iterations for one strength.
    random_state : int
        Draws the folds, the landmarks, and the order of the rows for "sgd".

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    coef_, dual_coef_, intercept_ : array
        A linear model has `coef_`. Any other has `dual_coef_`, one for each training row.
    support_ : array
        The positions of the training rows that the model rests on.
    selected_ : array
        With `max_features`: the positions of the columns used.
    history_
        After "gradient" or "sgd": arrays `updates` and `loss`, the objective after each pass.
    n_iter_ : int
        The iterations of the final fit.
    tol_, max_iter_, learning_rate_
        Those that were used. The rate is the least of any class, or None if the solver has none.
    alpha_, bandwidth_, solver_, n_landmarks_, path_, certificate_
        As in `KernelRidge`. The perceptron's loss has no certificate.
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

    @matching_rows
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit, holding out `cv`'s folds, else whole `groups`, else single rows or random folds."""
        everything, rows, y, kept = self._training_rows(X, y, sample_weight)
        folds = folds_for(rows, self.cv, y, groups, kept, classifier=True)
        loss = LOSSES[settings.one_of("loss", self.loss, LOSSES)]
        solver, plan = self._solver(loss, rows)
        strength = Request(*strengths(self.alpha, self.alphas, rows.Y.shape[1]), folds=folds)
        seed, counts = settings.seed(self.random_state), self._feature_counts(rows.X.shape[1])
        kernel = partial(self._make_kernel, request=Request(folds=folds), scale=self._scales)
        request = MarginRequest(
            loss,
            strength,
            solver,
            self._schedule(loss, solver, plan, seed),
            seed,
            self._scales,
            None if self._is("linear") else kernel,
            counts,
            kept,
        )
        fit = self._solve(rows, request, plan)
        self._link = self._calibrated(fit, rows, loss)
        self.solver_ = solver if solver in RULES else "exact" if plan is None else "landmarks"
        if isinstance(fit.machine.predictor, Corrected):
            self.solver_ = "neighbourhoods"
        self.tol_, self.max_iter_ = request.schedule.tolerance, self._most_steps or MOST_STEPS
        self.learning_rate_ = min((float(run.rate or 0) for run in fit.runs), default=None)
        self.n_landmarks_ = plan and min(plan.landmarks, len(rows))
        self._keep(fit, kept, everything)
        if fit.certificate is None:
            warn_if_unseparated(fit.runs)
        else:
            remedy = "Use a larger alpha or max_iter, or scale=True."
            warn_if_short(fit.certificate, SLOW_RULE if fit.runs else remedy)
        return self

    def _solve(self, rows: Rows, request: MarginRequest, plan: Plan | None) -> MarginFit:
        if self._suits_ridge(rows, request, plan):
            return margin.fit_square(rows, request)
        if (folds := request.strength.folds) and self.cv is None:
            request = replace(request, strength=replace(request.strength, folds=few_folds(folds)))
        if plan is not None:
            return large_margin.fit_large_margin(rows, request, plan)
        if request.loss is PERCEPTRON:
            return margin.fit_perceptron_loss(rows, request)
        return margin.fit_margin(rows, request)

    @property
    def _separates(self) -> bool:
        return self.loss == PERCEPTRON.name

    def _solver(self, loss: Loss, rows: Rows) -> tuple[str, Plan | None]:
        """The plan is None unless the kernel matrix is to be avoided."""
        solver = settings.one_of("solver", self.solver, (*SOLVERS, *RULES))
        landmarks = settings.unless_auto("n_landmarks", self.n_landmarks, settings.whole_number)
        if loss is PERCEPTRON:
            if solver not in ("auto", *RULES) or self.alphas is not None or self.max_features:
                raise InputError(
                    "The perceptron loss is least at w = 0, so it is only a learning rule: use "
                    'solver="sgd" or "gradient", without alphas or max_features.'
                )
            return "sgd" if solver == "auto" else solver, None
        whole = self._is("linear") or self._precomputed or large_margin.suits_exact(len(rows))
        if solver in ("exact", *RULES) or (solver == "auto" and whole):
            return solver, None
        self._require_rows(f"solver={solver!r}")
        if self._is("linear"):
            raise InputError(
                f'solver={solver!r} is for kernels. A linear model of any size takes "auto".'
            )
        plan = large_margin.plan_for(len(rows), rows.X.shape[1], solver)
        return solver, replace(plan, landmarks=landmarks or plan.landmarks)

    def _schedule(self, loss: Loss, solver: str, plan: Plan | None, seed: int) -> Schedule:
        tolerance = 1e-6 if loss is HINGE or solver == "sgd" else 1e-8
        if loss is HINGE and solver in RULES:
            tolerance = 1e-3
        elif plan is not None:
            tolerance = large_margin.TOLERANCE
        tolerance = settings.unless_auto("tol", self.tol, settings.number) or tolerance
        rate = settings.unless_auto("learning_rate", self.learning_rate, settings.number)
        return Schedule(tolerance, self._most_steps, seed, rate)

    def _feature_counts(self, columns: int) -> list[int]:
        if self.max_features is None:
            return []
        self._require_rows("max_features")
        if count := settings.unless_auto("max_features", self.max_features, settings.whole_number):
            return [min(count, columns)]
        counts = np.geomspace(1, columns, int(np.log(columns)) + 2).round().astype(int)
        return np.unique(counts).tolist()

    def _suits_ridge(self, rows: Rows, request: MarginRequest, plan: Plan | None) -> bool:
        if request.loss is not SQUARE or plan or request.counts or request.solver in RULES:
            return False
        if request.kernel is None:
            return bool(min(rows.X.shape) <= _MOST_FACTORISED)
        return kernel_ridge.suits_exact(rows, request.strength, _MOST_FACTORISED)

    def _calibrated(self, fit: MarginFit, rows: Rows, loss: Loss) -> Link:
        if fit.held_out is None or (loss is LOGISTIC and self._flat):
            return SOFTMAX
        method = calibrate if loss is SQUARE else calibrate_any_scale
        return held_out_link(method, rows, *fit.held_out)

    def _keep(self, fit: MarginFit, kept: Host, everything: Rows) -> None:
        self._keep_dual(fit.machine.dual, kept, len(everything), everything.X.dtype)
        self.support_ = kept[fit.support]
        self.alpha_ = fit.alpha if np.size(self.alpha) > 1 else float(fit.alpha[0])
        if fit.runs:
            self._keep_history(fit.runs)
        if fit.certificate is not None:
            self.certificate_, self.n_iter_ = fit.certificate, fit.certificate.iterations
        if fit.path is not None:
            self.path_ = fit.path
        if fit.selected is not None:
            self.selected_ = fit.selected
        self._adopt(fit.machine, fit.kernel, everything.X.dtype, fit.selected)
