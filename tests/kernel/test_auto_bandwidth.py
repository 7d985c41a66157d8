"""The default choice between one bandwidth and one for each column, on planted answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import TimeSeriesSplit

from shrinkage import KernelRidge, KernelRidgeClassifier, MarginClassifier
from shrinkage._data.dataset import Dataset
from shrinkage._kernel import auto_bandwidth
from shrinkage._kernel.evidence import Evidence
from shrinkage._kernel.kernels import RADIAL, Kernel
from shrinkage._kernel.relevance import learn_relevances
from shrinkage._linear.selection import AlphaSearch

ROWS = 150


def rmse(errors):
    return np.mean(errors**2) ** 0.5


def kept(model, X):
    return np.flatnonzero(model.bandwidth_ < 1e6 * X.std(axis=0)).tolist()


@pytest.fixture
def table(rng):
    X = rng.standard_normal((ROWS + 1000, 12))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * rng.standard_normal(len(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda X: np.sin(X[:, 0] * X[:, 1]),
        lambda X: np.sin(5 * X[:, 0]) + X[:, 1],
        lambda X: np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1]),
    ],
)
def test_irrelevant_columns_cost_little(rng, function):
    X = rng.standard_normal((1250, 22))
    y = function(X) + 0.1 * rng.standard_normal(1250)
    without, with_them = (
        rmse(KernelRidge().fit(inputs[:250], y[:250]).predict(inputs[250:]) - y[250:])
        for inputs in (X[:, :2], X)
    )
    assert with_them < 1.2 * without


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"kernel": "laplacian"}, {}),
        ({"kernel": "matern", "alpha": 0.1}, {"sample_weight": np.geomspace(1, 5, ROWS)}),
        ({"solver": "landmarks", "n_landmarks": 50}, {"groups": np.arange(ROWS) // 5}),
        ({"cv": TimeSeriesSplit(4)}, {}),
    ],
)
def test_the_columns_are_found_in_any_units(table, options, arguments):
    X, y = table[0][:ROWS] * np.geomspace(1e-3, 1e6, 12) + 1e4, table[1][:ROWS]
    X[:, 5] = 7
    assert kept(KernelRidge(**options).fit(X, 1e30 * y, **arguments), X) == [0, 1]


def test_the_classifier_drops_columns_and_the_margin_classifier_does_not(table):
    X, labels = table[0], np.digitize(np.hypot(*table[0].T[:2]), [0.9, 1.6])
    model = KernelRidgeClassifier().fit(X[:ROWS], labels[:ROWS])
    assert kept(model, X)[:2] == [0, 1]
    assert model.score(X[ROWS:], labels[ROWS:]) > 0.88
    margin = MarginClassifier(alpha=1.0, kernel="gaussian").fit(X[:ROWS], labels[:ROWS] > 0)
    assert np.ndim(margin.bandwidth_) == 0


def test_a_target_in_small_units_keeps_its_column(rng, table):
    X, y = table[0][:ROWS], table[1][:ROWS]
    Y = np.column_stack([y, 1e-6 * (X[:, 4] + 0.1 * rng.standard_normal(ROWS)), 0 * y])
    assert kept(KernelRidge().fit(X, Y), X) == [0, 1, 4]


@pytest.mark.parametrize("slope", [0, 0.3])
def test_columns_that_matter_alike_share_a_bandwidth(rng, slope):
    X = rng.standard_normal((ROWS, 20))
    y = slope * X.sum(axis=1) + rng.standard_normal(ROWS)
    model, isotropic = KernelRidge().fit(X, y), KernelRidge(bandwidth="isotropic").fit(X, y)
    assert model.bandwidth_ == isotropic.bandwidth_
    assert_allclose(model.loo_residuals_, isotropic.loo_residuals_)


def test_errors_allow_for_the_learning(rng):
    X = rng.standard_normal((ROWS + 1000, 40))
    y = 3 * X[:, 0] + X @ np.resize([0.5, -0.5], 40) + rng.standard_normal(len(X))
    X *= np.geomspace(1e-4, 1e4, 40)
    model = KernelRidge().fit(X[:ROWS], y[:ROWS])
    fixed = KernelRidge(bandwidth=model.bandwidth_).fit(X[:ROWS], y[:ROWS])
    predictions, stds = model.predict(X[ROWS:], return_std=True)
    assert_allclose(predictions, fixed.predict(X[ROWS:]))
    actual = rmse(predictions - y[ROWS:])
    assert rmse(fixed.loo_residuals_) < 0.87 * actual
    assert rmse(model.loo_residuals_) == pytest.approx(actual, rel=0.12)
    assert model.path_.loss.min() == pytest.approx(rmse(model.loo_residuals_) ** 2)
    assert rmse((predictions - y[ROWS:]) / stds) == pytest.approx(1, rel=0.15)
    lower, upper = model.predict_interval(X[ROWS:])
    assert np.mean((lower <= y[ROWS:]) & (y[ROWS:] <= upper)) == pytest.approx(0.9, abs=0.05)


def test_a_slope_too_weak_for_any_block_is_kept(rng):
    X = rng.standard_normal((2400, 6))
    Y = np.sin(2 * X[:, :1]) + 0.04 * X[:, 1:2] + 0.3 * rng.standard_normal((2400, 1))
    blocks = [Dataset(X, Y)[rows] for rows in np.split(np.arange(2400), 24)]
    assert np.flatnonzero(learn_relevances(blocks, RADIAL["gaussian"])).tolist() == [0, 1]


def test_degenerate_tables(rng):
    X = rng.integers(0, 2, (120, 3)).astype(float)
    assert_allclose(KernelRidge().fit(X, np.full(120, 3.0)).predict(X), 3)
    y = X[:, 0] * X[:, 1]
    assert_allclose(KernelRidge(cv=3).fit(X, y).predict(X), y, atol=1e-3)


@pytest.mark.parametrize("name", ["gaussian", "laplacian"])
def test_curvature_is_the_average_information(rng, name):
    rows = Dataset(rng.standard_normal((30, 2)), rng.random((30, 1)), intercept=False)

    def covariance(variables):
        kernel = Kernel(name, variables[1:] ** (-1 / RADIAL[name].power))
        points = kernel.prepare(rows.X)
        return kernel.between(points, points) + np.exp(variables[0]) * np.eye(30)

    at, y = np.array([-1.0, 0.3, 0.8]), rows.Y[:, 0]
    inverse = np.linalg.inv(covariance(at))
    slopes = [(covariance(at + h) - covariance(at - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    # With the signal's log variance as a last variable, which is then eliminated.
    vectors = np.column_stack([*(slope @ inverse @ y for slope in slopes), y])
    information = vectors.T @ inverse @ vectors * 30 / (2 * y @ inverse @ y)
    expected = np.linalg.inv(np.linalg.inv(information)[:3, :3])
    found = Evidence.of(rows, RADIAL[name], at[1:], np.exp(at[0])).curvature()
    assert_allclose(found, expected, rtol=1e-6)


def test_on_a_device(table, put):
    X, Y = table[0][:100, :4], table[1][:100, None]
    numpy, device = (
        auto_bandwidth.auto_bandwidth(rows, Kernel("gaussian"), AlphaSearch(), X.std(axis=0), 0)
        for rows in (Dataset(X, Y), Dataset(put(X), put(Y)))
    )
    assert_allclose(device.bandwidth, numpy.bandwidth, rtol=1e-5)
    assert device.bandwidth.shape == (4,)


def test_rows_that_differ_only_in_an_irrelevant_column_are_not_interpolated(rng):
    X = rng.standard_normal((100, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.standard_normal(100)
    model = KernelRidge().fit(np.c_[np.tile(X, (2, 1)), rng.standard_normal(200)], np.tile(y, 2))
    assert rmse(model.loo_residuals_) > 0.25


def test_a_column_that_was_constant_changes_no_prediction(table):
    X, y = table
    model = KernelRidge().fit(np.c_[1e3 * X[:ROWS], np.full(ROWS, 2020)], y[:ROWS])
    then, later = (model.predict(np.c_[1e3 * X[-9:], np.full(9, year)]) for year in (2020, 2025))
    assert_allclose(later, then, atol=1e-6)


def test_no_target_is_spoilt_for_the_sake_of_another():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1300, 6))
    linear = X[:, 2:].sum(axis=1) + 0.5 * rng.standard_normal(1300)
    Y = np.c_[np.sin(3 * X[:, 0]) * np.sin(3 * X[:, 1]), linear]
    auto, isotropic = (
        rmse(KernelRidge(bandwidth=own).fit(X[:300], Y[:300]).predict(X[300:])[:, 1] - linear[300:])
        for own in ("auto", "isotropic")
    )
    assert auto < 1.2 * isotropic
