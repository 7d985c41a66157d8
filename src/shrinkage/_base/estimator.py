"""What the estimators of numeric arrays share: reading their input and shaping their output.

An estimator derives from `Regressor`, `Classifier` or `Transformer`. A supervised one gives `_fit`,
which takes a `TrainingSet`, sets the fitted attributes, and leaves a predictor in `_model`.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
    is_classifier,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_array
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from shrinkage._base import distributed
from shrinkage._base.calibration import Calibration, indicators
from shrinkage._base.distributed import (
    ClusterData,
    chunked_with,
    floats_on_cluster,
    lazily,
    weight_by_label,
)
from shrinkage._base.predictors import LinearFunction, Predictor
from shrinkage._base.validation import (
    FLOATS,
    Method,
    counted_positions,
    dense,
    expand_to_all_rows,
    flag,
    floats_on_device,
    is_named,
    make_folds,
    matching_rows,
    row_weights,
    search_folds,
    unmasked,
    validated,
    without_zero_weights,
)
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold
from shrinkage._utils.arrays import (
    CPU,
    EPS,
    Array,
    arrays_to_numpy,
    cast,
    device_named,
    fingerprint,
    from_numpy,
    is_numpy,
    map_arrays,
    namespace,
    on_cluster,
    on_device,
    on_supported_device,
    precision_of,
    to_device,
    to_numpy,
    using_device,
)
from shrinkage._utils.errors import InputError

# What a fit leaves besides the attributes that end in an underscore.
_FITTED_STATE = {"_model", "_ensemble", "_n_features_out", "_device", "_summary"}
_FITTED_STATE |= {"_input_schema", "_column_labels", "_target_fingerprint", "_response"}


@dataclass(frozen=True)
class TrainingSet:
    """The validated arguments of a supervised fit, in memory or on a cluster.

    `rows` are those of `all_rows` that have a positive weight, with y as columns of numbers.
    The results are `flat`, with no axis of targets, if y had none or had two classes.
    """

    rows: Any
    all_rows: Any
    y: Array
    groups: Any
    flat: bool
    dtype: Any
    classes: bool

    @property
    def is_distributed(self) -> bool:
        return not isinstance(self.all_rows, Dataset)

    @property
    def n_targets(self) -> int:
        return int(self.all_rows.targets if self.is_distributed else self.rows.Y.shape[1])

    @cached_property
    def kept(self) -> NDArray:
        """The positions of `rows` among `all_rows`."""
        if self.is_distributed:
            return self.all_rows.kept()
        weights = self.all_rows.weights
        return counted_positions(None if weights is None else to_numpy(weights), len(self.y))

    def with_inputs(self, X: Array) -> "TrainingSet":
        all_rows = replace(self.all_rows, X=X)
        rows = all_rows if self.rows is self.all_rows else all_rows[self.kept]
        return replace(self, rows=rows, all_rows=all_rows)

    def folds(self, cv: Any, join_duplicates: bool = True) -> list[Fold] | None:
        """`cv`'s folds, else one for each group. None leaves out one row at a time."""
        if self.is_distributed and cv is None and self.groups is None:
            return None
        rows = self.rows if join_duplicates and not self.is_distributed else None
        return make_folds(cv, to_numpy(self.y), self.groups, self.kept, self.classes, rows)

    def search_folds(self, cv: Any, random_state: Any) -> list[Fold]:
        """For a search that refits on each: `cv`'s, else a few of whole groups, else random."""
        rows = None if self.is_distributed else self.rows
        return search_folds(rows, cv, self.groups, self.kept, to_numpy(self.y), random_state)

    def shaped(self, columns: Array) -> Array:
        return shaped(columns, self.flat, self.dtype)

    def by_target(self, coef: Array) -> Array:
        """Coefficients (d × t) as scikit-learn lays them out."""
        return self.shaped(coef) if self.flat else self.shaped(coef).T

    def by_row(self, values: Any) -> Array:
        """From results for `rows` to an array like y, with zeros for the rows of weight 0."""
        if self.is_distributed:
            return self.shaped(self.all_rows.each_row(values))
        return self.shaped(expand_to_all_rows(values, self.kept, len(self.all_rows), self.dtype))


def shaped(columns: Array, flat: bool, dtype: Any) -> Array:
    """An array with the targets along its last axis, which goes if it is to be `flat`."""
    result = cast(columns, dtype)
    if not flat:
        return result
    return result[..., 0][()] if is_numpy(result) else result[..., 0]


class Estimator(BaseEstimator):
    """A `_portable` estimator is fitted where its rows are. Any other brings them to NumPy."""

    _portable = False
    _sparse_format: str | bool = "csr"
    _device: Array = CPU
    _model: Any
    _flat: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = bool(self._sparse_format)
        tags.input_tags.pairwise = is_named(getattr(self, "kernel", None), "precomputed")
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model") or hasattr(self, "_n_features_out")

    def __getstate__(self) -> dict[str, Any]:
        """Results for each training row that are on a cluster end with that cluster."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if not on_cluster(value)}

    def _stays_on_cluster(self, X: Any) -> bool:
        return self._portable and on_cluster(X)

    def _read(self, X: Any, reset: bool = False, **rules: Any) -> Array:
        """A matrix of floats on the model's device. The training rows set that device."""
        if not reset:
            check_is_fitted(self)
        if on_device(X):
            X = floats_on_device(X, rules.get("ensure_all_finite") == "allow-nan")
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset and self._portable:
                self._device = namespace(X).asarray(X[:0, 0], copy=True)
        else:
            rules = {"dtype": FLOATS, "accept_sparse": self._sparse_format} | rules
            X = validated(self, X, reset=reset, **rules)
        if on_device(self._device) and sparse.issparse(X):
            X = X.toarray()
        return to_device(X, self._device)

    def _training_set(self, X: Any, y: Any, sample_weight: Any, groups: Any = None) -> TrainingSet:
        """Begins a fit: clears the earlier one, and validates the arguments."""
        clear_fitted(self)
        intercept = flag("fit_intercept", getattr(self, "fit_intercept", True))
        if self._stays_on_cluster(X):
            X = floats_on_cluster(self, X, reset=True)
            if y is None:
                raise InputError(
                    "This estimator requires y to be passed, but the target y is None."
                )
            y, weights = chunked_with(X, "y", y), chunked_with(X, "sample_weight", sample_weight)
            all_rows: Any = self._distribute(X, y, weights, intercept)
            if len(rows := all_rows.rows) < 2:
                raise InputError("A fit on a cluster needs at least two rows.")
        else:
            X, y = self._read_with_targets(X, y, reset=True)
            Y, weights = self._encode(y, row_weights(sample_weight, len(y)))
            all_rows = _dataset(X, Y, weights, intercept)
            rows, self._target_fingerprint = without_zero_weights(all_rows), target_fingerprint(y)
        return TrainingSet(rows, all_rows, y, groups, self._flat, X.dtype, is_classifier(self))

    def _batch(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> TrainingSet | None:
        """The arguments of `partial_fit`. None if they add nothing to a fitted model."""
        first = not self.__sklearn_is_fitted__()
        X, y = self._read_with_targets(X, y, first)
        Y, weights = self._encode_batch(y, row_weights(sample_weight, len(y)), first, classes)
        if not first and weights is not None and not weights.any():
            return None
        all_rows = _dataset(X, Y, weights, flag("fit_intercept", self.fit_intercept))
        rows = without_zero_weights(all_rows)
        return TrainingSet(rows, all_rows, y, None, self._flat, X.dtype, is_classifier(self))

    def _read_with_targets(self, X: Any, y: Any, reset: bool) -> tuple[Array, NDArray]:
        numeric, y = not is_classifier(self), unmasked(y)
        rules = {"multi_output": numeric, "y_numeric": numeric}
        if on_device(X) or on_device(self._device):
            X = self._read(X, reset)
            return X, check_X_y(np.zeros((X.shape[0], 1)), y, estimator=self, **rules)[1]
        return validated(
            self, X, y, reset=reset, accept_sparse=self._sparse_format, dtype=FLOATS, **rules
        )

    def _encode(self, y: NDArray, weights: NDArray | None) -> tuple[NDArray, NDArray | None]:
        """y as columns of numbers, and the rows' final weights."""
        self._flat = y.ndim == 1
        return _as_columns(y), weights

    def _encode_batch(
        self, y: NDArray, weights: NDArray | None, first: bool, classes: Any = None
    ) -> tuple[NDArray, NDArray | None]:
        return self._encode(y, weights) if first else (_as_columns(y), weights)

    def _distribute(self, X: Array, y: Array, weights: Array, intercept: bool) -> ClusterData:
        if y.dtype.kind in "US":
            raise InputError("y must be an array of numbers. For labels, use a classifier.")
        self._flat = y.ndim == 1
        return ClusterData.of(X, y, weights, intercept)

    def _fit(self, data: TrainingSet) -> Any:
        raise NotImplementedError

    def _scores(self, X: Array) -> Array:
        """The model's float64 outputs for validated rows, n × t."""
        return self._model.predict(X if isinstance(self._model, LinearFunction) else dense(X))


def _as_columns(y: NDArray) -> NDArray:
    if sparse.issparse(y) or y.dtype.kind in "US":
        raise InputError("y must be a dense array of numbers. For labels, use a classifier.")
    return y.astype(np.float64, copy=False).reshape(len(y), -1)


def _dataset(X: Array, Y: NDArray, weights: NDArray | None, intercept: bool) -> Dataset:
    """With the targets and weights on the device of X."""
    weights = None if weights is None else to_device(weights, X)
    return Dataset(X, to_device(Y, X), weights, intercept)


def clear_fitted(model: BaseEstimator) -> None:
    """Clear the fitted state. Even a fit that fails must not leave an earlier one's results."""
    for name in list(vars(model)):
        if name in _FITTED_STATE or (name.endswith("_") and name[0] != "_"):
            delattr(model, name)


def set_fitted(model: BaseEstimator, **attributes: Any) -> None:
    """Set the fitted attributes, except those that this fit does not have."""
    vars(model).update({name: value for name, value in attributes.items() if value is not None})


def predictor_of(model: Estimator) -> Predictor:
    return model._model


def target_fingerprint(y: Any) -> int:
    """The checksum of numeric targets, or of the sequence of class numbers."""
    y = to_numpy(y).ravel()
    return fingerprint(y if y.dtype.kind in "biuf" else np.unique(y, return_inverse=True)[1])


def may_be_training_targets(model: Any, y: Any) -> bool:
    """False only if the model can tell that it was fitted on other targets."""
    known = getattr(model, "_target_fingerprint", None)
    return y is None or known is None or known == target_fingerprint(y)


def on_cpu(model: Any) -> Any:
    """A copy of the model with NumPy arrays only, as a file holds it."""
    if not isinstance(model, Estimator):
        return model
    result: Any = copy.copy(model)
    if vars(result).pop("_device", None) is not None:
        vars(result).update(arrays_to_numpy(vars(result)))
    return result


def fitted_on(device: Any, model: Any, rows: Any) -> Any:
    """A transformer fitted to an array or a frame on the named device, and brought to the CPU."""
    model = on_cpu(model.fit(from_numpy(rows, device_named(device))))
    validate_data(model, rows, skip_check_array=True)
    return model


def _device_of(X: Any) -> Array:
    return on_supported_device(X) if on_device(X) else CPU


def fit_method(method: Method) -> Method:
    """Checks that the arguments' rows match, and sizes blocks and memory for the device of X."""

    @wraps(method)
    def fit(self: Estimator, X: Any, *args: Any, **options: Any) -> Any:
        with using_device(_device_of(X) if self._portable else CPU):
            return method(self, X, *args, **options)

    return matching_rows(fit)  # type: ignore[return-value]


def rowwise(method: Method, takes_codes: bool = False) -> Method:
    """Works on the model's device, and answers on that of X: for a Dask array, lazily."""

    @wraps(method)
    def answer(self: Estimator, X: Any, *args: Any, **options: Any) -> Any:
        if on_cluster(X):
            check_is_fitted(self)
            X, model = floats_on_cluster(None if takes_codes else self, X, False), on_cpu(self)
            vars(model).pop("feature_names_in_", None)  # They are checked, and chunks have none.
            return lazily(lambda rows: method(model, rows, *args, **options), X)
        if not (on_device(X) or on_device(self._device)):
            return method(self, X, *args, **options)
        with using_device(self._device):
            result = method(self, X, *args, **options)
        return map_arrays(result, partial(_numbers_to, _device_of(X)))

    return answer  # type: ignore[return-value]


def codewise(method: Method) -> Method:
    """`rowwise`, for a method that takes what `transform` gives."""
    return rowwise(method, takes_codes=True)


def _numbers_to(device: Array, result: Array) -> Array:
    """No device holds labels that are text."""
    return to_device(result, device) if on_device(result) or result.dtype.kind in "biuf" else result


@matching_rows
def r2(self: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The coefficient of determination, R², averaged over the targets.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows to predict.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their true targets.
    sample_weight : array of shape (n_samples,), optional
        How much each row counts.

    Returns
    -------
    float
        1 for exact predictions, and 0 for those no better than the mean of y.
    """
    if on_cluster(X):
        return distributed.r2_on_cluster(self.predict(X), y, sample_weight)
    return float(r2_score(y, to_numpy(self.predict(X)), sample_weight=sample_weight))


@matching_rows
def accuracy(self: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The share of rows whose class is predicted correctly.

    Parameters
    ----------
    X : array or frame of shape (n_samples, n_features)
        The rows to classify.
    y : array of shape (n_samples,)
        Their true classes.
    sample_weight : array of shape (n_samples,), optional
        How much each row counts.

    Returns
    -------
    float
        The accuracy, from 0 to 1.
    """
    if on_cluster(X):
        return distributed.accuracy_on_cluster(self.predict(X), y, sample_weight)
    return float(accuracy_score(y, to_numpy(self.predict(X)), sample_weight=sample_weight))


class Regressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Learns a column of numbers for each target."""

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
            Rows with the same label are held out together when parameters are chosen.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(self._training_set(X, y, sample_weight, groups))
        return self

    @rowwise
    def predict(self, X: Any) -> Array:
        """Predict the targets.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
            With a column for each target if the training y had columns.
        """
        X = self._read(X)
        return shaped(self._scores(X), self._flat, X.dtype)


def classes_of(labels: NDArray) -> NDArray:
    check_classification_targets(labels)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(
            f"The target has only one class, {classes.tolist()[0]!r}. A classifier needs two."
        )
    return classes


def _signs(classes: NDArray, y: NDArray) -> NDArray:
    return np.where(y[:, None] == classes[int(len(classes) == 2) :], 1.0, -1.0)


def _encoded_chunk(
    classes: NDArray, labels: NDArray, factors: NDArray | None, y: NDArray, weights: NDArray | None
) -> tuple[NDArray, NDArray | None]:
    if factors is not None:
        own = factors[pd.Index(labels).get_indexer(y)]
        weights = own if weights is None else own * weights
    return _signs(classes, y), weights


def _with_class_weight(class_weight: Any, y: NDArray, weights: NDArray | None) -> NDArray | None:
    if class_weight is None:
        return weights
    if not is_named(class_weight, "balanced"):
        return compute_sample_weight(class_weight, y) * (1 if weights is None else weights)
    weights = np.ones(len(y)) if weights is None else weights
    labels = np.unique(y, return_inverse=True)[1]
    sums = np.bincount(labels, weights)
    return weights * weights.sum() / np.where(sums > 0, sums, 1)[labels] / (sums > 0).sum()


class Classifier(ClassifierMixin, Estimator):
    """Learns one column of ±1 for two classes, and otherwise one for each class (one-vs-rest).

    One that gives probabilities sets `_calibration` in its `_fit`.
    """

    _gives_probabilities = True
    _calibration: Calibration
    score = accuracy

    @fit_method
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model, and choose every parameter that is "auto".

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The training rows. They are not changed.
        y : array of shape (n_samples,)
            Their classes, as numbers or text.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts, before `class_weight`. A weight of 0 drops a row, and a whole
            number repeats it.
        groups : array of shape (n_samples,), optional
            Rows with the same label are held out together when parameters are chosen.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(self._training_set(X, y, sample_weight, groups))
        return self

    @rowwise
    def decision_function(self, X: Any) -> Array:
        """Score each row for each class.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to score.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_classes)
            Two classes share one score, which is positive for `classes_[1]`.
        """
        X = self._read(X)
        return shaped(self._scores(X), self._flat, X.dtype)

    @rowwise
    def predict(self, X: Any) -> Array:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to classify.

        Returns
        -------
        array of shape (n_samples,)
            One of `classes_` for each row.
        """
        best = self._best(to_numpy(self._scores(self._read(X))))
        return self.classes_[best]

    @available_if(lambda self: self._gives_probabilities)
    @rowwise
    def predict_proba(self, X: Any) -> Array:
        """Estimate the probability of each class. The learning rules do not offer this.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to classify.

        Returns
        -------
        array of shape (n_samples, n_classes)
            In the order of `classes_`. The largest is that of the class that `predict` gives.
        """
        X = self._read(X)
        scores, dtype = to_numpy(self._scores(X)), np.float32 if precision_of(X) > EPS else float
        probabilities = self._calibration.probabilities(indicators(scores)).astype(
            dtype, copy=False
        )
        best = self._best(scores)
        tied = np.flatnonzero(probabilities.argmax(axis=1) != best)  # By rounding alone.
        probabilities[tied, best[tied]] = np.nextafter(probabilities[tied].max(axis=1), np.inf)
        return probabilities

    def _best(self, scores: NDArray) -> NDArray:
        return (scores[:, 0] > 0).astype(int) if self._flat else scores.argmax(axis=1)

    def _encode(self, y: NDArray, weights: NDArray | None) -> tuple[NDArray, NDArray | None]:
        weights = _with_class_weight(getattr(self, "class_weight", None), y, weights)
        self.classes_ = classes_of(y[counted_positions(weights, len(y))])
        self._flat = len(self.classes_) == 2
        return _signs(self.classes_, y), weights

    def _encode_batch(
        self, y: NDArray, weights: NDArray | None, first: bool, classes: Any = None
    ) -> tuple[NDArray, NDArray | None]:
        if isinstance(self.class_weight, str):
            raise InputError("partial_fit cannot count the classes: give class_weight as a dict.")
        if first:
            self.classes_ = classes_of(y if classes is None else np.asarray(classes))
            self._flat = len(self.classes_) == 2
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes must stay {self.classes_.tolist()}, as in the first call.")
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise InputError(
                f"y has the labels {sorted(unknown, key=str)}, which are new. "
                "List every class in the first call to partial_fit, with classes=."
            )
        return _signs(self.classes_, y), _with_class_weight(self.class_weight, y, weights)

    def _distribute(self, X: Array, y: Array, weights: Array, intercept: bool) -> ClusterData:
        if y.shape[1:] not in ((), (1,)):
            raise InputError(f"y must be one column of labels, not of shape {y.shape}.")
        labels, sums = weight_by_label(y := y.ravel(), weights)
        weighted = self._encode(labels, sums)[1]
        factors = None if self.class_weight is None else weighted / np.where(sums > 0, sums, 1)
        encode = partial(_encoded_chunk, self.classes_, labels, factors)
        return ClusterData.of(X, y, weights, intercept, encode)


def calibration_of(model: Any) -> Calibration | None:
    return getattr(model, "_calibration", None)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """A map from rows to short codes, and back."""

    _n_features_out: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read_codes(self, codes: Any) -> Array:
        check_is_fitted(self)
        if on_device(codes):
            codes = floats_on_device(codes)
        else:
            codes = check_array(unmasked(codes), dtype=FLOATS)
        if codes.shape[1] != self._n_features_out:
            raise InputError(
                f"inverse_transform takes the {self._n_features_out} columns that transform "
                f"gives, not {codes.shape[1]}."
            )
        return to_device(codes, self._device)
