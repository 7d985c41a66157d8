"""Dense networks with weight decay that predict numbers or classes."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin, is_classifier

from shrinkage._core.arrays import Host
from shrinkage._core.calibration import calibrate_any_scale, indicators
from shrinkage._core.folds import HeldOut
from shrinkage._core.losses import LOSSES
from shrinkage._core.rows import Rows
from shrinkage._core.search import few_folds
from shrinkage._estimators.labels import Probabilities
from shrinkage._estimators.outputs import counting_weights
from shrinkage._estimators.supervised import Supervised
from shrinkage._estimators.trained import ERRORS, NetworkModel
from shrinkage._estimators.validation_folds import make_folds
from shrinkage._networks.prediction import fit_predictor, usual_hidden


class NetworkPredictor(NetworkModel, Supervised):
    cv: Any
    fit_intercept = True
    _sparse_format = False
    _losses: Collection[str]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """It holds out the last of `cv`'s folds, else some whole `groups`, else a sample."""
        _, rows, y, kept = self._training_rows(X, y, sample_weight)
        plan, hidden, signs = self._plan(self._losses), self._hidden(), is_classifier(self)
        hidden = usual_hidden(rows) if hidden is None else hidden
        folds = make_folds(self.cv, y, groups, kept, signs)
        fold = few_folds(folds)[-1] if folds else None
        activation, request = self._activation(), self._request()
        fit, held_out = fit_predictor(rows, hidden, activation, request, plan, fold, signs)
        self._learn_from(rows, held_out)
        self._adopt(fit, hidden)
        return self

    def _learn_from(self, rows: Rows, held_out: HeldOut) -> None:
        pass

    def _scores(self, X: Any) -> Host:
        return self._model.predict(X.astype(np.float64, copy=False))


class NetworkRegressor(MultiOutputMixin, RegressorMixin, NetworkPredictor):
    """A dense network that starts from ridge regression, and trains while held-out rows gain.

    It minimises Σ loss + (α/2) Σ‖W‖² on standardised columns and targets.

    Parameters
    ----------
    hidden : "auto" or the sizes of the hidden layers
    activation : "relu", "gelu" or "linear"
    loss : "l2" or "l1"
        Half the squared error, or the absolute error, which wild targets sway less.
    alpha : "auto" or a number
        The weight decay. "auto" trains at a few strengths, if the rows are few enough.
    alphas : sequence of numbers, optional
        The strengths to try instead.
    epochs : "auto" or the most passes over the rows
    learning_rate, batch_size : "auto" or a number
    cv : number of folds, splitter or list of splits, optional
        Its last fold is held out, instead of a random sample.
    device : "auto", "cpu", "cuda" or "cuda:N"
    random_state
        Draws the held-out rows, the starting weights and the batches.

    Attributes
    ----------
    module_ : the torch module, which takes and gives the data's own units
    history_ : arrays `epochs`, `loss` and `validation`, and the position `best` that was kept
    hidden_, alpha_, epochs_, device_, and path_ after a search.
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

    def predict(self, X: Any) -> Host:
        X = self._new_rows(X)
        return self._shaped(self._scores(X), X.dtype)


class NetworkClassifier(Probabilities, NetworkPredictor):
    """A dense network for classes, with probabilities calibrated on the rows it held out.

    It has the parameters and attributes of `NetworkRegressor`, and `classes_`.

    Parameters
    ----------
    loss : "logistic", "hinge", "square", "exponential" or "perceptron"
        Of several classes, "logistic" takes the softmax, and the others each against the rest.
    class_weight : "balanced" or a dict, optional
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
        signs, weights = rows.Y[held_out.positions], counting_weights(rows)[held_out.positions]
        scores, labels = indicators(signs - held_out.residuals), indicators(signs).argmax(axis=1)
        self._link = calibrate_any_scale(scores, labels, weights)
