"""What holds for every supervised estimator."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

import shrinkage
from shrinkage import InputError

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

SINGLE = [
    shrinkage.Ridge(),
    shrinkage.RidgeClassifier(),
    shrinkage.PolynomialRegression(),
    shrinkage.KernelRidge(),
    shrinkage.KernelRidgeClassifier(),
]
REFITTING = [
    shrinkage.PrincipalComponentRegression(),
    shrinkage.LowRankRegression(),
    shrinkage.GroupLasso(),
    shrinkage.ConvexNetworkRegressor(0.5, n_patterns=4, scale=True),
]
ALL = [
    *SINGLE,
    *REFITTING,
    shrinkage.MarginClassifier(),
    shrinkage.MarginClassifier("logistic", kernel="gaussian"),
    shrinkage.TableRegressor("quick"),
    shrinkage.TableClassifier("quick"),
]
# The checks' classes overlap, and the rules would only go on trying.
RULES = [shrinkage.Perceptron(max_iter=50), shrinkage.Minover(max_iter=2000), shrinkage.LMS()]


def each(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: type(model).__name__)


def example(model, rng, rows=60):
    X = rng.standard_normal((rows, 3))
    y = X[:, 0] + X[:, 1] ** 2 + 0.3 * rng.standard_normal(rows)
    return X, np.digitize(y, [0.3, 1.5]) if is_classifier(model) else y


def outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def expected_failures(model):
    if isinstance(model, shrinkage.Perceptron | shrinkage.LMS):
        reason = "A rule that takes one row at a time depends on their order, up to its tolerance."
        return {f"check_sample_weight_equivalence_on_{k}_data": reason for k in ("dense", "sparse")}
    if getattr(model, "kernel", None) != "precomputed":
        return {}
    return {"check_estimators_dtypes": "A kernel matrix cut to integers is not semi-definite."}


@pytest.mark.filterwarnings("ignore:The rule did not separate")
@parametrize_with_checks(
    [*ALL, *RULES, shrinkage.KernelRidge(kernel="precomputed")],
    expected_failed_checks=expected_failures,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@each(ALL)
def test_frames_arrays_and_precisions_agree(model, rng):
    X, y = example(model, rng)
    X = X.astype(np.float32).astype(np.float64)
    X.flags.writeable = y.flags.writeable = False
    expected = outputs(clone(model).fit(X, y), X)
    for frame in (pd.DataFrame(X, columns=list("abc")), pl.DataFrame(X, schema=list("abc"))):
        assert_allclose(outputs(clone(model).fit(frame, y), frame), expected, atol=1e-6)
    single = outputs(clone(model).fit(X.astype(np.float32), y), X.astype(np.float32))
    assert single.dtype == np.float32
    assert_allclose(single, expected, atol=1e-4)


@each(ALL)
def test_a_row_does_not_depend_on_its_company(model, rng):
    X, y = example(model, rng)
    model = clone(model).fit(X, y)
    assert_allclose(outputs(model, X[7:8]), outputs(model, np.vstack([X, 1e6 * X]))[7:8], atol=1e-8)


@each(ALL)
def test_weight_zero_deletes_a_row(model, rng):
    X, y = example(model, rng)
    weights = np.r_[np.zeros(10), np.ones(50)]
    X[:10] *= 1000
    weighted, deleted = clone(model).fit(X, y, weights), clone(model).fit(X[10:], y[10:])
    assert_allclose(outputs(weighted, X[10:]), outputs(deleted, X[10:]), atol=1e-6)


@each(SINGLE)
def test_whole_weights_repeat_rows_at_a_fixed_strength(model, rng):
    X, y = example(model, rng)
    fixed = {"alpha": 0.5, "bandwidth": 2.0, "degree": 2}
    model = clone(model).set_params(**{k: v for k, v in fixed.items() if k in model.get_params()})
    counts, method = rng.integers(1, 4, 60), "decision_function"
    weighted = clone(model).fit(X, y, counts)
    repeated = clone(model).fit(X.repeat(counts, axis=0), y.repeat(counts))
    if is_classifier(model):
        assert_allclose(getattr(weighted, method)(X), getattr(repeated, method)(X), atol=1e-9)
    else:
        assert_allclose(weighted.predict(X, True), repeated.predict(X, True), atol=1e-9)


@each([model for model in ALL if is_classifier(model)])
def test_probabilities_are_calibrated_and_agree_with_predictions(model, rng):
    X = rng.standard_normal((4000, 2))
    odds = np.exp(2 * np.column_stack([X, -X.sum(axis=1)]))
    truth = odds / odds.sum(axis=1, keepdims=True)
    y = (rng.random((4000, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    model = clone(model).fit(X[:400], y[:400])
    probabilities = model.predict_proba(X[400:])
    assert log_loss(y[400:], probabilities) < log_loss(y[400:], truth[400:]) + 0.05
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(X[400:]))


@each([model for model in ALL if is_classifier(model)])
def test_one_class_is_refused(model, rng):
    with pytest.raises(InputError, match="only one class"):
        clone(model).fit(rng.random((10, 2)), ["a"] * 10)


def test_classifier_batches_equal_one_fit(rng):
    X, y = example(shrinkage.RidgeClassifier(), rng)
    order, model = np.argsort(y), shrinkage.RidgeClassifier(1.0)
    for batch in np.array_split(order, 7):
        model.partial_fit(X[batch], y[batch], classes=[0, 1, 2])
    assert_allclose(model.coef_, shrinkage.RidgeClassifier(1.0).fit(X, y).coef_)
    with pytest.raises(InputError, match="new"):
        model.partial_fit(X[:1], [5])
