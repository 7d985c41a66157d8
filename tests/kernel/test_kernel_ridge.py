import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from shrinkage import InputError, KernelRidge, KernelRidgeClassifier, Ridge, load, save
from shrinkage._data.dataset import Dataset
from shrinkage._kernel import exact, kernel_ridge
from shrinkage._kernel.kernels import Kernel
from shrinkage._linear.selection import AlphaSearch

WIDTHS = np.array([1.5, 2.0, 3.0])


def radius(S, T, metric="euclidean"):
    return cdist(S / WIDTHS, T / WIDTHS, metric)


KERNELS = {
    "linear": lambda S, T: S @ T.T,
    "polynomial": lambda S, T: (1 + S @ T.T) ** 3,
    "gaussian": lambda S, T: np.exp(-(radius(S, T) ** 2)),
    "rbf": lambda S, T: np.exp(-(radius(S, T) ** 2)),
    "exponential": lambda S, T: np.exp(-radius(S, T)),
    "matern": lambda S, T: (1 + radius(S, T)) * np.exp(-radius(S, T)),
    "potential": lambda S, T: 1 / np.sqrt(1 + radius(S, T) ** 2),
    "laplacian": lambda S, T: np.exp(-radius(S, T, "cityblock")),
}


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((25, 3))
    return X, np.sin(X[:, :2]) + 0.1 * rng.standard_normal((25, 2)) + 4, rng.uniform(0.2, 3, 25)


def by_definition(kernel, X, Y, weights, alpha, new, intercept=True):
    """Predictions from the bordered system of the optimality conditions."""
    count = len(X)
    system = np.ones((count + 1, count + 1))
    system[:count, :count], system[count, count] = kernel(X, X) + np.diag(alpha / weights), 0
    size = count + intercept
    solved = np.linalg.solve(system[:size, :size], np.vstack([Y, 0 * Y[:1]])[:size])
    return kernel(new, X) @ solved[:count] + solved[count:].sum(axis=0)


def refit_residuals(kernel, X, Y, weights, alpha, splits, intercept=True):
    return np.vstack(
        [
            Y[test] - by_definition(kernel, X[fit], Y[fit], weights[fit], alpha, X[test], intercept)
            for fit, test in splits
        ]
    )


@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"alphas": [0.1]}])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("name", KERNELS)
def test_fit_and_leave_one_out_equal_real_refits(problem, rng, name, intercept, options):
    (X, Y, weights), new, kernel = problem, rng.standard_normal((6, 3)), KERNELS[name]
    model = KernelRidge(kernel=name, bandwidth=WIDTHS, fit_intercept=intercept, **options)
    model.fit(X, Y, sample_weight=weights)
    expected = by_definition(kernel, X, Y, weights, 0.1, new, intercept)
    assert_allclose(model.predict(new), expected, rtol=1e-7)
    assert_allclose(kernel(new, X) @ model.dual_coef_ + model.intercept_, expected, rtol=1e-7)
    residuals = refit_residuals(kernel, X, Y, weights, 0.1, KFold(25).split(X), intercept)
    assert_allclose(model.loo_residuals_, residuals, atol=1e-7)
    penalty = 0.1 * np.sum(model.dual_coef_ * (kernel(X, X) @ model.dual_coef_))
    objective = np.sum(weights @ (Y - model.predict(X)) ** 2) + penalty
    assert model.certificate_.objective == pytest.approx(objective)
    assert model.certificate_.gap < 1e-8


@pytest.mark.parametrize("splitter", [KFold(25), KFold(3), GroupKFold(5), TimeSeriesSplit(3)])
def test_path_is_the_loss_of_real_refits(problem, splitter):
    (X, Y, weights), alphas = problem, [1e-4, 0.1, 10]
    groups = np.arange(25) % 5 if isinstance(splitter, GroupKFold) else None
    splits = list(splitter.split(X, groups=groups))
    held = weights[np.concatenate([test for _, test in splits])]
    errors = [refit_residuals(KERNELS["rbf"], X, Y, weights, a, splits) ** 2 for a in alphas]
    model = KernelRidge(alphas=alphas, bandwidth=WIDTHS, cv=splitter)
    model.fit(X, Y, sample_weight=weights, groups=groups)
    assert_allclose(model.path_.loss, np.average(errors, axis=1, weights=held).mean(1), rtol=1e-6)


@pytest.mark.parametrize("options", [{"alpha": 0.01}, {"alphas": [1e-4, 0.01, 1]}])
def test_a_matrix_of_many_tiles(rng, options):
    X = rng.standard_normal((700, 3))
    Y, weights, kernel = np.sin(X[:, :1]) + 0.1 * X[::-1, 1:2], np.ones(700), KERNELS["matern"]
    model = KernelRidge(kernel="matern", bandwidth=WIDTHS, **options).fit(X, Y)
    splits = list(KFold(700).split(X))[::233]
    expected = refit_residuals(kernel, X, Y, weights, model.alpha_, splits)
    assert_allclose(model.loo_residuals_[::233], expected, atol=1e-8)


def test_precomputed_and_callable_kernels_agree_with_named_ones(problem, rng):
    (X, Y, weights), new, kernel = problem, rng.standard_normal((6, 3)), KERNELS["matern"]
    weights[3] = 0
    expected = KernelRidge(kernel="matern", bandwidth=WIDTHS).fit(X, Y, weights).predict(new)
    assert_allclose(KernelRidge(kernel=kernel).fit(X, Y, weights).predict(new), expected)
    given = KernelRidge(kernel="precomputed").fit(kernel(X, X), Y, weights)
    assert_allclose(given.predict(kernel(new, X)), expected)


def test_linear_kernel_is_ridge_with_its_stds(problem, rng):
    (X, Y, weights), new = problem, rng.standard_normal((6, 3))
    dual = KernelRidge(2.0, kernel="linear").fit(X, Y, weights).predict(new, return_std=True)
    assert_allclose(dual, Ridge(2.0).fit(X, Y, weights).predict(new, return_std=True))


def test_zero_alpha_interpolates_and_averages_duplicates(problem):
    X, Y, _ = problem
    model = KernelRidge(0, kernel="laplacian").fit(np.vstack([X, X[:1]]), np.vstack([Y, Y[:1] + 2]))
    assert_allclose(model.predict(X), Y + (np.arange(25) == 0)[:, None], atol=1e-8)


def test_learned_bandwidths_find_the_column_that_matters(rng):
    X = rng.standard_normal((600, 5)) * [1e-3, 1, 1, 1e3, 1]
    clean = np.sin(3e3 * X[:, 0])
    model = KernelRidge(bandwidth="per_feature")
    model.fit(X[:300], clean[:300] + 0.1 * rng.standard_normal(300))
    relative = model.bandwidth_ / X.std(axis=0)
    assert relative[0] * 10 < relative[1:].min()
    assert np.median(np.abs(model.predict(X[300:]) - clean[300:])) < 0.04


def test_classifier_separates_rings(rng):
    X = rng.standard_normal((600, 2))
    labels = np.array(["inner", "middle", "outer"])[np.digitize(np.hypot(*X.T), [0.9, 1.6])]
    assert KernelRidgeClassifier().fit(X[:400], labels[:400]).score(X[400:], labels[400:]) > 0.92


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "gauss"}, "kernel must be one of"),
        ({"bandwidth": 0}, "bandwidth must be a number > 0"),
        ({"bandwidth": [1, 2]}, "one per column"),
        ({"kernel": "precomputed"}, "square"),
        ({"solver": "cg"}, "solver must be one of"),
        ({"n_landmarks": 0}, "n_landmarks"),
        ({"kernel": lambda S, T: -S @ T.T, "solver": "landmarks"}, "not positive semi-definite"),
        ({"kernel": lambda S, T: 1.0}, "must return"),
        ({"kernel": lambda S, T: -S @ T.T}, "not positive semi-definite"),
    ],
)
def test_bad_options_are_named(problem, options, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(**options).fit(*problem[:2])


@pytest.mark.parametrize("name", [*KERNELS, "callable"])
def test_landmarks_on_every_row_are_the_exact_fit(problem, rng, name):
    (X, Y, weights), new = problem, rng.standard_normal((6, 3))
    kernel, weights[3] = KERNELS.get(name, KERNELS["matern"]), 0
    model = KernelRidge(0.1, kernel=name if name in KERNELS else kernel, bandwidth=WIDTHS)
    expected = model.fit(X, Y, weights).predict(new, return_std=True)
    model.set_params(solver="landmarks").fit(X, Y, weights)
    assert_allclose(model.predict(new, return_std=True), expected, rtol=1e-4)
    assert_allclose(kernel(new, X) @ model.dual_coef_ + model.intercept_, expected[0], rtol=1e-4)


@pytest.mark.parametrize("solver", ["landmarks", "neighbourhoods"])
def test_large_solvers_tune_cover_and_are_saved(rng, solver, tmp_path):
    X = rng.uniform(-1, 1, (2400, 2))
    y = np.sin(4 * X[:, 0]) * X[:, 1] + 0.1 * rng.standard_normal(2400)
    model = KernelRidge(bandwidth=0.7, solver=solver, n_landmarks=60).fit(X[:400], y[:400])
    assert (model.solver_, model.certificate_.converged) == (solver, True)
    assert "landmarks" in model.certificate_.problem
    assert model.alpha_ == model.path_.alphas[model.path_.loss.argmin()]
    assert np.std(model.loo_residuals_) == pytest.approx(0.1, rel=0.2)
    save(model, tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    predictions, stds = model.predict(X[400:], return_std=True)
    assert np.std((predictions - y[400:]) / stds) == pytest.approx(1, rel=0.15)
    lower, upper = model.predict_interval(X[400:])
    assert np.mean((lower <= y[400:]) & (y[400:] <= upper)) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("solver", ["landmarks", "neighbourhoods"])
def test_large_solvers_on_degenerate_input(problem, solver):
    X, Y, _ = problem
    model = KernelRidge(solver=solver)
    assert_allclose(model.fit(X, np.full(25, 3.0)).predict(X), 3)
    assert_allclose(model.fit(0 * X, Y).predict(X[:1])[0], Y.mean(axis=0))
    assert np.isfinite(model.fit(X[:2], Y[:2]).predict(X)).all()
    assert_allclose(
        model.set_params(alpha=0, kernel="laplacian").fit(X, Y).predict(X), Y, atol=1e-5
    )


def test_the_solver_follows_size_and_memory(rng, monkeypatch):
    X = rng.standard_normal((200, 2))
    y = np.sin(4 * X[:, 0])
    model = KernelRidge(0.01, kernel="laplacian", bandwidth=1, n_landmarks=20)
    assert model.fit(X, y).solver_ == "exact"
    with monkeypatch.context() as patch:
        patch.setattr(exact, "available_floats", lambda: 200**2)
        assert model.fit(X, y).solver_ == "neighbourhoods"
    monkeypatch.setattr(kernel_ridge, "_MOST_EXACT_ROWS", 100)
    assert model.fit(X, y).solver_ == "neighbourhoods"
    assert model.set_params(kernel="gaussian", bandwidth=30).fit(X, y).solver_ == "landmarks"


def test_a_noiseless_target_is_still_certified(rng):
    X = rng.random((8000, 2))
    model = KernelRidge(1e-8, bandwidth=0.5, solver="landmarks", n_landmarks=150)
    assert model.fit(X, np.sin(3 * X[:, 0]) * X[:, 1]).certificate_.converged


def test_a_job_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(InputError, match=r"1,000,000 rows needs [\d,.]+ GB"):
        KernelRidge(solver="exact").fit(np.arange(1e6)[:, None], np.arange(1e6))


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_validating_some_rows_gives_the_whole_fit_and_their_own_residuals(share, rng):
    rows = Dataset(rng.normal(size=(300, 3)), rng.normal(size=(300, 2)), rng.uniform(0.5, 2, 300))
    problem, marked = exact.KernelProblem.of(rows, Kernel("gaussian")), rng.random(300) < share
    whole = exact.fit_kernel_ridge(problem, search := AlphaSearch(np.full(2, 0.1)))
    fit, residuals = exact.fit_validating_some(problem, search, marked)
    np.testing.assert_allclose(residuals, whole.choice.loo_residuals[marked], atol=1e-9)
    np.testing.assert_allclose(fit.expansion.predict(rows.X), whole.expansion.predict(rows.X))
    assert fit.certificate.converged


def test_a_nearly_singular_kernel_is_certified_at_a_small_alpha(rng):
    X, y = rng.standard_t(2, (200, 1)), rng.standard_normal(200)
    assert KernelRidge(alphas=[1e-7], bandwidth=0.5).fit(X, y).certificate_.gap < 1e-8
