"""Dense networks with weight decay that predict numbers or classes."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import HeldOut, few_folds
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.calibration import calibrate_any_scale
from shrinkage._core.margin.losses import LOSSES
from shrinkage._estimators.labels import Probabilities, held_out_link
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.quantities import Quantities
from shrinkage._estimators.supervised import Supervised
from shrinkage._estimators.trained import ERRORS, NetworkModel
from shrinkage._estimators.validation_folds import folds_for, make_folds
from shrinkage._networks.prediction import fit_predictor, usual_hidden


class NetworkPredictor(NetworkModel, Supervised):
    cv: Any
    _sparse_format = False
    _losses: Collection[str]

    @matching_rows
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train, holding out the last of `cv`'s folds, else some whole `groups`, else a sample."""
        _, rows, y, kept = self._training_rows(X, y, sample_weight)
        plan, hidden, signs = self._plan(self._losses), self._hidden(), is_classifier(self)
        hidden = usual_hidden(rows) if hidden is None else hidden
        asked = self.cv, y, groups, kept, signs
        # The trainer's own sample keeps copies together.
        folds = make_folds(*asked) if self.cv is None else folds_for(rows, *asked)
        fold = few_folds(folds)[-1] if folds else None
        activation, request = self._activation(), self._request()
        fit, held_out = fit_predictor(rows, hidden, activation, request, plan, fold, signs)
        self._learn_from(rows, held_out)
        self._adopt(fit, hidden)
        return self

    def _has_intercept(self) -> bool:
        return True

    def _learn_from(self, rows: Rows, held_out: HeldOut) -> None:
        pass

    def _scores(self, X: Any) -> Host:
        return self._model.predict(X.astype(np.float64, copy=False))


class NetworkRegressor(Quantities, NetworkPredictor):
    """A dense network that starts from ridge regression, and trains while held-out rows gain.

    It minimises Σ loss + (α/2) Σ‖W‖² on standardised columns and targets.

    Parameters
    ----------
    hidden : "auto" or sequence of int
        The sizes of the hidden layers.
    activation : "relu", "gelu" or "linear"
        That of the hidden layers.
    loss : "l2" or "l1"
        Half the squared error, or the absolute error, which wild targets sway less.
    alpha : "auto" or a number
        The weight decay. "auto" trains at a few strengths, if the rows are few enough.
    alphas : sequence of numbers, optional
        The strengths to try instead.
    epochs : "auto" or int
        The most passes over the rows.
    learning_rate : "auto" or a number
        Adam's highest rate.
    batch_size : "auto" or int
        The rows in each step.
    cv : number of folds, splitter or list of splits, optional
        Its last fold is held out, instead of a random sample.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if there is one.
    random_state
        Draws the held-out rows, the starting weights and the batches.

    Attributes
    ----------
    history_
        Arrays `epochs`, `loss` and `validation`, and the position `best` that was kept.
    hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_
        Those that were used.
    path_
        After a search: the `alphas` tried, and the held-out `loss` of each.
    """

    _losses = ERRORS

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


class NetworkClassifier(Probabilities, NetworkPredictor):
    """A dense network for classes, with probabilities calibrated on the rows it held out.

    `hidden`, `activation`, `alpha`, `alphas`, `epochs`, `learning_rate`, `batch_size`, `cv`,
    `device` and `random_state` are as in `NetworkRegressor`.

    Parameters
    ----------
    loss : "logistic", "hinge", "square", "exponential" or "perceptron"
        Of several classes, "logistic" takes the softmax, and the others each against the rest.
    class_weight : "balanced" or dict, optional
        A weight for each label.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    history_, hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_, path_
        As in `NetworkRegressor`.
    """

    _losses = tuple(LOSSES)

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        activation: str = "relu",
        loss: str = "logistic",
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
        self.alpha = alpha
        self.alphas = alphas
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.cv = cv
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    def _learn_from(self, rows: Rows, held_out: HeldOut) -> None:
        decisions = rows.Y[held_out.positions] - held_out.residuals
        self._link = held_out_link(calibrate_any_scale, rows, held_out.positions, decisions)
