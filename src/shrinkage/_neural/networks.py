"""The networks that predict numbers or classes, and what they share with the autoencoders."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from shrinkage._base.calibration import calibrate_any_scale, calibrate_decisions
from shrinkage._base.estimator import Classifier, Regressor, TrainingSet, set_fitted, shaped
from shrinkage._base.losses import LOSSES
from shrinkage._base.validation import (
    flag,
    is_auto,
    number,
    one_of,
    path_options,
    seed,
    shared_alpha,
    unless_auto,
    warn_if_not_converged,
    whole_number,
)
from shrinkage._data.folds import HeldOut, merge_folds
from shrinkage._neural import require_torch
from shrinkage._neural.architecture import ACTIVATIONS
from shrinkage._neural.convex_program import fit_convex_network
from shrinkage._neural.fitting import fit_predictor
from shrinkage._neural.training import NetworkFit, TrainingCurve, TrainingPlan
from shrinkage._utils.arrays import Array, as_float64
from shrinkage._utils.errors import InputError, warn

REGRESSION_LOSSES = ("l2", "l1")


def torch_module(model: Any) -> Any:
    """The torch module, scaling included: a float32 copy on the CPU, made on first use."""
    check_is_fitted(model)
    return model._model.module


class NetworkRegressor(Regressor):
    """A dense network that starts from ridge regression, and is trained with early stopping.

    It minimises Σ loss + (α/2) Σ‖W‖² on standardised columns and targets.

    Parameters
    ----------
    hidden : "auto" or sequence of int
        The sizes of the hidden layers.
    activation : "relu", "gelu" or "linear"
        That of the hidden layers.
    loss : "l2" or "l1"
        Half the squared error, or the absolute error, which outliers sway less.
    alpha : "auto" or a number
        The weight decay α. "auto" tries a few values, if the rows are few enough.
    alphas : sequence of numbers, optional
        The values of alpha to try instead.
    epochs : "auto" or int
        The most passes over the rows.
    learning_rate : "auto" or a number
        Adam's highest learning rate.
    batch_size : "auto" or int
        The rows in each step.
    cv : number of folds, splitter or list of splits, optional
        Its last fold gives the validation rows, instead of a random sample.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if there is one.
    random_state : int, RandomState or None
        Draws the validation rows, the initial weights and the batches.

    Attributes
    ----------
    history_
        The learning curves: arrays `epochs`, `loss` and `validation`, and the position `best` of
        the weights that were kept.
    hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_
        The values that were used.
    path_
        After a search: the `alphas` tried, and the validation `loss` of each.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import NetworkRegressor
    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> y = np.abs(X[:, 0]) + X[:, 1]
    >>> model = NetworkRegressor(hidden=(32,), alpha=0.01, epochs=40).fit(X[:250], y[:250])
    >>> model.score(X[250:], y[250:]) > 0.98
    True

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, 2014.
    """

    _sparse_format = False
    module_ = property(torch_module)

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        activation: str = "relu",
        loss: str = "l2",
        alpha: Any = "auto",
        alphas: Any = None,
        epochs: Any = "auto",
        learning_rate: Any = "auto",
        batch_size: Any = "auto",
        cv: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.loss = loss
        self.alpha = alpha
        self.alphas = alphas
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.cv = cv
        self.device = device
        self.random_state = random_state

    def _fit(self, data: TrainingSet) -> None:
        _fit_predictor(self, data, training_plan(self, REGRESSION_LOSSES))

    def _scores(self, X: Array) -> Array:
        return self._model.predict(as_float64(X))


class NetworkClassifier(Classifier):
    """A dense network for classes, with probabilities calibrated on its validation rows.

    `hidden`, `activation`, `alpha`, `alphas`, `epochs`, `learning_rate`, `batch_size`, `cv`,
    `device` and `random_state` are as in `NetworkRegressor`.

    Parameters
    ----------
    loss : "logistic", "hinge", "square", "exponential" or "perceptron"
        With more than two classes, "logistic" is the softmax loss. The others are one-vs-rest.
    input_noise : "auto" or a number
        The standard deviation of Gaussian noise that is added to the standardised columns in
        training. "auto" tries as much as stops the overfitting, as part of the search for alpha.
        It is 0 if `alpha` or `alphas` is given.
    class_weight : "balanced" or dict, optional
        A weight for each class.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    input_noise_ : float
        The noise with which the weights were last trained.
    history_, hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_, path_
        As in `NetworkRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import NetworkClassifier
    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> y = np.where(np.hypot(X[:, 0], X[:, 1]) < 1.2, "inside", "outside")
    >>> model = NetworkClassifier(hidden=(32,), alpha=0.01, epochs=30).fit(X, y)
    >>> model.predict([[0, 0], [2, 2]]).tolist()
    ['inside', 'outside']

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, 2014.

    Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks", ICML 2017.
    """

    _sparse_format = False
    module_ = property(torch_module)

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        activation: str = "relu",
        loss: str = "logistic",
        input_noise: Any = "auto",
        alpha: Any = "auto",
        alphas: Any = None,
        epochs: Any = "auto",
        learning_rate: Any = "auto",
        batch_size: Any = "auto",
        cv: Any = None,
        class_weight: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.loss = loss
        self.input_noise = input_noise
        self.alpha = alpha
        self.alphas = alphas
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.cv = cv
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    def _fit(self, data: TrainingSet) -> None:
        noise = unless_auto("input_noise", self.input_noise, partial(number, zero=True))
        plan = replace(training_plan(self, LOSSES), input_noise=noise)
        fit, held_out = _fit_predictor(self, data, plan)
        rows, self.input_noise_ = data.rows, fit.input_noise
        decisions = rows.Y[held_out.positions] - held_out.residuals
        self._calibration = calibrate_decisions(
            calibrate_any_scale, rows, held_out.positions, decisions
        )

    def _scores(self, X: Array) -> Array:
        return self._model.predict(as_float64(X))


class ConvexNetworkRegressor(Regressor):
    """The ReLU network f(X) = relu(XW₁ + b₁)w₂ + b₂, of any width, from its convex program.

    It minimises ½‖f(X) − y‖² + (α/2)(‖W₁‖² + ‖b₁‖² + ‖w₂‖²). Several targets get a network each,
    side by side.

    Parameters
    ----------
    alpha : "auto" or a number above 0
        The weight decay α.
    alphas : sequence of numbers, optional
        The values of alpha to search, instead of a range taken from the data.
    n_patterns : "auto" or int
        How many activation patterns to sample. If there are no more than that, or with "auto" on
        a small problem, all are listed and the network is the global optimum.
    cv : number of folds, splitter or list of splits, optional
        The folds that choose alpha, instead of five random ones.
    fit_intercept : bool
        Whether there is an output bias b₂. It is never penalised.
    scale : "auto" or bool
        Whether X in the objective is standardised. `weights_` stay in the original units. "auto"
        standardises unless `alpha` or `alphas` is given, which then apply to X as it is.
    tol : number
        The relative duality gap at which to stop.
    max_iter : int
        The most iterations of one solve.
    random_state : int, RandomState or None
        Draws the folds and the sampled patterns.

    Attributes
    ----------
    weights_ : ((W₁, b₁), (w₂, b₂))
        In float64. W₁ is inputs × units, and w₂ is units, or units × targets.
    dual_ : array, shaped like y
        The feasible dual point behind the certificate's bound.
    alpha_, n_patterns_, scale_
        The values that were used.
    n_iter_ : int
        The iterations of the final fit.
    path_
        After a search: the `alphas` tried, and the out-of-fold `loss` of each.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import ConvexNetworkRegressor
    >>> X = np.linspace(-2, 2, 9)[:, None]
    >>> model = ConvexNetworkRegressor(alpha=0.01).fit(X, np.abs(X[:, 0]))
    >>> model.predict([[-1.5], [0.5]]).round(1)
    array([1.5, 0.5])
    >>> model.certificate_.problem, model.certificate_.converged
    ('exact', True)

    References
    ----------
    Pilanci and Ergen, "Neural Networks are Convex Regularizers: Exact Polynomial-time Convex
    Optimization Formulations for Two-layer Networks", ICML 2020, PMLR 119:7695-7705.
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

    def _fit(self, data: TrainingSet) -> None:
        options = path_options(self.alpha, self.alphas, self.tol, self.max_iter)
        if options.alpha == 0 or (options.alphas is not None and np.any(options.alphas == 0)):
            raise InputError(
                "alpha must be above 0: without weight decay, infinitely many networks fit equally "
                "well. A small alpha gives nearly the one of least norm."
            )
        n_patterns = unless_auto("n_patterns", self.n_patterns, whole_number)
        scale = unless_auto("scale", self.scale, flag)
        if scale is None:
            scale = options.alpha is None and options.alphas is None
        folds = data.search_folds(self.cv, self.random_state) if options.alpha is None else []
        fit = fit_convex_network(
            data.rows, options, folds, scale, n_patterns, seed(self.random_state)
        )
        self._model = network = fit.network
        output = (shaped(part, data.flat, float) for part in (network.output, network.output_bias))
        self.weights_ = (network.hidden, network.hidden_bias), tuple(output)
        set_fitted(self, alpha_=fit.alpha, path_=fit.path, certificate_=fit.certificate)
        self.scale_, self.n_patterns_ = scale, len(fit.patterns)
        self.dual_, self.n_iter_ = data.by_row(fit.dual), fit.certificate.iterations
        remedy = "Raise max_iter, tol or alpha" + ("." if scale else ", or use scale=True.")
        warn_if_not_converged(fit.certificate, remedy)


def _fit_predictor(model: Any, data: TrainingSet, plan: TrainingPlan) -> tuple[NetworkFit, HeldOut]:
    """Validates on the last of `cv`'s folds, else on some whole groups, else on a sample."""
    hidden = hidden_sizes(model.hidden)
    # The trainer's own sample keeps duplicates together.
    folds = data.folds(model.cv, join_duplicates=model.cv is not None)
    fold, search = (
        merge_folds(folds)[-1] if folds else None,
        shared_alpha(model.alpha, model.alphas),
    )
    activation = one_of("activation", model.activation, ACTIVATIONS)
    fit, held_out = fit_predictor(data.rows, hidden, activation, search, plan, fold, data.classes)
    set_fitted_attributes(model, fit)
    return fit, held_out


def training_plan(model: Any, losses: Collection[str]) -> TrainingPlan:
    return TrainingPlan(
        one_of("loss", model.loss, losses),
        unless_auto("epochs", model.epochs, whole_number),
        unless_auto("learning_rate", model.learning_rate, number),
        unless_auto("batch_size", model.batch_size, whole_number),
        seed(model.random_state),
        torch_device(model.device),
    )


def torch_device(name: Any) -> str:
    require_torch()
    from shrinkage._neural.modules import choose_device

    return choose_device(name)


def hidden_sizes(hidden: Any) -> tuple[int, ...] | None:
    if is_auto(hidden):
        return None
    sizes = [hidden] if isinstance(hidden, Integral) else hidden
    if not isinstance(sizes, list | tuple | range | np.ndarray):
        raise InputError(
            f'hidden must be "auto" or the layers\' sizes, such as (128, 64), not {sizes!r}.'
        )
    return tuple(whole_number("Each size in hidden", size) for size in sizes)


def set_fitted_attributes(model: Any, fit: NetworkFit) -> None:
    model._model = network = fit.network
    # The encoder's last layer gives the code or the targets, unless it is a convolution.
    hidden = network.layers[: network.encoder_depth - (not network.is_local)]
    model.hidden_ = tuple(layer.output_shape[0] for layer in hidden)
    set_fitted(model, alpha_=fit.alpha, path_=fit.path, device_=network.device)
    model.epochs_, model.history_ = float(fit.curve.epochs[-1]), fit.curve
    model.learning_rate_, model.batch_size_ = fit.curve.rate, fit.curve.batch
    if fit.curve.interrupted:
        warn(interruption_note(fit.curve), ConvergenceWarning)


def interruption_note(curve: TrainingCurve) -> str:
    return (
        f"Training was interrupted. The best weights so far were kept, those of epoch "
        f"{curve.epochs[curve.best]:.3g}."
    )


def is_network(model: Any) -> bool:
    """Whether it is trained by gradient descent in torch, which the convex network is not."""
    return hasattr(type(model), "module_")
