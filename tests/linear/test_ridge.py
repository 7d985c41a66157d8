import re
import tracemalloc

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import multivariate_normal
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from shrinkage import InputError, PolynomialRegression, Ridge
from tests.linear.helpers import by_definition, refit_residuals

SHAPES = {"tall": (40, 6), "square": (14, 14), "wide": (12, 30)}


@pytest.fixture(params=SHAPES)
def problem(request, rng):
    rows, columns = SHAPES[request.param]
    X = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < 0.6) + 0.0
    X[:, 0] += 3
    return X, X @ rng.standard_normal((columns, 2)) + rng.standard_normal((rows, 2)) + 5


def single_rows(count):
    return list(KFold(count).split(np.arange(count)))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("alpha", [0, 1e-6, 2.0])
def test_fit_and_leave_one_out_equal_real_refits(problem, rng, alpha, weighted, intercept, form):
    X, Y = problem
    weights = rng.uniform(0.2, 3, len(X)) if weighted else None
    model = Ridge(alpha, fit_intercept=intercept).fit(form(X), Y, sample_weight=weights)
    coef, offset = by_definition(X, Y, alpha, weights, intercept)
    assert_allclose(model.coef_, coef.T, atol=1e-7)
    assert_allclose(model.intercept_, offset, atol=1e-7)
    expected = refit_residuals(X, Y, alpha, single_rows(len(X)), weights, intercept)
    assert_allclose(model.loo_residuals_, expected, rtol=1e-6, atol=1e-6)
    assert model.certificate_.converged


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scheme", ["rows", "folds", "groups", "group folds", "time"])
def test_path_is_the_loss_of_real_refits(problem, rng, scheme, form):
    X, Y = problem
    weights, alphas = rng.uniform(0.2, 3, len(X)), [0, 0.01, 1, 100]
    groups = np.arange(len(X)) % 5 if "group" in scheme else None
    cv = {"folds": 3, "group folds": 2, "time": TimeSeriesSplit(3)}.get(scheme)
    splitter = {"rows": KFold(len(X)), "folds": KFold(3), "time": cv}.get(scheme)
    splits = list((splitter or GroupKFold(cv or 5)).split(X, groups=groups))
    held = np.concatenate([test for _, test in splits])
    losses = [
        np.average((refit_residuals(X, Y, a, splits, weights) ** 2).mean(1), weights=weights[held])
        for a in alphas
    ]
    model = Ridge(alphas=alphas, cv=cv).fit(form(X), Y, sample_weight=weights, groups=groups)
    assert_allclose(model.path_.loss, losses, rtol=1e-6)
    assert model.alpha_ == alphas[np.argmin(losses)]


def test_many_targets_each_get_their_own_alpha(rng):
    X = rng.standard_normal((60, 12))
    Y = X @ rng.standard_normal((12, 70)) * np.logspace(-2, 1, 70) + rng.standard_normal((60, 70))
    alphas = np.logspace(-2, 4, 13)
    losses = [(refit_residuals(X, Y, a, single_rows(60)) ** 2).mean(0) for a in alphas]
    model = Ridge(alphas=alphas, per_target=True).fit(X, Y)
    assert_allclose(model.path_.loss, losses, rtol=1e-8)
    assert_allclose(model.alpha_, alphas[np.argmin(losses, axis=0)])
    assert_allclose(Ridge(model.alpha_).fit(X, Y).coef_, model.coef_)
    assert_allclose(model.coef_[[3]].T, by_definition(X, Y[:, [3]], model.alpha_[3])[0])


def test_blocks_of_a_tall_table_add_up(rng):
    X = rng.standard_normal((30_000, 20)) + np.linspace(0, 50, 30_000)[:, None]
    Y = X @ rng.standard_normal((20, 1)) + rng.standard_normal((30_000, 1))
    model = Ridge(alphas=[0.1, 10.0, 1e4]).fit(X, Y)
    assert_allclose(model.coef_.T, by_definition(X, Y, model.alpha_)[0], rtol=1e-8)
    splits = [(np.delete(np.arange(len(X)), i), [i]) for i in (0, 14_999, 29_999)]
    expected = refit_residuals(X, Y, model.alpha_, splits)
    assert_allclose(model.loo_residuals_[[0, 14_999, 29_999]], expected, rtol=1e-7)


@pytest.mark.parametrize(("targets", "units"), [(1, 1.0), (70, 1.0), (1, 1e-42), (1, 1e42)])
def test_large_tables_keep_six_digits_of_leave_one_out(rng, targets, units):
    X = rng.standard_normal((12_000, 410)) + 50
    X[7] += 30  # A row of high leverage, whose block needs float64.
    X[:, 0] = np.arange(len(X)) % 2
    Y = X[:, 1 : targets + 1] + rng.standard_normal((len(X), targets))
    alphas = np.array([1.0, 300.0, 1e5])
    model = Ridge(alphas=alphas * units**2).fit(X * units, Y * units)
    Z, centred = X - X.mean(axis=0), Y - Y.mean(axis=0)
    expected = []
    for alpha in alphas:
        solved = Z @ np.linalg.inv(Z.T @ Z + alpha * np.eye(Z.shape[1]))
        leverage = (solved * Z).sum(axis=1, keepdims=True) + 1 / len(X)
        expected.append((centred - solved @ (Z.T @ centred)) / (1 - leverage))
    loss = np.mean(np.square(expected), axis=(1, 2))
    assert_allclose(model.path_.loss / units**2, loss, rtol=1e-6)
    assert_allclose(model.loo_residuals_ / units, expected[loss.argmin()], atol=1e-6)


def test_gcv_and_degrees_of_freedom_follow_the_hat_matrix(problem):
    X, Y = problem
    alphas, count, Z = [0.1, 5.0], len(X), X - X.mean(0)
    path = Ridge(alphas=alphas, criterion="gcv").fit(X, Y).path_
    for k, alpha in enumerate(alphas):
        hat = Z @ np.linalg.solve(Z.T @ Z + alpha * np.eye(X.shape[1]), Z.T) + 1 / count
        gcv = np.mean((Y - hat @ Y) ** 2) / (1 - np.trace(hat) / count) ** 2
        assert path.loss[k] == pytest.approx(gcv)
        assert path.degrees_of_freedom[k] == pytest.approx(np.trace(hat) - 1)
        assert path.norm[k] == pytest.approx(np.linalg.norm(by_definition(X, Y, alpha)[0]))


def test_evidence_is_the_gaussian_likelihood(problem):
    X, y = problem[0], problem[1][:, 0]
    alphas = [0.1, 5.0]
    path = Ridge(alphas=alphas, criterion="evidence", fit_intercept=False).fit(X, y).path_
    for alpha, loss in zip(alphas, path.loss, strict=True):
        shape = np.eye(len(X)) + X @ X.T / alpha
        noise = y @ np.linalg.solve(shape, y) / len(X)
        assert loss == pytest.approx(-multivariate_normal(cov=noise * shape).logpdf(y) / len(X))


def test_certificate_brackets_cvxpys_optimum(problem, rng):
    X, Y = problem
    weights = rng.uniform(0.2, 3, len(X))
    coef, offset = cp.Variable((X.shape[1], 2)), cp.Variable((1, 2))
    misfit = np.diag(np.sqrt(weights)) @ (Y - X @ coef - np.ones((len(X), 1)) @ offset)
    best = cp.Problem(cp.Minimize(cp.sum_squares(misfit) + 3 * cp.sum_squares(coef))).solve()
    certificate = Ridge(3).fit(X, Y, sample_weight=weights).certificate_
    assert certificate.objective == pytest.approx(best, rel=1e-7)
    assert certificate.lower_bound == pytest.approx(best, rel=1e-7)
    assert certificate.gap < 1e-10


def test_constraints_are_met(problem):
    X, Y = problem
    assert np.linalg.norm(Ridge(max_norm=0.5).fit(X, Y).coef_) == pytest.approx(0.5)
    each = Ridge(max_norm=0.5, per_target=True).fit(X, Y)
    assert_allclose(np.linalg.norm(each.coef_, axis=1), 0.5)
    assert Ridge(max_norm=1e6).fit(X, Y).alpha_ == 0
    squares = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
    alpha = Ridge(degrees_of_freedom=3.5).fit(X, Y).alpha_
    assert np.sum(squares / (squares + alpha)) == pytest.approx(3.5)


def test_std_is_that_of_the_posterior_predictive(problem, rng):
    X, y = problem[0], problem[1][:, 0]
    new, Z = rng.standard_normal((5, X.shape[1])), X - X.mean(0)
    model = Ridge(2.0).fit(X, y)
    inverse = np.linalg.inv(Z.T @ Z + 2 * np.eye(X.shape[1]))
    noise = np.sum((y - model.predict(X)) ** 2) / (len(X) - 1 - np.trace(Z @ inverse @ Z.T))
    spread = np.einsum("ij,jk,ik->i", new - X.mean(0), inverse, new - X.mean(0))
    stds = model.predict(new, return_std=True)[1]
    assert_allclose(stds, np.sqrt(noise * (1 + 1 / len(X) + spread)))


@pytest.mark.parametrize("batched", [False, True])
def test_intervals_cover_new_rows(rng, batched):
    X = rng.standard_normal((12_000, 8))
    y = X.sum(axis=1) + rng.standard_normal(12_000)
    model = (Ridge().partial_fit if batched else Ridge().fit)(X[:3000], y[:3000])
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(X[3000:], coverage)
        covered = np.mean((lower <= y[3000:]) & (y[3000:] <= upper))
        assert covered == pytest.approx(coverage, abs=0.025)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_batches_with_a_short_last_one_equal_one_fit(problem, rng, scale, first):
    X, Y = problem
    weights = rng.uniform(0.2, 3, len(X))
    model = Ridge(criterion="gcv", scale=scale)
    getattr(model, first)(X[:4], Y[:4], sample_weight=weights[:4])
    for batch in (slice(4, -1), slice(-1, None)):
        model.partial_fit(X[batch], Y[batch], sample_weight=weights[batch])
    whole = Ridge(criterion="gcv", scale=scale).fit(X, Y, sample_weight=weights)
    assert_allclose(model.predict(X), whole.predict(X), atol=1e-6)
    assert not hasattr(model, "loo_residuals_")


def test_scale_equals_standardising_first(problem):
    X, Y = problem
    X = X * np.logspace(-4, 4, X.shape[1])
    inside, outside = Ridge(scale=True).fit(X, Y), Ridge().fit(X / X.std(0), Y)
    assert_allclose(inside.coef_ * X.std(0), outside.coef_, atol=1e-8)


def test_automatic_alpha_ignores_units(problem):
    X, Y = problem
    assert_allclose(Ridge().fit(100 * X, Y).predict(100 * X), Ridge().fit(X, Y).predict(X))


def test_columns_of_very_different_scales_both_count(rng):
    X = rng.standard_normal((200, 2)) * [1e7, 1]
    assert_allclose(Ridge(0).fit(X, X @ [1e-7, 1]).coef_, [1e-7, 1], rtol=1e-10)


def test_constant_column_beside_a_tiny_one(rng):
    X = np.column_stack([np.full(50, 0.1), 1e-12 * rng.standard_normal(50)])
    assert_allclose(Ridge(0).fit(X, 1e12 * X[:, 1] + 2).coef_, [0, 1e12], rtol=1e-10)


def test_duplicate_rows_and_columns_get_the_pseudo_inverse(problem):
    X, Y = problem
    X, Y = np.vstack([X, X[:3]]), np.vstack([Y, Y[:3] + 1])
    X = np.hstack([X, X[:, :2]])
    model = Ridge(0).fit(X, Y)
    assert_allclose(model.coef_.T, by_definition(X, Y, 0)[0], atol=1e-8)
    assert_allclose(model.loo_residuals_, refit_residuals(X, Y, 0, single_rows(len(X))), atol=1e-6)


def test_category_with_a_single_row_is_left_out_exactly(rng):
    X = np.eye(4)[np.r_[0, rng.integers(1, 4, 29)]]
    Y = rng.standard_normal((30, 1))
    for alpha in (0, 1e-9, 1):
        expected = refit_residuals(X, Y, alpha, single_rows(30))
        assert_allclose(Ridge(alpha).fit(X, Y).loo_residuals_, expected, atol=1e-6)


def test_float32_with_an_offset_agrees_with_float64(rng):
    X = (rng.standard_normal((2000, 3)) * [3, 2, 1] + 10_000).astype(np.float32)
    y = (X - 10_000) @ [1.0, 2, 3]
    model = Ridge().fit(X, y)
    assert model.coef_.dtype == model.predict(X).dtype == np.float32
    assert_allclose(model.coef_, [1, 2, 3], rtol=1e-5)
    assert_allclose(model.predict(X), y, atol=1e-4)


def test_degenerate_tables(rng):
    X = rng.integers(0, 2, (20, 3))
    y = X @ [1, 2, 3]
    assert_allclose(Ridge(0).fit(X.astype(bool), y).coef_, [1, 2, 3])
    assert_allclose(Ridge().fit(X[:1], y[:1]).predict(X), y[0])
    assert_allclose(Ridge().fit(X, np.full(20, 0.3)).predict(X), 0.3)
    assert_allclose(Ridge().fit(np.ones((20, 1)), y).predict([[7]]), y.mean())


@pytest.mark.parametrize("shape", [(30, 40_000), (40_000, 30)])
def test_the_long_side_is_never_squared(rng, shape):
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    tracemalloc.start()
    Ridge().fit(X, y).predict(X, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes  # The square would be 1,300 times X.


def test_svd_that_fails_to_converge_is_retried(rng, monkeypatch):
    def failing(*args, **kwargs):
        raise np.linalg.LinAlgError("SVD did not converge")

    X = rng.standard_normal((30, 2)) * [1e7, 1]
    monkeypatch.setattr(np.linalg, "svd", failing)
    assert_allclose(Ridge(0).fit(X, X @ [1e-7, 1]).coef_, [1e-7, 1])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"alpha": -1}, {}, "alpha must be a number ≥ 0"),
        ({"alpha": "best"}, {}, 'must be "auto"'),
        ({"alpha": [1, 2]}, {}, "one per target"),
        ({"alpha": 1, "max_norm": 2}, {}, "only one of"),
        ({"alphas": []}, {}, "non-empty"),
        ({"criterion": "aic"}, {}, "criterion must be one of"),
        ({"criterion": "gcv", "cv": 3}, {}, "holds no rows out"),
        ({"degrees_of_freedom": 9}, {}, "more than the rank"),
        ({}, {"sample_weight": np.zeros(10)}, "Every sample weight is zero"),
        ({}, {"sample_weight": -np.ones(10)}, "negative"),
        ({}, {"groups": np.ones(10)}, "single value"),
        ({}, {"groups": [1, 2]}, "one value per row"),
    ],
)
def test_bad_options_are_named(rng, options, arguments, message):
    with pytest.raises(InputError, match=message):
        Ridge(**options).fit(rng.random((10, 3)), rng.random(10), **arguments)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_is_refused(rng):
    with pytest.raises(InputError, match="overflow"):
        Ridge().fit(1e200 * rng.random((10, 3)), rng.random(10))


# Figures that others have published for the same data.
NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{number}" for number in range(1, 6)]


def read_nist(path):
    lines = path.read_text().splitlines()
    found = [re.match(r"\s*B\d+\s+(\S+)", line) for line in lines[:60]]
    data = np.loadtxt(lines[60:])
    return data[:, 1:], data[:, 0], np.array([float(match[1]) for match in found if match])


def check_digits(name, estimates, certified):
    np.testing.assert_allclose(estimates, certified, rtol=1e-5 if name == "Wampler5" else 1e-7)


@pytest.mark.parametrize("name", NIST)
def test_ridge_reaches_nists_certified_digits(data_dir, name):
    X, y, certified = read_nist(data_dir / "nist" / f"{name}.dat")
    intercept = not name.startswith("NoInt")
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(certified) + 1 - intercept)
    model = Ridge(0, fit_intercept=intercept).fit(X, y)
    check_digits(name, np.r_[[model.intercept_] * intercept, model.coef_], certified)


@pytest.mark.parametrize("name", [name for name in NIST if not name.startswith("NoInt")])
def test_polynomial_reaches_nists_certified_digits(data_dir, name):
    X, y, certified = read_nist(data_dir / "nist" / f"{name}.dat")
    model = PolynomialRegression((len(certified) - 1) // X.shape[1], alpha=0).fit(X, y)
    check_digits(name, np.r_[model.intercept_, model.coef_], certified)


@pytest.mark.parametrize(
    ("model", "published", "within"),
    [(Ridge(0), 0.521, 5e-4), (Ridge(degrees_of_freedom=5), 0.49, 5e-3)],
)
def test_prostate_of_the_elements_of_statistical_learning(data_dir, model, published, within):
    table = pd.read_csv(data_dir / "tables" / "prostate.csv")
    train, y = table.pop("train").astype(str).str[0].isin(["T", "1"]), table.pop("lpsa")
    X = (table - table.mean()) / table.std()
    errors = model.fit(X[train], y[train]).predict(X[~train]) - y[~train]
    assert np.mean(errors**2) == pytest.approx(published, abs=within)
