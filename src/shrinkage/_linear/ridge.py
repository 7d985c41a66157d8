"""The ridge estimators, and what they share with kernel ridge.

A fit reads its options as an `AlphaSearch`, calls `ridge_solver.fit_ridge`, and sets the fitted
attributes. The held-out residuals then calibrate prediction intervals or class probabilities.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import stdtrit
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._base.calibration import Calibration, Intervals, calibrate, calibrate_decisions
from shrinkage._base.certificate import Certificate
from shrinkage._base.estimator import (
    Classifier,
    Estimator,
    TrainingSet,
    clear_fitted,
    fit_method,
    predictor_of,
    r2,
    rowwise,
    set_fitted,
    shaped,
)
from shrinkage._base.losses import RegressionLoss
from shrinkage._base.predictors import LinearFunction
from shrinkage._base.validation import (
    alpha_per_target,
    check_coverage,
    flag,
    is_auto,
    matching_rows,
    number,
    one_of,
    warn_if_inaccurate,
    warn_if_not_converged,
    whole_number,
)
from shrinkage._data.dataset import Dataset, QRFactor, update_qr_factor
from shrinkage._data.folds import Fold, HeldOut, merge_folds
from shrinkage._data.partitions import MAX_FOLD_IDS, AnyDataset, DistributedDataset
from shrinkage._linear.distributed import DistributedChoice, fit_distributed, validation_sample
from shrinkage._linear.factorisation import has_room
from shrinkage._linear.glm import fit_glm
from shrinkage._linear.glm_estimator import (
    SquaredOnlyMethod,
    check_takes_exposure,
    fit_loss,
    fitted_response,
    is_squared,
    loss_of,
    new_inputs,
    response_of,
    squared_only,
    training_inputs,
    with_loss_tags,
)
from shrinkage._linear.glm_path import GlmFit
from shrinkage._linear.polynomial import PolynomialFunction, fit_polynomial
from shrinkage._linear.ridge_solver import (
    IsotropicPosterior,
    LinearPosterior,
    RidgeFit,
    fit_ridge,
    fit_summary,
)
from shrinkage._linear.selection import AlphaChoice, AlphaSearch
from shrinkage._linear.sparse_ridge import enough_folds, fit_sparse_ridge
from shrinkage._utils.arrays import (
    CPU,
    Array,
    arrays_to_numpy,
    as_float64,
    from_numpy,
    namespace,
    on_cluster,
    take,
    to_numpy,
    using_device,
)
from shrinkage._utils.errors import InputError, warn

CRITERIA = ("loo", "gcv", "evidence")
SOLVERS = ("auto", "exact", "iterative")
# Rule of thumb: up to this shorter side, exact leave-one-out on sparse rows takes a few seconds.
_MOST_EXACT_SPARSE = 2000
# The mean leverage is then under 1%, and so is what a duplicate does to a row's held-out error.
_ROWS_PER_COLUMN = 100

# The training rows, and the residuals of those that were held out.
Validation: TypeAlias = tuple[Dataset, HeldOut | None]


class LeastSquaresRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """A regressor with standard deviations and intervals. A subclass gives `_fit` and `_std`."""

    score = r2

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model, and choose every parameter that is "auto".

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The training rows. They are not changed.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts. A weight of 0 drops a row, and a whole number repeats it.
        groups : array of shape (n_samples,), optional
            Rows with the same label are held out together, instead of one row at a time.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._calibrate(*self._fit(self._training_set(X, y, sample_weight, groups)))
        return self

    @rowwise
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to predict.
        return_std : bool
            Also give the posterior predictive standard deviations, which include the noise.

        Returns
        -------
        predictions : array of shape (n_samples,) or (n_samples, n_targets)
            With a column for each target if the training y had columns.
        std : array of the same shape
            Only with `return_std`.
        """
        X = self._read(X)
        predictions = shaped(self._scores(X), self._flat, X.dtype)
        if return_std:
            return predictions, shaped(self._std(X), self._flat, X.dtype)
        return predictions

    @rowwise
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Predict bounds on the targets, from the held-out residuals of the training rows.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to predict.
        coverage : float
            The share of new rows whose target should lie within the bounds.

        Returns
        -------
        lower, upper : arrays shaped like the predictions
            Neither is negative if no training target was.
        """
        X, coverage = self._read(X), check_coverage(coverage)
        predictions = self._scores(X)
        half = self._half_widths(X, predictions, coverage)
        xp, floors = (
            namespace(predictions),
            from_numpy(np.where(self._non_negative, 0, -np.inf), half),
        )
        lower, upper = (xp.maximum(predictions + sign * half, floors) for sign in (-1, 1))
        return shaped(lower, self._flat, X.dtype), shaped(upper, self._flat, X.dtype)

    def _calibrate(self, rows: Dataset, held_out: HeldOut | None) -> None:
        self._intervals, self._non_negative = None, (to_numpy(rows.Y) >= 0).all(axis=0)
        if held_out is not None:
            weights = None if rows.weights is None else rows.weights[held_out.positions]
            self._intervals = Intervals.of(held_out.residuals, weights)

    def _half_widths(self, X: Array, predictions: Array, coverage: float) -> Array:
        if self._intervals is None:
            raise InputError("Intervals need a model fitted on at least two rows.")
        return from_numpy(self._intervals.half_widths(to_numpy(predictions), coverage), predictions)

    def _std(self, X: Array) -> Array:
        raise NotImplementedError


# The next four are methods of `Ridge` and `KernelRidge`, which take a `loss`. For any but "squared"
# they call the estimator's `_fit_loss`, and `glm_estimator` does the rest.


@fit_method
def fit_with_loss(
    self: Any, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, exposure: Any = None
) -> Any:
    """Fit the model, and choose every parameter that is "auto".

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The training rows. They are not changed.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their targets. Only the squared loss takes several.
    sample_weight : array of shape (n_samples,), optional
        How much each row counts. A weight of 0 drops a row, and a whole number repeats it.
    groups : array of shape (n_samples,), optional
        Rows with the same label are held out together, instead of one row at a time.
    exposure : array of shape (n_samples,) or the name of a column, optional
        What the expected target is proportional to, such as the years insured. It needs a loss
        with a log link. A named column is not used as a feature.

    Returns
    -------
    self
        The fitted estimator.
    """
    clear_fitted(self)
    loss = loss_of(self)
    if is_squared(self):
        check_takes_exposure(loss.name, exposure)
        self._calibrate(*self._fit(self._training_set(X, y, sample_weight, groups)))
        return self
    if on_cluster(X):
        raise squared_only("A fit on a cluster", loss.name, "Load the rows into memory.")
    for stale in ("_posterior", "_intervals"):
        vars(self).pop(stale, None)
    X, y, values = training_inputs(arrays_to_numpy(X), y, exposure, loss)
    with using_device(CPU):
        data = self._training_set(X, y, sample_weight, groups)
        fit = fit_loss(self, data, loss, values, self._fit_loss)
    self._response = fitted_response(data, fit, exposure)
    self._non_negative = (data.rows.Y >= 0).all(axis=0)
    return self


def predict_with_loss(self: Any, X: Any, return_std: bool = False, exposure: Any = None) -> Any:
    """Predict the targets.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows to predict.
    return_std : bool
        Also give the posterior predictive standard deviations, which include the noise. Only the
        squared loss has them.
    exposure : number, array of shape (n_samples,) or the name of a column, optional
        For a model fitted with one. By default it is the column that `fit` was given the name of,
        or else 1, which predicts a rate.

    Returns
    -------
    predictions : array of shape (n_samples,) or (n_samples, n_targets)
        With a column for each target if the training y had columns.
    std : array of the same shape
        Only with `return_std`.
    """
    if _is_least_squares(self, X, exposure):
        return LeastSquaresRegressor.predict(self, X, return_std)
    if return_std:
        raise squared_only("return_std", self._response.loss, "Use predict_interval.")
    return _glm_answer(self, X, exposure, None)


def predict_interval_with_loss(
    self: Any, X: Any, coverage: float = 0.9, exposure: Any = None
) -> tuple[Array, Array]:
    """Predict bounds on the targets, from the held-out residuals of the training rows.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows to predict.
    coverage : float
        The share of new rows whose target should lie within the bounds.
    exposure : number, array of shape (n_samples,) or the name of a column, optional
        As in `predict`.

    Returns
    -------
    lower, upper : arrays shaped like the predictions
        Neither is negative if no training target was.
    """
    if _is_least_squares(self, X, exposure):
        return LeastSquaresRegressor.predict_interval(self, X, coverage)
    return _glm_answer(self, X, exposure, check_coverage(coverage))


@matching_rows
def score_with_loss(
    self: Any, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None
) -> float:
    """The coefficient of determination, R², averaged over the targets, whatever the loss.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows to predict.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their true targets.
    sample_weight : array of shape (n_samples,), optional
        How much each row counts.
    exposure : array of shape (n_samples,) or the name of a column, optional
        As in `predict`, but required if `fit` was given a value for each row.

    Returns
    -------
    float
        1 for exact predictions, and 0 for those no better than the mean of y.
    """
    if exposure is not None:
        predictions = to_numpy(self.predict(X, exposure=exposure))
        return float(r2_score(y, predictions, sample_weight=sample_weight))
    if (response := response_of(self)) and response.has_exposure and not response.exposure_column:
        raise InputError(
            "The model was fitted with an exposure, so score needs exposure= too. In a search or "
            "a pipeline, put it in a column of X and give fit that column's name."
        )
    return r2(self, X, y, sample_weight)


def _is_least_squares(model: Any, X: Any, exposure: Any) -> bool:
    """Whether the fit had the squared loss. Also refuses an exposure that cannot apply."""
    response = response_of(model)
    if exposure is not None:
        check_is_fitted(model)
        check_takes_exposure(response.loss if response else "squared", exposure)
    if on_cluster(X) and response and response.has_exposure:
        raise InputError("A model with an exposure predicts rows in memory, not on a cluster.")
    return response is None


@matching_rows
@rowwise
def _glm_answer(model: Any, X: Any, exposure: Any, coverage: float | None) -> Any:
    """The means, or with a `coverage` the lower and upper bounds."""
    response = model._response
    X, exposure = new_inputs(model, response, X, exposure, model._read)
    mean = response.mean(model._scores(X), exposure)
    if coverage is None:
        return shaped(mean, True, X.dtype)
    if response.intervals is None:
        raise InputError("Intervals need a model fitted on at least two rows.")
    bounds, floor = (
        response.intervals.bounds(mean, coverage),
        np.where(model._non_negative, 0, -np.inf),
    )
    return tuple(shaped(np.maximum(bound, floor), True, X.dtype) for bound in bounds)


class Ridge(LeastSquaresRegressor):
    """Linear regression with the penalty α‖W‖², which chooses α itself.

    Parameters
    ----------
    alpha : "auto", a number, or one number for each target
        The regularisation strength. 0 gives the pseudo-inverse.
    alphas : sequence of numbers, optional
        The alphas to search, instead of a range taken from the data's spectrum.
    criterion : "loo", "gcv" or "evidence"
        Exact leave-one-out error, generalised cross-validation, or the marginal likelihood.
    cv : number of folds, splitter or list of splits, optional
        Hold out these folds instead of single rows.
    per_target : bool
        Choose an alpha for each target.
    fit_intercept : bool
        The intercept is never penalised.
    scale : bool
        Standardise the columns inside. `coef_` stays in the original units.
    max_norm : number, optional
        Instead of `alpha`: a bound on ‖W‖.
    degrees_of_freedom : number, optional
        Instead of `alpha`: the effective number of coefficients.
    solver : "auto", "exact" or "iterative"
        "exact" factorises the rows. "iterative" is conjugate gradients on sparse rows, with folds
        in place of leave-one-out. "auto" takes it for over 2,000 sparse rows and columns.
    loss : "squared", "poisson", "gamma", "tweedie" or "huber"
        Poisson suits counts, gamma positive amounts, and Tweedie amounts that may be 0. Those three
        predict exp(b + xW). Huber's loss resists outlying targets. All four take one target, and
        none of `criterion`, `max_norm` and `degrees_of_freedom`.
    tweedie_power : number between 1 and 2, optional
        For the Tweedie loss: the variance is proportional to this power of the mean. By default it
        is estimated.
    huber_threshold : number, optional
        For Huber's loss: the residual, in the units of y, beyond which it grows linearly. By
        default it is estimated.

    Attributes
    ----------
    coef_, intercept_ : array
        In the units of X. With several targets, `coef_` is targets × inputs.
    alpha_ : number, or one for each target
        The alpha that was used.
    loo_residuals_ : array, shaped like y
        Each row's error when it is held out. Unless the loss is squared it is approximate, or
        comes from the folds if there are any. The iterative solver's comes from its folds, and is
        NaN in a row that they do not hold out.
    solver_ : str
        With the squared loss, the solver that was used.
    tweedie_power_, huber_threshold_ : number
        With that loss, the value that was used.
    path_
        After a search: the `alphas` tried, and the held-out `loss` of each.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import Ridge
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3))
    >>> y = X @ [1.0, 2.0, 3.0] + rng.normal(scale=0.1, size=200)
    >>> model = Ridge().fit(X, y)
    >>> model.coef_.round(1)
    array([1., 2., 3.])
    >>> np.round(model.predict_interval([[1.0, 1.0, 1.0]], coverage=0.9), 1).ravel()
    array([5.8, 6.2])
    >>> years = rng.uniform(1, 100, size=200)
    >>> claims = rng.poisson(years * np.exp(0.5 * X[:, 0]))
    >>> model = Ridge(loss="poisson").fit(X, claims, exposure=years)
    >>> model.predict([[0.0, 0.0, 0.0], [2.0, 0.0, 0.0]], exposure=10).round()
    array([10., 27.])

    References
    ----------
    scikit-learn, "RidgeCV", for ridge with leave-one-out cross-validation.
    https://scikit-learn.org/stable/modules/generated/sklearn.linear_model.RidgeCV.html
    """

    _portable = True
    _posterior: LinearPosterior | IsotropicPosterior
    fit, score = fit_with_loss, score_with_loss
    predict, predict_interval = predict_with_loss, predict_interval_with_loss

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
        solver: str = "auto",
        loss: str = "squared",
        tweedie_power: float | None = None,
        huber_threshold: float | None = None,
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
        self.solver = solver
        self.loss = loss
        self.tweedie_power = tweedie_power
        self.huber_threshold = huber_threshold

    def __sklearn_tags__(self) -> Tags:
        return with_loss_tags(self, super().__sklearn_tags__())

    @SquaredOnlyMethod
    @fit_method
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. No rows are kept, so GCV chooses alpha.

        It needs the squared loss.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The further rows.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts. A weight of 0 drops a row, and a whole number repeats it.

        Returns
        -------
        self
            The updated estimator.
        """
        before = self._non_negative if self.__sklearn_is_fitted__() else True
        if batch := self._batch(X, y, sample_weight):
            _add_batch(self, batch)
            self._calibrate(batch.all_rows, None)
            self._non_negative = self._non_negative & before
        return self

    def _fit(self, data: TrainingSet) -> Validation:
        return _fit_linear(self, data)

    def _fit_loss(self, data: TrainingSet, loss: RegressionLoss, offset: NDArray | None) -> GlmFit:
        for name, default in (
            ("criterion", "loo"),
            ("max_norm", None),
            ("degrees_of_freedom", None),
        ):
            if (value := getattr(self, name)) != default:
                raise squared_only(f"{name}={value!r}", loss.name, "Use alpha or alphas.")
        if one_of("solver", self.solver, SOLVERS) == "iterative":
            raise squared_only("solver='iterative'", loss.name, "Leave it out.")
        search = alpha_search(self, 1, _folds(self, data))
        fit = fit_glm(data.rows, loss, offset, search, flag("scale", self.scale))
        self._model = LinearFunction(fit.coef, fit.intercept)
        self.coef_, self.intercept_ = data.by_target(fit.coef), data.shaped(fit.intercept)
        return fit

    def _std(self, X: Array) -> Array:
        return self._posterior.std(X)

    def _half_widths(self, X: Array, predictions: Array, coverage: float) -> Array:
        """After `partial_fit` there are no held-out residuals, so Student's t is used."""
        dof = self._posterior.residual_dof
        if self._intervals is not None or dof.min() < 1:
            return super()._half_widths(X, predictions, coverage)
        return self._std(X) * from_numpy(stdtrit(dof, (1 + coverage) / 2), X)


class RidgeClassifier(Classifier):
    """`Ridge` on class labels coded as ±1, with probabilities calibrated on held-out rows.

    `alpha`, `alphas`, `criterion`, `cv`, `per_target`, `fit_intercept`, `scale`, `max_norm`,
    `degrees_of_freedom` and `solver` are as in `Ridge`.

    Parameters
    ----------
    class_weight : "balanced" or dict, optional
        A weight for each label.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    coef_, intercept_, alpha_, loo_residuals_, solver_, path_, certificate_
        As in `Ridge`, with one target for two classes and otherwise one for each.

    Examples
    --------
    >>> from shrinkage import RidgeClassifier
    >>> X, y = [[0.0], [1.0], [2.0], [7.0], [8.0], [9.0]], ["low"] * 3 + ["high"] * 3
    >>> RidgeClassifier().fit(X, y).predict([[1.5], [7.5]]).tolist()
    ['low', 'high']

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
        criterion: str = "loo",
        cv: Any = None,
        per_target: bool = False,
        fit_intercept: bool = True,
        scale: bool = False,
        max_norm: float | None = None,
        degrees_of_freedom: float | None = None,
        solver: str = "auto",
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
        self.solver = solver
        self.class_weight = class_weight

    @fit_method
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. No rows are kept, so probabilities are not calibrated.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The further rows.
        y : array of shape (n_samples,)
            Their classes.
        classes : array, optional
            Every class that will occur. The first call needs it, unless its y has them all.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts. A weight of 0 drops a row, and a whole number repeats it.

        Returns
        -------
        self
            The updated estimator.
        """
        if batch := self._batch(X, y, sample_weight, classes):
            _add_batch(self, batch)
            self._calibration = Calibration()
        return self

    def _fit(self, data: TrainingSet) -> None:
        self._calibration = probability_calibration(*_fit_linear(self, data))


class PolynomialRegression(LeastSquaresRegressor):
    """A polynomial in all the inputs, which chooses its own degree and alpha.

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

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import PolynomialRegression
    >>> x = np.linspace(-2, 2, 50)
    >>> model = PolynomialRegression().fit(x[:, None], 1 + 2 * x - 3 * x**2)
    >>> model.degree_, model.coef_.round(2)
    (2, array([ 2., -3.]))

    References
    ----------
    NumPy, "numpy.polynomial.legendre.legfit", for least squares in the Legendre basis.
    https://numpy.org/devdocs/reference/generated/numpy.polynomial.legendre.legfit.html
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

    def _fit(self, data: TrainingSet) -> Validation:
        rows = replace(data.rows, X=as_float64(data.rows.X))
        search = alpha_search(self, data.n_targets, data.folds(self.cv))
        degree = None if is_auto(self.degree) else whole_number("degree", self.degree)
        basis, fit = fit_polynomial(rows, search, degree, flag("scale", self.scale))
        self._model = PolynomialFunction(basis, LinearFunction(fit.coef, fit.intercept))
        self._posterior = fit.posterior
        coef, intercept = basis.to_powers(fit.coef, fit.intercept)
        self.coef_, self.intercept_ = data.by_target(coef), data.shaped(intercept)
        self.powers_, self.degree_ = basis.powers.astype(int), int(basis.powers.max())
        keep_choice(self, data.flat, fit.choice, fit.certificate)
        return keep_residuals(self, data, search, fit.choice)

    def _std(self, X: Array) -> Array:
        return self._posterior.std(self._model.basis.features(X))


def _folds(model: Any, data: TrainingSet) -> list[Fold] | None:
    duplicates_leak = (
        model.criterion == "loo" and len(data.rows) < _ROWS_PER_COLUMN * data.rows.width
    )
    return data.folds(model.cv, duplicates_leak)


def _fit_linear(model: Any, data: TrainingSet) -> Validation:
    """The fit of `Ridge` and `RidgeClassifier`."""
    search = _linear_search(model, data.n_targets, _folds(model, data))
    scale, result = flag("scale", model.scale), None
    if _iterates(model, data.rows, search):
        fit = fit_sparse_ridge(
            data.rows, replace(search, folds=_few_folds(model, data, search)), scale
        )
        # Where columns are too nearly dependent for iteration, a factorisation still succeeds.
        if not fit.certificate.converged and model.solver == "auto" and has_room(data.rows):
            fit = fit_ridge(data.rows, search, scale)
    elif data.is_distributed:
        fit, result = fit_distributed(_in_few_folds(data.rows, search.folds), search, scale)
    else:
        fit = fit_ridge(data.rows, search, scale)
    _keep_linear(model, data, fit)
    return keep_residuals(model, data, search, result or fit.choice)


def _iterates(model: Any, rows: AnyDataset, search: AlphaSearch) -> bool:
    """Whether the iterative solver is to be used. Refuses what neither solver can do."""
    solver = one_of("solver", model.solver, SOLVERS)
    in_reach = isinstance(rows, Dataset) and sparse.issparse(rows.X) and len(rows) > 1
    if solver == "iterative" and not in_reach:
        raise InputError("solver='iterative' needs a sparse X in memory, with two rows or more.")
    if solver == "exact" or not in_reach:
        return False
    if solver == "auto" and min(len(rows), rows.width) <= _MOST_EXACT_SPARSE:
        return False
    given = search.alphas if search.alpha is None else search.alpha
    needs_spectrum = {
        "An alpha of 0": given is not None and not given.all(),
        f"criterion={search.criterion!r}": search.is_search and search.criterion != "loo",
        "max_norm": search.max_norm is not None,
        "degrees_of_freedom": search.degrees_of_freedom is not None,
    }
    option = next((name for name, is_set in needs_spectrum.items() if is_set), None)
    if option and (solver == "iterative" or not has_room(rows)):
        reason = f"{len(rows):,} rows × {rows.width:,} columns are too many for it"
        raise InputError(
            f"{option} needs the exact solver, but "
            f"{'solver is set to iterative' if solver == 'iterative' else reason}. "
            "Leave it out, or give an alpha above 0."
        )
    return option is None


def _few_folds(model: Any, data: TrainingSet, search: AlphaSearch) -> list[Fold]:
    """For the iterative solver, which fits each fold anew."""
    if model.cv is None and data.groups is None:
        return enough_folds(search, len(data.rows))
    return merge_folds(search.folds or [])


def _add_batch(model: Any, batch: TrainingSet) -> None:
    """Merge the batch into the QR factor of all earlier rows, and solve again."""
    earlier = None
    if model.__sklearn_is_fitted__():
        earlier = model._summary or model._posterior.summary()
        shape = earlier.rotated.shape[1], earlier.stats.intercept
        if shape != (batch.n_targets, batch.rows.intercept):
            raise InputError("The number of targets and fit_intercept cannot change in a batch.")
    search, summary = (
        _linear_search(model, batch.n_targets, None),
        update_qr_factor(earlier, batch.rows),
    )
    fit = fit_summary(summary, search, flag("scale", model.scale))
    for stale in ("loo_residuals_", "path_", "_target_fingerprint"):
        vars(model).pop(stale, None)
    _keep_linear(model, batch, fit, summary)


def alpha_search(model: Any, targets: int, folds: list[Fold] | None) -> AlphaSearch:
    """From the parameters that every estimator here has."""
    alpha, alphas = alpha_per_target(model.alpha, model.alphas, targets)
    per_target = flag("per_target", getattr(model, "per_target", False))
    return AlphaSearch(alpha, alphas, per_target=per_target, folds=folds)


def _linear_search(model: Any, targets: int, folds: list[Fold] | None) -> AlphaSearch:
    search = alpha_search(model, targets, folds)
    criterion = one_of("criterion", model.criterion, CRITERIA)
    if folds and criterion != "loo":
        raise InputError(f"criterion={criterion!r} holds no rows out: drop it, or cv and groups.")
    limits: dict[str, Any] = {
        name: number(name, value)
        for name in ("max_norm", "degrees_of_freedom")
        if (value := getattr(model, name)) is not None
    }
    if len(limits) + (search.alpha is not None) + (search.alphas is not None) > 1:
        raise InputError("Give only one of alpha, alphas, max_norm and degrees_of_freedom.")
    return replace(search, criterion=criterion, **limits)


def _in_few_folds(rows: DistributedDataset, folds: Sequence[Fold] | None) -> DistributedDataset:
    if not folds:
        return rows
    if len(joined := merge_folds(folds, MAX_FOLD_IDS)) < len(folds):
        warn(
            f"On a cluster each fold needs its own QR factor, so these {len(folds):,} were "
            f"joined into {len(joined)}. The chosen alpha may differ from that in memory."
        )
    return rows.with_folds(joined)


def _keep_linear(
    model: Any, data: TrainingSet, fit: RidgeFit, summary: QRFactor | None = None
) -> None:
    model._model = LinearFunction(fit.coef, fit.intercept)
    model._posterior, model._summary = fit.posterior, summary
    layout = replace(data, flat=False) if data.classes else data
    model.coef_, model.intercept_ = layout.by_target(fit.coef), layout.shaped(fit.intercept)
    model.solver_ = "exact" if isinstance(fit.posterior, LinearPosterior) else "iterative"
    keep_choice(model, data.flat, fit.choice, fit.certificate)


def keep_choice(model: Any, flat: bool, choice: AlphaChoice, certificate: Certificate) -> None:
    several = not flat and (getattr(model, "per_target", False) or np.size(model.alpha) > 1)
    alpha = choice.alpha if several else float(choice.alpha[0])
    set_fitted(model, alpha_=alpha, path_=choice.path, certificate_=certificate)
    if getattr(model, "solver_", None) == "iterative":
        warn_if_not_converged(certificate, "Use a larger alpha, or solver='exact'.")
    else:
        warn_if_inaccurate(certificate)


def keep_residuals(
    model: Any, data: TrainingSet, search: AlphaSearch, result: AlphaChoice | DistributedChoice
) -> Validation:
    """Sets `loo_residuals_`. A row of weight 0 was not trained on, so it gets its own residual."""
    predictor = predictor_of(model)

    def residuals_of(rows: Dataset) -> Array:
        return rows.Y - predictor.predict(rows.X)

    if isinstance(result, DistributedChoice):
        sample = result.sample or validation_sample(result.rows, result.held_out)
        each = result.rows.partitions.map(result.left_out)
        model.loo_residuals_ = data.shaped(data.all_rows.each_row(each, residuals_of))
        return sample, HeldOut(np.arange(len(sample)), sample.X)
    residuals, held = result.loo_residuals, result.held_out
    if residuals is None and held:  # The iterative solver has only its folds' residuals.
        residuals = np.full(data.rows.Y.shape, np.nan)
        residuals[held.positions] = held.residuals
    elif search.folds and held and model.cv is None and data.groups is None:
        # The folds only join duplicates, and are what leaving one out means here.
        residuals = take(held.residuals, np.argsort(held.positions))
    if data.rows is not data.all_rows:
        of_all = np.array(to_numpy(residuals_of(data.all_rows)))
        of_all[data.kept] = to_numpy(residuals)
        residuals = from_numpy(of_all, data.rows.X)
    model.loo_residuals_ = data.shaped(residuals)
    return arrays_to_numpy((replace(data.rows, X=None), held))


def probability_calibration(rows: Dataset, held_out: HeldOut | None) -> Calibration:
    if held_out is None:
        return Calibration()
    decisions = rows.Y[held_out.positions] - held_out.residuals
    return calibrate_decisions(calibrate, rows, held_out.positions, decisions)


def never_negative(model: Any) -> Any:
    """For each target, whether the model knows that none of its training values was negative."""
    return getattr(model, "_non_negative", False)
