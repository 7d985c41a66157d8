"""`TableRegressor` and `TableClassifier`: their parameters and answers. `model.py` fits them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from shrinkage._base.estimator import accuracy, shaped
from shrinkage._base.losses import RegressionLoss
from shrinkage._base.validation import (
    matching_rows,
)
from shrinkage._tabular.costs import class_costs, threshold_for
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import costs_of, ensemble_of, interval_levels, quantile_levels
from shrinkage._tabular.response import choose_loss
from shrinkage._tabular.targets import ClassTargets, NumericTargets, Targets
from shrinkage._tabular.training_table import (
    RowRoles,
    TrainingTable,
    output_dtype,
)
from shrinkage._utils.errors import InputError


class TableRegressor(MultiOutputMixin, RegressorMixin, TableModel):
    """Predicts one or more numbers from a raw table, with text, dates and missing values.

    It is a stacked ensemble of ridge, kernel ridge and boosted trees, weighted on their
    out-of-fold predictions. Each kernel learns how much each column matters. There is nothing to
    tune.

    Parameters
    ----------
    effort : "quick", "normal" or "thorough"
        Trades time for accuracy.
    loss : "auto", "squared", "poisson", "gamma", "tweedie" or "huber"
        "auto" is "poisson" for counts with many zeros. With an exposure it is whichever of the
        next three suits the target. Otherwise it is "squared".
    monotone : dict, optional
        1 for a column along which predictions must never fall, and -1 for one where they must
        never rise, as in `{"area": 1, "age": -1}`.
    cv : number of folds, splitter or list of splits, optional
        The folds for tuning, blending and the reported error. By default, leave-one-out.
    device : "cpu", "cuda" or "cuda:N"
        Where the members are fitted. The model predicts on the CPU.
    random_state : int
        Draws the rows that tuning samples and holds out.

    Attributes
    ----------
    members_ : list of (name, weight, loss)
        The base learners, each with its mean squared held-out error.
    loss_ : str
        The loss that was used.
    errors_ : dict of lists
        The key is "new rows" or, if rows depend on each other, kinds such as "new groups" and
        "later rows". Each list has a dict for each target, with its held-out `rmse`,
        `constant_rmse` and `r2` and, under any other loss, `deviance` and `constant_deviance`.
    feature_importances_
        For each input column, its share of the change in predictions that permuting it causes.
        It is 0 where chance explains the change.
    date_importances_ : dict
        For each date column, its importance split into `trend`, `season`, `weekday` and `hour`.
    held_out_predictions_ : series or frame
        The out-of-fold prediction for each training row that has one, under the row's label. These
        give the first of `errors_`. A model file does not hold them.
    notes_ : list of str
        What was left out, and any reason to doubt the result. Each is also a warning.
    certificate_
        The widest duality gap among the convex members. Boosted trees have none.

    References
    ----------
    scikit-learn, "StackingRegressor", on blending models by their cross-validated predictions.
    https://scikit-learn.org/stable/modules/generated/sklearn.ensemble.StackingRegressor.html

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from shrinkage import TableRegressor
    >>> dose = np.random.default_rng(0).uniform(0, 3, 40)
    >>> frame = pd.DataFrame({"dose": dose, "site": ["north", "south"] * 20})
    >>> y = dose**2 + 5 * (frame["site"] == "north")
    >>> model = TableRegressor(effort="quick").fit(frame, y)
    >>> model.predict(pd.DataFrame({"dose": [2.0], "site": ["north"]})).round()
    array([9.])
    """

    _targets_type = NumericTargets

    def __init__(
        self,
        effort: str = "normal",
        *,
        loss: str = "auto",
        monotone: Any = None,
        cv: Any = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        super().__init__(effort, monotone=monotone, cv=cv, device=device, random_state=random_state)
        self.loss = loss

    def _loss_for(
        self, targets: pd.DataFrame, roles: RowRoles, exposure: bool, distributed: bool
    ) -> RegressionLoss:
        if distributed and (exposure or self.loss not in ("auto", "squared")):
            raise InputError("An exposure, or another loss, needs a table that is read whole.")
        return choose_loss(
            "squared" if distributed else self.loss, targets, roles.weights, exposure
        )

    @property
    def loss_(self) -> str:
        """The name of the loss that was used."""
        response = ensemble_of(self).targets.response
        return response.loss.name if response else "squared"

    @matching_rows
    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        """The coefficient of determination, R², averaged over the targets.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns)
            The rows to predict.
        y : array of shape (n_samples,) or (n_samples, n_targets)
            Their true targets.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts.
        exposure : str or array of shape (n_samples,), optional
            As in `predict`. It is needed if `fit` had one as values.

        Returns
        -------
        float
            1 for exact predictions, and 0 for those no better than the mean of y.
        """
        if exposure is None and ensemble_of(self).targets.exposure is True:
            raise InputError("The model was fitted with an exposure, so score needs one too.")
        return float(r2_score(y, self.predict(X, exposure), sample_weight=sample_weight))

    @matching_rows
    def predict(self, X: Any, exposure: Any = None) -> NDArray:
        """Predict the targets.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.
        exposure : str, number or array of shape (n_samples,), optional
            For a model that was fitted with one. By default it is read from the same column or,
            if `fit` had values, is 1.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
            With a column for each target if the training y had columns.
        """
        return self._shaped(ensemble_of(self).predict(*self._encode(X), (), exposure)[0], X)

    @matching_rows
    def predict_interval(
        self, X: Any, coverage: float = 0.9, exposure: Any = None
    ) -> tuple[NDArray, NDArray]:
        """Predict bounds that fit each row, with equal chances of a target below and above them.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.
        coverage : float
            The share of new rows whose target should lie within the bounds.
        exposure : str, number or array of shape (n_samples,), optional
            As in `predict`.

        Returns
        -------
        lower, upper : arrays shaped like the predictions
            Neither is negative if no training target was.
        """
        levels = interval_levels(coverage)
        lower, upper = ensemble_of(self).predict(*self._encode(X), levels, exposure)[1]
        return self._shaped(lower, X), self._shaped(upper, X)

    @matching_rows
    def predict_quantile(self, X: Any, q: Any, exposure: Any = None) -> NDArray:
        """Predict the value that the target stays below with probability q.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.
        q : float or list of floats
            Between 0 and 1. The median is 0.5.
        exposure : str, number or array of shape (n_samples,), optional
            As in `predict`.

        Returns
        -------
        array shaped like the predictions
            For a list, with a last axis for its levels. A higher level never has a lower value.
        """
        found = ensemble_of(self).predict(*self._encode(X), quantile_levels(q), exposure)[1]
        values = np.stack([self._shaped(own, X) for own in found], axis=-1)
        return values if np.ndim(q) else values[..., 0]

    @matching_rows
    def explain(
        self, X: Any, target: str | int | None = None, exposure: Any = None
    ) -> pd.DataFrame:
        """Split each prediction into a baseline and the contribution of each column.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.
        target : str or int, optional
            The name or position of the target, if there are several.
        exposure : str, number or array of shape (n_samples,), optional
            As in `predict`. A row's contributions and its baseline are all in proportion to it.

        Returns
        -------
        frame of shape (n_samples, n_columns + 1)
            Each input column's Shapley value, and `baseline`. A row sums to its prediction.
            An input that is itself named "baseline" is under "baseline (input)".
        """
        return self._explain(X, target, exposure)

    def _shaped(self, columns: NDArray, X: Any) -> NDArray:
        assert isinstance(self._ensemble.targets, NumericTargets)
        return shaped(columns, self._ensemble.targets.flat, output_dtype(X))


class TableClassifier(ClassifierMixin, TableModel):
    """Predicts a class from a raw table, with probabilities calibrated on held-out rows.

    `effort`, `monotone`, `cv`, `device` and `random_state` are as in `TableRegressor`. A monotone
    model takes two classes, and constrains the probability of the second.

    Parameters
    ----------
    class_weight : "balanced" or dict, optional
        A factor on the cost of missing each class. "balanced" is inverse to the class's frequency.
    cost : dict, optional
        The cost of missing each class, such as `{"yes": 5}`. A class that is not named costs 1.
        `predict` minimises the expected cost, and `predict_proba` is not affected.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    errors_ : dict
        For each kind of row, as in `TableRegressor`: the held-out `error_rate`, `log_loss`, `auc`
        and `average_precision`, and those of a constant guess. With `cost` or `class_weight`, also
        the mean `cost` of a row.
    threshold_ : float or None
        Of two classes, `predict` gives the second where its probability is above this.
    held_out_predictions_ : frame
        As in `TableRegressor`, with a column of probabilities for each class.
    members_, feature_importances_, date_importances_, notes_, certificate_
        As in `TableRegressor`. A member's loss is its mean squared error on the class indicators.

    References
    ----------
    scikit-learn, "CalibratedClassifierCV", on calibrating probabilities by cross-validation.
    https://scikit-learn.org/stable/modules/generated/sklearn.calibration.CalibratedClassifierCV.html

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from shrinkage import TableClassifier
    >>> frame = pd.DataFrame({"ph": np.random.default_rng(0).uniform(4, 10, 40)})
    >>> y = np.where(frame["ph"].between(6, 8), "pass", "fail")
    >>> model = TableClassifier(effort="quick").fit(frame, y)
    >>> model.predict(pd.DataFrame({"ph": [4.5, 7.0, 9.5]})).tolist()
    ['fail', 'pass', 'fail']
    """

    _targets_type = ClassTargets
    score = accuracy

    def __init__(
        self,
        effort: str = "normal",
        *,
        class_weight: Any = None,
        cost: Any = None,
        monotone: Any = None,
        cv: Any = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        super().__init__(effort, monotone=monotone, cv=cv, device=device, random_state=random_state)
        self.class_weight = class_weight
        self.cost = cost

    def _with_parameters(self, targets: Any, table: TrainingTable, Y: NDArray) -> Targets:
        totals = np.average(Y, axis=0, weights=table.weights)
        costs = class_costs(targets.classes, totals, self.class_weight, self.cost)
        return replace(targets, costs=costs)

    @property
    def threshold_(self) -> float | None:
        """The probability of the second class above which it is predicted. None with more."""
        costs = costs_of(self)
        return threshold_for(1, costs) if len(self.classes_) == 2 else None

    def predict(self, X: Any) -> NDArray:
        """Predict the class of least expected cost: without costs, the most probable one.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.

        Returns
        -------
        array of shape (n_samples,)
            One of `classes_` for each row.
        """
        return ensemble_of(self).predict(*self._encode(X))[0]

    def predict_proba(self, X: Any) -> NDArray:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.

        Returns
        -------
        array of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        return ensemble_of(self).predict(*self._encode(X))[1].astype(output_dtype(X))

    def explain(self, X: Any, label: Any = None) -> pd.DataFrame:
        """Split the probability of a class into a baseline and the contribution of each column.

        Parameters
        ----------
        X : frame or array of shape (n_samples, n_columns), or dict
            Raw rows, or one as a dict. Columns are found by name, and any others are ignored.
        label : optional
            One of `classes_`. Of two, the second by default.

        Returns
        -------
        frame of shape (n_samples, n_columns + 1)
            Each input column's Shapley value, and `baseline`. A row sums to that probability.
            An input that is itself named "baseline" is under "baseline (input)".
        """
        return self._explain(X, label)
